"""Managing users, and making the first admin."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.access.reconcile import reconcile
from authsrv.accounts import invitations, sessions, sign_in_methods, users
from authsrv.core.db import state
from authsrv.core.db.models import Authenticator, Grant, Passkey, State, User
from authsrv.core.db.statements import insert_new
from authsrv.core.instance import Instance
from authsrv.core.records import events
from authsrv.federation import identities
from authsrv.manage.effects import Effect
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, Refusal

_SETUP_CLOSED = "setup_closed"


def add(
    db: Session,
    actor: str,
    name: str,
    password_hash: str | None,
    *,
    role: str = "user",
    email: str | None = None,
    groups: Sequence[str] = (),
) -> User:
    user = users.create(db, name, password_hash, role=role, email=email)
    users.set_groups(db, user, groups)
    if role == "admin":
        state.put(db, _SETUP_CLOSED, "yes")
    events.audit(db, actor, "user.add", user.name, role=role, groups=user.groups)
    return user


def change(db: Session, actor: str, name: str, role: str, email: str | None) -> Effect:
    user = users.require(db, name)
    if role != "admin":
        _keep_an_admin(db, user)
    user.email = users.check_email(email)
    return set_role(db, actor, user, role)


def set_role(db: Session, actor: str, user: User, role: str) -> Effect:
    if role == "admin":
        state.put(db, _SETUP_CLOSED, "yes")
    user.role = role
    events.audit(db, actor, "user.change", user.name, role=role, email=user.email)
    return Effect.of(reconcile(db, actor, Grant.user_id == user.id).ended)  # The role may require a second factor.


def reset(db: Session, actor: str, issuer: str, name: str) -> str:
    """Void the password, and return a one-time link that signs in. A second factor is still asked for after it."""
    user = users.require(db, name)
    db.flush()
    db.refresh(user, with_for_update={"key_share": True})
    user.password_hash = None
    sessions.end_all(db, user)
    events.audit(db, actor, "user.invite", user.name)
    return invitations.create(db, issuer, user)


def recover(db: Session, actor: str, issuer: str, name: str, *, remove_factors: bool, unlink: bool) -> str:
    """A one-time link. If a second factor is required, the user must set one up before anything else."""
    user = users.require(db, name)
    db.refresh(user, with_for_update={"key_share": True})
    if user.disabled:
        raise InputError(f"{user.name} is disabled; enable them first")
    if remove_factors:
        for model in (Passkey, Authenticator):
            db.execute(delete(model).where(model.user_id == user.id))
        events.audit(db, actor, "user.remove_factors", user.name)
    for identity in sign_in_methods.of(db, user).identities:
        if unlink:
            identities.unlink(db, actor, identity)
        elif remove_factors:
            identity.strong = False
    if user.is_unconfirmed:
        raise InputError(f"{user.name} must sign in at their identity provider; to do without it, unlink it too")
    return reset(db, actor, issuer, user.name)


def disable(db: Session, actor: str, name: str) -> Effect:
    user = users.require(db, name)
    if actor != events.CLI:  # Whoever has the command line can always undo this.
        _keep_an_admin(db, user)
    user.disabled = True
    invitations.withdraw(db, user)
    sessions.end_all(db, user)
    events.audit(db, actor, "user.disable", user.name)
    return Effect.of(revocation.revoke_grants(db, actor, "the user was disabled", Grant.user_id == user.id))


def enable(db: Session, actor: str, name: str) -> None:
    user = users.require(db, name)
    user.disabled = False
    events.audit(db, actor, "user.enable", user.name)


def remove(db: Session, actor: str, name: str) -> Effect:
    user = users.require(db, name)
    _keep_an_admin(db, user)
    effect = Effect.of(revocation.revoke_grants(db, actor, "the user was removed", Grant.user_id == user.id))
    events.audit(db, actor, "user.remove", user.name, id=user.id)
    db.flush()
    db.delete(user)
    return effect


def _keep_an_admin(db: Session, leaving: User) -> None:
    if leaving.role == "admin" and not leaving.disabled:
        # Locked, so that two admins cannot remove each other at once.
        admins = db.scalars(select(User).where(User.role == "admin", ~User.disabled).with_for_update()).all()
        if not [admin for admin in admins if admin is not leaving and sign_in_methods.of(db, admin).count]:
            raise InputError(f"{leaving.name} is the last admin; first make another who can sign in")


def set_groups(db: Session, actor: str, name: str, groups: Sequence[str]) -> Effect:
    user = users.require(db, name)
    before = user.groups
    users.set_groups(db, user, groups)
    events.audit(db, actor, "user.groups", user.name, before=before, after=user.groups)
    cut = reconcile(db, actor, Grant.user_id == user.id)  # Even a new group may require a second factor.
    if set(before) <= set(user.groups):
        return Effect.of(cut.ended)
    # Tools read `caller().groups`, so no token may go on claiming the lost group.
    revocation.renew_tokens_of(db, Grant.user_id == user.id)
    return Effect.of(cut.ended, cut.narrowed)


def join(db: Session, actor: str, name: str, groups: Sequence[str]) -> Effect:
    return set_groups(db, actor, name, [*users.require(db, name).groups, *groups])


def leave(db: Session, actor: str, name: str, groups: Sequence[str]) -> Effect:
    held, leaving = users.require(db, name).groups, users.check_groups(groups)
    for group in set(leaving).difference(held):
        raise InputError(f"{name} is not in the group {group!r}.{text.did_you_mean(group, held)}")
    return set_groups(db, actor, name, [group for group in held if group not in leaving])


def set_password(db: Session, actor: str, name: str, password_hash: str) -> User:
    user = users.require(db, name)
    user.password_hash = password_hash
    invitations.withdraw(db, user)
    sessions.end_all(db, user)
    events.audit(db, actor, "user.password", user.name)
    return user


def setup_token(db: Session, instance: Instance) -> str | None:
    """The same on every replica. Once there has been an admin there is none, even if that admin is removed."""
    return None if state.get(db, _SETUP_CLOSED) else instance.keys.mac("setup")


def require_setup_token(db: Session, instance: Instance, unverified_token: str) -> None:
    token = setup_token(db, instance)
    if token is None or not secret.same(token, unverified_token):
        raise _setup_closed()


def set_up(db: Session, instance: Instance, unverified_token: str, name: str, password_hash: str | None) -> User:
    require_setup_token(db, instance, unverified_token)
    if not insert_new(db, State, name=_SETUP_CLOSED, value="yes"):
        raise _setup_closed()
    return add(db, "setup", name, password_hash, role="admin")


def _setup_closed() -> Refusal:
    return Refusal(
        "access_denied",
        "This setup link is incomplete or has been used. To add an admin, run: authsrv user add NAME --admin",
        reason="setup closed",
        remedy="Use the link that `authsrv serve` printed, or `authsrv user add NAME --admin`.",
        status=403,
    )
