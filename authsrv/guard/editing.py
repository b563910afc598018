"""Editing the app's JSON-RPC messages: ids and states are sealed, lists filtered and elicitations put in."""

from collections.abc import Callable
from typing import Any

from authsrv.guard import continuations, large_replies
from authsrv.guard.request import Request
from authsrv.guard.rule_follower import RuleFollower, RulesUnavailableError
from authsrv.protocol import jsonrpc, jsontext
from authsrv.protocol.errors import InputError

_KIND_OF_LIST = {"tools": "tool", "prompts": "prompt", "resources": "resource", "resourceTemplates": "resource"}
_LIST_KEY_PREFIXES = (b'"tools"', b'"prompts"', b'"resource')
# The objects and lists that editing looks into, other than those that `filter_lists` filters.
_READ_KEYS = frozenset(
    ("result", "params", "_meta", "task", "tasks", "notifications", "taskIds", "tools", "skills", jsonrpc.RELATED_TASK)
)


class Editor:
    """Edits the messages in the reply to one request."""

    on_tool_list: Callable[[list[object]], None] | None = None
    """Called with the names in a tools/list result that has no further page."""
    error_replaced = False
    """The app's error gave way to an answer of the guard's."""

    def __init__(self, request: Request, tool_rules: RuleFollower) -> None:
        self._request = request
        self._tool_rules = tool_rules

    def rewrite(self, payload: bytes) -> bytes | None:
        """Edit a JSON body or one event's data. Return `payload` itself if nothing changes, and None to drop it.

        A message is recognised by its shape and not by its request id, since it may arrive on a resumed stream.
        """
        if not self._may_need_editing(payload):
            return payload
        in_outline = large_replies.needs_outline(payload)
        load = self._load_outline if in_outline else jsontext.load_reply
        try:
            original = load(payload)
            value = load(payload)  # A second copy, to edit.
        except InputError:
            raise
        except (ValueError, RecursionError):
            is_from_mcp = self._request.is_at_resource or self._request.messages
            if is_from_mcp and payload.strip() and self._may_be_tool_list(payload):
                self.refuse_unreadable_list()
            return payload
        is_batch = isinstance(value, list)
        messages = value if is_batch else [value]
        kept = [message for message in messages if self._edit(message)]
        if not kept:
            return None
        edited = kept if is_batch else kept[0]
        if edited == original:
            return payload
        return jsontext.encode_message(edited)

    def _load_outline(self, payload: bytes) -> Any:
        filtered_keys = _KIND_OF_LIST if self._request.options.filter_lists else ()
        return large_replies.load_outline(payload, _READ_KEYS.union(filtered_keys))

    def _may_need_editing(self, payload: bytes) -> bool:
        """A quick look, which spares most replies from being parsed."""
        elicitation_state = self._request.elicitation_state
        if self.on_tool_list or (elicitation_state and elicitation_state.failure):
            return True
        if self._may_be_tool_list(payload):
            return True
        if self._request.next_step and b"input_required" in payload:
            return True
        if self._request.options.filter_lists and any(prefix in payload for prefix in _LIST_KEY_PREFIXES):
            return True
        if self._request.options.permissions.limits_resources and b'"skills"' in payload:
            return True
        return payload.find(b'"taskId') >= 0

    def refuse_unreadable_list(self) -> None:
        """The client's parser may read what ours cannot."""
        if self._hides_tools():
            raise InputError("it may be a list of tools, and cannot be read in order to filter it")

    def _hides_tools(self) -> bool:
        return self._tool_rules.restricts(self._request.token_state.asker)

    def _may_be_tool_list(self, payload: bytes) -> bool:
        if self._request.lists_tools or payload.find(b'"tools"') >= 0:
            return self._tool_rules.is_reported_to or self._hides_tools()
        # A server that wants to get round its pins could send the list on another stream, with the key escaped.
        return self._tool_rules.reviews_changes and payload.find(b"\\u00") >= 0

    def _edit(self, message: Any) -> bool:
        """Edit one JSON-RPC message in place. Return False if this caller must not see it."""
        if not isinstance(message, dict):
            return True
        elicitation_state = self._request.elicitation_state
        if elicitation_state and elicitation_state.replace_error(message):
            self.error_replaced = True
            self._request.next_step = None  # The tool would run again from its start, which needs a new approval.
        result = message.get("result")
        if isinstance(result, dict):
            if self._request.next_step and message.get("id") == self._request.messages[0]["id"]:
                continuations.wrap(result, self._request.token_state.owner, self._request.next_step)
            if self.on_tool_list and isinstance(result.get("tools"), list) and not result.get("nextCursor"):
                self.on_tool_list([_name_of("tool", tool) for tool in result["tools"]])
            if isinstance(result.get("tools"), list):
                self._observe_tools(result)
                self._hide_forbidden_tools(result)
            if self._request.options.filter_lists:
                self._filter_lists(result, _KIND_OF_LIST)
            if self._request.options.permissions.limits_resources:
                # An entry of skills/list holds all that skills/get would give, so this list is always filtered.
                self._filter_lists(result, {"skills": "resource"})
        return self._request.token_state.owner.seal_tasks(message)

    def _observe_tools(self, result: dict[str, Any]) -> None:
        """Another method's result may have the same shape. Nothing is learned from that, but the pins still hold."""
        request = self._request
        may_be_resumed = request.scope["method"] == "GET"
        if request.lists_tools or may_be_resumed:
            has_cursor = any(jsonrpc.object_at(message, "params").get("cursor") for message in request.messages)
            is_last_page = not result.get("nextCursor")
            self._tool_rules.observe(result["tools"], is_first_page=not has_cursor, is_last_page=is_last_page)
        elif self._tool_rules.reviews_changes:
            result["tools"] = list(filter(self._tool_rules.is_as_pinned, result["tools"]))

    def _hide_forbidden_tools(self, result: dict[str, Any]) -> None:
        if not self._hides_tools():
            return
        try:
            judge = self._tool_rules.judge()
        except RulesUnavailableError:
            raise InputError("it lists tools, and the guard cannot get the tool rules") from None
        asker = self._request.token_state.asker

        def is_allowed(tool: Any) -> bool:
            name = _name_of("tool", tool)
            return isinstance(name, str) and judge.decide(name, asker).allowed

        result["tools"] = list(filter(is_allowed, result["tools"]))
        result["cacheScope"] = "private"

    def _filter_lists(self, result: dict[str, Any], kind_of_list: dict[str, str]) -> None:
        permissions = self._request.options.permissions
        scopes = self._request.token.scopes
        for key, kind in kind_of_list.items():
            if isinstance(result.get(key), list):
                result[key] = [item for item in result[key] if permissions.may_use(kind, _name_of(kind, item), scopes)]
                result["cacheScope"] = "private"  # Else a shared cache may give this list to another caller.


def _name_of(kind: str, item: Any) -> object:
    if not isinstance(item, dict):
        return None
    if kind == "resource":
        return item.get("uri") or item.get("uriTemplate")
    return item.get("name")
