"""The time by which background jobs delete rows and rotate keys. A clock that jumps ahead must destroy nothing."""

import json
import logging
from dataclasses import astuple

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clock import Jump, SteadyClock
from authsrv.protocol import text
from authsrv.server.core.db import state

log = logging.getLogger(__name__)

_DOUBTED = "doubted_clock_jump"
_WORTH_LOGGING_AT_START = 3000


class JobClock:
    """A steady clock that goes on across restarts.

    A wrong clock at start-up cannot be told from time spent stopped, so both count as a jump.
    """

    def __init__(self, db: Session) -> None:
        swept_to = state.get(db, state.SWEPT_TO)
        doubted = state.get(db, _DOUBTED)
        self._steady = SteadyClock(
            float(swept_to) if swept_to else None, Jump(*json.loads(doubted)) if doubted else None
        )
        self._behind_by = clock.now() - self._steady.read()
        if self._behind_by > _WORTH_LOGGING_AT_START:
            _warn(f"The clock is {text.describe_duration(self._behind_by)} past this database's last sweep.")

    def now(self) -> float:
        steady = self._steady.read()
        behind_by = clock.now() - steady
        jump = behind_by - self._behind_by
        if jump > SteadyClock.SMALLEST_JUMP:
            _warn(f"The clock jumped {text.describe_duration(jump)} ahead.")
        self._behind_by = behind_by
        return steady

    def save(self, db: Session) -> None:
        """A server that is restarted often can then still accept a jump. The sweeper saves the time itself."""
        doubted = self._steady.doubted
        state.put(db, _DOUBTED, json.dumps(astuple(doubted)) if doubted else "")


def _warn(finding: str) -> None:
    log.warning(
        "%s In case it is wrong, sweeps and key rotation keep the earlier time until it has held for %s.",
        finding,
        text.describe_duration(SteadyClock.ACCEPTED_AFTER),
    )
