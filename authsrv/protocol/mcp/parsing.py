"""Parsing the body that a client sends.

A message is refused if the MCP server might read it differently than we do. Otherwise a client could have us authorize
one call while the server runs another.
"""

from collections.abc import Mapping
from typing import Any

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.jsonrpc import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHODS,
    PARSE_ERROR,
    SKILL_READS,
    TASK_METHODS,
    VERSION_KEY,
    JsonObject,
    RpcError,
    decode_header,
    fold,
    is_modern,
)
from authsrv.protocol.mcp.message import Message

MAX_DEPTH = 100
MAX_BATCH = 100
MAX_NAME = 8192

# The parameter that says what each method acts on.
_TARGET_PARAMS = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    **dict.fromkeys(TASK_METHODS, "taskId"),
}
_METHODS_WITH_URI = frozenset(("resources/subscribe", "resources/unsubscribe", *SKILL_READS))

# The keys that authorization may depend on, for each kind of object.
_MESSAGE_KEYS = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
_PARAMS_KEYS = frozenset(("name", "uri", "arguments", "_meta", "taskId", "task", "ref", "notifications"))
_REF_KEYS = frozenset(("type", "name", "uri"))
_NOTIFICATIONS_KEYS = frozenset(("resourceSubscriptions", "taskIds"))


def _require_object(value: object, known: frozenset[str], what: str) -> JsonObject:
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
    is_of_modern_client = is_modern(headers)
    parsed = []
    for fields in members:
        # For speed, the full check is skipped when the object has only known keys.
        if type(fields) is not dict or not _MESSAGE_KEYS.issuperset(fields):
            _require_object(fields, _MESSAGE_KEYS, "A message")
        try:
            if "method" in fields:
                params = _check_request(fields, headers)
                parsed.append(Message(fields, fields["method"], params, is_of_modern_client))
            else:
                _check_response(fields, headers)
                parsed.append(Message(fields, None, {}, is_of_modern_client))
        except RpcError as error:
            error.request_id = Message.of(fields).id
            raise
    return parsed


def _check_response(message: JsonObject, headers: Mapping[bytes, bytes]) -> None:
    if "result" not in message and "error" not in message:
        raise RpcError(INVALID_REQUEST, "A message needs a method, a result or an error.")
    if b"mcp-method" in headers or b"mcp-name" in headers:
        raise RpcError(HEADER_MISMATCH, "A response has no method or name for a header to match.")


def _check_request(message: JsonObject, headers: Mapping[bytes, bytes]) -> JsonObject:
    """Check a request or notification, and that the MCP headers agree with it. Return its parameters."""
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
    return params


def _mirrored_param(method: str, params: JsonObject, headers: Mapping[bytes, bytes]) -> object:
    """The value that Mcp-Name should have. Only the server knows which parameter a custom method mirrors there."""
    routed = decode_header(headers[b"mcp-name"])
    if method not in METHODS and routed is not None and routed in params.values():
        return routed
    return params.get("name") or params.get("uri") or ""


def _check_other_params(method: str, params: JsonObject) -> None:
    if method in _METHODS_WITH_URI and "uri" in params:  # Without one, it is for the server to say what is wrong.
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


def _require_string(holder: JsonObject, key: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str) or len(value) > MAX_NAME or "\0" in value:
        code = INVALID_REQUEST if key == "method" else INVALID_PARAMS
        raise RpcError(code, f"{key} must be a string of at most {MAX_NAME:,} characters, with no NUL.")
    return value


def _require_header_matches(
    message: JsonObject, headers: Mapping[bytes, bytes], name: bytes, in_body: object, always_required: bool = False
) -> None:
    """Refuse a header that differs from the body. Requests of modern revisions must also send it."""
    sent = headers.get(name)
    if sent is None:
        if "id" in message and (always_required or is_modern(headers)):
            raise RpcError(HEADER_MISMATCH, f"The {name.decode()} header is missing.")
    elif decode_header(sent) != in_body:
        raise RpcError(HEADER_MISMATCH, f"The {name.decode()} header does not match the body.")
