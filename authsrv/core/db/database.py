"""The database: synchronous SQLAlchemy, entered from async code by one thread hop per transaction."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db import engine
from authsrv.protocol.errors import Refusal

P = ParamSpec("P")
T = TypeVar("T")
_THREADS = 4
_TOGETHER = 64
_DEADLOCK = "40P01"


class Database:
    def __init__(self, url: URL) -> None:
        is_sqlite = url.get_backend_name() == "sqlite"
        self._writer, self._reader = engine.connect(url, writes=True), engine.connect(url, writes=False)
        self._last_failed = self._busy = False
        self._together: list[tuple[Callable[[Session], Any], asyncio.Future[Any]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._write_threads = ThreadPoolExecutor(1 if is_sqlite else _THREADS, "db-write")
        self._read_threads = ThreadPoolExecutor(_THREADS, "db-read")

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with Session(self._writer, expire_on_commit=False) as db:
            try:
                yield db
            except OperationalError:
                self._last_failed = True
                raise
            except Refusal as refusal:
                if refusal.commit:
                    db.commit()
                raise
            db.commit()
            self._last_failed = False

    def snapshot(self) -> Session:
        return Session(self._reader)

    async def write(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        queued_at = clock.ticks()

        def run() -> T:
            # Behind a lock, each in the queue would otherwise wait its own full time, long after its client has left.
            if self._last_failed and clock.ticks() - queued_at > engine.BUSY_SECONDS:
                raise PoolTimeoutError("the database has been busy for too long")
            for tries_left in reversed(range(3)):
                try:
                    with self.transaction() as db:
                        result = work(db, *args, **kwargs)
                    break
                except OperationalError as error:
                    if not tries_left or getattr(error.orig, "sqlstate", None) != _DEADLOCK:
                        raise
            return result

        return await _hop(self._write_threads, run)

    async def write_together(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """As `write`, but on SQLite all who wait share one commit and its sync. A refusal rolls nothing back."""
        if self._writer.dialect.name != "sqlite":
            return await self.write(work, *args, **kwargs)
        context, answer = contextvars.copy_context(), asyncio.get_running_loop().create_future()
        self._together.append((lambda db: context.run(work, db, *args, **kwargs), answer))
        if self._committer is None or self._committer.done():
            self._committer = asyncio.create_task(self._commit_together(), context=contextvars.Context())
        result: T = await answer
        return result

    async def _commit_together(self) -> None:
        while self._together:
            await self._let_others_join()
            batch, self._together = self._together[:_TOGETHER], self._together[_TOGETHER:]
            try:
                results = await self.write(_run_each, [work for work, _ in batch])
            except Exception as error:
                # The queue is answered too, rather than left to wait out a locked database batch by batch.
                batch, self._together = batch + self._together, []
                results = [error] * len(batch)
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.done():
                    answer.set_exception(result) if isinstance(result, Exception) else answer.set_result(result)

    async def _let_others_join(self) -> None:
        """Under load, wait while more keep coming: a fuller batch shares one sync, and two threads contend less."""
        waiting = 0
        while self._busy and waiting < len(self._together) < _TOGETHER:
            waiting = len(self._together)
            await asyncio.sleep(0.001)
        self._busy = len(self._together) > 1

    async def read(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            with self.snapshot() as db:
                return work(db, *args, **kwargs)

        return await _hop(self._read_threads, run)

    def close(self) -> None:
        self._write_threads.shutdown()
        self._read_threads.shutdown()
        self._reader.dispose()
        self._writer.dispose()


def _run_each(db: Session, works: list[Callable[[Session], Any]]) -> list[Any]:
    results = []
    for work in works:
        try:
            results.append(work(db))
        except Refusal as refusal:
            results.append(refusal)
        if db.identity_map or db.new:
            db.flush()
            db.expunge_all()
        db.info.clear()
    return results


def _hop(threads: ThreadPoolExecutor, run: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, run)
