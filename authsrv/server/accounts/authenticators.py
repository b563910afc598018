"""Authenticator apps as a second factor: TOTP codes (RFC 6238) and recovery codes."""

import base64
import re
import secrets
import unicodedata

import pyotp
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.accounts import throttle
from authsrv.server.core.db.models import Authenticator, User
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.keys import Keys
from authsrv.server.core.records import events

STEP_SECONDS = 30
RECOVERY_CODE_COUNT = 10
_RECOVERY_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # Leaves out characters that look alike.


def key_from(seed: str) -> str:
    """Make a base32 TOTP key from a random base64url seed. It has 160 bits, as RFC 4226 §4 advises."""
    return base64.b32encode(secret.decode(seed)[:20]).decode()


def provisioning_uri(key: str, user: User, issuer_name: str) -> str:
    """Return the otpauth:// URI that an authenticator app reads from a QR code."""
    # The URI's label is "issuer:account", so neither part may contain a colon.
    return pyotp.TOTP(key).provisioning_uri(user.name.replace(":", " "), issuer_name=issuer_name.replace(":", " "))


def _normalize(code: str) -> str:
    """Drop the spaces, dashes and differences of case that people type into a code."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", code[:100])).lower()


def _matching_step(key: str, code: str) -> int | None:
    """Return the TOTP time step that this code belongs to, or None if the code is wrong."""
    current_step = int(clock.now() // STEP_SECONDS)
    # One step either way allows for a phone's clock and a slow typist.
    for step in (current_step + 1, current_step, current_step - 1):
        if secret.same(pyotp.HOTP(key).at(step), _normalize(code)):
            return step
    return None


def _encryption_context(user: User) -> str:
    return f"authenticator {user.id}"


def enrol(db: Session, keys: Keys, user: User, key: str, code: str) -> list[str]:
    """Store the TOTP key if the code proves that the user's app has it. Return the user's new recovery codes."""
    step = _matching_step(key, code)
    if step is None:
        raise InputError("that code is wrong; check that your phone's clock is set automatically, and try the next one")
    encrypted = keys.encrypt(key.encode(), _encryption_context(user))
    if not insert_new(db, Authenticator, user_id=user.id, secret_encrypted=encrypted, last_step=step, recovery_macs=[]):
        raise InputError("you already have an authenticator app; remove it first")
    events.audit(db, events.actor(user), "authenticator.add", user.name)
    return renew_recovery_codes(db, keys, user)


def _new_recovery_code() -> str:
    return "".join(secrets.choice(_RECOVERY_ALPHABET) for _ in range(10))


def renew_recovery_codes(db: Session, keys: Keys, user: User) -> list[str]:
    """Replace the user's recovery codes, and return the new ones for display. Only their MACs are stored."""
    authenticator = db.get(Authenticator, user.id)
    if authenticator is None:
        raise InputError("recovery codes stand in for an authenticator app, and you have none")
    codes = [_new_recovery_code() for _ in range(RECOVERY_CODE_COUNT)]
    authenticator.recovery_macs = [keys.mac("recovery code", user.id, code) for code in codes]
    events.audit(db, events.actor(user), "recovery_codes.renew", user.name)
    return [f"{code[:5]}-{code[5:]}" for code in codes]


def verify(db: Session, keys: Keys, user: User, code: str) -> None:
    """Accept a TOTP code or a recovery code, and mark it as used. Refuse any other code.

    Only a right code resets the throttle. Signing in again with the password does not.
    """
    counter = throttle.Counter(
        keys.mac("throttle code", user.id), free_tries=5, longest_wait=3600, forgotten_after=86400
    )
    throttle.count(db, "code", counter)
    authenticator = db.get(Authenticator, user.id, with_for_update=True, populate_existing=True)
    if authenticator is None:
        raise _refused_code(reused=False)

    key = keys.decrypt(authenticator.secret_encrypted, _encryption_context(user)).decode()
    step = _matching_step(key, code)
    recovery_mac = keys.mac("recovery code", user.id, _normalize(code))
    if step and step > authenticator.last_step:  # RFC 6238 §5.2: a code works once.
        authenticator.last_step = step
    elif recovery_mac in authenticator.recovery_macs:
        authenticator.recovery_macs = [mac for mac in authenticator.recovery_macs if mac != recovery_mac]
        events.audit(db, events.actor(user), "recovery_code.use", user.name, left=len(authenticator.recovery_macs))
    else:
        raise _refused_code(reused=bool(step))
    db.flush()
    throttle.reset(db, counter)


def _refused_code(*, reused: bool) -> Refusal:
    return Refusal(
        "access_denied",
        "That code has been used. Wait for the next one." if reused else "That code is wrong.",
        reason="code reused" if reused else "wrong code",
        remedy="If the user has lost the app and the recovery codes: `authsrv user recover NAME --remove-factors`.",
        commit=True,  # The throttle must keep the failed try.
    )
