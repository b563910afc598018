"""A user's sign-in methods, and how recent and strong a sign-in must be to change them."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.server.accounts import passkeys
from authsrv.server.core.db.models import Authenticator, BrowserSession, Identity, Passkey, SignIn, User

FRESH_FOR = 600
"""For this many seconds after signing in, a user may change their sign-in methods."""


@dataclass(frozen=True)
class SignInMethods:
    password: bool
    passkeys: Sequence[Passkey]
    identities: Sequence[Identity]
    authenticator: Authenticator | None

    @property
    def count(self) -> int:
        """The number of methods that can start a sign-in. An authenticator app cannot, so it is not counted."""
        passwords = 1 if self.password else 0
        return passwords + len(self.passkeys) + len(self.identities)

    @property
    def strong_identities(self) -> list[Identity]:
        """The identities whose provider has reported multi-factor authentication, and is trusted to report it."""
        return [identity for identity in self.identities if identity.strong and identity.provider.trust_mfa]

    @property
    def has_factor(self) -> bool:
        return bool(self.authenticator or self.passkeys or self.strong_identities)

    def needs_second_factor(self, sign_in: SignIn) -> bool:
        """Return True if the user has a second factor and this sign-in did not use it.

        Someone who has only the password must not be able to add a second factor of their own.
        """
        return self.has_factor and not sign_in.is_strong

    def is_too_old(self, sign_in: SignIn) -> bool:
        """Return True if the user must sign in again before changing a sign-in method."""
        if self.count == 0:
            return False  # The user came by a one-time link, and has no method with which to sign in again.
        return sign_in.at + FRESH_FOR <= clock.now()


def of(db: Session, user: User, *, passwords: bool = True) -> SignInMethods:
    """Load the user's sign-in methods. `passwords` says whether this server accepts passwords."""
    identities = db.scalars(select(Identity).where(Identity.user_id == user.id).order_by(Identity.id)).all()
    return SignInMethods(
        password=passwords and user.has_password,
        passkeys=passkeys.of(db, user),
        identities=identities,
        authenticator=db.get(Authenticator, user.id),
    )


def recheck(
    db: Session, session: BrowserSession, *, verifying_second_factor: bool = False, for_app_users_too: bool = False
) -> User:
    """Lock and return the session's user. Refuse if the session has ended, or lacks the user's second factor.

    Call this in the transaction that changes a credential, because the owner may have secured the account since the
    request was first checked.
    """
    user = db.get_one(User, session.user_id, with_for_update={"key_share": True}, populate_existing=True)
    if db.get(BrowserSession, session.id) is None:
        raise signed_out()
    if user.app and not for_app_users_too:
        raise Refusal(
            "access_denied",
            "You sign in at the app that you came from, so your account here can have no other way in.",
            reason="app's user",
            remedy="None: the app decides who its users are.",
            status=403,
        )
    if not verifying_second_factor and of(db, user).needs_second_factor(session.sign_in):
        raise signed_out()
    return user


def signed_out() -> Refusal:
    return Refusal(
        "access_denied",
        "You are signed out, so nothing was done. Sign in and try again.",
        reason="signed out",
        remedy="The user must sign in.",
        status=403,
    )
