"""A call whose verdict is `ask` runs only once a person has approved it.

The guard keeps no approval: it asks authsrv, which spends each once.

An approved call of a modern client may take several steps (SEP-2322). A client can write any `requestState`, so the
server's own proves nothing. When the server answers `input_required`, the guard wraps that state in a sealed one that
names the approval and the step. authsrv lets each step through once, and only for the same tool and arguments.
"""

import json
from collections.abc import Awaitable
from functools import partial

import msgspec

from authsrv.guard.call import person, refusing
from authsrv.guard.call.open_calls import OpenCall
from authsrv.guard.call.ownership import Owner
from authsrv.guard.call.person import ActionNeededError
from authsrv.guard.call.reply import Reply
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.client import WRITE_TIMEOUT, UnreachableError
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.log import log
from authsrv.guard.shares import SharedCache
from authsrv.guard.steps import callbacks
from authsrv.guard.steps.base import Step
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp import approvals, jsonrpc
from authsrv.protocol.mcp.approvals import ApprovalAnswer, ApprovalQuestion, Continuation
from authsrv.protocol.mcp.jsonrpc import JsonObject

HOLD = 20.0
"""The seconds for which a call waits for the decision, if its client has just opened the link."""

_ASK_AGAIN_AFTER = 60
"""An approval may expire, which the revocation list does not tell."""
_LINK_KEY = "approval"
_PARAMS_OF_THE_PROTOCOL = frozenset(("_meta", "task", "requestState", "inputResponses"))

# For the model.
_DENIED = "A person denied it. That is final: do not try again, and do not look for another way to do the same."
_UNREACHABLE = "It needs a person's approval, and the authorization server cannot be used just now. Try again later."


class ApprovalStep(Step):
    needs_secret = True  # Without it the guard has no rules, and RulesStep refuses every call that they might govern.
    reads_plain_results = False

    def __init__(self, link: IssuerLink) -> None:
        super().__init__(link)
        self._awaited: set[str] = set()
        """The ids of the approvals for whose decision a request is waiting."""
        self._undecided: SharedCache[str, ApprovalAnswer] = SharedCache(10_000, lifetime=_ASK_AGAIN_AFTER)
        """By the question's digest, for calls that were held in vain. Their next retry is held without asking."""

    def on_request(self, request: Request) -> Awaitable[None] | None:
        if request.asked_call is None:
            return None  # This method is not `async`, so that other calls pay for no coroutine.
        return self._require_approval(request, request.asked_call)

    async def _require_approval(self, request: Request, call: OpenCall) -> None:
        """Return only if authsrv has just spent an approval on this call."""
        try:
            question = self._prepare(request, call)
        except InputError as error:
            raise _refusal(request, call, "no approval", f"It needs a person's approval, but {error}.") from None
        try:
            answer, is_retry = await self._ask_or_wait(request, question)
        except (UnreachableError, msgspec.ValidationError) as error:
            log.error("Cannot ask for an approval: %s", error)
            raise _refusal(request, call, "issuer unreachable", _UNREACHABLE) from None

        call.entry.approval = answer.id
        call.entry.decided_by = answer.decided_by
        call.entry.decided_with = answer.decided_with
        if answer.state == "waiting":
            call.end("waiting", "approval")
            # Some clients declare elicitation and show nothing, so every reply after the first has the link as text.
            raise _approval_needed(
                call, answer, may_elicit=not is_retry and _LINK_KEY not in request.elicitation_answers
            )
        if answer.state == "denied":
            raise _refusal(request, call, "approval denied", _DENIED)
        if answer.state != "run":
            raise _refusal(request, call, "no approval", answer.why)
        if not answer.id and call.target.kind != "tool":
            # The rules have just changed, or an authsrv that judges only tools has taken the name for a tool's.
            raise _refusal(request, call, "no approval", _UNREACHABLE)
        request.is_later_step = answer.is_later_step
        request.next_step = Continuation(answer.id, answer.step) if answer.id else None

    def _prepare(self, request: Request, call: OpenCall) -> ApprovalQuestion:
        """Make the body hold just the arguments that the approver sees. Raises InputError if nobody can be asked."""
        if request.is_batch:
            raise InputError("it is in a batch. Send it by itself")
        if call.message.id is None:
            raise InputError("it has no id")
        if not call.target.can_be_shown:
            raise InputError("its name cannot be shown")
        arguments = _arguments_to_show(call)
        continuation = _unwrap_state(call.message.params, request.token_state.owner)
        encoded = approvals.encode_arguments(arguments)
        request.encode_body_again()
        question = ApprovalQuestion(
            request.token.encoded, str(call.target), encoded, continuation, names_any_target=True
        )
        question.waits_for = WRITE_TIMEOUT
        if call.target.kind == "tool":
            question.seen_digest = self.link.tool_rules.sent.digest(request.token_state.viewer, call.target.name)
        return question

    async def _ask(self, request: Request, question: ApprovalQuestion) -> ApprovalAnswer:
        await self.link.tool_rules.finish_reporting()  # A changed tool voids its approvals, once authsrv knows.
        body = msgspec.to_builtins(question)
        answer = await self.link.client.post_for(request.caller.subject, "/approvals", WRITE_TIMEOUT, json=body)
        return msgspec.convert(answer, ApprovalAnswer)

    async def _ask_or_wait(self, request: Request, question: ApprovalQuestion) -> tuple[ApprovalAnswer, bool]:
        """Return the latest answer, and whether the client has opened the link."""
        key = secret.digest(repr(question))
        answer = self._undecided.get(key)
        if answer is None or not self._may_hold(request, answer):
            self._undecided.discard(key)
            answer = await self._ask(request, question)
        is_retry = person.is_retry(request, _LINK_KEY, answer.id)
        if not self._may_hold(request, answer):
            return answer, is_retry

        self._awaited.add(answer.id)
        try:
            latest = await person.wait_for(request, answer, _ends_of_wait, partial(self._ask, request, question), HOLD)
        finally:
            self._awaited.discard(answer.id)
        if latest is not answer:
            self._undecided.discard(key)
        elif _ends_of_wait(answer) and self._undecided.get(key) is None:
            self._undecided.put(request.caller.subject, key, answer)
        return latest, is_retry

    def _may_hold(self, request: Request, answer: ApprovalAnswer) -> bool:
        """Only one request waits for each approval, since only one can spend it."""
        return person.is_retry(request, _LINK_KEY, answer.id) and answer.id not in self._awaited

    def on_reply(self, request: Request, reply: Reply) -> None:
        if request.next_step is None or not reply.mentions(b"input_required"):
            return
        for message in reply.messages:
            if message.fields.get("id") == request.messages[0].id:
                _wrap_state(message.result, request.token_state.owner, request.next_step)


def _ends_of_wait(answer: ApprovalAnswer) -> list[str] | None:
    return answer.ends_with if answer.state == "waiting" and not answer.is_new else None


def _arguments_to_show(call: OpenCall) -> object:
    params = call.message.params
    if call.target.kind in ("resource", "method"):  # They have no `arguments`, so the approver sees every parameter.
        unshown = _PARAMS_OF_THE_PROTOCOL | ({callbacks.LIFETIME} if call.target.name == callbacks.METHOD else set())
        return {name: value for name, value in params.items() if name not in unshown}
    if unknown := sorted(params.keys() - _PARAMS_OF_THE_PROTOCOL - {"name", "arguments"}):
        raise InputError(f"it has the parameter {text.clean(unknown[0], 60)!r}, which the approver would not see")
    if params.get("arguments") is None:
        params["arguments"] = {}
    return params["arguments"]


def _approval_needed(call: OpenCall, answer: ApprovalAnswer, *, may_elicit: bool) -> ActionNeededError:
    who = "an approver, who is not the user" if answer.needs_approver else "the user"
    how = "pass this link on to an approver" if answer.needs_approver else "open this link and decide"
    again = " The same call was approved a short while ago, and may have run." if answer.ran_before else ""
    needed = ActionNeededError(
        f"{call.was_not_run} yet. It needs the approval of {who}.{again} Ask the user to {how}:\n"
        f"{answer.url}\n"
        "Do not open it yourself. Once it is approved, repeat the same call, with exactly the same arguments."
    )
    needed.code = jsonrpc.INVALID_PARAMS
    if may_elicit:
        needed.link = person.Link(_LINK_KEY, answer.id, answer.url, f"The {call.label} needs an approval.")
    return needed


def _refusal(request: Request, call: OpenCall, cause: str, why: str) -> Refusal:
    return refusing.refusal_of(request, {call.message: call.refuse("refused", cause, why)})


def _wrap_state(result: JsonObject, owner: Owner, next_step: Continuation) -> None:
    servers_state = result.get("requestState")
    if result.get("resultType") == "input_required" and isinstance(servers_state, str | None):
        plain = json.dumps([next_step.approval_id, next_step.step, servers_state])
        result["requestState"] = owner.seal_request_state(plain)


def _unwrap_state(params: JsonObject, owner: Owner) -> Continuation | None:
    """Give the call's parameters the server's own state back. Return None for a first step, or raise InputError."""
    sealed = params.pop("requestState", None)
    if sealed is None:
        params.pop("inputResponses", None)  # Nobody has asked for them, and the approver is not shown them.
        return None
    plain = owner.unseal_request_state(sealed) if isinstance(sealed, str) and sealed.isascii() else None
    if plain is None:
        raise InputError("its requestState does not come from an approved call. Send it again without that")
    approval_id, step, servers_state = json.loads(plain)
    if servers_state is not None:
        params["requestState"] = servers_state
    return Continuation(approval_id, step)
