"""The portal's backend: the MCP server that its clients see."""

import asyncio
from contextlib import suppress
from functools import partial

from starlette.responses import Response

from authsrv.guard import UnreachableError
from authsrv.guard.call.backend import Backend
from authsrv.guard.call.reply import Reply
from authsrv.guard.call.request import Request
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.guard.shares import SharedCache
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import RpcError
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import eras
from authsrv.proxy.backends import outbox
from authsrv.proxy.portal import lists, names, openings, rewriting, routing, streams
from authsrv.proxy.portal.client import PortalClient
from authsrv.proxy.portal.exchange import LackingScopesError, MemberError
from authsrv.proxy.portal.lists import Lists
from authsrv.proxy.portal.member_client import MemberClient, NotConnectedError, SharedState
from authsrv.proxy.portal.member_stream import LIST_CHANGES
from authsrv.proxy.portal.openings import Opening
from authsrv.proxy.portal.relay import Relay
from authsrv.proxy.portal.routing import NoMemberError, Router
from authsrv.proxy.portal.streams import Stream, Streams

_LEGACY_ONLY = frozenset(
    ("initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe", "tasks/list")
)
_MODERN_ONLY = frozenset(("server/discover", "subscriptions/listen"))
_MAX_LOG_LEVELS = 50_000


class PortalBackend(Backend):
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._streams = Streams()
        self._lists = Lists(self._streams.announce_change)
        self._relays: dict[object, Relay] = {}
        """Those of legacy sessions, by the client's key and the request's id."""
        self._log_levels: SharedCache[object, int] = SharedCache(_MAX_LOG_LEVELS)

    def admit(self, request: Request) -> None:
        self._shared.pool.admit(request.caller)

    def release(self, request: Request) -> None:
        self._shared.pool.release(request.caller)

    async def cancel(self, request: Request) -> None:
        if relay := request.step_state.get(self):
            await relay.tell_member_to_stop()

    async def send(self, request: Request, response: ResponseWriter) -> None:
        if request.is_batch:
            raise RpcError(jsonrpc.INVALID_REQUEST, "The portal takes no batches. Send each message by itself.")
        client = PortalClient.of(request)
        router = Router(self._shared, self._lists, client, await self._shared.rosters.of(request))
        http_method = request.scope["method"]
        status = 202
        if http_method == "POST" and request.sole_request:
            return await self._answer(client, router, request.sole_request, response)
        if http_method == "POST":
            await self._pass_on(client, router, request.messages[0])
        elif http_method == "GET" and client.session:
            return await self._listen(client, router, response)
        elif http_method == "DELETE" and client.session:
            await self._end_session(client, router)
            status = 200
        else:
            status = 405
        headers = {"allow": "POST"} if status == 405 else None
        await Response(None, status, headers)(request.scope, request.receive, response.send)

    # Requests

    async def _answer(self, client: PortalClient, router: Router, request: Message, response: ResponseWriter) -> None:
        method = str(request.method)
        if request.id is None:
            raise RpcError(jsonrpc.INVALID_REQUEST, "A request's id must be an integer or a string.")
        if method in (_LEGACY_ONLY if client.is_modern else _MODERN_ONLY):
            method = ""
        if method in routing.ROUTED_METHODS:
            await self._relay(client, router, request, response)
        elif method in jsonrpc.KEY_OF_LIST:
            await response.finish([await self._list(client, router, request)])
        elif method in ("initialize", "server/discover"):
            result = openings.introduction(client.version, await self._lists.introductions(router.every_member()))
            sealed = client.request.token_state.owner.seal_session_id(client.session.encode())
            await response.finish(
                [request.result_reply(result)], 200, [(b"mcp-session-id", sealed)] if client.session else []
            )
        elif method == "subscriptions/listen":
            await self._listen(client, router, response)
        elif method == "logging/setLevel":
            await response.finish([await self._set_level(client, router, request)])
        elif method == "ping":
            await response.finish([request.result_reply({})])
        else:
            refusal = request.error_reply("Method not found", jsonrpc.METHOD_NOT_FOUND)
            await response.finish([refusal], 404 if client.is_modern else 200)

    async def _list(self, client: PortalClient, router: Router, request: Message) -> Message:
        """It is answered in one page, since some clients ignore `nextCursor`."""
        if request.params.get("cursor"):
            return request.error_reply("The portal gives no cursors.", jsonrpc.INVALID_PARAMS)
        method = str(request.method)
        result = {jsonrpc.KEY_OF_LIST[method]: await self._lists.merged(router.every_member(), method)}
        return request.result_reply(eras.as_modern_result(result, method) if client.is_modern else result)

    async def _relay(self, client: PortalClient, router: Router, request: Message, response: ResponseWriter) -> None:
        try:
            member, params = await router.route(request)
        except NoMemberError as error:
            return await response.finish([_not_found(request, str(error))])
        if request.method == "tools/call" and names.split(request.params["name"])[1] in names.OUR_TOOLS:
            return await self._explain(member, router, request, response)
        relay = client.request.step_state[self] = Relay(member, request, params, response, self._takes_notification)
        key = (client.session, request.id)
        if client.session:
            self._relays[key] = relay
        try:
            await relay.run()
        except MemberError as error:
            if not relay.is_finished:
                await response.finish([request.failure_reply(_describe(member, router, error))])
        finally:
            if self._relays.get(key) is relay:
                del self._relays[key]

    def _takes_notification(self, member: MemberClient, notification: Message) -> bool:
        """A modern client is told of a change only on a stream that asks for it."""
        client = member.client
        if client.is_modern and notification.method in LIST_CHANGES:
            self._streams.pass_on(client, notification)
            return True
        return streams.is_below_level(notification, self._log_levels.get(client.key))

    async def _explain(self, member: MemberClient, router: Router, request: Message, response: ResponseWriter) -> None:
        """Answer a call to the tool that stands in for a member's own."""
        error = await self._lists.why_unavailable(member)
        said = _describe(member, router, error) if error else f"{member.member.label} is ready. List the tools again."
        if error is None and member.client.is_modern:
            self._streams.announce_change(member.client, "tools/list")
        elif error is None and outbox.may_stream(member.client.request):
            changed = Message.notification("notifications/tools/list_changed")
            await response.send_events([Reply.of(changed)], is_last=False)
        has_failed = error is not None and not isinstance(error, NotConnectedError)
        await response.finish(
            [request.result_reply({"content": [{"type": "text", "text": said}], "isError": has_failed})]
        )

    async def _set_level(self, client: PortalClient, router: Router, request: Message) -> Message:
        level = request.params.get("level")
        if level not in eras.LOG_LEVELS:
            return request.error_reply(
                f"The level must be one of {', '.join(eras.LOG_LEVELS)}.", jsonrpc.INVALID_PARAMS
            )
        self._log_levels.put(client.user, client.key, eras.LOG_LEVELS.index(level))

        async def set_level(member: MemberClient) -> None:
            opening = await member.open()
            if "logging" in opening.capabilities and not opening.is_modern:
                await member.ask("logging/setLevel", {"level": level})

        await self._lists.ask_each(router.every_member(), f"level {level}", set_level)
        return request.result_reply({})

    async def _listen(self, client: PortalClient, router: Router, response: ResponseWriter) -> None:
        stream = Stream(self._shared, client, response, partial(self._log_levels.get, client.key))
        with self._streams.including(stream):
            await stream.run(router.roster)

    # Notifications, responses and the end of a session

    async def _pass_on(self, client: PortalClient, router: Router, message: Message) -> None:
        """Any other notification is about the portal's own session, or could not say which member it is for."""
        if not client.session:
            return
        if message.method is None:
            await self._pass_answer_on(router, message)
        elif message.method == "notifications/cancelled":
            request_id = Message.of({"id": message.params.get("requestId")}).id
            if relay := self._relays.get((client.session, request_id)):
                await relay.cancel(message)
            elif request_id is not None:  # Another replica may have the call. No two members know the same id.
                await self._tell_all(client, router, Message.notification(message.method, {"requestId": request_id}))
        elif message.method == "notifications/roots/list_changed":
            await self._tell_all(client, router, message)

    async def _pass_answer_on(self, router: Router, answer: Message) -> None:
        short_name, encoded_id = names.split(str(answer.id))
        member = router.member(short_name)
        with suppress(MemberError, InputError):
            if member:
                answer.fields["id"] = jsontext.loads(encoded_id.encode(errors="replace"), exact=True)
                rewriting.unmark_related_task(short_name, answer)
                await member.tell(await member.open(), answer)

    async def _open_sessions(self, client: PortalClient, router: Router) -> list[tuple[MemberClient, Opening]]:
        stored = {}
        with suppress(UnreachableError):
            stored = await self._shared.issuer.find_sessions(client.stored_key)
        found = []
        for member in router.every_member():
            kept = stored.get(member.member.id)
            opening = member.opened() or (Opening.of_stored(kept) if kept else None)
            if opening and opening.session_id:
                found.append((member, opening))
        return found

    async def _tell_all(self, client: PortalClient, router: Router, notification: Message) -> None:
        sessions = await self._open_sessions(client, router)
        with suppress(TimeoutError):
            async with asyncio.timeout(lists.WAIT):
                await asyncio.gather(*(member.tell(opening, notification) for member, opening in sessions))

    async def _end_session(self, client: PortalClient, router: Router) -> None:
        self._streams.end(client)
        sessions = await self._open_sessions(client, router)
        with suppress(UnreachableError):
            await self._shared.issuer.forget_sessions(client.stored_key)
        with suppress(TimeoutError):
            async with asyncio.timeout(lists.WAIT):
                await asyncio.gather(*(member.close(opening) for member, opening in sessions))


def _describe(member: MemberClient, router: Router, error: MemberError) -> str:
    described = f"{member.member.label}: {error}"
    if not isinstance(error, LackingScopesError):
        return described
    link = router.roster.link_to_give(member.member.short_name, error.scopes)
    return (
        f"{described} Nothing was run. Ask the user to give it at this link:\n{link}\n"
        "Do not open it yourself. If they cannot tick it there, only their admin can help."
    )


def _not_found(request: Message, description: str) -> Message:
    if request.method != "resources/read":
        return request.failure_reply(description, jsonrpc.INVALID_PARAMS)
    reply = request.error_reply(
        description, jsonrpc.INVALID_PARAMS if request.is_modern else eras.LEGACY_RESOURCE_NOT_FOUND
    )
    reply.fields["error"]["data"] = {"uri": request.params["uri"]}
    return reply
