"""The parts of a refused request that can take access away: a deactivation, and changes to a group's members.

Joining a group counts too, since a tool rule may deny its members. These parts are applied whatever else is wrong.
"""

import re
from dataclasses import replace
from typing import Any

from scim2_server.requests import ScimRequest

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError

MAX_FAILED_TRIES = 60
MAX_OPERATIONS = 100
MAX_ON_MEMBERS = 5000
MAX_VALUES_OF_USER = 1000
_PATCH_OP = "urn:ietf:params:scim:api:messages:2.0:PatchOp"
_ONE_RESOURCE = re.compile("/(Users|Groups)/[0-9a-f]+/?", re.IGNORECASE)

Operation = dict[str, Any]


def operations_of(request: ScimRequest) -> list[Operation]:
    """Those parts, as the operations of a PATCH. The request is read leniently, since the library has refused it."""
    target = _ONE_RESOURCE.fullmatch(request.path)
    if target is None or request.method.upper() not in ("PUT", "PATCH"):
        return []
    body = _body_of(request)
    sent = [{"op": "replace", "value": body}] if request.method.upper() == "PUT" else body.get("operations")
    operations = [one for operation in (sent if isinstance(sent, list) else ()) for one in _with_paths(operation)]
    return _deactivation(operations) if target[1].lower() == "users" else _changes_to_members(operations)


def require_few_operations(request: ScimRequest) -> None:
    """Raises InputError. The library's time for an operation grows with those before it, unless it names members."""
    if request.method.upper() != "PATCH":
        return
    is_group = request.path.lower().startswith("/groups/")
    if not is_group and (request.body or b"").count(b"{") > MAX_VALUES_OF_USER:
        raise InputError(f"a PATCH of a user may have {MAX_OPERATIONS} operations, with {MAX_VALUES_OF_USER:,} values")
    sent = _body_of(request).get("operations")
    if not isinstance(sent, list):
        return
    on_members = [one for one in sent if is_group and "members" in str(_lower_case_keys(one).get("path")).lower()]
    if len(sent) - len(on_members) > MAX_OPERATIONS or len(on_members) > MAX_ON_MEMBERS:
        raise InputError(
            f"a PATCH may have {MAX_OPERATIONS} operations, and {MAX_ON_MEMBERS:,} more on a group's members. "
            f"This one has {len(sent):,}"
        )


def _body_of(request: ScimRequest) -> dict[str, Any]:
    try:
        return _lower_case_keys(jsontext.load_reply(request.body or b""))
    except (ValueError, RecursionError):
        return {}


def as_request(request: ScimRequest, operations: list[Operation]) -> ScimRequest:
    body = jsontext.encode_message({"schemas": [_PATCH_OP], "Operations": operations})
    return replace(request, method="PATCH", query={}, body=body)


def _lower_case_keys(value: object) -> dict[str, Any]:
    return {name.lower(): member for name, member in value.items()} if isinstance(value, dict) else {}


def _with_paths(unverified: object) -> list[Operation]:
    """An operation without a path sets each attribute in its value. Paths lose their schema's URN."""
    operation = _lower_case_keys(unverified)
    op = str(operation.get("op")).lower()
    path = operation.get("path")
    values = (
        {path: operation.get("value")} if isinstance(path, str) and path else _lower_case_keys(operation.get("value"))
    )
    return [
        {"op": op, "path": re.sub(r"(?i)^urn:[\w:.]+:", "", name.strip()), "value": value}
        for name, value in values.items()
    ]


def _deactivation(operations: list[Operation]) -> list[Operation]:
    values = [operation["value"] for operation in operations if operation["path"].lower() == "active"]
    deactivates = bool(values) and str(values[-1]).lower() == "false"  # Entra sends the text "False".
    return [{"op": "replace", "path": "active", "value": False}] if deactivates else []


def _changes_to_members(operations: list[Operation]) -> list[Operation]:
    changes = []
    for operation in operations:
        if not operation["path"].lower().startswith("members") or operation["op"] not in ("add", "remove", "replace"):
            continue
        if operation["value"] is None:
            changes.append({"op": operation["op"], "path": operation["path"]})
            continue
        entries = operation["value"] if isinstance(operation["value"], list) else [operation["value"]]
        ids = [_lower_case_keys(entry).get("value") for entry in entries]
        members = [{"value": member_id} for member_id in ids if isinstance(member_id, str)]
        if members or not entries:  # A list of which nothing can be read is not an empty list.
            changes.append(operation | {"value": members})
    return changes
