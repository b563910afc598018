"""Carrying one request of the client's to its member, and the member's messages back."""

import asyncio
from collections.abc import Callable

from starlette.types import Message as AsgiMessage

from authsrv.guard.call.reply import Reply
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.plain_response import as_plain_response
from authsrv.proxy import eras, structured_output
from authsrv.proxy.backends import outbox
from authsrv.proxy.portal import member_client, rewriting
from authsrv.proxy.portal.exchange import MemberError
from authsrv.proxy.portal.member_client import Listener, MemberClient
from authsrv.proxy.portal.openings import Opening

_MODERN_META_KEYS = (jsonrpc.VERSION_KEY, jsonrpc.CAPABILITIES_KEY, eras.CLIENT_INFO_KEY, eras.LOG_LEVEL_KEY)
_PARAMS_OF_ONE_ERA = ("task", "inputResponses", "requestState")
_CANCEL_WITHIN = 5


class Relay:
    def __init__(
        self,
        member: MemberClient,
        request: Message,
        params: JsonObject,
        response: ResponseWriter,
        takes_notification: Callable[[MemberClient, Message], bool],
    ) -> None:
        """`params` are the request's, with the member's own name or URI.

        `takes_notification` is shown each of the member's notifications, and returns True to keep it off this stream.
        """
        self._member = member
        self._client = member.client
        self._request = request
        self._params = params
        self._response = response
        self._takes_notification = takes_notification
        self._opening: Opening | None = None
        """Set once the request has been sent."""
        self._sent_id: object = request.fields["id"]
        self.is_finished = False
        self._has_client = True
        self._is_cancelled = False
        self._has_members_stream_begun = False
        self._deadline: asyncio.Timeout | None = None

    async def run(self) -> None:
        """Raises MemberError if the client has not been answered."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                opening = self._member.opened()
                if opening is None or self._member.is_due_for_ping(opening):
                    opening = await self._open_while_client_waits()
                if opening:
                    await self._send(opening)
        except TimeoutError:
            if not self.is_finished:
                await self._finish(self._request.error_reply("The request was cancelled."))
        finally:
            self._deadline = None
        if not self._has_client and not self.is_finished and self._client.is_modern:  # That is how it cancels.
            await self.tell_member_to_stop()

    async def _open_while_client_waits(self, lost: Opening | None = None) -> Opening | None:
        """None if the client leaves first. It must not find later that the call has run."""
        opening = asyncio.ensure_future(self._member.open(lost) if lost else self._member.open_for_call())
        leaving = asyncio.ensure_future(self._until_client_leaves())
        try:
            while not (opening.done() or leaving.done()):
                waited = (opening, leaving)
                done, _ = await asyncio.wait(waited, timeout=outbox.KEEP_ALIVE_EVERY, return_when="FIRST_COMPLETED")
                if not done:
                    await self._stream([])
            return opening.result() if self._has_client else None
        finally:
            opening.cancel()
            leaving.cancel()

    async def _send(self, opening: Opening) -> None:
        listener = Listener(self._on_event, lambda: self.is_finished or not self._has_client, self._until_client_leaves)
        answer = await self._member.send_in(opening, self._request_for(opening), listener)
        if await self._member.is_lost(opening, answer):  # So the member has run nothing.
            self._opening = None
            if self._is_cancelled:
                raise TimeoutError
            if renewed := await self._open_while_client_waits(lost=opening):
                answer = await self._member.send_in(renewed, self._request_for(renewed), listener)
        if self.is_finished or not self._has_client:
            return
        if answer.status == 200 and self._needs_no_change(answer.body):
            await self._finish_with(Reply(answer.body))
        else:
            await self._finish(self._for_client(member_client.response_in(answer, self._sent_id)))

    async def _until_client_leaves(self) -> AsgiMessage:
        message = await self._client.request.receive()  # The body has been read, so this is the disconnect.
        self._has_client = False
        return message

    # To the member

    def _request_for(self, opening: Opening) -> Message:
        self._opening = opening
        params = self._params
        if self._client.session and "progressToken" in self._request.meta:
            self._member.note_progress_token(self._request.meta["progressToken"])
        if opening.is_modern != self._client.is_modern:
            params = {name: value for name, value in params.items() if name not in _PARAMS_OF_ONE_ERA}
            meta = {key: value for key, value in self._request.meta.items() if key not in _MODERN_META_KEYS}
            if opening.is_modern:
                meta |= eras.envelope(self._client.capabilities_for(modern_member=True))
            params["_meta"] = meta
        if opening.session_id and not self._client.session:  # All of this client's processes share that session.
            self._sent_id = member_client.new_request_id()
        return Message.request(self._sent_id, str(self._request.method), params)

    async def cancel(self, notification: Message) -> None:
        """A legacy client has cancelled the request. A modern member is told by the end of the connection."""
        self._is_cancelled = True
        if self._opening and not self._opening.is_modern:
            notification.params["requestId"] = self._sent_id
            await self._member.tell(self._opening, notification)
        elif self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def tell_member_to_stop(self) -> None:
        """Without a session, the end of the connection has told it."""
        if self._opening and self._opening.session_id:
            cancelled = Message.notification("notifications/cancelled", {"requestId": self._sent_id})
            try:
                async with asyncio.timeout(_CANCEL_WITHIN):
                    await self._member.tell(self._opening, cancelled)
            except (TimeoutError, Refusal):
                return

    # To the client

    @property
    def _is_same_era(self) -> bool:
        return self._opening is not None and self._opening.is_modern == self._client.is_modern

    def _needs_no_change(self, data: bytes) -> bool:
        """The usual result of a tool is passed on as bytes."""
        plain = as_plain_response(data) if self._is_same_era else None
        if plain is None or plain.id != self._request.id or self._sent_id != self._request.id:
            return False
        reply = Reply(data)
        return not (reply.mentions(b'"uri"') or reply.mentions(b"resourceUri") or reply.mentions(b"outputTemplate"))

    async def _on_event(self, data: bytes) -> None:
        if self.is_finished:
            return
        if not data:
            if self._has_members_stream_begun:  # Until it needs keeping alive, the answer may still go as JSON.
                await self._stream([])
            self._has_members_stream_begun = True
        elif self._needs_no_change(data):
            await self._finish_with(Reply(data))
        else:
            for message in rewriting.parse(data):
                await self._on_message(message)

    async def _on_message(self, message: Message) -> None:
        if member_client.is_response_to(message, self._sent_id):
            await self._finish(self._for_client(message))
        elif message.is_request and not (self._is_same_era and self._client.session) and self._opening:
            await self._member.turn_down(self._opening, message)
        elif message.method is not None and self._may_pass(message):
            rewriting.for_client(self._member.member.short_name, message)
            await self._stream([Reply(message.encode())])

    def _may_pass(self, message: Message) -> bool:
        if message.is_request:
            return True
        if message.method == "notifications/progress":  # No member may report on another's call.
            token = self._request.meta.get("progressToken")
            return token is not None and message.params.get("progressToken") == token
        return not self._takes_notification(self._member, message) and self._is_same_era

    def _for_client(self, response: Message) -> Message:
        rewriting.for_client(self._member.member.short_name, response)
        if response.is_error:
            error = response.fields.get("error")
            if not isinstance(error, dict):
                raise MemberError("Its reply has neither a result nor an error.")
            return Message.response(
                self._request.id, error=eras.as_modern_error(error) if self._client.is_modern else error
            )
        result = response.result
        if self._client.is_modern and not self._is_same_era:
            result = eras.as_modern_result(result, self._request.method)
        elif not self._is_same_era:
            if result.get("resultType") == "input_required":
                raise MemberError(f"It asks for input, which only a client of MCP {eras.MODERN} can give it.")
            result = eras.as_legacy_result(result)
            structured_output.make_result_legacy(result)
        return Message.response(self._request.id, result=result)

    async def _stream(self, replies: list[Reply]) -> None:
        if outbox.may_stream(self._client.request):
            await self._response.send_events(replies, is_last=False)

    async def _finish(self, response: Message) -> None:
        await self._finish_with(
            Reply(response.encode()), eras.modern_status(response) if self._client.is_modern else 200
        )

    async def _finish_with(self, reply: Reply, status: int = 200) -> None:
        self.is_finished = True
        if self._response.status is None:
            await self._response.send_json([reply], status)
        elif b"\n" in reply.raw or b"\r" in reply.raw:  # An event's data is one line. In JSON, these are only space.
            await self._response.send_events([Reply(bytes(reply.raw).translate(None, b"\r\n"))], is_last=True)
        else:
            await self._response.send_events([reply], is_last=True)
