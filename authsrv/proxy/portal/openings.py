"""What a member said of itself when the portal opened it, and what the portal makes of that for its own client."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from authsrv import clock
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.protocol.mcp.portal import StoredSession
from authsrv.proxy import eras

KEPT_FOR = 600
"""The seconds after which a member is asked again, unless it has given us a session."""
_MAX_INSTRUCTIONS = 16_000
_APPS = ("extensions", eras.APPS_EXTENSION)
_TASKS = ("extensions", jsonrpc.TASKS_EXTENSION)
_NOTED_CAPABILITIES = (("prompts",), ("resources",), ("logging",), ("tasks",), ("tasks", "list"), _APPS, _TASKS)
_PORTAL_INSTRUCTIONS = (
    "This server offers several MCP servers. The name of each tool and prompt begins with the short name of its server "
    "and an underscore. Where a server's own instructions name a tool, put that prefix before it."
)


@dataclass(frozen=True, eq=False)
class Opening:
    version: str
    session_id: str = field(default="", repr=False)
    capabilities: frozenset[str] = frozenset()
    """Those that matter to the portal, as dotted paths."""
    instructions: str | None = None
    """None if they are not known, as for a session that another process opened."""
    opened_at: float = field(default_factory=clock.ticks)

    @classmethod
    def of_result(cls, version: str, session_id: bytes, result: JsonObject) -> Self:
        declared = object_at(result, "capabilities")
        noted = (path for path in _NOTED_CAPABILITIES if object_at(declared, *path[:-1]).get(path[-1]) is not None)
        instructions = result.get("instructions")
        return cls(
            version,
            session_id.decode("latin-1"),
            frozenset(map(".".join, noted)),
            instructions[:_MAX_INSTRUCTIONS] if isinstance(instructions, str) else "",
        )

    @classmethod
    def of_stored(cls, stored: StoredSession) -> Self:
        return cls(stored.version, stored.session_id, frozenset(stored.capabilities))

    def as_stored(self) -> StoredSession:
        return StoredSession(self.session_id, self.version, sorted(self.capabilities))

    @property
    def is_modern(self) -> bool:
        return self.version == eras.MODERN

    @property
    def is_usable(self) -> bool:
        return bool(self.session_id) or clock.ticks() - self.opened_at < KEPT_FOR

    @property
    def size(self) -> int:
        return 500 + len(self.session_id) + len(self.instructions or "")


def introduction(version: str, members: Sequence[tuple[str, str, Opening]]) -> JsonObject:
    """The portal's own. `members` has the short name, the label and the opening of each that has answered."""
    is_modern = version == eras.MODERN
    # These are always declared, since the user may tick a member that has them at any time.
    capabilities: JsonObject = {
        "tools": {"listChanged": True},
        "prompts": {"listChanged": True},
        "resources": {"listChanged": True, "subscribe": True},
        "completions": {},
        "logging": {},
    }
    of_any = {name for *_, opening in members for name in opening.capabilities}
    of_same_era = {name for *_, opening in members if opening.is_modern == is_modern for name in opening.capabilities}
    if ".".join(_APPS) in of_any:
        capabilities["extensions"] = {eras.APPS_EXTENSION: {}}
    if is_modern and ".".join(_TASKS) in of_same_era:
        capabilities.setdefault("extensions", {})[jsonrpc.TASKS_EXTENSION] = {}
    if not is_modern and "tasks" in of_same_era:
        capabilities["tasks"] = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
    sections = [f"# {label} ({name}_)\n\n{one.instructions}" for name, label, one in members if one.instructions]
    return eras.introduction(version, eras.OUR_INFO, capabilities, "\n\n".join([_PORTAL_INSTRUCTIONS, *sections]))
