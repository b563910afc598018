"""The second factor: TOTP (RFC 6238) and recovery codes."""

import base64
import re
import secrets
import unicodedata

import pyotp
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.accounts import throttle
from authsrv.core.db.models import Authenticator, User
from authsrv.core.db.statements import insert_new
from authsrv.core.keys import Keys
from authsrv.core.records import events
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError, Refusal

STEP = 30
RECOVERY_CODES = 10
_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # Without those that look alike.


def key_from(seed: str) -> str:
    """160 bits, as RFC 4226 §4 advises."""
    return base64.b32encode(secret.decode(seed)[:20]).decode()


def uri(key: str, user: User, site: str) -> str:
    # A colon separates the two in the label.
    return pyotp.TOTP(key).provisioning_uri(user.name.replace(":", " "), issuer_name=site.replace(":", " "))


def _plain(typed: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", typed[:100])).lower()


def _step_of(key: str, typed: str) -> int | None:
    """One step either way allows for a phone's clock and a slow typist."""
    now = int(clock.now() // STEP)
    steps = (now + 1, now, now - 1)
    return next((step for step in steps if secret.same(pyotp.HOTP(key).at(step), _plain(typed))), None)


def enrol(db: Session, keys: Keys, user: User, key: str, typed: str) -> list[str]:
    """Returns the recovery codes, which are not stored."""
    step = _step_of(key, typed)
    if step is None:
        raise InputError("that code is wrong; check that your phone's clock is set automatically, and try the next one")
    encrypted = keys.encrypt(key.encode(), f"authenticator {user.id}")
    if not insert_new(db, Authenticator, user_id=user.id, secret_encrypted=encrypted, last_step=step, recovery_macs=[]):
        raise InputError("you already have an authenticator app; remove it first")
    events.audit(db, events.actor(user), "authenticator.add", user.name)
    return renew_recovery_codes(db, keys, user)


def renew_recovery_codes(db: Session, keys: Keys, user: User) -> list[str]:
    app = db.get(Authenticator, user.id)
    if app is None:
        raise InputError("recovery codes stand in for an authenticator app, and you have none")
    codes = ["".join(secrets.choice(_ALPHABET) for _ in range(10)) for _ in range(RECOVERY_CODES)]
    app.recovery_macs = [keys.mac("recovery code", user.id, code) for code in codes]
    events.audit(db, events.actor(user), "recovery_codes.renew", user.name)
    return [f"{code[:5]}-{code[5:]}" for code in codes]


def verify(db: Session, keys: Keys, user: User, typed: str) -> None:
    """Spend a code from the app, or a recovery code. Only a right code clears the count: no password does."""
    counter = throttle.Counter(keys.mac("throttle code", user.id), 5, longest_wait=3600, forgotten_after=86400)
    throttle.count(db, "code", counter)
    app = db.get(Authenticator, user.id, with_for_update=True, populate_existing=True)
    step = app and _step_of(keys.decrypt(app.secret_encrypted, f"authenticator {user.id}").decode(), typed)
    recovery = keys.mac("recovery code", user.id, _plain(typed))
    if app and step and step > app.last_step:  # RFC 6238 §5.2: a code works once.
        app.last_step = step
    elif app and recovery in app.recovery_macs:
        app.recovery_macs = [one for one in app.recovery_macs if one != recovery]
        events.audit(db, events.actor(user), "recovery_code.use", user.name, left=len(app.recovery_macs))
    else:
        raise Refusal(
            "access_denied",
            "That code has been used. Wait for the next one." if step else "That code is wrong.",
            reason="code reused" if step else "wrong code",
            remedy="If the user has lost the app and the recovery codes: `authsrv user recover NAME --remove-factors`.",
            commit=True,
        )
    db.flush()
    throttle.forget(db, counter)
