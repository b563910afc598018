"""Creating, changing and deleting a provisioned user, and the account that stands for them."""

import json
import shlex
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scim2_models import InvalidValueException, MutabilityException, UniquenessException
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.server.access.change import Change
from authsrv.server.accounts import editing, sign_in_methods, users
from authsrv.server.core.db.models import Identity, Provider, ScimUser, User
from authsrv.server.core.records import differences, events
from authsrv.server.federation import given_access, identities, joining, profile
from authsrv.server.federation.scim import former_users, rows, schemas

MAX_ATTRIBUTE_BYTES = 16 * 1024


class ChangedMeanwhileError(Exception):
    """Another request has changed the user since this one read them, so it must start again."""


@dataclass(frozen=True)
class _CheckedUser:
    """A SCIM user that has been checked."""

    name: str
    external_id: str | None
    display_name: str
    email: str | None
    email_keys: str
    attributes: dict[str, Any]


def _check(provider: Provider, sent: schemas.UserResource, *, is_leaver: bool = False) -> _CheckedUser:
    """A leaver's name and addresses may be anything. Entra, for one, lengthens the name as it deactivates them."""
    attributes = sent.model_dump(include={"user_name", "name", "display_name", "active", "emails"})
    if len(json.dumps(attributes)) > MAX_ATTRIBUTE_BYTES:
        raise InvalidValueException(detail=f"A user's attributes may take {MAX_ATTRIBUTE_BYTES // 1024} KiB at most.")
    name = (text.clean if is_leaver else users.check_name)(sent.user_name or "")
    best_first = sorted(sent.emails or (), key=lambda email: (not email.primary, email.type != "work"))
    # Directories list much else among the other addresses, such as X500: and SIP: values.
    addresses = [(address, email.type) for email in best_first if (address := profile.usable_email(email.value))]
    if best_first and (best_first[0].primary or not addresses) and not is_leaver:
        users.check_email(best_first[0].value)
    email = next((address for address, kind in addresses if kind != "home"), None)  # Users type those in themselves.
    if email is None and profile.domain_of(name) in provider.join_domains:
        email = profile.usable_email(name)
    return _CheckedUser(
        name=name,
        external_id=rows.check_external_id(sent.external_id),
        display_name=_display_name(sent),
        email=email,
        email_keys=" ".join(address for address, _ in addresses).lower(),
        attributes=attributes,
    )


def _display_name(sent: schemas.UserResource) -> str:
    if sent.display_name or sent.name is None:
        return sent.display_name or ""
    return sent.name.formatted or f"{sent.name.given_name or ''} {sent.name.family_name or ''}"


def _require_object_id_from_entra(provider: Provider, wanted: _CheckedUser) -> None:
    """Entra sends `mailNickname` by default. No sign-in has that, so a deactivation would miss the real account."""
    expects_object_id = provider.preset == "entra" and profile.scim_claim(provider) == "oid"
    if expects_object_id and not profile.is_uuid(wanted.external_id or ""):
        raise InvalidValueException(
            detail="The externalId must be the user's object id. In Entra's user mappings, map objectId to externalId."
        )


def create(change: Change, provider: Provider, user_id: str, sent: schemas.UserResource) -> None:
    db = change.db
    wanted = _check(provider, sent)
    _require_object_id_from_entra(provider, wanted)
    joining.hold_off_others_joining(db, provider, wanted.email)
    name_key = users.name_key(wanted.name)
    _require_no_leaver_of_that_name(db, provider, user_id, name_key)
    rows.require_unique(db, ScimUser, provider, user_id, name_key=name_key, external_id=wanted.external_id)
    identity = _own_identity(db, provider, wanted) or _new_identity(change, provider, user_id, wanted)
    # From now on the directory says whether they may be here, and the rules on joining do not.
    identity.provisioned = True
    identity.scim_confirms = True
    identity.joined = False
    rules_for_groups = {*provider.group_map, *provider.admin_groups}
    identity.upstream_groups = [name for name in identity.upstream_groups if name in rules_for_groups]
    row = ScimUser(id=user_id, provider_id=provider.id, identity=identity, active=sent.active is not False)
    _store(row, wanted)
    db.add(row)
    change.audit("user.provision", identity.user.name, user_name=wanted.name, external_id=wanted.external_id)
    _update_details(change, identity, wanted)
    if not row.active:
        _deactivate(change, identity.user)
    identities.let_grants_outlast_sign_ins(db, identity)
    given_access.apply_rules(change, identity)


def update(change: Change, provider: Provider, user_id: str, version: int, sent: schemas.UserResource) -> None:
    db = change.db
    wanted = _check(provider, sent, is_leaver=sent.active is False)
    joining.hold_off_others_joining(db, provider, wanted.email)
    row = rows.require(db, provider, ScimUser, user_id)
    if row.version != version:
        raise ChangedMeanwhileError
    identity = row.identity
    user = identity.user
    given_access.lock(db, user)
    name_key = users.name_key(wanted.name)
    _require_no_leaver_of_that_name(db, provider, user_id, name_key)
    rows.require_unique(db, ScimUser, provider, user_id, name_key=name_key, external_id=wanted.external_id)
    if wanted.external_id != row.external_id:
        _check_new_external_id(db, identity, wanted)
        _audit_change(change, user, "external_id", row.external_id, wanted.external_id)

    was_active = row.active
    if sent.active is not None:  # Leaving it out must not bring a leaver back.
        row.active = sent.active
    if row.active:
        _rename(change, identity, row.name_key, wanted.name)
        _update_details(change, identity, wanted)
        if not was_active and user.disabled_by_provider:
            editing.set_disabled(db, change.actor, user, False)
        identity.scim_confirms = True
        given_access.apply_rules(change, identity)
    else:
        _deactivate(change, user)
        with suppress(InputError, UniquenessException):  # This frees the old name for a newcomer, if it can.
            _rename(change, identity, row.name_key, users.check_name(wanted.name))
    _store(row, wanted)
    row.version += 1
    row.modified_at = clock.now()


def note_refused_deactivation(db: Session, provider: Provider, user_id: str) -> None:
    """The user stays active, but SCIM must no longer keep them in past the provider's maximum age."""
    identity_id = select(ScimUser.identity_id).where(ScimUser.id == user_id).scalar_subquery()
    given_access.stop_confirming_by_scim(db, Identity.id == identity_id, Identity.provider_id == provider.id)


def delete(change: Change, provider: Provider, user_id: str) -> None:
    """An account that was here before the provider was linked to it is disabled. Any other is deleted."""
    identity = rows.require(change.db, provider, ScimUser, user_id).identity
    user = identity.user
    given_access.lock(change.db, user)
    former_users.add(change.db, identity, keep_out=True)
    if identity.anchors:
        removal = differences.between("user", user.name, editing.settings(user), None)
        change.delete(user, "the user was removed", "user.remove", user.name, id=user.id, changes=removal.for_audit())
    else:
        editing.set_disabled(change.db, change.actor, user, True)
        identities.unlink(change, identity)


def _store(row: ScimUser, wanted: _CheckedUser) -> None:
    row.name_key = users.name_key(wanted.name)
    row.external_id = wanted.external_id
    row.email_keys = wanted.email_keys
    row.attributes = wanted.attributes


def _signed_in_as(db: Session, provider: Provider, external_id: str | None) -> Identity | None:
    """The identity, not yet provisioned, whose sign-in had this value in the claim that `externalId` matches."""
    if external_id is None:
        return None
    column = Identity.subject if profile.scim_claim(provider) == "sub" else Identity.external_id
    matching = select(Identity).where(Identity.provider_id == provider.id, column == external_id, ~Identity.provisioned)
    return db.scalar(matching.order_by(Identity.heard_at.desc()).limit(1))


def _own_identity(db: Session, provider: Provider, wanted: _CheckedUser) -> Identity | None:
    """The identity of a person who has signed in through this provider before it provisioned them."""
    identity = _signed_in_as(db, provider, wanted.external_id)
    if identity is None:
        return None
    user = identity.user
    given_access.lock(db, user)
    for other in sign_in_methods.of(db, user).identities:
        if other is not identity and (other.anchors or other.provisioned):
            raise UniquenessException(
                detail=f"The account of {wanted.name} here comes from another identity provider.",
                remedy=f"Manage {user.name} at {other.provider.label}, or leave them out of provisioning.",
            )
    if identity.joined and any(not other.disabled for other in _others_with(db, provider, user.email, but=user)):
        raise UniquenessException(
            detail=f"{wanted.name} has two accounts here, and deactivating one would leave the other.",
            remedy="Merge the twins: `authsrv twin list`.",
        )
    return identity


def _require_no_unmatched_sign_in(db: Session, provider: Provider, wanted: _CheckedUser) -> None:
    """Make no second account for someone who seems to have signed in already. A name alone must not adopt theirs."""
    keys = [users.email_key(label) for label in (wanted.name, wanted.email) if label]
    same_label = select(Identity).where(Identity.provider_id == provider.id, Identity.label_key.in_(keys))
    if identity := db.scalar(same_label.where(~Identity.provisioned).limit(1)):
        claim = profile.scim_claim(provider)
        remedy = f"Have the provider send each user's {claim} claim as their externalId."
        if claim != "sub" and identity.external_id is None:
            remedy = f"Have them sign in once more, so that their {claim} claim is known."
        raise UniquenessException(
            detail=f"Someone has signed in as {identity.label} without the externalId {wanted.external_id}.",
            remedy=f"{remedy} If that was another person, remove the user {identity.user.name} here.",
        )


def _new_identity(change: Change, provider: Provider, user_id: str, wanted: _CheckedUser) -> Identity:
    db = change.db
    _require_no_unmatched_sign_in(db, provider, wanted)
    user = joining.claimable_invitation(db, provider, users.with_email(db, wanted.email))
    if user is None:
        _require_free_name(db, wanted.name)
        _require_free_address(db, provider, wanted.email)
        user = editing.add(db, change.actor, wanted.name, None, email=wanted.email, display_name=wanted.display_name)
        user.claimable = True
    # The subject becomes known at their first sign-in.
    identity = identities.add(db, change.actor, provider, user, Identity.UNKNOWN_SUBJECT + user_id, wanted.name)
    identity.external_id = wanted.external_id
    return identity


_LINK_FIRST = "If it is the same person, have them sign in to that account and link this provider. It is then adopted."


def _remedy_for(other: User) -> str:
    """A disabled user cannot sign in, and so can link nothing."""
    if other.disabled:
        command = shlex.join(["authsrv", "user", "remove", other.name])
        return f"That account is disabled. To let the newcomer in, remove it: `{command}`."
    return _LINK_FIRST


def _require_no_leaver_of_that_name(db: Session, provider: Provider, user_id: str, name_key: str) -> None:
    """Okta keeps a leaver as inactive, and gives a newcomer of that name another externalId."""
    others = select(ScimUser).where(ScimUser.provider_id == provider.id, ScimUser.id != user_id)
    if leaver := db.scalar(others.where(ScimUser.name_key == name_key, ~ScimUser.active)):
        user = leaver.identity.user
        raise UniquenessException(
            detail=f"A deactivated user still has the name {user.name}.", remedy=_remedy_for(user)
        )


def _require_free_name(db: Session, name: str) -> None:
    if other := users.find(db, name):
        raise UniquenessException(detail=f"Another account here has the user name {name}.", remedy=_remedy_for(other))


def _require_free_address(db: Session, provider: Provider, email: str | None) -> None:
    if others := _others_with(db, provider, email):
        raise UniquenessException(
            detail=f"Another account here has the address {email}.", remedy=_remedy_for(others[0])
        )


def _others_with(db: Session, provider: Provider, email: str | None, but: User | None = None) -> list[User]:
    """The accounts with this address that the provider has not provisioned. Users of one directory may share one."""
    others = []
    for other in users.with_email(db, email):
        identity = identities.of_user_at(db, other, provider)
        if other is not but and (identity is None or not identity.provisioned):
            others.append(other)
    return others


def _check_new_external_id(db: Session, identity: Identity, wanted: _CheckedUser) -> None:
    """It decides who signs in to the account. So it is fixed once the account is used, or an admin has promoted it."""
    user = identity.user
    if identity.has_signed_in and wanted.external_id and wanted.external_id == identity.external_id:
        return  # It is corrected to what their sign-in said.
    was_promoted = user.role != "user" and not identity.gave_admin
    if identity.has_signed_in or not user.claimable or was_promoted:
        raise MutabilityException(
            detail=f"The externalId of {wanted.name} cannot change, since their account is in use.",
            remedy="Send the earlier value. If this is another person, delete the user and create a new one.",
        )
    if _signed_in_as(db, identity.provider, wanted.external_id):
        raise UniquenessException(
            detail=f"Someone with the externalId {wanted.external_id} has signed in to another account here.",
            remedy=f"Remove the user {user.name} here. When the provider creates them again, it adopts that account.",
        )


def _rename(change: Change, identity: Identity, earlier_name_key: str, name: str) -> None:
    """An account that had a name of its own when it was adopted keeps that."""
    user = identity.user
    if not identity.anchors or user.name_key != earlier_name_key or user.name == name:
        return
    if users.name_key(name) != user.name_key:
        _require_free_name(change.db, name)
    _audit_change(change, user, "name", user.name, name)
    user.name = name
    user.name_key = users.name_key(name)


def _update_details(change: Change, identity: Identity, wanted: _CheckedUser) -> None:
    user = identity.user
    email = wanted.email if identity.anchors and wanted.email else user.email
    if email and users.email_key(email) != user.email_key:
        _require_free_address(change.db, identity.provider, email)
    display_name = wanted.display_name.strip() or user.display_name
    editing.set_details(change.db, change.actor, user, role=user.role, email=email, display_name=display_name)


def _deactivate(change: Change, user: User) -> None:
    if not user.disabled:  # If an admin has disabled them, only an admin enables them.
        editing.set_disabled(change.db, change.actor, user, True)
        user.disabled_by_provider = True


def _audit_change(change: Change, user: User, field: str, before: str | None, after: str | None) -> None:
    difference = differences.between("user", user.name, {field: before}, {field: after})
    events.audit_change(change.db, change.actor, "user.change", user.name, difference)
