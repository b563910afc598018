"""The loop that sends to authsrv what the guard has queued: calls, tools, or steps for the timeline."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from authsrv.guard.issuer.client import UnreachableError
from authsrv.guard.log import log
from authsrv.single_flight import SharedTask

RETRY_AFTER = 2
_LAST_TRY_WITHIN = 2


class UploadLoop(SharedTask):
    """Call `start` after queueing something. It runs in the background until nothing is unsent."""

    def __init__(
        self,
        destination: str,
        has_unsent: Callable[[], bool],
        send_next: Callable[[], Awaitable[None]],
        seconds_to_gather: Callable[[], float] = lambda: 0,
    ) -> None:
        """`send_next` sends one batch, or raises UnreachableError. `destination` names it in the log."""
        super().__init__(self._send_until_empty)
        self._destination = destination
        self._has_unsent = has_unsent
        self._send_next = send_next
        self._seconds_to_gather = seconds_to_gather
        self.is_failing = False

    def resume(self) -> None:
        """Start again, if the event loop that was sending has gone."""
        if self._has_unsent():
            self.start()

    async def flush(self) -> None:
        """Send what is queued now, without waiting for more. Call this before the process ends."""
        await self.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_TRY_WITHIN):
                while self._has_unsent() and await self._try_to_send():
                    pass

    async def _send_until_empty(self) -> None:
        while self._has_unsent():
            await asyncio.sleep(self._seconds_to_gather())
            has_failed = self._has_unsent() and not await self._try_to_send()
            if has_failed and self._has_unsent():
                await asyncio.sleep(RETRY_AFTER)

    async def _try_to_send(self) -> bool:
        try:
            await self._send_next()
        except UnreachableError as error:
            if not self.is_failing:
                cause = "It refused the secret: give the guard this resource's current one." if error.refused else error
                log.warning("Cannot send to authsrv's %s. %s", self._destination, cause)
            self.is_failing = True
            return False
        self.is_failing = False
        return True
