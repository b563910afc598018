"""Gathering the jobs that wait for the database into batches, each of which shares one transaction."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

MAX_BATCH = 64

Job = Callable[[Session], Any]
ALONE = object()
"""In place of a job's result: it could not be run in a batch, and has changed nothing."""


@dataclass(eq=False)
class JobFailedError(Exception):
    """One job failed in a way that rolled its whole batch back."""

    position: int
    error: Exception


@dataclass(frozen=True)
class _Waiting:
    job: Job
    result: asyncio.Future[Any]

    def answer(self, result: object) -> None:
        if self.result.done():  # The request was cancelled.
            return
        if isinstance(result, Exception):
            self.result.set_exception(result)
        else:
            self.result.set_result(result)


class Batcher:
    """For the event loop's thread only."""

    def __init__(self, run_batch: Callable[[list[Job]], Awaitable[list[Any]]]) -> None:
        """`run_batch` returns, for each job, its result or the exception that it raised."""
        self._run_batch = run_batch
        self._queue: list[_Waiting] = []
        self._task: asyncio.Task[None] | None = None
        self._under_load = False

    def run(self, job: Job) -> asyncio.Future[Any]:
        context = contextvars.copy_context()
        waiting = _Waiting(lambda db: context.run(job, db), asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._empty_queue(), context=contextvars.Context())
        return waiting.result

    async def _empty_queue(self) -> None:
        while self._queue:
            await self._let_others_join()
            batch = self._queue[:MAX_BATCH]
            del self._queue[:MAX_BATCH]
            try:
                results = await self._run_batch([waiting.job for waiting in batch])
            except JobFailedError as failure:
                batch.pop(failure.position).answer(failure.error)
                self._queue[:0] = batch  # The others run again without it.
                continue
            except Exception as error:
                # The database itself failed. The queue is answered too, rather than left to wait batch by batch.
                batch += self._queue
                self._queue = []
                results = [error] * len(batch)
            for waiting, result in zip(batch, results, strict=True):
                waiting.answer(result)

    async def _let_others_join(self) -> None:
        """Under load, wait while more jobs keep coming: a fuller batch costs less for each job."""
        seen = 0
        while self._under_load and seen < len(self._queue) < MAX_BATCH:
            seen = len(self._queue)
            await asyncio.sleep(0.001)
        self._under_load = len(self._queue) > 1
