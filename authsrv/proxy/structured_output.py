"""Structured output of a modern server, for a legacy client (SEP-2106).

A modern tool may return any JSON value. A legacy client takes only an object, and refuses a whole list of tools for
one output schema of another type. So such a value is sent as {"result": value}, as the official SDKs do.
"""

from typing import Any

import msgspec

from authsrv.guard.call.reply import Reply
from authsrv.protocol import jsontext
from authsrv.protocol.mcp.jsonrpc import JsonObject

_WRAPPED_AT = "#/properties/result"
_KEYWORDS_WITH_DATA = ("const", "default", "enum", "examples")
_KEYWORDS_WITH_NAMES = ("$defs", "definitions", "dependentSchemas", "patternProperties", "properties")


def make_legacy(reply: Reply) -> None:
    """This must come after the steps: a tool is pinned as the server defines it, whichever client has listed it."""
    if not reply.mentions(b'"outputSchema"') and not reply.mentions(b'"structuredContent"'):
        return
    for message in reply.messages:
        make_result_legacy(message.result)


def make_result_legacy(result: JsonObject) -> None:
    if "structuredContent" in result:
        _wrap_value(result)
    for tool in result["tools"] if isinstance(result.get("tools"), list) else ():
        if isinstance(tool, dict) and "outputSchema" in tool:
            try:
                _wrap_schema(tool)
            except RecursionError:
                del tool["outputSchema"]


def _wrap_schema(tool: JsonObject) -> None:
    schema = tool["outputSchema"]
    if isinstance(schema, msgspec.Raw):  # Part of a large reply.
        schema = jsontext.load_reply(bytes(schema))
    root_type = schema.get("type") if isinstance(schema, dict) else None
    if root_type == "object":
        return
    types = root_type if isinstance(root_type, list) else [root_type]
    if None in types or "object" in types:
        # Its objects are sent as they are, and its other values wrapped. No schema for an object says that.
        del tool["outputSchema"]
        return
    dialect = {"$schema": schema.pop("$schema")} if "$schema" in schema else {}
    wrapper = {"type": "object", "properties": {"result": _with_moved_refs(schema)}, "required": ["result"]}
    tool["outputSchema"] = dialect | wrapper


def _with_moved_refs(schema: Any) -> Any:
    """A `$ref` that starts at the root must now start at the wrapped schema. One beneath an `$id` starts there."""
    if isinstance(schema, list):
        return list(map(_with_moved_refs, schema))
    if not isinstance(schema, dict) or "$id" in schema:
        return schema
    moved: JsonObject = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            moved[keyword] = _WRAPPED_AT + value.removeprefix("#")
        elif keyword in _KEYWORDS_WITH_NAMES and isinstance(value, dict):
            moved[keyword] = {name: _with_moved_refs(inner) for name, inner in value.items()}
        else:
            moved[keyword] = value if keyword in _KEYWORDS_WITH_DATA else _with_moved_refs(value)
    return moved


def _wrap_value(result: JsonObject) -> None:
    value = result["structuredContent"]
    is_unparsed_object = isinstance(value, msgspec.Raw) and bytes(memoryview(value)[:1]) == b"{"
    if isinstance(value, dict) or is_unparsed_object:
        return
    result["structuredContent"] = {"result": value}
    if not result.get("content"):  # Many legacy clients show the model nothing else.
        result["content"] = [{"type": "text", "text": jsontext.encode_message(value).decode()}]
