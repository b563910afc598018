"""Carrying messages between clients and children of either era of MCP.

As in the specification, *legacy* revisions open with `initialize`, and *modern* ones say it all in each `_meta`.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from authsrv.guard.context import Caller
from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import CAPABILITIES_KEY, VERSION_KEY, Message, RpcError, object_at

MODERN = jsonrpc.STATELESS_SINCE
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
METHOD_NOT_FOUND = -32601
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
CLIENT_INFO = {"name": "authsrv", "version": "1"}

_PREFIX = "io.modelcontextprotocol/"
SUBSCRIPTION_KEY = f"{_PREFIX}subscriptionId"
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
class Server:
    """What a child said of itself as it started."""

    version: str
    capabilities: Message
    info: Message
    instructions: object

    @property
    def is_modern(self) -> bool:
        return self.version == MODERN


@dataclass(slots=True)
class Client:
    """The sender of one HTTP request."""

    caller: Caller
    version: str
    session: str
    """Empty for a modern client, and for a legacy one that sends no session id."""
    first_message: Message

    @classmethod
    def of(cls, caller: Caller, headers: Mapping[bytes, bytes], first_message: Message) -> Self:
        version = headers.get(b"mcp-protocol-version", b"2025-03-26").decode("latin-1")
        if first_message.get("method") == "initialize":
            params = object_at(first_message, "params")
            asked = params.get("protocolVersion")
            version = asked if asked in LEGACY else LEGACY[-1]
            return cls(caller, version, _new_session(object_at(params, "capabilities")), first_message)
        if version == MODERN:
            return cls(caller, version, "", first_message)
        if version not in LEGACY:
            supported = {"supported": [MODERN, *reversed(LEGACY)], "requested": version}
            request_id = jsonrpc.request_id(first_message)
            raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", 400, request_id, supported)
        return cls(caller, version, headers.get(b"mcp-session-id", b"").decode("latin-1"), first_message)

    @property
    def is_modern(self) -> bool:
        return self.version == MODERN

    @property
    def identity(self) -> tuple[object, ...]:
        """Request ids are unique only within this."""
        return self.caller.subject, self.caller.client_id, self.caller.organization, self.session

    def capabilities_for(self, *, modern_child: bool, is_shared: bool) -> Message:
        """What a child may be told that this client can do."""
        if is_shared or modern_child != self.is_modern:
            return {}
        if self.is_modern:
            return _allowed(object_at(self.first_message, "params", "_meta", CAPABILITIES_KEY))
        try:
            encoded = self.session.partition("~")[2]
            return _allowed(object_at(jsontext.loads(base64.urlsafe_b64decode(encoded), exact=True)))
        except (InputError, ValueError):
            return {}


def _allowed(capabilities: Message) -> Message:
    return {name: capabilities[name] for name in _CLIENT_CAPABILITIES if isinstance(capabilities.get(name), dict)}


def _new_session(capabilities: Message) -> str:
    """The id holds all that we need of a session, so none is stored, and each outlives processes and restarts."""
    kept = _allowed(capabilities)
    if len(jsontext.encode_message(kept)) > _MAX_CAPABILITIES_IN_SESSION:
        kept = {name: {} for name in kept}
    return f"{secret.new_id()}~{base64.urlsafe_b64encode(jsontext.encode_message(kept)).decode()}"


def envelope(capabilities: Message) -> Message:
    """The `_meta` that every modern request needs."""
    return {VERSION_KEY: MODERN, CAPABILITIES_KEY: capabilities, _CLIENT_INFO_KEY: CLIENT_INFO}


def introduction(server: Server, client: Client, *, is_shared: bool) -> Message:
    """The result of the client's `initialize` or `server/discover`, which never reach the child."""
    result: Message = {"capabilities": _server_capabilities(server, client, is_shared)}
    if isinstance(server.instructions, str):
        result["instructions"] = server.instructions
    if not client.is_modern:
        return result | {"protocolVersion": min(client.version, server.version), "serverInfo": server.info}
    return result | {
        "resultType": "complete",
        "supportedVersions": [MODERN],
        "ttlMs": 0,
        "cacheScope": "private",
        "_meta": {SERVER_INFO_KEY: server.info},
    }


def _server_capabilities(server: Server, client: Client, is_shared: bool) -> Message:
    """Promise only what gets through."""
    if server.is_modern != client.is_modern:  # Notifications of changes, logging and tasks differ between the eras.
        return {name: {} for name in ("tools", "prompts", "resources", "completions") if name in server.capabilities}
    capabilities = dict(server.capabilities)
    if is_shared:
        capabilities.pop("logging", None)
        capabilities.pop("tasks", None)
        if not server.is_modern and "resources" in capabilities:
            capabilities["resources"] = object_at(capabilities, "resources") | {"subscribe": False}
    return capabilities


def params_for_child(request: Message, client: Client, server: Server, call_id: int, *, is_shared: bool) -> Message:
    """The call's id is also its progress token, since sessions choose the same tokens as they do the same ids."""
    params = dict(object_at(request, "params"))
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


def _without_roots(input_responses: Message) -> Message:
    """A modern client can send an answer that nobody asked for."""
    return {key: answer for key, answer in input_responses.items() if not has_roots(answer)}


def has_roots(answer: object) -> bool:
    return not isinstance(answer, dict) or "roots" in map(jsonrpc.fold, answer)


def is_error(response: Message) -> bool:
    """Some servers write `"error": null` beside a result."""
    return response.get("error") is not None or "result" not in response


def response_for_client(response: Message, method: str, client: Client, server: Server, *, is_shared: bool) -> Message:
    """Return the `result` or `error` member of the child's response, in the client's era."""
    if is_error(response):
        error = response["error"]
        if client.is_modern and object_at(error).get("code") == _LEGACY_RESOURCE_NOT_FOUND:
            error = error | {"code": jsonrpc.INVALID_PARAMS}
        return {"error": error}
    result = response["result"]
    if not isinstance(result, dict):
        return {"result": result}
    if result.get("resultType") == "input_required":
        if problem := _why_no_input(result, client, is_shared):
            return {"error": {"code": jsonrpc.INTERNAL_ERROR, "message": f"The MCP server asks for input, {problem}."}}
    elif not client.is_modern and server.is_modern:
        result = {key: value for key, value in result.items() if key not in ("resultType", "ttlMs", "cacheScope")}
    elif client.is_modern:
        result.setdefault("resultType", "complete")
        if method in _CACHEABLE:
            result.setdefault("ttlMs", 0)
            result["cacheScope"] = "private"  # A child believes that it has only one user.
    return {"result": result}


def _why_no_input(result: Message, client: Client, is_shared: bool) -> str:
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
