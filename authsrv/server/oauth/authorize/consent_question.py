"""What the consent page asks and tells the user."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import get_args

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from authsrv.protocol.oauth import redirects
from authsrv.protocol.oauth.policy import PolicyDecision
from authsrv.protocol.oauth.scopes import OPENID, PERSONAL
from authsrv.server import resources
from authsrv.server.access import entitlement, portal_members, revocation
from authsrv.server.clients import logos, lookup, rulebook
from authsrv.server.core.db.models import Grant, Organization, PendingRequest, Provider, Tool, User
from authsrv.server.oauth.authorize import connecting, member_offers, warnings
from authsrv.server.oauth.authorize.member_offers import MemberOffer
from authsrv.server.tools import enforcement


@dataclass(frozen=True)
class ScopeOffer:
    """One scope's checkbox."""

    name: str
    text: str
    ticked: bool
    new: bool
    """The client has a grant already, and this scope is not in it."""


@dataclass(frozen=True)
class Withheld:
    """A scope of the resource that this user cannot give this client."""

    name: str
    text: str
    why: str


@dataclass(frozen=True)
class ConsentQuestion:
    """All that the consent page shows."""

    request_id: str
    kind: str
    label: str
    name: str
    logo_id: str | None
    trust_label: warnings.TrustLabel
    warnings: list[str]
    redirect: redirects.Redirect | None
    """Absent for a device."""
    resource: str | None
    """Absent when the client only wants to know who the user is."""
    resource_name: str
    resource_description: str
    passes_email: bool
    offers: list[ScopeOffer]
    withheld: list[Withheld]
    identifies: bool
    """The client will learn who the user is."""
    shows_display_name: bool
    exchange_targets: list[str]
    """The servers that the resource may call for the user."""
    limited: bool
    """The resource has scopes."""
    read_only: bool | None
    """Whether "only tools that read" starts ticked. None if it is not offered."""
    user: User
    signed_in_at_app: str | None
    """The label of the app, for a user who came from its own login."""
    organizations: list[Organization]
    services: list[connecting.Needed]
    members: list[MemberOffer] | None
    """None unless the request is for the portal."""


def policy_decision(db: Session, pending: PendingRequest) -> PolicyDecision:
    return rulebook.load(db).decide(rulebook.subject(pending.client), pending.resource)


def earlier_grants(pending: PendingRequest, other_resource_ids: Collection[str] = ()) -> list[ColumnElement[bool]]:
    """This user's live grants to this client for this resource, or for any of those others."""
    parties = (Grant.user_id == pending.user_id, Grant.client_id == pending.client_id)
    return [revocation.live(), Grant.resource_id.in_([pending.resource_id, *other_resource_ids]), *parties]


def question(db: Session, pending: PendingRequest) -> ConsentQuestion:
    client = pending.client
    resource = pending.resource
    redirect = redirects.parse(pending.redirect_uri) if pending.redirect_uri else None
    members = member_offers.describe(db, pending) if resource.id == resources.PORTAL else None
    trust_label = _trust_label(db, pending, members)
    return ConsentQuestion(
        request_id=pending.id,
        kind=client.kind,
        label=lookup.label(client),
        name=client.name,
        logo_id=logos.id_for(db, client),
        trust_label=trust_label,
        warnings=warnings.for_consent_page(db, client, resource, redirect, trusted=trust_label != "unknown"),
        redirect=redirect,
        resource=None if resource.id == resources.OPENID else resource.url,
        resource_name=resource.name,
        resource_description=resource.description,
        passes_email=entitlement.passes_email(pending.user, pending.resource),
        offers=_offers(db, pending),
        withheld=withheld(pending),
        identifies=OPENID in pending.offered_scopes,
        shows_display_name="profile" in scopes_without_a_box(pending),
        exchange_targets=resources.labels(db, list(resource.exchanges)),
        limited=bool(resource.scopes),
        read_only=_read_only_offer(db, pending),
        user=pending.user,
        signed_in_at_app=db.get_one(Provider, pending.provider_id).label if pending.app_login else None,
        organizations=[Organization(one["id"], one["name"]) for one in pending.organizations],
        services=connecting.needed(db, pending),
        members=members,
    )


def _trust_label(db: Session, pending: PendingRequest, members: list[MemberOffer] | None) -> warnings.TrustLabel:
    """At the portal, the client is called trusted only if it is at every member that is open to it."""
    open_members = [offer.judged.member for offer in members or () if offer.judged.refusal is None]
    subject = rulebook.subject(pending.client)
    labels = {
        warnings.trust_label(rulebook.load(db).decide(subject, one)) for one in open_members or [pending.resource]
    }
    return max(labels, key=get_args(warnings.TrustLabel).index)


def _read_only_offer(db: Session, pending: PendingRequest) -> bool | None:
    """The user's last choice stays ticked, so that a step-up or a new sign-in does not undo it unnoticed."""
    earlier = select(Grant.organization_id, Grant.read_only).where(*earlier_grants(pending), Grant.parent_id.is_(None))
    latest_by_organization = dict(db.execute(earlier.order_by(Grant.created_at)).all())
    on_offer = [organization["id"] for organization in pending.organizations] or [""]
    if any(latest_by_organization.get(organization_id) for organization_id in on_offer):
        return True
    if pending.resource_id == resources.PORTAL:  # A choice at a member's own URL may have limited that member.
        parents = db.scalars(
            select(Grant.id).where(*earlier_grants(pending)).order_by(Grant.created_at.desc()).limit(1)
        )
        return any(grant.read_only for grant in portal_members.grants_of(db, parents.all()))
    knows_tools = db.scalar(select(Tool.name).where(Tool.resource_id == pending.resource_id).limit(1)) is not None
    return False if knows_tools and enforcement.is_enforced(pending.resource) else None


def scopes_without_a_box(pending: PendingRequest) -> set[str]:
    """These come with Allow. A token for a resource has the user's name and groups, which no box could withhold."""
    scopes = {OPENID}
    if pending.resource_id != resources.OPENID:
        scopes |= {"profile", "groups"}
    if entitlement.passes_email(pending.user, pending.resource):
        scopes.add("email")
    return scopes.intersection(pending.offered_scopes)


def _offers(db: Session, pending: PendingRequest) -> list[ScopeOffer]:
    held = {name for scopes in db.scalars(select(Grant.scopes).where(*earlier_grants(pending))) for name in scopes}
    new = set(pending.asked_scopes) - held if held else set()
    # A client may step up by asking for the new scope alone, so what it already holds is ticked for it.
    ticked = set(pending.asked_scopes) | (held if new else set())
    if pending.resource.tick_all:
        ticked.update(pending.resource.scopes)
    described = pending.resource.scopes | PERSONAL
    with_a_box = described.keys() - scopes_without_a_box(pending)
    return [
        ScopeOffer(name, described[name], name in ticked, name in new)
        for name in pending.offered_scopes
        if name in with_a_box
    ]


def withheld(pending: PendingRequest) -> list[Withheld]:
    """Those that were not asked for are listed too, since a client that cannot step up never asks."""
    found = []
    for name, words in pending.resource.scopes.items():
        if name in pending.offered_scopes:
            continue
        groups = entitlement.groups_lacking(pending.resource.scope_groups, name, pending.user.groups)
        why = f"Only for the group {' or '.join(groups)}" if groups else "Your admin does not allow it for this app"
        found.append(Withheld(name, words, why))
    return found
