"""Health, readiness and metrics."""

import asyncio

from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.protocol.errors import Refusal
from authsrv.server.core import root_key
from authsrv.server.core.db import state
from authsrv.server.manage.system import api_keys
from authsrv.server.web import requests
from authsrv.server.web.endpoints.base import endpoint, reply
from authsrv.server.web.metrics import REGISTRY
from authsrv.serving import metrics

READY_WITHIN = 4


def routes(base: str) -> list[Route]:
    """Serve each endpoint under the issuer's path and at the root, so that a probe need not know that path."""
    handlers = {"healthz": healthz, "readyz": readyz, "metrics": show_metrics}
    return [endpoint(f"{prefix}/{name}", GET=handler) for prefix in {base, ""} for name, handler in handlers.items()]


async def healthz(request: Request) -> Response:
    return reply({"status": "ok"})


async def readyz(request: Request) -> Response:
    instance = requests.instance(request)
    try:
        async with asyncio.timeout(READY_WITHIN):
            await instance.database.read(state.get, root_key.STATE)
            if instance.uptime.interrupted or instance.database.last_write_failed:  # Reads work, so try a write again.
                await instance.database.write(instance.uptime.beat)
    except TimeoutError:
        raise PoolTimeoutError(f"the database did not answer within {READY_WITHIN} seconds") from None
    return reply({"status": "ok"})


async def show_metrics(request: Request) -> Response:
    instance = requests.instance(request)
    if not instance.settings.metrics_public:
        api_key = await instance.database.read(api_keys.find, requests.bearer(request))
        if not api_key:
            raise Refusal(
                "invalid_token",
                "Send an API key as a bearer token.",
                reason="no API key",
                remedy="Give the scraper a viewer's API key, or set AUTHSRV_METRICS_PUBLIC on a private network.",
                status=401,
            )
    return Response(metrics.render(REGISTRY), media_type=metrics.CONTENT_TYPE)
