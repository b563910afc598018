"""The proxy's ASGI app: the choice among its upstreams, its own endpoints, and taking a new list of upstreams."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from authsrv.guard.http import resource_metadata
from authsrv.guard.http.responses import json_response
from authsrv.guard.middleware import BackendGuard
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt
from authsrv.proxy import records
from authsrv.proxy.backends.http_errors import OLD_TRANSPORT
from authsrv.proxy.backends.pool import Pool, error_response
from authsrv.proxy.backends.stdio.children import Children
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.options import BuiltIn, ProxyContext, UpstreamOptions
from authsrv.proxy.plan import ProxySettings
from authsrv.proxy.upstream import Upstream
from authsrv.serving import metrics
from authsrv.serving.access_log import AccessLog

STOP_WITHIN = 5
# Where the SDKs' servers for the old transport tell their clients to post.
_OLD_TRANSPORT_TARGET = re.compile(r"/messages?/?\?|[?&]session_?id=", re.IGNORECASE)


class Proxy:
    """An ASGI app with one guard for each upstream."""

    def __init__(
        self,
        upstreams: Sequence[Mapping[str, Any]],
        settings: ProxySettings | None = None,
        spare_seal_key: str = "",
        built_in: BuiltIn | None = None,
        private_paths: Sequence[Path] = (),
    ) -> None:
        """`private_paths` are authsrv's own files outside the data folder, which no command may reach."""
        self.settings = settings or ProxySettings()
        self._private_paths = private_paths
        self._context = ProxyContext(self.settings, spare_seal_key or secret.new(), built_in)
        self._pool = Pool(self.settings.max_requests)
        self._children = Children(self.settings.max_processes, self.settings.max_processes_per_user)
        self._by_path = self._build(upstreams)
        self._retiring: dict[Upstream, asyncio.Task[None]] = {}
        self._access_log = AccessLog("resource", records.request_seconds, prints_lines=self.settings.access_log)

    @property
    def upstreams(self) -> list[Upstream]:
        return list(self._by_path.values())

    @property
    def guards(self) -> list[BackendGuard]:
        return [upstream.guard for upstream in self._by_path.values()]

    def _build(self, upstreams: Sequence[Mapping[str, Any]]) -> dict[str, Upstream]:
        by_path: dict[str, Upstream] = {}
        confiner = Confiner(self.settings.data_dir, self._private_paths)
        is_built_in = self._context.built_in is not None
        for number, given in enumerate(upstreams, 1):
            try:
                options = UpstreamOptions.parse(given, self._context)
                upstream = Upstream(options, self._pool, self._children, confiner, is_built_in=is_built_in)
                if upstream.path in by_path:
                    raise InputError("its resource has the same path as an earlier one; give each its own")
            except InputError as error:
                prefix = f"upstream {given.get('name') or number}: " if len(upstreams) > 1 else ""
                raise InputError(f"{prefix}{error}") from None
            by_path[upstream.path] = upstream
        return by_path

    def replace_upstreams(self, upstreams: Sequence[Mapping[str, Any]]) -> None:
        """Serve new requests by these options. Open ones go on as they began. A mistake raises, and changes nothing."""
        earlier = self._by_path
        self._by_path = self._build(upstreams)
        for path in earlier.keys() & self._by_path.keys():
            self._by_path[path].take_over(earlier[path])
        self.start()
        for old in earlier.values():
            self._retiring[old] = asyncio.create_task(self._retire(old, keeps_guard=old.guard in self.guards))

    def begin_stopping(self) -> None:
        """End the streams now, and the calls that are still open after STOP_WITHIN, each with an answer."""
        self._end_requests(calls_too=False)
        asyncio.get_running_loop().call_later(STOP_WITHIN, partial(self._end_requests, calls_too=True))

    def _end_requests(self, *, calls_too: bool) -> None:
        for upstream in [*self.upstreams, *self._retiring]:
            upstream.guard.link.open_requests.end_all("the proxy is stopping", calls_too=calls_too)

    async def _retire(self, upstream: Upstream, *, keeps_guard: bool) -> None:
        """A guard that has no successor follows revocations until its last request has ended."""
        await upstream.backend.close()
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
        upstream = self.upstream_for(scope["path"])
        context_token = records.request_id.set(logged.id)
        try:
            if upstream:
                await upstream.guard(scope, receive, logged.send)
            else:
                response = await self._own_response(Request(scope))
                await response(scope, receive, logged.send)
        except Exception:
            logged.status = 500
            raise
        finally:
            self._access_log.end(logged, scope["method"], upstream.resource if upstream else "")
            records.request_id.reset(context_token)

    def upstream_for(self, path: str) -> Upstream | None:
        """Choose by path alone: the caller can put anything in the Host header."""
        if upstream := self._by_path.get(path.rstrip("/")):
            return upstream
        # Every guard serves metadata at the root. That goes to the resource which is the origin itself, if one is.
        for upstream in (self._by_path.get(""), *self._by_path.values()):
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
        upstreams = [upstream for upstream in self._by_path.values() if resource in (None, upstream.resource)]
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
        if len(self._by_path) == 1:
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
        await self._children.close()
        for waiting in self._retiring.values():
            waiting.cancel()
        for upstream in [*self.upstreams, *self._retiring]:
            await upstream.backend.close()
            await upstream.guard.aclose()
        await self._pool.close()
