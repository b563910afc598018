"""What the proxy's backends have in common."""

from abc import abstractmethod

from authsrv.guard.call.backend import Backend
from authsrv.guard.call.request import Request
from authsrv.proxy.backends.pool import Pool


class UpstreamBackend(Backend):
    """A backend whose requests count towards the proxy's `max_requests`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def admit(self, request: Request) -> None:
        self._pool.admit(request.caller)

    def release(self, request: Request) -> None:
        self._pool.release(request.caller)

    @abstractmethod
    async def is_reachable(self) -> bool:
        """For /readyz. It must be quick, and must send the server no request."""
