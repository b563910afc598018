"""The client credentials grant (RFC 6749 §4.4): a machine acts as itself, within what an admin gave it."""

from sqlalchemy.orm import Session

from authsrv.protocol.oauth import grant_types
from authsrv.server.access import grant_kinds
from authsrv.server.clients import credentials, metadata, rulebook
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types.base import Redemption, some_client_is_given
from authsrv.server.oauth.grant_types.shared_grant import SharedGrantType


class ClientCredentials(SharedGrantType):
    GRANT_TYPE = grant_types.CLIENT_CREDENTIALS
    KIND = grant_kinds.MACHINE
    REFUSED_AS = "unauthorized_client"

    @classmethod
    def is_advertised(cls, db: Session) -> bool:
        return some_client_is_given(db, grant_types.CLIENT_CREDENTIALS)

    def is_named_by_an_admin(self, db: Session, client: KnownClient | None) -> bool:
        if client and client.kind == "static":
            return grant_types.CLIENT_CREDENTIALS in client.grant_types
        exact_rules = rulebook.load(db).rules.get(self.request.credentials.unverified_client_id, ())
        return any(grant_types.CLIENT_CREDENTIALS in rule.grants for rule in exact_rules)

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        # Entitlement would refuse this too. Asking first keeps any other client from learning which resources exist.
        if not self.is_named_by_an_admin(db, client):
            raise grant_kinds.client_credentials_not_allowed()
        # §4.4: only a confidential client may use it.
        if self.request.credentials.method == metadata.NONE:
            raise credentials.unauthenticated(
                "This grant needs a secret or a key.",
                reason="wrong authentication method",
                remedy="The client's document must have a key, and the client must use it.",
            )
        resource = self.requested_resource(db, client)
        return self.shared_grant(db, (client.id, resource.key), client.id, resource, self.requested_scopes(resource))
