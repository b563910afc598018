"""The `tools/call` messages of one request, from their arrival to their outcomes."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from authsrv import clock
from authsrv.guard.context import Caller
from authsrv.protocol import jsonrpc, secret, text, tools
from authsrv.protocol.calls import Call, Outcome
from authsrv.protocol.jsonrpc import Message
from authsrv.protocol.tool_rules import ToolRule

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")  # W3C Trace Context §3.2
_ABSENT = msgspec.Raw(b"null")


class _Result(msgspec.Struct, rename="camel", gc=False):
    is_error: bool | None = None
    result_type: str | None = None
    task: msgspec.Raw = _ABSENT


class _Reply(msgspec.Struct, gc=False):
    """The few members of a JSON-RPC message that give an outcome. The others are skipped, and take no memory."""

    id: str | float | None = None
    result: _Result | None = None
    error: msgspec.Raw = _ABSENT


_REPLIES = msgspec.json.Decoder(_Reply | list[_Reply])


@dataclass(slots=True, eq=False)
class OpenCall:
    message: Message
    tool: str
    entry: Call
    """Its entry for the call log."""
    began_at: float
    limits: tuple[ToolRule, ...] = ()
    has_ended: bool = False

    def end(self, outcome: Outcome, cause: str = "") -> None:
        """The first outcome stands."""
        if not self.has_ended:
            self.has_ended = True
            self.entry.outcome = outcome
            self.entry.cause = cause
            self.entry.duration_ms = (clock.ticks() - self.began_at) * 1000

    def refuse(self, outcome: Outcome, cause: str, rule: ToolRule | None) -> str:
        """Return the reference by which an admin can find it in the call log."""
        self.end(outcome, cause)
        self.entry.rule = rule.id if rule else ""
        self.entry.reference = secret.new_id()[:10]
        return self.entry.reference


def begin(message: Message, caller: Caller, headers: dict[bytes, bytes]) -> OpenCall:
    params = message["params"]
    tool = params["name"]
    # The client chose the name, so it may be long, or hold what cannot be encoded.
    name_for_log = text.reveal(tool[: tools.MAX_NAME])[: tools.MAX_NAME]
    gid = str(caller.claims.get("gid"))
    trace_id = _trace_id(params, headers)
    entry = Call(clock.now(), caller.subject, caller.username, caller.client_id, gid, name_for_log, trace_id)
    return OpenCall(message, tool, entry, clock.ticks())


def _trace_id(params: Message, headers: dict[bytes, bytes]) -> str:
    """SEP-414 puts the trace context into `_meta`. HTTP libraries put it into a header."""
    traceparent: Any = jsonrpc.object_at(params.get("_meta")).get("traceparent")
    if not isinstance(traceparent, str):
        if b"traceparent" not in headers:
            return ""
        traceparent = headers[b"traceparent"].decode("latin-1")
    match = _TRACEPARENT.match(traceparent)
    return match[1] if match else ""


def note_replies(calls: list[OpenCall], payload: bytes) -> None:
    """End the calls that this JSON body, or this event's data, answers."""
    try:
        decoded = _REPLIES.decode(payload)
    except (ValueError, RecursionError):
        return
    for reply in decoded if isinstance(decoded, list) else (decoded,):
        outcome = _outcome_of(reply)
        if outcome is None:
            continue
        for call in calls:
            # An error without an id is about the whole request.
            if reply.id == call.message.get("id") or (reply.id is None and outcome == "error"):
                call.end(outcome)


def _outcome_of(reply: _Reply) -> Outcome | None:
    """None for a request or notification of the server's."""
    result = reply.result
    if result is None:
        return None if reply.error == _ABSENT else "error"
    if result.is_error:
        return "error"
    if result.result_type in ("input_required", "task") or result.task != _ABSENT:
        return "continued"
    return "ok"
