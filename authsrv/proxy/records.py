"""The proxy's metrics and log lines. Every label comes from its options or code, so no caller can make a series."""

import functools
import logging
from contextvars import ContextVar
from typing import Any

import prometheus_client as prometheus
from cachetools import TTLCache

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal

log = logging.getLogger("authsrv.proxy")
request_id: ContextVar[str | None] = ContextVar("authsrv_proxy_request_id", default=None)

REGISTRY = prometheus.CollectorRegistry()
_REQUEST_SECONDS = prometheus.Histogram(
    "authsrv_proxy_request_seconds",
    "Requests and how long they took.",
    ["resource", "status"],
    buckets=(0.01, 0.05, 0.25, 1, 5, 30, 300),
    registry=REGISTRY,
)
_REFUSALS = prometheus.Counter(
    "authsrv_proxy_refusals", "Refusals, by cause.", ["resource", "reason"], registry=REGISTRY
)
OPEN_REQUESTS = prometheus.Gauge(
    "authsrv_proxy_open_requests", "Calls and streams at upstreams.", registry=REGISTRY, multiprocess_mode="livesum"
)
PROCESSES = prometheus.Gauge(
    "authsrv_proxy_processes", "Child processes of stdio upstreams.", registry=REGISTRY, multiprocess_mode="livesum"
)
_lately_logged: TTLCache[str, bool] = TTLCache(maxsize=1000, ttl=10, timer=clock.ticks)


@functools.cache
def request_seconds(resource: str, status: int) -> Any:
    return _REQUEST_SECONDS.labels(resource, status)


def note_refusal(resource: str, refusal: Refusal) -> None:
    _REFUSALS.labels(resource, refusal.reason).inc()
    if refusal.reason != "no token":  # That is how every sign-in begins.
        log_now_and_then(f"Refused at {resource}: {refusal.reason}", f"{refusal.description} {refusal.remedy}")


def log_now_and_then(what: str, detail: str) -> None:
    """For what a stranger can cause. `what` must hold nothing of theirs, and is logged once in 10 seconds."""
    if what not in _lately_logged:
        _lately_logged[what] = True
        log.warning("%s. %s", what, text.clean(detail, 600))
