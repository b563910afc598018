"""Reading the parts of a request, with limits on size and time."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from authsrv.protocol import addresses
from authsrv.protocol.errors import malformed
from authsrv.protocol.oauth.params import MAX_FIELDS, Params
from authsrv.server.core.instance import Instance

MAX_URL = 8 * 1024
MAX_BODY = 64 * 1024
_MAX_FIELDS_OF_LONG_FORM = 5000
MAX_LONG_FORM = 512 * 1024
"""For a form that has a checkbox for each of the portal's members and their scopes."""
MAX_ADMIN_BODY = 4096 * 1024
BODY_DEADLINE = 15
_PROXY_HEADERS = frozenset((b"x-forwarded-for", b"forwarded", b"x-real-ip", b"x-forwarded-proto", b"via"))


def instance(request: Request) -> Instance:
    found: Instance = request.scope["authsrv"]
    return found


def source(request: Request) -> addresses.Source:
    """Return the address that the request comes from. X-Forwarded-For counts only if a trusted proxy sent it."""
    settings = instance(request).settings
    # We serve no TLS, so an https issuer means a proxy, even one that adds no header.
    proxied = settings.issuer_url.scheme == "https" or has_proxy_header(request)
    return addresses.source(
        peer=request.client.host if request.client else "",
        forwarded_for=request.headers.getlist("x-forwarded-for"),
        proxied=proxied,
        trusted=settings.trusted_proxies,
    )


def has_proxy_header(request: Request) -> bool:
    return any(name in _PROXY_HEADERS for name, _ in request.scope["headers"])


def query(request: Request) -> Params:
    return Params.parse(request.scope["query_string"])


def id_in_link(unverified: str) -> str:
    """Drop the full stop or bracket that chat apps and models leave on a link. What is left is safe in a redirect."""
    return "".join(character for character in unverified[:40] if character.isascii() and character.isalnum())


def authorization(request: Request) -> str | None:
    values = request.headers.getlist("authorization")
    if len(values) > 1:
        raise malformed("The Authorization header was sent more than once.")
    return values[0] if values else None


def bearer(request: Request) -> str:
    """Return the bearer token, or an empty string if there is none."""
    scheme, _, token = (authorization(request) or "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def body(request: Request, limit: int = MAX_BODY) -> bytes:
    """Read the body. Refuse if it is larger than `limit` bytes or takes longer than BODY_DEADLINE seconds."""
    too_large = f"The body is larger than {limit // 1024} KiB."
    declared = request.headers.get("content-length", "")
    # The number of digits is checked first because int() raises on a very long string.
    if declared.isdecimal() and (len(declared) > 12 or int(declared) > limit):
        raise malformed(too_large, status=413)
    received = bytearray()
    try:
        async with asyncio.timeout(BODY_DEADLINE):
            async for chunk in request.stream():
                received += chunk
                if len(received) > limit:
                    raise malformed(too_large, status=413)
    except (TimeoutError, ClientDisconnect):
        raise malformed(f"The body did not arrive within {BODY_DEADLINE} seconds.", status=408) from None
    return bytes(received)


async def form(request: Request, limit: int = MAX_BODY) -> Params:
    if media_type(request) != "application/x-www-form-urlencoded":
        raise malformed("Send the parameters as a form: Content-Type application/x-www-form-urlencoded.")
    return Params.parse(await body(request, limit), MAX_FIELDS if limit <= MAX_BODY else _MAX_FIELDS_OF_LONG_FORM)
