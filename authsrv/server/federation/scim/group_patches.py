"""Applying a PATCH to a group without loading its members.

Providers add and remove members a few at a time. The library would read and copy the whole group for each request.
"""

from dataclasses import dataclass
from typing import Any

from scim2_models import InvalidValueException, PatchOp, PatchOperation
from scim2_models.path import CompareOperator, Comparison

from authsrv.server.core.db.models import ScimGroup
from authsrv.server.federation.scim import groups, rows, schemas
from authsrv.server.federation.scim.storage import Storage, as_group, as_members, member_ids

MAX_WHOLE_LIST_OPERATIONS = 20


@dataclass(frozen=True)
class _Listed:
    """An operation that adds or removes members by their ids."""

    is_removal: bool
    ids: set[str]


def apply(
    storage: Storage, group_id: str, patch: PatchOp[schemas.GroupResource], *, return_members: bool
) -> schemas.GroupResource:
    row = rows.require(storage.db, storage.provider, ScimGroup, group_id)
    operations = [(operation, _as_listed(operation)) for operation in patch.operations or ()]
    on_whole_list = [operation for operation, listed in operations if not listed and _touches_members(operation)]
    if len(on_whole_list) > MAX_WHOLE_LIST_OPERATIONS:
        raise InvalidValueException(detail="Too many operations work on all members. Add and remove them by value.")
    had = groups.members(storage.db, row.id) if on_whole_list or return_members else set()

    group = as_group(row, ())
    has = set(had)
    named_for_removal: set[str] = set()
    for operation, listed in operations:
        if listed and listed.is_removal:
            has -= listed.ids
            named_for_removal |= listed.ids
        elif listed:
            has |= listed.ids
        elif _touches_members(operation):
            group.members = as_members(has)
            PatchOp[schemas.GroupResource](operations=[operation]).patch(group)
            has = member_ids(group)
            group.members = None
        else:
            PatchOp[schemas.GroupResource](operations=[operation]).patch(group)
    storage.update_group(row, group, added=has - had, removed=(had | named_for_removal) - has)
    group.members = as_members(has) if return_members else None
    return group


def _touches_members(operation: PatchOperation[Any]) -> bool:
    if operation.path and operation.path.model is None:
        attribute = operation.path.resolve()
        return attribute is not None and attribute.field_name == "members"
    return isinstance(operation.value, dict) and any("members" in key.lower() for key in operation.value)


def _as_listed(operation: PatchOperation[Any]) -> _Listed | None:
    attribute = operation.path.resolve() if operation.path else None
    if not operation.path or attribute is None or attribute.field_name != "members" or attribute.sub_field_name:
        return None
    is_removal = operation.op == PatchOperation.Op.remove
    selection = operation.path.value_filter
    if is_removal and isinstance(selection, Comparison):  # members[value eq "ID"]
        is_by_id = selection.op == CompareOperator.eq and str(selection.attr_path).lower() == "value"
        return _Listed(is_removal, {str(selection.value)}) if is_by_id else None
    if selection or operation.value is None or operation.op == PatchOperation.Op.replace_:
        return None
    entries = operation.value if isinstance(operation.value, list) else [operation.value]
    if not all(isinstance(entry, dict) and isinstance(entry.get("value"), str) for entry in entries):
        return None
    return _Listed(is_removal, {entry["value"] for entry in entries})
