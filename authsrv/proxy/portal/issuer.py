"""What the portal needs of the authorization server. `cli/portal_issuer.py` joins the two."""

from collections.abc import Collection
from typing import Protocol

from authsrv.protocol.mcp.portal import MemberTokens, StoredSession


class PortalIssuer(Protocol):
    """Each method raises UnreachableError if the database cannot be used."""

    async def member_tokens(self, public_id: str, jkt: str | None) -> MemberTokens | None:
        """For the portal's grant with this public id. None if that has ended."""

    async def members_with_tool(self, name: str) -> Collection[str]:
        """The ids of the resources at which anyone has been listed a tool of this name."""

    async def find_sessions(self, client_key: str) -> dict[str, StoredSession]:
        """By the member's id."""

    async def keep_session(
        self, user_id: str, client_key: str, resource_id: str, new: StoredSession, lost_id: str
    ) -> StoredSession:
        """Return the one to use, which another replica may have stored first."""

    async def forget_sessions(self, client_key: str) -> None: ...
