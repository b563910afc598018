"""The ASGI app behind the guard of a stdio upstream: a Streamable HTTP server whose requests a child answers."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from authsrv.guard import NoConnectionError, context
from authsrv.guard.call import elicitation
from authsrv.guard.context import Caller
from authsrv.guard.http.responses import json_response, rpc_errors
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import Message, RpcError, object_at
from authsrv.proxy import credentials
from authsrv.proxy.backends.stdio import failures, revisions
from authsrv.proxy.backends.stdio.calls import LISTEN, Call, Calls
from authsrv.proxy.backends.stdio.child import Child, Recipe
from authsrv.proxy.backends.stdio.children import Children, Key
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.backends.stdio.outbox import Outbox, rpc_error
from authsrv.proxy.backends.stdio.revisions import Client, Server
from authsrv.proxy.confinement.confiner import Confiner

_MAX_ID_LENGTH = 1000
_MAX_EARLY_CANCELLATIONS = 1000
_LEGACY_ONLY = ("logging/setLevel", "resources/subscribe", "resources/unsubscribe")


class Bridge:
    def __init__(
        self,
        resource: str,
        command: Command,
        confiner: Confiner,
        children: Children,
        timeout: int,
        report: Callable[[Caller, Refusal], None],
        last_missed_change: Callable[[Caller], float],
    ) -> None:
        """`report` puts a failure into the timeline of the caller's attempt.

        `last_missed_change` says when an admin last accepted a changed tool that the caller has not been sent.
        """
        self._last_missed_change = last_missed_change
        self._resource = resource
        self._command = command
        self._confiner = confiner
        self._children = children
        self._timeout = timeout
        self._report = report
        self._has_reported_stray_output = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        body = (await receive())["body"]
        try:
            if scope["method"] == "POST":
                response = await self._post(scope, headers, jsonrpc.load(body), receive, send)
            elif scope["method"] == "GET" and b"mcp-session-id" in headers:
                return await self._listen(Client.of(scope[context.SCOPE_KEY], headers, {}), receive, send)
            else:  # DELETE too: no session is stored, so none can be ended.
                response = Response(status_code=405, headers={"allow": "GET, POST"})
        except RpcError as error:
            response = json_response(error.reply(), error.status)
        if response:
            await response(scope, receive, send)

    def _key(self, client: Client) -> Key:
        return Key.of(self._resource, client.caller, is_shared=self._command.is_shared)

    async def _listen(self, client: Client, receive: Receive, send: Send) -> None:
        with closing(Outbox(client, receive, send, may_stream=True, is_batch=False)) as outbox:
            outbox.keep_open()
            self._children.add_listener(self._key(client), client.session, outbox)
            try:
                await outbox.deliver(timeout=None, until_client_leaves=True)
            finally:
                self._children.remove_listener(self._key(client), client.session, outbox)

    async def _post(
        self, scope: Scope, headers: dict[bytes, bytes], body: Message | list[Message], receive: Receive, send: Send
    ) -> Response | None:
        """The guard has checked the form of `body`. Return a response, unless one has been sent."""
        messages = body if isinstance(body, list) else [body]
        client = Client.of(scope[context.SCOPE_KEY], headers, messages[0])
        requests = [message for message in messages if "method" in message and "id" in message]
        if not all(_is_usable_id(request["id"]) for request in requests):
            raise RpcError(jsonrpc.INVALID_REQUEST, "A request's id must be an integer or a short, printable string.")
        for message in messages:
            if "method" not in message or "id" not in message:
                self._take_without_answering(client, message)
        if not requests:
            return Response(status_code=202)
        if len(requests) == 1 and requests[0]["method"] == "ping":  # It must not keep a process from being idle.
            result = {"resultType": "complete"} if client.is_modern else {}
            answer = {"jsonrpc": "2.0", "id": requests[0]["id"], "result": result}
            return json_response([answer] if isinstance(body, list) else answer)

        state: elicitation.RequestState | None = scope.get(elicitation.SCOPE_KEY)
        try:
            found = await credentials.for_services(client.caller, state, self._command.services)
        except NoConnectionError as error:
            return credentials.no_connection_response(scope, str(error))
        accept = headers.get(b"accept", b"*/*")
        may_stream = b"text/event-stream" in accept or b"*/*" in accept
        outbox = Outbox(client, receive, send, may_stream=may_stream, is_batch=isinstance(body, list))
        self._retire_if_outdated(client)
        try:
            recipe = Recipe(self._command, self._timeout, found.by_service)
            child = self._children.get_or_start(self._key(client), recipe, self._confiner, client)
            child.report = partial(self._report, client.caller)
            with closing(outbox):
                await self._exchange(child, client, requests, outbox)
        except Refusal as failure:
            if found.advice_if_missing and failure.reason == "command failed":  # Many exit without their credential.
                return credentials.no_connection_response(scope, found.advice_if_missing)
            self._report(client.caller, failure)
            return _failure_response(requests, failure)
        return None

    def _retire_if_outdated(self, client: Client) -> None:
        """A process from before the server's update would go on listing the definitions that an admin has replaced."""
        if self._command.is_shared:  # The change was seen in this very process.
            return
        changed_at = self._last_missed_change(client.caller)
        for child in self._children.running_for(self._key(client)):
            if child.start_tick < changed_at:
                child.retire()

    def _take_without_answering(self, client: Client, message: Message) -> None:
        """Other notifications are dropped. They are about the session, or its roots, and the child knows of neither."""
        for child in self._children.running_for(self._key(client)):
            if "method" not in message:
                if child.calls:
                    child.calls.take_answer(client, message)
            elif message["method"] == "notifications/cancelled" and not client.is_modern:
                _cancel(child, client, object_at(message, "params").get("requestId"))

    async def _exchange(self, child: Child, client: Client, requests: list[Message], outbox: Outbox) -> None:
        """Raises Refusal only before anything has been sent, to the child or to the client."""
        is_starting = child.calls is None
        if is_starting:
            outbox.watch_client()
        with child.in_use():
            server, calls = await child.opened()
        if not outbox.has_client:  # It has given up waiting, so it must not find later that the call has run.
            return
        outbox.unanswered = len(requests)
        sent: list[Call] = []
        try:
            for request in requests:
                if is_starting and (client.identity, request["id"]) in child.cancelled_while_starting:
                    outbox.answer(request["id"], rpc_error("The request was cancelled."))
                elif call := self._send_or_answer(request, client, server, calls, outbox):
                    sent.append(call)
            if [request["method"] for request in requests] == [LISTEN]:
                await outbox.deliver(timeout=None, until_client_leaves=True)
            else:
                with child.in_use():
                    await self._deliver(child, calls, sent, client, outbox)
        finally:
            for call in sent:  # The client has left, or the guard has ended the request.
                calls.cancel(call, "The request was cancelled.")
        if child.failure:
            self._report(client.caller, child.failure)
        elif child.stray_line and not self._has_reported_stray_output:
            self._has_reported_stray_output = True  # Once, since the server works all the same.
            self._report(client.caller, failures.stray_output(child.stray_line))

    def _send_or_answer(
        self, request: Message, client: Client, server: Server, calls: Calls, outbox: Outbox
    ) -> Call | None:
        method = request["method"]
        is_shared = self._command.is_shared
        if method == ("server/discover" if client.is_modern else "initialize"):
            member = {"result": revisions.introduction(server, client, is_shared=is_shared)}
            if not client.is_modern and request is client.first_message:
                outbox.headers.append((b"mcp-session-id", client.session.encode()))
        elif method == "ping":
            member = {"result": {}}
        elif not _is_carried(method, client, server, is_shared):
            member = rpc_error("Method not found", revisions.METHOD_NOT_FOUND)
        else:
            return calls.send(request, client, outbox)
        outbox.answer(request["id"], member)
        return None

    async def _deliver(self, child: Child, calls: Calls, sent: list[Call], client: Client, outbox: Outbox) -> None:
        try:
            # A modern client cancels by leaving. A legacy one must say so, and its call goes on without it.
            await outbox.deliver(self._timeout, until_client_leaves=client.is_modern)
        except TimeoutError:
            failure = child.silent_for(self._timeout)
            self._report(client.caller, failure)
            for call in sent:
                calls.cancel(call, f"{failure} {failures.MAY_HAVE_RUN}")
            await outbox.deliver(timeout=None, until_client_leaves=True)


def _cancel(child: Child, client: Client, request_id: object) -> None:
    if child.calls:
        child.calls.cancel_by_request_id(client, request_id)
    elif _is_usable_id(request_id) and len(child.cancelled_while_starting) < _MAX_EARLY_CANCELLATIONS:
        child.cancelled_while_starting.add((client.identity, request_id))


def _is_carried(method: str, client: Client, server: Server, is_shared: bool) -> bool:
    if method in ("initialize", "server/discover") or method.startswith("notifications/"):
        return False
    if method == LISTEN:
        return client.is_modern and server.is_modern
    if method.startswith("tasks/"):
        return not is_shared
    if method in _LEGACY_ONLY:  # These change the process for all who use it.
        return not (client.is_modern or server.is_modern or is_shared)
    return True


def _is_usable_id(request_id: object) -> bool:
    if isinstance(request_id, str):
        return len(request_id) <= _MAX_ID_LENGTH and request_id.isprintable()
    return type(request_id) is int


def _failure_response(requests: list[Message], failure: Refusal) -> Response:
    """As JSON-RPC errors, which clients show, under the status that says what kind of trouble it is."""
    errors = rpc_errors(requests, failure.description)
    headers = {"retry-after": str(failure.retry_after)} if failure.retry_after else None
    return json_response(errors if len(errors) > 1 else errors[0], failure.status, headers)
