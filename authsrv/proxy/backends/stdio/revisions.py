"""Carrying messages between clients and children of either era of MCP.

As in the specification, *legacy* revisions open with `initialize`, and *modern* ones say it all in each `_meta`.
"""

import base64
import functools
from dataclasses import dataclass
from typing import Any, Self

from authsrv.guard.call.request import Request
from authsrv.guard.context import Caller
from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import CAPABILITIES_KEY, VERSION_KEY, JsonObject, RpcError, object_at
from authsrv.protocol.mcp.message import Message

MODERN = jsonrpc.MODERN_SINCE
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_SUPPORTED = (MODERN, *reversed(LEGACY))
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
CLIENT_INFO = {"name": "authsrv", "version": "1"}

_PREFIX = "io.modelcontextprotocol/"
_APPS_EXTENSION = f"{_PREFIX}ui"
LOG_LEVEL_KEY = f"{_PREFIX}logLevel"
SERVER_INFO_KEY = f"{_PREFIX}serverInfo"
_CLIENT_INFO_KEY = f"{_PREFIX}clientInfo"
# We write these ourselves. A client's own are dropped, in any spelling that a child might take for them.
_OUR_META_KEYS = frozenset(
    map(jsonrpc.fold, ("progressToken", VERSION_KEY, CAPABILITIES_KEY, _CLIENT_INFO_KEY, LOG_LEVEL_KEY))
)
_USUAL_PARAMS = frozenset(("name", "arguments", "uri", "cursor", "_meta"))
# An allowlist, and `roots` must never be on it: server-filesystem would replace its allowed folders with the client's.
CAPABILITY_FOR = {"sampling/createMessage": "sampling", "elicitation/create": "elicitation"}
_CLIENT_CAPABILITIES = (*CAPABILITY_FOR.values(), "extensions")
_MAX_CAPABILITIES_IN_SESSION = 400
_CACHEABLE = frozenset(("tools/list", "prompts/list", "resources/list", "resources/templates/list", "resources/read"))
_LEGACY_RESOURCE_NOT_FOUND = -32002


@dataclass(frozen=True)
class ChildInfo:
    """What a child said of itself as it started."""

    version: str
    capabilities: JsonObject
    info: JsonObject
    instructions: object

    @property
    def is_modern(self) -> bool:
        return self.version == MODERN


@dataclass(slots=True)
class Sender:
    """The client that sent one HTTP request."""

    caller: Caller
    version: str
    session: str
    """Empty for a modern client, and for a legacy one that sends no session id."""
    capabilities: JsonObject
    """Those of the client's that a child may hear of. Do not change it: it is cached."""

    @classmethod
    def of(cls, request: Request) -> Self:
        """Raises RpcError for a revision that we do not know."""
        first = request.messages[0] if request.messages else Message.of({})
        version = request.headers.get(b"mcp-protocol-version", b"2025-03-26").decode("latin-1")
        if first.method == "initialize" and VERSION_KEY not in first.meta:
            asked = first.params.get("protocolVersion")
            version = asked if asked in LEGACY else LEGACY[-1]
            session = _new_session(object_at(first.params, "capabilities"))
        elif version == MODERN:
            _require_envelope(first)
            return cls(request.caller, version, "", _allowed(object_at(first.meta, CAPABILITIES_KEY)))
        elif version in LEGACY:
            session = request.changed_headers.get(b"mcp-session-id", b"").decode("latin-1")  # Without its seal.
        else:
            supported = {"supported": _SUPPORTED, "requested": version}
            raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", 400, first.id, supported)
        return cls(request.caller, version, session, _capabilities_in_session(session.partition("~")[2]))

    @property
    def is_modern(self) -> bool:
        return self.version == MODERN

    @property
    def identity(self) -> tuple[object, ...]:
        """Request ids are unique only within this."""
        return self.caller.subject, self.caller.client_id, self.caller.organization, self.session

    def capabilities_for(self, *, modern_child: bool, is_shared: bool) -> JsonObject:
        """What a child may be told that this client can do."""
        if is_shared:
            return {}
        if modern_child == self.is_modern:
            return self.capabilities
        return _within_size(_only_apps_extension(self.capabilities))


def _require_envelope(message: Message) -> None:
    """A modern child would refuse such a request, but it sees only the `_meta` that we write."""
    if message.is_request and not (VERSION_KEY in message.meta and CAPABILITIES_KEY in message.meta):
        description = f"params._meta must have {VERSION_KEY} and {CAPABILITIES_KEY}."
        raise RpcError(jsonrpc.INVALID_PARAMS, description, 400, message.id)


@functools.lru_cache(256)
def _capabilities_in_session(encoded: str) -> JsonObject:
    try:
        return _allowed(object_at(jsontext.loads(base64.urlsafe_b64decode(encoded), exact=True)))
    except (InputError, ValueError):
        return {}


def _only_apps_extension(capabilities: JsonObject) -> JsonObject:
    """MCP Apps (SEP-1865) work alike in both eras. Sampling, elicitation and tasks do not."""
    settings = object_at(capabilities, "extensions").get(_APPS_EXTENSION)
    return {"extensions": {_APPS_EXTENSION: settings}} if isinstance(settings, dict) else {}


def _within_size(capabilities: JsonObject) -> JsonObject:
    """Large ones lose their details."""
    if len(jsontext.encode_message(capabilities)) > _MAX_CAPABILITIES_IN_SESSION:
        return {name: {} for name in capabilities}
    return capabilities


def _allowed(capabilities: JsonObject) -> JsonObject:
    return {name: capabilities[name] for name in _CLIENT_CAPABILITIES if isinstance(capabilities.get(name), dict)}


def _new_session(capabilities: JsonObject) -> str:
    """The id holds all that we need of a session, so none is stored, and each outlives processes and restarts."""
    kept = _within_size(_allowed(capabilities))
    return f"{secret.new_id()}~{base64.urlsafe_b64encode(jsontext.encode_message(kept)).decode()}"


def envelope(capabilities: JsonObject) -> JsonObject:
    """The `_meta` that every modern request needs."""
    return {VERSION_KEY: MODERN, CAPABILITIES_KEY: capabilities, _CLIENT_INFO_KEY: CLIENT_INFO}


def introduction(server: ChildInfo, client: Sender, *, is_shared: bool) -> JsonObject:
    """The result of the client's `initialize` or `server/discover`, which never reach the child."""
    result: JsonObject = {"capabilities": _server_capabilities(server, client, is_shared)}
    if isinstance(server.instructions, str):
        result["instructions"] = server.instructions
    if not client.is_modern:
        return result | {"protocolVersion": min(client.version, server.version), "serverInfo": server.info}
    return result | {
        "resultType": "complete",
        "supportedVersions": _SUPPORTED,
        "ttlMs": 0,
        "cacheScope": "private",
        "_meta": {SERVER_INFO_KEY: server.info},
    }


def _server_capabilities(server: ChildInfo, client: Sender, is_shared: bool) -> JsonObject:
    """Promise only what gets through."""
    if server.is_modern != client.is_modern:  # Notifications of changes, logging and tasks differ between the eras.
        common = ("tools", "prompts", "resources", "completions")
        return {name: {} for name in common if name in server.capabilities} | _only_apps_extension(server.capabilities)
    capabilities = dict(server.capabilities)
    if is_shared:
        capabilities.pop("logging", None)
        capabilities.pop("tasks", None)
        if not server.is_modern and "resources" in capabilities:
            capabilities["resources"] = object_at(capabilities, "resources") | {"subscribe": False}
    return capabilities


def params_for_child(
    request: Message, client: Sender, server: ChildInfo, call_id: int, *, is_shared: bool
) -> JsonObject:
    """The call's id is also its progress token, since sessions choose the same tokens as they do the same ids."""
    params = dict(request.params)
    sent_meta = object_at(params.pop("_meta", None))
    if is_shared:  # After a restart, one user's task could get the id that another user still holds.
        params.pop("task", None)
    for key in params.keys() - _USUAL_PARAMS:
        if jsonrpc.fold(key) == "inputresponses":
            responses = params.pop(key)
            if key == "inputResponses" and not is_shared:
                params[key] = _without_roots(object_at(responses))

    meta = {key: value for key, value in sent_meta.items() if jsonrpc.fold(key) not in _OUR_META_KEYS}
    if "progressToken" in sent_meta:
        meta["progressToken"] = call_id
    if server.is_modern:
        meta |= envelope(client.capabilities_for(modern_child=True, is_shared=is_shared))
        if LOG_LEVEL_KEY in sent_meta and not is_shared:
            meta[LOG_LEVEL_KEY] = sent_meta[LOG_LEVEL_KEY]
    if meta:
        params["_meta"] = meta
    return params


def _without_roots(input_responses: JsonObject) -> JsonObject:
    """A modern client can send an answer that nobody asked for."""
    return {key: answer for key, answer in input_responses.items() if not has_roots(answer)}


def has_roots(answer: object) -> bool:
    return not isinstance(answer, dict) or "roots" in map(jsonrpc.fold, answer)


def reply_for_client(
    response: Message, request: Message, client: Sender, server: ChildInfo, *, is_shared: bool
) -> Message:
    """The child's response to this request, with the client's id and in the client's era."""
    if response.is_error:
        error = response.fields["error"]
        if client.is_modern and object_at(error).get("code") == _LEGACY_RESOURCE_NOT_FOUND:
            error = error | {"code": jsonrpc.INVALID_PARAMS}
        return Message.response(request.id, error=error)
    result = response.fields["result"]
    if not isinstance(result, dict):
        return Message.response(request.id, result=result)
    if result.get("resultType") == "input_required":
        if problem := _why_no_input(result, client, is_shared):
            return request.error_reply(f"The MCP server asks for input, {problem}.")
    elif not client.is_modern and server.is_modern:
        result = {key: value for key, value in result.items() if key not in ("resultType", "ttlMs", "cacheScope")}
    elif client.is_modern:
        result.setdefault("resultType", "complete")
        if request.method in _CACHEABLE:
            result.setdefault("ttlMs", 0)
            result["cacheScope"] = "private"  # A child believes that it has only one user.
    return Message.response(request.id, result=result)


def _why_no_input(result: JsonObject, client: Sender, is_shared: bool) -> str:
    requests: Any = result.get("inputRequests") or {}
    if not client.is_modern:
        return f"which only a client of MCP {MODERN} can give it"
    if requests and is_shared:
        return "which a process that users share may not"
    if not isinstance(requests, dict) or not all(map(_may_be_relayed, requests.values())):
        return "and only sampling and elicitation are relayed"
    return ""


def _may_be_relayed(request: object) -> bool:
    return str(object_at(request).get("method")) in CAPABILITY_FOR
