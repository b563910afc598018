"""Asking all of a user's members at once, for their lists or their introductions. A slow one is not waited for."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.types import Receive, Scope, Send

from authsrv import clock
from authsrv.guard.call.backend import Backend
from authsrv.guard.call.request import Request
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.guard.shares import SharedCache
from authsrv.outbound import tool_listing
from authsrv.outbound.tool_listing import ListingError
from authsrv.protocol import jsontext
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import records, structured_output
from authsrv.proxy.portal import list_entries, member_client, names, openings, rewriting
from authsrv.proxy.portal.client import PortalClient
from authsrv.proxy.portal.exchange import LackingScopesError, MemberError, Outgoing, exchange
from authsrv.proxy.portal.member_client import MemberClient, NotConnectedError
from authsrv.proxy.portal.openings import Opening
from authsrv.proxy.upstream import Upstream

WAIT = 2.8
"""The seconds for which members are waited for. The answer then leaves within 3."""
GIVE_UP_AFTER = 120
_MAX_KEPT_BYTES = 64 * 2**20
_CAPABILITY_FOR_LIST = {
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resources",
    "tasks/list": "tasks.list",
}
_SLOW = "It is starting, or is slow to answer."

T = TypeVar("T")


@dataclass(frozen=True)
class _Pending(Generic[T]):
    task: asyncio.Task[T]
    wait_until: float


class Lists:
    def __init__(self, announce_change: Callable[[PortalClient, str], None]) -> None:
        """`announce_change` tells a client's streams that the list of this method has changed."""
        self._announce_change = announce_change
        self._pending: dict[object, dict[str, _Pending[Any]]] = {}
        """For each client's key and member, by the method."""
        self._overdue: set[asyncio.Task[Any]] = set()
        self._last_known: SharedCache[object, bytes] = SharedCache(_MAX_KEPT_BYTES)
        self._introductions: SharedCache[object, Opening] = SharedCache(_MAX_KEPT_BYTES // 4, openings.KEPT_FOR)

    async def merged(self, members: Sequence[MemberClient], method: str) -> list[JsonObject]:
        """The entries of all members, as the client is to see them."""
        merged = []
        for member, found in zip(members, await self._of_each(members, method), strict=True):
            if isinstance(found, list):
                for entry in found:
                    rewriting.entry_for_client(member.member.short_name, method, entry)
                merged += found
            elif method == "tools/list" and not member.member.awaits_review:
                merged.append(_stand_in_tool(member, found))
        return merged

    async def find(
        self,
        members: Sequence[MemberClient],
        method: str,
        matches: Callable[[JsonObject], bool],
        *,
        afresh: bool = False,
    ) -> list[tuple[MemberClient, JsonObject]]:
        """The entries that match, under their own names. Unless `afresh`, a list that is known is not asked for."""
        known = {member: None if afresh else self._recall(member, method) for member in members}
        unknown = [member for member, entries in known.items() if entries is None]
        lists = known | dict(zip(unknown, await self._of_each(unknown, method), strict=True))
        return [
            (member, entry)
            for member, entries in lists.items()
            if isinstance(entries, list)
            for entry in entries
            if matches(entry)
        ]

    async def why_unavailable(self, member: MemberClient) -> MemberError | None:
        [outcome] = await self.ask_each([member], "tools/list", partial(self._fetch, method="tools/list"))
        return outcome if isinstance(outcome, MemberError) else None

    async def introductions(self, members: Sequence[MemberClient]) -> list[tuple[str, str, Opening]]:
        """Some clients open a session for each call, so members are not asked each time."""
        found = {member: self._introductions.get(_of_profile(member, "")) for member in members}
        unknown = [member for member, opening in found.items() if opening is None]
        answers = found | dict(zip(unknown, await self.ask_each(unknown, "", self._introduce), strict=True))
        return [
            (one.member.short_name, one.member.label, opening)
            for one, opening in answers.items()
            if isinstance(opening, Opening)
        ]

    async def _introduce(self, member: MemberClient) -> Opening:
        opening = await member.open()
        if opening.instructions is None or clock.ticks() - opening.opened_at > openings.KEPT_FOR:
            opening = await member.introduce()
            await member.close(opening)
        self._introductions.put(member.client.user, _of_profile(member, ""), opening, opening.size)
        return opening

    async def ask_each(
        self, members: Sequence[MemberClient], method: str, ask: Callable[[MemberClient], Coroutine[Any, Any, T]]
    ) -> list[T | MemberError]:
        """What is not ready in time goes on, and later requests share it. They do not wait for that member again."""
        pending = [self._start(member, method, ask) for member in members]
        for one in sorted(pending, key=lambda one: one.wait_until):
            if not one.task.done() and one.wait_until > clock.ticks():
                await asyncio.wait([one.task], timeout=one.wait_until - clock.ticks())
        self._overdue.update(one.task for one in pending if not one.task.done())
        return [one.task.result() if one.task.done() else MemberError(_SLOW) for one in pending]

    def _start(
        self, member: MemberClient, method: str, ask: Callable[[MemberClient], Coroutine[Any, Any, T]]
    ) -> _Pending[T | MemberError]:
        # With the token, so that no request shares an answer from before a change to the user's access.
        key = (member.client.key, member.member.token or member.member.id)
        of_member = self._pending.setdefault(key, {})
        if method not in of_member:
            wait_until = min((other.wait_until for other in of_member.values()), default=clock.ticks() + WAIT)
            task = asyncio.create_task(_outcome_of(ask(member)))
            of_member[method] = _Pending(task, wait_until)
            task.add_done_callback(partial(self._forget, key, member.client, method))
        return of_member[method]

    def _forget(self, key: object, client: PortalClient, method: str, task: asyncio.Task[Any]) -> None:
        del self._pending[key][method]
        if not self._pending[key]:
            del self._pending[key]
        if task in self._overdue:
            self._overdue.discard(task)
            if not task.cancelled() and not task.exception() and _is_news(task.result()):
                self._announce_change(client, method)

    async def _of_each(self, members: Sequence[MemberClient], method: str) -> list[list[JsonObject] | MemberError]:
        outcomes = await self.ask_each(members, method, partial(self._fetch, method=method))
        found: list[list[JsonObject] | MemberError] = []
        for member, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, MemberError):
                found.append(await self._in_place_of_list(member, method, outcome))
            else:
                found.append(jsontext.load_reply(outcome.entries))  # Each request gets a copy, which it edits.
        return found

    async def _fetch(self, member: MemberClient, method: str) -> "_Fetched":
        opening = await member.open()
        is_same_era = opening.is_modern == member.client.is_modern
        entries = []
        if method == "tools/list" or _CAPABILITY_FOR_LIST[method] in opening.capabilities:
            entries = await _all_pages(member, method) if is_same_era or method != "tasks/list" else []
        usable = list_entries.usable(method, entries)
        if len(usable) < len(entries):
            records.log_now_and_then(f"The portal left a malformed entry out of {member.member.short_name}", method)
        if method == "tools/list" and not is_same_era:
            _carry_to_other_era(usable, to_legacy=opening.is_modern)
        elif method == "tools/list" and not opening.is_modern:
            list_entries.drop_modern_output_schemas(usable)
        encoded = jsontext.encode_message(usable)
        key = _of_profile(member, method)
        has_changed = encoded != self._last_known.get(key)
        self._last_known.put(member.client.user, key, encoded, len(encoded) + 500)
        return _Fetched(encoded, has_changed)

    def _recall(self, member: MemberClient, method: str) -> list[JsonObject] | None:
        encoded = self._last_known.get(_of_profile(member, method))
        return None if encoded is None else list(jsontext.load_reply(encoded))

    async def _in_place_of_list(
        self, member: MemberClient, method: str, error: MemberError
    ) -> list[JsonObject] | MemberError:
        """What was last known of a member that is down, slow or paused. Its guard filters that again if it can."""
        is_about_the_user = isinstance(error, NotConnectedError | LackingScopesError) or error.status in (401, 403)
        if is_about_the_user or member.member.problem or method == "tasks/list":
            return error
        known = self._recall(member, method)
        upstream = member.member.route.upstream
        if upstream is None:
            return known or error
        own_tools = upstream.backend.health.own_tools if method == "tools/list" else None
        candidates = jsontext.load_reply(own_tools) if known is None and own_tools else known
        if not candidates:
            return error
        with suppress(MemberError):
            return await _filtered_by_guard(member, upstream, method, candidates)
        return error


@dataclass(frozen=True)
class _Fetched:
    entries: bytes
    has_changed: bool


def _is_news(outcome: object) -> bool:
    return isinstance(outcome, _Fetched) and outcome.has_changed


def _of_profile(member: MemberClient, method: str) -> object:
    return member.client.profile, member.member.id, method


async def _outcome_of(asking: Coroutine[Any, Any, T]) -> T | MemberError:
    try:
        async with asyncio.timeout(GIVE_UP_AFTER):
            return await asking
    except MemberError as error:
        return error
    except Refusal as refusal:  # The portal's own grant has just ended.
        return MemberError(refusal.description)
    except TimeoutError:
        return MemberError(f"It has not answered for {GIVE_UP_AFTER} seconds.")
    except Exception as error:  # Whatever one member has sent, the others are still listed.
        records.log_now_and_then("The portal could not read a member's answer", repr(error))
        return MemberError("Its answer cannot be read.")


async def _all_pages(member: MemberClient, method: str) -> list[Any]:
    async def ask(params: JsonObject) -> JsonObject:
        response = await member.ask(method, params)
        if object_at(response.fields, "error").get("code") != jsonrpc.METHOD_NOT_FOUND:
            member_client.result_of(response)
        return response.fields

    try:
        return await tool_listing.all_pages(ask, method)
    except ListingError as error:
        raise MemberError(f"It {error}.") from None


def _carry_to_other_era(tools: list[JsonObject], *, to_legacy: bool) -> None:
    for tool in tools:
        tool.pop("execution", None)  # Tasks differ between the eras.
    if to_legacy:
        structured_output.make_result_legacy({"tools": tools})


def _stand_in_tool(member: MemberClient, error: MemberError) -> JsonObject:
    label = member.member.label
    if isinstance(error, NotConnectedError):
        name = names.CONNECT_TOOL
        description = f"Gives the link at which the user connects their account at {label}. Its tools then appear."
    else:
        name = names.STATUS_TOOL
        description = f"The tools of {label} cannot be listed just now. This says why, and checks whether it is back."
    return {
        "name": names.prefixed(member.member.short_name, name),
        "description": description,
        "inputSchema": {"type": "object", "properties": {}},
        "annotations": {"readOnlyHint": True},
    }


class _EarlierList(Backend):
    """Answers in place of a member's server."""

    def __init__(self, result: JsonObject) -> None:
        self._result = result

    async def send(self, request: Request, response: ResponseWriter) -> None:
        await response.finish([Message.response(request.messages[0].id, result=self._result)])


async def _filtered_by_guard(member: MemberClient, upstream: Upstream, method: str, entries: list[Any]) -> list[Any]:
    key = jsonrpc.KEY_OF_LIST[method]
    backend = _EarlierList({key: list_entries.usable(method, entries)})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        repeated = Request(scope, receive, send, upstream.guard.options, backend)
        repeated.repeats_earlier_list = True
        await upstream.guard.pipeline.run(repeated)

    request = Message.request(1, method, {})
    outgoing = Outgoing("POST", member.client.headers_for_members(), request.encode())
    answer = await exchange(member.member, member.client.user, outgoing, app)
    return list(member_client.result_of(member_client.response_in(answer, request.id))[key])
