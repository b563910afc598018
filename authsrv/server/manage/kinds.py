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
    "group": "people.groups",
    "resource": "servers.resources",
    "client": "apps.clients",
    "policy": "apps.policy",
    "tool": "servers.tools",
    "tool rule": "servers.tool_rules",
    "provider": "people.providers",
    "service": "servers.services",
    "workload": "apps.workloads",
    "user": "people.users",
    "twin": "people.twins",
    "folder": "people.folders",
    "review": "apps.reviews",
    "approval": "records.approvals",
    "grant": "records.grants",
    "key": "system.keys",
    "api-key": "system.api_keys",
    "webhook": "system.webhooks",
    "access": "records.access",
    "attempt": "records.attempts",
    "call": "records.calls",
    "audit": "records.audit",
}


def load(command: str) -> "Kind":
    kind: Kind = importlib.import_module(f"{__package__}.{MODULES[command]}").KIND
    return kind


def load_all() -> list["Kind"]:
    return [load(command) for command in MODULES]
