"""Passkeys (WebAuthn). A passkey must verify its user by a PIN or a fingerprint, so it counts as two factors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import jsontext, secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.accounts import invitations
from authsrv.server.core import single_use
from authsrv.server.core.db.models import Passkey, SignIn, User
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.core.settings import Settings

CHALLENGE_LIFETIME = 3600
MAX_PER_USER = 20
_ALGORITHMS = (-8, -7, -257)  # Ed25519, ES256 and RS256, by their COSE numbers.


def can_be_used(settings: Settings) -> bool:
    """Return False if the issuer's host is an IP address, because browsers bind passkeys only to host names."""
    return settings.issuer_url.address is None


def of(db: Session, user: User) -> Sequence[Passkey]:
    return db.scalars(select(Passkey).where(Passkey.user_id == user.id).order_by(Passkey.created_at)).all()


def _new_challenge(instance: Instance, bound_to: str) -> str:
    """Make a challenge from an expiry time, a nonce and a MAC, so that showing a page stores nothing."""
    expires_at = int(clock.now()) + CHALLENGE_LIFETIME
    return _sign_challenge(instance, bound_to, f"{expires_at}.{secret.new_id()}")


def _sign_challenge(instance: Instance, bound_to: str, payload: str) -> str:
    mac = instance.keys.mac("passkey challenge", bound_to, payload)
    return secret.encode(f"{payload}:{mac}".encode())


def _consume_challenge(db: Session, instance: Instance, bound_to: str, credential: dict[str, Any]) -> bytes:
    """Return the challenge that the credential answers, and mark it as used.

    Raise InputError unless we made it for `bound_to`, and it is unexpired and unused.
    """
    client_data = jsontext.load_object(secret.decode(credential["response"]["clientDataJSON"]))
    challenge = client_data["challenge"]
    payload = secret.decode(challenge).decode().partition(":")[0]
    if not payload or not secret.same(challenge, _sign_challenge(instance, bound_to, payload)):
        raise InputError("its challenge was not made for this browser")
    expires_at = int(payload.partition(".")[0])
    if expires_at <= clock.now() or not single_use.use(db, "passkey challenge", payload, until=expires_at):
        raise InputError("its challenge has expired or has been used")
    return secret.decode(challenge)


def request_options(instance: Instance, bound_to: str) -> dict[str, Any]:
    """Return the options for `navigator.credentials.get()`. For a sign-in, `bound_to` is the browser's cookie."""
    host = instance.settings.issuer_url.host
    return {"challenge": _new_challenge(instance, bound_to), "rpId": host, "userVerification": "required"}


def creation_options(db: Session, instance: Instance, browser: str, user: User) -> dict[str, Any]:
    """Return the options for `navigator.credentials.create()`, which makes a passkey.

    A user who has a passkey must have passed `verify_for_change` to be given these.
    """
    host = instance.settings.issuer_url.host
    return {
        "challenge": _new_challenge(instance, _creation_binding(db, browser, user)),
        "rp": {"id": host, "name": instance.settings.brand_name or host},
        "user": {"id": secret.encode(user.id.encode()), "name": user.name, "displayName": user.name},
        "pubKeyCredParams": [{"type": "public-key", "alg": algorithm} for algorithm in _ALGORITHMS],
        "authenticatorSelection": {
            "residentKey": "required",
            "requireResidentKey": True,
            "userVerification": "required",
        },
        "excludeCredentials": [{"type": "public-key", "id": passkey.credential_id} for passkey in of(db, user)],
    }


def _creation_binding(db: Session, browser: str, user: User) -> str:
    """Options that were given for a first passkey are of no use once the user has one."""
    return f"{browser} {user.id} {'another' if of(db, user) else 'first'}"


def change_options(instance: Instance, browser: str, change: str) -> dict[str, Any]:
    """Like `request_options`, for one change to the user's passkeys: "add", or the id of one to remove."""
    return request_options(instance, f"{browser} change {change}")


def verify_for_change(
    db: Session, instance: Instance, browser: str, change: str, user: User, unverified_credential: str
) -> None:
    """A fresh session is not enough: an agent that controls it could add a passkey, and approve its own calls."""
    if not unverified_credential:
        raise InputError(
            "that needs one of your passkeys. If you have lost them, ask your admin to recover your account"
        )
    verify_own(db, instance, f"{browser} change {change}", user, unverified_credential)


def verify_own(db: Session, instance: Instance, bound_to: str, user: User, unverified_credential: str) -> None:
    """Like `verify`, for a passkey that must be this user's."""
    owner, _ = verify(db, instance, bound_to, unverified_credential)
    if owner.id != user.id:
        raise InputError(f"that passkey is for another account; use one of {user.name}'s")


@contextmanager
def _refuse_on_error() -> Iterator[None]:
    """Turn every error that an invalid or malformed credential can cause into the same refusal."""
    from webauthn.helpers.exceptions import WebAuthnException

    try:
        yield
    except (WebAuthnException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(
            "access_denied",
            "That passkey was not accepted. It may have been removed from your account. Try again, or use another way.",
            reason="passkey refused",
            remedy="The user must try again. A passkey works only at the host name where it was made.",
            detail=str(error),
        ) from None


def register(db: Session, instance: Instance, browser: str, user: User, name: str, unverified_credential: str) -> str:
    """Verify and store a new passkey (WebAuthn §7.1). Return its `amr` value."""
    import webauthn  # Slow to load, and many servers never need it.

    if len(of(db, user)) >= MAX_PER_USER:
        raise InputError(f"you may have at most {MAX_PER_USER} passkeys; remove one first")
    with _refuse_on_error():
        credential = jsontext.load_object(unverified_credential.encode())
        verified = webauthn.verify_registration_response(
            credential=credential,
            expected_challenge=_consume_challenge(db, instance, _creation_binding(db, browser, user), credential),
            expected_rp_id=instance.settings.issuer_url.host,
            expected_origin=instance.settings.issuer_url.origin,
            require_user_verification=True,
        )
        credential_id = secret.encode(verified.credential_id)
        name = text.clean(name, 60) or "Passkey"
        inserted = insert_new(
            db,
            Passkey,
            id=secret.digest(credential_id),
            credential_id=credential_id,
            user_id=user.id,
            name=name,
            public_key=secret.encode(verified.credential_public_key),
            sign_count=verified.sign_count,
        )
        if not inserted:
            raise InputError("it is already registered")
    invitations.withdraw(db, user)
    events.audit(db, events.actor(user), "passkey.add", user.name, name=name)
    return _amr(verified.credential_backed_up)


def _amr(backed_up: bool) -> str:
    """Name the method as RFC 8176 does: a synced passkey is a software key, and any other is a hardware key."""
    return "swk" if backed_up else "hwk"


def verify(db: Session, instance: Instance, bound_to: str, unverified_credential: str) -> tuple[User, SignIn]:
    """Verify an answer to `request_options` (WebAuthn §7.2). Return the passkey's owner, and it as a sign-in."""
    import webauthn

    with _refuse_on_error():
        credential = jsontext.load_object(unverified_credential.encode())
        passkey = db.get(Passkey, secret.digest(credential["rawId"]), with_for_update=True)
        # WebAuthn §7.2, step 6: with no user name given, the handle must be that of the credential's owner.
        if passkey is None or credential["response"]["userHandle"] != secret.encode(passkey.user_id.encode()):
            raise InputError("it belongs to no account here")
        verified = webauthn.verify_authentication_response(
            credential=credential,
            expected_challenge=_consume_challenge(db, instance, bound_to, credential),
            expected_rp_id=instance.settings.issuer_url.host,
            expected_origin=instance.settings.issuer_url.origin,
            require_user_verification=True,
            credential_public_key=secret.decode(passkey.public_key),
            credential_current_sign_count=passkey.sign_count,
        )
    passkey.sign_count = verified.new_sign_count
    passkey.last_used_at = clock.now()
    user = db.get_one(User, passkey.user_id)
    return user, SignIn(clock.now(), f"{_amr(verified.credential_backed_up)} mfa")
