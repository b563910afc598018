"""The resource as HTTP clients meet it: its metadata, its challenges and the origins that may call it."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from cachetools import TTLCache
from starlette.responses import Response
from starlette.types import Message, Scope, Send

from authsrv import clock
from authsrv.guard import config, refusals
from authsrv.guard.issuer import UnreachableError
from authsrv.guard.tokens import Tokens
from authsrv.protocol import jsontext, jwt, urls
from authsrv.protocol.errors import InputError, Refusal

_METADATA = "oauth-protected-resource"
_MIRROR = "/.well-known/oauth-authorization-server"
_EXTENSION = re.compile(r"(chrome|moz|safari-web)-extension://[\w.-]+", re.ASCII)
_HEADER_NAMES = re.compile(r"[\w\s,.-]*", re.ASCII)
_ALLOWED = (
    "Authorization, Content-Type, DPoP, Last-Event-ID, MCP-Protocol-Version, Mcp-Session-Id, Mcp-Method, Mcp-Name"
)
_EXPOSED = b"WWW-Authenticate, Mcp-Session-Id, MCP-Protocol-Version, DPoP-Nonce, Retry-After"


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(jsontext.dumps(body), status, {"cache-control": "no-store"} | (headers or {}), "application/json")


class Site:
    def __init__(self, tokens: Tokens, scopes: Sequence[str], origins: object, mirror: bool, dpop: bool) -> None:
        self.requires_dpop = dpop
        self.url = urls.parse(tokens.resource)
        self.path = unquote(self.url.path).rstrip("/")
        self._issuer, self._scopes = tokens.issuer, scopes
        self._origins = None if origins is None else set(map(_parse_origin, config.strings("origins", origins)))
        self._standard = urls.well_known(self.url, _METADATA)
        self._nested = f"{self.url.path.rstrip('/')}/.well-known/{_METADATA}"
        paths = (self._standard, f"{self._standard}/", self._nested, f"/.well-known/{_METADATA}")
        self.metadata_paths = {*map(unquote, paths), *([_MIRROR] if mirror else [])}
        self._mirrored: TTLCache[str, object] = TTLCache(1, 60, clock.ticks)
        self._metadata: dict[str, object] = {
            "resource": tokens.resource,
            "authorization_servers": [tokens.issuer_name],
            "bearer_methods_supported": ["header"],
            "dpop_signing_alg_values_supported": list(jwt.ALGORITHMS),
        } | ({"scopes_supported": list(scopes)} if scopes else {})
        if dpop:
            self._metadata["dpop_bound_access_tokens_required"] = True

    async def metadata(self, scope: Scope) -> Response:
        anyone = {"access-control-allow-origin": "*", "access-control-allow-headers": f"{_ALLOWED}, *"}
        if scope["method"] not in ("GET", "HEAD"):
            return Response(
                None, 204 if scope["method"] == "OPTIONS" else 405, anyone | {"allow": "GET, HEAD, OPTIONS"}
            )
        # Clients of 2025-03-26 look for the authorization server on the MCP server's own origin.
        document = self._mirrored.get(_MIRROR) if scope["path"] == _MIRROR else self._metadata
        if document is None:
            try:
                document = self._mirrored[_MIRROR] = await self._issuer.ask("GET", _MIRROR)
            except UnreachableError:
                return self.refuse(scope, refusals.unreachable())
        return json_response(document, 200, anyone | {"cache-control": "public, max-age=300"})

    def admit_origin(self, origin: bytes, send: Send) -> Send:
        if not self._allows(origin.decode("latin-1")):
            raise refusals.foreign_origin(origin.decode("latin-1"))
        cors = [
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"Origin"),
        ]

        async def with_cors(message: Message) -> None:
            if message["type"] == "http.response.start":
                kept = [one for one in message.get("headers", ()) if one[0].lower() != b"access-control-allow-origin"]
                message = {**message, "headers": kept + cors}
            await send(message)

        return with_cors

    def _allows(self, origin: str) -> bool:
        """No cookie is honoured, so a public server has nothing to fear from a foreign page. A local one does."""
        if self._origins is not None:
            return origin.lower() in self._origins or origin == self.url.origin
        if _EXTENSION.fullmatch(origin):
            return not self.url.is_loopback
        try:
            url = urls.parse(origin)
        except InputError:
            return False
        return url.is_loopback or (url.scheme == "https" and not self.url.is_loopback)

    def refuse(self, scope: Scope, refusal: Refusal) -> Response:
        body = refusal.public()
        headers = refusal.headers | ({"retry-after": str(refusal.retry_after)} if refusal.retry_after else {})
        if refusal.status == 401 or refusal.error in ("insufficient_scope", "invalid_request"):
            # An app that is mounted under a prefix never sees the standard path.
            where = self.url.origin + (self._nested if scope.get("root_path") else self._standard)
            # RFC 6750 §3.1: a request that had no token gets no error code.
            parts = {"error": "" if refusal.error == refusals.NO_TOKEN else refusal.error, "resource_metadata": where}
            parts["scope"] = " ".join(getattr(refusal, "challenge", ()) or self._scopes)
            # One challenge only, in the scheme that the caller used, since several clients cannot read two.
            bound = self.requires_dpop or dict(scope["headers"]).get(b"authorization", b"")[:5].lower() == b"dpop "
            parts["algs"] = " ".join(jwt.ALGORITHMS) if bound else ""
            # Last, and with nothing that looks like a parameter: clients pick the others out by pattern.
            parts["error_description"] = parts["error"] and re.sub("[=,]", " ", body["error_description"])
            headers["www-authenticate"] = ("DPoP " if bound else "Bearer ") + ", ".join(
                f'{k}="{v}"' for k, v in parts.items() if v
            )
        return json_response(body, refusal.status, headers)


def preflight(sent: dict[bytes, bytes]) -> Response:
    asked_headers = sent.get(b"access-control-request-headers", b"").decode("latin-1")
    # What was asked for is echoed, because tools may define Mcp-Param-* headers of their own.
    more = f", {asked_headers}" if asked_headers and _HEADER_NAMES.fullmatch(asked_headers) else ""
    headers = {
        "access-control-allow-methods": "GET, POST, PUT, PATCH, DELETE",
        "access-control-allow-headers": _ALLOWED + more,
        "access-control-max-age": "3600",
    }
    return Response(None, 204, headers)


def _parse_origin(typed: str) -> str:
    origin = typed.strip().rstrip("/").lower()
    if re.fullmatch(r"(?!https?:)[a-z][a-z0-9+.-]*://[\w.-]+", origin):
        return origin
    try:
        url = urls.parse(origin)
        if url.target != "/":
            raise InputError("it has a path")
    except InputError as error:
        raise InputError(f"origins: {typed!r} is not an origin such as https://app.example.com: {error}") from None
    return url.origin
