"""Changing which of the portal's members an app may use, without connecting it again."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server import resources
from authsrv.server.access import portal_members, revocation
from authsrv.server.access.portal_members import Choices
from authsrv.server.clients import lookup
from authsrv.server.core.db.locks import hold_off_revocations
from authsrv.server.core.db.models import Client, Grant, Resource, SignIn, User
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
    held: Ticks
    """What any of its sign-ins has."""
    read_only_members: set[str]
    """The ids of those at which every sign-in has only tools that read."""

    def first_ticks(self, wanted_name: str | None, wanted_scopes: Sequence[str]) -> Ticks:
        """What it has, and what a link asks for. Any other member has its usual scopes ready."""
        servers = list(self.held.servers)
        scopes = list(self.held.scopes)
        for judged in (offer.judged for offer in self.offers):
            names = [] if judged.member.id in servers else member_offers.default_scopes(judged)
            if judged.member.short_name == wanted_name:
                servers.append(judged.member.id)
                names = [*names, *wanted_scopes]
            scopes += [f"{judged.member.id} {name}" for name in names]
        return Ticks(servers, scopes)


def _require_grants(db: Session, user: User, which: Which, *, lock: bool = False) -> Sequence[Grant]:
    """The newest comes last."""
    named = Grant.id == which.grant_id if which.grant_id else Grant.client_id == which.client_id
    theirs = select(Grant).where(revocation.live(), Grant.user_id == user.id, Grant.resource_id == resources.PORTAL)
    query = theirs.where(named).order_by(Grant.created_at)
    if grants := db.scalars(query.with_for_update() if lock else query).all():
        return grants
    raise NotFoundError("that app is not connected to your account. Check who is signed in, or connect it again")


def _held_by(db: Session, parent: Grant) -> dict[str, Sequence[str]]:
    """The scopes at each member that it has or waits for."""
    granted = {grant.resource_id: grant.scopes for grant in portal_members.grants_of(db, [parent.id])}
    return {**(parent.awaited_members or {}), **granted}


def _offers(db: Session, parents: Sequence[Grant]) -> list[MemberOffer]:
    """A member can be ticked if any of the sign-ins could have it."""
    one_of_each_kind = {
        (parent.redirect_uri, bool(parent.sign_in and parent.sign_in.is_strong)): parent for parent in parents
    }
    best: dict[str, MemberOffer] = {}
    for parent in one_of_each_kind.values():
        for offer in member_offers.describe(db, parent):
            if offer.judged.can_be_ticked or offer.judged.member.id not in best:
                best[offer.judged.member.id] = offer
    return sorted(best.values(), key=lambda offer: str(offer.judged.member.short_name))


def describe(db: Session, user: User, which: Which) -> PortalApp:
    parents = _require_grants(db, user, which)
    of_each = [_held_by(db, parent) for parent in parents]
    held = Ticks(
        sorted({member_id for scopes in of_each for member_id in scopes}),
        sorted({f"{member_id} {name}" for scopes in of_each for member_id in scopes for name in scopes[member_id]}),
    )
    grants = portal_members.grants_of(db, [parent.id for parent in parents])
    writable = {grant.resource_id for grant in grants if not grant.read_only}
    return PortalApp(
        client=parents[-1].client,
        label=lookup.label(parents[-1].client),
        sign_ins=len(parents),
        read_only=all(parent.read_only for parent in parents),
        offers=_offers(db, parents),
        held=held,
        read_only_members={grant.resource_id for grant in grants} - writable,
    )


def change(db: Session, user: User, sign_in: SignIn | None, which: Which, before: Ticks, after: Ticks) -> None:
    """Only what the user has changed on the page changes. `sign_in` is that of the browser which saves it."""
    hold_off_revocations(db)
    parents = _require_grants(db, user, which, lock=True)
    offered = [offer.judged for offer in _offers(db, parents)]
    chosen = member_offers.chosen(offered, after)
    unticked = set(before.servers) - set(after.servers)
    for judged in offered:
        member = judged.member
        is_wider = member.id not in before.servers or after.scopes_of(member.id) - before.scopes_of(member.id)
        if member.id in chosen and is_wider:
            _require_strong_enough(db, parents[-1], member, sign_in)
    for parent in parents:
        choices = _changed_choices(_held_by(db, parent), before, chosen)
        portal_members.choose(db, parent, choices, touched={*choices, *unticked})


def _require_strong_enough(db: Session, parent: Grant, member: Resource, sign_in: SignIn | None) -> None:
    """A direct consent in this browser would have asked for a second factor."""
    as_if_now = portal_members.Proposal(parent.user_id, parent.client_id, parent.redirect_uri, sign_in)
    if portal_members.judge(db, as_if_now, member, list(member.scopes)).needs_second_factor:
        name = member.name or member.short_name
        raise InputError(f"{name} needs a passkey or a second factor. Sign in again with one, and then save this.")


def _changed_choices(held: Choices, before: Ticks, chosen: Choices) -> Choices:
    """For one sign-in: the members that are newly ticked, and those of its own whose scopes the user has changed."""
    choices = {}
    for member_id, scopes in chosen.items():
        shown = before.scopes_of(member_id)
        if member_id not in before.servers:
            choices[member_id] = scopes
        elif member_id in held and shown != set(scopes):
            choices[member_id] = [name for name in scopes if name in held[member_id] or name not in shown]
    return choices
