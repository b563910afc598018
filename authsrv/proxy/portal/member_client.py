"""The portal as the client of one member, for one request of its own client: opening, sessions and requests."""

import asyncio
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from starlette.types import Message as AsgiMessage
from starlette.types import Receive

from authsrv import clock
from authsrv.guard import UnreachableError
from authsrv.guard.call import person
from authsrv.guard.shares import SharedCache
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import eras
from authsrv.proxy.backends.http_errors import MAY_HAVE_RUN
from authsrv.proxy.backends.pool import Pool
from authsrv.proxy.portal import rewriting
from authsrv.proxy.portal.client import PortalClient
from authsrv.proxy.portal.exchange import Answer, LackingScopesError, MemberError, OnEvent, Outgoing, exchange
from authsrv.proxy.portal.issuer import PortalIssuer
from authsrv.proxy.portal.openings import Opening
from authsrv.proxy.portal.rosters import Member, Rosters
from authsrv.single_flight import SharedTasks

OPEN_WITHIN = 300
PING_EVERY = 30
_MAX_KEPT_BYTES = 32 * 2**20
_MAX_PROGRESS_TOKENS = 50_000
_MAX_RESUMPTIONS = 1000
_SHORTEST_RETRY = 0.05
_PARAM_THAT_ROUTES = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_SESSION_ID = re.compile(rb"[!-~]{0,2000}")
_WITHDRAWN = "This app may no longer use it."


class NotConnectedError(MemberError):
    """The user must first connect their account at the member. The message has the link."""

    def __init__(self, description: str, ends_with: list[str]) -> None:
        super().__init__(description)
        self.ends_with = ends_with


@dataclass(frozen=True)
class SharedState:
    """What the clients of all members have in common."""

    issuer: PortalIssuer
    rosters: Rosters
    pool: Pool
    openings: SharedCache[object, Opening] = field(default_factory=lambda: SharedCache(_MAX_KEPT_BYTES))
    pinged: SharedCache[object, bool] = field(default_factory=lambda: SharedCache(50_000, lifetime=PING_EVERY))
    being_opened: SharedTasks[Opening] = field(default_factory=SharedTasks)
    progress_owners: SharedCache[object, str] = field(default_factory=lambda: SharedCache(_MAX_PROGRESS_TOKENS))
    """For a legacy session and a progress token, the id of the member that was last sent it."""


@dataclass(slots=True)
class Listener:
    """Takes what a member sends in answer to one request."""

    on_data: OnEvent
    is_finished: Callable[[], bool]
    until_client_leaves: Receive


def new_request_id() -> int:
    """An integer, since some servers take no others. It is far above those that clients count from 1."""
    return 2**30 + secrets.randbelow(2**30)


class MemberClient:
    """Its methods raise MemberError."""

    def __init__(self, shared: SharedState, client: PortalClient, member: Member) -> None:
        self.client = client
        self.member = member
        self._shared = shared
        self._key = (client.key, member.route.listing.url)

    # Opening

    def opened(self) -> Opening | None:
        """None if this process has yet to ask."""
        opening = self._shared.openings.get(self._key)
        return opening if opening and opening.is_usable else None

    async def open(self, lost: Opening | None = None) -> Opening:
        """`lost` is one whose session the member no longer knows."""
        opening = self.opened()
        if opening and opening is not lost:
            return opening
        self._shared.openings.discard(self._key)
        return await self._shared.being_opened.wait(
            repr(self._key), partial(self._open, lost.session_id if lost else "")
        )

    def is_due_for_ping(self, opening: Opening) -> bool:
        is_new = opening.instructions is not None and clock.ticks() - opening.opened_at < PING_EVERY
        return bool(opening.session_id) and not (is_new or self.member.is_command or self._shared.pinged.get(self._key))

    async def open_for_call(self) -> Opening:
        """A member's guard spends an approval, and counts a call, before the server can say that a session is lost."""
        opening = await self.open()
        if not self.is_due_for_ping(opening):
            return opening
        has_ended = await self._has_ended(opening)
        self._shared.pinged.put(self.client.user, self._key, True)
        return await self.open(lost=opening) if has_ended else opening

    async def _open(self, lost_id: str) -> Opening:
        try:
            async with asyncio.timeout(OPEN_WITHIN):
                opening = await self._find_stored(lost_id) or await self._store(await self.introduce(), lost_id)
        except TimeoutError:
            raise MemberError(f"It has not answered for {OPEN_WITHIN} seconds.") from None
        self._shared.openings.put(self.client.user, self._key, opening, opening.size)
        return opening

    async def _find_stored(self, lost_id: str) -> Opening | None:
        """A command's session holds no state, and so is not stored."""
        if self.member.is_command:
            return None
        with suppress(UnreachableError):
            stored = (await self._shared.issuer.find_sessions(self.client.stored_key)).get(self.member.id)
            if stored and stored.session_id != lost_id:
                return Opening.of_stored(stored)
        return None

    async def _store(self, opening: Opening, lost_id: str) -> Opening:
        if self.member.is_command or not opening.session_id:
            return opening
        with suppress(UnreachableError):
            parties = (self.client.user, self.client.stored_key, self.member.id)
            kept = await self._shared.issuer.keep_session(*parties, opening.as_stored(), lost_id)
            if kept.session_id != opening.session_id:
                await self.close(opening)
                return Opening.of_stored(kept)
        return opening

    async def introduce(self) -> Opening:
        """Open in the client's era if the member speaks it, and else in the other."""
        first, second = (
            (self._discover, self.initialize) if self.client.is_modern else (self.initialize, self._discover)
        )
        try:
            return await first()
        except (LackingScopesError, NotConnectedError):
            raise
        except MemberError as error:
            is_not_about_the_era = error.status in (401, 403, 429) or error.status > 500
            if is_not_about_the_era or self.member.is_command or self.member.problem:
                raise
            first_error = error
        try:
            return await second()
        except MemberError as error:
            raise (error if self.client.is_modern else first_error) from None  # Any server can answer `initialize`.

    async def _discover(self) -> Opening:
        result = result_of(await self.ask_in(Opening(eras.MODERN), "server/discover", {}))
        if not isinstance(result.get("supportedVersions"), list) or eras.MODERN not in result["supportedVersions"]:
            raise MemberError(f"It does not speak MCP {eras.MODERN}.")
        return Opening.of_result(eras.MODERN, b"", result)

    async def initialize(self) -> Opening:
        params = {
            "protocolVersion": eras.LEGACY[-1] if self.client.is_modern else self.client.version,
            "capabilities": self.client.capabilities_for(modern_member=False),
            "clientInfo": eras.OUR_INFO,
        }
        response, answer = await self._ask_and_read(Opening(""), "initialize", params)
        version = result_of(response).get("protocolVersion")
        if version not in eras.LEGACY:
            raise MemberError(f"It answered with an unknown revision of MCP: {text.clean(str(version), 40)}.")
        session_id = answer.headers.get(b"mcp-session-id", b"")
        if not _SESSION_ID.fullmatch(session_id):
            raise MemberError("It answered with a session id that is too long, or is not visible ASCII.")
        opening = Opening.of_result(version, session_id, response.result)
        await self.tell(opening, Message.notification("notifications/initialized"))
        return opening

    async def close(self, opening: Opening) -> None:
        if self._shared.openings.get(self._key) is opening:
            self._shared.openings.discard(self._key)
        if opening.session_id and not self.member.is_command:
            with suppress(MemberError):
                await self._exchange(Outgoing("DELETE", self._headers(opening, None)))

    # Messages

    async def is_lost(self, opening: Opening, answer: Answer) -> bool:
        """MCP says 404 for a session that has ended. The TypeScript SDK's examples say 400.

        A ping confirms it, since a request that has run must not be sent again.
        """
        if answer.status not in (400, 404):
            return False
        if not opening.session_id:
            if answer.status == 400:  # It may have been replaced by a server of the other era.
                self._shared.openings.discard(self._key)
            return False
        return await self._has_ended(opening)

    async def _has_ended(self, opening: Opening) -> bool:
        ping = _Question(self, "ping", {})
        try:
            answer = await self.send_in(opening, ping.request_for(opening), ping.listener)
        except MemberError as error:
            return error.status in (400, 404)
        is_unknown_method = b"%d" % jsonrpc.METHOD_NOT_FOUND in answer.body
        return answer.status in (400, 404) and not is_unknown_method

    async def send_in(self, opening: Opening, request: Message | None, listener: Listener) -> Answer:
        """With no request, it opens a legacy session's stream. A JSON body is left in the answer."""
        method, body = ("POST", request.encode()) if request else ("GET", b"")
        headers = self._headers(opening, request)
        answer = await self._exchange(Outgoing(method, headers, body, listener.on_data, listener.until_client_leaves))
        for _ in range(_MAX_RESUMPTIONS):  # SEP-1699: a server may close a stream, and have the client come back.
            if listener.is_finished() or not answer.last_event_id or opening.is_modern:
                break
            await asyncio.sleep(max(answer.retry_after, _SHORTEST_RETRY))
            headers = self._headers(opening, None) | {b"last-event-id": answer.last_event_id}
            resumed = await self._exchange(
                Outgoing("GET", headers, b"", listener.on_data, listener.until_client_leaves)
            )
            if resumed.status != 200:  # This status must not make the caller send the request again.
                return Answer(200)
            answer.last_event_id = resumed.last_event_id or answer.last_event_id
        return answer

    async def tell(self, opening: Opening, message: Message) -> None:
        """For a notification, or a response to the member's own request. Nothing comes of a failure."""
        with suppress(MemberError):
            await self._exchange(Outgoing("POST", self._headers(opening, message), message.encode()))

    async def turn_down(self, opening: Opening, request: Message) -> None:
        """Answer a request of the member's that no client can be asked."""
        refusal = request.error_reply("The client cannot be asked through the portal.", jsonrpc.METHOD_NOT_FOUND)
        await self.tell(opening, request.result_reply({}) if request.method == "ping" else refusal)

    async def ask(self, method: str, params: JsonObject) -> Message:
        """Make a request of the portal's own, and return the response."""
        question = _Question(self, method, params)
        opening = self.opened() or await self.open()
        answer = await self.send_in(opening, question.request_for(opening), question.listener)
        if await self.is_lost(opening, answer):
            opening = await self.open(lost=opening)
            answer = await self.send_in(opening, question.request_for(opening), question.listener)
        return question.response_in(answer)

    async def ask_in(self, opening: Opening, method: str, params: JsonObject) -> Message:
        return (await self._ask_and_read(opening, method, params))[0]

    async def _ask_and_read(self, opening: Opening, method: str, params: JsonObject) -> tuple[Message, Answer]:
        question = _Question(self, method, params)
        answer = await self.send_in(opening, question.request_for(opening), question.listener)
        return question.response_in(answer), answer

    def own_request(self, opening: Opening, method: str, params: JsonObject) -> Message:
        if opening.is_modern:
            params = params | {"_meta": eras.envelope(self.client.capabilities_for(modern_member=True))}
        return Message.request(new_request_id(), method, params)

    def _headers(self, opening: Opening, message: Message | None) -> dict[bytes, bytes]:
        headers = self.client.headers_for_members()
        if opening.version:
            headers[b"mcp-protocol-version"] = opening.version.encode()
        if opening.session_id:
            headers[b"mcp-session-id"] = opening.session_id.encode("latin-1")
        if opening.is_modern and message and message.method:  # SEP-2243
            headers[b"mcp-method"] = message.method.encode()
            routed = "taskId" if message.method in jsonrpc.TASK_METHODS else _PARAM_THAT_ROUTES.get(message.method)
            if routed:
                headers[b"mcp-name"] = jsonrpc.encode_header(message.params[routed])
            if message.method == "tools/call":
                sent = self.client.request.headers
                headers |= {name: value for name, value in sent.items() if name.startswith(b"mcp-param-")}
        return headers

    def note_progress_token(self, token: object) -> None:
        self._shared.progress_owners.put(self.client.user, self._progress_key(token), self.member.id)

    def may_report_progress(self, token: object) -> bool:
        """A token that this process does not know may have been sent by another replica."""
        return self._shared.progress_owners.get(self._progress_key(token)) in (None, self.member.id)

    def _progress_key(self, token: object) -> object:
        return self.client.session, secret.digest(ascii(token))

    async def _exchange(self, outgoing: Outgoing) -> Answer:
        if self.member.route.upstream:  # Its guard counts the request.
            return await self._exchange_with_current_token(outgoing)
        caller = self.client.request.caller
        self._shared.pool.admit(caller)
        try:
            return await self._exchange_with_current_token(outgoing)
        finally:
            self._shared.pool.release(caller)

    async def _exchange_with_current_token(self, outgoing: Outgoing) -> Answer:
        """A guard answers 401 only before anything has run, so the request can be sent again with a new token."""
        answer = await exchange(self.member, self.client.user, outgoing)
        if answer.status != 401:
            return answer
        member = await self._shared.rosters.after_refusal(self.client.request, self.member)
        if member is None or member.id != self.member.id:
            raise MemberError(_WITHDRAWN)
        if member.token == self.member.token:
            return answer
        self.member = member
        return await exchange(member, self.client.user, outgoing)


class _Question:
    """A request of the portal's own, and its response."""

    def __init__(self, asker: MemberClient, method: str, params: JsonObject) -> None:
        self._asker = asker
        self._method = method
        self._params = params
        self._opening = Opening("")
        self._id: object = None
        self._response: Message | None = None
        self._is_answered = asyncio.Event()
        self.listener = Listener(self._on_data, self._is_answered.is_set, self._until_answered)

    def request_for(self, opening: Opening) -> Message:
        request = self._asker.own_request(opening, self._method, self._params)
        self._opening = opening
        self._id = request.id
        return request

    async def _until_answered(self) -> AsgiMessage:
        await self._is_answered.wait()
        return {"type": "http.disconnect"}

    async def _on_data(self, data: bytes) -> None:
        for message in rewriting.parse(data):
            if message.is_request:
                await self._asker.turn_down(self._opening, message)
            elif is_response_to(message, self._id):
                self._response = message
                self._is_answered.set()

    def response_in(self, answer: Answer) -> Message:
        if self._response:
            return self._response
        return response_in(answer, self._id)


def is_response_to(message: Message, request_id: object) -> bool:
    """Some servers write an integer id back as a string. An error without an id is about the whole request."""
    if message.method is not None:
        return False
    return str(message.id) == str(request_id) or (message.id is None and "error" in message.fields)


def response_in(answer: Answer, request_id: object) -> Message:
    """The response in an answer's JSON body. Raises MemberError if it has none."""
    try:
        messages = rewriting.parse(answer.body)
    except InputError as error:
        raise MemberError(f"Its reply cannot be passed on: {error}. {MAY_HAVE_RUN}") from None
    response = next((message for message in messages if is_response_to(message, request_id)), None)
    if response and answer.status == 200:
        return response
    if response and answer.status == eras.modern_status(response):
        return response
    if answer.status >= 300:
        raise answer.as_error()
    raise MemberError(f"It broke off its answer. {MAY_HAVE_RUN}")


def result_of(response: Message) -> JsonObject:
    """For the response to a request of the portal's own."""
    if not response.is_error:
        return response.result
    error = object_at(response.fields, "error")
    description = text.clean(str(error.get("message")), 1000)
    awaits = object_at(error, "data").get(person.AWAITS_KEY)
    if isinstance(awaits, list):
        raise NotConnectedError(description, [str(listed_id) for listed_id in awaits[:10]])
    raise MemberError(description)
