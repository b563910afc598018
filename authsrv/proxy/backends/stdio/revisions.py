"""Carrying messages between clients and children of either era of MCP."""

from dataclasses import dataclass
from typing import Any, Self

from authsrv.guard.call.request import Request
from authsrv.guard.context import Caller
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import CAPABILITIES_KEY, VERSION_KEY, JsonObject, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import eras
from authsrv.proxy.eras import LOG_LEVEL_KEY, MODERN

# We write these ourselves. A client's own are dropped, in any spelling that a child might take for them.
_OUR_META_KEYS = frozenset(
    map(jsonrpc.fold, ("progressToken", VERSION_KEY, CAPABILITIES_KEY, eras.CLIENT_INFO_KEY, LOG_LEVEL_KEY))
)
_USUAL_PARAMS = frozenset(("name", "arguments", "uri", "cursor", "_meta"))
# An allowlist, and `roots` must never be on it: server-filesystem would replace its allowed folders with the client's.
CAPABILITY_FOR = {"sampling/createMessage": "sampling", "elicitation/create": "elicitation"}
_CLIENT_CAPABILITIES = (*CAPABILITY_FOR.values(), "extensions")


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
    """Those of the client's that a child may hear of. Do not change them: they are cached."""

    @classmethod
    def of(cls, request: Request) -> Self:
        """Raises RpcError for a revision that we do not know."""
        first = request.messages[0] if request.messages else Message.of({})
        version = eras.version_of(request, first)
        if version == MODERN:
            return cls(request.caller, version, "", _allowed(object_at(first.meta, CAPABILITIES_KEY)))
        if eras.opens_session(first):
            session = eras.new_session(_allowed(object_at(first.params, "capabilities")))
        else:
            session = request.changed_headers.get(b"mcp-session-id", b"").decode("latin-1")  # Without its seal.
        return cls(request.caller, version, session, _allowed(eras.capabilities_in(session)))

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
        return eras.for_other_era(self.capabilities)


def _allowed(capabilities: JsonObject) -> JsonObject:
    return {name: capabilities[name] for name in _CLIENT_CAPABILITIES if isinstance(capabilities.get(name), dict)}


def introduction(server: ChildInfo, client: Sender, *, is_shared: bool) -> JsonObject:
    """The result of the client's `initialize` or `server/discover`, which never reach the child."""
    version = MODERN if client.is_modern else min(client.version, server.version)
    capabilities = _server_capabilities(server, client, is_shared)
    return eras.introduction(version, server.info, capabilities, server.instructions)


def _server_capabilities(server: ChildInfo, client: Sender, is_shared: bool) -> JsonObject:
    """Promise only what gets through."""
    if server.is_modern != client.is_modern:  # Notifications of changes, logging and tasks differ between the eras.
        common = ("tools", "prompts", "resources", "completions")
        return {name: {} for name in common if name in server.capabilities} | eras.for_other_era(server.capabilities)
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
        meta |= eras.envelope(client.capabilities_for(modern_child=True, is_shared=is_shared))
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
        return Message.response(request.id, error=eras.as_modern_error(error) if client.is_modern else error)
    result = response.fields["result"]
    if not isinstance(result, dict):
        return Message.response(request.id, result=result)
    if result.get("resultType") == "input_required":
        if problem := _why_no_input(result, client, is_shared):
            return request.error_reply(f"The MCP server asks for input, {problem}.")
    elif not client.is_modern and server.is_modern:
        result = eras.as_legacy_result(result)
    elif client.is_modern:
        result = eras.as_modern_result(result, request.method)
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
