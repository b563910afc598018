"""Users removing and renaming their own sign-in methods."""

from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server.access.change import changing
from authsrv.server.accounts import passkeys, sign_in_methods
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import BrowserSession, Passkey, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.federation import identities


def remove_passkey(
    db: Session, instance: Instance, session: BrowserSession, passkey_id: str, browser: str, unverified_credential: str
) -> None:
    user = sign_in_methods.recheck(db, session)
    passkeys.verify_for_change(db, instance, browser, passkey_id, user, unverified_credential)
    remove(db, instance, session, "passkey", passkey_id)


def remove(db: Session, instance: Instance, session: BrowserSession, kind: str, which: str) -> None:
    """Remove the user's password or authenticator, or the passkey or identity whose id is `which`."""
    # This locks the user, so two removals cannot each count on the other's method remaining.
    user = sign_in_methods.recheck(db, session)
    had = sign_in_methods.of(db, user)
    actor = events.actor(user)
    if kind == "password" and user.has_password:
        user.password_hash = None
    elif kind == "authenticator" and had.authenticator:
        db.delete(had.authenticator)
    elif kind == "passkey" and (chosen := [passkey for passkey in had.passkeys if passkey.id == which]):
        db.delete(chosen[0])
    elif kind == "identity" and (linked := [identity for identity in had.identities if identity.id == which]):
        if linked[0].anchors or linked[0].provisioned:
            raise InputError(f"your account here comes from {linked[0].provider.label}, so only an admin can unlink it")
        with changing(db, actor) as change:
            identities.unlink(change, linked[0])
    else:
        raise NotFoundError("that is already gone")
    left = sign_in_methods.of(db, user, passwords=instance.settings.passwords)
    if not left.count and kind != "authenticator":
        raise InputError("that is your last way to sign in; add another first")
    if had.has_factor and not left.has_factor and rulebook.load(db).options.requires_second_factor(user):
        raise InputError("your admin requires a passkey or an authenticator app; add another first")
    if kind != "identity":
        events.audit(db, actor, f"{kind}.remove", user.name)


def rename_passkey(db: Session, user: User, passkey_id: str, name: str) -> None:
    passkey = db.get(Passkey, passkey_id)
    if passkey is None or passkey.user_id != user.id:
        raise NotFoundError("that passkey is gone")
    passkey.name = text.clean(name, 60) or "Passkey"
