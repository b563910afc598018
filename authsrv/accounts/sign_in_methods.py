"""A user's ways of signing in, and what it takes to change them."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.accounts import passkeys
from authsrv.core.db.models import Authenticator, BrowserSession, Identity, Passkey, SignIn, User
from authsrv.protocol.errors import Refusal

FRESH_FOR = 600


@dataclass(frozen=True)
class SignInMethods:
    password: bool
    passkeys: Sequence[Passkey]
    identities: Sequence[Identity]
    authenticator: Authenticator | None

    @property
    def count(self) -> int:
        return self.password + len(self.passkeys) + len(self.identities)

    @property
    def strong_identities(self) -> list[Identity]:
        return [one for one in self.identities if one.strong and one.provider.trust_mfa]

    @property
    def has_factor(self) -> bool:
        return bool(self.authenticator or self.passkeys or self.strong_identities)

    def outrank(self, how: SignIn) -> bool:
        """Whoever has only the password must not be able to add a second factor of their own."""
        return self.has_factor and not how.is_strong

    def is_too_old(self, how: SignIn) -> bool:
        """Someone who came by a one-time link, and has no way in yet, could not sign in again."""
        return self.count > 0 and how.at + FRESH_FOR <= clock.now()


def of(db: Session, user: User, *, passwords: bool = True) -> SignInMethods:
    identities = db.scalars(select(Identity).where(Identity.user_id == user.id).order_by(Identity.id)).all()
    return SignInMethods(
        passwords and user.has_password, passkeys.of(db, user), identities, db.get(Authenticator, user.id)
    )


def recheck(db: Session, session: BrowserSession, *, proving: bool = False) -> User:
    """In the transaction that changes a credential: the account may have been secured since the page was checked."""
    user = db.get_one(User, session.user_id, with_for_update={"key_share": True}, populate_existing=True)
    if db.get(BrowserSession, session.id) is None or (not proving and of(db, user).outrank(session.sign_in)):
        raise signed_out()
    return user


def signed_out() -> Refusal:
    description = "You are signed out. Sign in and try again."
    return Refusal("access_denied", description, reason="signed out", remedy="The user must sign in.", status=403)
