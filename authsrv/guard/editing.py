"""Editing the app's JSON-RPC messages: ids and states are sealed, lists filtered and elicitations put in."""

from collections.abc import Callable
from typing import Any

from authsrv.guard import continuations
from authsrv.guard.call.request import Request
from authsrv.guard.http import large_replies
from authsrv.guard.issuer.rule_follower import RuleFollower, RulesUnavailableError
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target, TargetKind
from authsrv.protocol.mcp.tool_rules import Decision

_KIND_OF_LIST: dict[str, TargetKind] = {
    "tools": "tool",
    "prompts": "prompt",
    "resources": "resource",
    "resourceTemplates": "resource",
    "skills": "resource",
}
_LIST_KEY_PREFIXES = (b'"tools"', b'"prompts"', b'"resource', b'"skills"')
_RESOURCE_UPDATED = "notifications/resources/updated"
# The objects and lists that editing looks into.
_READ_KEYS = frozenset(
    ("result", "params", "_meta", "task", "tasks", "notifications", "taskIds", jsonrpc.RELATED_TASK)
).union(_KIND_OF_LIST, ["contents"])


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
            if is_from_mcp and payload.strip() and self._may_be_list_under_rules(payload):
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
        return large_replies.load_outline(payload, _READ_KEYS)

    def _may_need_editing(self, payload: bytes) -> bool:
        """A quick look, which spares most replies from being parsed."""
        elicitation_state = self._request.elicitation_state
        if self.on_tool_list or (elicitation_state and elicitation_state.failure):
            return True
        if self._may_be_list_under_rules(payload):
            return True
        if b'"contents"' in payload and self._may_need_contents_filtered():
            return True
        if b"updated" in payload and b"notifications" in payload and self._is_restricted():
            return True
        if self._request.next_step and b"input_required" in payload:
            return True
        if self._request.options.filter_lists and any(prefix in payload for prefix in _LIST_KEY_PREFIXES):
            return True
        if self._request.options.permissions.limits_resources and b'"skills"' in payload:
            return True
        return payload.find(b'"taskId') >= 0 or payload.find(b'"public"') >= 0

    def refuse_unreadable_list(self) -> None:
        """The client's parser may read what ours cannot."""
        if self._is_restricted():
            raise InputError("it may be a list, and cannot be read in order to filter it")

    def _is_restricted(self) -> bool:
        return self._tool_rules.restricts(self._request.token_state.asker)

    def _may_be_list_under_rules(self, payload: bytes) -> bool:
        """Whether it may be a list to filter by tool rules, or to learn tools from."""
        request = self._request
        if "tools/list" in request.list_methods or payload.find(b'"tools"') >= 0:
            return self._tool_rules.is_reported_to or self._is_restricted()
        if self._asked_for_list() or (self._may_be_resumed() and any(key in payload for key in _LIST_KEY_PREFIXES)):
            return self._is_restricted()
        # A server that wants to get round its pins could send the list on another stream, with the key escaped.
        return self._tool_rules.reviews_changes and payload.find(b"\\u00") >= 0

    def _asked_for_list(self) -> bool:
        """The read of a skill's folder gives a list too."""
        reads_skill = any(message.get("method") in jsonrpc.SKILL_READS for message in self._request.messages)
        return bool(self._request.list_methods) or reads_skill

    def _may_need_contents_filtered(self) -> bool:
        is_read = any(call.target.kind == "resource" for call in self._request.calls)
        return (is_read or self._may_be_resumed()) and self._is_restricted() and self._judge().has_uri_patterns

    def _may_be_resumed(self) -> bool:
        return bool(self._request.scope["method"] == "GET")

    def _edit(self, message: Any) -> bool:
        """Edit one JSON-RPC message in place. Return False if this caller must not see it."""
        if not isinstance(message, dict):
            return True
        if self._is_forbidden_update(message):
            return False
        elicitation_state = self._request.elicitation_state
        if elicitation_state and elicitation_state.replace_error(message):
            self.error_replaced = True
            self._request.next_step = None  # The tool would run again from its start, which needs a new approval.
        result = message.get("result")
        if isinstance(result, dict):
            if result.get("cacheScope") == "public":  # It needed a token, so no shared cache may give it to others.
                result["cacheScope"] = "private"
            if self._request.next_step and message.get("id") == self._request.messages[0]["id"]:
                continuations.wrap(result, self._request.token_state.owner, self._request.next_step)
            if self.on_tool_list and isinstance(result.get("tools"), list) and not result.get("nextCursor"):
                self.on_tool_list([_name_of("tool", tool) for tool in result["tools"]])
            if isinstance(result.get("tools"), list):
                self._observe_tools(result)
            if self._is_restricted():
                self._hide_forbidden_entries(result)
            if isinstance(result.get("contents"), list) and self._may_need_contents_filtered():
                result["contents"] = [entry for entry in result["contents"] if not self._is_withheld_by_name(entry)]
            if self._request.options.filter_lists:
                self._filter_lists(result, _KIND_OF_LIST)
            if self._request.options.permissions.limits_resources:
                # An entry of skills/list holds all that skills/get would give, so this list is always filtered.
                self._filter_lists(result, {"skills": "resource"})
        return self._request.token_state.owner.seal_tasks(message)

    def _observe_tools(self, result: dict[str, Any]) -> None:
        """Another method's result may have the same shape. Nothing is learned from that, but the pins still hold."""
        request = self._request
        viewer = request.token_state.viewer
        if "tools/list" in request.list_methods or self._may_be_resumed():
            has_cursor = any(jsonrpc.object_at(message, "params").get("cursor") for message in request.messages)
            is_last_page = not result.get("nextCursor")
            self._tool_rules.observe(result["tools"], viewer, is_first_page=not has_cursor, is_last_page=is_last_page)
        elif self._tool_rules.reviews_changes:
            result["tools"] = [tool for tool in result["tools"] if self._tool_rules.is_as_pinned(tool, viewer)]

    def _judge(self) -> Judge:
        try:
            return self._tool_rules.judge()
        except RulesUnavailableError:
            raise InputError("it must be filtered, and the guard cannot get the tool rules") from None

    def _decide(self, judge: Judge, kind: TargetKind, entry: Any) -> Decision:
        name = _name_of(kind, entry)
        if not isinstance(name, str):
            return Decision(False, "spelling")
        target = Target(kind, name)
        caller = self._request.token_state
        return judge.decide(target, caller.asker, self._tool_rules.has_accepted(target, caller.viewer))

    def _is_withheld_by_name(self, entry: Any) -> bool:
        """The read of a folder may hold what is in it. Only a rule for that URI takes it out of an allowed read."""
        decision = self._decide(self._judge(), "resource", entry)
        if decision.rule is None or not decision.rule.pattern.startswith("resource:"):
            return False
        was_approved = self._request.asked_call is not None or self._may_be_resumed()
        return not decision.allowed or (decision.asks is not None and not was_approved)

    def _is_forbidden_update(self, message: dict[str, Any]) -> bool:
        """The caller may have subscribed before the rule came."""
        if message.get("method") != _RESOURCE_UPDATED or not self._is_restricted():
            return False
        return not self._decide(self._judge(), "resource", message.get("params")).allowed

    def _hide_forbidden_entries(self, result: dict[str, Any]) -> None:
        """The result of an unknown method is the server's own, unless it lists tools."""
        is_list = self._asked_for_list() or self._may_be_resumed()
        for key, kind in _KIND_OF_LIST.items():
            if isinstance(result.get(key), list) and (is_list or kind == "tool"):
                judge = self._judge()
                result[key] = [entry for entry in result[key] if _may_be_listed(key, self._decide(judge, kind, entry))]
                result["cacheScope"] = "private"

    def _filter_lists(self, result: dict[str, Any], kind_of_list: dict[str, TargetKind]) -> None:
        permissions = self._request.options.permissions
        scopes = self._request.token.scopes
        for key, kind in kind_of_list.items():
            if isinstance(result.get(key), list):
                result[key] = [item for item in result[key] if permissions.may_use(kind, _name_of(kind, item), scopes)]
                result["cacheScope"] = "private"  # Else a shared cache may give this list to another caller.


def _may_be_listed(key: str, decision: Decision) -> bool:
    """An entry of skills/list holds all that skills/get would give, so it would get round an approval."""
    return decision.allowed and not (key == "skills" and decision.asks)


def _name_of(kind: str, item: Any) -> object:
    if not isinstance(item, dict):
        return None
    if kind == "resource":
        return item.get("uri") or item.get("uriTemplate")
    return item.get("name")
