"""Answering a guard that asks whether a call may run: its approval is spent, or a person is asked for one.

The verdict is worked out here again, from the caller's token and the stored rules. A guard's word is not taken for it.
"""

from dataclasses import dataclass

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import jsontext, secret, text
from authsrv.protocol.errors import InputError, malformed
from authsrv.protocol.mcp import arguments
from authsrv.protocol.mcp.approvals import ApprovalAnswer, ApprovalQuestion, Continuation, canonical, encode, load
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.tool_rules import ApprovalTerms, Asker, Decision
from authsrv.server.clients import lookup
from authsrv.server.core.db import versions
from authsrv.server.core.db.locks import lock_name
from authsrv.server.core.db.models import Approval, Grant, Resource
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth.token import stored_grants, token_lookup
from authsrv.server.oauth.token.token_lookup import Token
from authsrv.server.tools import approvals, rulebooks

_TIME_TO_REPLY = 1
"""The seconds that are left for the commit and the way back."""

_MAX_CAUSES = 10

# For the model.
_TOO_LATE = "The authorization server was too busy. The approval still holds, so try again."
_SIGNED_OUT = "The app's access has ended or changed. Try again."
_NOT_ALLOWED = "Your admin does not allow it."
_NOT_A_STEP = "Its requestState has been used, has expired or is for another call. Send the call again without it."
_NO_PERSON = "It needs a person's approval, and the caller is a machine. An admin must name an approver group."
_NO_PASSKEY = "It needs the user's approval by passkey, and a user who signs in at an app can have none."
_TOO_MANY = (
    f"It needs a person's approval, and {approvals.MAX_WAITING} of your calls are waiting for one already. "
    "Make no more until those are decided."
)


@dataclass(frozen=True)
class _Call:
    question: ApprovalQuestion
    token: Token
    asker: Asker
    judge: Judge
    decision: Decision
    binding: str
    like_binding: str | None
    """Set if the rules let a yes be remembered."""
    arrived_at: float

    @property
    def is_too_late(self) -> bool:
        """Whether the guard may give up before it hears the answer."""
        return clock.ticks() - self.arrived_at > self.question.waits_for - _TIME_TO_REPLY

    @property
    def subject(self) -> str:
        return str(self.token.claims["sub"])


def answer(
    db: Session,
    instance: Instance,
    resource: Resource,
    question: ApprovalQuestion,
    arrived_at: float,
    *,
    may_write: bool,
) -> ApprovalAnswer | None:
    """`arrived_at` is in the clock's ticks. Returns None if the answer needs a write, and that is not allowed."""
    token = token_lookup.find(db, instance, question.token)
    if token is None or not token.is_access_token or not token.active or token.grant.resource_id != resource.id:
        return ApprovalAnswer("refused", why=_SIGNED_OUT)
    stored_grants.note_attempt(token.grant, token.facts)
    user = token.facts.user
    grant = token.grant
    subject = str(token.claims["sub"])
    asker = Asker(
        frozenset(user.groups if user else ()), grant.client_id, grant.read_only, subject, grant.organization_id
    )
    exact = _canonical_arguments(question)
    judge = rulebooks.judge(db, resource)
    has_accepted = judge.accepts(question.target, subject, question.seen_digest)
    given = jsontext.loads(question.arguments.encode(), exact=True)
    decision = judge.decide(question.target, asker, has_accepted, given)
    if not decision.allowed:
        return ApprovalAnswer("refused", why=_NOT_ALLOWED)
    if decision.asks is None:  # The guard's rules are a moment behind.
        return ApprovalAnswer("run")

    parties = _parties(db, token, question)
    like_binding = None
    if decision.asks.remember:
        fixed = encode(arguments.without(load(exact), decision.asks.vary)).decode()
        # Not by the rules' ids, since `apply` replaces a rule of which anything is changed.
        asking = ascii(sorted((rule.pattern, rule.when, rule.unless) for rule in decision.asking))
        like_binding = instance.keys.mac("remembered approval", *parties, asking, fixed)
    # A MAC and not a plain digest, since short arguments could be guessed from that.
    binding = instance.keys.mac("approval", *parties, exact)
    call = _Call(question, token, asker, judge, decision, binding, like_binding, arrived_at)
    remembered = _answer_if_remembered(db, call)
    if remembered and (question.continuation or not db.scalar(_open_approval(call))):
        return remembered
    if not may_write:
        needs_a_write = remembered or question.continuation or _has_void_remembered(db, call)
        return None if needs_a_write else _answer_again(db, instance, call, decision.asks)
    # One caller's calls take turns from here, on every replica.
    lock_name(db, "approvals", call.subject)
    _void_remembered(db, call)
    if question.continuation:
        return _continue(db, call, question.continuation)
    approval = _find_valid(db, call)
    if remembered := _answer_if_remembered(db, call):
        if approval:
            _close_as_covered(db, approval, remembered)
        return remembered
    if approval is None:
        return _ask_a_person(db, instance, call, decision.asks)
    if approval.state == "allowed":
        return ApprovalAnswer("refused", why=_TOO_LATE) if call.is_too_late else _spend(db, approval)
    if approval.state == "denied":
        return _decided(approval, ApprovalAnswer("denied", approval.id))
    return _link_to(db, instance, approval)


def _answer_if_remembered(db: Session, call: _Call) -> ApprovalAnswer | None:
    """Nothing is spent, so nothing is written. A person's no to this very call still stands."""
    if call.like_binding is None:
        return None
    alike = _remembered_alike(call)
    continuation = call.question.continuation
    if continuation:
        alike = alike.where(Approval.id == continuation.approval_id)
    if db.scalar(_open_approval(call).where(Approval.state != "waiting")):
        return None
    step = continuation.step + 1 if continuation else 1
    for approval in db.scalars(alike):
        if step <= approvals.MAX_STEPS and not _why_void(approval, call):
            return _decided(approval, ApprovalAnswer("run", approval.id, step=step))
    return None


def _answer_again(db: Session, instance: Instance, call: _Call, terms: ApprovalTerms) -> ApprovalAnswer | None:
    """The answers that change nothing, and that a client can ask for any number of times."""
    approval = db.scalar(_open_approval(call))
    if approval is None:
        why = _why_nobody_can_be_asked(db, call, terms)
        return ApprovalAnswer("refused", why=why) if why else None
    if approval.state == "denied":
        return _decided(approval, ApprovalAnswer("denied", approval.id))
    is_waiting = approval.state == "waiting" and not _why_void(approval, call)
    return _link_to(db, instance, approval) if is_waiting else None


def _remembered_alike(call: _Call) -> Select[Approval]:
    return approvals.remembered().where(Approval.like_binding == call.like_binding)


def _open_approval(call: _Call) -> Select[Approval]:
    is_open = Approval.state.in_(("waiting", "allowed", "denied"))
    return approvals.unexpired().where(Approval.binding == call.binding, is_open, ~Approval.is_remembered)


def _canonical_arguments(question: ApprovalQuestion) -> str:
    if not question.target.can_be_shown:
        raise malformed("The call cannot be approved: its name cannot be shown.")
    try:
        return canonical(question.arguments)
    except InputError as error:
        raise malformed(f"The call cannot be approved: {error}.") from None


def _parties(db: Session, token: Token, question: ApprovalQuestion) -> tuple[str, ...]:
    """All that an approval is bound to, but for the arguments."""
    grant = token.grant
    personal_token = approvals.personal_token_behind(db, db.get_one(Grant, grant.id))
    client = personal_token.id if personal_token else grant.client_id
    return token.claims["sub"], client, grant.actors, grant.organization_id, grant.resource_id, str(question.target)


def _has_void_remembered(db: Session, call: _Call) -> bool:
    alike = _remembered_alike(call)
    return call.like_binding is not None and any(_why_void(approval, call) for approval in db.scalars(alike))


def _void_remembered(db: Session, call: _Call) -> None:
    """So that none counts again when whatever voided it is undone."""
    if call.like_binding:
        alike = _remembered_alike(call)
        for approval in db.scalars(alike.with_for_update(of=Approval)).all():
            if because := _why_void(approval, call):
                approvals.void(db, approval, because)


def _find_valid(db: Session, call: _Call) -> Approval | None:
    """Lock and return this call's approval, unless it is used or void."""
    approval = db.scalar(_open_approval(call).with_for_update())
    if approval is None or approval.state == "denied":
        return approval
    if because := _why_void(approval, call):
        approvals.void(db, approval, because)
        return None
    return approval


def _why_void(approval: Approval, call: _Call) -> str | None:
    is_decided = approval.state != "waiting"
    if is_decided and not (approval.decider and approvals.may_decide(approval.decider, approval)):
        return approvals.DECIDER_IS_OUT
    return approvals.why_void(approval, call.judge, call.asker, call.question.seen_digest)


def _spend(db: Session, approval: Approval) -> ApprovalAnswer:
    approval.state = "used"
    approval.step = 1
    approval.used_at = clock.now()
    approval.expires_at = clock.now() + approvals.CONTINUE_WITHIN
    spent = _decided(approval, ApprovalAnswer("run", approval.id, step=approval.step))
    approvals.audit(db, events.GUARD, "use", approval, decided_by=spent.decided_by, decided_with=spent.decided_with)
    return spent


def _close_as_covered(db: Session, approval: Approval, remembered: ApprovalAnswer) -> None:
    """The call was waiting when a like one got a yes that lasts. It runs now, so nobody is to decide it."""
    approval.state = "used"
    approval.used_at = clock.now()
    approval.arguments_encrypted = None
    approvals.audit(db, events.GUARD, "cover", approval, decided_by=remembered.decided_by)


def _continue(db: Session, call: _Call, continuation: Continuation) -> ApprovalAnswer:
    spent = approvals.unexpired().where(Approval.binding == call.binding, Approval.state == "used")
    approval = db.scalar(spent.where(Approval.id == continuation.approval_id).with_for_update())
    if approval is None or approval.step != continuation.step:
        return ApprovalAnswer("refused", why=_NOT_A_STEP)
    if because := _why_void(approval, call):
        return ApprovalAnswer("refused", why=f"Its approval no longer counts, because {because}.")
    if approval.step >= approvals.MAX_STEPS:
        return ApprovalAnswer("refused", why=f"One approval covers at most {approvals.MAX_STEPS} steps of a call.")
    if call.is_too_late:
        return ApprovalAnswer("refused", why=_TOO_LATE)
    approval.step += 1
    return _decided(approval, ApprovalAnswer("run", approval.id, step=approval.step, is_later_step=True))


def _decided(approval: Approval, answer: ApprovalAnswer) -> ApprovalAnswer:
    answer.decided_by = approval.decider.name if approval.decider else ""
    answer.decided_with = approval.decided_with or ""
    return answer


def _ask_a_person(db: Session, instance: Instance, call: _Call, terms: ApprovalTerms) -> ApprovalAnswer:
    if why := _why_nobody_can_be_asked(db, call, terms):
        return ApprovalAnswer("refused", why=why)
    lifetime = approvals.APPROVER_DECIDES_WITHIN if terms.approver_groups else approvals.USER_DECIDES_WITHIN
    approval = Approval(
        id=secret.new_id(),
        binding=call.binding,
        state="waiting",
        grant=db.get_one(Grant, call.token.grant.id),
        subject=call.subject,
        groups=sorted(call.asker.groups),
        tool=str(call.question.target),
        tool_digest=call.judge.digest_of(call.question.target),
        seen_digest=call.question.seen_digest,
        terms=terms,
        like_binding=call.like_binding,
        causes=list(dict.fromkeys(map(str, call.decision.faults)))[:_MAX_CAUSES],
        conditions_digest=call.judge.digest_of_conditions(call.question.target, call.asker),
        expires_at=clock.now() + lifetime,
    )
    approval.arguments_encrypted = instance.keys.encrypt(call.question.arguments.encode(), approvals.place(approval))
    db.add(approval)
    approvals.keep_grant_revocable(db, approval)
    _announce(db, instance, approval)
    link = _link_to(db, instance, approval)
    link.is_new = True
    return link


def _why_nobody_can_be_asked(db: Session, call: _Call, terms: ApprovalTerms) -> str | None:
    user = call.token.facts.user
    if not terms.approver_groups:
        if user is None:
            return _NO_PERSON
        if terms.passkey and user.app:
            return _NO_PASSKEY
    of_caller = approvals.waiting().where(Approval.subject == call.subject)
    waiting = db.scalar(select(func.count()).select_from(of_caller.subquery())) or 0
    return _TOO_MANY if waiting >= approvals.MAX_WAITING else None


def _link_to(db: Session, instance: Instance, approval: Approval) -> ApprovalAnswer:
    return ApprovalAnswer(
        "waiting",
        approval.id,
        approvals.url(instance.settings.issuer, approval),
        needs_approver=bool(approval.terms.approver_groups),
        ran_before=approvals.last_run_at(db, approval) is not None,
        ends_with=[versions.id_of(approval)],
    )


def _announce(db: Session, instance: Instance, approval: Approval) -> None:
    """To the audit log, the timeline and the webhooks. None of them gets the arguments."""
    grant = approval.grant
    terms = approval.terms
    caller = approvals.caller_name(approval)
    decider = terms.approvers if terms.approver_groups else caller
    url = approvals.url(instance.settings.issuer, approval)
    actor = events.actor(grant.user) if grant.user else f"client:{grant.client_id}"
    approvals.audit(db, actor, "ask", approval)
    attempts.passed("approval", f"asked {decider} to approve a call to {approval.tool}")
    events.notify(
        db,
        "approval.waiting",
        f"A call to {text.clean(approval.tool, 80)} at {grant.resource.label}, by {lookup.label(grant.client)} "
        f"for {caller}, waits for the approval of {decider}: {url}",
        id=approval.id,
        url=url,
        caller=caller,
        client_id=grant.client_id,
        resource=grant.resource.url,
        tool=approval.tool,
        approver_groups=terms.approver_groups,
    )
