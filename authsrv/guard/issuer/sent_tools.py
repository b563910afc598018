"""Which definition of each tool each caller was last sent, as far as this process knows."""

import math
import sys

from authsrv import clock
from authsrv.guard.shares import SharedCache
from authsrv.protocol.mcp import tools
from authsrv.protocol.mcp.tool_rules import Rulebook
from authsrv.protocol.mcp.tools import Viewer

MAX_REMEMBERED = 200_000
"""Definitions, for all callers together. A caller who is forgotten counts as never having listed the tools."""


class SentTools:
    def __init__(self) -> None:
        self._digests: SharedCache[Viewer, dict[str, str]] = SharedCache(MAX_REMEMBERED)
        self._replaced: dict[str, tuple[float, str]] = {}
        """For each tool of which an admin accepted a change: when this guard heard of that, and the new digest."""

    def digest(self, viewer: Viewer, name: str) -> str:
        """Empty if it is not known."""
        return (self._digests.get(viewer) or {}).get(name, "")

    def remember(self, viewer: Viewer, sent: dict[str, str]) -> None:
        """`sent` has the digest of each tool on one page of a list."""
        digests = self._digests.get(viewer) or {}
        for name, digest in sent.items():
            if name in digests or len(digests) < tools.MAX_TOOLS:
                digests[sys.intern(name)] = sys.intern(digest)
        self._digests.put(viewer.subject, viewer, digests, size=len(digests) + 1)

    def note_accepted_changes(self, before: Rulebook, after: Rulebook) -> None:
        self._replaced = {name: change for name, change in self._replaced.items() if name in after.tools}
        for name, tool in after.tools.items():
            earlier = before.tools.get(name)
            if after.reviews_changes and earlier and earlier.accepted_digest not in ("", tool.accepted_digest):
                self._replaced[name] = (clock.ticks(), tool.accepted_digest)

    def last_missed_change(self, viewer: Viewer) -> float:
        """When the latest change was accepted that this caller has not been sent, in the clock's ticks."""
        missed = (at for name, (at, digest) in self._replaced.items() if self.digest(viewer, name) != digest)
        return max(missed, default=-math.inf)
