"""Serving Prometheus metrics, summed over worker processes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


@contextmanager
def shared_by_workers() -> Iterator[None]:
    """Workers that are started inside this keep their metrics in one folder."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ[_SHARED_FOLDER_VARIABLE] = folder
        yield


def render(registry: prometheus.CollectorRegistry) -> bytes:
    if _SHARED_FOLDER_VARIABLE in os.environ:
        registry = prometheus.CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus.generate_latest(registry)
