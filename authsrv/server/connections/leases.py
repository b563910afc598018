"""Letting one process, of any number of replicas, do a slow job at a service while the others wait."""

from dataclasses import dataclass

from authsrv import clock
from authsrv.outbound import fetch
from authsrv.server.core.db.models import Connection, Service


@dataclass(frozen=True)
class Lease:
    """It is a column with the time at which it runs out, so a holder that dies frees it. Lock the row to use it."""

    column: str
    seconds: float

    def seconds_left(self, row: Service | Connection) -> float:
        held_until: float = getattr(row, self.column)
        return held_until - clock.now()

    def take(self, row: Service | Connection) -> bool:
        """Return False if another holds it. It is ours once the transaction commits."""
        if self.seconds_left(row) > 0:
            return False
        setattr(row, self.column, clock.now() + self.seconds)
        return True

    def release(self, row: Service | Connection, after: float = 0) -> None:
        """With `after`, nobody can take it for that many seconds."""
        setattr(row, self.column, clock.now() + after if after else 0)


REGISTERING = Lease("registering_until", 20)
"""Of a service: to register there again."""
REFRESHING = Lease("refreshing_until", fetch.SPENDING_DEADLINE + 60)
"""Of a connection. It outlasts the request, since a second refresh with the same token may lose the connection."""
