"""Noticing what would leave a request to an upstream waiting for nothing. A quick call is spared the cost."""

import asyncio

import aiohttp
from starlette.types import Receive

_WATCH_AFTER = 0.1
_LOOK_EVERY = 1


class MalformedBodyError(aiohttp.ClientPayloadError):
    pass


class ExchangeWatch:
    """Ends `timeout` at once if the client disconnects, and fails the read of a body that is not valid HTTP."""

    def __init__(self, receive: Receive, timeout: asyncio.Timeout) -> None:
        self.client_has_left = False
        self.upstream_response: aiohttp.ClientResponse | None = None
        self._receive = receive
        self._timeout = timeout
        self._waiting_for_disconnect: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(_WATCH_AFTER, self._look)

    def _look(self) -> None:
        if self._waiting_for_disconnect is None:
            self._waiting_for_disconnect = asyncio.create_task(self._wait_for_disconnect())
        if self.upstream_response:
            _fail_if_malformed(self.upstream_response)
        self._timer = asyncio.get_running_loop().call_later(_LOOK_EVERY, self._look)

    async def _wait_for_disconnect(self) -> None:
        await self._receive()  # The guard has read the whole body, so what comes next is the disconnect.
        self.client_has_left = True
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    def lift_deadline(self) -> None:
        if not self.client_has_left and not self._timeout.expired():
            self._timeout.reschedule(None)

    def stop(self) -> None:
        self._timer.cancel()
        if self._waiting_for_disconnect:
            self._waiting_for_disconnect.cancel()


def _fail_if_malformed(response: aiohttp.ClientResponse) -> None:
    """At a bad chunk size, aiohttp's C parser closes the connection but never wakes the reader of the body."""
    protocol = response.connection.protocol if response.connection else None
    if protocol is not None and protocol.exception() and not response.content.exception():
        response.content.set_exception(MalformedBodyError("it is not valid HTTP"))
