"""Metadata, keys and health."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.core import keys
from authsrv.core.settings import Settings
from authsrv.oauth import discovery
from authsrv.protocol import jsontext
from authsrv.web import requests
from authsrv.web.endpoints.base import endpoint, reply


def routes(settings: Settings) -> list[Route]:
    document = jsontext.dumps(discovery.document(settings))

    async def metadata(request: Request) -> Response:
        return reply(document, headers={"cache-control": "public, max-age=300"})

    base = settings.issuer_url.path
    return [
        *(endpoint(path, GET=metadata) for path in discovery.paths(settings)),
        endpoint(f"{base}/jwks", GET=jwks),
        endpoint(f"{base}/healthz", GET=healthz),
    ]


async def jwks(request: Request) -> Response:
    published = await requests.instance(request).database.read(keys.published)
    return reply({"keys": published}, headers={"cache-control": "no-cache"})


async def healthz(request: Request) -> Response:
    return reply({"status": "ok"})
