"""Creating, changing and deleting a directory's group, and the group of ours that stands for it."""

import itertools
import re
import unicodedata
from dataclasses import dataclass

from scim2_models import InvalidValueException
from sqlalchemy import delete as sql_delete
from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError
from authsrv.server.access import group_uses
from authsrv.server.access.change import Change
from authsrv.server.accounts import users
from authsrv.server.core.db.models import Group, Membership, Provider, ScimGroup, ScimMember, ScimToken, ScimUser, User
from authsrv.server.core.db.statements import among, insert_new
from authsrv.server.core.records import differences, events
from authsrv.server.federation import bulk_access, given_access
from authsrv.server.federation.scim import former_groups, former_users, rows, tokens

MAX_DISPLAY_NAME = 256
_MAX_NAME_BEFORE_NUMBER = 58


@dataclass(frozen=True)
class Names:
    display_name: str
    external_id: str | None


def members(db: Session, group_id: str, only: set[str] | None = None) -> set[str]:
    """The ids of the group's members, or of those among `only`."""
    query = select(ScimMember.user_id).where(ScimMember.group_id == group_id)
    if only is not None:
        query = query.where(among(db, ScimMember.user_id, filter(str.isprintable, only)))
    return set(db.scalars(query))


def create(change: Change, provider: Provider, group_id: str, names: Names, member_ids: set[str]) -> None:
    db = change.db
    row = ScimGroup(id=group_id, provider_id=provider.id)
    _set_names(db, provider, row, names)
    row.group_name = former_groups.take_back(db, provider, row) or _add_our_group(db, provider, row.display_name)
    db.add(row)
    former_groups.republish_rules(db, row.inherits_from)
    former_groups.inherit(change, provider, row, _usual_name(provider, row.display_name))
    added = differences.between("group", row.group_name, None, _settings(row))
    events.audit_change(db, change.actor, "group.put", row.group_name, added)
    _change_members(change, provider, row, added=member_ids, removed=set())


def update(
    change: Change, provider: Provider, group_id: str, names: Names | None, added: set[str], removed: set[str]
) -> None:
    """`names` is None if they stay. Members are given as a difference, so that concurrent requests all take effect."""
    row = rows.require(change.db, provider, ScimGroup, group_id)
    row.modified_at = clock.now()
    _change_members(change, provider, row, added=added, removed=removed)
    if names:
        _rename(change, provider, row, names)


def delete(change: Change, provider: Provider, group_id: str) -> None:
    db = change.db
    row = rows.require(db, provider, ScimGroup, group_id)
    _change_members(change, provider, row, added=set(), removed=members(db, row.id))
    removal = differences.between("group", row.group_name, _settings(row), None)
    events.audit_change(db, change.actor, "group.remove", row.group_name, removal)
    group_uses.audit_widening(db, change.actor, row.group_name)
    change.watch(User, User.memberships.any(Membership.group_name == row.group_name))  # Those that an admin put in.
    db.execute(sql_delete(Membership).where(Membership.group_name == row.group_name))
    group = former_groups.remember(db, row)
    former_groups.stop_inheriting(db, row)
    db.delete(row)
    db.flush()
    # While a setting names it, the empty group stays. Otherwise a new group could get its name, and so its access.
    if not former_groups.matters(db, provider, group):
        db.execute(sql_delete(Group).where(Group.name == row.group_name))


def merge_into_earlier(change: Change, provider: Provider, row: ScimGroup, earlier: Group) -> None:
    """Have the earlier group of ours stand for the directory's group, in place of the one that it was given."""
    still_given = {
        name
        for key in (earlier.name, *given_access.names_in_rules(provider, row))
        for name in provider.group_map.get(key, ())
    }
    if lost := sorted(set(former_groups.mapped_by_former_id(provider, earlier)) - still_given):
        raise InputError(
            f"the map of {provider.label} gives {', '.join(lost)} by the old id {earlier.former_external_id}, and the "
            f"members would lose that; first map {earlier.name} instead"
        )
    former_groups.stop_inheriting(change.db, row)
    former_groups.resume(earlier, row)
    row.group_name = earlier.name
    former_groups.republish_rules(change.db, row.inherits_from)
    bulk_access.apply_rules_to_provisioned(change, provider, bulk_access.members_of(row))


def _settings(row: ScimGroup) -> dict[str, object]:
    return {"display_name": row.display_name, "external_id": row.external_id}


def _set_names(db: Session, provider: Provider, row: ScimGroup, names: Names) -> None:
    display_name = names.display_name
    has_control_character = any(unicodedata.category(char) == "Cc" for char in display_name)
    if not users.name_key(display_name) or len(display_name) > MAX_DISPLAY_NAME or has_control_character:
        raise InvalidValueException(detail=f"A group's displayName is one line of 1 to {MAX_DISPLAY_NAME} characters.")
    external_id = rows.check_external_id(names.external_id)
    name_key = users.name_key(display_name)
    rows.require_unique(db, ScimGroup, provider, row.id, name_key=name_key, external_id=external_id)
    row.display_name = display_name
    row.name_key = name_key
    row.external_id = external_id


def _usual_name(provider: Provider, display_name: str) -> str:
    """Such as corp/r-d for R&D. The provider's name in front keeps it apart from the admin's groups."""
    without_accents = unicodedata.normalize("NFKD", display_name.casefold()).encode("ascii", "ignore").decode()
    words = re.findall("[a-z0-9]+", without_accents) or ["group", secret.digest(display_name).lower()[:6]]
    return f"{provider.name}/{'-'.join(words)}"[:_MAX_NAME_BEFORE_NUMBER]


def _add_our_group(db: Session, provider: Provider, display_name: str) -> str:
    stem = _usual_name(provider, display_name)
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if insert_new(db, Group, name=name, description=text.clean(display_name)))


def _rename(change: Change, provider: Provider, row: ScimGroup, names: Names) -> None:
    """Our name for it stays. What the provider's rules give for its other names may change."""
    db = change.db
    before = _settings(row)
    names_before = given_access.names_in_rules(provider, row)
    _set_names(db, provider, row, names)
    db.get_one(Group, row.group_name).description = text.clean(row.display_name)
    renamed = differences.between("group", row.group_name, before, _settings(row))
    events.audit_change(db, change.actor, "group.put", row.group_name, renamed)
    former_groups.inherit(change, provider, row, _usual_name(provider, row.display_name))
    differing = names_before ^ given_access.names_in_rules(provider, row)
    if differing & {*provider.group_map, *provider.admin_groups}:
        bulk_access.apply_rules_to_provisioned(change, provider, bulk_access.members_of(row), forget=differing)


def _change_members(change: Change, provider: Provider, row: ScimGroup, *, added: set[str], removed: set[str]) -> None:
    db = change.db
    if not added and not removed:
        return
    added = added - former_users.among_ids(db, provider, added)
    unknown = added - _existing_users(db, provider, added)
    if unknown:
        _note_unknown_members(db, provider, row, unknown)
    added = added - unknown - members(db, row.id, only=added)
    if added:
        db.execute(insert(ScimMember), [{"group_id": row.id, "user_id": user_id} for user_id in added])
    # Someone may be removed who was never added, and yet has the group from a sign-in.
    removed = _existing_users(db, provider, removed)
    db.execute(sql_delete(ScimMember).where(ScimMember.group_id == row.id, among(db, ScimMember.user_id, removed)))
    affected = among(db, ScimUser.id, added | removed)
    bulk_access.apply_rules_to_provisioned(
        change, provider, affected, forget=given_access.names_in_rules(provider, row)
    )


def _existing_users(db: Session, provider: Provider, user_ids: set[str]) -> set[str]:
    # Looked up by id alone, or SQLite would read all of the provider's users.
    found = select(ScimUser.id, ScimUser.provider_id).where(among(db, ScimUser.id, filter(str.isprintable, user_ids)))
    return {user_id for user_id, provider_id in db.execute(found) if provider_id == provider.id}


def _note_unknown_members(db: Session, provider: Provider, row: ScimGroup, unknown: set[str]) -> None:
    """The request succeeds all the same. Okta sends whole lists, so one bad member would stop every later change."""
    tokens.note_problem(
        db.get_one(ScimToken, provider.id),
        cause=f"{text.count(len(unknown), 'member')} of {row.group_name} had no user here, such as "
        f"{text.clean(min(unknown), 60)!r}. The rest of the request was applied.",
        remedy="Provision the user before the group that holds them. A group cannot hold another group.",
    )
