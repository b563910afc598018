"""The OAuth `state` of a browser that we redirect to an identity provider or a service."""

from dataclasses import dataclass
from urllib.parse import parse_qs, urlsplit

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.code_flow import CodeFlow
from authsrv.server.core.db.models import RedirectState
from authsrv.server.core.db.statements import enforce_quotas
from authsrv.server.core.keys import Keys

LIFETIME = 600
MAX_PER_NETWORK = 1000
MAX_TOTAL = 20_000


@dataclass(frozen=True)
class RequestSecrets:
    """The `state`, `nonce` and PKCE verifier of one request. The last two derive from `state`, and are not stored."""

    state: str
    nonce: str
    verifier: str

    @classmethod
    def of(cls, keys: Keys, state: str) -> "RequestSecrets":
        return cls(state, keys.mac("trip nonce", state), keys.mac("trip verifier", state))

    def code_flow(self, client_id: str, redirect_uri: str) -> CodeFlow:
        return CodeFlow(client_id, redirect_uri, self.state, self.verifier)


def create(
    db: Session, keys: Keys, browser: str, network: str, destination: str, payload: dict[str, str]
) -> RequestSecrets:
    """Create a `state` that is bound to this browser and destination, and store `payload` with it."""
    state = secret.new()
    _store(db, secret.digest(state), browser, network, destination, payload)
    return RequestSecrets.of(keys, state)


def _store(db: Session, digest: str, browser: str, network: str, destination: str, payload: dict[str, str]) -> None:
    enforce_quotas(db, RedirectState, network, MAX_PER_NETWORK, MAX_TOTAL)
    db.add(
        RedirectState(
            digest=digest,
            browser_digest=secret.digest(browser),
            network=network,
            destination=destination,
            payload=payload,
            expires_at=clock.now() + LIFETIME,
        )
    )


def _failure_key(state: str) -> str:
    """It is no digest, so no `state` that is sent can consume the row."""
    return f"failed {secret.digest(state)}"


def keep_failure(
    db: Session, state: str, browser: str, network: str, destination: str, payload: dict[str, str]
) -> None:
    """Keep what a page needs to show again that this `state`, which has been consumed, led nowhere."""
    _store(db, _failure_key(state), browser, network, destination, payload)


def find_failure(db: Session, unverified_state: str, browser: str, destination: str) -> dict[str, str] | None:
    return db.scalar(
        select(RedirectState.payload).where(*_is_for(_failure_key(unverified_state), browser, destination))
    )


def _is_for(digest: str, browser: str, destination: str) -> list[ColumnElement[bool]]:
    return [
        RedirectState.digest == digest,
        RedirectState.browser_digest == secret.digest(browser),
        RedirectState.destination == destination,
        RedirectState.expires_at > clock.now(),
    ]


def is_spent(db: Session, url: str) -> bool:
    """Return True if the URL has a `state` that can no longer be consumed."""
    states = parse_qs(urlsplit(url).query).get("state", [])
    return any(db.get(RedirectState, secret.digest(state)) is None for state in states)


def consume(db: Session, unverified_state: str, browser: str, destination: str) -> dict[str, str]:
    """Consume a `state`, and return the payload that was stored with it.

    Refuse if it is used or expired, or was created for another browser or another destination.
    """
    consume = delete(RedirectState).where(*_is_for(secret.digest(unverified_state), browser, destination))
    payload: dict[str, str] | None = db.scalar(consume.returning(RedirectState.payload))
    if payload is None:
        raise Refusal(
            "invalid_request",
            "This page has expired or has been used, or you started in another browser. Start again.",
            reason="unknown state",
            remedy="The user must start again, and finish within 10 minutes in the same browser.",
        )
    return payload
