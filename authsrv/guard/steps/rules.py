"""Tool rules: a call that the caller may not make is refused, and what they may not use is hidden from lists."""

from collections.abc import Sequence
from typing import Any

from authsrv.guard import refusals
from authsrv.guard.call import open_calls, refusing
from authsrv.guard.call.open_calls import OpenCall
from authsrv.guard.call.reply import KIND_OF_LIST, Reply, ResponseHead, name_of_entry
from authsrv.guard.call.request import Request
from authsrv.guard.context import account_url
from authsrv.guard.http import anonymous
from authsrv.guard.issuer.rule_follower import RulesUnavailableError
from authsrv.guard.steps.base import Step
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc, tools
from authsrv.protocol.mcp.jsonrpc import JsonObject
from authsrv.protocol.mcp.judge import MAX_URI, Judge
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.targets import Target, TargetKind
from authsrv.protocol.mcp.tool_rules import ApprovalTerms, Asker, Cause, Decision, Fault

_MAX_REFERENCES = 1000
_MAX_REFERENCES_LENGTH = 200_000
_METHODS_THAT_GIVE_LISTS = jsonrpc.LIST_METHODS | jsonrpc.SKILL_READS
_UNREADABLE_LIST = "it may be a list, and cannot be read in order to filter it"  # A client's parser might read it.

# For the model, which should neither try again nor look for a way round. They name no group and no rule.
_NOT_ALLOWED = "Your admin does not allow it. Trying again or signing in again will not help."
_WHY_REFUSED: dict[Cause, str] = {
    "rule": _NOT_ALLOWED,
    "default": _NOT_ALLOWED,
    "review": "It is new, changed or not listed, and an admin must accept it first.",
    "spelling": "Its name could be mistaken for another. Spell it as the server lists it.",
    "long name": f"A name may have at most {tools.MAX_NAME} characters, and a URI {MAX_URI:,}.",
    "read-only": (
        "The user let this app use only tools that read. To change that, the user must revoke the app at {account} "
        "and connect it again."
    ),
}


class RulesStep(Step):
    """It runs without the secret too. The guard then cannot get the rules, and refuses all that they might govern."""

    reads_plain_results = False

    def on_request(self, request: Request) -> None:
        """Refuse the whole request if it asks for anything that the caller may not."""
        tool_rules = self.link.tool_rules
        if not tool_rules.restricts(request.token_state.asker):
            return
        calls = request.calls
        references = []
        if len(calls) < len(request.messages):
            references = [(message, target) for message in request.messages for target in message.referred_targets]
        if not calls and not references and jsonrpc.LIST_METHODS.isdisjoint(request.methods):
            return
        try:
            judge = tool_rules.anonymous_judge() if request.anonymous_address else tool_rules.judge()
        except RulesUnavailableError as error:
            raise refusals.rules_unavailable(str(error)) from None
        errors = self._judge_calls(request, judge, calls)
        if not errors and references:
            errors = _judge_references(request, judge, references)
        if errors:
            raise refusing.refusal_of(request, errors)

    def _judge_calls(self, request: Request, judge: Judge, calls: list[OpenCall]) -> dict[Message, str]:
        """Return the error for each call that is refused."""
        errors = {}
        for call in calls:
            has_accepted = self.link.tool_rules.has_accepted(call.target, request.token_state.viewer)
            asker = request.token_state.asker
            arguments = call.message.params.get("arguments")
            decision = judge.decide(call.target, asker, has_accepted, arguments)
            if judge.records_arguments:
                call.entry.arguments = judge.arguments_to_record(call.target, asker, arguments)
            if not decision.allowed:
                errors[call.message] = _refuse(request, call, decision)
                continue
            call.entry.rule = decision.rule.id if decision.rule else ""
            call.limits = decision.limits
            if decision.asks:
                call.approval_terms = decision.asks
                request.asked_call = call
        return errors

    def on_response(self, request: Request, head: ResponseHead) -> None:
        if request.asked_call and head.is_event_stream and self._filters_contents(request):
            head.prevent_resuming()  # On a resumed stream, nothing says what was approved.
        if head.is_json or head.is_event_stream or jsonrpc.LIST_METHODS.isdisjoint(request.methods):
            return
        if head.status == 200 and self.link.tool_rules.restricts(request.token_state.asker):
            raise InputError(_UNREADABLE_LIST)

    def on_reply(self, request: Request, reply: Reply) -> None:
        if not self.link.tool_rules.restricts(request.token_state.asker):
            return
        may_be_list = self._may_be_list(request, reply)
        may_have_contents = reply.mentions(b'"contents"') and self._filters_contents(request)
        if not may_be_list and not may_have_contents and not _may_be_update(reply):
            return
        is_from_mcp = request.is_at_resource or request.messages
        if may_be_list and is_from_mcp and not reply.is_json and reply.raw.strip():
            raise InputError(_UNREADABLE_LIST)
        for message in reply.messages:
            if self._is_forbidden_update(request, message):
                reply.remove(message)
            else:
                self._hide_forbidden_entries(request, message.result)
                self._hide_withheld_contents(request, message.result)

    def _may_be_list(self, request: Request, reply: Reply) -> bool:
        if reply.mentions(b'"tools"') or not _METHODS_THAT_GIVE_LISTS.isdisjoint(request.methods):
            return True
        return request.is_get and reply.may_have_list

    def _filters_contents(self, request: Request) -> bool:
        is_read = request.is_get or any(call.target.kind == "resource" for call in request.calls)
        return is_read and self._judge_for_reply(request).has_uri_patterns

    def _is_forbidden_update(self, request: Request, message: Message) -> bool:
        """The caller may have subscribed before the rule came."""
        if message.method != "notifications/resources/updated":
            return False
        return not self._decide(request, "resource", message.params).allowed

    def _hide_forbidden_entries(self, request: Request, result: JsonObject) -> None:
        """The result of an unknown method is the server's own, unless it lists tools."""
        is_list = request.is_get or not _METHODS_THAT_GIVE_LISTS.isdisjoint(request.methods)
        for key, kind in KIND_OF_LIST.items():
            if isinstance(result.get(key), list) and (is_list or kind == "tool"):
                result[key] = [entry for entry in result[key] if _is_listed(key, self._decide(request, kind, entry))]
                result["cacheScope"] = "private"

    def _hide_withheld_contents(self, request: Request, result: JsonObject) -> None:
        if isinstance(result.get("contents"), list) and self._filters_contents(request):
            result["contents"] = [entry for entry in result["contents"] if not self._is_withheld(request, entry)]

    def _is_withheld(self, request: Request, entry: Any) -> bool:
        """The read of a folder may hold what is in it. Only a rule for that URI takes it out of an allowed read."""
        if self._decide(request, "resource", entry).cause in ("spelling", "long name"):
            return True  # It cannot be told whether a rule is for it.
        target = Target("resource", str(name_of_entry("resource", entry)))
        matching = self._judge_for_reply(request).matching_rules(target, request.token_state.asker)
        restricting = [rule for rule in matching if rule.verdict not in (None, "allow")]
        if not any(rule.pattern.startswith("resource:") for rule in restricting):
            return False
        approved = request.asked_call.approval_terms if request.asked_call else None
        if approved is None or any(rule.verdict != "ask" for rule in restricting):
            return True
        return not all(approved.cover(ApprovalTerms.of(rule)) for rule in restricting)

    def _decide(self, request: Request, kind: TargetKind, entry: Any) -> Decision:
        judge = self._judge_for_reply(request)
        name = name_of_entry(kind, entry)
        if not isinstance(name, str):
            return Decision(False, "spelling")
        target = Target(kind, name)
        has_accepted = self.link.tool_rules.has_accepted(target, request.token_state.viewer)
        return judge.decide_at_best(target, request.token_state.asker, has_accepted)

    def _judge_for_reply(self, request: Request) -> Judge:
        tool_rules = self.link.tool_rules
        try:
            return tool_rules.anonymous_judge() if request.anonymous_address else tool_rules.judge()
        except RulesUnavailableError:
            raise InputError("it must be filtered, and the guard cannot get the tool rules") from None


def _judge_references(request: Request, judge: Judge, references: list[tuple[Message, Target]]) -> dict[Message, str]:
    """A completion or a subscription is never asked about or counted. It is logged only if it is refused."""
    length = sum(len(target.name) for _, target in references)
    if len(references) > _MAX_REFERENCES or length > _MAX_REFERENCES_LENGTH:
        description = (
            f"One request may subscribe to at most {_MAX_REFERENCES:,} URIs, "
            f"of {_MAX_REFERENCES_LENGTH:,} characters in all."
        )
        raise jsonrpc.RpcError(jsonrpc.INVALID_PARAMS, description)
    for message, target in references:
        decision = judge.decide(target, request.token_state.asker)
        if not decision.allowed:
            call = open_calls.begin(message, target, request)
            request.calls.append(call)
            return {message: _refuse(request, call, decision)}
    return {}


def _refuse(request: Request, call: OpenCall, decision: Decision) -> str:
    """Return the text for the caller. Raise the 401 if a signed-in user might be allowed."""
    call.entry.rule = decision.rule.id if decision.rule else ""
    if decision.cause == "sign-in":
        call.end("refused", decision.cause)
        raise anonymous.refusal_of(request)
    why = _WHY_REFUSED[decision.cause].format(account=account_url(request.caller))
    if decision.faults and call.target.kind == "tool":
        why = _why_by_arguments(decision.faults, request.token_state.asker)
    return call.refuse("refused", decision.cause, why)


def _why_by_arguments(faults: Sequence[Fault], asker: Asker) -> str:
    """It never repeats a value, which may be long or hold instructions."""
    said = ["Your admin limits its arguments."]
    for fault in faults:
        condition = fault.condition.replace("{user_id}", asker.subject)
        if asker.organization:
            condition = condition.replace("{organization}", asker.organization)
        said.append(f"The argument {fault.argument} {fault.doubt or 'is not allowed as it is'}.")
        said.append(f"What is allowed: {condition}." if fault.is_required else f"What is not allowed: {condition}.")
    return " ".join(said)


def _may_be_update(reply: Reply) -> bool:
    return reply.mentions(b"updated") and reply.mentions(b"notifications")


def _is_listed(key: str, decision: Decision) -> bool:
    """An entry of skills/list holds all that skills/get would give, so it would get round an approval."""
    return decision.allowed and not (key == "skills" and decision.asks)
