"""The ASGI application."""

from fastapi import FastAPI
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from authsrv.core import attempts
from authsrv.core.instance import Instance
from authsrv.oauth import upkeep
from authsrv.oauth.callback import ReturnableRefusal
from authsrv.protocol.errors import InputError, Refusal, malformed
from authsrv.web import failures, requests
from authsrv.web.admin import api, changes
from authsrv.web.endpoints import base, discovery, registration, tokens
from authsrv.web.pages import account, assets, consent, render, sign_in
from authsrv.web.pages.visitor import SignInFirstError


class App:
    """Limits on every request, around the routes."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.routes = _routes(instance)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.routes(scope, receive, send)
        scope["authsrv"], trail = self.instance, attempts.Trail(self.instance.keys.mac)
        reset = attempts.current.set(trail)
        try:
            await self._serve(scope, receive, send)
        finally:
            attempts.current.reset(reset)
            if trail.steps:
                self.instance.timeline.add(trail)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if len(scope["path"]) + len(scope["query_string"]) > requests.MAX_URL:
            refusal = malformed(f"The URL is longer than {requests.MAX_URL // 1024} KiB.", status=414)
        elif "\0" in scope["path"]:
            refusal = malformed("There is nothing at this address.", status=404)
        else:
            return await self.routes(scope, receive, send)
        await (await _explain(Request(scope), refusal))(scope, receive, send)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ReturnableRefusal):
        return render.error_page(request, error.refusal, error)
    if isinstance(error, SignInFirstError):
        response = sign_in.ask_to_sign_in(error.visitor, error.then)
        response.status_code = 401
        return response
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
        routes=[*tokens.routes(path), *discovery.routes(instance.settings), *registration.routes(path)],
        lifespan=lambda _: upkeep.running(instance),
        openapi_url=None,
        # The redirect would be built from the Host header.
        redirect_slashes=False,
    )
    for router in (consent.router, sign_in.router, account.router, assets.router, changes.router):
        app.include_router(router, prefix=path)
    app.include_router(api.router, prefix=path + api.PREFIX)
    if path:
        app.add_api_route(path, sign_in.home)
    for kind in (Refusal, ReturnableRefusal, SignInFirstError, InputError, HTTPException, SQLAlchemyError, Exception):
        app.add_exception_handler(kind, _explain)
    return app
