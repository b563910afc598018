"""Token exchange (RFC 8693): an MCP server exchanges its caller's token for a token to another MCP server."""

from dataclasses import replace

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.oauth import grant_types
from authsrv.server.access import grant_kinds
from authsrv.server.clients.credentials import Credentials
from authsrv.server.core.db.models import Resource
from authsrv.server.oauth import client_auth, resource_auth
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types.base import Redemption
from authsrv.server.oauth.grant_types.shared_grant import SharedGrantType, require_resource
from authsrv.server.oauth.token import stored_grants, token_lookup
from authsrv.server.oauth.token.token_lookup import Token
from authsrv.server.tools import enforcement

MAX_ACTORS = 3
_TOKEN_TYPES = (grant_types.ACCESS_TOKEN, "urn:ietf:params:oauth:token-type:jwt")


class TokenExchange(SharedGrantType):
    GRANT_TYPE = grant_types.EXCHANGE
    KIND = grant_kinds.EXCHANGE
    REFUSED_AS = "invalid_request"  # §2.2.2

    subject_token: Token
    """Set by `authenticate`. The resource that it is for is the one that is calling."""

    @classmethod
    def is_advertised(cls, db: Session) -> bool:
        return db.scalar(select(Resource.id).where(cast(Resource.exchanges, Text) != "{}").limit(1)) is not None

    async def prepare(self) -> None:
        self.request.credentials = Credentials("", "resource secret")  # No client authenticates.

    def authenticate(self, db: Session) -> KnownClient:
        """The caller is a resource, with its own secret. The new token keeps the client that the user approved."""
        self.take_grant_lock(db)
        caller = resource_auth.authenticate(db, resource_auth.parse(self.request.params, self.request.authorization))
        self.subject_token = self._require_subject_token(db, caller)
        if self.may_write:
            # Lock the parent and look again, so that revoking it either comes first or finds the new grant.
            stored_grants.find(db, self.subject_token.grant.id, lock=True)
            self.subject_token = self._require_subject_token(db, caller)
        client = client_auth.find(db, self.subject_token.grant.client_id)
        if client is None:
            raise _bad_subject_token("its client has been removed")
        return client

    def _require_subject_token(self, db: Session, caller: Resource) -> Token:
        token = token_lookup.find(db, self.request.instance, self.request.params.require("subject_token"))
        if token is None or not token.is_access_token:
            raise _bad_subject_token("it is not an unexpired access token of ours")
        if token.grant.resource_id != caller.id:
            raise _bad_subject_token("its aud claim names another MCP server")
        stored_grants.note_attempt(token.grant, token.facts)
        if not token.is_live_access_token:
            raise _bad_subject_token("it has expired or has been revoked")
        return token

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        params = self.request.params
        subject_type = params.require("subject_token_type")
        requested_type = params.get("requested_token_type") or grant_types.ACCESS_TOKEN
        if subject_type not in _TOKEN_TYPES or requested_type not in _TOKEN_TYPES or params.get("actor_token"):
            raise malformed("Only an access token is exchanged, for another, and the actor is whoever authenticates.")
        # §2.1: the target is named by `resource` or by `audience`. There is no default.
        named = params.all("resource") + params.all("audience")
        target = require_resource(db, named or [params.require("resource")])

        parent = self.subject_token.grant
        caller = self.subject_token.facts.resource
        # Entitlement would refuse this too. Asking first keeps the refusal on the timeline of the caller's attempt.
        grant_kinds.require_exchange_listed(caller, target)
        if parent.read_only:
            _require_enforcing(db.get_one(Resource, target.id))
        actors = [caller.url, *parent.actors.split()]
        if len(actors) > MAX_ACTORS:
            raise _bad_subject_token(f"its act claim already names {MAX_ACTORS} servers")
        redemption = self.shared_grant(
            db,
            (parent.id, target.key),
            client.id,
            target,
            self.requested_scopes(target),
            parent_id=parent.id,
            actors=" ".join(actors),
            user_id=parent.user_id,
            subject=parent.subject,
            read_only=parent.read_only,
            organization_id=parent.organization_id,
            organization_name=parent.organization_name,
            signed_in_at=parent.signed_in_at,
            methods=parent.methods,
            provider_id=parent.provider_id,
            ends_at=parent.ends_at,
            passed_claims=parent.passed_claims,
        )
        return replace(
            redemption,
            not_after=self.subject_token.claims["exp"],
            reply_members={"issued_token_type": grant_types.ACCESS_TOKEN},
        )


def _require_enforcing(target: Resource) -> None:
    if not enforcement.is_enforced(target):
        raise Refusal(
            "invalid_target",
            f"The user allowed only tools that read, and {target.url} does not enforce that.",
            reason="read-only not enforced",
            remedy=enforcement.status(target).advice,
            sent=target.url,
        )


def _bad_subject_token(cause: str) -> Refusal:
    return Refusal(
        "invalid_request",
        f"The subject_token was refused: {cause}.",
        reason="bad subject token",
        remedy="The MCP server must send the live access token of the request that it is serving.",
    )
