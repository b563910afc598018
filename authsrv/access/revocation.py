"""Ending grants and tokens. Access tokens are checked offline, so each ending also goes on a list."""

import math
import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, and_, insert, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db import state
from authsrv.core.db.locks import hold_off_new_grants
from authsrv.core.db.models import Grant, Revocation
from authsrv.core.instance import Instance
from authsrv.core.records import events
from authsrv.protocol import jwt, secret

PAGE = 1000
EPOCH = "revocation_epoch"
_POSITION = "revocation_position"
# A guard's clock may be behind ours by its leeway, and it then allows that leeway again.
_KEPT_PAST_EXPIRY = 2 * jwt.LEEWAY


def live() -> ColumnElement[bool]:
    return and_(Grant.revoked_at.is_(None), Grant.expires_at > clock.now())


def is_live(grant: Grant) -> bool:
    return grant.revoked_at is None and grant.expires_at > clock.now()


def revoke_grants(db: Session, actor: str, why: str, *which: ColumnElement[bool]) -> list[Grant]:
    hold_off_new_grants(db)
    return end(db, actor, why, db.scalars(select(Grant).where(live(), *which)).all())


def end(db: Session, actor: str, why: str, grants: Sequence[Grant]) -> list[Grant]:
    now = clock.now()
    ended = [grant for grant in _locked(db, grants) if grant.revoked_at is None]
    for grant in ended:
        grant.revoked_at, grant.revoked_why, grant.expires_at = now, why, now
        grant.standing = None
        facts = {"user": grant.user_name, "client": grant.client_id, "resource": grant.resource.url}
        events.audit(db, actor, "grant.revoke", grant.id, why=why, **facts)
    exchanged = end_exchanged(db, actor, ended)
    publish(db, [(grant.public_id, grant.tokens_expire_at) for grant in ended])
    return ended + exchanged


def end_exchanged(db: Session, actor: str, parents: Sequence[Grant]) -> list[Grant]:
    """What was got in exchange for these grants' tokens. The parents are locked, so no more can be made."""
    ids, children = [grant.id for grant in parents], list[Grant]()
    for start in range(0, len(ids), 500):
        children += db.scalars(select(Grant).where(live(), Grant.parent_id.in_(ids[start : start + 500])))
    return end(db, actor, "the token that it was exchanged for ended", children) if children else []


def revoke_token(db: Session, actor: str, grant: Grant, claims: jwt.Claims) -> None:
    end_exchanged(db, actor, _locked(db, [grant]))
    publish(db, [(claims["jti"], claims["exp"])])
    events.audit(db, actor, "token.revoke", grant.id)


def renew_tokens(db: Session, grants: Sequence[Grant]) -> None:
    """End the grants' access tokens, which say something that is no longer true. Their clients simply refresh."""
    grants = _locked(db, grants)
    end_exchanged(db, events.SERVER, grants)
    publish(db, [(grant.public_id, grant.tokens_expire_at) for grant in grants])
    for grant in grants:
        grant.public_id = secret.new_id()


def renew_tokens_of(db: Session, *which: ColumnElement[bool]) -> None:
    hold_off_new_grants(db)
    renew_tokens(db, db.scalars(select(Grant).where(live(), *which)).all())


def _locked(db: Session, grants: Sequence[Grant]) -> list[Grant]:
    """A refresh that is under way finishes first, so that the list's entry outlasts its token too."""
    db.flush()
    ids, locked = sorted(grant.id for grant in grants), list[Grant]()
    for start in range(0, len(ids), 500):
        some = select(Grant).where(Grant.id.in_(ids[start : start + 500])).order_by(Grant.id)
        locked += db.scalars(some.with_for_update().execution_options(populate_existing=True))
    return locked


def publish(db: Session, revoked: Sequence[tuple[str, float]]) -> None:
    """List ids, each with the time at which the last token that it covers expires. It locks, so it comes last."""
    entries = [(revoked_id, last + _KEPT_PAST_EXPIRY) for revoked_id, last in revoked]
    entries = [entry for entry in entries if entry[1] > clock.now()]
    if entries:
        first = state.advance(db, _POSITION, len(entries)) - len(entries) + 1
        rows = [
            {"position": position, "revoked_id": revoked_id, "expires_at": expires_at}
            for position, (revoked_id, expires_at) in enumerate(entries, first)
        ]
        db.execute(insert(Revocation), rows)


def is_listed(db: Session, *ids: str) -> bool:
    return db.scalar(select(Revocation.position).where(Revocation.revoked_id.in_(ids)).limit(1)) is not None


def page(db: Session, instance: Instance, cursor: str) -> dict[str, Any]:
    """The entries after the cursor. Positions are taken under a lock, so none appears behind a cursor later."""
    epoch = instance.keys.mac("revocation epoch", state.get(db, EPOCH) or "")[:8]
    head = int(state.get(db, _POSITION) or 0)
    sent_epoch, _, sent = cursor.partition(".")
    # A cursor from another database, or from before a restore, gets the whole list.
    known = sent_epoch == epoch and re.fullmatch("[0-9]{1,18}", sent) and int(sent) <= head
    newer = select(Revocation).where(Revocation.position.between((int(sent) if known else 0) + 1, head))
    entries = db.scalars(newer.order_by(Revocation.position).limit(PAGE)).all()
    more = len(entries) == PAGE
    return {
        "revoked": [{"id": entry.revoked_id, "expires_at": math.ceil(entry.expires_at)} for entry in entries],
        "cursor": f"{epoch}.{entries[-1].position if more else head}",
        "more": more,
    }
