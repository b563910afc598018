"""The backend of a stdio upstream: a Streamable HTTP server whose requests a child answers."""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from starlette.responses import Response

from authsrv.guard import Caller
from authsrv.guard.call.request import FROM_PORTAL, Request
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.steps.connection import RequestCredentials, RequiredConnection
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, RpcError
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.tools import Viewer
from authsrv.proxy import records, structured_output
from authsrv.proxy.backends.base import UpstreamBackend
from authsrv.proxy.backends.http_errors import MAY_HAVE_RUN
from authsrv.proxy.backends.outbox import Outbox
from authsrv.proxy.backends.pool import Pool
from authsrv.proxy.backends.stdio import failures, own_listing, revisions
from authsrv.proxy.backends.stdio.calls import Calls, ChildCall
from authsrv.proxy.backends.stdio.child import Child, Recipe
from authsrv.proxy.backends.stdio.children import ChildKey, Children
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.backends.stdio.known_offers import KnownOffers
from authsrv.proxy.backends.stdio.revisions import ChildInfo, Sender
from authsrv.proxy.backends.stdio.sessions import Sessions
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.confinement.spec import Permission

_MAX_ID_LENGTH = 1000
_MAX_EARLY_CANCELLATIONS = 1000
_LOOK_AT_CLIENT_EVERY = 0.25
_LEGACY_ONLY = ("logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_ANSWERS_OF_NO_PROCESS: dict[str | None, JsonObject] = {"tasks/list": {"tasks": ()}, "logging/setLevel": {}}


class Bridge(UpstreamBackend):
    """It needs no `cancel`: a call is cancelled at the child whenever its request ends early."""

    list_every = math.inf  # Each list takes a new process, and users' own lists show what changes.

    stores_sessions = False

    def __init__(
        self, resource: str, command: Command, timeout: int, pool: Pool, children: Children, confiner: Confiner
    ) -> None:
        super().__init__(pool, needs_users_credential=bool(command.services))
        self._resource = resource
        self._command = command
        self._timeout = timeout
        self._children = children
        self._confiner = confiner
        self.permissions: Sequence[Permission] = ()
        """Set before the start, once the confiner knows every command."""
        self._connections = [RequiredConnection(service) for service in command.services]
        self._known = KnownOffers(command)
        self._is_in_portal = False
        self._is_closed = False
        self._has_reported_stray_output = False

    def start(self) -> None:
        self._children.begin_serving(self._resource, self._command, self.permissions)

    async def close(self) -> None:
        self._is_closed = True
        self._children.stop_serving(self._resource, self._command)

    async def why_unreachable(self) -> str:
        return "" if self._command.is_found else f"The command {self._command.argv_as_written[0]} was not found."

    async def list_tools(self, link: IssuerLink) -> tuple[Viewer, list[Any]]:
        recipe = Recipe(self._command, self._timeout, {}, self.permissions)
        async with own_listing.OwnProcesses(recipe, link, self._children, self._confiner) as own:
            tools = await own.list_tools()
            if self._is_in_portal:
                self._known.preview = await own.preview()
        return own.viewer, tools

    def join_portal(self) -> None:
        if not self._is_in_portal:
            self._is_in_portal = True
            self.health.listed_at = -math.inf  # It may have been listed already, with no preview.

    def connections_for(self, request: Request) -> Sequence[RequiredConnection]:
        return self._connections if self._connections and _needs_child(request.awaiting_reply) else ()

    async def send(self, request: Request, response: ResponseWriter) -> None:
        if request.scope["method"] == "POST":
            await self._post(request, response)
        elif request.is_get and b"mcp-session-id" in request.headers:
            await self._listen(request, response)
        else:  # DELETE too: no session is stored, so none can be ended.
            await Response(None, 405, {"allow": "GET, POST"})(request.scope, request.receive, response.send)

    async def _listen(self, request: Request, response: ResponseWriter) -> None:
        client = Sender.of(request)
        key = ChildKey.of(self._resource, client, is_shared=self._command.is_shared)
        with closing(Outbox(request, response, is_modern=client.is_modern)) as outbox:
            outbox.keep_open()
            self._children.add_listener(key, client.session, outbox)
            try:
                await outbox.deliver(timeout=None, until_client_leaves=True)
            finally:
                self._children.remove_listener(key, client.session, outbox)

    async def _post(self, request: Request, response: ResponseWriter) -> None:
        client = Sender.of(request)
        key = ChildKey.of(self._resource, client, is_shared=self._command.is_shared)
        awaiting_reply = request.awaiting_reply
        if not all(_is_usable_id(message.id) for message in awaiting_reply):
            raise RpcError(jsonrpc.INVALID_REQUEST, "A request's id must be an integer or a short, printable string.")
        for message in request.messages:
            if not message.is_request:
                self._take_without_answering(key, client, message)
        if not awaiting_reply:
            await Response(None, 202)(request.scope, request.receive, response.send)
        elif not _needs_child(awaiting_reply):
            await response.finish([_reply_to_ping(awaiting_reply[0], client)], 404 if client.is_modern else 200)
        elif not (FROM_PORTAL in request.scope and await self._answer_without_child(request, response, key, client)):
            await self._ask_child(request, response, key, client)

    async def _answer_without_child(
        self, request: Request, response: ResponseWriter, key: ChildKey, client: Sender
    ) -> bool:
        """The portal asks all its members at once, which should start no process. Return False if one is needed."""
        [message] = request.messages
        if message.method == "tools/call" or any(child.takes_calls for child in self._children.running_for(key)):
            return False
        if message.method == "subscriptions/listen" and not message.referred_targets:
            with closing(Outbox(request, response, is_modern=True)) as outbox:
                outbox.keep_open()
                with self._children.ending_at_start(key, outbox):
                    await outbox.deliver(timeout=None, until_client_leaves=True)
            return True
        if message.method in _ANSWERS_OF_NO_PROCESS:
            await response.finish([message.result_reply(dict(_ANSWERS_OF_NO_PROCESS[message.method]))])
            return True
        offer = self._known.find(key, client, _credentials_of(request), request.link)
        answer = offer.answer(message, client, is_shared=self._command.is_shared) if offer else None
        if offer is None or answer is None:
            return False
        if offer.server.is_modern and not client.is_modern:
            response.last_edit = structured_output.make_legacy
        session = [(b"mcp-session-id", client.session.encode())] if message.method == "initialize" else []
        await response.finish([answer], headers=session)
        return True

    async def _ask_child(self, request: Request, response: ResponseWriter, key: ChildKey, client: Sender) -> None:
        credentials = request.credentials or RequestCredentials()
        recipe = Recipe(self._command, self._timeout, _credentials_of(request), self.permissions)
        self._retire_if_tools_changed(request, key)
        running = self._children.running_for(key)
        current = running[-1] if running and running[-1].takes_calls else None
        if current and (current.hang_check.running or current.is_silent_for(self._timeout)):
            await current.hang_check.wait()
        try:
            child = self._children.get_or_start(key, recipe, self._confiner, client)
            child.report = partial(self._report, request.link, request.caller)
            child.access.follow(request.link)
            if child is not current and FROM_PORTAL in request.scope:
                self._known.learn_from(child, key, client, partial(self._announce_change, key))
            if not self._command.is_shared:
                child.access.add_grant(request.token_state.gid)
            with closing(Outbox(request, response, is_modern=client.is_modern)) as outbox:
                await self._exchange(request, response, child, client, outbox)
        except Refusal as failure:
            if credentials.missing and failure.reason == "command failed":  # Many exit without a credential.
                raise credentials.missing from None
            self._report(request.link, request.caller, failure)
            # As JSON-RPC errors, which clients show, under the status that says what kind of trouble it is.
            errors = [message.error_reply(failure.description) for message in request.awaiting_reply]
            headers = [(b"retry-after", b"%d" % failure.retry_after)] if failure.retry_after else []
            await response.finish(errors, failure.status, headers)
        finally:
            if self._is_closed:  # This request began before a reload, and may have started a child since.
                self._children.retire_outdated(self._resource)

    def _announce_change(self, key: ChildKey) -> None:
        for name in ("tools", "prompts", "resources"):
            self._children.broadcast(key, Message.notification(f"notifications/{name}/list_changed"), Sessions())

    def _report(self, link: IssuerLink, caller: Caller, failure: Refusal) -> None:
        """Put a failure into the proxy's log, and into the timeline of the caller's attempt."""
        if failure.reason == "command failed" and not self._connections:  # Else it may be one user's credential.
            self.health.note("failing", f"{failure.description} {failure.remedy}")
        records.note_refusal(self._resource, failure)
        link.reporter.report_upstream_failure(caller.claims.get("gid"), failure)

    def _retire_if_tools_changed(self, request: Request, key: ChildKey) -> None:
        """A process from before the server's update would go on listing the definitions that an admin has replaced."""
        if self._command.is_shared:  # The change was seen in this very process.
            return
        changed_at = request.link.tool_rules.sent.last_missed_change(request.token_state.viewer)
        for child in self._children.running_for(key):
            if child.start_tick < changed_at:
                child.retire()

    def _take_without_answering(self, key: ChildKey, client: Sender, message: Message) -> None:
        """Other notifications are dropped. They are about the session, or its roots, and the child knows of neither."""
        for child in self._children.running_for(key):
            if message.method is None:
                if child.calls:
                    child.calls.take_answer(client, message)
            elif message.method == "notifications/cancelled" and not client.is_modern:
                _cancel(child, client, message.params.get("requestId"))

    async def _exchange(
        self, request: Request, response: ResponseWriter, child: Child, client: Sender, outbox: Outbox
    ) -> None:
        """Raises Refusal only before anything has been sent to the child."""
        if request.methods[0] == "initialize" and not client.is_modern:
            outbox.headers.append((b"mcp-session-id", client.session.encode()))
        was_starting = child.is_starting
        if was_starting:
            await _wait_for_start(child, outbox)
        if not outbox.has_client:  # It has given up waiting, so it must not find later that the call has run.
            return
        server, calls = child.opened()
        self.health.note_call()
        if server.is_modern and not client.is_modern:
            response.last_edit = structured_output.make_legacy

        awaiting_reply = request.awaiting_reply
        outbox.unanswered = len(awaiting_reply)
        sent: list[ChildCall] = []
        try:
            for message in awaiting_reply:
                if was_starting and (client.identity, message.id) in child.cancelled_while_starting:
                    outbox.answer(message.error_reply("The request was cancelled."))
                elif answer := self._own_answer(message, client, server):
                    outbox.answer(answer)
                elif call := calls.send(message, client, outbox):
                    sent.append(call)
                    child.note_request_sent()
            if len(awaiting_reply) == 1 and awaiting_reply[0].method in jsonrpc.LISTENING_METHODS:
                await outbox.deliver(timeout=None, until_client_leaves=True)
            else:
                with child.in_use():
                    await self._deliver(request, child, calls, sent, outbox, is_modern=client.is_modern)
        finally:
            for call in sent:  # The client has left, or the guard has ended the request.
                calls.cancel(call, "The request was cancelled.")
        self._report_trouble(request, child)

    def _own_answer(self, message: Message, client: Sender, server: ChildInfo) -> Message | None:
        """None if the request is for the child."""
        is_shared = self._command.is_shared
        if message.method == ("server/discover" if client.is_modern else "initialize"):
            return Message.response(message.id, result=revisions.introduction(server, client, is_shared=is_shared))
        if message.method == "ping":
            return _reply_to_ping(message, client)
        if not _is_carried(str(message.method), client, server, is_shared):
            return message.error_reply("Method not found", jsonrpc.METHOD_NOT_FOUND)
        return None

    async def _deliver(
        self, request: Request, child: Child, calls: Calls, sent: list[ChildCall], outbox: Outbox, *, is_modern: bool
    ) -> None:
        try:
            # A modern client cancels by leaving. A legacy one must say so, and its call goes on without it.
            await outbox.deliver(self._timeout, until_client_leaves=is_modern)
        except TimeoutError:
            failure = child.timeout_failure(self._timeout)
            self._report(request.link, request.caller, failure)
            for call in sent:
                calls.cancel(call, f"{failure} {MAY_HAVE_RUN}")
            child.hang_check.start()
            await outbox.deliver(timeout=None, until_client_leaves=True)

    def _report_trouble(self, request: Request, child: Child) -> None:
        if child.failure:
            self._report(request.link, request.caller, child.failure)
        elif child.stray_line and not self._has_reported_stray_output:
            self._has_reported_stray_output = True  # Once, since the server works all the same.
            self._report(request.link, request.caller, failures.stray_output(child.stray_line))


def _credentials_of(request: Request) -> dict[str, str]:
    """By the service's name."""
    found = request.credentials.found if request.credentials else {}
    return {required.service: credential.value for required, credential in found.items()}


def _needs_child(awaiting_reply: list[Message]) -> bool:
    """We answer a lone ping ourselves, so that it does not keep a process from being idle."""
    return len(awaiting_reply) > 1 or any(message.method != "ping" for message in awaiting_reply)


def _reply_to_ping(ping: Message, client: Sender) -> Message:
    if client.is_modern:  # MCP 2026-07-28 has no ping.
        return ping.error_reply("Method not found", jsonrpc.METHOD_NOT_FOUND)
    return ping.result_reply({})


async def _wait_for_start(child: Child, outbox: Outbox) -> None:
    """A first `npx -y` may take a minute. The response is kept alive meanwhile, as some clients never try again."""
    outbox.watch_client()
    with child.in_use():
        while child.is_starting and outbox.has_client:
            await outbox.keep_alive()
            await child.wait_for_start(_LOOK_AT_CLIENT_EVERY)


def _cancel(child: Child, client: Sender, request_id: object) -> None:
    if child.calls:
        child.calls.cancel_by_request_id(client, request_id)
    elif _is_usable_id(request_id) and len(child.cancelled_while_starting) < _MAX_EARLY_CANCELLATIONS:
        child.cancelled_while_starting.add((client.identity, request_id))


def _is_carried(method: str, client: Sender, server: ChildInfo, is_shared: bool) -> bool:
    if method in ("initialize", "server/discover") or method.startswith("notifications/"):
        return False
    if method == "subscriptions/listen":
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
