"""The calls of one request, from their arrival to their outcomes."""

import re

import msgspec

from authsrv import clock
from authsrv.guard.context import Caller
from authsrv.protocol import secret, text
from authsrv.protocol.mcp import jsonrpc, tools
from authsrv.protocol.mcp.calls import Call, Outcome
from authsrv.protocol.mcp.jsonrpc import Message
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import ToolRule

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")  # W3C Trace Context §3.2
_ABSENT = msgspec.Raw(b"null")


class _Task(msgspec.Struct, gc=False):
    pass


class _Result(msgspec.Struct, rename="camel", gc=False):
    is_error: bool | None = None
    result_type: str | None = None
    task: _Task | None = None


class _Reply(msgspec.Struct, gc=False):
    """The few members of a JSON-RPC message that give an outcome. The others are skipped, and take no memory."""

    id: str | int | float | None = None
    result: _Result | None = None
    error: msgspec.Raw = _ABSENT


_REPLIES = msgspec.json.Decoder(_Reply | list[_Reply])


class OpenCall(msgspec.Struct, eq=False):
    message: Message
    target: Target
    entry: Call
    """Its entry for the call log."""
    limits: tuple[ToolRule, ...] = ()
    has_ended: bool = False

    @property
    def label(self) -> str:
        """Such as: tool delete_note, or resource notes://1"""
        return f"{self.target.kind} {self.entry.tool.removeprefix(f'{self.target.kind}:')}"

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

    def refuse(self, outcome: Outcome, cause: str) -> str:
        """Return the reference by which an admin can find it in the call log."""
        self.end(outcome, cause)
        self.entry.reference = secret.new_id()[:10]
        return self.entry.reference


def begin(message: Message, target: Target, caller: Caller, gid: str, headers: dict[bytes, bytes]) -> OpenCall:
    params = jsonrpc.object_at(message, "params")
    name_for_log = str(target)[: tools.MAX_NAME]
    if not name_for_log.isprintable():  # The client chose it, and it may not even be encodable.
        name_for_log = text.reveal(name_for_log)[: tools.MAX_NAME]
    trace_id = _trace_id(params, headers) if "_meta" in params or b"traceparent" in headers else ""
    entry = Call(clock.ticks(), caller.subject, caller.username, caller.client_id, gid, name_for_log, trace_id)
    entry.organization = caller.claims.get("org_id")
    return OpenCall(message, target, entry)


def _trace_id(params: Message, headers: dict[bytes, bytes]) -> str:
    """SEP-414 puts the trace context into `_meta`. HTTP libraries put it into a header."""
    traceparent = jsonrpc.object_at(params, "_meta").get("traceparent")
    if not isinstance(traceparent, str):
        traceparent = headers.get(b"traceparent", b"").decode("latin-1")
    match = _TRACEPARENT.match(traceparent)
    return match[1] if match else ""


def note_replies(calls: list[OpenCall], payload: bytes) -> None:
    """End the calls that this JSON body, or this event's data, answers."""
    try:
        decoded = _REPLIES.decode(payload)
    except (ValueError, RecursionError):
        return
    for reply in (decoded,) if isinstance(decoded, _Reply) else decoded:
        result = reply.result
        outcome: Outcome = "ok"
        if result is None and reply.error is _ABSENT:
            continue  # A request or notification of the server's.
        if result is None or result.is_error:
            outcome = "error"
        elif result.result_type in ("input_required", "task") or result.task is not None:
            outcome = "continued"
        for call in calls:
            # An error without an id is about the whole request.
            if reply.id == call.message.get("id") or (reply.id is None and result is None):
                call.end(outcome)
