"""The requests in flight at one child, and which client gets each message that it prints.

Many sessions use one child, and all of them count their ids from 1. So the child sees only ids of our own.
"""

import asyncio
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from authsrv.guard.call.reply import Reply
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import METHOD_NOT_FOUND, SUBSCRIPTION_KEY, JsonObject, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy.backends.outbox import Outbox
from authsrv.proxy.backends.stdio import revisions
from authsrv.proxy.backends.stdio.revisions import ChildInfo, Sender
from authsrv.proxy.backends.stdio.sessions import Sessions

WAIT_AFTER_NULL_ID = 1.0
"""An error without an id may be about one of our notifications, so the call has this long to get its own answer."""

_MAX_QUESTIONS = 100
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")
_DIGITS = re.compile("[0-9]{1,18}")

Broadcast = Callable[[Message, Sessions], None]
"""Passes a notification to every legacy session that is listening and wants it."""


@dataclass(eq=False, slots=True)
class ChildCall:
    """A client's request, of any method, that the child has been sent under the id `id`."""

    id: int
    request: Message
    client: Sender
    outbox: Outbox

    @property
    def only_listens(self) -> bool:
        return self.request.method in jsonrpc.LISTENING_METHODS


@dataclass(frozen=True)
class _ChildQuestion:
    """A child's request that a client has yet to answer."""

    childs_id: object
    call: ChildCall


def encode(message: Message) -> bytes:
    """One line of ASCII: a child may read in another encoding than UTF-8, or take U+2028 for the end of a line."""
    encoded = message.encode()
    if encoded.isascii():
        return encoded
    return _BEYOND_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], encoded.decode()).encode()


def as_our_id(echoed: object) -> int | None:
    """Our ids are integers, since some servers take no others. Some write them back as strings."""
    if isinstance(echoed, str) and _DIGITS.fullmatch(echoed):
        return int(echoed)
    return echoed if type(echoed) is int else None


class Calls:
    def __init__(
        self,
        server: ChildInfo,
        ids: Iterator[int],
        write_line: Callable[[bytes], None],
        broadcast: Broadcast,
        *,
        is_shared: bool,
    ) -> None:
        self._server = server
        self._ids = ids
        self._write_line = write_line
        self._broadcast = broadcast
        self._is_shared = is_shared
        self._calls: dict[int | None, ChildCall] = {}
        self._questions: dict[object, _ChildQuestion] = {}
        self._sessions = Sessions()
        self.list_changes = 0
        """How often the child has said that one of its lists has changed."""

    @property
    def in_flight(self) -> list[ChildCall]:
        return [call for call in self._calls.values() if not call.only_listens]

    def _write(self, message: Message) -> None:
        self._write_line(encode(message))

    # From clients

    def send(self, request: Message, client: Sender, outbox: Outbox) -> ChildCall | None:
        """Return None if the child need not be asked, and the request has been answered."""
        call = ChildCall(next(self._ids), request, client, outbox)
        params = revisions.params_for_child(request, client, self._server, call.id, is_shared=self._is_shared)
        if answer := self._note_in_session(request, client.session, params):
            outbox.answer(answer)
            return None
        self._write(Message.request(call.id, str(request.method), params))
        self._calls[call.id] = call
        return call

    def _note_in_session(self, request: Message, session: str, params: JsonObject) -> Message | None:
        """Keep one session's wishes from undoing another's. Return our own answer, if the child must not be told."""
        uri = str(params.get("uri"))
        if request.method == "logging/setLevel":
            params["level"] = self._sessions.set_level(session, params.get("level"))
        elif request.method == "resources/subscribe":
            if not self._sessions.subscribe(session, uri):
                return request.error_reply("This session has too many subscriptions. End some first.")
        elif request.method == "resources/unsubscribe":
            self._sessions.unsubscribe(session, uri)
            if self._sessions.has_subscriber(uri):
                return request.result_reply({})
        return None

    def cancel(self, call: ChildCall, description: str) -> None:
        """Tell the child to stop, and answer the client with an error. A call that has ended is left alone."""
        self._cancel_with(call, call.request.error_reply(description))

    def _cancel_with(self, call: ChildCall, reply: Message) -> None:
        if call.id in self._calls:
            self._write(Message.notification("notifications/cancelled", {"requestId": call.id}))
            self._end(call, reply)

    def cancel_by_request_id(self, client: Sender, request_id: object) -> None:
        for call in list(self._calls.values()):
            if call.request.id == request_id and call.client.identity == client.identity:
                self.cancel(call, "The request was cancelled.")

    def take_answer(self, client: Sender, response: Message) -> None:
        """A client's response reaches the child only if this very session was asked."""
        question = self._questions.get(response.id)
        if question is None or question.call.client.identity != client.identity:
            return
        if response.is_error:
            self._write(Message.response(question.childs_id, error=response.fields["error"]))
        elif revisions.has_roots(response.fields["result"]):
            self._write(Message.error(question.childs_id, "The client's answer cannot be used."))
        else:
            self._write(Message.response(question.childs_id, result=response.result))
        del self._questions[response.id]
        question.call.outbox.note_question_settled()

    def end_all(self, description: str) -> None:
        """The process is ending. Nothing is sent again, since it may have run."""
        self._questions.clear()
        for call in list(self._calls.values()):
            if call.only_listens:  # MCP, Subscriptions, Graceful Closure
                self._end(call, call.request.result_reply({"_meta": {SUBSCRIPTION_KEY: call.request.id}}))
            else:
                self._end(call, call.request.error_reply(description))

    def _end(self, call: ChildCall, reply: Message) -> None:
        del self._calls[call.id]
        call.outbox.answer(reply)
        for our_id, question in list(self._questions.items()):
            if question.call is call:
                del self._questions[our_id]
                self._write(Message.error(question.childs_id, "The client's call has ended."))

    # From the child

    def receive(self, message: Message) -> None:
        if message.method is not None:
            with suppress(InputError):  # It cannot be encoded again. That must not end the other calls.
                if message.is_request:
                    self._on_request(message)
                else:
                    self._on_notification(message)
        elif message.fields.get("id") is None:
            self._on_response_without_id(message)
        else:
            self._on_response(message)

    def awaits(self, response: Message) -> bool:
        return self._find(response.id) is not None

    def _find(self, echoed_id: object) -> ChildCall | None:
        return self._calls.get(as_our_id(echoed_id))

    def _on_response(self, response: Message) -> None:
        call = self._find(response.id)
        if call is None:  # It was cancelled.
            return
        if call.only_listens:
            _replace_subscription_id(response.result, call)
        if call.request.method == "resources/subscribe" and response.is_error:
            self._sessions.unsubscribe(call.client.session, str(call.request.params.get("uri")))
        reply = revisions.reply_for_client(response, call.request, call.client, self._server, is_shared=self._is_shared)
        self._end(call, reply)

    def _on_response_without_id(self, response: Message) -> None:
        """JSON-RPC §5: a server that cannot read a request answers with the id null. With one call, it is that one.

        Not in a shared process, where another user could cause such an error in order to end the call.
        """
        error = object_at(response.fields, "error")
        # A server that has read a request's method has read its id, so that error is about a notification.
        if self._is_shared or len(self._calls) != 1 or not error or error.get("code") == METHOD_NOT_FOUND:
            return
        [call] = self._calls.values()
        reply = Message.response(call.request.id, error=error)
        asyncio.get_running_loop().call_later(WAIT_AFTER_NULL_ID, self._cancel_with, call, reply)

    def _on_request(self, request: Message) -> None:
        """stdio does not say which call a request belongs to, so it is relayed only when there is just one."""
        call = self._only_call()
        capability = revisions.CAPABILITY_FOR.get(str(request.method))
        if capability is None or self._server.is_modern:
            refusal = request.error_reply("Only sampling and elicitation are relayed.", METHOD_NOT_FOUND)
        elif call is None:
            why = "A request is relayed only from a user's own process, while it serves exactly one call."
            refusal = request.error_reply(why)
        elif capability not in call.client.capabilities_for(modern_child=False, is_shared=self._is_shared):
            refusal = request.error_reply(f"The client cannot be asked for {capability}.", METHOD_NOT_FOUND)
        else:
            our_id = secret.new_id()
            relayed = Reply.of(Message.of(request.fields | {"id": our_id}))
            if len(self._questions) < _MAX_QUESTIONS and call.outbox.pass_on(relayed, is_question=True):
                self._questions[our_id] = _ChildQuestion(request.id, call)
                return
            refusal = request.error_reply("The client is not listening.")
        self._write(refusal)

    def _only_call(self) -> ChildCall | None:
        """Never in a shared process, where the message may be left over from another user's call."""
        in_flight = self.in_flight
        return in_flight[0] if len(in_flight) == 1 and not self._is_shared else None

    def _on_notification(self, notification: Message) -> None:
        method = str(notification.method)
        params = notification.params
        self.list_changes += method.endswith("/list_changed")
        if SUBSCRIPTION_KEY in notification.meta:
            call = self._find(notification.meta[SUBSCRIPTION_KEY])
            if call and call.only_listens:
                _replace_subscription_id(params, call)
                call.outbox.pass_on(Reply.of(notification))
        elif method == "notifications/progress":
            call = self._find(params.get("progressToken"))
            if call and "progressToken" in call.request.meta:
                params["progressToken"] = call.request.meta["progressToken"]
                call.outbox.pass_on(Reply.of(notification))
        elif method == "notifications/cancelled":
            self._on_cancelled(notification)
        elif method == "notifications/message" and (call := self._only_call()):
            is_of_same_era = call.client.is_modern == self._server.is_modern
            if is_of_same_era and self._sessions.wants(call.client.session, notification):
                call.outbox.pass_on(Reply.of(notification))
        elif not self._server.is_modern and (not self._is_shared or method.endswith("/list_changed")):
            self._broadcast(notification, self._sessions)

    def _on_cancelled(self, notification: Message) -> None:
        """A modern child ends a subscription so, and a legacy one withdraws a request of its own."""
        cancelled_id = notification.params.get("requestId")
        if self._server.is_modern and (call := self._find(cancelled_id)):
            self._end(call, call.request.error_reply("The MCP server ended the request."))
        for our_id, question in list(self._questions.items()):
            if question.childs_id == cancelled_id:
                del self._questions[our_id]
                notification.params["requestId"] = our_id
                question.call.outbox.note_question_settled()
                question.call.outbox.pass_on(Reply.of(notification))
                return


def _replace_subscription_id(holder: JsonObject, call: ChildCall) -> None:
    holder["_meta"] = object_at(holder, "_meta") | {SUBSCRIPTION_KEY: call.request.id}
