"""What anyone may read: metadata, keys, revocations and the schema."""

import functools
import math
from contextlib import suppress

from sqlalchemy.exc import SQLAlchemyError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv import clock
from authsrv.access import revocation
from authsrv.core import keys
from authsrv.core.settings import Settings
from authsrv.manage import configuration
from authsrv.oauth import discovery
from authsrv.web import requests
from authsrv.web.endpoints.base import endpoint, reply


def routes(settings: Settings) -> list[Route]:
    cacheable = {"cache-control": "public, max-age=60"}
    reply_for = functools.cache(lambda on: reply(discovery.document(settings, on), headers=cacheable))
    latest, read_at = reply_for(discovery.Offered()), -math.inf

    async def metadata(request: Request) -> Response:
        nonlocal latest, read_at
        if clock.ticks() - read_at > 0.5:
            read_at = clock.ticks()
            with suppress(SQLAlchemyError):  # Discovery outlasts a database outage.
                latest = reply_for(await requests.instance(request).database.read(discovery.offered))
        return latest

    base = settings.issuer_url.path
    return [
        *(endpoint(path, GET=metadata) for path in discovery.paths(settings)),
        endpoint(f"{base}/jwks", GET=jwks),
        endpoint(f"{base}/revocations", GET=revocations),
        endpoint(f"{base}/configuration.schema.json", GET=configuration_schema),
    ]


async def jwks(request: Request) -> Response:
    published = await requests.instance(request).database.read(keys.published)
    return reply({"keys": published}, headers={"cache-control": "no-cache"})


async def revocations(request: Request) -> Response:
    instance, cursor = requests.instance(request), requests.query(request).get("cursor") or ""
    return reply(await instance.database.read(revocation.page, instance, cursor))


async def configuration_schema(request: Request) -> Response:
    return reply(configuration.schema())
