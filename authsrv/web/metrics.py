"""Prometheus metrics. Every label comes from our own code, so no caller can make a new series."""

import functools
import os
from typing import Any

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_REGISTRY = prometheus.CollectorRegistry()
_REQUESTS = prometheus.Histogram(
    "authsrv_request_seconds",
    "Requests and how long they took.",
    ["route", "status"],
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5),
    registry=_REGISTRY,
)
REFUSALS = prometheus.Counter("authsrv_refusals", "Refusals, by cause.", ["reason"], registry=_REGISTRY)


@functools.cache
def requests(route: str, status: int) -> Any:
    return _REQUESTS.labels(route, status)


def render() -> bytes:
    if SHARED_FOLDER not in os.environ:
        return prometheus.generate_latest(_REGISTRY)
    registry = prometheus.CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus.generate_latest(registry)
