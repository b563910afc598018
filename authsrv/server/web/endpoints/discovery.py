"""What anyone may read: metadata, keys, revocations and the schema."""

import math
from contextlib import suppress
from functools import partial

from sqlalchemy.exc import SQLAlchemyError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv import clock
from authsrv.protocol import urls
from authsrv.server.core import keys
from authsrv.server.core.instance import Instance
from authsrv.server.core.settings import Settings
from authsrv.server.guard_api import revocation_feed
from authsrv.server.manage.system import configuration
from authsrv.server.oauth import discovery
from authsrv.server.web import requests
from authsrv.server.web.endpoints.base import endpoint, reply

FEATURES_REREAD_AFTER = 0.5


class _Metadata:
    """Serves the metadata from memory. Which features are on is read again at most twice a second."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._features = discovery.Features()
        self._response = self._build()
        self._read_at = -math.inf

    def _build(self) -> Response:
        document = discovery.document(self._settings, self._features)
        return reply(document, headers={"cache-control": "public, max-age=60"})

    async def serve(self, request: Request) -> Response:
        if clock.ticks() - self._read_at > FEATURES_REREAD_AFTER:
            self._read_at = clock.ticks()
            with suppress(SQLAlchemyError):  # Discovery goes on through a database outage.
                features = await requests.instance(request).database.read(discovery.read_features)
                if features != self._features:
                    self._features = features
                    self._response = self._build()
        return self._response


def routes(instance: Instance, feed: revocation_feed.RevocationFeed) -> list[Route]:
    settings = instance.settings
    metadata = _Metadata(settings)
    base = settings.issuer_url.path
    return [
        *(endpoint(path, GET=metadata.serve) for path in discovery.paths(settings)),
        endpoint(f"{base}/jwks", GET=jwks),
        endpoint(f"{base}/revocations", GET=partial(revocations, feed)),
        endpoint(f"{base}/configuration.schema.json", GET=configuration_schema),
    ]


async def jwks(request: Request) -> Response:
    published = await requests.instance(request).database.read(keys.published)
    return reply({"keys": published}, headers={"cache-control": "no-cache"})


async def revocations(feed: revocation_feed.RevocationFeed, request: Request) -> Response:
    query = requests.query(request)
    resource = query.get("resource")
    resource_key = urls.resource_key(resource) if resource else None
    accepts_gzip = "gzip" in request.headers.get("accept-encoding", "")
    page = await feed.page(query.get("cursor") or "", resource_key, accepts_gzip)
    return reply(page.body, headers={"content-encoding": "gzip"} if page.is_gzipped else None)


async def configuration_schema(request: Request) -> Response:
    return reply(configuration.schema())
