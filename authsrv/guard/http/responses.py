"""Turning a refusal into an HTTP response, with its WWW-Authenticate challenge (RFC 6750 §3, RFC 9449 §7.1)."""

import re

from starlette.responses import Response
from starlette.types import Scope

from authsrv.guard import refusals
from authsrv.guard.options import Options
from authsrv.protocol import jsontext
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import message
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.oauth import jwt


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    all_headers = {"cache-control": "no-store"} | (headers or {})
    return Response(jsontext.dumps(body), status, all_headers, "application/json")


def rpc_response(replies: list[Message], status: int = 200, *, is_batch: bool = False) -> Response:
    body = message.join([reply.encode() for reply in replies], is_batch=is_batch)
    return Response(body, status, {"cache-control": "no-store"}, "application/json")


def refused_in_json_rpc(replies: list[Message], description: str, *, is_batch: bool) -> Response:
    """`replies` has one for each JSON-RPC request. If there is none, the client gets a 403 with one error and no id."""
    if not replies:
        return rpc_response([Message.error(None, description)], 403)
    return rpc_response(replies, is_batch=is_batch)


def refusal_response(refusal: Refusal, scope: Scope, options: Options, metadata_url: str) -> Response:
    headers = dict(refusal.headers)
    if refusal.retry_after:
        headers["retry-after"] = str(refusal.retry_after)
    if refusal.status == 401 or refusal.error in ("insufficient_scope", "invalid_request"):
        headers["www-authenticate"] = challenge(refusal, scope, options, metadata_url)
    return json_response(refusal.public(), refusal.status, headers)


def challenge(refusal: Refusal, scope: Scope, options: Options, metadata_url: str) -> str:
    """One challenge, in the scheme that the caller used, since a client that searches the header by regular
    expression, as the Python SDK does, would mix up the parameters of two.
    """
    authorization = dict(scope["headers"]).get(b"authorization", b"")
    is_dpop = options.require_dpop or authorization.lower().startswith(b"dpop ")
    # RFC 6750 §3.1: a request that had no token gets no error code.
    names_error = refusal.error != refusals.NO_TOKEN

    parameters = {}
    if names_error:
        parameters["error"] = refusal.error
    parameters["resource_metadata"] = metadata_url
    parameters["scope"] = " ".join(_scopes_to_request(refusal, options))
    if is_dpop:
        parameters["algs"] = " ".join(jwt.ALGORITHMS)
    if names_error:
        # Last, and with nothing that looks like a parameter: the Python SDK finds the others by regular expression.
        parameters["error_description"] = re.sub("[=,]", " ", refusal.public()["error_description"])

    scheme = "DPoP" if is_dpop else "Bearer"
    return f"{scheme} " + ", ".join(f'{name}="{value}"' for name, value in parameters.items() if value)


def _scopes_to_request(refusal: Refusal, options: Options) -> tuple[str, ...]:
    if isinstance(refusal, refusals.ScopedRefusal) and refusal.scopes_to_request:
        return refusal.scopes_to_request
    return options.permissions.base_scopes
