"""What differs between the eras of MCP, for the parts of the proxy that answer clients themselves.

As in the specification, *legacy* revisions open with `initialize`, and *modern* ones say it all in each `_meta`.
"""

import base64
import functools

from authsrv.guard.call.request import Request
from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import CAPABILITIES_KEY, VERSION_KEY, JsonObject, RpcError, object_at
from authsrv.protocol.mcp.message import Message

MODERN = jsonrpc.MODERN_SINCE
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
LEGACY_RESOURCE_NOT_FOUND = -32002
OUR_INFO = {"name": "authsrv", "version": "1"}

_PREFIX = "io.modelcontextprotocol/"
APPS_EXTENSION = f"{_PREFIX}ui"
LOG_LEVEL_KEY = f"{_PREFIX}logLevel"
SERVER_INFO_KEY = f"{_PREFIX}serverInfo"
CLIENT_INFO_KEY = f"{_PREFIX}clientInfo"
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

_SUPPORTED = (MODERN, *reversed(LEGACY))
_MAX_CAPABILITIES_IN_SESSION = 400
_CACHEABLE = frozenset(("tools/list", "prompts/list", "resources/list", "resources/templates/list", "resources/read"))
# MCP 2026-07-28, Streamable HTTP: these errors have a status of their own.
_MODERN_STATUS = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    jsonrpc.HEADER_MISMATCH: 400,
    MISSING_CAPABILITY: 400,
    UNSUPPORTED_VERSION: 400,
}


def opens_session(message: Message) -> bool:
    return message.method == "initialize" and VERSION_KEY not in message.meta


def version_of(request: Request, first: Message) -> str:
    """The revision that the client speaks. Raises RpcError for one that we do not know."""
    if opens_session(first):
        asked = first.params.get("protocolVersion")
        return asked if asked in LEGACY else LEGACY[-1]
    version = request.headers.get(b"mcp-protocol-version", b"2025-03-26").decode("latin-1")
    if version == MODERN:
        _require_envelope(first)
    elif version not in LEGACY:
        supported = {"supported": _SUPPORTED, "requested": version}
        raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", 400, first.id, supported)
    return version


def _require_envelope(message: Message) -> None:
    """A modern server would refuse such a request, but it may see only the `_meta` that we write."""
    if message.is_request and not (VERSION_KEY in message.meta and CAPABILITIES_KEY in message.meta):
        description = f"params._meta must have {VERSION_KEY} and {CAPABILITIES_KEY}."
        raise RpcError(jsonrpc.INVALID_PARAMS, description, 400, message.id)


def envelope(capabilities: JsonObject) -> JsonObject:
    """The `_meta` that every modern request needs."""
    return {VERSION_KEY: MODERN, CAPABILITIES_KEY: capabilities, CLIENT_INFO_KEY: OUR_INFO}


def new_session(capabilities: JsonObject) -> str:
    """The id holds all that we need of a session, so none is stored, and each outlives processes and restarts."""
    encoded = base64.urlsafe_b64encode(jsontext.encode_message(_within_size(capabilities)))
    return f"{secret.new_id()}~{encoded.decode()}"


def capabilities_in(session: str) -> JsonObject:
    """Do not change the result: it is cached."""
    return _decode_capabilities(session.partition("~")[2])


@functools.lru_cache(256)
def _decode_capabilities(encoded: str) -> JsonObject:
    try:
        return object_at(jsontext.loads(base64.urlsafe_b64decode(encoded), exact=True))
    except (InputError, ValueError):
        return {}


def _within_size(capabilities: JsonObject) -> JsonObject:
    """Large ones lose their details."""
    if len(jsontext.encode_message(capabilities)) > _MAX_CAPABILITIES_IN_SESSION:
        return {name: {} for name in capabilities}
    return capabilities


def for_other_era(capabilities: JsonObject) -> JsonObject:
    """MCP Apps (SEP-1865) work alike in both eras. Sampling, elicitation and tasks do not."""
    settings = object_at(capabilities, "extensions").get(APPS_EXTENSION)
    return _within_size({"extensions": {APPS_EXTENSION: settings}}) if isinstance(settings, dict) else {}


def introduction(version: str, info: JsonObject, capabilities: JsonObject, instructions: object) -> JsonObject:
    """The result of `server/discover` if the version is modern, and else of `initialize`."""
    result: JsonObject = {"capabilities": capabilities}
    if isinstance(instructions, str):
        result["instructions"] = instructions
    if version != MODERN:
        return result | {"protocolVersion": version, "serverInfo": info}
    return result | {
        "resultType": "complete",
        "supportedVersions": _SUPPORTED,
        "ttlMs": 0,
        "cacheScope": "private",
        "_meta": {SERVER_INFO_KEY: info},
    }


def as_modern_result(result: JsonObject, method: str | None) -> JsonObject:
    result.setdefault("resultType", "complete")
    if method in _CACHEABLE:
        result.setdefault("ttlMs", 0)
        result["cacheScope"] = "private"  # A server may believe that it has only one user.
    return result


def as_legacy_result(result: JsonObject) -> JsonObject:
    return {key: value for key, value in result.items() if key not in ("resultType", "ttlMs", "cacheScope")}


def as_modern_error(error: object) -> object:
    if object_at(error).get("code") == LEGACY_RESOURCE_NOT_FOUND:
        return object_at(error) | {"code": jsonrpc.INVALID_PARAMS}
    return error


def modern_status(response: Message) -> int:
    """The HTTP status under which a modern client is sent this response."""
    code = object_at(response.fields, "error").get("code")
    return _MODERN_STATUS.get(code, 200) if isinstance(code, int) else 200
