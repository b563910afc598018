"""SCIM's endpoints. The library routes among them."""

import asyncio
import codecs
import importlib

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.protocol import jsontext
from authsrv.protocol.errors import Refusal
from authsrv.server.core.records import attempts, events
from authsrv.server.federation.scim import tokens
from authsrv.server.web import failures, requests

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]
_HEADERS = {"content-type": "application/scim+json", "cache-control": "no-store", "x-content-type-options": "nosniff"}
# RFC 7644 §3.12
_SCIM_TYPES = (
    "invalidFilter",
    "tooMany",
    "uniqueness",
    "mutability",
    "invalidSyntax",
    "invalidPath",
    "noTarget",
    "invalidValue",
)


def routes(base: str) -> list[Route]:
    return [Route(f"{base}/scim/v2{path}", _endpoint, methods=_METHODS) for path in ("", "/{path:path}")]


async def _endpoint(request: Request) -> Response:
    attempts.about(stage="provisioning")
    try:
        return await _serve(request)
    except Exception as error:
        return _refuse(failures.as_refusal(error))


async def _serve(request: Request) -> Response:
    instance = requests.instance(request)
    token = requests.bearer(request)
    try:
        await instance.database.read(tokens.require, token)  # Before we read a stranger's body.
    except Refusal:
        instance.limits.pages.take(requests.source(request).network)
        raise
    body = await requests.body(request, requests.MAX_ADMIN_BODY)

    # The SCIM libraries take half a second to load, and many servers never need them.
    await asyncio.to_thread(importlib.import_module, "authsrv.server.federation.scim.service")
    from scim2_server.requests import ScimRequest

    from authsrv.server.federation.scim import service

    scim_request = ScimRequest(
        method=request.method,
        base_url=tokens.base_url(instance.settings.issuer),
        path=f"/{request.path_params.get('path', '')}",
        query=dict(request.query_params),
        headers={"content-type": request.headers.get("content-type", "")},
        body=body.removeprefix(codecs.BOM_UTF8),
    )
    answer = await service.serve(instance, token, scim_request)
    headers = {name.lower(): value for name, value in answer.headers.items()} | _HEADERS
    return Response(None if answer.body is None else jsontext.dumps(answer.body), answer.status, headers)


def _refuse(refusal: Refusal) -> Response:
    headers = _HEADERS | refusal.headers
    if refusal.reason:
        headers |= failures.headers(refusal, events.report(refusal))
    if refusal.status == 401:
        headers["www-authenticate"] = "Bearer"
    body = {
        "schemas": ["urn:ietf:params:scim:api:messages:2.0:Error"],
        "status": str(refusal.status),
        "detail": refusal.description,
    }
    if refusal.error in _SCIM_TYPES:
        body["scimType"] = refusal.error
    return Response(jsontext.dumps(body), refusal.status, headers)
