"""One opened authsrv: what a server or a command holds for as long as it runs."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from authsrv.server.core import data_folder, root_key
from authsrv.server.core.db import engine, migrate, state
from authsrv.server.core.db.database import Database
from authsrv.server.core.keys import Keys
from authsrv.server.core.limits import Limit, PasswordQueue
from authsrv.server.core.records.timeline import Buffer
from authsrv.server.core.settings import Settings
from authsrv.server.core.uptime import Uptime

if TYPE_CHECKING:
    from authsrv.outbound.fetch import Fetcher
    from authsrv.outbound.oauth_client import OAuthClient


@dataclass(frozen=True)
class Limits:
    """Hosted clients bring all their users from a few addresses, so these are far above one person's needs."""

    pages: Limit
    registrations: Limit
    tokens: Limit
    fetches: Limit
    updates: Limit


@dataclass(frozen=True)
class Instance:
    settings: Settings
    database: Database
    keys: Keys
    uptime: Uptime = field(default_factory=Uptime)
    timeline: Buffer = field(default_factory=Buffer)
    password_queue: PasswordQueue = field(default_factory=PasswordQueue)
    refreshes: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    """Refreshes under way, by their connections' ids. Each outlasts its request, and a shutdown waits for it."""

    @cached_property
    def fetcher(self) -> "Fetcher":
        from authsrv.outbound.fetch import Fetcher

        return Fetcher(self.settings)

    @cached_property
    def oauth_client(self) -> "OAuthClient":
        from authsrv.outbound.oauth_client import OAuthClient

        return OAuthClient(self.fetcher)

    @cached_property
    def limits(self) -> Limits:
        on = self.settings.rate_limits
        return Limits(
            pages=Limit("page requests from this address", 1200, enabled=on),
            registrations=Limit("registration requests from this address", 300, enabled=on),
            tokens=Limit("token requests from this address", 12_000, enabled=on),
            updates=Limit("updates of this registration", 3, enabled=on),
            fetches=Limit("document fetches for this user", 60, enabled=on),
        )


@contextmanager
def open_instance(settings: Settings) -> Iterator[Instance]:
    """Works on an empty data folder, and beside other processes."""
    url = engine.locate(settings)
    migrate.upgrade(url)
    with closing(Database(url, data_folder.session_info(settings))) as database:
        with database.snapshot() as session:
            is_new = state.get(session, root_key.STATE) is None
        with database.transaction() if is_new else database.snapshot() as session:
            keys = Keys(session, settings)
        yield Instance(settings, database, keys)
