"""The app that each worker of `serve` and `share` runs: the server, and the proxy once there is something to serve.

Until then, none of the proxy's code is loaded.
"""

import asyncio
import importlib
import signal
import sys
from typing import TYPE_CHECKING

from sqlalchemy.orm import Session
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv.protocol import credential_headers
from authsrv.protocol.mcp.portal import MemberListing
from authsrv.server.core.db import state
from authsrv.server.core.instance import Instance
from authsrv.server.jobs import schedule
from authsrv.server.manage.servers import portal as manage_portal
from authsrv.server.resources import portal, stored
from authsrv.serving import process

if TYPE_CHECKING:
    from authsrv.cli.combined import Combined
    from authsrv.cli.live_file import ServedFile

LOOK_EVERY = 0.5


def mount(file: "ServedFile | None", instance: Instance, server: ASGIApp) -> ASGIApp:
    """Called in each worker, with the event loop running."""
    front = Front(instance, server, file)
    process.before_stopping(front.begin_stopping)
    if sys.platform == "win32" or file is None:
        return front
    loop = asyncio.get_running_loop()
    if file.source.path:
        loop.add_signal_handler(signal.SIGHUP, file.ask_for_reload)
    elif signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        # Children are in sessions of their own, so the end of the terminal reaches them only if we stop in good order.
        loop.add_signal_handler(signal.SIGHUP, signal.raise_signal, signal.SIGTERM)
    return front


class Front:
    def __init__(self, instance: Instance, server: ASGIApp, file: "ServedFile | None" = None) -> None:
        self._instance = instance
        self._server = server
        self._file = file
        self._combined: Combined | None = None
        self._loop_header = (credential_headers.LOOP.encode(), stored.loop_token(instance).encode())
        self._last_change: str | None = None
        self._jobs: list[asyncio.Task[None]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif self._loop_header in scope["headers"]:
            body = {"error": "loop_detected", "error_description": "An upstream's URL leads back to this authsrv."}
            await JSONResponse(body, credential_headers.LOOP_DETECTED)(scope, receive, send)
        else:
            await (self._combined or self._server)(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The proxy starts after the server and stops before it, since its guards report to the server."""

        async def receive_and_stop_proxy() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await self.aclose()
            return message

        async def start_proxy_and_send(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                await self.start()
            await send(message)

        await self._server(scope, receive_and_stop_proxy, start_proxy_and_send)

    async def start(self) -> None:
        if self._file:
            await self._load_proxy()
        await self.follow_stored()
        self._jobs.append(asyncio.create_task(schedule.repeat(self._instance, self.follow_stored, LOOK_EVERY)))

    async def follow_stored(self) -> None:
        """Take up any change to the stored upstreams, or to the portal's members."""
        database = self._instance.database
        issuer = self._instance.settings.issuer
        last_change = await database.read(state.get, stored.LAST_CHANGE)
        if last_change == self._last_change:
            return
        if await database.read(manage_portal.is_out_of_date, issuer):
            await database.write(manage_portal.bring_up_to_date, issuer)
        rows, members = await database.read(self._read_served)
        if rows or members is not None or self._combined:
            combined = self._combined or await self._load_proxy()
            await combined.serve_stored(rows, members)
        self._last_change = last_change

    def _read_served(self, db: Session) -> tuple[list[stored.StoredRow], list[MemberListing] | None]:
        members = portal.listings(db, self._instance.settings) if portal.find(db) else None
        return stored.read_all(db, self._instance), members

    async def _load_proxy(self) -> "Combined":
        await asyncio.to_thread(importlib.import_module, "authsrv.cli.combined")  # Sign-in goes on meanwhile.
        from authsrv.cli.combined import Combined

        self._combined = Combined(self._instance, self._server, self._file)
        for job in self._combined.start():
            self._jobs.append(asyncio.create_task(schedule.repeat(self._instance, job, LOOK_EVERY)))
        return self._combined

    def begin_stopping(self) -> None:
        if self._combined:
            self._combined.proxy.begin_stopping()

    async def aclose(self) -> None:
        for job in self._jobs:
            job.cancel()
        await asyncio.wait(self._jobs)
        if self._combined:
            await self._combined.aclose()
