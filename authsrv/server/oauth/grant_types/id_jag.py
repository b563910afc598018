"""Enterprise-managed authorization: an identity provider vouches for a user, so the user is not asked for consent.

The assertion is an ID-JAG (Identity Assertion JWT Authorization Grant), an IETF draft.
"""

from typing import Any

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import dpop, grant_types, jwt, scopes
from authsrv.server import resources
from authsrv.server.access import facts, grant_kinds, refusals
from authsrv.server.access.facts import ProviderFacts, ResourceFacts
from authsrv.server.clients import credentials, metadata
from authsrv.server.core.db.database import FetchFirst
from authsrv.server.core.db.models import Identity, Provider
from authsrv.server.core.records import attempts
from authsrv.server.federation import claims as provider_claims
from authsrv.server.federation import identities, joining, oidc, providers
from authsrv.server.federation.profile import Profile
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types import jwt_bearer
from authsrv.server.oauth.grant_types.base import Redemption
from authsrv.server.oauth.grant_types.jwt_bearer import bad_assertion
from authsrv.server.oauth.grant_types.shared_grant import SharedGrantType, require_resource

TYPE = "oauth-id-jag+jwt"
MAX_LIFETIME = 3600


class IdJag(SharedGrantType):
    GRANT_TYPE = grant_types.JWT_BEARER
    KIND = grant_kinds.ID_JAG
    REFUSED_AS = "access_denied"
    ERRORS_KEPT = ("invalid_scope",)

    # Set by `prepare`.
    provider: Provider
    claims: jwt.Claims
    person: Profile

    person_was_recorded = False

    @classmethod
    def check_token_endpoint(cls, request: Any) -> bool:
        """It shares its grant type with workloads, and is told apart by the assertion's `typ`."""
        try:
            return (
                request.payload.grant_type in jwt_bearer.NAMES
                and jwt_bearer.parse_assertion(request.params).type == TYPE
            )
        except Refusal:
            return False

    @classmethod
    def is_advertised(cls, db: Session) -> bool:
        return db.scalar(select(Provider.id).where(cast(Provider.vouch_clients, Text) != "[]").limit(1)) is not None

    @classmethod
    def metadata(cls, issuer: str) -> dict[str, Any]:
        return {
            "grant_types_supported": list(jwt_bearer.NAMES),
            "authorization_grant_profiles_supported": ["urn:ietf:params:oauth:grant-profile:id-jag"],
        }

    async def prepare(self) -> None:
        """Verify the assertion with its provider's keys."""
        instance = self.request.instance
        client_id = self.request.credentials.unverified_client_id
        assertion = jwt_bearer.parse_assertion(self.request.params)
        issuer = jwt_bearer.unverified_issuer(assertion)
        provider = await instance.database.read(providers.with_issuer, issuer)
        if provider is None or not provider.vouch_clients:
            remedy = "Give the identity provider --vouch-client."
            raise bad_assertion("its iss claim names no provider that may vouch here", remedy, issuer)
        try:
            claims = await oidc.verify(instance, provider, assertion)
            _check_claims(claims, instance.settings.issuer, client_id)
        except InputError as error:
            raise bad_assertion(error) from None
        attempts.about(client_id=client_id)
        self.provider = provider
        self.claims = claims
        self.person = provider_claims.read_profile(provider, claims)

    def authenticate(self, db: Session) -> KnownClient:
        # Entitlement would refuse this too. Asking first keeps a client that no admin named from being fetched.
        grant_kinds.require_vouching_for_client(self._provider_facts(db), self.claims["client_id"])
        return super().authenticate(db)

    def is_named_by_an_admin(self, db: Session, client: KnownClient | None) -> bool:
        return True  # `authenticate` has found it among the clients that the provider may vouch for.

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        self._check_proof_of_client(client)
        provider = self._provider_facts(db)
        resource = self._resource(db, provider)
        attempts.about(resource=resource.url)
        # Entitlement would refuse this too. Asking first keeps such an assertion from making a user.
        grant_kinds.require_vouching_for_resource(provider, resource.key)
        identity = self._identity(db)
        attempts.about(user=identity.user.name)
        methods = identities.amr_of(identity.provider, self.person)
        key = [client.id, resource.key, identity.id, methods]
        if self.person.passed_claims:
            key.append(self.person.passed_claims)
        return self.shared_grant(
            db,
            key,
            client.id,
            resource,
            self._wanted_scopes(resource),
            user_id=identity.user_id,
            signed_in_at=clock.now(),
            methods=methods,
            provider_id=provider.id,
            passed_claims=self.person.passed_claims,
        )

    def _provider_facts(self, db: Session) -> ProviderFacts:
        provider = facts.read_provider(db, self.provider.id)
        if provider is None:
            raise bad_assertion("its provider has just been removed")
        return provider

    def _check_proof_of_client(self, client: KnownClient) -> None:
        """The client must authenticate, or hold the DPoP key that the assertion names."""
        bound_to = jwt.bound_key(self.claims)
        proof = self.request.proof
        # MCP's extension also admits a public document client. Here an admin has named it.
        if self.request.credentials.method == metadata.NONE and client.kind != "document" and bound_to is None:
            raise credentials.unauthenticated(
                "An ID-JAG needs a client that authenticates.",
                reason="wrong authentication method",
                remedy="Give the client a secret or a key, or have the provider bind the ID-JAG to a DPoP key.",
            )
        if bound_to is None:
            return
        if proof is None:
            raise dpop.refused("there is none, and the ID-JAG is bound to a key")
        if proof.jkt != bound_to:
            raise bad_assertion("its cnf claim names another DPoP key")

    def _resource(self, db: Session, provider: ProviderFacts) -> ResourceFacts:
        """The assertion's resource claim decides. The request only chooses among several, or when there is none."""
        sent = resources.requested_key(self.request.params.all("resource"))
        claimed = self.claims.get("resource", [])
        try:
            urls = claimed if isinstance(claimed, list) else [claimed]
            claimed_keys = [str(resources.requested_key([str(url)])) for url in urls]
            return require_resource(db, _choose_resource(sent, claimed_keys, provider))
        except Refusal as refusal:
            if "resource" not in self.claims:
                raise
            cause = "its resource claim does not name one MCP server of ours"
            raise bad_assertion(cause, refusal.remedy, claimed) from None

    def _identity(self, db: Session) -> Identity:
        issued_at = self.claims["iat"]
        identity = identities.find(db, self.provider, self.claims["sub"])
        if not self.person_was_recorded and (identity is None or identities.is_news(identity, issued_at)):
            raise FetchFirst(self._record_person)
        if identity is None or not identity.confirmed_at or identities.predates_logout(identity, issued_at):
            remedy = "The client must get a new ID-JAG, 30 seconds or more after that."
            raise bad_assertion("the provider has since signed this user out", remedy)
        return identity

    async def _record_person(self) -> None:
        """What the assertion says of the user is stored in its own transaction, and stays whatever is decided next."""
        self.person_was_recorded = True
        database = self.request.instance.database
        await database.write(joining.record_assertion, self.provider, self.person, self.claims["iat"])

    def _wanted_scopes(self, resource: ResourceFacts) -> list[str]:
        """The assertion's scope claim is a ceiling. Without one, a request that names no scope gets the defaults."""
        if "scope" not in self.claims:
            asked = scopes.split(self.request.params.get("scope"))
            return resources.known_or_default_scopes(asked, resource.scopes, resource.default_scopes)
        claimed = scopes.split(str(self.claims["scope"]))
        requested = self.requested_scopes(resource)
        wanted = [name for name in claimed if name in requested]
        if resource.scopes and not wanted:
            raise refusals.scopes_not_allowed(requested, claimed)
        return wanted


def _check_claims(claims: jwt.Claims, our_issuer: str, client_id: str) -> None:
    jwt.require_subject(claims)
    jwt.require_strings(claims, "jti", "client_id")
    if jwt.audiences(claims) != [our_issuer]:
        raise InputError(f"its aud claim must be {our_issuer} alone")
    if claims["client_id"] != client_id:
        raise InputError("its client_id claim names another client")
    if "iat" not in claims or claims["exp"] > clock.now() + MAX_LIFETIME + jwt.LEEWAY:
        raise InputError("it needs an iat claim, and an exp claim within an hour")


def _choose_resource(sent: str | None, claimed: list[str], provider: ProviderFacts) -> list[str]:
    """The keys to look up. None means the default resource, and several are refused."""
    if sent and (sent in claimed or not claimed):
        return [sent]
    if claimed:
        return claimed
    return list(provider.vouch_resources) if len(provider.vouch_resources) == 1 else []
