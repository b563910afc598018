"""Showing a person the call that waits for their approval, and taking their decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select, or_, select
from sqlalchemy.orm import Session, contains_eager, defer

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp.approvals import load
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import ApprovalTerms
from authsrv.protocol.oauth import redirects
from authsrv.server.accounts import passkeys
from authsrv.server.clients import lookup, rulebook
from authsrv.server.core.db.models import Approval, BrowserSession, Grant, Tool, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth.authorize import warnings
from authsrv.server.selfservice import argument_excerpts
from authsrv.server.selfservice.argument_excerpts import Excerpt
from authsrv.server.tools import approvals, definitions

MAX_LISTED = 50
MAX_COUNTED = 100
_OVERRULED = "a no ended the yes that was remembered"


@dataclass(frozen=True)
class CallingClient:
    """The client that makes the call."""

    kind: str
    """`personal` for a personal access token, or else the client's kind."""
    label: str
    name: str
    place: str | None
    """The host that its sign-in went to, if that was on the web."""


@dataclass(frozen=True)
class ApprovalSummary:
    """What the caller may see of an approval too. It has no arguments."""

    id: str
    state: str
    tool: str
    target: Target
    app: CallingClient
    resource: str
    resource_name: str
    user: str | None
    """None for a machine."""
    subject: str
    organization: str
    terms: ApprovalTerms
    can_decide: bool
    can_withdraw: bool
    """It is allowed, and a no from this user would still stop it."""
    created_at: float
    expires_at: float
    decided_by: str | None
    void_because: str | None
    is_remembered: bool
    was_remembered: bool
    """It is denied, but a yes had been remembered before that."""


@dataclass(frozen=True)
class ApprovalDetails:
    """What only those who may decide get to see."""

    arguments: dict[str, Any]
    trust_label: str
    through: list[str]
    """The MCP servers that passed the call on, by token exchange."""
    is_listed: bool
    description: str | None
    last_run_at: float | None
    follows_a_denial: bool
    has_passkey: bool
    causes: list[str]


def _app(db: Session, grant: Grant) -> CallingClient:
    client = grant.client
    if token := approvals.personal_token_behind(db, grant):
        return CallingClient("personal", token.label, token.label, None)
    redirect = redirects.parse(grant.redirect_uri) if grant.redirect_uri else None
    place = redirect.place if redirect and redirect.kind == "web" else None
    return CallingClient(client.kind, lookup.label(client), client.name, place)


def _name_to_show(user: User) -> str:
    """The name of an app's user is made from an id, and says little."""
    return f"{user.display_name} ({user.name})" if user.app and user.display_name else user.name


def _why_ended(approval: Approval) -> str | None:
    """For one that has ended, though its row is yet to be made void."""
    if approval.state not in ("waiting", "allowed"):
        return None
    if approval.expires_at <= clock.now():
        return approvals.why_expired(approval)
    return approvals.REVOKED if approval.grant.revoked_at is not None else None


def _summary(db: Session, approval: Approval, viewer: User) -> ApprovalSummary:
    grant = approval.grant
    why_ended = _why_ended(approval)
    state = "void" if why_ended else approval.state
    return ApprovalSummary(
        id=approval.id,
        state=state,
        tool=approval.tool,
        target=approval.target,
        app=_app(db, grant),
        resource=grant.resource.url,
        resource_name=grant.resource.name,
        user=_name_to_show(grant.user) if grant.user else None,
        subject=approval.subject,
        organization=grant.organization_name,
        terms=approval.terms,
        can_decide=state == "waiting" and approvals.may_decide(viewer, approval),
        can_withdraw=state == "allowed" and approvals.may_decide(viewer, approval),
        created_at=approval.created_at,
        expires_at=approval.expires_at,
        decided_by=approval.decider.name if approval.decider else None,
        void_because=why_ended or approval.void_because,
        is_remembered=approval.is_remembered,
        was_remembered=state == "denied" and approval.void_because == _OVERRULED,
    )


def waiting_for(
    db: Session, instance: Instance, session: BrowserSession
) -> list[tuple[ApprovalSummary, list[Excerpt]]]:
    """The user's own calls that wait, and those that they may decide as an approver. The oldest come first.

    Each comes with a little of its arguments, if its own page would show those to this session.
    """
    user = session.user
    query = _waiting_with(db, user).order_by(Approval.subject != user.id, Approval.created_at)
    found = db.scalars(query.limit(MAX_LISTED)).all()
    readable = [
        approval
        for approval in found
        if approvals.may_decide(user, approval) and (session.sign_in.is_strong or not _needs_factor(approval, user))
    ]
    calls = {approval.id: (approval.tool, _arguments(instance, approval)) for approval in readable}
    excerpts = argument_excerpts.telling_apart(calls)
    return [(_summary(db, approval, user), excerpts.get(approval.id, [])) for approval in found]


def count_to_decide(db: Session, user: User) -> int:
    """It is at most MAX_COUNTED."""
    found = db.scalars(_waiting_with(db, user).options(defer(Approval.arguments_encrypted)).limit(MAX_COUNTED))
    return sum(approvals.may_decide(user, approval) for approval in found)


def _waiting_with(db: Session, user: User) -> Select[Approval]:
    concerns_user = or_(Approval.subject == user.id, Approval.approver_groups.in_(_approver_groups_met(db, user)))
    return approvals.waiting().where(concerns_user).options(contains_eager(Approval.grant).joinedload(Grant.user))


def _arguments(instance: Instance, approval: Approval) -> dict[str, Any]:
    arguments: dict[str, Any] = load(
        instance.keys.decrypt(approval.arguments_encrypted or "", approvals.place(approval))
    )
    return arguments


def _approver_groups_met(db: Session, user: User) -> Sequence[str]:
    """Of the few different values that waiting approvals have in this column, those that admit the user."""
    if not user.groups or user.app:
        return []
    met = []
    for stored in db.scalars(select(Approval.approver_groups).where(Approval.state == "waiting").distinct()):
        terms = Approval(approver_groups=stored).terms
        if terms.approver_groups and terms.admit_approver(user.groups):
            met.append(stored)
    return met


def app_of_decider(db: Session, approval_id: str) -> str | None:
    """The name of the app at which the decider signs in, if they are an app's user."""
    approval = db.get(Approval, approval_id)
    if approval is None or approval.terms.approver_groups or approval.grant.user is None:
        return None
    return approval.grant.user.app


def _require(db: Session, approval_id: str, user: User, *, lock: bool = False) -> Approval:
    """Refuse unless the user is the caller, or may decide."""
    attempts.about(stage="approval", user=user.name)
    query = select(Approval).where(Approval.id == approval_id)
    approval = db.scalar(query.with_for_update() if lock else query)
    if approval is None:
        raise Refusal(
            "invalid_request",
            "This link is not whole, or is long out of date. If the app needs an approval, it must call again.",
            reason="unknown approval",
            remedy="The app must repeat the call, which gives a new link.",
        )
    if user.id != approval.subject and not approvals.may_decide(user, approval):
        raise _not_the_approver(user, approval)
    return approval


def _not_the_approver(user: User, approval: Approval) -> Refusal:
    terms = approval.terms
    return Refusal(
        "access_denied",
        "Your account cannot decide this call. If you have another account that can, sign out and open the link again.",
        reason="not the approver",
        remedy="Only the calling user decides; or, if the rule names approver groups, a member who is not the caller.",
        sent=user.name,
        expected=terms.approvers if terms.approver_groups else approvals.caller_name(approval),
        status=403,
    )


def needs_second_factor(db: Session, approval_id: str, user: User) -> bool:
    return _needs_factor(_require(db, approval_id, user), user)


def _needs_factor(approval: Approval, user: User) -> bool:
    """A resource that demands a second factor of its users demands one of whoever approves their calls."""
    return approval.grant.resource.second_factor and user.app is None


def read(
    db: Session, instance: Instance, approval_id: str, user: User
) -> tuple[ApprovalSummary, ApprovalDetails | None]:
    approval = _require(db, approval_id, user)
    summary = _summary(db, approval, user)
    if not summary.can_decide:
        return summary, None
    grant = approval.grant
    target = approval.target
    tool = db.get(Tool, (grant.resource_id, target.name)) if target.kind == "tool" else None
    return summary, ApprovalDetails(
        arguments=_arguments(instance, approval),
        trust_label=warnings.trust_label(rulebook.load(db).decide(rulebook.subject(grant.client), grant.resource)),
        through=grant.actors.split(),
        is_listed=tool is not None or target.kind != "tool",
        description=_description_as_seen(tool, approval.seen_digest) if tool else None,
        last_run_at=approvals.last_run_at(db, approval),
        follows_a_denial=approvals.follows_a_denial(db, approval),
        has_passkey=bool(passkeys.of(db, user)),
        causes=approval.causes,
    )


def _description_as_seen(tool: Tool, seen_digest: str) -> str | None:
    """The last definition may be one that only another user was sent."""
    if seen_digest in ("", tool.digest):
        return definitions.description(tool.definition)
    return definitions.description(tool.earlier_definition) if seen_digest == tool.digest_before_hold else None


def challenge_binding(browser: str, approval_id: str) -> str:
    """An approval's id stands for one exact call, so a passkey's answer to this counts for nothing else."""
    return f"{browser} approval {approval_id}"


def decide(
    db: Session,
    instance: Instance,
    approval_id: str,
    user_id: str,
    *,
    allow: bool,
    remember: bool,
    browser: str,
    credential: str,
) -> bool:
    """A no wins until the call has run. Returns False if it is too late for this decision to count.

    Raises InputError if a yes lacks the passkey that it needs.
    """
    user = db.get_one(User, user_id)
    approval = _require(db, approval_id, user, lock=True)
    if not approvals.may_decide(user, approval):
        raise _not_the_approver(user, approval)
    state = "void" if _why_ended(approval) else approval.state
    if state == "used" and not allow:
        _stop_further_steps(db, user, approval)
    if state in (("allowed", "used") if allow else ("denied",)):
        return True
    if state not in ("waiting", "allowed"):
        return False
    details: dict[str, object] = {"overrules": approval.decider.name} if approval.decider else {}
    with_passkey = allow and approval.passkey
    if with_passkey:
        _verify_passkey(db, instance, user, challenge_binding(browser, approval.id), credential)
    approval.state = "allowed" if allow else "denied"
    approval.arguments_encrypted = None
    approval.decider = user
    approval.decided_with = "passkey" if with_passkey else "session"
    if approval.is_remembered:
        approval.void_because = _OVERRULED
    approval.is_remembered = allow and remember and approval.like_binding is not None
    details["decided_with"] = approval.decided_with
    if approval.is_remembered:
        approval.expires_at = clock.now() + approval.remember
        details |= {"remembered_for": text.describe_duration(approval.remember), "vary": approval.vary}
    else:
        approval.expires_at = clock.now() + (approvals.USE_WITHIN if allow else approvals.DENIED_FOR)
    approvals.keep_grant_revocable(db, approval)
    approvals.audit(db, events.actor(user), "allow" if allow else "deny", approval, **details)
    _announce_decision(db, instance, approval, user)
    return True


def _stop_further_steps(db: Session, user: User, approval: Approval) -> None:
    """A call that has begun may have further steps, as when it asks its user something."""
    if approval.expires_at > clock.now():
        approval.expires_at = clock.now()
        approvals.audit(db, events.actor(user), "deny-late", approval)


def _announce_decision(db: Session, instance: Instance, approval: Approval, decider: User) -> None:
    grant = approval.grant
    caller = approvals.caller_name(approval)
    url = approvals.url(instance.settings.issuer, approval)
    events.notify(
        db,
        "approval.decided",
        f"{decider.name} has {approval.state} the call to {text.clean(approval.tool, 80)} at {grant.resource.label}, "
        f"for {caller}: {url}",
        id=approval.id,
        url=url,
        decision=approval.state,
        decided_by=decider.name,
        remembered=approval.is_remembered,
        caller=caller,
        client_id=grant.client_id,
        resource=grant.resource.url,
        tool=approval.tool,
    )


def _remembered_of(user: User) -> Select[Approval]:
    return approvals.remembered().where(or_(Approval.subject == user.id, Approval.decider_id == user.id))


def remembered_for(db: Session, user: User) -> list[ApprovalSummary]:
    """Those that the user has given, or that let their own calls through. The newest come first."""
    live = _remembered_of(user).join(Approval.grant).where(Grant.revoked_at.is_(None))
    newest = live.options(contains_eager(Approval.grant)).order_by(Approval.created_at.desc()).limit(MAX_LISTED)
    return [_summary(db, approval, user) for approval in db.scalars(newest)]


def end_remembered(db: Session, user: User, approval_id: str | None) -> None:
    """With no id, it ends all of them."""
    theirs = _remembered_of(user).order_by(Approval.id).with_for_update()
    for approval in db.scalars(theirs.where(Approval.id == approval_id) if approval_id else theirs).all():
        approvals.void(db, approval, f"{user.name} ended it", actor=events.actor(user))


def _verify_passkey(db: Session, instance: Instance, user: User, bound_to: str, unverified_credential: str) -> None:
    if not unverified_credential:
        raise InputError("allowing this call needs a passkey, and your browser sent none")
    passkeys.verify_own(db, instance, bound_to, user, unverified_credential)
