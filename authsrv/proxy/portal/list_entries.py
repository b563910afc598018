"""Checking the entries of a member's list. Clients refuse a whole list for one that is malformed."""

from typing import Any, Literal

import msgspec

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at

_MAX_DEPTH = 100
_SURELY_PARSED = 8192
"""In bytes. A larger entry may come from a large reply, whose long parts are left as bytes."""


class _Schema(msgspec.Struct):
    type: Literal["object"]
    properties: dict[str, dict[str, Any]] = {}
    required: list[str] = []


class _Hints(msgspec.Struct, rename="camel"):
    title: str = ""
    read_only_hint: bool = False
    destructive_hint: bool = False
    idempotent_hint: bool = False
    open_world_hint: bool = False


class _Execution(msgspec.Struct, rename="camel"):
    task_support: Literal["required", "optional", "forbidden"] = "forbidden"


class _Icon(msgspec.Struct, rename="camel"):
    src: str
    mime_type: str = ""
    sizes: list[str] = []
    theme: Literal["light", "dark"] = "light"


class _Named(msgspec.Struct, rename="camel", kw_only=True):
    name: str
    title: str = ""
    description: str = ""
    icons: list[_Icon] = []
    meta: dict[str, Any] = msgspec.field(default_factory=dict, name="_meta")


class _Tool(_Named, kw_only=True):
    input_schema: _Schema
    output_schema: dict[str, Any] | bool = False
    annotations: _Hints | None = None
    execution: _Execution | None = None


class _Argument(_Named, kw_only=True):
    required: bool = False


class _Prompt(_Named, kw_only=True):
    arguments: list[_Argument] = []


class _Resource(_Named, kw_only=True):
    uri: str
    mime_type: str = ""


class _Template(_Named, kw_only=True):
    uri_template: str
    mime_type: str = ""


class _Task(msgspec.Struct, rename="camel"):
    task_id: str


_FORM_OF_ENTRY = {
    "tools/list": _Tool,
    "prompts/list": _Prompt,
    "resources/list": _Resource,
    "resources/templates/list": _Template,
    "tasks/list": _Task,
}


def usable(method: str, entries: list[Any]) -> list[JsonObject]:
    """Those that are well formed, without the nulls that some servers write for what they lack."""
    kept = []
    for entry in entries:
        try:
            cleaned = _parsed_whole(entry)
            if method != "tasks/list":  # A task's `ttl` may be null.
                _drop_nulls(cleaned)
            msgspec.convert(cleaned, _FORM_OF_ENTRY[method])
        except (InputError, msgspec.ValidationError, UnicodeError):
            continue
        kept.append(cleaned)
    return kept


def _parsed_whole(entry: Any) -> Any:
    encoded = jsontext.encode_message(entry)
    may_be_deep = encoded.count(b"{") + encoded.count(b"[") > _MAX_DEPTH
    return jsontext.loads(encoded, _MAX_DEPTH, exact=True) if may_be_deep or len(encoded) > _SURELY_PARSED else entry


def _drop_nulls(entry: object) -> None:
    if not isinstance(entry, dict):
        return
    for key in [key for key, value in entry.items() if value is None]:
        del entry[key]
    _drop_nulls(entry.get("annotations"))
    for argument in entry["arguments"] if isinstance(entry.get("arguments"), list) else ():
        _drop_nulls(argument)


def drop_modern_output_schemas(tools: list[JsonObject]) -> None:
    """For a legacy member's tools. A legacy client takes only the schema of an object."""
    for tool in tools:
        if "outputSchema" in tool and object_at(tool, "outputSchema").get("type") != "object":
            del tool["outputSchema"]
