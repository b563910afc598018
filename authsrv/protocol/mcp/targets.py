"""What an MCP request acts on: a tool, a prompt, an MCP resource, or a method that we do not know."""

from typing import Literal, NamedTuple, get_args

from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import Message

TargetKind = Literal["tool", "prompt", "resource", "method"]
KINDS: tuple[TargetKind, ...] = get_args(TargetKind)
MAX_SHOWN = 2000
"""The longest name that an approver is shown."""
LIST_METHODS = frozenset(("tools/list", "prompts/list", "resources/list", "resources/templates/list", "skills/list"))
_PREFIXES = tuple(f"{kind}:" for kind in KINDS)


class Target(NamedTuple):
    kind: TargetKind
    name: str

    @classmethod
    def parse(cls, call_name: str) -> "Target":
        """The reverse of `str`."""
        for kind in KINDS:
            if call_name.startswith(f"{kind}:"):
                return cls(kind, call_name.removeprefix(f"{kind}:"))
        return cls("tool", call_name)

    def __str__(self) -> str:
        """Its name in the call log, as in delete_note or resource:notes://1. No tool can pass for another kind."""
        if self.kind == "tool" and not self.name.startswith(_PREFIXES):
            return self.name
        return f"{self.kind}:{self.name}"

    @property
    def can_be_shown(self) -> bool:
        return 0 < len(self.name) <= MAX_SHOWN and self.name.isprintable() and self.name == self.name.strip()


def called_by(message: Message) -> Target | None:
    """What a checked message runs or reads. None for a list, a response, a notification and the like."""
    method = message.get("method")
    if method == "tools/call":
        return Target("tool", message["params"]["name"])
    if method is None or (method.startswith("notifications/") and "id" not in message):
        return None
    params = jsonrpc.object_at(message, "params")
    if method == "prompts/get":
        return Target("prompt", params["name"])
    if method in ("resources/read", "skills/get"):
        return Target("resource", params.get("uri", ""))
    if method == "resources/directory/read":  # With a slash, so that skill://name/* covers the folder itself.
        return Target("resource", params.get("uri", "").removesuffix("/") + "/")
    return None if method in jsonrpc.METHODS else Target("method", method)


def referred_to_by(message: Message) -> list[Target]:
    """What a checked message completes the arguments of, or subscribes to. Either tells something of its content."""
    method = message.get("method")
    params = jsonrpc.object_at(message, "params")
    if method == "resources/subscribe":
        return [Target("resource", params["uri"])]
    if method == "completion/complete":
        ref = params["ref"]
        return [Target("prompt", ref["name"]) if ref.get("type") == "ref/prompt" else Target("resource", ref["uri"])]
    if method == "subscriptions/listen":
        uris = jsonrpc.object_at(params, "notifications").get("resourceSubscriptions") or ()
        return [Target("resource", uri) for uri in uris]
    return []
