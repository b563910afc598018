"""A stand-in for an OpenTelemetry collector, which decodes OTLP over HTTP."""

from contextlib import contextmanager
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.processes import web_host


def _as_dict(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


class Collector:
    def __init__(self, host):
        self.spans = []
        self.bodies = []
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": host.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        host.answers["/v1/traces"] = self._receive

    def _receive(self, request):
        body = request.rfile.read(int(request.headers["content-length"]))
        self.bodies.append(body)
        for of_service in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = _as_dict(of_service.resource.attributes)["service.name"]
            self.spans += [
                SimpleNamespace(
                    service=service,
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    links=[link.span_id.hex() for link in span.links],
                    has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_as_dict(span.attributes),
                )
                for scope in of_service.scope_spans
                for span in scope.spans
            ]
        request.reply(200, content_type="application/x-protobuf")

    def named(self, name, service="authsrv"):
        return [span for span in self.spans if (span.name, span.service) == (name, service)]


@contextmanager
def collector():
    with web_host() as host:
        yield Collector(host)
