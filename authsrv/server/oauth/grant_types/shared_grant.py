"""The base of the grant types that nobody consents to, such as client credentials.

All tokens for one client, subject and resource share one grant. So they are revoked together, and cost no row each.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import scopes
from authsrv.server import resources
from authsrv.server.access import entitlement, facts
from authsrv.server.access.facts import ClientFacts, ResourceFacts
from authsrv.server.access.grant_kinds import GrantKind
from authsrv.server.clients import lookup, rulebook
from authsrv.server.core.db.locks import hold_off_revocations, lock_name
from authsrv.server.core.db.models import Client
from authsrv.server.oauth.authorize import authorization
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types.base import GrantType, Redemption
from authsrv.server.oauth.token import stored_grants
from authsrv.server.oauth.token.stored_grants import StoredGrant


class SharedGrantType(GrantType):
    KIND: ClassVar[GrantKind]
    """The kind of grant that it makes, which says what that grant is entitled to."""
    ERRORS_KEPT: ClassVar[Collection[str]] = ("invalid_scope", "invalid_target")

    def may_need_no_write(self) -> bool:
        """Once the grant exists, only a DPoP proof or a client assertion must be written down every time."""
        return self.request.proof is None and self.request.credentials.assertion is None

    def authenticate(self, db: Session) -> KnownClient:
        self.take_grant_lock(db)
        return super().authenticate(db)

    def take_grant_lock(self, db: Session) -> None:
        """This request may make a grant or add scopes to one, which a revocation must not miss."""
        if self.may_write:
            hold_off_revocations(db)

    def may_fetch_client(self, db: Session, client: KnownClient | None) -> bool:
        """There is no code or token to show, so an admin must have named the client, and policy must admit it."""
        if not self.is_named_by_an_admin(db, client):
            return super().may_fetch_client(db, client)
        client_id = self.request.credentials.unverified_client_id
        if client:
            client_facts = facts.read_all(db, Client, Client.id == client_id)[client_id]
        elif lookup.is_document_id(client_id):
            lookup.check_document_id(db, self.request.instance.settings.issuer, client_id)
            client_facts = ClientFacts(client_id, "document")
        else:
            return False
        resource = authorization.resource_if_known(db, self.request.params)
        decision = rulebook.load(db).decide(client_facts.subject, resource)
        try:
            entitlement.check_enabled(client_facts)
            if resource or decision.rule:  # Otherwise the default may be that of a resource that an assertion names.
                entitlement.check_policy(decision, None, None)
        except Refusal as refusal:
            raise self.as_token_error(refusal) from None
        return True

    def is_named_by_an_admin(self, db: Session, client: KnownClient | None) -> bool:
        """Whether an admin named this client for this grant type. Only then may its document and keys be fetched."""
        return False

    def note_failed_attempt(self, db: Session, client: KnownClient) -> None:
        """Nothing but its authentication says whose request it is, and that has failed."""

    def requested_resource(self, db: Session, client: KnownClient) -> ResourceFacts:
        """The resource that the request names, else the only one that the client may use, else the default one."""
        return require_resource(db, resources.sent_or_implied(db, self.request.params.all("resource"), client.id))

    def requested_scopes(self, resource: ResourceFacts) -> list[str]:
        """Those of the resource's scopes that the request names. If it names none, it wants all that it may have."""
        asked = [name for name in scopes.split(self.request.params.get("scope")) if name in resource.scopes]
        return [name for name in resource.scopes if name in asked or not asked]

    def shared_grant(
        self,
        db: Session,
        key: Sequence[str],
        client_id: str,
        resource: ResourceFacts,
        wanted: list[str],
        **columns: Any,
    ) -> Redemption:
        """Find the grant that `key` stands for. If there is none, describe a new one with these further columns.

        `key` is whatever tells this grant from the others of its kind, such as the client's id and the resource's key.
        """
        shared_key = secret.digest(repr((self.KIND.name, *key)))
        grant = stored_grants.find_shared(db, shared_key, lock=self.may_write)
        if grant is None and self.may_write:
            # Of requests that race to make it, one does, and the others find it once they get this lock.
            lock_name(db, "standing grant", shared_key)
            grant = stored_grants.find_shared(db, shared_key, lock=True)
        is_new = grant is None
        if grant is None:
            grant = StoredGrant(self.KIND.name, client_id, resource.id, expires_at=clock.now() + 60, **columns)
            grant = replace(grant, shared_key=shared_key, attempt_id=grant.id[:16])
        known = grant.read_facts(db, wanted)
        stored_grants.note_attempt(grant, known)
        return Redemption(grant, known, wanted, is_new=is_new)


def require_resource(db: Session, sent: Sequence[str]) -> ResourceFacts:
    """The facts of the resource that these URLs name, or of the default one if there are none."""
    key = resources.requested_key(sent)
    found = facts.read_resource(db, key) if key else None
    if found is None:
        # This finds the default resource, or else refuses with the reason.
        found = facts.read_resource(db, resources.require(db, sent).key)
    if found is None:
        raise resources.unknown(db, key or "")
    return found
