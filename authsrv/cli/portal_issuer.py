"""The authorization server as the portal sees it. They are in one process, so nothing here has an endpoint."""

from collections.abc import Awaitable, Collection
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError

from authsrv.guard import UnreachableError
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp.portal import MemberTokens, StoredSession
from authsrv.server.core.instance import Instance
from authsrv.server.guard_api import portal_sessions
from authsrv.server.oauth.token import member_tokens
from authsrv.server.resources import portal

T = TypeVar("T")


class InProcessIssuer:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._database = instance.database

    async def member_tokens(self, public_id: str, jkt: str | None) -> MemberTokens | None:
        return await _answer_of(self._database.write(member_tokens.issue, self._instance, public_id, jkt))

    async def members_with_tool(self, name: str) -> Collection[str]:
        return await _answer_of(self._database.read(portal.members_with_tool, name))

    async def find_sessions(self, client_key: str) -> dict[str, StoredSession]:
        return await _answer_of(self._database.read_together(portal_sessions.find_all, self._instance, client_key))

    async def keep_session(
        self, user_id: str, client_key: str, resource_id: str, new: StoredSession, lost_id: str
    ) -> StoredSession:
        parties = (user_id, client_key, resource_id)
        return await _answer_of(
            self._database.write_together(portal_sessions.keep, self._instance, *parties, new, lost_id)
        )

    async def forget_sessions(self, client_key: str) -> None:
        await _answer_of(self._database.write(portal_sessions.forget_all, client_key))


async def _answer_of(asking: Awaitable[T]) -> T:
    try:
        return await asking
    except (SQLAlchemyError, Refusal) as error:
        raise UnreachableError(type(error).__name__) from None
