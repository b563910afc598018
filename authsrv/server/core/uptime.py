"""When the server was down. A client that could not retry is not late, so that time does not count against it."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Outage

_ALIVE_AT = "alive_at"
_KEPT = 31 * 86400


class Uptime:
    def __init__(self) -> None:
        self.interrupted = True
        """This process has just started, or its last heartbeat failed."""

    def beat(self, db: Session) -> None:
        now = clock.now()
        if gap := self._open_gap(db, now):
            db.add(Outage(began_at=gap[0], ended_at=now, expires_at=now + _KEPT))
        state.put(db, _ALIVE_AT, repr(now))
        db.commit()
        self.interrupted = False

    def since(self, db: Session, then: float) -> float:
        """The seconds since `then` during which some process was serving."""
        now = clock.now()
        gaps = [
            tuple(row) for row in db.execute(select(Outage.began_at, Outage.ended_at).where(Outage.ended_at > then))
        ]
        if gap := self._open_gap(db, now):
            gaps.append(gap)
        up = 0.0
        reached = then
        for began, ended in sorted(gaps):
            up += max(0, began - reached)
            reached = max(reached, ended)
        return up + max(0, now - reached)

    def _open_gap(self, db: Session, now: float) -> tuple[float, float] | None:
        alive_at = state.get(db, _ALIVE_AT) if self.interrupted else None
        return (float(alive_at), now) if alive_at else None
