"""What the proxy's backends have in common."""

from abc import abstractmethod

from authsrv.guard.call.backend import Backend
from authsrv.guard.call.request import Request
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.proxy.backends.pool import Pool


class UpstreamBackend(Backend):
    """A backend whose requests count towards the proxy's `max_requests`. Write `relay` in place of `send`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def send(self, request: Request, response: ResponseWriter) -> None:
        if self._pool.is_full:
            await self._pool.refusal()(request.scope, request.receive, response.send)
            return
        self._pool.count(1)
        try:
            await self.relay(request, response)
        finally:
            self._pool.count(-1)

    @abstractmethod
    async def relay(self, request: Request, response: ResponseWriter) -> None:
        """As `Backend.send`."""

    @abstractmethod
    async def is_reachable(self) -> bool:
        """For /readyz. It must be quick, and must send the server no request."""
