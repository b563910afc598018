"""OpenTelemetry, set up by the standard `OTEL_*` variables. Nothing of it is imported unless it is on."""

import asyncio
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

log = logging.getLogger("authsrv.tracing")

_FLUSH_WITHIN = 2
_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_NAME = "authsrv"
_MAX_CONTEXT_VALUE = 512
"""W3C Trace Context asks that a `tracestate` of this length be passed on."""


def tracer() -> "Tracer | None":
    """None if tracing is off. If the app around a guard has set OpenTelemetry up, its provider is used."""
    if api := sys.modules.get("opentelemetry.trace"):
        of_app = api.get_tracer_provider()
        if not isinstance(of_app, api.ProxyTracerProvider | api.NoOpTracerProvider):
            app_tracer: Tracer = of_app.get_tracer(_NAME)
            return app_tracer
    provider = _own_provider()
    return provider.get_tracer(_NAME) if provider else None


def carrier(fields: Iterable[str], value_of: Callable[[str], object]) -> dict[str, str]:
    """What a caller sent of a propagator's fields. Long values are slow to parse, and faulty ones are logged."""
    sent = {name: value_of(name) for name in fields if name != "baggage"}
    return {
        name: value
        for name, value in sent.items()
        if isinstance(value, str) and len(value) <= _MAX_CONTEXT_VALUE and value.isprintable()
    }


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _exporter_names() -> list[str]:
    """As OpenTelemetry's packages name their entry points."""
    if _variable("OTEL_SDK_DISABLED") == "true" or not any(map(_variable, _SWITCHES)):
        return []
    protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = _OTLP_EXPORTERS.get(protocol or "http/protobuf", protocol)
    names = [name.strip() for name in (_variable("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    return [otlp if name == "otlp" else name for name in names if name not in ("", "none")]


@functools.cache
def _own_provider() -> "TracerProvider | None":
    """It is not made the global one, since other libraries would then export URLs with their queries."""
    names = _exporter_names()
    if not names:
        return None
    installed = entry_points(group="opentelemetry_traces_exporter")
    if missing := [name for name in names if name not in installed.names]:
        log.warning(
            "No traces are sent, since OpenTelemetry's exporter %s is not installed. The extra `otel` has the one for "
            "OTLP over HTTP.",
            missing[0],
        )
        return None
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON

    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: _NAME}))
    # The SDK's default sampler follows the parent, by which a client could hide its own calls.
    sampler = None if _variable("OTEL_TRACES_SAMPLER") else ALWAYS_ON
    provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
    for name in names:
        # It exports from a thread of its own, and drops spans once its queue is full.
        provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
    return provider


async def flush() -> None:
    """Send the spans that wait, for at most a moment. The SDK's own limit does not hold while a collector hangs."""
    if provider := _own_provider():
        sending = threading.Thread(target=provider.force_flush, daemon=True)
        sending.start()
        await asyncio.to_thread(sending.join, _FLUSH_WITHIN)
