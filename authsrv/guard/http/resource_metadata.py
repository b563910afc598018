"""Protected resource metadata (RFC 9728), from which a client learns where to sign in."""

import re
from urllib.parse import unquote

from cachetools import TTLCache
from starlette.responses import Response
from starlette.types import Scope

from authsrv import clock
from authsrv.guard import refusals
from authsrv.guard.http import cors, responses
from authsrv.guard.issuer.client import Issuer, UnreachableError
from authsrv.guard.options import Options
from authsrv.protocol import urls
from authsrv.protocol.oauth import jwt

_NAME = "oauth-protected-resource"
_ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"
_DISCOVERY_PATH = re.compile(
    r"/\.well-known/(oauth-authorization-server|openid-configuration|oauth-protected-resource)"
)
_OPEN_TO_ANY_ORIGIN = {
    "access-control-allow-origin": "*",
    "access-control-allow-headers": f"{cors.ALLOWED_HEADERS}, *",
}


class ResourceMetadata:
    def __init__(self, resource: urls.Url, issuer: Issuer) -> None:
        self._origin = resource.origin
        self._issuer = issuer
        self._standard_path = urls.well_known(resource, _NAME)
        self._nested_path = f"{resource.path.rstrip('/')}/.well-known/{_NAME}"
        paths = (self._standard_path, f"{self._standard_path}/", self._nested_path, f"/.well-known/{_NAME}")
        self._paths = frozenset(map(unquote, paths))
        self._issuer_metadata: TTLCache[str, object] = TTLCache(maxsize=1, ttl=60, timer=clock.ticks)

    def serves(self, path: str, options: Options) -> bool:
        # Clients of MCP 2025-03-26 look for the authorization server's metadata on the MCP server's own origin.
        return path in self._paths or (options.mirror_metadata and path == _ISSUER_METADATA_PATH)

    def url(self, scope: Scope, options: Options) -> str:
        """The URL to name in a challenge."""
        # An app that is mounted under a prefix never sees the standard path.
        if options.nested_metadata or scope.get("root_path"):
            return self._origin + self._nested_path
        return self._origin + self._standard_path

    async def respond(self, scope: Scope, options: Options) -> Response:
        if scope["method"] not in ("GET", "HEAD"):
            status = 204 if scope["method"] == "OPTIONS" else 405
            return Response(None, status, _OPEN_TO_ANY_ORIGIN | {"allow": "GET, HEAD, OPTIONS"})
        if scope["path"] != _ISSUER_METADATA_PATH:
            return _document_response(_resource_document(options))
        try:
            return _document_response(await self._issuer_document())
        except UnreachableError:
            return responses.refusal_response(refusals.unreachable(), scope, options, self.url(scope, options))

    async def _issuer_document(self) -> object:
        document = self._issuer_metadata.get(_ISSUER_METADATA_PATH)
        if document is None:
            document = await self._issuer.request("GET", _ISSUER_METADATA_PATH)
            self._issuer_metadata[_ISSUER_METADATA_PATH] = document
        return document


def is_probe(scope: Scope) -> bool:
    """Whether a client with no token is trying one of the places where metadata might be."""
    if "/.well-known/" not in scope["path"] or not _DISCOVERY_PATH.search(scope["path"]):
        return False
    return all(name != b"authorization" for name, _ in scope["headers"])


def answer_probe(scope: Scope) -> Response:
    """Not 401, at which clients give up instead of trying the next place."""
    if scope["method"] == "OPTIONS":
        return Response(None, 204, _OPEN_TO_ANY_ORIGIN)
    body = {"error": "not_found", "error_description": "There is no metadata at this address."}
    return responses.json_response(body, 404, _OPEN_TO_ANY_ORIGIN)


def _resource_document(options: Options) -> dict[str, object]:
    document: dict[str, object] = {
        "resource": options.tokens.resource,
        "authorization_servers": [options.tokens.issuer],
        "bearer_methods_supported": ["header"],
        "dpop_signing_alg_values_supported": list(jwt.ALGORITHMS),
    }
    if options.permissions.base_scopes:
        document["scopes_supported"] = list(options.permissions.base_scopes)
    if options.require_dpop:
        document["dpop_bound_access_tokens_required"] = True
    return document


def _document_response(document: object) -> Response:
    return responses.json_response(document, 200, _OPEN_TO_ANY_ORIGIN | {"cache-control": "public, max-age=300"})
