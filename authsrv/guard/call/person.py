"""When a person must act before a call can run: approve it, or connect a service.

They do so on a page of authsrv. A client that can open links is sent there by URL elicitation (SEP-1036), and repeats
the call by itself. Any other client gets the link as text.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from authsrv import clock
from authsrv.guard.call.request import ClientDisconnectedError, Request
from authsrv.guard.shares import SharedCache
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import object_at
from authsrv.protocol.mcp.message import Message

INPUT_KEY_PREFIX = "authsrv_"
"""It sets our keys in `inputRequests` and `inputResponses` apart from the server's."""
AWAITS_KEY = "authsrvAwaits"
"""In the data of an error about a connection. By its ids the portal knows when to ask this member again."""

_METHODS_THAT_CAN_ELICIT = ("tools/call", "prompts/get", "resources/read")

T = TypeVar("T")


@dataclass(frozen=True)
class Link:
    """A page of authsrv for the user to open."""

    key: str
    """What the client's answer comes back under, in `Request.elicitation_answers`."""
    id: str
    url: str
    prompt: str


class ActionNeededError(Exception):
    """A person must act first. A step or a backend raises it, and the guard answers with its message or its link."""

    link: Link | None = None
    ends_with: Sequence[str] = ()
    """For a connection: the ids that go on the revocation list once the user has made it."""
    code = jsonrpc.INTERNAL_ERROR
    """For a request that can be answered only with a JSON-RPC error."""


class ElicitationMemory:
    """Which legacy sessions can open links, and which links they were sent. A modern client says both itself."""

    def __init__(self) -> None:
        self._opens_links: SharedCache[object, bool] = SharedCache(50_000)
        self.sent_links: SharedCache[object, bool] = SharedCache(10_000, lifetime=120)

    def note_session(self, request: Request, session_id: bytes, capabilities: Any) -> None:
        self._opens_links.put(request.caller.subject, _session_key(request, session_id), _has_links(capabilities))

    def session_opens_links(self, request: Request) -> bool:
        return bool(self._opens_links.get(_session_key(request, request.headers.get(b"mcp-session-id", b""))))


def _session_key(request: Request, sealed_id: bytes) -> object:
    """A sealed id has one owner, and stays the same when a user claims an anonymous session."""
    return sealed_id or (request.caller.subject, request.caller.client_id)


def _has_links(capabilities: Any) -> bool:
    return isinstance(object_at(capabilities, "elicitation").get("url"), dict)


def can_open_links(request: Request) -> bool:
    """Whether this request can be answered with an elicitation. A batch never can."""
    call = request.sole_request
    if call is None or call.method not in _METHODS_THAT_CAN_ELICIT or request.elicitation_memory is None:
        return False
    if call.is_modern:
        return _has_links(call.meta.get(jsonrpc.CAPABILITIES_KEY))
    return request.elicitation_memory.session_opens_links(request)


def is_retry(request: Request, key: str, link_id: object) -> bool:
    """Whether the client is repeating a call after it was sent this link."""
    if request.is_modern:
        return request.elicitation_answers.get(key) == "accept"
    return (
        request.elicitation_memory is not None
        and can_open_links(request)
        and bool(request.elicitation_memory.sent_links.get(link_id))
    )


def replies_for(request: Request, needed: ActionNeededError) -> list[Message]:
    """What the client is told in place of the server's answer."""
    request.next_step = None  # The call will run again from its start, which needs a new approval.
    call = request.sole_request
    if call is None:
        return [message.error_reply(str(needed)) for message in request.awaiting_reply]
    link = needed.link
    if link is None or request.elicitation_memory is None or not can_open_links(request):
        reply = call.failure_reply(str(needed), needed.code)
        if needed.ends_with and reply.is_error:
            reply.fields["error"]["data"] = {AWAITS_KEY: needed.ends_with}
        return [reply]
    if not call.is_modern:
        request.elicitation_memory.sent_links.put(request.caller.subject, link.id, True)
    return [call.url_elicitation_reply(INPUT_KEY_PREFIX + link.key, link.id, link.url, link.prompt, str(needed))]


async def wait_for(
    request: Request,
    state: T,
    ends_of_wait: Callable[[T], Sequence[str] | None],
    look_up: Callable[[], Awaitable[T]],
    seconds: float,
) -> T:
    """Hold a retry while the person acts, and return the latest state.

    Clients retry as soon as they have opened the link, and give up after a few tries. `ends_of_wait` gives the ids that
    go on the revocation list when a state changes, or None for a state that is not waited on.
    """
    give_up_at = clock.ticks() + seconds
    while (ids := ends_of_wait(state)) is not None and await _wait_until_listed(request, ids, give_up_at):
        state = await look_up()
    return state


async def _wait_until_listed(request: Request, ids: Sequence[str], give_up_at: float) -> bool:
    """Return False if the time is up first. With no ids, as from FakeIssuer, any poll ends the wait.

    Raises if the client leaves: an approval must not be spent on a call whose result nobody would see.
    """
    link = request.link
    is_listed = False

    def look() -> None:
        nonlocal is_listed
        is_listed = not ids or link.tokens.revocations.lists_any(ids)
        if (is_listed or clock.ticks() >= give_up_at) and not timeout.expired():
            timeout.reschedule(0)

    if clock.ticks() >= give_up_at:
        return False
    try:
        async with asyncio.timeout(give_up_at - clock.ticks()) as timeout:
            link.poll_listeners.add(look)
            # Once the backend has the request, it is the one to read from the client.
            await (asyncio.Event().wait() if request.has_reached_backend else request.receive())
    except TimeoutError:
        return is_listed
    finally:
        link.poll_listeners.discard(look)
    raise ClientDisconnectedError
