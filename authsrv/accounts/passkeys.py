"""Passkeys (WebAuthn). Each must verify its user, by a PIN or a fingerprint, and so counts as two factors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core import single_use
from authsrv.core.db.models import Passkey, SignIn, User
from authsrv.core.db.statements import insert_new
from authsrv.core.instance import Instance
from authsrv.core.records import events
from authsrv.core.settings import Settings
from authsrv.protocol import jsontext, secret, text
from authsrv.protocol.errors import InputError, Refusal

CHALLENGE_LIFETIME = 3600
MAX_PER_USER = 20
_ALGORITHMS = (-8, -7, -257)  # Ed25519, ES256 and RS256, by their COSE numbers.


def can_be_used(settings: Settings) -> bool:
    """Browsers bind a passkey to a host name, never to an address."""
    return settings.issuer_url.address is None


def of(db: Session, user: User) -> Sequence[Passkey]:
    return db.scalars(select(Passkey).where(Passkey.user_id == user.id).order_by(Passkey.created_at)).all()


def _challenge(instance: Instance, bound_to: str, stamp: str = "") -> str:
    """A time, a nonce and a MAC, so that showing a page stores nothing."""
    stamp = stamp or f"{int(clock.now()) + CHALLENGE_LIFETIME}.{secret.new_id()}"
    return secret.encode(f"{stamp}:{instance.keys.mac('passkey challenge', bound_to, stamp)}".encode())


def _spend_challenge(db: Session, instance: Instance, bound_to: str, credential: dict[str, Any]) -> bytes:
    sent = jsontext.load_object(secret.decode(credential["response"]["clientDataJSON"]))["challenge"]
    stamp = secret.decode(sent).decode().partition(":")[0]
    if not stamp or not secret.same(sent, _challenge(instance, bound_to, stamp)):
        raise InputError("its challenge was not made for this browser")
    until = int(stamp.partition(".")[0])
    if until <= clock.now() or not single_use.use(db, "passkey challenge", stamp, until=until):
        raise InputError("its challenge has expired or has been used")
    return secret.decode(sent)


def request_options(instance: Instance, browser: str) -> dict[str, Any]:
    host = instance.settings.issuer_url.host
    return {"challenge": _challenge(instance, browser), "rpId": host, "userVerification": "required"}


def creation_options(db: Session, instance: Instance, browser: str, user: User) -> dict[str, Any]:
    host = instance.settings.issuer_url.host
    return {
        "challenge": _challenge(instance, f"{browser} {user.id}"),
        "rp": {"id": host, "name": instance.settings.brand_name or host},
        "user": {"id": secret.encode(user.id.encode()), "name": user.name, "displayName": user.name},
        "pubKeyCredParams": [{"type": "public-key", "alg": number} for number in _ALGORITHMS],
        "authenticatorSelection": {
            "residentKey": "required",
            "requireResidentKey": True,
            "userVerification": "required",
        },
        "excludeCredentials": [{"type": "public-key", "id": one.credential_id} for one in of(db, user)],
    }


@contextmanager
def _checking(settings: Settings) -> Iterator[dict[str, Any]]:
    from webauthn.helpers.exceptions import WebAuthnException

    url = settings.issuer_url
    try:
        yield {"expected_rp_id": url.host, "expected_origin": url.origin, "require_user_verification": True}
    except (WebAuthnException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(
            "access_denied",
            "That passkey was not accepted. It may have been removed from your account. Try again, or use another way.",
            reason="passkey refused",
            remedy="The user must try again. A passkey works only at the host name where it was made.",
            detail=str(error),
        ) from None


def register(db: Session, instance: Instance, browser: str, user: User, name: str, unverified: str) -> str:
    """Returns its method, as an ID token names it."""
    import webauthn  # Slow to load, and many servers never need it.

    if len(of(db, user)) >= MAX_PER_USER:
        raise InputError(f"you may have at most {MAX_PER_USER} passkeys; remove one first")
    with _checking(instance.settings) as expected:
        credential = jsontext.load_object(unverified.encode())
        challenge = _spend_challenge(db, instance, f"{browser} {user.id}", credential)
        made = webauthn.verify_registration_response(credential=credential, expected_challenge=challenge, **expected)
        credential_id, name = secret.encode(made.credential_id), text.clean(name, 60) or "Passkey"
        key = {"public_key": secret.encode(made.credential_public_key), "sign_count": made.sign_count}
        if not insert_new(
            db, Passkey, id=secret.digest(credential_id), credential_id=credential_id, user_id=user.id, name=name, **key
        ):
            raise InputError("it is already registered")
    events.audit(db, events.actor(user), "passkey.add", user.name, name=name)
    return _method(made.credential_backed_up)


def _method(synced: bool) -> str:
    return "swk" if synced else "hwk"


def verify(db: Session, instance: Instance, browser: str, unverified: str) -> tuple[User, SignIn]:
    import webauthn

    with _checking(instance.settings) as expected:
        credential = jsontext.load_object(unverified.encode())
        passkey = db.get(Passkey, secret.digest(credential["rawId"]), with_for_update=True)
        # WebAuthn §7.2, step 6: with no user name given, the handle must be that of the credential's owner.
        if passkey is None or credential["response"]["userHandle"] != secret.encode(passkey.user_id.encode()):
            raise InputError("it belongs to no account here")
        used = webauthn.verify_authentication_response(
            credential=credential,
            expected_challenge=_spend_challenge(db, instance, browser, credential),
            credential_public_key=secret.decode(passkey.public_key),
            credential_current_sign_count=passkey.sign_count,
            **expected,
        )
    passkey.sign_count, passkey.last_used_at = used.new_sign_count, clock.now()
    return db.get_one(User, passkey.user_id), SignIn(clock.now(), f"{_method(used.credential_backed_up)} mfa")
