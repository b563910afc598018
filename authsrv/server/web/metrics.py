"""Prometheus metrics. Every label comes from our own code, so no caller can make a new series."""

import functools
from typing import Any

import prometheus_client as prometheus

REGISTRY = prometheus.CollectorRegistry()
_REQUEST_SECONDS = prometheus.Histogram(
    "authsrv_request_seconds",
    "Requests and how long they took.",
    ["route", "status"],
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5),
    registry=REGISTRY,
)
REFUSALS = prometheus.Counter("authsrv_refusals", "Refusals, by cause.", ["reason"], registry=REGISTRY)


@functools.cache
def request_seconds(route: str, status: int) -> Any:
    """Return the histogram for one route and status. It is cached to save a lookup on every request."""
    return _REQUEST_SECONDS.labels(route, status)
