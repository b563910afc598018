"""Ending grants and revoking access tokens, with a few statements for any number of grants.

Guards check access tokens offline, so whatever is revoked also goes on a list that they poll. A token names its grant
by the grant's `public_id`, and listing that id revokes all of the grant's current tokens.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Row, and_, case, func, insert, null, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.oauth import jwt
from authsrv.server.access import grant_kinds
from authsrv.server.core.db import state, statements
from authsrv.server.core.db.locks import hold_off_new_grants
from authsrv.server.core.db.models import Grant, Resource, Revocation, User
from authsrv.server.core.db.statements import among, joined_to
from authsrv.server.core.records import events

T = TypeVar("T")

EPOCH = "revocation_epoch"
"""In the state table. A restore changes it, which makes guards read the whole list again."""
MANY_GRANTS = 1000
"""Past this many, one audit entry with the counts stands for all of them."""
REVOCABLE_PAST_EXPIRY = 2 * jwt.LEEWAY + jwt.OVERTIME
"""How long after its expiry a token may still be in use. A guard's clock may be behind ours by its leeway, it allows
that leeway again, and then it lets a call that is under way go on."""


@dataclass(frozen=True)
class Narrowing:
    scopes: tuple[str, ...]
    asked_scopes: tuple[str, ...]
    """It includes the lost scopes, so that a client which repeats them at refresh is not refused."""


@dataclass
class RevocationPlan:
    """What is to happen to which grants, by id. A preview shows a plan, and `carry_out` makes it so."""

    ended: dict[str, str] = field(default_factory=dict)
    """With the reason why each ends."""
    narrowed: dict[str, Narrowing] = field(default_factory=dict)
    renewed: set[str] = field(default_factory=set)
    """These go on unchanged, but their current tokens are revoked. Their clients simply ask for new ones."""
    outdated: set[str] = field(default_factory=set)
    """Those of `renewed` whose tokens only have claims that are out of date. A call that is under way may finish."""
    joined_a_group: set[str] = field(default_factory=set)
    """These keep their tokens, which lack a group of their user's. They are renewed if a tool rule comes to name it."""
    users_cut_off: set[str] = field(default_factory=set)

    def end(self, grant_id: str, user_id: str | None, why: str) -> None:
        self.ended.setdefault(grant_id, why)
        self.narrowed.pop(grant_id, None)
        self.renewed.discard(grant_id)
        self.outdated.discard(grant_id)
        if user_id:
            self.users_cut_off.add(user_id)

    def end_matching(self, db: Session, why: str, *which: ColumnElement[bool]) -> None:
        matching = select(Grant.id, Grant.user_id).where(live(), *which)
        for grant_id, user_id in db.connection().execute(matching).all():
            self.end(grant_id, user_id, why)

    def end_exchanged(self, db: Session, parent_ids: Collection[str], *, lock: bool = False) -> None:
        """End the grants that were got in exchange for these grants' tokens, at any depth.

        The grant of a portal's member ends only with its parent. Otherwise it loses just its tokens.

        Without the grant lock, pass `lock`: an exchange locks its parent, so locking each level keeps out new ones.
        """
        while parent_ids:
            if lock:
                _lock(db, parent_ids)
            children = _children(db, set(parent_ids))
            for child in children:
                if child.kind != grant_kinds.PORTAL_MEMBER.name:
                    self.end(child.id, child.user_id, "the token that it was exchanged for ended")
                elif child.parent_id in self.ended:
                    self.end(child.id, child.user_id, self.ended[child.parent_id])
                elif child.id not in self.ended and child.id not in self.narrowed:
                    self.renewed.add(child.id)
                    self.outdated.discard(child.id)
            parent_ids = [child.id for child in children]

    def renew_exchanged(self, db: Session) -> None:
        """A token that was got in exchange for an outdated one is outdated too, at any depth."""
        parent_ids = set(self.outdated)
        while parent_ids:
            parent_ids = {child.id for child in _children(db, parent_ids)}
            parent_ids -= self.ended.keys() | self.narrowed.keys() | self.renewed
            self.renewed |= parent_ids
            self.outdated |= parent_ids


def _children(db: Session, parent_ids: set[str]) -> list[Row[str, str | None, str | None, str]]:
    """The live grants that have one of these parents."""
    # With many parents, it is quicker to read all grants that have one.
    which = among(db, Grant.parent_id, parent_ids) if len(parent_ids) <= MANY_GRANTS else Grant.parent_id.is_not(None)
    rows = db.connection().execute(select(Grant.id, Grant.user_id, Grant.parent_id, Grant.kind).where(live(), which))
    return [row for row in rows if row.parent_id in parent_ids]


def live() -> ColumnElement[bool]:
    return and_(Grant.revoked_at.is_(None), Grant.expires_at > clock.now())


def revoke_grants(db: Session, actor: str, why: str, *which: ColumnElement[bool]) -> int:
    """End every grant that matches, and return how many ended. An admin's action uses `Change.revoke` instead."""
    hold_off_new_grants(db)
    plan = RevocationPlan()
    plan.end_matching(db, why, *which)
    plan.end_exchanged(db, list(plan.ended))
    carry_out(db, actor, plan)
    return len(plan.ended)


def revoke_grant(db: Session, actor: str, why: str, grant_id: str) -> None:
    """End one grant. It does not take the grant lock, so the caller may already hold the grant's row."""
    _lock(db, [grant_id])
    plan = RevocationPlan()
    plan.end_matching(db, why, Grant.id == grant_id)
    plan.end_exchanged(db, [grant_id], lock=True)
    carry_out(db, actor, plan)


def make_read_only(db: Session, actor: str, grant_ids: Collection[str]) -> None:
    """Limit these grants to tools that read. Their tokens end, and so does whatever was got in exchange for those."""
    _lock(db, grant_ids)
    plan = RevocationPlan(renewed=set(grant_ids))
    plan.end_exchanged(db, grant_ids, lock=True)
    db.connection().execute(update(Grant).where(among(db, Grant.id, plan.renewed)).values(read_only=True))
    carry_out(db, actor, plan)


def revoke_token(db: Session, actor: str, grant_id: str, resource_key: str, claims: jwt.Claims) -> None:
    """Revoke one access token, and end whatever was got in exchange for any token of its grant."""
    plan = RevocationPlan()
    plan.end_exchanged(db, [grant_id], lock=True)
    carry_out(db, actor, plan)
    was_exchanged = "act" in claims
    publish(db, claims["jti"], claims["exp"], None if was_exchanged else resource_key)
    events.audit(db, actor, "token.revoke", grant_id)


def carry_out(db: Session, actor: str, plan: RevocationPlan) -> None:
    now = clock.now()
    connection = db.connection()
    # Moving `expires_at` lets the sweeper delete the row sooner. It is indexed, which makes that too slow for many.
    sweep_soon = {"expires_at": now} if len(plan.ended) <= MANY_GRANTS else {}
    for why, ids in _ids_by_value(plan.ended).items():
        ending = update(Grant).where(joined_to(db, Grant.id, ids), Grant.revoked_at.is_(None))
        connection.execute(ending.values(revoked_at=now, revoked_why=why, **sweep_soon))
    for narrowing, ids in _ids_by_value(plan.narrowed).items():
        changing = update(Grant).where(joined_to(db, Grant.id, ids))
        connection.execute(changing.values(scopes=narrowing.scopes, asked_scopes=narrowing.asked_scopes))
    if plan.joined_a_group:
        connection.execute(
            update(Grant).where(joined_to(db, Grant.id, plan.joined_a_group)).values(joined_group_at=now)
        )
    _lock(db, plan.renewed)
    # Every row is now locked, so any refresh under way has finished, and the list's entry outlasts its token too.
    # These grants go on under a new id, but their tokens end outright, and so do their calls.
    without_tokens = [*plan.narrowed, *(plan.renewed - plan.outdated)]
    _publish_grants(db, [*plan.ended, *without_tokens], renewed_as=null())
    if without_tokens:
        renewing = update(Grant).where(joined_to(db, Grant.id, without_tokens))
        connection.execute(renewing.values(public_id=statements.new_id(db), tokens_expire_at=0))
    _renew_outdated(db, plan.outdated, now)
    _audit(db, actor, plan)


def _renew_outdated(db: Session, grant_ids: Collection[str], now: float) -> None:
    """List each grant's old id with its new one. A guard follows that link for a call that it lets finish.

    The grant is left as if a token had just expired under its new id, so that a later revocation lists that id too.
    """
    if not grant_ids:
        return
    _publish_grants(db, grant_ids, renewed_as=statements.new_id(db))
    listed_id = select(Revocation.renewed_as).where(Revocation.revoked_id == Grant.public_id).limit(1)
    renewing = update(Grant).where(joined_to(db, Grant.id, grant_ids))
    db.connection().execute(
        renewing.values(
            public_id=func.coalesce(listed_id.scalar_subquery(), statements.new_id(db)),
            tokens_expire_at=case((Grant.tokens_expire_at > now, now), else_=Grant.tokens_expire_at),
        )
    )


def _ids_by_value(values: dict[str, T]) -> dict[T, list[str]]:
    grouped: dict[T, list[str]] = {}
    for grant_id, value in values.items():
        grouped.setdefault(value, []).append(grant_id)
    return grouped


def _lock(db: Session, grant_ids: Collection[str]) -> None:
    if grant_ids:
        parents_first = (Grant.parent_id.is_not(None), Grant.id)
        locked = select(Grant.id).where(among(db, Grant.id, grant_ids)).order_by(*parents_first).with_for_update()
        db.connection().execute(select(func.count()).select_from(locked.subquery()))


def _audit(db: Session, actor: str, plan: RevocationPlan) -> None:
    ids = [*plan.ended, *plan.narrowed]
    if len(ids) > MANY_GRANTS:
        events.audit(
            db,
            actor,
            "grant.revoke" if plan.ended else "grant.narrow",
            f"{len(ids):,} grants",
            ended=len(plan.ended),
            narrowed=len(plan.narrowed),
            users=len(plan.users_cut_off),
            why=dict(Counter(plan.ended.values())),
        )
        return
    if not ids:
        return
    parties = select(Grant.id, User.name, Grant.client_id, Resource.url).join(Grant.resource).outerjoin(Grant.user)
    for grant_id, user, client_id, resource in db.execute(parties.where(among(db, Grant.id, ids))).all():
        if why := plan.ended.get(grant_id):
            events.audit(db, actor, "grant.revoke", grant_id, why=why, user=user, client=client_id, resource=resource)
        else:
            events.audit(db, actor, "grant.narrow", grant_id, user=user, scopes=plan.narrowed[grant_id].scopes)


def _publish_grants(db: Session, grant_ids: Collection[str], renewed_as: ColumnElement[Any]) -> None:
    """List the grants' public ids. Those with no token in use are left out, and their positions stay unused."""
    if not grant_ids:
        return
    last_used_position = state.advance(db, state.REVOCATION_POSITION, len(grant_ids)) - len(grant_ids)
    listed_until = Grant.tokens_expire_at + REVOCABLE_PAST_EXPIRY
    columns = {
        "position": func.row_number().over() + last_used_position,
        "revoked_id": Grant.public_id,
        "expires_at": listed_until,
        # The guard that made an exchange, or the portal, keeps the token, so it must hear of that token's end too.
        "resource_key": case((Grant.parent_id.is_(None), Resource.key)),
        "renewed_as": renewed_as,
    }
    entries = select(*columns.values()).where(
        joined_to(db, Grant.id, grant_ids), Resource.id == Grant.resource_id, listed_until > _surely_past(db)
    )
    db.connection().execute(insert(Revocation).from_select(list(columns), entries))


def publish(db: Session, revoked_id: str, last_token_expires_at: float, resource_key: str | None = None) -> None:
    """List the id of one token or signing key. This locks the list until commit, so take other locks first."""
    listed_until = last_token_expires_at + REVOCABLE_PAST_EXPIRY
    if listed_until > _surely_past(db):
        position = state.advance(db, state.REVOCATION_POSITION)
        db.execute(
            insert(Revocation).values(
                position=position, revoked_id=revoked_id, expires_at=listed_until, resource_key=resource_key
            )
        )


def _surely_past(db: Session) -> float:
    """A time that has really passed, even if the clock has just jumped ahead."""
    return min(clock.now(), float(state.get(db, state.SWEPT_TO) or math.inf))


def is_listed(db: Session, revoked_id: str) -> bool:
    return db.scalar(select(Revocation.position).where(Revocation.revoked_id == revoked_id).limit(1)) is not None
