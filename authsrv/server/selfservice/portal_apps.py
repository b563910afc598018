"""Changing which of the portal's members an app may use, without connecting it again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import NotFoundError
from authsrv.server import resources
from authsrv.server.access import portal_members, revocation
from authsrv.server.clients import lookup
from authsrv.server.core.db.locks import hold_off_revocations
from authsrv.server.core.db.models import Client, Grant, User
from authsrv.server.oauth.authorize import member_offers
from authsrv.server.oauth.authorize.member_offers import MemberOffer, Ticks


@dataclass(frozen=True)
class Which:
    """One of the user's grants to the portal, or all that one client has."""

    client_id: str | None
    grant_id: str | None


@dataclass(frozen=True)
class PortalApp:
    client: Client
    label: str
    sign_ins: int
    read_only: bool
    offers: list[MemberOffer]
    ticks: Ticks
    held_scopes: Collection[str]
    """In the form of `Ticks.scopes`."""


def _require_grants(db: Session, user: User, which: Which, *, lock: bool = False) -> Sequence[Grant]:
    """The newest comes last."""
    named = Grant.id == which.grant_id if which.grant_id else Grant.client_id == which.client_id
    theirs = select(Grant).where(revocation.live(), Grant.user_id == user.id, Grant.resource_id == resources.PORTAL)
    query = theirs.where(named).order_by(Grant.created_at)
    if grants := db.scalars(query.with_for_update() if lock else query).all():
        return grants
    raise NotFoundError("that app is not connected to your account. Check who is signed in, or connect it again")


def describe(db: Session, user: User, which: Which) -> PortalApp:
    parents = _require_grants(db, user, which)
    held: dict[str, set[str]] = {}
    for grant in portal_members.grants_of(db, [parent.id for parent in parents]):
        held.setdefault(grant.resource_id, set()).update(grant.scopes)
    for parent in parents:
        for member_id, scopes in (parent.awaited_members or {}).items():
            held.setdefault(member_id, set()).update(scopes)
    offers = member_offers.describe(db, parents[-1])
    servers = []
    ticked_scopes = []
    held_scopes = []
    for judged in (offer.judged for offer in offers):
        member = judged.member
        names = held.get(member.id, member_offers.default_scopes(judged))
        ticked_scopes += [f"{member.short_name} {name}" for name in names]
        if member.id in held:
            servers.append(str(member.short_name))
            held_scopes += [f"{member.short_name} {name}" for name in names]
    client = parents[-1].client
    read_only = all(parent.read_only for parent in parents)
    ticks = Ticks(servers, ticked_scopes)
    return PortalApp(client, lookup.label(client), len(parents), read_only, offers, ticks, held_scopes)


def change(db: Session, user: User, which: Which, ticks: Ticks, shown_ids: Collection[str]) -> None:
    """Only the members that the page showed can change. Each sign-in gets those that it is entitled to."""
    hold_off_revocations(db)
    for parent in _require_grants(db, user, which, lock=True):
        portal_members.choose(db, parent, member_offers.chosen(db, parent, ticks), shown_ids)
