"""Jobs that run once, however many requests wait for them."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedTask:
    """Runs a job at most once at a time. Any number of requests may wait for the run, and none can cancel it."""

    def __init__(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._job = job
        self._task: asyncio.Future[None] | None = None

    @property
    def running(self) -> bool:
        return self.is_running_on(asyncio.get_running_loop())

    def is_running_on(self, loop: asyncio.AbstractEventLoop) -> bool:
        # Starlette's TestClient may use a new event loop for each request, and a task on an old loop never ends.
        return self._task is not None and not self._task.done() and self._task.get_loop() is loop

    def start(self) -> asyncio.Future[None]:
        """Start the job, unless it is running already."""
        if self._task is None or not self.running:
            # In an empty context, so that it holds on to no request's caller.
            self._task = asyncio.create_task(self._job(), context=contextvars.Context())
        return self._task

    async def wait(self) -> None:
        """Start the job if need be, and wait until that run ends."""
        await asyncio.shield(self.start())

    async def stop(self) -> None:
        if self._task and self.running:
            self._task.cancel()
            await asyncio.wait([self._task])


class SharedTasks(Generic[T]):
    """Like SharedTask, with one job for each key. All who wait for a job get its result, or its exception."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[T]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._running

    def __len__(self) -> int:
        return len(self._running)

    async def wait(self, key: str, job: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Start the job, unless one is running under this key, and wait for the result."""
        if key not in self._running:
            self._running[key] = asyncio.create_task(job())
            self._running[key].add_done_callback(partial(self._forget, key))
        return await asyncio.shield(self._running[key])

    def _forget(self, key: str, task: asyncio.Task[T]) -> None:
        del self._running[key]
        if not task.cancelled():
            task.exception()  # Marks it as seen, in case every caller has left.
