"""Putting each call, with its outcome, into authsrv's call log."""

import asyncio
from collections.abc import Awaitable

import msgspec

from authsrv import clock
from authsrv.guard.call.reply import Reply
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.steps.base import Step
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.calls import Outcome
from authsrv.single_flight import SharedTask

REPORT_AFTER = 0.5
"""A call that has run for this many seconds is logged before it ends."""
_LOOK_EVERY = 0.2
_TOOL_ERROR = "tool_error"
_ABSENT = msgspec.Raw(b"null")


class _SkimmedTask(msgspec.Struct, gc=False):
    pass


class _SkimmedResult(msgspec.Struct, rename="camel", gc=False):
    is_error: bool | None = None
    result_type: str | None = None
    task: _SkimmedTask | None = None


class _SkimmedError(msgspec.Struct, gc=False):
    code: int


class _SkimmedMessage(msgspec.Struct, gc=False):
    """The few members of a JSON-RPC message that give an outcome. The others are skipped, and take no memory."""

    id: str | int | float | None = None
    result: _SkimmedResult | None = None
    error: msgspec.Raw = _ABSENT


_SKIMMER = msgspec.json.Decoder(_SkimmedMessage | list[_SkimmedMessage])


class CallLogStep(Step):
    needs_secret = True

    def __init__(self, link: IssuerLink) -> None:
        super().__init__(link)
        self._open: set[Request] = set()
        self._watching = SharedTask(self._report_long_calls)

    def on_request(self, request: Request) -> Awaitable[None] | None:
        if not request.calls:  # From here on their time runs, and they are logged even if they are refused.
            return None
        if not self._open:
            self._watching.start()
        self._open.add(request)
        if self.link.call_log.is_behind_for(request.caller.subject):
            return self.link.call_log.wait_for_room(request.caller.subject)
        return None

    async def _report_long_calls(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if not self._open:
                return
            begun_by = clock.ticks() - REPORT_AFTER
            for request in self._open:
                if request.has_reached_backend and self.link.tool_rules.accepts_reports:
                    for call in request.calls:
                        if call.entry.at <= begun_by:
                            self.link.call_log.note_running(call.entry)

    def on_reply(self, request: Request, reply: Reply) -> None:
        end_answered_calls(request, reply)

    def on_end(self, request: Request) -> None:
        self._open.discard(request)
        if self.link.tool_rules.accepts_reports:
            for call in request.calls:
                self.link.call_log.add(call.finish())


def end_answered_calls(request: Request, reply: Reply) -> None:
    """The reply is only skimmed, so that it need not be parsed."""
    calls = request.calls
    if reply.plain:
        for call in calls:
            if call.message.fields.get("id") == reply.plain.id:
                call.end("error" if reply.plain.result.is_error else "ok")
                call.error_type = _TOOL_ERROR if reply.plain.result.is_error else ""
        return
    encoded = reply.encode() if calls else None
    if not encoded:
        return
    try:
        skimmed = _SKIMMER.decode(encoded)
    except (ValueError, RecursionError):  # Python writes NaN, and JavaScript half of a surrogate pair.
        skimmed = _skim_leniently(reply)
    for message in (skimmed,) if isinstance(skimmed, _SkimmedMessage) else skimmed:
        outcome = _outcome_of(message)
        is_about_whole_request = message.id is None and message.result is None
        for call in calls:
            if outcome and (is_about_whole_request or message.id == call.message.fields.get("id")):
                call.end(outcome)
                call.error_type = _error_type_of(message) if outcome == "error" else ""


def _error_type_of(message: _SkimmedMessage) -> str:
    if message.result is not None:
        return _TOOL_ERROR
    try:
        return str(msgspec.json.decode(message.error, type=_SkimmedError).code)
    except (ValueError, RecursionError):
        return ""


def _skim_leniently(reply: Reply) -> list[_SkimmedMessage]:
    try:
        messages = reply.messages
    except InputError:  # It is too large for that, and passes all the same.
        return []
    skimmed = []
    for message in messages:
        if message.method is None and not message.is_error:
            result = message.result
            task = _SkimmedTask() if result.get("task") else None
            of_result = _SkimmedResult(result.get("isError") is True, result.get("resultType"), task)
            skimmed.append(_SkimmedMessage(message.id, of_result))
        elif "error" in message.fields:
            skimmed.append(_SkimmedMessage(message.id, error=msgspec.Raw(b"{}")))
    return skimmed


def _outcome_of(message: _SkimmedMessage) -> Outcome | None:
    """None for a request or notification of the server's."""
    result = message.result
    if result is None:
        return None if message.error is _ABSENT else "error"
    if result.is_error:
        return "error"
    if result.result_type in ("input_required", "task") or result.task is not None:
        return "continued"
    return "ok"
