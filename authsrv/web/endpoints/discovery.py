"""What anyone may read: metadata, keys, revocations and health."""

from cachetools import TTLCache
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv import clock
from authsrv.clients import rulebook
from authsrv.core import keys
from authsrv.core.settings import Settings
from authsrv.manage import configuration
from authsrv.oauth import discovery, revocation
from authsrv.protocol import jsontext
from authsrv.web import requests
from authsrv.web.endpoints.base import endpoint, reply


def routes(settings: Settings) -> list[Route]:
    documents = {
        offered: jsontext.dumps(discovery.document(settings, registration=offered)) for offered in (True, False)
    }
    recent: TTLCache[str, bytes] = TTLCache(1, ttl=0.5, timer=clock.ticks)

    async def metadata(request: Request) -> Response:
        if (document := recent.get("document")) is None:
            book = await requests.instance(request).database.read(rulebook.load)
            document = recent["document"] = documents[book.options.registration != "off"]
        return reply(document, headers={"cache-control": "public, max-age=60"})

    base = settings.issuer_url.path
    return [
        *(endpoint(path, GET=metadata) for path in discovery.paths(settings)),
        endpoint(f"{base}/jwks", GET=jwks),
        endpoint(f"{base}/revocations", GET=revocations),
        endpoint(f"{base}/configuration.schema.json", GET=configuration_schema),
        endpoint(f"{base}/healthz", GET=healthz),
    ]


async def jwks(request: Request) -> Response:
    published = await requests.instance(request).database.read(keys.published)
    return reply({"keys": published}, headers={"cache-control": "no-cache"})


async def revocations(request: Request) -> Response:
    instance, cursor = requests.instance(request), requests.query(request).get("cursor") or ""
    return reply(await instance.database.read(revocation.page, instance, cursor))


async def configuration_schema(request: Request) -> Response:
    return reply(configuration.schema())


async def healthz(request: Request) -> Response:
    return reply({"status": "ok"})
