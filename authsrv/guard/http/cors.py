"""Which web pages may call the resource, and the CORS headers that let them."""

import re
from collections.abc import Mapping, Set

from starlette.responses import Response
from starlette.types import Message, Send

from authsrv.guard import config
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import redirects

ALLOWED_HEADERS = (
    "Authorization, Content-Type, DPoP, Last-Event-ID, MCP-Protocol-Version, Mcp-Session-Id, Mcp-Method, Mcp-Name"
)
_EXPOSED_HEADERS = b"WWW-Authenticate, Mcp-Session-Id, MCP-Protocol-Version, DPoP-Nonce, Retry-After"
_NON_HTTP_ORIGIN = re.compile(r"(?!https?:)[a-z][a-z0-9+.-]*://[\w.-]+", re.ASCII)
_HEADER_NAMES = re.compile(r"[\w\s,.-]*", re.ASCII)


def parse_origins(given: object) -> frozenset[str] | None:
    """The `origins` option. None stands for the default rule in `is_allowed`."""
    if given is None:
        return None
    return frozenset(_parse_origin(origin) for origin in config.strings("origins", given))


def _parse_origin(given: str) -> str:
    origin = given.strip().rstrip("/").lower()
    if _NON_HTTP_ORIGIN.fullmatch(origin):
        return origin
    try:
        url = urls.parse(origin)
        if url.target != "/":
            raise InputError("it has a path")
    except InputError as error:
        raise InputError(f"origins: {given!r} is not an origin such as https://app.example.com: {error}") from None
    return url.origin


def is_allowed(origin: str, listed: Set[str] | None, resource: urls.Url) -> bool:
    if listed is not None:
        return origin.lower() in listed or origin == resource.origin
    # The guard honours no cookie, so a foreign page gains nothing by calling a public server. A server on loopback
    # is different: a remote site could reach it through the user's browser.
    if _NON_HTTP_ORIGIN.fullmatch(origin):  # An app's own scheme, or a browser extension's.
        return redirects.is_app_scheme(origin.partition(":")[0]) and not resource.is_loopback
    try:
        page = urls.parse(origin)
    except InputError:
        return False
    if page.is_loopback:
        return True
    return page.scheme == "https" and not resource.is_loopback


def add_headers(send: Send, origin: bytes) -> Send:
    """Wrap `send`, so that a page on `origin` may read the response."""
    cors_headers = [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", _EXPOSED_HEADERS),
        (b"vary", b"Origin"),
    ]

    async def send_with_cors(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = message.get("headers", ())
            kept = [(name, value) for name, value in headers if name.lower() != b"access-control-allow-origin"]
            message = {**message, "headers": kept + cors_headers}
        await send(message)

    return send_with_cors


def preflight_response(request_headers: Mapping[bytes, bytes]) -> Response:
    allowed = ALLOWED_HEADERS
    requested = request_headers.get(b"access-control-request-headers", b"").decode("latin-1")
    # The requested names are echoed, because tools may define Mcp-Param-* headers of their own.
    if requested and _HEADER_NAMES.fullmatch(requested):
        allowed += f", {requested}"
    headers = {
        "access-control-allow-methods": "GET, POST, PUT, PATCH, DELETE",
        "access-control-allow-headers": allowed,
        "access-control-max-age": "3600",
    }
    return Response(None, 204, headers)
