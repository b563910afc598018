"""What an MCP request acts on: a tool, a prompt, an MCP resource, or a method that we do not know."""

from typing import Literal, NamedTuple, get_args

TargetKind = Literal["tool", "prompt", "resource", "method"]
KINDS: tuple[TargetKind, ...] = get_args(TargetKind)
MAX_SHOWN = 2000
"""The longest name that an approver is shown."""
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
