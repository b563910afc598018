"""The calls of one request, from their arrival to their outcomes."""

import re
from typing import TYPE_CHECKING

import msgspec

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.mcp import tools
from authsrv.protocol.mcp.calls import Call, Outcome
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import ApprovalTerms, ToolRule

if TYPE_CHECKING:
    from authsrv.guard.call.request import Request

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")  # W3C Trace Context §3.2


class OpenCall(msgspec.Struct, eq=False):
    """A message that runs or reads something, until it has an outcome."""

    message: Message
    target: Target
    entry: Call
    """Its entry for the call log."""
    limits: tuple[ToolRule, ...] = ()
    counted_at: float | None = None
    """Set once it counts against its limits for the minute."""
    approval_terms: ApprovalTerms | None = None
    """Set if the rules allow it only with an approval."""
    has_ended: bool = False
    error_type: str = ""
    """If the server answered with an error: its JSON-RPC code, or `tool_error`."""

    @property
    def label(self) -> str:
        """Such as: tool delete_note, or resource notes://1"""
        return f"{self.target.kind} {self.entry.tool.removeprefix(f'{self.target.kind}:')}"

    @property
    def was_not_run(self) -> str:
        """Such as: The tool delete_note was not run"""
        verb = "read" if self.target.kind in ("resource", "prompt") else "run"
        return f"The {self.label} was not {verb}"

    def end(self, outcome: Outcome, cause: str = "") -> None:
        """The first outcome stands."""
        if not self.has_ended:
            self.has_ended = True
            self.entry.outcome = outcome
            self.entry.cause = cause
            self.entry.duration_ms = (clock.ticks() - self.entry.at) * 1000

    def finish(self) -> Call:
        """Call this when the request is over."""
        if not self.has_ended:
            self.end("unknown")
        return self.entry

    def refuse(self, outcome: Outcome, cause: str, why: str) -> str:
        """End it, and return the text for the caller, with a reference by which an admin finds it in the call log."""
        self.end(outcome, cause)
        self.entry.reference = secret.new_id()[:10]
        return f"{self.was_not_run}. {why} Reference: {self.entry.reference}"


def begin(message: Message, target: Target, request: "Request") -> OpenCall:
    caller = request.caller
    name_for_log = str(target)[: tools.MAX_NAME]
    if not name_for_log.isprintable():  # The client chose it, and it may not even be encodable.
        name_for_log = text.reveal(name_for_log)[: tools.MAX_NAME]
    may_have_trace = "_meta" in message.params or b"traceparent" in request.headers
    trace_id = _trace_id(message, request.headers) if may_have_trace else ""
    gid = request.token_state.gid
    entry = Call(clock.ticks(), caller.subject, caller.username, caller.client_id, gid, name_for_log, trace_id)
    entry.organization = request.token_state.viewer.organization
    return OpenCall(message, target, entry)


def _trace_id(message: Message, headers: dict[bytes, bytes]) -> str:
    """SEP-414 puts the trace context into `_meta`. HTTP libraries put it into a header."""
    traceparent = message.meta.get("traceparent")
    if not isinstance(traceparent, str):
        traceparent = headers.get(b"traceparent", b"").decode("latin-1")
    match = _TRACEPARENT.match(traceparent)
    return match[1] if match else ""
