"""Parsing MCP's JSON-RPC messages.

A message is refused if the MCP server might read it differently than we do. Otherwise a client could have us authorize
one call while the server runs another.
"""

import base64
import binascii
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020

MAX_DEPTH = 100
MAX_BATCH = 100
MAX_NAME = 8192
STATELESS_SINCE = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
RELATED_TASK = "io.modelcontextprotocol/related-task"
TASK_METHODS = frozenset(("tasks/get", "tasks/result", "tasks/cancel", "tasks/update"))
SKILL_READS = frozenset(("skills/get", "resources/directory/read"))  # SEP-2640: a skill is a folder of resources.
METHODS = {
    *TASK_METHODS,
    *SKILL_READS,
    "completion/complete",
    "initialize",
    "logging/setLevel",
    "ping",
    "prompts/get",
    "prompts/list",
    "resources/list",
    "resources/read",
    "resources/subscribe",
    "resources/templates/list",
    "resources/unsubscribe",
    "server/discover",
    "skills/list",
    "subscriptions/listen",
    "tasks/list",
    "tools/call",
    "tools/list",
}
# The parameter that says what each method acts on.
_TARGET_PARAMS = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    **dict.fromkeys(TASK_METHODS, "taskId"),
}
_BASE64_PREFIX = b"=?base64?"
_BASE64_SUFFIX = b"?="
_FASTMCP_ALIAS = re.compile(r"_*[0-9a-f]{12}_(.+)", re.DOTALL)

Message = dict[str, Any]


@dataclass(eq=False)
class RpcError(Exception):
    code: int
    message: str
    status: int = 400
    request_id: object = None
    data: object = None

    def reply(self) -> Message:
        error = {"code": self.code, "message": self.message}
        if self.data is not None:
            error["data"] = self.data
        return {"jsonrpc": "2.0", "id": self.request_id, "error": error}


def fold(key: str) -> str:
    """Normalise a key, so that two keys which some server would confuse compare equal.

    Go and .NET match keys in any case, pydantic accepts task_id for taskId, and C strings end at a NUL.
    """
    return "".join(filter(str.isalnum, key.partition("\0")[0].upper().casefold()))


def fold_fastmcp_alias(name: str) -> str | None:
    """FastMCP also answers to some tools under a hash followed by the tool's name without its namespace.

    Return that last part, folded, or None if the name is no such alias.
    """
    alias = _FASTMCP_ALIAS.fullmatch(name)
    return fold(alias[1]) if alias else None


def tool_error(message: str, *, stateless: bool) -> Message:
    """The result of a `tools/call` that failed. Unlike a JSON-RPC error, clients show it to the model."""
    result = {"content": [{"type": "text", "text": message}], "isError": True}
    if stateless:
        result["resultType"] = "complete"
    return result


# The keys that authorization may depend on, for each kind of object.
_MESSAGE_KEYS = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
_PARAMS_KEYS = frozenset(("name", "uri", "arguments", "_meta", "taskId", "task", "ref", "notifications"))
_REF_KEYS = frozenset(("type", "name", "uri"))
_NOTIFICATIONS_KEYS = frozenset(("resourceSubscriptions", "taskIds"))


def _require_object(value: object, known: frozenset[str], what: str) -> Message:
    """Return `value` if it is an object in which no other key could be mistaken for one of the `known` keys."""
    if not isinstance(value, dict) or len(value) > 100:
        raise RpcError(INVALID_REQUEST, f"{what} must be a JSON object, of at most 100 members.")
    folded = set(map(fold, known))
    for key in value.keys() - known:
        if "\0" in key or len(key) > 1000 or fold(key) in folded:
            raise RpcError(INVALID_REQUEST, f"The key {key[:60]!r} could be mistaken for a protocol key.")
    return value


def load(body: bytes) -> Any:
    try:
        return jsontext.loads(body, MAX_DEPTH, exact=True)
    except InputError as error:
        raise RpcError(PARSE_ERROR, f"The body cannot be read: {error}.") from None


def resembles_rpc(value: Any) -> bool:
    """Tell whether JSON looks like an MCP message or batch. This is for paths that may belong to another API."""
    members = value if isinstance(value, list) else [value]
    for member in members:
        if not isinstance(member, dict):
            continue
        for key in member:
            folded_key = fold(key[:1000])
            if folded_key == "jsonrpc" or (folded_key == "method" and "/" in str(member[key])):
                return True
    return False


def messages(value: Any, headers: Mapping[bytes, bytes]) -> list[Message]:
    """Return the body's messages, after checking the parts that authorization reads. Tool arguments are not checked."""
    members = value if type(value) is list else [value]
    if not 0 < len(members) <= MAX_BATCH:
        raise RpcError(INVALID_REQUEST, f"A batch must have 1 to {MAX_BATCH} messages.")
    for message in members:
        # For speed, the full check is skipped when the object has only known keys.
        if type(message) is not dict or not _MESSAGE_KEYS.issuperset(message):
            _require_object(message, _MESSAGE_KEYS, "A message")
        try:
            if "method" in message:
                _check_request(message, headers)
            elif "result" not in message and "error" not in message:
                raise RpcError(INVALID_REQUEST, "A message needs a method, a result or an error.")
            elif b"mcp-method" in headers or b"mcp-name" in headers:
                raise RpcError(HEADER_MISMATCH, "A response has no method or name for a header to match.")
        except RpcError as error:
            error.request_id = request_id(message)
            raise
    return members


def object_at(value: Any, *path: str) -> Message:
    """Follow `path` through nested objects. Return the object found there, or an empty one if there is none."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def request_id(message: Message) -> object:
    value = message.get("id")
    return value if isinstance(value, str | int) else None


def request_ids(messages: list[Message]) -> list[object]:
    """The ids of the requests among the messages. Notifications and responses get no answer."""
    return [request_id(message) for message in messages if "method" in message and "id" in message]


def _check_request(message: Message, headers: Mapping[bytes, bytes]) -> None:
    """Check a request or notification, and that the MCP headers agree with it."""
    method = message["method"]
    params = message.get("params")
    if type(params) is not dict or not _PARAMS_KEYS.issuperset(params):
        params = _require_object({} if params is None else params, _PARAMS_KEYS, "params")
    # SEP-2243: gateways route on these headers, so they must match the body in every protocol version.
    # For speed, a header is not decoded when it is plain ASCII and already equal to the body's value.
    if type(method) is str and method in _TARGET_PARAMS:
        name = _require_string(params, _TARGET_PARAMS[method])
        if not name.isascii() or headers.get(b"mcp-name") != name.encode() or name.startswith("=?"):
            _require_header_matches(message, headers, b"mcp-name", name)
    else:
        _check_other_params(_require_string(message, "method"), params)
        if b"mcp-name" in headers:
            _require_header_matches(message, headers, b"mcp-name", _mirrored_param(method, params, headers))
    if not method.isascii() or headers.get(b"mcp-method") != method.encode():
        _require_header_matches(message, headers, b"mcp-method", method)
    meta = params.get("_meta")
    if type(meta) is dict and VERSION_KEY in meta:
        _require_header_matches(message, headers, b"mcp-protocol-version", meta[VERSION_KEY], always_required=True)


def _mirrored_param(method: str, params: Message, headers: Mapping[bytes, bytes]) -> object:
    """The value that Mcp-Name should have. Only the server knows which parameter a custom method mirrors there."""
    routed = decode_header(headers[b"mcp-name"])
    if method not in METHODS and routed is not None and routed in params.values():
        return routed
    return params.get("name") or params.get("uri") or ""


def _check_other_params(method: str, params: Message) -> None:
    if method in ("resources/subscribe", "resources/unsubscribe") or (method in SKILL_READS and "uri" in params):
        _require_string(params, "uri")
    elif method == "completion/complete":
        ref = _require_object(params.get("ref"), _REF_KEYS, "params.ref")
        _require_string(ref, "name" if ref.get("type") == "ref/prompt" else "uri")
    elif method == "subscriptions/listen":
        notifications = _require_object(params.get("notifications") or {}, _NOTIFICATIONS_KEYS, "params.notifications")
        for key in _NOTIFICATIONS_KEYS:
            listed = notifications.get(key) or []
            if not isinstance(listed, list) or len(listed) > 1000:
                raise RpcError(INVALID_PARAMS, f"{key} must be a list of at most 1,000 strings.")
            for item in listed:
                _require_string({key: item}, key)


def _require_string(holder: Message, key: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str) or len(value) > MAX_NAME or "\0" in value:
        code = INVALID_REQUEST if key == "method" else INVALID_PARAMS
        raise RpcError(code, f"{key} must be a string of at most {MAX_NAME:,} characters, with no NUL.")
    return value


def is_stateless(headers: Mapping[bytes, bytes]) -> bool:
    """Tell whether the request uses a protocol version that has no sessions."""
    version = headers.get(b"mcp-protocol-version", b"")
    return version[:1].isdigit() and version >= STATELESS_SINCE.encode()


def _require_header_matches(
    message: Message, headers: Mapping[bytes, bytes], name: bytes, in_body: object, always_required: bool = False
) -> None:
    """Refuse a header that differs from the body. Requests in stateless protocol versions must also send it."""
    sent = headers.get(name)
    if sent is None:
        if "id" in message and (always_required or is_stateless(headers)):
            raise RpcError(HEADER_MISMATCH, f"The {name.decode()} header is missing.")
    elif decode_header(sent) != in_body:
        raise RpcError(HEADER_MISMATCH, f"The {name.decode()} header does not match the body.")


def decode_header(value: bytes) -> str | None:
    """Decode an MCP header value, which is ASCII or `=?base64?...?=` (SEP-2243). Return None if it is neither."""
    try:
        if value.startswith(_BASE64_PREFIX) and value.endswith(_BASE64_SUFFIX):
            encoded = value[len(_BASE64_PREFIX) : -len(_BASE64_SUFFIX)]
            return base64.b64decode(encoded, validate=True).decode()
        return value.decode("ascii")
    except (binascii.Error, UnicodeDecodeError):
        return None


def encode_header(value: str) -> bytes:
    if value.isascii() and value.isprintable() and value == value.strip() and not value.startswith("=?base64?"):
        return value.encode()
    return _BASE64_PREFIX + base64.b64encode(value.encode(errors="replace")) + _BASE64_SUFFIX
