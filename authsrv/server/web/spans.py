"""One OpenTelemetry span for each request to the authorization server. It has the route, and never the URL."""

from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.types import Scope

from authsrv import clock, tracing
from authsrv.server.core.records import attempts
from authsrv.server.core.records.attempts import Trail
from authsrv.serving.access_log import LoggedRequest

# Guards and monitors ask for these every few seconds.
_UNTRACED = ("/revocations", "/calls", "/healthz", "/readyz", "/metrics")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


def record(tracer: trace.Tracer, scope: Scope, route: str, logged: LoggedRequest, trail: Trail) -> None:
    """Call this when the request has ended. `route` is beneath the issuer's path, and empty if none matched."""
    if route.startswith(_UNTRACED) and logged.status < 400:
        return
    method = scope["method"] if scope["method"] in _METHODS else "_OTHER"
    refused = trail.steps[-1] if trail.steps and trail.steps[-1].reason else None
    found = {
        "http.request.method": method,
        "http.route": route,
        "http.response.status_code": logged.status,
        "error.type": str(logged.status) if logged.status >= 500 else None,
        "authsrv.request.id": logged.id,
        "authsrv.client.id": trail.client_id and attempts.redact_url(trail.client_id),
        "authsrv.cause": refused and refused.reason,
        "authsrv.reference": refused and refused.reference,
    }
    started_at = clock.now() - (clock.ticks() - logged.started_at)
    span = tracer.start_span(
        f"{method if method in _METHODS else 'HTTP'} {route}".strip(),
        propagate.extract(tracing.carrier(propagate.get_global_textmap().fields, Headers(scope=scope).get)),
        trace.SpanKind.SERVER,
        {name: value for name, value in found.items() if value},
        start_time=int(started_at * 1e9),
    )
    if logged.status >= 500:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
