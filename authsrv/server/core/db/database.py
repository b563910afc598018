"""Transactions. Async code hands a synchronous function to a database thread, which runs it in one transaction."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, text
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.server.core.db import engine, prepared, versions
from authsrv.server.core.db.batching import ALONE, Batcher, Job, JobFailedError
from authsrv.server.core.db.watchdog import Watchdog

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 4
_DEADLOCK_SQLSTATE = "40P01"
_READ_ONLY_SQLSTATE = "25006"
_TRIES_ON_DEADLOCK = 3
_SAVEPOINT = text("SAVEPOINT job")
_ROLL_BACK_TO_SAVEPOINT = text("ROLLBACK TO job")
_RELEASE_SAVEPOINT = text("RELEASE job")


@dataclass(eq=False)
class FetchFirst(Exception):
    """Leave the transaction, await `fetch`, and run the same function again in a new transaction.

    No transaction may wait on the network, so this is how one asks for something from outside. Whoever raises it must
    make sure that it is not raised for ever.
    """

    fetch: Callable[[], Awaitable[object]]
    commit: bool = False
    """Keep what the transaction has written so far."""

    async def run(self) -> None:
        await self.fetch()


class Database:
    def __init__(self, url: URL, session_info: dict[str, object] | None = None) -> None:
        """`session_info` is the `info` of every session."""
        self._session_info = session_info
        self._is_sqlite = url.get_backend_name() == "sqlite"
        self._writer = engine.connect(url, writes=True)
        self._reader = engine.connect(url, writes=False)
        self._write_threads = ThreadPoolExecutor(1 if self._is_sqlite else _THREADS, "db-write")
        self._read_threads = ThreadPoolExecutor(_THREADS, "db-read")
        write_each, read_each = _write_each, _read_each
        if not self._is_sqlite:
            from authsrv.server.core.db import pipelining  # It needs the extra `postgres`.

            write_each = read_each = pipelining.run_each
        self._write_batches = Batcher(lambda jobs: self._write_once(partial(write_each, jobs=jobs)))
        self._read_batches = Batcher(lambda jobs: self._read_once(partial(read_each, jobs=jobs)))
        self.last_write_failed = False
        self.watchdog = None if self._is_sqlite else Watchdog(url, [self._writer, self._reader])

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        """A writing transaction on the calling thread. An exception rolls it back, unless it asks for a commit."""
        with Session(self._writer, expire_on_commit=False, info=self._session_info) as db:
            try:
                yield db
                _commit(db)
            except OperationalError:
                self.last_write_failed = True
                raise
            except DBAPIError as error:
                if getattr(error.orig, "sqlstate", None) != _READ_ONLY_SQLSTATE:
                    raise
                self.last_write_failed = True
                # After a failover, these connections lead to a standby. New ones find the primary.
                db.invalidate()
                self._writer.dispose()
                self._reader.dispose()
                raise OperationalError(None, None, error.orig or error) from None
            except (Refusal, FetchFirst) as interruption:
                if interruption.commit:
                    _commit(db)
                raise
            self.last_write_failed = False

    def write_now(self, work: Callable[[Session], T]) -> T:
        """Run `work` in a transaction on the calling thread, and again if PostgreSQL ends it to break a deadlock."""
        tries_left = _TRIES_ON_DEADLOCK
        while True:
            tries_left -= 1
            try:
                with self.transaction() as db:
                    return work(db)
            except OperationalError as error:
                if not tries_left or getattr(error.orig, "sqlstate", None) != _DEADLOCK_SQLSTATE:
                    raise

    def snapshot(self) -> Session:
        """A reading transaction on the calling thread. It sees one moment, and holds up no writer."""
        return Session(self._reader, info=self._session_info)

    async def write(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` in a transaction of its own. It may be run more than once, so it must have no other effects."""
        return await _with_fetches(self._write_once, lambda db: work(db, *args, **kwargs))

    async def read(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await _with_fetches(self._read_once, lambda db: work(db, *args, **kwargs))

    async def write_together(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `write`, but all who are waiting share one thread hop, one commit and one sync to disk."""
        run = partial(_in_batch_or_alone, self._write_batches, self._write_once)
        return await _with_fetches(run, lambda db: work(db, *args, **kwargs))

    async def read_together(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `read`, but all who are waiting share one thread hop and one new snapshot."""
        run = partial(_in_batch_or_alone, self._read_batches, self._read_once)
        return await _with_fetches(run, lambda db: work(db, *args, **kwargs))

    def close(self) -> None:
        if self.watchdog:
            self.watchdog.close()
        self._write_threads.shutdown()
        self._read_threads.shutdown()
        self._reader.dispose()
        self._writer.dispose()

    def _write_once(self, work: Callable[[Session], T]) -> Awaitable[T]:
        queued_at = clock.ticks()

        def run() -> T:
            # While the database is locked, each queued job would wait in full, long after its client has left.
            if self.last_write_failed and clock.ticks() - queued_at > engine.BUSY_SECONDS:
                raise PoolTimeoutError("the database has been busy for too long")
            return self.write_now(work)

        return self._in_thread(self._write_threads, run)

    def _read_once(self, work: Callable[[Session], T]) -> Awaitable[T]:
        def run() -> T:
            with self.snapshot() as db:
                return work(db)

        return self._in_thread(self._read_threads, run)

    def _in_thread(self, threads: ThreadPoolExecutor, run: Callable[[], T]) -> asyncio.Future[T]:
        def run_unless_frozen() -> T:
            self._refuse_if_frozen()
            return run()

        self._refuse_if_frozen()  # Both now and after the queue: every thread may be waiting to connect.
        return asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, run_unless_frozen)

    def _refuse_if_frozen(self) -> None:
        if self.watchdog and self.watchdog.is_frozen:
            raise PoolTimeoutError("the database does not answer")


def _commit(db: Session) -> None:
    versions.list_outdated(db)
    db.commit()


async def _in_batch_or_alone(batches: Batcher, run_alone: Callable[[Job], Awaitable[Any]], job: Job) -> Any:
    result = await batches.run(job)
    return await run_alone(job) if result is ALONE else result


async def _with_fetches(run: Callable[[Job], Awaitable[Any]], work: Callable[[Session], T]) -> T:
    while True:
        try:
            result: T = await run(work)
            return result
        except FetchFirst as interruption:
            fetch = interruption.fetch
        await fetch()


def _write_each(db: Session, jobs: list[Job]) -> list[Any]:
    """Run each job under a savepoint, so that it commits or rolls back as it would alone."""
    db.connection()  # A failure to begin is not the fault of the first job.
    results = []
    for position, job in enumerate(jobs):
        try:
            results.append(_write_under_savepoint(db, job))
        except Exception as error:
            # A savepoint is not enough here: after a failed flush, SQLAlchemy rolls the whole transaction back.
            raise JobFailedError(position, error) from None
    return results


def _write_under_savepoint(db: Session, job: Job) -> Any:
    prepared.run(db, _SAVEPOINT)
    try:
        result = job(db)
    except (Refusal, FetchFirst) as interruption:
        result = interruption
        if not interruption.commit:
            db.expunge_all()
            prepared.run(db, _ROLL_BACK_TO_SAVEPOINT)
    if db.identity_map or db.new:
        db.flush()
        db.expunge_all()
    prepared.run(db, _RELEASE_SAVEPOINT)
    return result


def _read_each(db: Session, jobs: list[Job]) -> list[Any]:
    results = []
    for job in jobs:
        try:
            results.append(job(db))
        except Exception as error:
            results.append(error)
    return results
