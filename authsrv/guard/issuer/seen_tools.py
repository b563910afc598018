"""The new and changed tools that this guard has seen, until authsrv's rulebook has them too."""

from itertools import islice
from typing import Any

from msgspec.structs import replace

from authsrv import clock
from authsrv.guard.issuer.sent_tools import SentTools
from authsrv.protocol.mcp import tools
from authsrv.protocol.mcp.tool_rules import Rulebook
from authsrv.protocol.mcp.tools import KnownTool, Sighting, Viewer


class SeenTools:
    def __init__(self, sent: SentTools) -> None:
        self._sent = sent
        self._tools: dict[str, KnownTool] = {}
        self._unsent: dict[str, Sighting] = {}
        self._stored_at: dict[str, float] = {}
        self._first_list_ends_at: float | None = None
        """None until it has begun."""

    def add(
        self, rulebook: Rulebook, listed: list[Any], viewer: Viewer, is_first_page: bool, is_last_page: bool
    ) -> bool:
        """Compare a page with a rulebook that came from `laid_over`. Return True if anything differs."""
        entries_by_name = tools.by_name(listed)
        if not entries_by_name:
            return False
        in_first_list = self._is_in_first_list(rulebook, is_first_page, is_last_page)
        room = tools.MAX_TOOLS - len(rulebook.tools)
        differs = False
        digests = {}
        for name, entries in entries_by_name.items():
            known = rulebook.tools.get(name)
            if known is None:
                room -= 1
                if room < 0:
                    continue
            sighting = tools.sighting_of(name, entries, viewer, in_first_list=in_first_list)
            sighting = replace(sighting, replaces=self._sent.digest(viewer, name))
            if known is None or known.arguments is None or known.digest != sighting.digest:
                sighting = replace(sighting, arguments=tools.declared_arguments(entries))
            digests[name] = sighting.digest
            updated = tools.after_sighting(known, sighting, reviews_changes=rulebook.reviews_changes)
            if updated is not known:
                self._tools[name] = updated
                self._unsent[name] = sighting
                self._stored_at.pop(name, None)
                differs = True
        self._sent.remember(viewer, digests)
        return differs

    def _is_in_first_list(self, rulebook: Rulebook, is_first_page: bool, is_last_page: bool) -> bool:
        now = clock.ticks()
        if self._first_list_ends_at is None:
            if not rulebook.awaits_first_list:
                return False
            self._first_list_ends_at = now + tools.FIRST_LIST_WITHIN
        elif is_first_page or now >= self._first_list_ends_at:
            return False
        if is_last_page:
            self._first_list_ends_at = now
        return True

    def laid_over(self, fetched: Rulebook) -> Rulebook:
        """Where authsrv knows a tool too, the stricter of the two accounts holds."""
        merged = dict(fetched.tools)
        for name, seen in self._tools.items():
            stored = fetched.tools.get(name, seen)
            tool_class = tools.stricter(seen.tool_class, stored.tool_class)
            merged[name] = replace(seen, tool_class=tool_class, held=seen.held or stored.held)
        return replace(fetched, tools=merged)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def unsent(self, most: int) -> list[Sighting]:
        return list(islice(self._unsent.values(), most))

    def mark_stored(self, sightings: list[Sighting]) -> None:
        for sighting in sightings:
            if self._unsent.get(sighting.name) is sighting:  # Otherwise it has changed again meanwhile.
                del self._unsent[sighting.name]
                self._stored_at[sighting.name] = clock.ticks()

    def forget_those_stored_before(self, moment: float) -> bool:
        """Call this when the rulebook is known to be as new as `moment`. Returns True if any tool was forgotten."""
        names = [name for name, stored_at in self._stored_at.items() if stored_at < moment]
        for name in names:
            del self._stored_at[name]
            del self._tools[name]
        return bool(names)
