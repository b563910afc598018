"""Finding out which era a child speaks (MCP 2026-07-28, stdio, Backward Compatibility).

A child keeps to the era of its first request. So we open in the era of the client that caused its start, and fall back.
"""

import asyncio
from collections.abc import Callable

from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.proxy import eras
from authsrv.proxy.backends.stdio.revisions import ChildInfo
from authsrv.proxy.eras import MODERN

PROBE_WITHIN = 3.0
"""Some legacy servers never answer a method that they do not know."""
_UNNAMED = {"name": "stdio server", "version": "0"}

Ask = Callable[[str, JsonObject], asyncio.Future[JsonObject]]
"""Sends a request. The future gets the response, or an empty object if the process ends."""


class RefusedError(Exception):
    """The child has refused `initialize`. The message is its answer."""

    def __init__(self, answer: object, revision_to_try: str | None = None) -> None:
        super().__init__(answer)
        self.revision_to_try = revision_to_try


async def perform(ask: Ask, legacy_capabilities: JsonObject, legacy_revision: str, *, modern_first: bool) -> ChildInfo:
    def probe() -> asyncio.Future[JsonObject]:
        return ask("server/discover", {"_meta": eras.envelope({})})

    discovery = None
    if modern_first:
        discovery = probe()
        await asyncio.wait([discovery], timeout=PROBE_WITHIN)
        if discovery.done() and (server := _modern_server(discovery.result())):
            return server

    hello = {
        "protocolVersion": legacy_revision,
        "capabilities": legacy_capabilities,
        "clientInfo": eras.OUR_INFO,
    }
    answer = await ask("initialize", hello)
    if server := _legacy_server(answer):
        return server
    if named := _other_revision_named(answer.get("error"), legacy_revision):
        raise RefusedError(answer["error"], named)
    # It may be modern only, or may have been slow to start and have taken the probe after all.
    if discovery is None:
        discovery = probe()
    server = _modern_server(await discovery)
    if server is None:
        raise RefusedError(answer.get("error") or answer.get("result"))
    return server


def _other_revision_named(error: object, refused: str) -> str | None:
    """A server should answer with a revision that it speaks. Some refuse, and name theirs anywhere in the error."""
    said = str(error)
    if MODERN in said:
        return None
    return max((revision for revision in eras.LEGACY if revision < refused and revision in said), default=None)


def _modern_server(response: JsonObject) -> ChildInfo | None:
    result = object_at(response, "result")
    versions = result.get("supportedVersions")
    if not isinstance(versions, list) or MODERN not in versions:
        return None
    info = object_at(result, "_meta", eras.SERVER_INFO_KEY) or _UNNAMED
    return ChildInfo(MODERN, object_at(result, "capabilities"), info, result.get("instructions"))


def _legacy_server(response: JsonObject) -> ChildInfo | None:
    result = object_at(response, "result")
    version = result.get("protocolVersion")
    if not isinstance(version, str) or version >= MODERN:
        return None
    info = object_at(result, "serverInfo") or _UNNAMED
    return ChildInfo(version, object_at(result, "capabilities"), info, result.get("instructions"))
