"""The list of revoked ids that guards poll at /revocations."""

import math
import re
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.core.db import state
from authsrv.core.db.models import Revocation
from authsrv.core.instance import Instance

PAGE = 1000


def page(db: Session, instance: Instance, cursor: str) -> dict[str, Any]:
    """The entries after the cursor. Positions are taken under a lock, so none ever appears behind a cursor."""
    epoch = instance.keys.mac("revocation epoch", state.get(db, revocation.EPOCH) or "")[:8]
    newest = int(state.get(db, revocation.POSITION) or 0)
    unseen = select(Revocation).where(Revocation.position.between(_position(cursor, epoch, newest) + 1, newest))
    entries = db.scalars(unseen.order_by(Revocation.position).limit(PAGE)).all()
    more = len(entries) == PAGE
    return {
        "revoked": [{"id": entry.revoked_id, "expires_at": math.ceil(entry.expires_at)} for entry in entries],
        "cursor": f"{epoch}.{entries[-1].position if more else newest}",
        "more": more,
    }


def _position(cursor: str, epoch: str, newest: int) -> int:
    """A cursor from another database, or from before a restore, starts again at the beginning."""
    cursor_epoch, _, position = cursor.partition(".")
    if cursor_epoch == epoch and re.fullmatch("[0-9]{1,18}", position) and int(position) <= newest:
        return int(position)
    return 0
