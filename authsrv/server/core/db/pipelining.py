"""Running a batch of jobs on PostgreSQL with the round trips of one.

Each job runs as a greenlet until it needs a statement's result. The statements of all jobs are then sent together, and
each job goes on with its own rows. What the jobs write is sent last, and only for those that have succeeded.

The batch takes only the easy case. A job that needs the ORM, or would wait for a lock, is dropped with nothing
written, and is answered with ALONE. It must then be run in a transaction of its own.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import psycopg
from greenlet import getcurrent, greenlet
from sqlalchemy import Dialect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from authsrv.server.core.db import prepared
from authsrv.server.core.db.batching import ALONE, Job
from authsrv.server.core.db.prepared import Row


@dataclass(frozen=True)
class _Query:
    sql: str
    parameters: dict[str, Any]
    locks: bool = False

    @property
    def key(self) -> tuple[object, ...]:
        """Jobs that ask the same share the answer. Within one batch, it is the same time for all."""
        return self.sql, *(value for name, value in self.parameters.items() if name != "now")


class _StandIn(prepared.Pipelined):
    """What a job gets in place of a session."""

    def __init__(self, dialect: Dialect) -> None:
        self.writes: list[_Query] = []
        self._dialect = dialect
        self._batch = getcurrent()

    def run(self, statement: Any, parameters: dict[str, object]) -> list[Row]:
        sql, constants, _ = prepared.compile_once(statement, self._dialect)
        if statement.is_select:
            locks = sql.endswith("FOR UPDATE")
            query = _Query(f"{sql} SKIP LOCKED" if locks else sql, constants | parameters, locks)
            return cast(list[Row], self._batch.switch(query))
        if not statement.is_update or statement.exported_columns:  # The job would need its result.
            raise _LeavingError
        self.writes.append(_Query(sql, constants | parameters))
        return []

    def __getattr__(self, name: str) -> NoReturn:
        raise _LeavingError


class _LeavingError(BaseException):
    """No job catches this."""


@dataclass
class _RunningJob:
    stand_in: _StandIn
    greenlet: greenlet
    state: Any = field(init=False)
    """The query that it waits for, and in the end its result."""


def run_each(db: Session, jobs: list[Job]) -> list[Any]:
    """Return each job's result, its exception or ALONE. A job must not read back what it has written."""
    running = [_start(job, db.get_bind().dialect) for job in jobs]
    locked_rows: set[Row] = set()
    try:
        while waiting := [job for job in running if isinstance(job.state, _Query)]:
            rows_by_key = _send(db, list({job.state.key: job.state for job in waiting}.values()))
            for job in waiting:
                _resume(job, rows_by_key[job.state.key], locked_rows)
        _send(db, [write for job in running if job.state is not ALONE for write in job.stand_in.writes])
    except psycopg.OperationalError as error:
        raise DBAPIError.instance(None, None, error, psycopg.Error) from None
    except psycopg.Error:  # It may be the fault of one job's input.
        db.rollback()
        return [ALONE] * len(jobs)
    finally:
        for job in running:
            job.greenlet.throw()  # This ends it, unless it has ended.
    return [job.state for job in running]


def _start(job: Job, dialect: Dialect) -> _RunningJob:
    stand_in = _StandIn(dialect)

    def run() -> Any:
        try:
            return job(cast(Session, stand_in))
        except _LeavingError:
            return ALONE
        except Exception as error:
            stand_in.writes.clear()
            return ALONE if getattr(error, "commit", False) else error

    running = _RunningJob(stand_in, greenlet(run))
    running.state = running.greenlet.switch()
    return running


def _resume(job: _RunningJob, rows: list[Row], locked_rows: set[Row]) -> None:
    if job.state.locks:
        # With no rows, another transaction may hold them. And a lock does not keep out the other jobs of this one.
        if not rows or not locked_rows.isdisjoint(rows):
            job.state = ALONE
            return
        locked_rows.update(rows)
    job.state = job.greenlet.switch(rows)


def _send(db: Session, queries: list[_Query]) -> dict[tuple[object, ...], list[Row]]:
    if not queries:
        return {}
    connection: Any = db.connection().connection.driver_connection
    with connection.pipeline():
        cursors = [connection.execute(query.sql, query.parameters) for query in queries]
    answered = zip(queries, cursors, strict=True)
    return {query.key: cursor.fetchall() for query, cursor in answered if cursor.pgresult.nfields}
