"""The resource as HTTP clients meet it: its metadata, its challenges and the origins that may call it."""

import re
from collections.abc import Iterable, Sequence

from starlette.responses import Response
from starlette.types import Scope

from authsrv.protocol import jsontext, urls
from authsrv.protocol.errors import InputError, Refusal

_METADATA = "oauth-protected-resource"
_EXTENSION = re.compile(r"(chrome|moz|safari-web)-extension://[\w.-]+", re.ASCII)
_HEADER_NAMES = re.compile(r"[\w\s,.-]*", re.ASCII)
_ALLOWED = (
    "Authorization, Content-Type, DPoP, Last-Event-ID, MCP-Protocol-Version, Mcp-Session-Id, Mcp-Method, Mcp-Name"
)
_EXPOSED = b"WWW-Authenticate, Mcp-Session-Id, MCP-Protocol-Version, DPoP-Nonce, Retry-After"


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(jsontext.dumps(body), status, {"cache-control": "no-store"} | (headers or {}), "application/json")


class Site:
    def __init__(self, issuer: str, resource: str, scopes: Sequence[str], origins: Iterable[str] | None) -> None:
        self.url = urls.parse_server(resource, "a resource")
        self.path = self.url.path.rstrip("/")
        self._scopes = scopes
        self._origins = None if origins is None else {_parse_origin(origin) for origin in origins}
        self._standard, self._nested = urls.well_known(self.url, _METADATA), f"{self.path}/.well-known/{_METADATA}"
        self.metadata_paths = {self._standard, f"{self._standard}/", self._nested, f"/.well-known/{_METADATA}"}
        self._metadata = {
            "resource": resource,
            "authorization_servers": [issuer],
            "bearer_methods_supported": ["header"],
        } | ({"scopes_supported": list(scopes)} if scopes else {})

    def metadata(self, method: str) -> Response:
        anyone = {"access-control-allow-origin": "*", "access-control-allow-headers": f"{_ALLOWED}, *"}
        if method in ("GET", "HEAD"):
            return json_response(self._metadata, 200, anyone | {"cache-control": "public, max-age=300"})
        return Response(None, 204 if method == "OPTIONS" else 405, anyone | {"allow": "GET, HEAD, OPTIONS"})

    def allows(self, origin: str) -> bool:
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

    def refuse(self, scope: Scope, refusal: Refusal, needed: Sequence[str] | None = None) -> Response:
        body = refusal.public()
        headers = {"retry-after": str(refusal.retry_after)} if refusal.retry_after else {}
        if refusal.status == 401 or refusal.error in ("insufficient_scope", "invalid_request"):
            # An app that is mounted under a prefix never sees the standard path.
            where = self.url.origin + (self._nested if scope.get("root_path") else self._standard)
            # RFC 6750 §3.1: a request that had no token gets no error code.
            parts = {"error": "" if refusal.error == "unauthorized" else refusal.error, "resource_metadata": where}
            parts["scope"] = " ".join(needed or self._scopes)
            # Last, and with nothing that looks like a parameter: clients pick the others out by pattern.
            parts["error_description"] = parts["error"] and re.sub("[=,]", " ", body["error_description"])
            headers["www-authenticate"] = "Bearer " + ", ".join(f'{k}="{v}"' for k, v in parts.items() if v)
        return json_response(body, refusal.status, headers)


def preflight(asked_headers: str) -> Response:
    # What was asked for is echoed, because tools may define Mcp-Param-* headers of their own.
    more = f", {asked_headers}" if asked_headers and _HEADER_NAMES.fullmatch(asked_headers) else ""
    headers = {
        "access-control-allow-methods": "GET, POST, PUT, PATCH, DELETE",
        "access-control-allow-headers": _ALLOWED + more,
        "access-control-max-age": "3600",
    }
    return Response(None, 204, headers)


def with_cors(headers: Iterable[tuple[bytes, bytes]], origin: bytes) -> list[tuple[bytes, bytes]]:
    kept = [(name, value) for name, value in headers if name.lower() != b"access-control-allow-origin"]
    return [
        *kept,
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", _EXPOSED),
        (b"vary", b"Origin"),
    ]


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
