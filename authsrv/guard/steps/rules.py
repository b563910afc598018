"""The checks of tool rules. `checks.CHECKS` says where they come among the others."""

import math
from dataclasses import dataclass

from starlette.responses import Response

from authsrv.guard import refusals
from authsrv.guard.call import open_calls
from authsrv.guard.call.open_calls import OpenCall
from authsrv.guard.call.request import GuardState, Request
from authsrv.guard.context import account_url
from authsrv.guard.http import responses
from authsrv.guard.issuer.rule_follower import RuleFollower, RulesUnavailableError
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc, targets
from authsrv.protocol.mcp.jsonrpc import Message
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Cause, Decision

_MAX_REFERENCES = 1000

# For the model, which should neither try again nor look for a way round. They name no group and no rule.
_NOT_ALLOWED = "Your admin does not allow it. Trying again or signing in again will not help."
_WHY_REFUSED: dict[Cause, str] = {
    "rule": _NOT_ALLOWED,
    "default": _NOT_ALLOWED,
    "review": "It is new, changed or not listed, and an admin must accept it first.",
    "spelling": "Its name could be mistaken for another. Spell it as the server lists it.",
    "read-only": (
        "The user let this app use only tools that read. To change that, the user must revoke the app at {account} "
        "and connect it again."
    ),
}
_BATCH_NOT_RUN = "This request was not run, because a call in its batch was refused. Send it again by itself."


@dataclass(eq=False, kw_only=True)
class ToolRefusal(Refusal):
    """It is answered in JSON-RPC and with no challenge, since no other token would help."""

    response: Response


def check_tool_rules(request: Request, state: GuardState) -> None:
    """Refuse the whole request if it asks for anything that the caller may not. From here on, each call is logged."""
    follower = state.link.tool_rules
    is_restricted = follower.restricts(request.token_state.asker)
    if not is_restricted and not follower.is_reported_to:
        return
    references = []
    for message in request.messages:
        if target := targets.called_by(message):
            request.calls.append(_begin(request, message, target))
        elif message.get("method") in targets.LIST_METHODS:
            request.list_methods += (message["method"],)
        else:
            references += [(message, target) for target in targets.referred_to_by(message)]
    if not is_restricted or not (request.calls or request.list_methods or references):
        return
    try:
        judge = follower.judge()
    except RulesUnavailableError as error:
        raise refusals.rules_unavailable(str(error)) from None
    if errors := _judge_calls(request, follower, judge) or _judge_references(request, judge, references):
        raise refusal(request, errors)


def _begin(request: Request, message: Message, target: Target) -> OpenCall:
    return open_calls.begin(message, target, request.token.caller, request.token_state.gid, request.headers)


def _judge_calls(request: Request, follower: RuleFollower, judge: Judge) -> dict[OpenCall, str]:
    """Return the error for each call that is refused."""
    errors = {}
    for call in request.calls:
        has_accepted = follower.has_accepted(call.target, request.token_state.viewer)
        decision = judge.decide(call.target, request.token_state.asker, has_accepted)
        if not decision.allowed:
            errors[call] = _refuse_call(request, call, decision)
            continue
        call.entry.rule = decision.rule.id if decision.rule else ""
        call.limits = decision.limits
        if decision.asks:
            request.asked_call = call
    return errors


def _judge_references(request: Request, judge: Judge, references: list[tuple[Message, Target]]) -> dict[OpenCall, str]:
    """A completion or a subscription is never asked about or counted. It is logged only if it is refused."""
    if len(references) > _MAX_REFERENCES:
        raise jsonrpc.RpcError(
            jsonrpc.INVALID_PARAMS, f"One request may subscribe to at most {_MAX_REFERENCES:,} URIs."
        )
    for message, target in references:
        decision = judge.decide(target, request.token_state.asker)
        if not decision.allowed:
            call = _begin(request, message, target)
            request.calls.append(call)
            return {call: _refuse_call(request, call, decision)}
    return {}


def _refuse_call(request: Request, call: OpenCall, decision: Decision) -> str:
    call.entry.rule = decision.rule.id if decision.rule else ""
    reference = call.refuse("refused", decision.cause)
    why = _WHY_REFUSED[decision.cause].format(account=account_url(request.token.caller))
    return error_text(call, why, reference)


def check_call_limits(request: Request, state: GuardState) -> None:
    """Count each call against its user's limits. In a batch that is refused, the calls before the refused one count."""
    for call in request.calls:
        if call.limits and (reached := state.limiter.take(request.token.caller.subject, call.limits, call.entry.at)):
            rule, seconds = reached
            call.entry.rule = rule.id
            reference = call.refuse("limited", "rule")
            why = f"You have reached the limit of {rule.per_minute:,} a minute. Try again in {math.ceil(seconds)} s."
            raise refusal(request, {call: error_text(call, why, reference)})


def refuse_method(request: Request, message: Message, cause: str, why: str) -> ToolRefusal:
    """For another check, which refuses one message that has a method which MCP does not define."""
    logged = (call for call in request.calls if call.message is message)
    call = next(logged, None) or _begin(request, message, Target("method", message["method"]))
    return refusal(request, {call: error_text(call, why, call.refuse("refused", cause))})


def error_text(call: OpenCall, why: str, reference: str) -> str:
    return f"{not_run(call)}. {why} Reference: {reference}"


def not_run(call: OpenCall) -> str:
    """Such as: The tool delete_note was not run"""
    verb = "read" if call.target.kind in ("resource", "prompt") else "run"
    return f"The {call.label} was not {verb}"


def refusal(request: Request, errors: dict[OpenCall, str]) -> ToolRefusal:
    request.end_calls("refused", "batch")
    description = next(iter(errors.values()))
    text_by_message = {id(call.message): error for call, error in errors.items()}
    replies = [
        reply_to(message, text_by_message.get(id(message)), stateless=jsonrpc.is_stateless(request.headers))
        for message in request.messages
        if "method" in message and "id" in message
    ]
    if replies:
        response = responses.json_response(replies if isinstance(request.json, list) else replies[0])
    else:
        response = responses.rpc_error_response(request.messages, description)
    remedy = "`authsrv tool test` explains it."
    return ToolRefusal("access_denied", description, reason="tool refused", remedy=remedy, response=response)


def reply_to(message: Message, error: str | None, *, stateless: bool) -> Message:
    request_id = jsonrpc.request_id(message)
    if error is None:
        return jsonrpc.RpcError(jsonrpc.INVALID_REQUEST, _BATCH_NOT_RUN, request_id=request_id).reply()
    # Only a tool's result can hold an error, and a client of MCP 2025-11-25 that asked for a task can read no other.
    if message["method"] != "tools/call" or (message["params"].get("task") is not None and not stateless):
        return jsonrpc.RpcError(jsonrpc.INVALID_PARAMS, error, request_id=request_id).reply()
    return {"jsonrpc": "2.0", "id": request_id, "result": jsonrpc.tool_error(error, stateless=stateless)}
