"""Putting the member into the names, URIs and ids of its messages, in place. A member may write anything anywhere."""

import json

import msgspec

from authsrv.guard.call import ownership
from authsrv.guard.http import large_replies
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy.portal import names

_READ_KEYS = frozenset(
    (
        *("result", "error", "data", "params", "_meta", "ui", "content", "contents", "messages", "resource", "task"),
        *("notifications", "resourceSubscriptions", "taskIds", "arguments"),
        *jsonrpc.KEY_OF_LIST.values(),
    )
)
"""In a large reply, only the objects and lists under these keys are parsed."""


def parse(data: bytes) -> list[Message]:
    """The messages in one JSON body or event of a member. Raises InputError if it is too large to read."""
    if large_replies.needs_outline(data):
        value = large_replies.load_outline(data, _READ_KEYS)
    else:
        try:
            value = jsontext.load_reply(data)
        except (InputError, ValueError, RecursionError):
            return []
    members = value if isinstance(value, list) else [value]
    return [Message.of(fields) for fields in members if isinstance(fields, dict) and fields.get("jsonrpc") == "2.0"]


def entry_for_client(member: str, method: str, entry: JsonObject) -> None:
    """For an entry of a list that is well formed."""
    if method in ("tools/list", "prompts/list"):
        entry["name"] = names.name_for_client(member, entry["name"])
    elif method == "tasks/list":
        entry["taskId"] = names.prefixed(member, entry["taskId"])
    else:
        _mark_uri(member, entry, "uri" if method == "resources/list" else "uriTemplate")
    entry.pop(jsonrpc.SECURITY_SCHEMES, None)  # They say how to sign in at the member's own URL.
    if "_meta" in entry:
        object_at(entry, "_meta").pop(jsonrpc.SECURITY_SCHEMES, None)
        _mark_page(member, object_at(entry, "_meta"))


def for_client(member: str, message: Message) -> None:
    """For any message but a list."""
    params = message.params
    if message.is_request:
        message.fields["id"] = names.prefixed(member, json.dumps(message.id))
    elif message.method == "notifications/cancelled":
        params["requestId"] = names.prefixed(member, jsontext.encode_message(params.get("requestId")).decode())
    elif message.method == "notifications/resources/updated":
        _mark_uri(member, params, "uri")
    _mark_uri(member, object_at(message.fields, "error", "data"), "uri")
    # The tasks extension gives a finished call's result within the task.
    for result in (message.result, object_at(message.result, "result"), object_at(params, "result")):
        _mark_uris_in_result(member, result)
    for holder in ownership.task_id_holders(message):
        if isinstance(holder, dict) and isinstance(holder.get("taskId"), str):
            holder["taskId"] = names.prefixed(member, holder["taskId"])


def _mark_uris_in_result(member: str, result: JsonObject) -> None:
    if not result:
        return
    for contents in _objects(result.get("contents")):
        _mark_uri(member, contents, "uri")
    blocks = _objects(result.get("content"))
    for prompt_message in _objects(result.get("messages")):
        blocks += _objects(prompt_message.get("content"))
    for block in blocks:
        _mark_uri(member, block, "uri")
        _mark_uri(member, object_at(block, "resource"), "uri")
    _mark_page(member, object_at(result, "_meta"))


def _objects(value: object) -> list[JsonObject]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _mark_page(member: str, meta: JsonObject) -> None:
    """As MCP Apps (SEP-1865) name a tool's page, as their draft did, and as ChatGPT's apps do."""
    _mark_uri(member, object_at(meta, "ui"), "resourceUri")
    _mark_uri(member, meta, "ui/resourceUri")
    _mark_uri(member, meta, "openai/outputTemplate")


def _mark_uri(member: str, holder: JsonObject, key: str) -> None:
    uri = holder.get(key)
    if isinstance(uri, msgspec.Raw):  # A long one, in a large reply.
        uri = jsontext.load_reply(bytes(uri))
    if isinstance(uri, str):
        holder[key] = names.uri_for_client(member, uri)


def is_of_an_app(tool: JsonObject) -> bool:
    """Whether an MCP App's page may call it."""
    meta = object_at(tool, "_meta")
    ui = object_at(meta, "ui")
    if isinstance(ui.get("visibility"), list):
        return "app" in ui["visibility"]
    return "resourceUri" in ui or "ui/resourceUri" in meta or meta.get("openai/widgetAccessible") is True


def unmark_related_task(member: str, message: Message) -> None:
    """For a client's message. Any other id stays as it is, since the client has tasks of its own too."""
    related = ownership.related_task(message)
    owner, own_id = names.split(related.get("taskId", ""))
    if owner == member:
        related["taskId"] = own_id
