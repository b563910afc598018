"""One upstream: its options, its guard and its forwarder."""

import asyncio
import inspect
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from authsrv import clock
from authsrv.guard import Guard, UnreachableError, config
from authsrv.guard.background import SharedTask
from authsrv.protocol import text, urls
from authsrv.protocol.errors import InputError
from authsrv.proxy import credentials, plan, records
from authsrv.proxy.forward import Forwarder
from authsrv.proxy.pool import Pool

DEFAULT_TIMEOUT = 120
_PROBE_EVERY = 1
_PROBE_TIMEOUT = 2
# Secrets come from the environment, so that the file can be committed. Nothing of an upstream is public.
_GUARD_OPTIONS = inspect.signature(Guard).parameters.keys() - {"app", "secret", "seal_key", "public", "other_paths"}
_OPTIONS = _GUARD_OPTIONS | {"url", "timeout", "secret_env", "identity_headers"} | credentials.OPTIONS


class Upstream:
    def __init__(self, options: Mapping[str, Any], pool: Pool, spare_seal_key: str) -> None:
        """`spare_seal_key` seals ids if neither a seal key nor the resource's secret is given."""
        _refuse_unknown(options)
        self.url = _parse_url(options.get("url"))
        forwarder = Forwarder(
            self.url,
            pool,
            credentials.Credentials(options),
            timeout=_parse_timeout(options.get("timeout", DEFAULT_TIMEOUT)),
            sends_identity=config.flag("identity_headers", options.get("identity_headers", True)),
        )
        self.guard = Guard(forwarder, **_guard_arguments(options, spare_seal_key))
        self.resource = self.guard.options.tokens.resource
        self.path = self.guard.options.tokens.resource_path
        self.guard.on_refusal = partial(records.note_refusal, self.resource)
        self.listens = False
        """Whether it accepted a connection when it was last probed."""
        self._probing = SharedTask(self._probe)
        self._probed_at = -math.inf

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
        address = urls.parse(self.url)
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                _, writer = await asyncio.open_connection(address.host.strip("[]"), address.port)
        except OSError as error:
            records.log_now_and_then(f"Cannot connect to the upstream of {self.resource}", repr(error))
            self.listens = False
        else:
            writer.close()
            self.listens = True
        self._probed_at = clock.ticks()


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    for name in options:
        if name in plan.IN_FILE:
            raise InputError(f"{name} is for the whole proxy, so it must stand above the first [[upstream]]")
        if name not in _OPTIONS:
            raise InputError(f"{name} is not an option.{text.did_you_mean(name, _OPTIONS | plan.IN_FILE)}")


def _parse_timeout(given: object) -> int:
    seconds = text.parse_duration(str(given))
    if seconds == 0:
        raise InputError("timeout must be a second or more; for slow tools, give a long one such as 1h")
    return seconds


def _parse_url(given: object) -> str:
    url = config.url("url", given)
    try:
        urls.parse(url)
    except InputError as error:
        problem = str(error).replace("https://", "http:// or https://")  # An upstream may use either.
        raise InputError(f"the upstream's URL cannot be used: {problem}") from None
    return url


def _guard_arguments(options: Mapping[str, Any], spare_seal_key: str) -> dict[str, Any]:
    arguments = {name: value for name, value in options.items() if name in _GUARD_OPTIONS}
    arguments["issuer"] = config.url("issuer", options.get("issuer"))
    arguments["resource"] = config.url("resource", options.get("resource"))
    arguments["seal_key"] = os.environ.get("AUTHSRV_SEAL_KEY") or None
    if "secret_env" in options:
        arguments["secret"] = credentials.from_environment("secret_env", options["secret_env"])
    elif arguments["seal_key"] is None:
        arguments["seal_key"] = spare_seal_key
    return arguments
