"""One upstream: its options, its guard, and the forwarder or bridge behind that."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from authsrv import clock
from authsrv.guard import Caller, Guard, UnreachableError, config
from authsrv.guard.options import KEYWORD_NAMES
from authsrv.protocol import text, urls
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp.tools import Viewer
from authsrv.proxy import credentials, plan, records
from authsrv.proxy.backends.http import Forwarder
from authsrv.proxy.backends.pool import Pool
from authsrv.proxy.backends.stdio import command
from authsrv.proxy.backends.stdio.bridge import Bridge
from authsrv.proxy.backends.stdio.children import Children
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.confinement import confiner as confinement
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.confinement.policy import Policy
from authsrv.single_flight import SharedTask

DEFAULT_TIMEOUT = 120
_PROBE_EVERY = 1
_PROBE_TIMEOUT = 2
# Secrets come from the environment, so that the file can be committed. Nothing of an upstream is public.
_GUARD_OPTIONS = KEYWORD_NAMES - {"secret", "seal_key", "public", "other_paths"}
_OWN_OPTIONS = {"name", "description", "url", "timeout", "secret_env", "identity_headers", "groups", "everyone"}
_OPTIONS = _GUARD_OPTIONS | _OWN_OPTIONS | credentials.OPTIONS | command.OPTIONS


@dataclass(frozen=True)
class BuiltIn:
    """What a proxy that runs inside authsrv is given by it."""

    new_secret: Callable[[str], str]
    """Makes the secret of a resource."""
    secret_paths: Sequence[Path]
    """The data folder, and the files of the secret key and the database's URL."""


@dataclass(frozen=True)
class Common:
    """What all upstreams of one proxy have in common."""

    settings: plan.Settings
    pool: Pool
    children: Children
    spare_seal_key: str
    """Seals ids if neither a seal key nor a lasting secret of the resource is given."""
    built_in: BuiltIn | None


class Upstream:
    def __init__(self, options: Mapping[str, Any], common: Common, confiner: Confiner) -> None:
        _refuse_unknown(options)
        self.name = text.clean(str(options.get("name", "")))
        self.description = text.clean(str(options.get("description", "")), 300)
        self.groups, self.everyone = _parse_who(options, common)
        self.guard = Guard(self._serve, **_guard_arguments(options, common))
        self.resource = self.guard.options.tokens.resource
        self.path = self.guard.options.tokens.resource_path
        self.url = ""
        self.command: Command | None = None
        self._pool = common.pool
        self._confiner = confiner
        timeout = _parse_timeout(options.get("timeout", DEFAULT_TIMEOUT))
        self._app: ASGIApp
        if "command" in options:
            self.command = _parse_command(options, common, self.guard)
            _add_to_confiner(self.command, confiner)
            self._app = Bridge(
                self.resource, self.command, confiner, common.children, timeout, self._report, self._last_missed_change
            )
        else:
            self.url = _parse_url(options.get("url"))
            if for_commands := sorted(command.CONFINEMENT_OPTIONS.intersection(options)):
                raise InputError(f"{for_commands[0]} is for a command. authsrv does not confine a server at a URL")
            self._app = Forwarder(
                self.url,
                common.pool,
                credentials.Credentials(options, has_secret=bool(self.guard.options.tokens.secret)),
                timeout=timeout,
                sends_identity=_parse_identity_headers(options.get("identity_headers")),
                is_on_login_origin=common.built_in is not None,
            )
        self.guard.on_refusal = partial(records.note_refusal, self.resource)
        self.listens = False
        """Whether it accepted a connection, or its command was found, when it was last probed."""
        self._probing = SharedTask(self._probe)
        self._probed_at = -math.inf

    @property
    def behind(self) -> str:
        """The command or the URL, without a query, which may hold a key."""
        return str(self.command or self.url.partition("?")[0])

    @cached_property
    def confinement(self) -> Policy | None:
        """What all users of a confined command can reach."""
        return self._confiner.describe(self.command.line) if self.command and self.command.is_confined else None

    @property
    def notes(self) -> list[str]:
        """What the operator should know of its command."""
        notes = []
        if self.command and not self.command.is_found:
            notes.append(f"The command {self.command.argv[0]} was not found, so calls will fail until it is installed.")
        if self.command and not self.command.is_confined:
            notes.append(
                "It is not confined. It can reach all that authsrv can: the secret key, and every user's files."
            )
        if self.command and self.confinement and "HOME" in self.command.env and "HOME" not in self.command.line.env:
            notes.append("It is not given your HOME. To give it a file from there, add that to readable.")
        if self.confinement and self.confinement.shared:
            notes.append(f"All its users can read and change {', '.join(self.confinement.shared)}.")
        if self.confinement:
            notes += dict.fromkeys(self.confinement.notes)
        return [f"{self.resource}: {text.reveal(note)}" for note in notes]

    def _serve(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._pool.serve(self._app, scope, receive, send)

    def _report(self, caller: Caller, failure: Refusal) -> None:
        records.note_refusal(self.resource, failure)
        self.guard.reporter.report_upstream_failure(caller.claims.get("gid"), failure)

    def _last_missed_change(self, caller: Caller) -> float:
        viewer = Viewer(caller.subject, caller.client_id, caller.organization)
        return self.guard.link.tool_rules.sent.last_missed_change(viewer)

    def take_over(self, earlier: "Upstream") -> None:
        """Go on with the earlier guard, and so with what it knows of tokens and tasks, if its options allow that."""
        with suppress(InputError):
            earlier.guard.swap_options(self.guard.options)
            earlier.guard.app = self.guard.app
            self.guard = earlier.guard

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
        self.listens = self.command.is_found if self.command else await self._accepts_connection()
        self._probed_at = clock.ticks()

    async def _accepts_connection(self) -> bool:
        address = urls.parse(self.url)
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                _, writer = await asyncio.open_connection(address.host.strip("[]"), address.port)
        except OSError as error:
            records.log_now_and_then(f"Cannot connect to the upstream of {self.resource}", repr(error))
            return False
        writer.close()
        return True


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in plan.IN_FILE:
            raise InputError(f"{name} is for the whole proxy, so it must stand above the first [[upstream]]")
        if name not in _OPTIONS:
            raise InputError(f"{name} is not an option.{text.did_you_mean(name, _OPTIONS | plan.IN_FILE)}")


def _parse_who(options: Mapping[str, Any], common: Common) -> tuple[list[str], bool]:
    groups = config.strings("groups", options.get("groups", ()))
    everyone = config.flag("everyone", options.get("everyone", False))
    if (groups or everyone) and not common.built_in:
        raise InputError("groups and everyone are for `authsrv serve --proxy`; here, use `authsrv resource set`")
    if groups and everyone:
        raise InputError("give groups or everyone, but not both")
    if "groups" in options and not (groups and all(name.strip(" ,") for name in groups)):
        raise InputError("groups needs the name of a group; for every user, write everyone = true")
    return groups, everyone


def _parse_identity_headers(given: object) -> bool | None:
    return None if given is None else config.flag("identity_headers", given)


def _parse_timeout(given: object) -> int:
    seconds = text.parse_duration(str(given))
    if seconds == 0:
        raise InputError("timeout must be a second or more; for slow tools, give a long one such as 1h")
    return seconds


def _parse_command(options: Mapping[str, Any], common: Common, guard: Guard) -> Command:
    if "url" in options:
        raise InputError("give a url or a command, but not both")
    if for_urls := sorted(credentials.OPTIONS.intersection(options)):
        raise InputError(f"{for_urls[0]} is for a url. A command takes ${{NAME}} or {{connection:NAME}} in its env")
    if common.settings.workers > 1:
        raise InputError("a command needs workers = 1, since each worker would start its own process for a user")
    data_dir = common.settings.data_dir
    parsed = Command.parse(options, data_dir, guard.options.tokens.resource_path)
    if parsed.services and not guard.options.tokens.secret:
        raise InputError(credentials.NEEDS_SECRET)
    if common.built_in:
        parsed.refuse_exposing(common.built_in.secret_paths)
    elif data_dir.expanduser().exists() or parsed.keeps_files:  # A proxy on its own may have no data at all.
        parsed.refuse_exposing([data_dir])
    return parsed


def _add_to_confiner(command: Command, confiner: Confiner) -> None:
    if command.is_confined:
        command.refuse_opening(confiner.private_paths)
        confinement.landlock_version()  # It raises where the system cannot confine.
    confiner.add(command.line)


def _parse_url(given: object) -> str:
    if given is None:
        raise InputError("url is missing; give the MCP server's URL, or else a command")
    url = config.url("url", given)
    try:
        urls.parse(url)
    except InputError as error:
        problem = str(error).replace("https://", "http:// or https://")  # An upstream may use either.
        raise InputError(f"the upstream's URL cannot be used: {problem}") from None
    return url


def _guard_arguments(options: Mapping[str, Any], common: Common) -> dict[str, Any]:
    arguments = {name: value for name, value in options.items() if name in _GUARD_OPTIONS}
    arguments["issuer"] = config.url("issuer", options.get("issuer"))
    arguments["resource"] = config.url("resource", options.get("resource"))
    arguments["seal_key"] = os.environ.get("AUTHSRV_SEAL_KEY") or None
    if "secret_env" in options:
        arguments["secret"] = credentials.from_environment("secret_env", options["secret_env"])
    elif arguments["seal_key"] is None:
        arguments["seal_key"] = common.spare_seal_key
    if common.built_in:
        urls.parse_server(arguments["resource"], "a resource")
        arguments["secret"] = common.built_in.new_secret(arguments["resource"])
    return arguments
