"""Listening to one member for as long as the client listens to the portal."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy.portal import member_client, rewriting
from authsrv.proxy.portal.exchange import MemberError, never_leaves
from authsrv.proxy.portal.member_client import Listener, MemberClient, NotConnectedError
from authsrv.proxy.portal.openings import Opening

LIST_CHANGES: dict[str, str] = {
    f"notifications/{name}/list_changed": f"{name}ListChanged" for name in ("tools", "prompts", "resources")
}
"""For each notification, its key in the filter of a modern subscription."""
SHORTEST_RETRY = 1.0
_LONGEST_RETRY = 60
_CLOSE_WITHIN = 2
_OF_SUBSCRIPTIONS = ("resourceSubscriptions", "taskIds")


class _CannotListenError(MemberError):
    """The member has no such stream, and asking again would not change that."""


class MemberStream:
    def __init__(
        self,
        member: MemberClient,
        wanted: JsonObject,
        deliver: Callable[[Message], None],
        on_return: Callable[[], None],
    ) -> None:
        """`on_return` is called when the member answers again, after a time in which its lists may have changed."""
        self.wanted = wanted
        """As the filter of a modern subscription. What the member refuses is taken out."""
        self.has_tried = asyncio.Event()
        self._member = member
        self._client = member.client
        self._deliver = deliver
        self._on_return = on_return
        self._may_have_missed_changes = False
        self._opening = Opening("")

    async def run(self) -> None:
        delay = 0.0
        while not self._member.member.problem:
            began_at = clock.ticks()
            try:
                await self._listen_once()
                # A command's stream ends when its process starts or stops.
                self._may_have_missed_changes = self._member.member.is_command
            except _CannotListenError:
                self._note_listening()
                return
            except (MemberError, Refusal) as error:
                self._may_have_missed_changes = True
                self.has_tried.set()
                if isinstance(error, NotConnectedError):
                    await self._until_listed(error.ends_with)
                    delay = 0
            if clock.ticks() - began_at > _LONGEST_RETRY:
                delay = 0
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, SHORTEST_RETRY), _LONGEST_RETRY)
        self.has_tried.set()

    async def _until_listed(self, ids: list[str]) -> None:
        link = self._client.request.link
        has_polled = asyncio.Event()
        link.poll_listeners.add(has_polled.set)
        try:
            while await has_polled.wait() and not link.tokens.revocations.lists_any(ids):
                has_polled.clear()
        finally:
            link.poll_listeners.discard(has_polled.set)

    def _note_listening(self) -> None:
        if self._may_have_missed_changes:
            self._may_have_missed_changes = False
            self._on_return()
        self.has_tried.set()

    async def _listen_once(self) -> None:
        opening = await self._member.open()
        if not opening.is_modern and self._client.session:
            return await self._get(opening)
        if opening.is_modern:
            try:
                return await self._subscribe(opening)
            except _CannotListenError:
                if not self._member.member.is_command:  # The bridge speaks both eras, and its child only one.
                    raise
        await self._listen_in_own_session()

    async def _subscribe(self, opening: Opening) -> None:
        request = self._member.own_request(opening, "subscriptions/listen", {"notifications": self.wanted})
        response = await self._read(opening, request)
        if response is None or not response.is_error:
            return
        if object_at(response.fields, "error").get("code") == jsonrpc.METHOD_NOT_FOUND:
            raise _CannotListenError
        if any(key in self.wanted for key in _OF_SUBSCRIPTIONS):  # One of those may be what is refused.
            self.wanted = {key: value for key, value in self.wanted.items() if key not in _OF_SUBSCRIPTIONS}
            return await self._subscribe(opening)
        member_client.result_of(response)

    async def _listen_in_own_session(self) -> None:
        """A legacy session has one stream, and a modern client may open several."""
        opening = await self._member.initialize()
        try:
            self.wanted.pop("taskIds", None)
            for uri in list(self.wanted.get("resourceSubscriptions", ())):
                if (await self._member.ask_in(opening, "resources/subscribe", {"uri": uri})).is_error:
                    self.wanted["resourceSubscriptions"].remove(uri)
            await self._get(opening)
        except _CannotListenError:
            self.wanted.pop("resourceSubscriptions", None)
            raise
        finally:
            with suppress(TimeoutError, Refusal):
                async with asyncio.timeout(_CLOSE_WITHIN):
                    await self._member.close(opening)

    async def _get(self, opening: Opening) -> None:
        await self._read(opening, None)

    async def _read(self, opening: Opening, request: Message | None) -> Message | None:
        """Return when the stream ends. If the member answers the request in JSON instead, return that response."""
        self._opening = opening
        answer = await self._member.send_in(opening, request, Listener(self._on_event, lambda: False, never_leaves))
        if answer.status == 200 and not answer.body:
            return None
        if request:
            return member_client.response_in(answer, request.id)
        if opening is self._member.opened() and await self._member.is_lost(opening, answer):
            await self._member.open(lost=opening)
            raise answer.as_error()
        raise _CannotListenError if answer.status in (200, 400, 404, 405, 406, 501) else answer.as_error()

    async def _on_event(self, data: bytes) -> None:
        if not data and not (self._opening.is_modern and self._awaits_acknowledgement):
            self._note_listening()
        for message in rewriting.parse(data):
            if message.method == "notifications/subscriptions/acknowledged":
                self._keep_only_honoured(object_at(message.params, "notifications"))
                self._note_listening()
            elif message.method is not None and self._may_pass(message):
                rewriting.for_client(self._member.member.short_name, message)
                self._deliver(message)
            elif message.is_request:
                await self._member.turn_down(self._opening, message)

    @property
    def _awaits_acknowledgement(self) -> bool:
        """A command that is not running sends none."""
        return not self._member.member.is_command or any(key in self.wanted for key in _OF_SUBSCRIPTIONS)

    def _keep_only_honoured(self, honoured: JsonObject) -> None:
        for key in _OF_SUBSCRIPTIONS:
            if not honoured.get(key):
                self.wanted.pop(key, None)

    def _may_pass(self, message: Message) -> bool:
        is_progress = message.method == "notifications/progress"
        if is_progress and not self._member.may_report_progress(message.params.get("progressToken")):
            return False
        if self._client.session and not self._opening.is_modern:
            return True
        if message.is_request:
            return False
        if message.method == "notifications/resources/updated":
            return bool(self.wanted.get("resourceSubscriptions"))
        if str(message.method).startswith("notifications/tasks"):
            return bool(self.wanted.get("taskIds"))
        return message.method in LIST_CHANGES
