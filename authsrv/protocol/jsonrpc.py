"""Reading MCP's JSON-RPC messages so that the server behind us cannot read them another way."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError

PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS, HEADER_MISMATCH = -32700, -32600, -32602, -32020
MAX_DEPTH = 100
MAX_BATCH = 100
MAX_NAME = 8192
STATELESS_SINCE = "2026-07-28"
RELATED_TASK = "io.modelcontextprotocol/related-task"
TASK_METHODS = frozenset(("tasks/get", "tasks/result", "tasks/cancel", "tasks/update"))
_VERSION = "io.modelcontextprotocol/protocolVersion"
# The parameter that says what each method acts on.
_TARGETS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    TASK_METHODS, "taskId"
)

Message = dict[str, Any]


@dataclass(eq=False)
class RpcError(Exception):
    code: int
    message: str
    status: int = 400
    request_id: object = None

    def reply(self) -> Message:
        return {"jsonrpc": "2.0", "id": self.request_id, "error": {"code": self.code, "message": self.message}}


def fold(key: str) -> str:
    """Go and .NET match keys in any case, pydantic also takes task_id for taskId, and C stops at a NUL."""
    return "".join(filter(str.isalnum, key.partition("\0")[0].upper().casefold()))


class _Keys:
    """The keys of one kind of object that a decision may rest on."""

    def __init__(self, *names: str) -> None:
        self._names, self._folded = frozenset(names), {fold(name): name for name in names}

    def check(self, value: object, what: str) -> Message:
        if not isinstance(value, dict):
            raise RpcError(INVALID_REQUEST, f"{what} must be a JSON object.")
        if len(value) > 100:
            raise RpcError(INVALID_REQUEST, f"{what} has more than 100 members.")
        if not self._names.issuperset(value):
            for key in value.keys() - self._names:
                if "\0" in key or len(key) > 1000 or fold(key) in self._folded:
                    raise RpcError(INVALID_REQUEST, f"The key {key[:60]!r} could be mistaken for a protocol key.")
        return value


_ENVELOPE = _Keys("jsonrpc", "id", "method", "params", "result", "error")
_PARAMS = _Keys("name", "uri", "arguments", "_meta", "taskId", "task", "ref", "notifications")
_REF = _Keys("type", "name", "uri")
_FILTER = _Keys("resourceSubscriptions", "taskIds")


def load(body: bytes) -> Any:
    try:
        return jsontext.loads(body, MAX_DEPTH)
    except InputError as error:
        raise RpcError(PARSE_ERROR, f"The body cannot be read: {error}.") from None


def resembles_rpc(value: Any) -> bool:
    """For JSON sent to a path that may belong to some other API."""
    return any(
        fold(key[:1000]) == "jsonrpc" or (fold(key[:1000]) == "method" and "/" in str(member[key]))
        for member in (value if isinstance(value, list) else [value])
        if isinstance(member, dict)
        for key in member
    )


def messages(value: Any) -> list[Message]:
    """Each message of the body, checked as far as authorization reads it. A tool's arguments are the tool's affair."""
    members = value if isinstance(value, list) else [value]
    if not 0 < len(members) <= MAX_BATCH:
        raise RpcError(INVALID_REQUEST, f"A batch must have 1 to {MAX_BATCH} messages.")
    for member in members:
        message = _ENVELOPE.check(member, "A message")
        try:
            if "method" in message:
                _check_call(message)
            elif "result" not in message and "error" not in message:
                raise RpcError(INVALID_REQUEST, "A message needs a method, a result or an error.")
        except RpcError as error:
            error.request_id = request_id(message)
            raise
    return members


def request_id(message: Message) -> object:
    found = message.get("id")
    return found if isinstance(found, str | int) else None


def _check_call(message: Message) -> None:
    method = _require_name(message, "method")
    params = _PARAMS.check({} if message.get("params") is None else message["params"], "params")
    if method in _TARGETS:
        _require_name(params, _TARGETS[method])
    elif method in ("resources/subscribe", "resources/unsubscribe"):
        _require_name(params, "uri")
    elif method == "completion/complete":
        ref = _REF.check(params.get("ref"), "params.ref")
        _require_name(ref, "name" if ref.get("type") == "ref/prompt" else "uri")
    elif method == "subscriptions/listen":
        wanted = _FILTER.check(params.get("notifications") or {}, "params.notifications")
        for key in ("resourceSubscriptions", "taskIds"):
            listed = wanted.get(key) or []
            if not isinstance(listed, list) or len(listed) > 1000:
                raise RpcError(INVALID_PARAMS, f"{key} must be a list of at most 1,000 strings.")
            for item in listed:
                _require_name({key: item}, key)


def _require_name(holder: Message, key: str) -> str:
    value = holder.get(key)
    if not isinstance(value, str) or len(value) > MAX_NAME or "\0" in value:
        code = INVALID_REQUEST if key == "method" else INVALID_PARAMS
        raise RpcError(code, f"{key} must be a string of at most {MAX_NAME:,} characters, with no NUL.")
    return value


def is_stateless(headers: Mapping[bytes, bytes]) -> bool:
    version = headers.get(b"mcp-protocol-version", b"")
    return version[:1].isdigit() and version >= STATELESS_SINCE.encode()


def check_headers(message: Message, headers: Mapping[bytes, bytes]) -> None:
    """SEP-2243: gateways route on these, so in every revision they must say what the body says."""
    method, params = message.get("method"), message.get("params")
    if method is None:
        return
    required = "id" in message and is_stateless(headers)
    _agree(message, headers, b"mcp-method", method, required)
    if method in _TARGETS:
        _agree(message, headers, b"mcp-name", message["params"][_TARGETS[method]], required)
    meta = params.get("_meta") if params else None
    if isinstance(meta, dict) and _VERSION in meta:
        _agree(message, headers, b"mcp-protocol-version", meta[_VERSION], "id" in message)


def _agree(message: Message, headers: Mapping[bytes, bytes], name: bytes, in_body: object, required: bool) -> None:
    sent = headers.get(name)
    if required if sent is None else decode_header(sent) != in_body:
        fault = "is missing" if sent is None else "does not match the body"
        raise RpcError(HEADER_MISMATCH, f"The {name.decode()} header {fault}.", request_id=request_id(message))


def decode_header(value: bytes) -> str | None:
    try:
        if value.startswith(b"=?base64?") and value.endswith(b"?="):
            return base64.b64decode(value[9:-2], validate=True).decode()
        return value.decode("ascii")
    except (binascii.Error, UnicodeDecodeError):
        return None


def encode_header(value: str) -> bytes:
    if value.isascii() and value.isprintable() and value == value.strip() and not value.startswith("=?base64?"):
        return value.encode()
    return b"=?base64?" + base64.b64encode(value.encode(errors="replace")) + b"?="
