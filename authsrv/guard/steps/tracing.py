"""One OpenTelemetry span for each call, by the semantic conventions for MCP.

A span never has an argument, a result, an error's text or a token. An MCP resource's URI counts as an argument.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from authsrv import tracing
from authsrv.guard.call.open_calls import OpenCall
from authsrv.guard.call.reply import Reply
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.options import Options
from authsrv.guard.steps import call_log
from authsrv.guard.steps.base import Step
from authsrv.protocol import text
from authsrv.protocol.mcp import calls, tools

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_NAME_ATTRIBUTES = {"tool": "gen_ai.tool.name", "prompt": "gen_ai.prompt.name"}


class TracingStep(Step):
    @classmethod
    def is_needed(cls, options: Options) -> bool:
        return tracing.tracer() is not None

    def __init__(self, link: IssuerLink) -> None:
        from opentelemetry import context, propagate, trace

        super().__init__(link)
        self._trace = trace
        self._no_context = context.Context()
        self._propagator = propagate.get_global_textmap()
        self._tracer = tracing.tracer() or trace.NoOpTracer()

    def on_request(self, request: Request) -> None:
        in_headers = self._span_in(lambda name: request.headers.get(name.encode(), b"").decode("latin-1") or None)
        spans = {call: self._start(request, call, in_headers) for call in request.calls}
        request.step_state[self] = spans
        passed_on = [self._pass_on(request, call, span) for call, span in spans.items()]
        if any(passed_on):
            request.encode_body_again()

    def _start(self, request: Request, call: OpenCall, in_headers: "Span") -> "Span":
        """SEP-414 puts the parent into `_meta`. That of the HTTP request is then only linked."""
        trace = self._trace
        candidates = [self._span_in(call.message.meta.get), trace.get_current_span(), in_headers]
        parent, *others = [span for span in candidates if span.get_span_context().is_valid] or [trace.INVALID_SPAN]
        method = text.clean(call.message.method or "", tools.MAX_NAME)
        attributes = {"mcp.method.name": method} | _attributes_of(request, call)
        name = method
        if name_attribute := _NAME_ATTRIBUTES.get(call.target.kind):
            attributes[name_attribute] = text.clean(call.target.name, tools.MAX_NAME)
            name += f" {attributes[name_attribute]}"
        links = [trace.Link(span.get_span_context()) for span in others[:1]]
        return self._tracer.start_span(
            name, trace.set_span_in_context(parent), trace.SpanKind.SERVER, attributes, links
        )

    def _span_in(self, value_of: Callable[[str], object]) -> "Span":
        carrier = tracing.carrier(self._propagator.fields, value_of)
        return self._trace.get_current_span(self._propagator.extract(carrier, self._no_context))

    def _pass_on(self, request: Request, call: OpenCall, span: "Span") -> bool:
        """Make the server's span a child of ours. Returns True if the message was edited."""
        if not span.is_recording():
            return False
        call.entry.trace_id = self._trace.format_trace_id(span.get_span_context().trace_id)
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, self._trace.set_span_in_context(span, self._no_context))
        if not request.is_batch:
            request.changed_headers |= {name.encode(): value.encode() for name, value in carrier.items()}
        params = call.message.params
        if not params or not isinstance(params.get("_meta") or {}, dict):
            return False
        params["_meta"] = call.message.meta | carrier
        return True

    def on_reply(self, request: Request, reply: Reply) -> None:
        if not request.options.tokens.secret:  # Otherwise the call log's step does this.
            call_log.end_answered_calls(request, reply)

    def on_end(self, request: Request) -> None:
        for call, span in request.step_state.get(self, {}).items():
            entry = call.finish()
            is_stopped = entry.outcome in calls.NOT_RUN
            found = {
                "authsrv.verdict": "deny" if is_stopped else "ask" if entry.approval else "allow",
                "authsrv.outcome": entry.outcome,
                "authsrv.cause": entry.cause,
                "authsrv.rule.id": entry.rule,
                "authsrv.reference": entry.reference,
                "authsrv.approval.id": entry.approval,
            }
            span.set_attributes({name: value for name, value in found.items() if value})
            if is_stopped or entry.outcome == "error":
                span.set_attribute("error.type", entry.outcome if is_stopped else call.error_type or "_OTHER")
                if call.error_type.lstrip("-").isdecimal():
                    span.set_attribute("rpc.response.status_code", call.error_type)
                span.set_status(self._trace.StatusCode.ERROR)
            span.end()


def _attributes_of(request: Request, call: OpenCall) -> dict[str, str]:
    caller = request.caller
    found = {
        "gen_ai.operation.name": "execute_tool" if call.target.kind == "tool" else "",
        "jsonrpc.request.id": text.clean(str(call.message.id), 100) if call.message.id is not None else "",
        "mcp.protocol.version": text.clean(request.headers.get(b"mcp-protocol-version", b"").decode("latin-1"), 20),
        "network.protocol.name": "http",
        "network.transport": "tcp",
        "user.id": caller.subject,
        "authsrv.client.id": caller.client_id,
        "authsrv.organization.id": caller.organization,
        "authsrv.resource": request.options.tokens.resource,
    }
    return {name: value for name, value in found.items() if value}
