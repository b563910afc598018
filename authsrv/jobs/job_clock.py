"""The time by which background jobs delete rows and rotate keys. A clock that jumps ahead must destroy nothing."""

import logging

from sqlalchemy.orm import Session

from authsrv.clock import SteadyClock
from authsrv.core.db import state
from authsrv.protocol import text

log = logging.getLogger(__name__)


class JobClock:
    def __init__(self, db: Session) -> None:
        swept_to = state.get(db, state.SWEPT_TO)
        # A wrong clock at start-up cannot be told from time spent stopped, so both count as a jump.
        self._since_last_sweep = SteadyClock(float(swept_to) if swept_to else None)
        self._since_start = SteadyClock()
        self.now()
        if self._since_last_sweep.behind_by > 3600:
            log.warning(
                "The clock is %s past this database's last sweep. In case it is wrong, sweeps and key rotation "
                "keep the earlier time for %s.",
                text.describe_duration(self._since_last_sweep.behind_by),
                text.describe_duration(SteadyClock.ACCEPTED_AFTER),
            )

    def now(self) -> float:
        return self._since_last_sweep.read()

    def has_jumped(self) -> bool:
        """Whether the clock jumped ahead while this process ran, and is still in doubt. A new jump is logged."""
        before = self._since_start.behind_by
        self._since_start.read()
        jump = self._since_start.behind_by
        if jump > before + SteadyClock.SMALLEST_JUMP:
            log.warning(
                "The clock jumped %s ahead. Sweeps, key rotation and the removal of expired rules wait until it is "
                "set back, or has held for %s.",
                text.describe_duration(jump),
                text.describe_duration(SteadyClock.ACCEPTED_AFTER),
            )
        return jump > 0
