"""What the proxy's backends have in common."""

from abc import abstractmethod
from typing import Any, ClassVar

from authsrv.guard.call.backend import Backend
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.protocol.mcp.tools import Viewer
from authsrv.proxy.backends.pool import Pool
from authsrv.proxy.health import HealthRecord
from authsrv.user_folders import TRIAL_USER

AUTHSRV_ITSELF = Viewer(subject=TRIAL_USER, client_id="authsrv", organization=None)
"""For whom authsrv lists tools. The subject has the form of a user's id, so that it is taken out of definitions too."""


class UpstreamBackend(Backend):
    """A backend whose requests count towards the proxy's `max_requests`, and which the monitor can probe."""

    list_every: ClassVar[float]
    """The seconds after which the monitor lists its tools again."""

    def __init__(self, pool: Pool, *, needs_users_credential: bool) -> None:
        self.health = HealthRecord()
        self.needs_users_credential = needs_users_credential
        self._pool = pool

    def admit(self, request: Request) -> None:
        self._pool.admit(request.caller)

    def release(self, request: Request) -> None:
        self._pool.release(request.caller)

    def join_portal(self) -> None:
        """Called when it is a member of the portal, and again at each change of the members."""
        return

    @abstractmethod
    async def why_unreachable(self) -> str:
        """Empty if it seems to be there. It must be quick, and must send the server no request."""

    @abstractmethod
    async def list_tools(self, link: IssuerLink) -> tuple[Viewer, list[Any]]:
        """With no user's credential. Raises ListingError."""
