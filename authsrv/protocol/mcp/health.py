"""How a served MCP server is doing, as the proxy tells the authorization server."""

from typing import Literal

import msgspec

Health = Literal["ready", "needs sign-in", "failing", "paused", "unknown"]


class ServerState(msgspec.Struct, frozen=True):
    health: Health = "unknown"
    since: float | None = None
    why: str = ""
    """For an operator. It holds no credential."""
    processes: int = 0
    is_from_file: bool = False
    """Or from the command line, and not from the database."""
