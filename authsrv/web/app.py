"""The ASGI application."""

import itertools
import logging
from collections.abc import Awaitable

from fastapi import FastAPI
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from authsrv import clock
from authsrv.core.instance import Instance
from authsrv.core.records import attempts
from authsrv.jobs import schedule
from authsrv.oauth.authorize.callback import ReturnableRefusal
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError, Refusal, malformed
from authsrv.web import failures, metrics, requests
from authsrv.web.admin import api, changes
from authsrv.web.endpoints import base, discovery, openid, operations, registration, tokens
from authsrv.web.pages import (
    account,
    assets,
    connections,
    consent,
    device,
    factors,
    links,
    personal_tokens,
    providers,
    render,
    sign_in,
)
from authsrv.web.pages.visitor import SignInFirstError

log = logging.getLogger("authsrv.access")


class App:
    """What every request gets: limits, an id, metrics and a place in the timeline."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        render.prepare(instance.settings)
        self.routes = _routes(instance)
        # Protocol endpoints explain their own failures, so they need none of FastAPI's layers.
        self._endpoints = {
            route.path: route for route in self.routes.routes if type(route) is Route and "{" not in route.path
        }
        self._ids = (f"{prefix}-{number}" for prefix in [secret.new_id()[:8]] for number in itertools.count())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.routes(scope, receive, send)
        scope["authsrv"], trail = self.instance, attempts.Trail(self.instance.keys.mac, next(self._ids))
        status, started_at = 500, clock.ticks()

        def marked(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status, message["headers"] = (
                    message["status"],
                    [*message["headers"], (b"x-request-id", trail.request_id.encode())],
                )
            return send(message)

        reset, endpoint = attempts.current.set(trail), self._endpoints.get(scope["path"])
        try:
            if refusal := _beyond_limits(scope):
                await (await _explain(Request(scope), refusal))(scope, receive, marked)
            elif endpoint:
                await (await endpoint.endpoint(Request(scope, receive)))(scope, receive, marked)
            else:
                await self.routes(scope, receive, marked)
        finally:
            route = getattr(endpoint or scope.get("route"), "path", "other")
            self._record(trail, scope["method"], route, status, clock.ticks() - started_at)
            attempts.current.reset(reset)

    def _record(self, trail: attempts.Trail, method: str, route: str, status: int, seconds: float) -> None:
        metrics.requests(route, status).observe(seconds)
        if trail.steps:
            self.instance.timeline.add(trail)
            if reason := trail.steps[-1].reason:
                metrics.REFUSALS.labels(reason).inc()
        if self.instance.settings.access_log:
            fields = {"method": method, "route": route, "status": status, "ms": round(seconds * 1000, 1)}
            log.info("%s %s %s", method, route, status, extra={"fields": fields})


def _beyond_limits(scope: Scope) -> Refusal | None:
    if len(scope["path"]) + len(scope["query_string"]) > requests.MAX_URL:
        return malformed(f"The URL is longer than {requests.MAX_URL // 1024} KiB.", status=414)
    return malformed("There is nothing at this address.", status=404) if "\0" in scope["path"] else None


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ReturnableRefusal):
        return render.error_page(request, error.refusal, error)
    if isinstance(error, SignInFirstError):
        response = await sign_in.ask_to_sign_in(error.visitor, error.then)
        response.status_code = 401 if response.status_code == 200 else response.status_code
        return response
    if isinstance(error, factors.DetourError):
        return error.response
    if api.PREFIX in request.scope["path"]:
        response = api.refuse(error)
    elif (refusal := failures.as_refusal(error)).status == 404 and "text/html" not in request.headers.get("accept", ""):
        response = base.reply(refusal.public(), 404)  # Clients probe for metadata in several places.
    else:
        response = render.error_page(request, refusal)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _routes(instance: Instance) -> FastAPI:
    path = instance.settings.issuer_url.path
    app = FastAPI(
        routes=[
            *tokens.routes(path),
            *discovery.routes(instance.settings),
            *registration.routes(path),
            *openid.routes(path),
            *operations.routes(path),
        ],
        lifespan=lambda _: schedule.running(instance),
        openapi_url=None,
        # The redirect would be built from the Host header.
        redirect_slashes=False,
    )
    own = (account, personal_tokens, connections)
    for pages in (consent, device, sign_in, links, factors, providers, *own, assets, changes):
        app.include_router(pages.router, prefix=path)
    app.include_router(api.router, prefix=path + api.PREFIX)
    if path:
        app.add_api_route(path, sign_in.home)
    ours = (Refusal, ReturnableRefusal, SignInFirstError, factors.DetourError, InputError)
    for kind in (*ours, HTTPException, SQLAlchemyError, Exception):
        app.add_exception_handler(kind, _explain)
    return app
