"""The names and codes of MCP's JSON-RPC, and how its keys and headers are spelt."""

import base64
import binascii
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
URL_ELICITATION_REQUIRED = -32042

MODERN_SINCE = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
RELATED_TASK = "io.modelcontextprotocol/related-task"
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
SECURITY_SCHEMES = "securitySchemes"  # SEP-1488
CHALLENGE_KEY = "mcp/www_authenticate"  # In the `_meta` of a tool's error, where ChatGPT looks for it.
TASK_METHODS = frozenset(("tasks/get", "tasks/result", "tasks/cancel", "tasks/update"))
SKILL_READS = frozenset(("skills/get", "resources/directory/read"))  # SEP-2640: a skill is a folder of resources.
LISTENING_METHODS = frozenset(("subscriptions/listen", "events/stream"))  # The second is from SEP-3415.
LIST_METHODS = frozenset(("tools/list", "prompts/list", "resources/list", "resources/templates/list", "skills/list"))
KEY_OF_LIST = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "tasks/list": "tasks",
}
"""Where the result of each method has its entries."""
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
_MODERN_SINCE = MODERN_SINCE.encode()
_BASE64_PREFIX = b"=?base64?"
_BASE64_SUFFIX = b"?="
_FASTMCP_ALIAS = re.compile(r"_*[0-9a-f]{12}_(.+)", re.DOTALL)

JsonObject = dict[str, Any]


@dataclass(eq=False)
class RpcError(Exception):
    """A request is refused with this JSON-RPC error, under this HTTP status."""

    code: int
    message: str
    status: int = 400
    request_id: object = None
    data: object = None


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


def object_at(value: Any, *path: str) -> JsonObject:
    """Follow `path` through nested objects. Return the object found there, or an empty one if there is none."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def is_modern(headers: Mapping[bytes, bytes]) -> bool:
    """Whether the request is of a modern revision, which has no sessions. The earlier ones are called legacy."""
    version = headers.get(b"mcp-protocol-version", b"")
    return version >= _MODERN_SINCE and version[:1].isdigit()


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
