"""The stylesheet, and clients' logos."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from authsrv.clients import logos
from authsrv.protocol.errors import NotFoundError
from authsrv.web import requests
from authsrv.web.pages import render

router = APIRouter()

_STATIC = {"style.css": "text/css", "icon.svg": "image/svg+xml"}
_HEADERS = {
    "cache-control": "public, max-age=86400",
    "x-content-type-options": "nosniff",
    "content-security-policy": "default-src 'none'; sandbox",
}


@router.get("/static/{name}")
async def static(name: str) -> Response:
    if name not in _STATIC:
        raise NotFoundError("there is no such file")
    return Response(render.static(name), headers=_HEADERS, media_type=_STATIC[name])


@router.get("/logos/{logo_id}")
async def logo(request: Request, logo_id: str) -> Response:
    found = await requests.instance(request).database.read(logos.find, logo_id)
    if found is None:
        raise NotFoundError("there is no such logo")
    return Response(found.image, headers=_HEADERS, media_type=found.media_type)
