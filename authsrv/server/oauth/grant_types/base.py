"""What a grant type provides. `token.token_endpoint` makes one instance for each request, and calls it in this order:

1. `prepare`, outside any transaction: what it must fetch.
2. `authenticate`: who may call.
3. `find_grant`, by way of `examine`: which grant the request speaks of, and which scopes it wants.
4. `Redemption.spend`, once entitlement and every other check have passed.

Steps 2 to 4 share one transaction, which may be run more than once. A grant type that nobody consents to extends
`shared_grant.SharedGrantType`.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, final

from authlib.oauth2.rfc6749 import BaseGrant, TokenEndpointMixin
from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.reasons import Reason
from authsrv.server import resources
from authsrv.server.access import entitlement, revocation
from authsrv.server.access.entitlement import Entitlement
from authsrv.server.access.facts import Facts
from authsrv.server.clients import documents, rulebook
from authsrv.server.core.db.models import Client
from authsrv.server.core.records import events
from authsrv.server.oauth import client_auth, fetching
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.client_request import ClientRequest
from authsrv.server.oauth.token.stored_grants import Columns, StoredGrant


@dataclass(frozen=True)
class Redemption:
    """The grant that a genuine credential of this client leads to. Finding it has changed nothing."""

    grant: StoredGrant
    facts: Facts
    scopes: Sequence[str]
    """The scopes that are wanted. Entitlement decides which of them the token gets."""
    spend: Callable[[], Columns] = dict
    """Use the credential up, and return what to store on the grant."""
    is_new: bool = False
    """The grant is not stored yet. It will be if a token is issued."""
    binds_dpop_key: bool = False
    """A public client's DPoP proof binds the grant to its key from now on."""
    not_after: float = math.inf
    """When the access token must expire at the latest."""
    nonce: str | None = None
    """For the ID token."""
    reply_members: Mapping[str, str] = field(default_factory=dict)


class GrantType(BaseGrant[KnownClient, None], TokenEndpointMixin[KnownClient, None]):
    GRANT_TYPE: ClassVar[str]
    """The value of the `grant_type` parameter, by which Authlib dispatches."""
    ALWAYS_ADVERTISED: ClassVar[bool] = False
    REFUSED_AS: ClassVar[str] = "invalid_grant"
    """The error for a grant that is not entitled. This one makes a client sign in again, where a page can explain."""
    ERRORS_KEPT: ClassVar[Collection[str]] = ()
    """The errors of entitlement that the client is sent as they are, and not as REFUSED_AS."""

    request: ClientRequest
    may_write: bool = True
    """False while the request is being tried in a reading transaction, where it can take no lock."""

    @classmethod
    def is_advertised(cls, db: Session) -> bool:
        """Whether the server's metadata lists it. One that nobody can use yet is left out."""
        return cls.ALWAYS_ADVERTISED

    @classmethod
    def metadata(cls, issuer: str) -> dict[str, Any]:
        """What it adds to the server's metadata when it is advertised. The lists of all grant types are joined."""
        return {"grant_types_supported": [cls.GRANT_TYPE]}

    def rate_limit_key(self) -> str:
        return self.request.source.network

    async def prepare(self) -> None:
        """Runs before the transaction. Do here whatever needs the network, such as fetching an issuer's keys."""

    def may_need_no_write(self) -> bool:
        """Whether to try the request in a reading transaction first."""
        return False

    def authenticate(self, db: Session) -> KnownClient:
        """Check who is calling, and return the client that the token is for. Usually the two are the same."""
        request = self.request
        client = client_auth.find(db, request.credentials.unverified_client_id)
        if self._client_is_stale(client) and self.may_fetch_client(db, client):
            raise fetching.client_first(request, client)
        try:
            return client_auth.authenticate(db, request, client)
        except Refusal:
            if client:
                self.note_failed_attempt(db, client)
            raise

    def may_fetch_client(self, db: Session, client: KnownClient | None) -> bool:
        """A stranger must never choose what we fetch, so the request has to bring a live credential of this client."""
        if client is None:
            return False
        # A refusal from here goes to the client. Authenticating without fresh keys could only give a misleading 401.
        self.examine(db, client)
        return True

    def note_failed_attempt(self, db: Session, client: KnownClient) -> None:
        """A client with the wrong secret may still bring a real code or token, which says whose attempt has failed."""
        with suppress(Refusal):
            self.find_grant(db, client)

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        """Check the request's credential and find its grant, or raise a Refusal. It must change nothing."""
        raise NotImplementedError

    @final
    def examine(self, db: Session, client: KnownClient) -> tuple[Redemption, Entitlement]:
        """Every check on the grant itself. It needs no proof of the client, and changes nothing."""
        redemption = self.find_grant(db, client)
        facts = redemption.facts
        _require_live(redemption.grant)
        _require_same_resource(self.request, facts)
        if redemption.scopes != facts.grant.scopes:
            facts = replace(facts, grant=replace(facts.grant, scopes=redemption.scopes))
        try:
            return redemption, entitlement.judge(facts)
        except Refusal as refusal:
            raise self.as_token_error(refusal) from None

    @final
    def as_token_error(self, refusal: Refusal) -> Refusal:
        """Entitlement refuses as a page would. RFC 6749 §5.2 wants status 400 and one of its own errors."""
        error = refusal.error if refusal.error in self.ERRORS_KEPT else self.REFUSED_AS
        return replace(refusal, error=error, status=400)

    def _client_is_stale(self, client: KnownClient | None) -> bool:
        if self.request.client_was_fetched:
            return False
        if client is None:
            return True
        return documents.is_stale(client) or fetching.keys_are_stale(client, self.request.credentials.assertion)


def _require_live(grant: StoredGrant) -> None:
    if grant.is_live:
        return
    if grant.revoked_why:
        why = grant.revoked_why
    elif grant.ends_at and grant.ends_at <= clock.now():
        why = "it reached its maximum age"
    else:
        why = "it went unused for 30 days"
    raise invalid_grant(
        f"The grant has ended: {why}. Sign in again.",
        reason="grant revoked" if grant.revoked_at else "grant expired",
        remedy="The user must connect again.",
    )


def _require_same_resource(request: ClientRequest, facts: Facts) -> None:
    """RFC 8707 §2.2: a token request may repeat the grant's resource, and may not name another."""
    key = resources.requested_key(request.params.all("resource"))
    if key not in (None, facts.resource.key):
        raise Refusal(
            "invalid_target",
            f"This grant is for {facts.resource.url}. Sign in again for another MCP server.",
            reason="resource outside the grant",
            remedy="The client must keep one grant for each MCP server.",
            sent=key or "",
            expected=facts.resource.url,
        )


def some_client_is_given(db: Session, grant_type: str) -> bool:
    """Whether an admin has given this grant type to any client, by a rule or on a static client."""
    if grant_type in rulebook.load(db).grant_types_given:
        return True
    static = select(Client.id).where(Client.kind == "static", cast(Client.grant_types, Text).contains(grant_type))
    return db.scalar(static.limit(1)) is not None


def invalid_grant(description: str, *, reason: Reason, remedy: str, sent: str = "", expected: str = "") -> Refusal:
    return Refusal("invalid_grant", description, reason=reason, remedy=remedy, sent=sent, expected=expected)


def revoke_after_replay(
    db: Session, grant: StoredGrant, facts: Facts, what: str, *, reason: Reason, remedy: str
) -> Refusal:
    """Two parties hold the same credential, and we cannot tell which is the thief, so both lose the grant.

    Raise the refusal that this returns: it commits the revocation.
    """
    revocation.revoke_grant(db, events.SERVER, f"its {what} was used twice", grant.id)
    user = facts.user.name if facts.user else None
    events.notify(
        db,
        "token.reused",
        f"A {what} of {user} was used twice; its grant is revoked.",
        user=user,
        client_id=grant.client_id,
        resource=facts.resource.url,
        grant=grant.id,
    )
    description = f"The {what} was used before, so the grant is revoked. Sign in again."
    return Refusal("invalid_grant", description, reason=reason, remedy=remedy, commit=True)
