"""What all protocol endpoints share: JSON replies, CORS and the form of an error."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.protocol import jsontext
from authsrv.protocol.errors import Refusal, malformed
from authsrv.server.core.records import attempts, events
from authsrv.server.web import failures, requests

T = TypeVar("T")
Handler = Callable[[Request], Awaitable[Response]]

# No endpoint honours a cookie, so any origin may call them.
_HEADERS = {
    "access-control-allow-origin": "*",
    "access-control-expose-headers": "WWW-Authenticate, Retry-After, DPoP-Nonce, Authsrv-Reference",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}
_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


async def admit(request: Request, authenticate: Callable[[Session, Request], T], *, stage: str) -> T:
    """Check a secret before any body is read. As at introspection, only failures count toward the rate limit."""
    attempts.about(stage=stage)
    instance = requests.instance(request)
    try:
        return await instance.database.read(authenticate, request)
    except Refusal:
        instance.limits.tokens.take(requests.source(request).network)
        raise


def reply(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a JSON response. A `bytes` body is taken to be JSON already."""
    content = body if isinstance(body, bytes) else jsontext.dumps(body)
    return Response(content, status, {**_HEADERS, **(headers or {})}, "application/json")


def refuse(refusal: Refusal) -> Response:
    """Return the OAuth error response for a refusal. If the refusal has a reason, record it for the operator."""
    headers = dict(refusal.headers)
    if refusal.reason:
        headers |= failures.headers(refusal, events.report(refusal))
    if refusal.error in ("invalid_token", "insufficient_scope"):
        headers["www-authenticate"] = f'Bearer error="{refusal.error}"'
    elif refusal.status == 401 and "dpop" in refusal.error:
        headers["www-authenticate"] = f'DPoP error="{refusal.error}"'
    elif refusal.status == 401:
        headers["www-authenticate"] = 'Basic realm="authsrv"'
    return reply(refusal.public(), refusal.status, headers)


def endpoint(path: str, **handlers: Handler) -> Route:
    """Build a route that answers CORS preflights and turns errors into JSON. `handlers` is keyed by HTTP method."""
    allowed = ", ".join(handlers)
    preflight = _HEADERS | {
        "access-control-allow-methods": allowed,
        "access-control-allow-headers": "Authorization, Content-Type, DPoP, MCP-Protocol-Version, *",
        "access-control-max-age": "86400",
    }

    async def serve(request: Request) -> Response:
        if request.method == "OPTIONS":
            return Response(status_code=204, headers=preflight)
        handler = handlers.get("GET" if request.method == "HEAD" else request.method)
        if handler is None:
            response = refuse(malformed(f"This endpoint takes {allowed}.", status=405))
            response.headers["allow"] = allowed
            return response
        try:
            return await handler(request)
        except Exception as error:
            return refuse(failures.as_refusal(error))

    return Route(path, serve, methods=_METHODS)
