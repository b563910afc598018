"""The console's menu."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    path: str
    label: str
    command: str = ""
    """The command that does what this page does."""
    beneath: tuple["Entry", ...] = ()
    """Rarer pages. The menu shows them while this one or any of them is open."""

    @property
    def paths(self) -> list[str]:
        return [self.path, *(entry.path for entry in self.beneath)]


_SERVERS = (
    Entry("tools", "Tools", "tool"),
    Entry("tool-rules", "Tool rules", "tool rule"),
    Entry("services", "Services", "service"),
    Entry("connect", "Connect a client"),
)
_PEOPLE = (
    Entry("groups", "Groups", "group"),
    Entry("providers", "Identity providers", "provider"),
    Entry("folders", "Folders", "folder"),
    Entry("twins", "Twins", "twin"),
)
_SETTINGS = (
    Entry("webhooks", "Webhooks", "webhook"),
    Entry("api-keys", "API keys", "api-key"),
    Entry("signing-keys", "Signing keys", "key"),
)
SECTIONS = {
    "": [
        Entry("", "Overview"),
        Entry("resources", "MCP servers", "resource", _SERVERS),
        Entry("users", "Users", "user", _PEOPLE),
        Entry("clients", "Clients", "client", (Entry("workloads", "Workloads", "workload"),)),
        Entry("rules", "Policy", "policy"),
        Entry("configuration", "Configuration", "apply", _SETTINGS),
    ],
    "Waiting": [
        Entry("reviews", "Reviews", "review"),
        Entry("approvals", "Approvals", "approval"),
    ],
    "Records": [
        Entry("calls", "Calls", "call"),
        Entry("attempts", "Attempts", "attempt"),
        Entry("access", "Access review", "access", (Entry("grants", "Grants", "grant"),)),
        Entry("audit", "Audit log", "audit"),
    ],
}


def for_command(command_line: str) -> Entry | None:
    """Return the page that stands in for a command such as `authsrv user list`."""
    entries = [entry for section in SECTIONS.values() for top in section for entry in (top, *top.beneath)]
    matching = [one for one in entries if one.command and f"{command_line} ".startswith(f"authsrv {one.command} ")]
    return max(matching, key=lambda entry: len(entry.command), default=None)
