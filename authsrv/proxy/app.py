"""The proxy's ASGI app: the choice among its upstreams, its own endpoints, and taking a new list of upstreams."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from authsrv import clock, tracing
from authsrv.guard.http import resource_metadata
from authsrv.guard.http.responses import json_response
from authsrv.guard.middleware import BackendGuard
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.health import ServerState
from authsrv.protocol.mcp.portal import MemberListing
from authsrv.protocol.oauth import jwt
from authsrv.proxy import records
from authsrv.proxy.backends.http_errors import OLD_TRANSPORT
from authsrv.proxy.backends.network import Network
from authsrv.proxy.backends.pool import Pool, error_response
from authsrv.proxy.backends.stdio.children import Children
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.options import BuiltIn, Entry, ProxyContext, StoredUpstream
from authsrv.proxy.plan import ProxySettings
from authsrv.proxy.portal.issuer import PortalIssuer
from authsrv.proxy.portal.served import Portal
from authsrv.proxy.upstream import SharedParts, Upstream
from authsrv.serving import metrics
from authsrv.serving.access_log import AccessLog

STOP_WITHIN = 5
# Where the SDKs' servers for the old transport tell their clients to post.
_OLD_TRANSPORT_TARGET = re.compile(r"/messages?/?\?|[?&]session_?id=", re.IGNORECASE)


@dataclass(frozen=True)
class Lineup:
    """The upstreams that a proxy serves, or is about to."""

    by_path: dict[str, Upstream]
    confiner: Confiner | None = None
    left_out: dict[str, ServerState] = field(default_factory=dict)
    """The stored upstreams that cannot be served, by their resources' URLs."""

    @property
    def upstreams(self) -> list[Upstream]:
        return list(self.by_path.values())


class Proxy:
    """An ASGI app with one guard for each upstream."""

    def __init__(
        self,
        upstreams: Sequence[Entry],
        settings: ProxySettings | None = None,
        spare_seal_key: str = "",
        built_in: BuiltIn | None = None,
        private_paths: Sequence[Path] = (),
    ) -> None:
        """`private_paths` are authsrv's own files outside the data folder, which no command may reach."""
        self.settings = settings or ProxySettings()
        self._private_paths = private_paths
        self._shared = SharedParts(
            ProxyContext(self.settings, spare_seal_key or secret.new(), built_in),
            Pool(self.settings.max_requests),
            Network(self.settings),
            Children(self.settings.max_processes, self.settings.max_processes_per_user),
        )
        self.portal: Portal | None = None
        self._members: Sequence[MemberListing] | None = None
        self._lineup = Lineup({})
        self._lineup = self.prepare(upstreams)
        self._retiring: dict[Upstream, asyncio.Task[None]] = {}
        self._access_log = AccessLog("resource", records.request_seconds, prints_lines=self.settings.access_log)

    @property
    def upstreams(self) -> list[Upstream]:
        return self._lineup.upstreams

    @property
    def _portals(self) -> list[Portal]:
        return [self.portal] if self.portal else []

    @property
    def guards(self) -> list[BackendGuard]:
        return [upstream.guard for upstream in self.upstreams]

    def states(self) -> dict[str, ServerState]:
        """By each resource's URL."""
        processes = self._shared.children.count_by_resource()
        served = {
            upstream.resource: replace(
                upstream.backend.health.state,
                processes=processes.get(upstream.resource, 0),
                is_from_file=not isinstance(upstream.entry, StoredUpstream),
            )
            for upstream in self.upstreams
        }
        return self._lineup.left_out | served

    def prepare(self, entries: Sequence[Entry]) -> Lineup:
        """Build what has changed, and disturb nothing. It reads files, and so blocks.

        A mistake in the file raises InputError. One in a stored upstream keeps only that one from being served.
        """
        current = self._lineup
        unchanged = {_identity(upstream.entry): upstream for upstream in current.upstreams}
        confiner = current.confiner
        # Each command's confinement depends on all the others.
        if confiner is None or _commands(entries) != _commands([upstream.entry for upstream in current.upstreams]):
            confiner = Confiner(self.settings.data_dir, self._private_paths)
            unchanged = {key: upstream for key, upstream in unchanged.items() if not upstream.command}
        by_path: dict[str, Upstream] = {}
        left_out = {}
        for number, entry in enumerate(entries, 1):
            try:
                upstream = unchanged.get(_identity(entry))
                if upstream is None or upstream.entry != entry:
                    upstream = Upstream(entry, self._shared, confiner, current.confiner)
                if upstream.path in by_path:
                    raise InputError("its resource has the same path as an earlier one; give each its own")
            except InputError as error:
                if isinstance(entry, StoredUpstream):
                    left_out[entry.resource] = ServerState("failing", clock.now(), f"It cannot be served: {error}.")
                    continue
                name = entry.get("name") or number
                raise InputError(f"upstream {name}: {error}" if len(entries) > 1 else str(error)) from None
            by_path[upstream.path] = upstream
        for upstream in by_path.values():
            upstream.settle_confinement()
        return Lineup(by_path, confiner, left_out)

    def switch_to(self, lineup: Lineup) -> None:
        """Serve new requests by what was last prepared. Open ones go on as they began."""
        earlier = self._lineup.by_path
        self._lineup = lineup
        for path, upstream in lineup.by_path.items():
            if upstream is not earlier.get(path):
                if path in earlier:
                    upstream.take_over(earlier[path])
                upstream.start()
        for path, old in earlier.items():
            successor = lineup.by_path.get(path)
            if successor is not old:
                keeps_guard = successor is not None and successor.guard is old.guard
                self._retiring[old] = asyncio.create_task(self._retire(old, keeps_guard=keeps_guard))
        self.offer_members(self._members)

    def add_portal(self, issuer_url: str, issuer: PortalIssuer) -> Portal:
        """It is served while `offer_members` has been given members."""
        self.portal = Portal(issuer_url, issuer, self._shared)
        return self.portal

    def offer_members(self, members: Sequence[MemberListing] | None) -> None:
        """None if there is no portal."""
        self._members = members
        if self.portal and members is not None:
            self.portal.offer(members, self.upstreams)

    def replace_upstreams(self, entries: Sequence[Entry]) -> None:
        self.switch_to(self.prepare(entries))

    def begin_stopping(self) -> None:
        """End the streams now, and the calls that are still open after STOP_WITHIN, each with an answer."""
        self._end_requests(calls_too=False)
        asyncio.get_running_loop().call_later(STOP_WITHIN, partial(self._end_requests, calls_too=True))

    def _end_requests(self, *, calls_too: bool) -> None:
        for guard in self._guards():
            guard.link.open_requests.end_all("the proxy is stopping", calls_too=calls_too)

    def _guards(self) -> set[BackendGuard]:
        of_upstreams = {upstream.guard for upstream in (*self.upstreams, *self._retiring)}
        return of_upstreams | {portal.guard for portal in self._portals}

    async def _retire(self, upstream: Upstream, *, keeps_guard: bool) -> None:
        """A guard that has no successor follows revocations until its last request has ended."""
        await upstream.stop()
        if not keeps_guard:
            await asyncio.sleep(30)  # A request that has just arrived is not among the open ones yet.
            while upstream.guard.link.open_requests:  # noqa: ASYNC110
                await asyncio.sleep(5)
            await upstream.guard.aclose()
        del self._retiring[upstream]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        logged = self._access_log.begin(send)
        served = self.served_at(scope["path"])
        context_token = records.request_id.set(logged.id)
        try:
            if served:
                await served.guard(scope, receive, logged.send)
            else:
                response = await self._own_response(Request(scope))
                await response(scope, receive, logged.send)
        except Exception:
            logged.status = 500
            raise
        finally:
            self._access_log.end(logged, scope["method"], served.resource if served else "")
            records.request_id.reset(context_token)

    def served_at(self, path: str) -> Upstream | Portal | None:
        upstream = self._upstream_for(path)
        portal = self.portal if self._members is not None else None
        if upstream or portal is None:
            return upstream
        is_portals = path.rstrip("/") == portal.path or portal.guard.metadata.serves(path, portal.guard.options)
        return portal if is_portals else None

    def _upstream_for(self, path: str) -> Upstream | None:
        """Choose by path alone: the caller can put anything in the Host header."""
        by_path = self._lineup.by_path
        upstream = by_path.get(path.rstrip("/"))
        if upstream or "/.well-known/" not in path:
            return upstream
        # Every guard serves metadata at the root. That goes to the resource which is the origin itself, if one is.
        for upstream in (by_path.get(""), *by_path.values()):
            if upstream and upstream.guard.metadata.serves(path, upstream.guard.options):
                return upstream
        return None

    def resource_named_by_token(self, request: Request) -> str | None:
        """The served resource that the request's token is for. The token is not verified: it only gets a hint."""
        unverified_token = request.headers.get("authorization", "").partition(" ")[2].strip()
        try:
            audiences = jwt.audiences(jwt.parse(unverified_token).unverified_claims)
        except InputError:
            return None
        return next((upstream.resource for upstream in self.upstreams if upstream.resource in audiences), None)

    async def _own_response(self, request: Request) -> Response:
        path = request.scope["path"]
        if path == "/healthz":
            return json_response({"status": "ok"})
        if path == "/readyz":
            return await self._readiness(request.query_params.get("resource"))
        if path == "/metrics":
            return self._metrics(request.headers.get("authorization", ""))
        if resource_metadata.is_probe(request.scope):
            return resource_metadata.answer_probe(request.scope)
        return self._not_found(request)

    async def _readiness(self, resource: str | None) -> Response:
        """Ready if any upstream can be served, since one that is down must not take the others out of service."""
        upstreams = [upstream for upstream in self.upstreams if resource in (None, upstream.resource)]
        if not upstreams:
            return error_response(404, "not_found", "The proxy has no such resource.")
        await asyncio.gather(*(upstream.probe() for upstream in upstreams))
        is_ready = any(upstream.has_keys and upstream.listens for upstream in upstreams)
        body = {
            "status": "ok" if is_ready else "not ready",
            "has_keys": all(upstream.has_keys for upstream in upstreams),
            "upstream_listens": all(upstream.listens for upstream in upstreams),
        }
        return json_response(body, 200 if is_ready else 503)

    def _metrics(self, authorization: str) -> Response:
        token = self.settings.metrics_token
        scheme, _, unverified = authorization.partition(" ")
        has_token = token and scheme.lower() == "bearer" and secret.same(unverified.strip(), token.get_secret_value())
        if has_token or self.settings.metrics_public:
            return Response(metrics.render(records.REGISTRY), media_type=metrics.CONTENT_TYPE)
        description = "Send the proxy's AUTHSRV_METRICS_TOKEN as a bearer token, or set AUTHSRV_METRICS_PUBLIC."
        response = error_response(401, "invalid_token", description)
        response.headers["www-authenticate"] = "Bearer"
        return response

    def _not_found(self, request: Request) -> Response:
        path = request.scope["path"]
        query = request.scope["query_string"].decode("latin-1")
        description = "No MCP server is at this path."
        if len(self.upstreams) == 1:
            description += f" It is at {self.upstreams[0].resource}."
        elif resource := self.resource_named_by_token(request):
            description += f" The one that your token is for is at {resource}."
        if _OLD_TRANSPORT_TARGET.search(f"{path}?{query}"):
            description += f" {OLD_TRANSPORT}"
            records.log_now_and_then("A client posted as in HTTP+SSE", f"{path}: {description}")
        else:
            records.log_now_and_then("A request matched no upstream", f"{path}: {description}")
        return error_response(404, "not_found", description)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()  # lifespan.startup
        self.start()
        await send({"type": "lifespan.startup.complete"})
        await receive()  # lifespan.shutdown
        await self.aclose()
        await send({"type": "lifespan.shutdown.complete"})

    def start(self) -> None:
        for upstream in self.upstreams:
            upstream.start()

    async def aclose(self) -> None:
        for waiting in self._retiring.values():
            waiting.cancel()
        upstreams = [*self.upstreams, *self._retiring]
        guards = self._guards()
        await asyncio.gather(self._shared.children.close(), *(upstream.stop() for upstream in upstreams))
        await asyncio.gather(*(guard.aclose() for guard in guards))
        await self._shared.network.close()
        await tracing.flush()


def _identity(entry: Entry) -> str:
    return entry.resource if isinstance(entry, StoredUpstream) else str(entry.get("resource"))


def _commands(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if not isinstance(entry, StoredUpstream) and "command" in entry]
