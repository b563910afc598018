"""The tools that wait for review, with those that have changed in the very same way put together."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload, undefer

from authsrv.server.core.db.models import Tool
from authsrv.server.manage.servers import tools
from authsrv.server.manage.servers.tools import ToolDetail
from authsrv.server.tools import definitions
from authsrv.server.tools.definitions import ValueChange

_MAX_READ = 300
_MAX_SHOWN = 10


@dataclass(frozen=True)
class LikeChanges:
    resource: str
    names: list[str]
    changes: tuple[ValueChange, ...]
    version: str


@dataclass(frozen=True)
class Queue:
    alike: list[LikeChanges]
    others: list[ToolDetail]
    has_more: bool


def queue(db: Session) -> Queue:
    whole = (joinedload(Tool.resource), undefer(Tool.definition), undefer(Tool.earlier_definition))
    held = db.scalars(
        select(Tool).where(Tool.held).options(*whole).order_by(Tool.resource_id, Tool.name).limit(_MAX_READ)
    )
    by_change: dict[tuple[str, tuple[ValueChange, ...]], list[Tool]] = {}
    for tool in held:
        # Nobody has accepted a new tool's earlier definition, so all of it must be read.
        changes = definitions.changed_values(tool.earlier_definition, tool.definition) if tool.confirmed else ()
        by_change.setdefault((tool.resource.url, changes), []).append(tool)
    alike = []
    others = []
    for (url, changes), same in by_change.items():
        if changes and len(same) > 1:
            alike.append(LikeChanges(url, [tool.name for tool in same], changes, tools.version_of_all(same)))
        else:
            others += same
    is_cut = sum(map(len, by_change.values())) == _MAX_READ or max(len(alike), len(others)) > _MAX_SHOWN
    details = [tools.detail(db, tool.resource.url, tool.name) for tool in others[:_MAX_SHOWN]]
    return Queue(alike[:_MAX_SHOWN], details, is_cut)
