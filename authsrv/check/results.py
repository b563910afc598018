"""Defining a check, and turning its outcome into a result."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from authsrv.protocol import text

Level = Literal["MUST", "SHOULD"]
Status = Literal["passed", "failed", "skipped"]
Run = TypeVar("Run", bound=Callable[[Any], Any])


class FailedError(Exception):
    """The check failed. A `remedy` replaces the check's default one."""

    def __init__(self, detail: str, remedy: str = "") -> None:
        super().__init__(detail)
        self.remedy = remedy


class BlockedError(Exception):
    """An earlier failure keeps the check from running."""


class DoesNotApplyError(Exception):
    """The check tests something that this server does not use, so it is left out of the score."""


def require(condition: object, detail: object, remedy: str = "") -> None:
    """Fail the check, with `detail` as its finding, unless the condition is true."""
    if not condition:
        raise FailedError(str(detail), remedy)


def skip_unless(condition: object, what: str) -> None:
    """Skip the check, saying that it needs `what`, unless the condition is true."""
    if not condition:
        raise BlockedError(f"needs {what}")


@dataclass(frozen=True)
class Result:
    name: str
    level: Level
    source: str
    status: Status
    detail: str
    remedy: str
    applies: bool = True
    """False for a check that is left out of the score."""


@dataclass(frozen=True)
class Check:
    name: str
    level: Level
    source: str
    remedy: str
    run: Callable[[Any], Any]
    """A plain or async function that raises one of the errors above, or passes and may return a detail to show."""

    async def result(self, subject: Any) -> Result:
        try:
            detail = self.run(subject)
            if inspect.isawaitable(detail):
                detail = await detail
        except FailedError as error:
            return self._result("failed", str(error), remedy=error.remedy)
        except BlockedError as error:
            return self._result("skipped", str(error))
        except DoesNotApplyError as error:
            return self._result("skipped", str(error), applies=False)
        return self._result("passed", detail or "")

    def _result(self, status: Status, detail: str, *, remedy: str = "", applies: bool = True) -> Result:
        # Both texts may quote the server under test, and are shown on a terminal.
        detail = text.clean(detail, 600)
        remedy = text.clean(remedy, 600) or self.remedy
        return Result(self.name, self.level, self.source, status, detail, remedy, applies)


class Checks(list[Check]):
    def add(self, level: Level, source: str, remedy: str) -> Callable[[Run], Run]:
        """Return a decorator that adds a function as a check. The function's name, with dashes, names the check."""

        def register(run: Run) -> Run:
            self.append(Check(run.__name__.replace("_", "-"), level, source, remedy, run))
            return run

        return register
