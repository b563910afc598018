"""The check of a call whose verdict is `ask`. The guard keeps no approval: it asks authsrv, which spends each once."""

import asyncio
from collections.abc import Awaitable

import msgspec
from starlette.responses import Response

from authsrv import clock
from authsrv.guard import continuations
from authsrv.guard.call import elicitation
from authsrv.guard.call.open_calls import OpenCall
from authsrv.guard.call.request import ClientDisconnectedError, GuardState, Request
from authsrv.guard.http import responses
from authsrv.guard.issuer.client import UnreachableError
from authsrv.guard.log import log
from authsrv.guard.steps import callbacks
from authsrv.guard.steps import rules as tool_checks
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp import approvals, jsonrpc
from authsrv.protocol.mcp.approvals import Answer, Continuation, Question

HOLD = 20.0
"""The seconds for which a call waits for the decision, if its client has just opened the link."""
_ANSWER_WITHIN = 12
"""Longer than authsrv waits for a busy database."""
_POLL_EVERY = 0.5
_LINK_KEY = "approval"
_PARAMS_OF_THE_PROTOCOL = frozenset(("_meta", "task", "requestState", "inputResponses"))

# For the model.
_DENIED = "A person denied it. That is final: do not try again, and do not look for another way to do the same."
_UNREACHABLE = "It needs a person's approval, and the authorization server cannot be used just now. Try again later."


def check_approval(request: Request, state: GuardState) -> Awaitable[Response | None] | None:
    """Let a call that needs an approval through only if authsrv has just spent one on it."""
    if request.asked_call is None:
        return None  # This function is not `async`, so that other calls pay for no coroutine.
    return _check(request, state, request.asked_call)


async def _check(request: Request, state: GuardState, call: OpenCall) -> Response | None:
    may_run = False
    try:
        response = await _get_approval(request, state, call)
        may_run = response is None
        return response
    finally:
        if not may_run:  # Otherwise waiting would use up the limit that the approved call needs.
            for counted in request.calls:
                state.limiter.give_back(request.token.caller.subject, counted.limits, counted.entry.at)


async def _get_approval(request: Request, state: GuardState, call: OpenCall) -> Response | None:
    try:
        question = _prepare(request, state, call)
    except InputError as error:
        raise _refusal(request, call, "no approval", f"It needs a person's approval, but {error}.") from None
    try:
        answer = await _ask(state, question)
        is_retry = _is_retry(request, answer)
        if is_retry and answer.id not in state.held_approvals:
            answer = await _wait_for_decision(request, state, question, answer)
    except (UnreachableError, msgspec.ValidationError) as error:
        log.error("Cannot ask for an approval: %s", error)
        raise _refusal(request, call, "issuer unreachable", _UNREACHABLE) from None

    call.entry.approval = answer.id
    call.entry.decided_by = answer.decided_by
    call.entry.decided_with = answer.decided_with
    if answer.state == "run" and not answer.id and call.target.kind != "tool":
        # The rules have just changed, or an authsrv that judges only tools has taken the name for a tool's.
        raise _refusal(request, call, "no approval", _UNREACHABLE)
    if answer.state == "run":
        request.next_step = Continuation(answer.id, answer.step) if answer.id else None
        return None
    if answer.state == "waiting":
        call.end("waiting", "approval")
        return responses.json_response(_reply_with_link(request, call, answer, is_retry=is_retry))
    if answer.state == "denied":
        raise _refusal(request, call, "approval denied", _DENIED)
    raise _refusal(request, call, "no approval", answer.why)


def _prepare(request: Request, state: GuardState, call: OpenCall) -> Question:
    """Make the body hold just the arguments that the approver sees. Raises InputError if nobody can be asked."""
    params = jsonrpc.object_at(call.message, "params")
    if isinstance(request.json, list):
        raise InputError("it is in a batch. Send it by itself")
    if jsonrpc.request_id(call.message) is None:
        raise InputError("it has no id")
    if not call.target.can_be_shown:
        raise InputError("its name cannot be shown")
    arguments = _arguments_to_show(call, params)
    continuation = continuations.unwrap(params, request.token_state.owner)
    encoded = approvals.encode_arguments(arguments)
    request.encode_body_again()
    question = Question(request.token.encoded, str(call.target), encoded, continuation, names_any_target=True)
    question.waits_for = _ANSWER_WITHIN
    if call.target.kind == "tool":
        question.seen_digest = state.link.tool_rules.sent.digest(request.token_state.viewer, call.target.name)
    return question


def _arguments_to_show(call: OpenCall, params: jsonrpc.Message) -> object:
    if call.target.kind in ("resource", "method"):  # They have no `arguments`, so the approver sees every parameter.
        unshown = _PARAMS_OF_THE_PROTOCOL | ({callbacks.LIFETIME} if call.target.name == callbacks.METHOD else set())
        return {name: value for name, value in params.items() if name not in unshown}
    if unknown := sorted(params.keys() - _PARAMS_OF_THE_PROTOCOL - {"name", "arguments"}):
        raise InputError(f"it has the parameter {text.clean(unknown[0], 60)!r}, which the approver would not see")
    if params.get("arguments") is None:
        params["arguments"] = {}
    return params["arguments"]


async def _ask(state: GuardState, question: Question) -> Answer:
    await state.link.tool_rules.finish_reporting()  # A changed tool voids its approvals, once authsrv knows.
    answer = await state.link.client.request("POST", "/approvals", _ANSWER_WITHIN, json=msgspec.to_builtins(question))
    return msgspec.convert(answer, Answer)


def _is_retry(request: Request, answer: Answer) -> bool:
    """Clients retry as soon as they have opened an elicited link, and soon give up. So that retry waits a little."""
    return request.elicitation_state is not None and request.elicitation_state.is_retry(_LINK_KEY, answer.id)


async def _wait_for_decision(request: Request, state: GuardState, question: Question, answer: Answer) -> Answer:
    """Only one request waits for each approval, since it asks authsrv again and again."""
    approval_id = answer.id
    state.held_approvals.add(approval_id)
    give_up_at = clock.ticks() + HOLD
    try:
        while answer.state == "waiting" and not answer.is_new and clock.ticks() < give_up_at:
            await _pause(request)
            answer = await _ask(state, question)
    finally:
        state.held_approvals.discard(approval_id)
    return answer


async def _pause(request: Request) -> None:
    """An approval must not be spent on a call whose client has left, and would never see the result."""
    try:
        async with asyncio.timeout(_POLL_EVERY):
            await request.receive()
    except TimeoutError:
        return
    raise ClientDisconnectedError


def _reply_with_link(request: Request, call: OpenCall, answer: Answer, *, is_retry: bool) -> jsonrpc.Message:
    """Elicit once. Some clients declare elicitation and show nothing, so every later reply has the link as text."""
    who = "an approver, who is not the user" if answer.needs_approver else "the user"
    how = "pass this link on to an approver" if answer.needs_approver else "open this link and decide"
    again = " The same call was approved a short while ago, and may have run." if answer.ran_before else ""
    instructions = (
        f"{tool_checks.not_run(call)} yet. It needs the approval of {who}.{again} Ask the user to {how}:\n"
        f"{answer.url}\n"
        "Do not open it yourself. Once it is approved, repeat the same call, with exactly the same arguments."
    )
    state = request.elicitation_state
    if state is None or not state.can_open_links or is_retry or _LINK_KEY in state.answers:
        return tool_checks.reply_to(call.message, instructions, stateless=jsonrpc.is_stateless(request.headers))
    link = elicitation.Link(_LINK_KEY, answer.id, answer.url, f"The {call.label} needs an approval.")
    return {"jsonrpc": "2.0", "id": call.message["id"], **state.elicit(link, instructions)}


def _refusal(request: Request, call: OpenCall, cause: str, why: str) -> Refusal:
    reference = call.refuse("refused", cause)
    return tool_checks.refusal(request, {call: tool_checks.error_text(call, why, reference)})
