"""The list of revoked ids that guards poll at /revocations, served from memory.

Each process keeps a copy of the list, with every entry already encoded. No poll gets its last page until the copy has
been compared with the database after that poll arrived, so the copy hides no revocation. Polls share that comparison.

A page for one resource also says which version of its tool rules is current, whether it has any, whether the
resource is paused, and whether every user may use it.
"""

import asyncio
import gzip
import heapq
import math
import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache
from sqlalchemy import bindparam, or_, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import jsontext
from authsrv.protocol.mcp import anonymous
from authsrv.server.access import revocation
from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import Revocation, State
from authsrv.server.core.db.state import REVOCATION_POSITION, SWEPT_TO
from authsrv.server.core.instance import Instance
from authsrv.server.tools import rulebooks

PAGE = 10_000
ROWS_PER_READ = 100_000
MIN_READ_INTERVAL = 0.1
"""However many guards poll, the database is asked at most this often."""
_COMPRESS_OVER = 4096
_MAX_CACHED_BYTES = 32 * 2**20

_MARK_NAMES = (revocation.EPOCH, REVOCATION_POSITION, SWEPT_TO, rulebooks.LAST_CHANGE)
_MARKS = select(State.name, State.value).where(or_(*(State.name == name for name in _MARK_NAMES)))
_ROWS_BETWEEN = (
    select(
        Revocation.position,
        Revocation.expires_at,
        Revocation.revoked_id,
        Revocation.renewed_as,
        Revocation.resource_key,
    )
    .where(Revocation.position > bindparam("after"), Revocation.position <= bindparam("newest"))
    .order_by(Revocation.position)
    .limit(bindparam("limit"))
)


class _FeedEntry(NamedTuple):
    position: int
    expires_at: float
    json: bytes


_position_of = attrgetter("position")


@dataclass(frozen=True)
class _News:
    """What one read of the database found."""

    epoch: str
    newest: int
    swept_to: float
    starts_over: bool
    """The database was restored or replaced, so the entries follow no earlier ones."""
    read_to: int
    entries: list[tuple[str | None, _FeedEntry]]
    """Each with its resource's key."""
    tools_last_change: str
    rulebooks: dict[str, rulebooks.RulebookSummary]


@dataclass(frozen=True)
class RevocationPage:
    body: bytes
    is_gzipped: bool


class RevocationFeed:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._epoch = ""
        self._newest = 0
        """The position of the newest entry in the database."""
        self._read_to = 0
        """The position up to which the copy is whole."""
        self._swept_to = 0.0
        self._all: list[_FeedEntry] = []
        self._by_resource: dict[str | None, list[_FeedEntry]] = defaultdict(list)
        """Under None are the entries that every resource gets, such as signing keys."""
        self._tools_last_change = ""
        self._rulebooks: dict[str, rulebooks.RulebookSummary] = {}
        self._pages: LRUCache[tuple[object, ...], RevocationPage] = LRUCache(
            _MAX_CACHED_BYTES, lambda page: len(page.body) + 500
        )
        self._one_read_at_a_time = asyncio.Lock()
        self._read_at = -math.inf
        self._reads_begun = 0
        self._last_read_ended = 0
        self._last_failure: SQLAlchemyError | None = None

    async def page(self, cursor: str, resource_key: str | None, accepts_gzip: bool) -> RevocationPage:
        """The entries after the cursor: those of one resource, or with None all of them."""
        if not self._has_full_page_after(self._position(cursor), resource_key):
            await self._catch_up()
        after = self._position(cursor)
        if resource_key is not None and resource_key not in self._by_resource and resource_key not in self._rulebooks:
            resource_key = ""  # All such resources get the same pages, so made-up ones cannot flush the cache.
        cache_key = (after, resource_key, accepts_gzip)
        page = self._pages.get(cache_key)
        if page is None:
            page = self._build_page(after, resource_key, accepts_gzip)
            self._pages[cache_key] = page
        return page

    async def wait_until_listed(self, listed_id: str, after: int, give_up_at: float) -> None:
        """Wait for an entry past the position `after`, at most until a time in the clock's ticks.

        All who wait share the reads that polls cause, so any number of them cost the database the same.
        """
        quoted = f'"{listed_id}"'.encode()
        while clock.ticks() < give_up_at:
            await self._catch_up()
            unseen = self._all[bisect_right(self._all, after, key=_position_of) :]
            if any(quoted in entry.json for entry in unseen):
                return
            after = max(after, self._read_to)

    def _position(self, cursor: str) -> int:
        """A cursor from another database, or from before a restore, starts again at the beginning."""
        epoch, _, position = cursor.partition(".")
        if epoch == self._epoch and re.fullmatch("[0-9]{1,18}", position) and int(position) <= self._newest:
            return int(position)
        return 0

    def _has_full_page_after(self, position: int, resource_key: str | None) -> bool:
        """Whether a poll is in the middle of a long list. It will ask again, so this page need not be the latest."""
        entries = self._all if resource_key is None else self._by_resource.get(resource_key, [])
        return position > 0 and len(entries) - bisect_right(entries, position, key=_position_of) > PAGE

    def _build_page(self, after: int, resource_key: str | None, accepts_gzip: bool) -> RevocationPage:
        if resource_key is None:
            sources = [self._all]
        else:
            sources = [self._by_resource.get(resource_key, []), self._by_resource.get(None, [])]
        starts = [bisect_right(source, after, key=_position_of) for source in sources]
        unseen = [source[start : start + PAGE] for source, start in zip(sources, starts, strict=True)]
        entries = list(islice(heapq.merge(*unseen), PAGE))
        ends_at = entries[-1].position if len(entries) == PAGE else max(after, self._read_to)
        body = b'{"cursor":"%s.%d","more":%s,%s"revoked":[%s]}' % (
            self._epoch.encode(),
            ends_at,
            jsontext.dumps(ends_at < self._newest),
            self._members_on_tools(resource_key),
            b",".join(entry.json for entry in entries),
        )
        if accepts_gzip and len(body) > _COMPRESS_OVER:
            return RevocationPage(gzip.compress(body, compresslevel=1), is_gzipped=True)
        return RevocationPage(body, is_gzipped=False)

    def _members_on_tools(self, resource_key: str | None) -> bytes:
        if resource_key is None:
            return b""
        summary = self._rulebooks.get(resource_key, rulebooks.RulebookSummary())
        members: dict[str, object] = {"tools_version": summary.version, "has_tool_rules": summary.has_rules}
        if summary.is_open_to_all:
            members["is_open_to_all"] = True
        if summary.is_open_to_all and summary.limited_scopes:
            members["limited_scope_ids"] = anonymous.scope_ids(summary.limited_scopes)
        if summary.pause_reason is not None:
            # A guard of 0.2.0 knows no pause. It is told that there are rules, and is given one that denies all.
            members |= {"has_tool_rules": True, "pause_reason": summary.pause_reason}
        return jsontext.dumps(members)[1:-1] + b","

    async def _catch_up(self) -> None:
        """Wait for a read of the database that has not begun yet. All who are waiting share its outcome."""
        wanted = self._reads_begun + 1
        async with self._one_read_at_a_time:
            if self._last_read_ended < wanted:
                await self._read()
            if self._last_failure:
                raise self._last_failure.with_traceback(None)

    async def _read(self) -> None:
        await asyncio.sleep(self._read_at + MIN_READ_INTERVAL - clock.ticks())
        self._reads_begun += 1
        self._read_at = clock.ticks()
        try:
            self._apply(await self._instance.database.read(self._read_news))
            self._last_failure = None
        except SQLAlchemyError as error:
            self._last_failure = error
        self._last_read_ended = self._reads_begun

    def _read_news(self, db: Session) -> _News:
        """Positions are taken under a lock, so no entry ever appears behind one that was read."""
        marks: dict[str, str] = dict(prepared.run(db, _MARKS))
        epoch = self._instance.keys.mac("revocation epoch", marks.get(revocation.EPOCH, ""))[:8]
        newest = int(marks.get(REVOCATION_POSITION, 0))
        starts_over = epoch != self._epoch or newest < self._newest
        after = 0 if starts_over else self._read_to
        rows = []
        if after < newest:
            rows = prepared.run(db, _ROWS_BETWEEN, after=after, newest=newest, limit=ROWS_PER_READ)
        entries = [
            (resource_key, _FeedEntry(position, expires_at, _encode(revoked_id, expires_at, renewed_as)))
            for position, expires_at, revoked_id, renewed_as, resource_key in rows
        ]
        read_to = rows[-1][0] if len(rows) == ROWS_PER_READ else newest
        tools_last_change = marks.get(rulebooks.LAST_CHANGE, "")
        are_summaries_current = tools_last_change == self._tools_last_change and not starts_over
        summaries = self._rulebooks if are_summaries_current else rulebooks.summaries(db)
        swept_to = float(marks.get(SWEPT_TO, 0))
        return _News(epoch, newest, swept_to, starts_over, read_to, entries, tools_last_change, summaries)

    def _apply(self, news: _News) -> None:
        if news.starts_over:
            self._drop_expired(math.inf)
        elif news.swept_to != self._swept_to:  # The sweeper's time, since this machine's clock may have jumped.
            self._drop_expired(news.swept_to)
        if (news.newest, news.read_to, news.tools_last_change) != (
            self._newest,
            self._read_to,
            self._tools_last_change,
        ):
            self._pages.clear()
        for resource_key, entry in news.entries:
            self._all.append(entry)
            self._by_resource[resource_key].append(entry)
        self._epoch = news.epoch
        self._newest = news.newest
        self._read_to = news.read_to
        self._swept_to = news.swept_to
        self._tools_last_change = news.tools_last_change
        self._rulebooks = news.rulebooks

    def _drop_expired(self, cutoff: float) -> None:
        for entries in (self._all, *self._by_resource.values()):
            entries[:] = [entry for entry in entries if entry.expires_at >= cutoff]
        self._pages.clear()


def _encode(revoked_id: str, expires_at: float, renewed_as: str | None) -> bytes:
    """The ids are ours and hexadecimal, so they need no escaping."""
    renewal = f',"renewed_as":"{renewed_as}"' if renewed_as else ""
    return f'{{"id":"{revoked_id}","expires_at":{math.ceil(expires_at)}{renewal}}}'.encode()
