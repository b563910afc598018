"""One HTTP request to a member's guard, and what comes back."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope
from starlette.types import Message as AsgiMessage

from authsrv.guard.call.request import FROM_PORTAL
from authsrv.guard.http.large_replies import MAX_MESSAGE, HeldBody
from authsrv.guard.http.memory import Reservation
from authsrv.protocol import jsontext, text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import portal, sse
from authsrv.protocol.mcp.jsonrpc import object_at
from authsrv.protocol.oauth import challenges
from authsrv.proxy.backends.http_errors import MAY_HAVE_RUN
from authsrv.proxy.portal.rosters import Member

_RETRY_FIELD = re.compile(rb"^retry: ?([0-9]{1,6})\r?$", re.MULTILINE)
_USUAL_HEADERS = {
    b"accept": b"application/json, text/event-stream",
    b"content-type": b"application/json",
    portal.HEADER: b"1",
}
_DISCONNECT = {"type": "http.disconnect"}

OnEvent = Callable[[bytes], Awaitable[None]]
"""It is given the data of each event, and empty bytes when the stream begins or is merely kept alive."""


class MemberError(Exception):
    """A member gave no answer. The message is one sentence or more, for the user."""

    status = 0
    """The HTTP status, if that was the trouble."""


class LackingScopesError(MemberError):
    def __init__(self, scopes: list[str]) -> None:
        super().__init__(f"This needs a permission that you have not given the app: {text.clean(' '.join(scopes))}.")
        self.scopes = scopes


async def never_leaves() -> AsgiMessage:
    await asyncio.Event().wait()
    return _DISCONNECT


async def _ignore(data: bytes) -> None:
    return


@dataclass(slots=True)
class Outgoing:
    method: str
    headers: Mapping[bytes, bytes]
    body: bytes = b""
    on_event: OnEvent = _ignore
    until_client_leaves: Receive = never_leaves


@dataclass(slots=True)
class Answer:
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytes = b""
    """Empty for an event stream."""
    last_event_id: bytes = b""
    retry_after: float = 1
    """The seconds after which a stream that has ended early should be resumed."""

    def as_error(self) -> MemberError:
        """For a status of 400 or more."""
        header = self.headers.get(b"www-authenticate", b"").decode("latin-1")
        for challenge in challenges.parse(header):
            if challenge.params.get("error") == "insufficient_scope" and challenge.params.get("scope"):
                return LackingScopesError(challenge.params["scope"].split())
        error = MemberError(self._description() or f"It answered with the HTTP status {self.status}.")
        error.status = self.status
        return error

    def _description(self) -> str:
        try:
            body = jsontext.load_object(bytes(self.body))
        except InputError:
            return ""
        said = body.get("error_description") or object_at(body, "error").get("message")
        return text.clean(said, 1000) if isinstance(said, str) else ""


async def exchange(member: Member, user: str, outgoing: Outgoing, app: ASGIApp | None = None) -> Answer:
    """Raises MemberError. `app` takes the place of the member's guard."""
    app = app or member.route.app
    if app is None or member.problem:
        raise MemberError(member.problem)
    answer = await _Exchange(user, outgoing).run(app, _scope(member, outgoing))
    if member.proof_key and answer.status == 401 and b"dpop-nonce" in answer.headers:  # RFC 9449 §9
        member.proof_key.nonces[member.route.listing.url] = answer.headers[b"dpop-nonce"][:500].decode("latin-1")
        answer = await _Exchange(user, outgoing).run(app, _scope(member, outgoing))
    return answer


def _scope(member: Member, outgoing: Outgoing) -> Scope:
    headers = _USUAL_HEADERS | dict(outgoing.headers)
    if member.proof_key:
        headers[b"authorization"] = f"DPoP {member.token}".encode()
        headers[b"dpop"] = member.proof_key.prove(outgoing.method, member.route.listing.url, member.token).encode()
    else:
        headers[b"authorization"] = f"Bearer {member.token}".encode()
    if outgoing.body:
        headers[b"content-length"] = b"%d" % len(outgoing.body)
    return {
        "type": "http",
        "method": outgoing.method,
        "path": member.route.path,
        "query_string": b"",
        "headers": list(headers.items()),
        FROM_PORTAL: True,
    }


class _Exchange:
    def __init__(self, user: str, outgoing: Outgoing) -> None:
        self._outgoing = outgoing
        self._answer = Answer()
        self._reservation = Reservation(user)
        self._has_sent_body = False
        self._held: HeldBody | None = None
        self._stream: sse.Rewriter | None = None
        self._events: list[bytes] = []
        self._failure: InputError | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> Answer:
        try:
            await app(scope, self._receive, self._send)
        except InputError as error:
            self._failure = error
        finally:
            self._reservation.resize(0)
        if self._failure:
            raise MemberError(f"Its reply cannot be passed on: {self._failure}. {MAY_HAVE_RUN}")
        if self._held is not None:
            self._answer.body = self._held.for_sending()
        return self._answer

    async def _receive(self) -> AsgiMessage:
        if self._has_sent_body:
            return await self._outgoing.until_client_leaves()
        self._has_sent_body = True
        return {"type": "http.request", "body": self._outgoing.body}

    async def _send(self, message: AsgiMessage) -> None:
        if self._failure:  # The member's guard is saying the same in its own words.
            return
        try:
            if message["type"] == "http.response.start":
                await self._begin(message)
            elif self._stream:
                await self._take_events(self._stream, message.get("body", b""))
            elif self._held is None and not message.get("more_body"):
                self._answer.body = message.get("body", b"")
            else:
                self._held = HeldBody() if self._held is None else self._held
                self._held.add(message.get("body", b""), self._reservation)
        except InputError as error:
            self._failure = error
            raise

    async def _begin(self, start: AsgiMessage) -> None:
        answer = self._answer
        answer.status = start["status"]
        answer.headers = dict(start["headers"])
        if answer.status == 200 and answer.headers.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
            self._stream = sse.Rewriter(self._note_event_id, self._events.append, MAX_MESSAGE)
            await self._outgoing.on_event(b"")

    def _note_event_id(self, event_id: bytes) -> bytes:
        self._answer.last_event_id = event_id
        return b""

    async def _take_events(self, stream: sse.Rewriter, chunk: bytes) -> None:
        other_lines = stream.feed(chunk)
        if retry := _RETRY_FIELD.search(other_lines):
            self._answer.retry_after = int(retry[1]) / 1000
        self._reservation.resize(stream.buffered_bytes + sum(map(len, self._events)))
        is_keep_alive = not self._events and other_lines.startswith(b":")
        events = [b""] if is_keep_alive else list(filter(None, self._events))
        self._events.clear()
        for data in events:
            await self._outgoing.on_event(data)
