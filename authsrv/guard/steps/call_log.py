"""Putting each call, with its outcome, into authsrv's call log."""

import msgspec

from authsrv.guard.call.reply import Reply
from authsrv.guard.call.request import Request
from authsrv.guard.steps.base import Step
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.calls import Outcome

_ABSENT = msgspec.Raw(b"null")


class _SkimmedTask(msgspec.Struct, gc=False):
    pass


class _SkimmedResult(msgspec.Struct, rename="camel", gc=False):
    is_error: bool | None = None
    result_type: str | None = None
    task: _SkimmedTask | None = None


class _SkimmedMessage(msgspec.Struct, gc=False):
    """The few members of a JSON-RPC message that give an outcome. The others are skipped, and take no memory."""

    id: str | int | float | None = None
    result: _SkimmedResult | None = None
    error: msgspec.Raw = _ABSENT


_SKIMMER = msgspec.json.Decoder(_SkimmedMessage | list[_SkimmedMessage])


class CallLogStep(Step):
    needs_secret = True

    def on_request(self, request: Request) -> None:
        request.begin_calls()  # From here on their time runs, and they are logged even if they are refused.

    def on_reply(self, request: Request, reply: Reply) -> None:
        """End the calls that this reply answers. It is only skimmed, so that it need not be parsed."""
        calls = request.calls
        if reply.plain:
            for call in calls:
                if call.message.fields.get("id") == reply.plain.id:
                    call.end("error" if reply.plain.result.is_error else "ok")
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

    def on_end(self, request: Request) -> None:
        if self.link.tool_rules.accepts_reports:
            for call in request.calls:
                self.link.call_log.add(call.finish())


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
