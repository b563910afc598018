"""Static files, and clients' logos."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from authsrv.protocol.errors import NotFoundError
from authsrv.server.clients import logos
from authsrv.server.web import requests
from authsrv.server.web.pages import render

router = APIRouter()

_HEADERS = {
    "cache-control": "public, max-age=86400",
    "x-content-type-options": "nosniff",
    # An SVG image can hold scripts, which must not run if someone opens the image by itself.
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
}


@router.get("/static/{name}")
async def static(request: Request, name: str) -> Response:
    asset = render.assets(requests.instance(request).settings).get(name)
    if asset is None:
        raise NotFoundError("there is no such file")
    content, media_type = asset
    return Response(content, headers=_HEADERS, media_type=media_type)


@router.get("/logos/{logo_id}")
async def logo(request: Request, logo_id: str) -> Response:
    found = await requests.instance(request).database.read(logos.find, logo_id)
    if found is None:
        raise NotFoundError("there is no such logo")
    return Response(found.image, headers=_HEADERS, media_type=found.media_type)
