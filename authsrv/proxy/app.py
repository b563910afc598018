"""The proxy: its configuration, and the choice among its upstreams."""

import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send

from authsrv import files
from authsrv.guard import Guard, config
from authsrv.protocol import text, tomlfile, urls
from authsrv.protocol.errors import InputError
from authsrv.proxy import credentials
from authsrv.proxy.forward import Forwarder

# Secrets come from the environment, so that the file can be committed. Nothing of an upstream is public.
_GUARD_OPTIONS = inspect.signature(Guard).parameters.keys() - {"app", "secret", "seal_key", "public"}
_OPTIONS = _GUARD_OPTIONS | {"url", "timeout", "secret_env"} | credentials.OPTIONS
DEFAULT_TIMEOUT = 120


@dataclass(frozen=True)
class Plan:
    """Where the proxy listens, and the options of each upstream, not yet validated."""

    host: str
    port: int
    upstreams: Sequence[Mapping[str, Any]]


def load(path: Path) -> Plan:
    """Read the TOML file. Options at its top hold for every upstream that does not set its own."""
    shared = _normalize_keys(tomlfile.loads(files.read(path), str(path)))
    host = shared.pop("host", "127.0.0.1")
    port = shared.pop("port", 0)
    tables = shared.pop("upstream", None)
    if isinstance(tables, dict):  # Written as [upstream], with single brackets.
        tables = [tables]
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} needs at least one [[upstream]] table")
    if not str(port).isdecimal() or int(port) > 65535:
        raise InputError(f"{path}: port must be a number from 1 to 65535")
    return Plan(str(host).strip(), int(port), [shared | _normalize_keys(table) for table in tables])


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower().replace("-", "_"): value for name, value in table.items()}


def _build_forwarder(options: Mapping[str, Any]) -> Forwarder:
    url = config.url("url", options.get("url"))
    resource = config.url("resource", options.get("resource"))
    urls.parse_server(resource, "a resource")
    try:
        urls.parse(url)
    except InputError as error:
        problem = str(error).replace("https://", "http:// or https://")  # An upstream may use either.
        raise InputError(f"the upstream's URL cannot be used: {problem}") from None
    timeout = text.parse_duration(str(options.get("timeout", DEFAULT_TIMEOUT)))
    return Forwarder(url, resource, credentials.Credentials(options), timeout)


def _guard_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in options.items() if name in _GUARD_OPTIONS}
    arguments["issuer"] = config.url("issuer", options.get("issuer"))
    arguments["seal_key"] = os.environ.get("AUTHSRV_SEAL_KEY") or None
    if "secret_env" in options:
        arguments["secret"] = credentials.from_environment("secret_env", options["secret_env"])
    return arguments


class Proxy:
    """An ASGI app with one guard and one forwarder for each upstream."""

    def __init__(self, upstreams: Sequence[Mapping[str, Any]]) -> None:
        self.guards: list[Guard] = []
        self._forwarders: list[Forwarder] = []
        self._by_resource_path: dict[str, Guard] = {}
        for number, options in enumerate(upstreams, 1):
            try:
                self._add_upstream(options)
            except InputError as error:
                prefix = f"upstream {number}: " if len(upstreams) > 1 else ""
                raise InputError(f"{prefix}{error}") from None

    def _add_upstream(self, options: Mapping[str, Any]) -> None:
        unknown = [name for name in options if name not in _OPTIONS]
        if unknown:
            raise InputError(f"{unknown[0]} is not an option.{text.did_you_mean(unknown[0], _OPTIONS)}")
        forwarder = _build_forwarder(options)
        guard = Guard(forwarder, **_guard_arguments(options))
        path = guard.options.tokens.resource_path
        if path in self._by_resource_path:
            raise InputError("its resource has the same path as an earlier one; give each its own, or its own proxy")
        self.guards.append(guard)
        self._forwarders.append(forwarder)
        self._by_resource_path[path] = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        else:
            guard = self._guard_for(scope["path"].rstrip("/"))
            await guard(scope, receive, send)

    def _guard_for(self, path: str) -> Guard:
        """Choose by path alone: the caller can put anything in the Host header."""
        if path in self._by_resource_path:
            return self._by_resource_path[path]
        # Every guard serves metadata at the root. That goes to the resource which is the origin itself, if one is.
        at_origin = self._by_resource_path.get("")
        candidates = [at_origin, *self.guards] if at_origin else self.guards
        for guard in candidates:
            if guard.metadata.serves(path, guard.options):
                return guard
        return self.guards[0]

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()  # lifespan.startup
        await send({"type": "lifespan.startup.complete"})
        await receive()  # lifespan.shutdown
        await self.aclose()
        await send({"type": "lifespan.shutdown.complete"})

    async def aclose(self) -> None:
        for guard, forwarder in zip(self.guards, self._forwarders, strict=True):
            await guard.aclose()
            await forwarder.aclose()

    def run(self, host: str, port: int) -> None:
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
        uvicorn.run(
            self,
            host=host,
            port=port,
            workers=1,
            ws="none",
            timeout_graceful_shutdown=5,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
        )
