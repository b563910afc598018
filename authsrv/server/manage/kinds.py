"""Every kind of thing that an operator manages. The console, the API, the command line and `apply` are built from this.

A kind's module is imported only when it is needed, which keeps the command line quick to start.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from authsrv.server.manage.base.kind import Kind

# Each command's name, and the module in this package that declares its KIND. `apply` works through them in this order.
# A name of two words is a group of commands inside the first.
MODULES = {
    "group": "groups",
    "resource": "resources",
    "client": "clients",
    "policy": "policy",
    "tool": "tools",
    "tool rule": "tool_rules",
    "provider": "providers",
    "service": "services",
    "workload": "workloads",
    "user": "users",
    "twin": "twins",
    "folder": "folders",
    "review": "reviews",
    "approval": "approvals",
    "grant": "grants",
    "key": "keys",
    "api-key": "api_keys",
    "webhook": "webhooks",
    "attempt": "attempts",
    "call": "calls",
    "audit": "audit",
}


def load(command: str) -> "Kind":
    kind: Kind = importlib.import_module(f"{__package__}.{MODULES[command]}").KIND
    return kind


def load_all() -> list["Kind"]:
    return [load(command) for command in MODULES]
