"""The checks of tool rules. `checks.CHECKS` says where they come among the others."""

import math
from dataclasses import dataclass

from starlette.responses import Response

from authsrv.guard import open_calls, refusals, responses
from authsrv.guard.context import account_url
from authsrv.guard.open_calls import OpenCall
from authsrv.guard.request import GuardState, Request
from authsrv.guard.rule_follower import RulesUnavailableError
from authsrv.protocol import jsonrpc
from authsrv.protocol.errors import Refusal
from authsrv.protocol.jsonrpc import Message
from authsrv.protocol.tool_rules import Cause

# For the model, which should neither try again nor look for a way round. They name no group and no rule.
_NOT_ALLOWED = "Your admin does not allow it. Trying again or signing in again will not help."
_WHY_REFUSED: dict[Cause, str] = {
    "rule": _NOT_ALLOWED,
    "default": _NOT_ALLOWED,
    "review": "It is new, changed or not listed, and an admin must accept it first.",
    "spelling": "Its name could be mistaken for many tools. Spell it as the list of tools does.",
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
    """Refuse the whole request if it calls any tool that the caller may not. From here on, each call is logged."""
    token_state = request.token_state
    asker = token_state.asker
    follower = state.tokens.tool_rules
    is_restricted = follower.restricts(asker)
    if not is_restricted and not follower.is_reported_to:
        return
    for message in request.messages:
        method = message.get("method")
        if method == "tools/call":
            request.calls.append(open_calls.begin(message, request.token.caller, token_state.gid, request.headers))
        elif method == "tools/list":
            request.lists_tools = True
    if not is_restricted or not (request.calls or request.lists_tools):
        return

    try:
        judge = follower.judge()
    except RulesUnavailableError as error:
        raise refusals.rules_unavailable(str(error)) from None
    errors = {}
    for call in request.calls:
        decision = judge.decide(call.tool, asker)
        call.entry.rule = decision.rule.id if decision.rule else ""
        if decision.allowed:
            call.limits = decision.limits
            if decision.asks:
                request.asked_call = call
        else:
            reference = call.refuse("refused", decision.cause)
            why = _WHY_REFUSED[decision.cause].format(account=account_url(request.token.caller))
            errors[call] = error_text(call, why, reference)
    if errors:
        raise refusal(request, errors)


def check_call_limits(request: Request, state: GuardState) -> None:
    """Count each call against its user's limits. In a batch that is refused, the calls before the refused one count."""
    for call in request.calls:
        if call.limits and (reached := state.limiter.take(request.token.caller.subject, call.limits, call.entry.at)):
            rule, seconds = reached
            call.entry.rule = rule.id
            reference = call.refuse("limited", "rule")
            why = f"You have reached the limit of {rule.per_minute:,} a minute. Try again in {math.ceil(seconds)} s."
            raise refusal(request, {call: error_text(call, why, reference)})


def error_text(call: OpenCall, why: str, reference: str) -> str:
    return f"The tool {call.entry.tool} was not run. {why} Reference: {reference}"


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
    if message["params"].get("task") is not None and not stateless:
        # A client of MCP 2025-11-25 that asked for a task can read no other result.
        return jsonrpc.RpcError(jsonrpc.INVALID_PARAMS, error, request_id=request_id).reply()
    return {"jsonrpc": "2.0", "id": request_id, "result": jsonrpc.tool_error(error, stateless=stateless)}
