"""The ASGI application."""

import functools

from fastapi import APIRouter, FastAPI
from fastapi.routing import iter_route_contexts
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from authsrv import tracing
from authsrv.outbound.fetch import CHECK_USER_AGENT
from authsrv.protocol.errors import InputError, Refusal, malformed
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts
from authsrv.server.guard_api.revocation_feed import RevocationFeed
from authsrv.server.jobs import schedule
from authsrv.server.oauth.authorize.callback import ReturnableRefusal
from authsrv.server.web import failures, metrics, requests, spans, submissions
from authsrv.server.web.admin import api, changes, console, details, server_page, tool_pages
from authsrv.server.web.endpoints import base, discovery, openid, operations, registration, scim, tokens, tools
from authsrv.server.web.endpoints import own_login as own_login_endpoints
from authsrv.server.web.pages import (
    account,
    approvals,
    assets,
    authorize,
    connections,
    consent,
    device,
    factors,
    links,
    own_login,
    personal_tokens,
    portal_apps,
    providers,
    render,
    servers,
    sign_in,
)
from authsrv.server.web.pages.visitor import SignInFirstError
from authsrv.serving.access_log import AccessLog

_FROM_A_CHECK = (b"user-agent", CHECK_USER_AGENT.encode())


class App:
    """Wraps the routes, to give every request a limit on its URL, an id, metrics and a place in the timeline."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        render.prepare(instance.settings)
        self.routes = _routes(instance)
        # Protocol endpoints handle their own errors, so we call them directly and skip FastAPI's middleware.
        self._endpoints = {
            route.path: route for route in self.routes.routes if type(route) is Route and "{" not in route.path
        }
        self._access_log = AccessLog("route", metrics.request_seconds, prints_lines=instance.settings.access_log)
        self._tracer = tracing.tracer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.routes(scope, receive, send)
        scope["authsrv"] = self.instance
        logged = self._access_log.begin(send)
        logged.status = 500  # If no response is sent, an exception is on its way to uvicorn.
        trail = attempts.Trail(self.instance.keys.mac, logged.id, is_check=_FROM_A_CHECK in scope["headers"])
        context_token = attempts.current.set(trail)
        endpoint = self._endpoints.get(scope["path"])
        try:
            if refusal := _url_refusal(scope):
                response = await _handle_error(Request(scope), refusal)
                await response(scope, receive, logged.send)
            elif endpoint:
                response = await endpoint.endpoint(Request(scope, receive))
                await response(scope, receive, logged.send)
            else:
                await self.routes(scope, receive, submissions.keeping_answers(scope, logged.send))
        finally:
            if trail.steps:
                self._add_to_timeline(trail)
            route = getattr(endpoint or scope.get("route"), "path", "")
            self._access_log.end(logged, scope["method"], route or "other")
            if self._tracer:
                spans.record(
                    self._tracer, scope, route.removeprefix(self.instance.settings.issuer_url.path), logged, trail
                )
            attempts.current.reset(context_token)

    def _add_to_timeline(self, trail: attempts.Trail) -> None:
        self.instance.timeline.add(trail)
        if reason := trail.steps[-1].reason:
            metrics.REFUSALS.labels(reason).inc()


def _url_refusal(scope: Scope) -> Refusal | None:
    """Return a refusal if the URL is too long or its path has a NUL character."""
    if len(scope["path"]) + len(scope["query_string"]) > requests.MAX_URL:
        return malformed(f"The URL is longer than {requests.MAX_URL // 1024} KiB.", status=414)
    if "\0" in scope["path"]:
        return malformed("There is nothing at this address.", status=404)
    return None


async def _handle_error(request: Request, error: Exception) -> Response:
    """Turn an exception from a page or the admin API into a response."""
    submissions.changed_nothing(request)
    if isinstance(error, ReturnableRefusal):
        return render.error_page(request, error.refusal, error)
    if isinstance(error, SignInFirstError):
        response = await sign_in.ask_to_sign_in(error.visitor, error.then)
        if response.status_code == 200:  # It is the sign-in form, and not a redirect to the second factor.
            response.status_code = 401
        return response
    if isinstance(error, factors.StepUpError | submissions.ResentError):
        return error.response
    if api.PREFIX in request.scope["path"]:
        response = api.refuse(error)
    else:
        refusal = failures.as_refusal(error)
        if refusal.status == 404 and "text/html" not in request.headers.get("accept", ""):
            response = base.reply(refusal.public(), 404)  # MCP clients try several URLs to find the metadata.
        else:
            response = render.error_page(request, refusal)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


@functools.cache
def _page_and_api_routes(path: str) -> list[BaseRoute]:
    """They are slow to build, and hold nothing of an instance, so all servers in a process share them."""
    router = APIRouter()
    page_modules = (
        authorize,
        consent,
        device,
        sign_in,
        links,
        factors,
        providers,
        own_login,
        account,
        portal_apps,
        servers,
        personal_tokens,
        connections,
        approvals,
        assets,
        console,
        details,
        tool_pages,
        server_page,
        changes,
    )
    for module in page_modules:
        router.include_router(module.router, prefix=path)
    router.include_router(api.router, prefix=path + api.PREFIX)
    if path:
        router.add_api_route(path, sign_in.home)
    return router.routes


def paths(instance: Instance) -> list[str]:
    """The path of every route."""
    return [route.path for route in iter_route_contexts(_routes(instance).routes) if route.path]


def _routes(instance: Instance) -> FastAPI:
    feed = RevocationFeed(instance)
    path = instance.settings.issuer_url.path
    app = FastAPI(
        routes=[
            *tokens.routes(path, feed),
            *tools.routes(path),
            *own_login_endpoints.routes(path),
            *discovery.routes(instance, feed),
            *registration.routes(path),
            *openid.routes(path),
            *scim.routes(path),
            *operations.routes(path),
            *_page_and_api_routes(path),
        ],
        lifespan=lambda _: schedule.running(instance),
        openapi_url=None,
        # Starlette would build that redirect from the Host header, which the caller controls.
        redirect_slashes=False,
        # Its spans would hold each URL's query, with the codes and tokens in those.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # Starlette raises an error again after the handler for `Exception` has run, so expected errors are listed too.
    expected_errors = (
        Refusal,
        ReturnableRefusal,
        SignInFirstError,
        factors.StepUpError,
        submissions.ResentError,
        InputError,
        HTTPException,
        SQLAlchemyError,
    )
    for error_class in expected_errors:
        app.add_exception_handler(error_class, _handle_error)
    app.add_exception_handler(Exception, _handle_error)
    return app
