"""Noticing that PostgreSQL has stopped answering, though its machine still keeps the connections open.

No socket times out then, so a thread would wait for ever. A limit on each statement would also end sound ones that are
merely long. So one connection of its own asks whether the server answers at all.
"""

import asyncio
import logging
import os
import socket
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Engine, event
from sqlalchemy.exc import SQLAlchemyError

from authsrv import clock
from authsrv.server.core.db import engine

log = logging.getLogger(__name__)

ANSWER_WITHIN = 3
END_TRANSACTIONS_AFTER = 15
"""Transactions under way get longer, since a busy PgBouncer is silent too, while they are what keeps it busy."""


class Watchdog:
    def __init__(self, url: URL, watched: list[Engine]) -> None:
        self.is_frozen = False
        self._engine = engine.connect(url, writes=False)
        self._thread = ThreadPoolExecutor(1, "db-watchdog")
        self._question: Future[None] | None = None
        self._connections: weakref.WeakSet[Any] = weakref.WeakSet()
        self._in_use: weakref.WeakSet[Any] = weakref.WeakSet()
        self._answered_at = clock.ticks()
        self._connections_lock = threading.RLock()  # Garbage collection may check a connection in at any time.
        for one in (*watched, self._engine):
            event.listen(one, "connect", self._remember, insert=True)  # First, since SQLAlchemy's own listeners query.
            event.listen(one, "checkout", self._note_checkout)  # That comes after the pool's ping.
            event.listen(one, "checkin", self._note_checkin)

    def _remember(self, connection: Any, _: object) -> None:
        with self._connections_lock:
            self._connections.add(connection)

    def _note_checkout(self, connection: Any, *_: object) -> None:
        with self._connections_lock:
            self._in_use.add(connection)

    def _note_checkin(self, connection: Any, _: object) -> None:
        if connection is not None:
            with self._connections_lock:
                self._in_use.discard(connection)

    async def check(self) -> None:
        """Set `is_frozen`. If it is true, make the threads that are waiting for the database fail."""
        # A question that was asked earlier may end by its own timeout, which is no answer.
        is_new_question = self._question is None or self._question.done()
        if self._question is None or is_new_question:
            self._question = self._thread.submit(self._ask)
        await asyncio.wait([asyncio.wrap_future(self._question)], timeout=ANSWER_WITHIN)
        if self._question.done():
            if is_new_question:
                self.is_frozen = False
                self._answered_at = clock.ticks()
            return
        if not self.is_frozen:
            log.error("PostgreSQL has not answered for %d seconds. Requests get 503 until it does.", ANSWER_WITHIN)
        self.is_frozen = True
        self._cut_connections(in_use_too=clock.ticks() - self._answered_at > END_TRANSACTIONS_AFTER)

    def _ask(self) -> None:
        # A quick error is an answer too. Requests get the same error, and need no help to fail.
        with suppress(SQLAlchemyError):
            self._engine.connect().close()  # The pool pings the connection that it hands out.

    def _cut_connections(self, *, in_use_too: bool) -> None:
        with self._connections_lock:
            connections = [one for one in self._connections if in_use_too or one not in self._in_use]
        for connection in connections:
            # Shutting a socket down wakes the thread that waits on it. Closing it would not.
            closed_already = (OSError, self._engine.dialect.loaded_dbapi.Error)
            with suppress(*closed_already), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self.is_frozen or (self._question and not self._question.done()):
            self._cut_connections(in_use_too=True)
        self._thread.shutdown()
        self._engine.dispose()
