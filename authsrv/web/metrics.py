"""Prometheus metrics. Every label comes from our own code, so no caller can make a new series."""

import functools
import os
from typing import Any

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_REGISTRY = prometheus.CollectorRegistry()
_REQUEST_SECONDS = prometheus.Histogram(
    "authsrv_request_seconds",
    "Requests and how long they took.",
    ["route", "status"],
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5),
    registry=_REGISTRY,
)
REFUSALS = prometheus.Counter("authsrv_refusals", "Refusals, by cause.", ["reason"], registry=_REGISTRY)


@functools.cache
def request_seconds(route: str, status: int) -> Any:
    """Return the histogram for one route and status. It is cached to save a lookup on every request."""
    return _REQUEST_SECONDS.labels(route, status)


def render() -> bytes:
    """Return the metrics in Prometheus's text format, summed over all workers if there are several."""
    if SHARED_FOLDER_VARIABLE not in os.environ:
        return prometheus.generate_latest(_REGISTRY)
    registry = prometheus.CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus.generate_latest(registry)
