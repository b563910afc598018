"""Showing a person the call that waits for their approval, and taking their decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Select, or_, select
from sqlalchemy.orm import Session, contains_eager

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp.approvals import load
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import ApprovalTerms
from authsrv.protocol.oauth import redirects
from authsrv.server.accounts import passkeys
from authsrv.server.clients import lookup, rulebook
from authsrv.server.core.db.models import Approval, Grant, Tool, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth.authorize import warnings
from authsrv.server.tools import approvals, definitions

MAX_LISTED = 50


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
    expires_at: float
    decided_by: str | None
    void_because: str | None
    is_remembered: bool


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


def _is_revoked(approval: Approval) -> bool:
    """Its row is made void only when the call is repeated."""
    return approval.state in ("waiting", "allowed") and approval.grant.revoked_at is not None


def _summary(db: Session, approval: Approval, viewer: User) -> ApprovalSummary:
    grant = approval.grant
    is_revoked = _is_revoked(approval)
    state = "void" if is_revoked else approval.state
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
        expires_at=approval.expires_at,
        decided_by=approval.decider.name if approval.decider else None,
        void_because=approvals.REVOKED if is_revoked else approval.void_because,
        is_remembered=approval.is_remembered,
    )


def waiting_for(db: Session, user: User) -> list[ApprovalSummary]:
    """The user's own calls that wait, and those that they may decide as an approver. The oldest come first."""
    concerns_user = or_(Approval.subject == user.id, Approval.approver_groups.in_(_approver_groups_met(db, user)))
    query = approvals.waiting().where(concerns_user).options(contains_eager(Approval.grant))
    found = db.scalars(query.order_by(Approval.subject != user.id, Approval.created_at).limit(MAX_LISTED))
    return [_summary(db, approval, user) for approval in found]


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
    query = approvals.unexpired().where(Approval.id == approval_id)
    approval = db.scalar(query.with_for_update() if lock else query)
    if approval is None:
        raise Refusal(
            "invalid_request",
            "This link has expired, or is not whole. If the app still needs an approval, it must make the call again.",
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
    """A resource that demands a second factor of its users demands one of whoever approves their calls."""
    return _require(db, approval_id, user).grant.resource.second_factor and user.app is None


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
        arguments=load(instance.keys.decrypt(approval.arguments_encrypted or "", approvals.place(approval))),
        trust_label=warnings.trust_label(rulebook.load(db).decide(rulebook.subject(grant.client), grant.resource)),
        through=grant.actors.split(),
        is_listed=tool is not None or target.kind != "tool",
        description=_description_as_seen(tool, approval.seen_digest) if tool else None,
        last_run_at=approvals.last_run_at(db, approval),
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
) -> None:
    """The first decision stands. Raises InputError if a yes lacks the passkey that it needs."""
    user = db.get_one(User, user_id)
    approval = _require(db, approval_id, user, lock=True)
    if not approvals.may_decide(user, approval):
        raise _not_the_approver(user, approval)
    if approval.state != "waiting" or _is_revoked(approval):
        return
    with_passkey = allow and approval.passkey
    if with_passkey:
        _verify_passkey(db, instance, user, challenge_binding(browser, approval.id), credential)
    approval.state = "allowed" if allow else "denied"
    approval.arguments_encrypted = None
    approval.decider_id = user.id
    approval.decided_with = "passkey" if with_passkey else "session"
    approval.is_remembered = allow and remember and approval.like_binding is not None
    details: dict[str, object] = {"decided_with": approval.decided_with}
    if approval.is_remembered:
        approval.expires_at = clock.now() + approval.remember
        details |= {"remembered_for": text.describe_duration(approval.remember), "vary": approval.vary}
    else:
        approval.expires_at = clock.now() + (approvals.USE_WITHIN if allow else approvals.DENIED_FOR)
    approvals.audit(db, events.actor(user), "allow" if allow else "deny", approval, **details)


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
