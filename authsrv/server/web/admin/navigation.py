"""The console's sections."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    path: str
    label: str
    command: str = ""
    """The command that does what this page does."""
    in_menu: bool = True


SECTIONS = {
    "": [Entry("", "Overview")],
    "MCP servers": [
        Entry("resources", "Resources", "resource"),
        Entry("tools", "Tools", "tool"),
        Entry("tool-rules", "Tool rules", "tool rule"),
        Entry("connect", "Connect a client"),
        Entry("services", "Services", "service"),
    ],
    "People": [
        Entry("users", "Users", "user"),
        Entry("twins", "Twins", "twin", in_menu=False),  # The overview links to it if there are any.
        Entry("groups", "Groups", "group"),
        Entry("folders", "Folders", "folder"),
        Entry("providers", "Identity providers", "provider"),
    ],
    "Apps": [
        Entry("clients", "Clients", "client"),
        Entry("reviews", "Reviews", "review"),
        Entry("rules", "Policy", "policy"),
        Entry("workloads", "Workloads", "workload"),
    ],
    "Activity": [
        Entry("approvals", "Approvals", "approval"),
        Entry("calls", "Calls", "call"),
        Entry("attempts", "Attempts", "attempt"),
        Entry("grants", "Grants", "grant"),
        Entry("audit", "Audit log", "audit"),
    ],
    "Settings": [
        Entry("api-keys", "API keys", "api-key"),
        Entry("webhooks", "Webhooks", "webhook"),
        Entry("signing-keys", "Signing keys", "key"),
        Entry("configuration", "Configuration", "apply"),
    ],
}


def for_command(command_line: str) -> Entry | None:
    """Return the page that stands in for a command such as `authsrv user list`."""
    entries = [entry for section in SECTIONS.values() for entry in section if entry.command]
    matching = [entry for entry in entries if f"{command_line} ".startswith(f"authsrv {entry.command} ")]
    return max(matching, key=lambda entry: len(entry.command), default=None)
