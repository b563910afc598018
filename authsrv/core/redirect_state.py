"""Sending a browser to another site's authorization page, and knowing it again when it returns."""

from dataclasses import dataclass

from sqlalchemy import delete
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import RedirectState
from authsrv.core.db.statements import make_room
from authsrv.core.keys import Keys
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal

LIFETIME = 600
MAX_PER_NETWORK, MAX_TRIPS = 1000, 20_000


@dataclass(frozen=True)
class Ticket:
    """The secrets of one trip. All are derived from its state, so none is stored."""

    state: str
    nonce: str
    verifier: str

    @classmethod
    def of(cls, keys: Keys, state: str) -> "Ticket":
        return cls(state, keys.mac("trip nonce", state), keys.mac("trip verifier", state))

    @property
    def pkce(self) -> dict[str, str]:
        return {"code_challenge": secret.digest(self.verifier), "code_challenge_method": "S256"}


def begin(db: Session, keys: Keys, browser: str, network: str, destination: str, errand: dict[str, str]) -> Ticket:
    make_room(db, RedirectState, network, MAX_PER_NETWORK, MAX_TRIPS)
    state = secret.new()
    bound = {"browser_digest": secret.digest(browser), "network": network, "destination": destination}
    db.add(RedirectState(digest=secret.digest(state), errand=errand, expires_at=clock.now() + LIFETIME, **bound))
    return Ticket.of(keys, state)


def end(db: Session, unverified_state: str, browser: str, destination: str) -> dict[str, str]:
    """The errand, once: for the browser that left, back from where it was sent, in time."""
    theirs = delete(RedirectState).where(
        RedirectState.digest == secret.digest(unverified_state),
        RedirectState.browser_digest == secret.digest(browser),
        RedirectState.destination == destination,
        RedirectState.expires_at > clock.now(),
    )
    errand: dict[str, str] | None = db.scalar(theirs.returning(RedirectState.errand))
    if errand is None:
        raise Refusal(
            "invalid_request",
            "This page has expired or has been used, or you started in another browser. Start again.",
            reason="unknown state",
            remedy="The user must start again, and finish within 10 minutes in the same browser.",
        )
    return errand
