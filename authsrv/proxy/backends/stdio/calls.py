"""The requests in flight at one child, and which client gets each message that it prints.

Many sessions use one child, and all of them count their ids from 1. So the child sees only ids of our own.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from authsrv.protocol import jsontext, secret
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import Message, object_at
from authsrv.proxy.backends.stdio import revisions
from authsrv.proxy.backends.stdio.outbox import Outbox, rpc_error
from authsrv.proxy.backends.stdio.revisions import SUBSCRIPTION_KEY, Client, Server

LISTEN = "subscriptions/listen"
_MAX_QUESTIONS = 100
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")


@dataclass(eq=False, slots=True)
class Call:
    """A client's request, of any method."""

    id: int
    request: Message
    client: Client
    outbox: Outbox

    @property
    def only_listens(self) -> bool:
        return bool(self.request["method"] == LISTEN)


@dataclass(frozen=True)
class _Question:
    """A child's request that a client has yet to answer."""

    childs_id: object
    call: Call


def encode(message: Message) -> bytes:
    """One line of ASCII: a child may read in another encoding than UTF-8, or take U+2028 for the end of a line."""
    encoded = jsontext.encode_message({"jsonrpc": "2.0", **message})
    if encoded.isascii():
        return encoded
    return _BEYOND_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], encoded.decode()).encode()


class Calls:
    def __init__(
        self,
        server: Server,
        write_line: Callable[[bytes], None],
        broadcast: Callable[[Message, int], None],
        *,
        is_shared: bool,
    ) -> None:
        """`broadcast` passes a notification, with its size, to every legacy session that is listening."""
        self._server = server
        self._write_line = write_line
        self._broadcast = broadcast
        self._is_shared = is_shared
        self._ids = itertools.count(1)
        self._calls: dict[object, Call] = {}
        self._questions: dict[object, _Question] = {}

    @property
    def in_flight(self) -> list[Call]:
        return [call for call in self._calls.values() if not call.only_listens]

    def _write(self, message: Message) -> None:
        self._write_line(encode(message))

    # From clients

    def send(self, request: Message, client: Client, outbox: Outbox) -> Call:
        call = Call(next(self._ids), request, client, outbox)
        params = revisions.params_for_child(request, client, self._server, call.id, is_shared=self._is_shared)
        self._write({"id": call.id, "method": request["method"], "params": params})
        self._calls[call.id] = call
        return call

    def cancel(self, call: Call, description: str) -> None:
        """Tell the child to stop, and answer the client with an error. A call that has ended is left alone."""
        if call.id in self._calls:
            self._write({"method": "notifications/cancelled", "params": {"requestId": call.id}})
            self._end(call, rpc_error(description))

    def cancel_by_request_id(self, client: Client, request_id: object) -> None:
        for call in list(self._calls.values()):
            if call.request["id"] == request_id and call.client.identity == client.identity:
                self.cancel(call, "The request was cancelled.")

    def take_answer(self, client: Client, response: Message) -> None:
        """A client's response reaches the child only if this very session was asked."""
        question = self._questions.get(jsonrpc.request_id(response))
        if question is None or question.call.client.identity != client.identity:
            return
        if revisions.is_error(response):
            member = {"error": response["error"]}
        elif revisions.has_roots(response["result"]):
            member = rpc_error("The client's answer cannot be used.")
        else:
            member = {"result": response["result"]}
        self._write({"id": question.childs_id, **member})
        del self._questions[response["id"]]
        question.call.outbox.note_question_settled()

    def end_all(self, description: str) -> None:
        """The process is ending. Nothing is sent again, since it may have run."""
        self._questions.clear()
        for call in list(self._calls.values()):
            if call.only_listens:  # MCP, Subscriptions, Graceful Closure
                self._end(call, {"result": {"resultType": "complete", "_meta": {SUBSCRIPTION_KEY: call.request["id"]}}})
            else:
                self._end(call, rpc_error(description))

    def _end(self, call: Call, member: Message, size: int = 0) -> None:
        del self._calls[call.id]
        call.outbox.answer(call.request["id"], member, size)
        for our_id, question in list(self._questions.items()):
            if question.call is call:
                del self._questions[our_id]
                self._write({"id": question.childs_id, **rpc_error("The client's call has ended.")})

    # From the child

    def receive(self, message: Message, size: int) -> None:
        if "method" not in message:
            self._on_response(message, size)
        elif "id" in message:
            self._on_request(message, size)
        else:
            self._on_notification(message, size)

    def _find(self, our_id: object) -> Call | None:
        return self._calls.get(our_id) if isinstance(our_id, int) else None

    def _on_response(self, response: Message, size: int) -> None:
        call = self._find(response.get("id"))
        if call is None:  # It was cancelled.
            return
        if call.only_listens:
            _replace_subscription_id(object_at(response, "result"), call)
        method = call.request["method"]
        member = revisions.response_for_client(response, method, call.client, self._server, is_shared=self._is_shared)
        self._end(call, member, size)

    def _on_request(self, request: Message, size: int) -> None:
        """stdio does not say which call a request belongs to, so it is relayed only when there is just one."""
        call = self._only_call()
        capability = revisions.CAPABILITY_FOR.get(request["method"])
        if capability is None or self._server.is_modern:
            member = rpc_error("Only sampling and elicitation are relayed.", revisions.METHOD_NOT_FOUND)
        elif call is None:
            member = rpc_error("A request is relayed only from a user's own process, while it serves exactly one call.")
        elif capability not in call.client.capabilities_for(modern_child=False, is_shared=self._is_shared):
            member = rpc_error(f"The client cannot be asked for {capability}.", revisions.METHOD_NOT_FOUND)
        else:
            our_id = secret.new_id()
            if len(self._questions) < _MAX_QUESTIONS and call.outbox.pass_on(request | {"id": our_id}, size):
                self._questions[our_id] = _Question(jsonrpc.request_id(request), call)
                return
            member = rpc_error("The client is not listening.")
        self._write({"id": jsonrpc.request_id(request), **member})

    def _only_call(self) -> Call | None:
        """Never in a shared process, where the message may be left over from another user's call."""
        in_flight = self.in_flight
        return in_flight[0] if len(in_flight) == 1 and not self._is_shared else None

    def _on_notification(self, notification: Message, size: int) -> None:
        method = notification["method"]
        params = object_at(notification, "params")
        if call := self._find(object_at(params, "_meta").get(SUBSCRIPTION_KEY)):
            if call.only_listens:
                _replace_subscription_id(params, call)
                call.outbox.pass_on(notification, size)
        elif method == "notifications/progress":
            call = self._find(params.get("progressToken"))
            if call and "progressToken" in (meta := object_at(call.request, "params", "_meta")):
                params["progressToken"] = meta["progressToken"]
                call.outbox.pass_on(notification, size)
        elif method == "notifications/cancelled":
            self._on_cancelled(notification, size)
        elif method == "notifications/message" and (call := self._only_call()):
            if call.client.is_modern == self._server.is_modern:
                call.outbox.pass_on(notification, size)
        elif not self._server.is_modern and (not self._is_shared or method.endswith("/list_changed")):
            self._broadcast(notification, size)

    def _on_cancelled(self, notification: Message, size: int) -> None:
        """A modern child ends a subscription so, and a legacy one withdraws a request of its own."""
        params = object_at(notification, "params")
        if self._server.is_modern and (call := self._find(params.get("requestId"))):
            self._end(call, rpc_error("The MCP server ended the request."))
        for our_id, question in list(self._questions.items()):
            if question.childs_id == params.get("requestId"):
                del self._questions[our_id]
                question.call.outbox.note_question_settled()
                question.call.outbox.pass_on(notification | {"params": params | {"requestId": our_id}}, size)


def _replace_subscription_id(holder: Message, call: Call) -> None:
    holder["_meta"] = object_at(holder, "_meta") | {SUBSCRIPTION_KEY: call.request["id"]}
