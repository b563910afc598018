"""One upstream as it is served: its options, its guard, and the backend behind that."""

import asyncio
import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from authsrv import clock
from authsrv.guard import UnreachableError
from authsrv.guard.middleware import BackendGuard
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.proxy import monitor, records
from authsrv.proxy.backends.base import UpstreamBackend
from authsrv.proxy.backends.http import HttpBackend
from authsrv.proxy.backends.network import Network
from authsrv.proxy.backends.pool import Pool
from authsrv.proxy.backends.stdio.bridge import Bridge
from authsrv.proxy.backends.stdio.children import Children
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.confinement import confiner as confinement
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.confinement.policy import Policy
from authsrv.proxy.options import Entry, ProxyContext, StoredUpstream, UpstreamOptions
from authsrv.single_flight import SharedTask

_PROBE_EVERY = 1


@dataclass(frozen=True)
class SharedParts:
    """What all upstreams of one proxy use together."""

    context: ProxyContext
    pool: Pool
    network: Network
    children: Children
    http_listings: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(16))
    command_listings: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


class Upstream:
    def __init__(
        self, entry: Entry, shared: SharedParts, confiner: Confiner, earlier_confiner: Confiner | None
    ) -> None:
        """Raises InputError for a mistake in the entry. Nothing runs until `start`."""
        self.entry = entry
        self.options = options = UpstreamOptions.parse(entry, shared.context)
        self.resource = options.guard.tokens.resource
        self.path = options.guard.tokens.resource_path
        self.command = options.server if isinstance(options.server, Command) else None
        self._shared = shared
        self._is_built_in = shared.context.built_in is not None
        self.backend: UpstreamBackend
        if isinstance(options.server, Command):
            _add_to_confiner(options.server, confiner, earlier_confiner)
            self.backend = Bridge(
                self.resource, options.server, options.timeout, shared.pool, shared.children, confiner
            )
        else:
            self.backend = HttpBackend(
                options.server, options.timeout, shared.pool, shared.network, is_on_login_origin=self._is_built_in
            )
        self.guard = BackendGuard(self.backend, options.guard)
        self.guard.pipeline.on_refusal = partial(records.note_refusal, self.resource)
        self.listens = False
        """Whether it accepted a connection, or its command was found, when it was last probed."""
        self._confiner = confiner
        self._probing = SharedTask(self._probe)
        self._probed_at = -math.inf
        self._monitoring = SharedTask(self._monitor)

    @property
    def behind(self) -> str:
        """The command or the URL, as it is safe to show."""
        return str(self.options.server)

    @cached_property
    def confinement(self) -> Policy | None:
        """What all users of a confined command can reach."""
        return self._confiner.describe(self.command.line) if self.command and self.command.is_confined else None

    def settle_confinement(self) -> None:
        """Call this once every command has been added to the confiner. It reads folders, and so blocks."""
        if self.command:
            self._confiner.record_per_user_paths(self.command.line)
        if isinstance(self.backend, Bridge) and self.confinement:
            self.backend.permissions = self.confinement.permissions

    @property
    def notes(self) -> list[str]:
        """What the operator should know of it."""
        notes = []
        if public_tools := sorted(self.options.guard.permissions.public_tools):
            notes.append(
                f"Anyone may list its tools and call {', '.join(public_tools)}, while it is open to every user."
            )
        if self.command and not self.command.is_found:
            program = self.command.argv_as_written[0]
            notes.append(
                f"The command {program} was not found, so calls will fail. Install it where authsrv's account may "
                f"run it, and give its full path if it is not on this PATH: {os.environ.get('PATH', '')}"
            )
        if self.command and not self.command.is_confined:
            notes.append(
                "It is not confined. It can reach all that authsrv can: the secret key, and every user's files."
            )
        if self.command and self.confinement and "HOME" in self.command.env and "HOME" not in self.command.line.env:
            notes.append("It is not given your HOME. To give it a file from there, add that to readable.")
        if self.command and (unfilled := self.command.unfilled_references):
            notes.append(f"Its arguments keep {unfilled[0]} as it is written, for the program to fill in from its env.")
        if self.confinement and self.confinement.shared:
            notes.append(f"All its users can read and change {', '.join(self.confinement.shared)}.")
        if self.confinement:
            notes += dict.fromkeys(self.confinement.notes)
        return [f"{self.resource}: {text.reveal(note)}" for note in notes]

    def take_over(self, earlier: "Upstream") -> None:
        """Go on with the earlier guard, and so with what it knows of tokens and tasks, if its options allow that."""
        if self.options.server == earlier.options.server:
            self.backend.health = earlier.backend.health
        elif isinstance(self.entry, StoredUpstream):
            return  # The earlier guard keeps users' credentials for a moment, and the URL may be another now.
        with suppress(InputError):
            earlier.guard.swap_options(self.options.guard)
            earlier.guard.backend = self.backend
            self.guard = earlier.guard

    def start(self) -> None:
        self.backend.start()
        self.guard.report_startup()
        if self._is_built_in:
            self._monitoring.start()

    async def stop(self) -> None:
        """Requests that are open may still finish."""
        await self._monitoring.stop()
        await self.backend.close()

    async def _monitor(self) -> None:
        slots = self._shared.command_listings if self.command else self._shared.http_listings
        await monitor.monitor(self.backend, self.guard.link, slots)

    @property
    def has_keys(self) -> bool:
        return bool(self.guard.tokens.keys.by_id)

    async def probe(self) -> None:
        """Bring `has_keys` and `listens` up to date. Anyone can ask, so it is done at most once a second."""
        if self._probing.running or clock.ticks() - self._probed_at > _PROBE_EVERY:
            await self._probing.wait()

    async def _probe(self) -> None:
        if not self.has_keys:
            with suppress(InputError, UnreachableError):
                await self.guard.tokens.keys.find(None)
        problem = await self.backend.why_unreachable()
        if problem:
            records.log_now_and_then(f"{self.resource} is not ready", problem)
        self.listens = not problem
        self._probed_at = clock.ticks()


def _add_to_confiner(command: Command, confiner: Confiner, earlier: Confiner | None) -> None:
    if command.is_confined:
        command.refuse_opening(confiner.private_paths)
        confinement.landlock_version()  # It raises where the system cannot confine.
    confiner.add(command.line, earlier)
