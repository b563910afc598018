"""Enterprise-managed authorization: an identity provider vouches for a user with an ID-JAG."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.clients import credentials, metadata
from authsrv.core.db.locks import hold_off_revocations
from authsrv.core.db.models import Client, Identity, Provider, Resource, SignIn
from authsrv.core.instance import Instance
from authsrv.core.records import attempts
from authsrv.federation import oidc
from authsrv.federation.profile import Profile
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import shared_grant
from authsrv.oauth.grant_types.redemption import Redemption, bad_assertion, narrow
from authsrv.protocol import dpop, jwt, scopes
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.grant_types import Kind

TYPE = "oauth-id-jag+jwt"
PROFILE = "urn:ietf:params:oauth:grant-profile:id-jag"
MAX_LIFE = 3600


@dataclass(frozen=True)
class Vouched:
    provider: Provider
    person: Profile
    claims: jwt.Claims
    heard: bool = False


class NewsError(Exception):
    """The request has proved itself. What its ID-JAG says of the user must be stored, whatever is decided next."""


def _is_withdrawn(identity: Identity, issued_at: float) -> bool:
    return issued_at <= identity.withdrawn_at + jwt.LEEWAY  # The provider's clock may be ahead of ours.


def is_news(identity: Identity, issued_at: float) -> bool:
    return issued_at > identity.heard_at and not _is_withdrawn(identity, issued_at)


async def verify(instance: Instance, token: jwt.Unverified, client_id: str) -> Vouched:
    issuer = str(token.unverified_claims.get("iss"))
    known = select(Provider).where(Provider.issuer == (issuer if issuer.isprintable() else ""))
    provider = await instance.database.read(lambda db: db.scalar(known))
    if provider is None or not provider.vouch_clients:
        raise bad_assertion(
            "its iss claim names no provider that may vouch here", "Give the identity provider --vouch-client.", issuer
        )
    try:
        claims = await oidc.verify(instance, provider, token)
        jwt.require_subject(claims)
        jwt.require_strings(claims, "jti", "client_id")
        if jwt.audiences(claims) != [instance.settings.issuer]:
            raise InputError(f"its aud claim must be {instance.settings.issuer} alone")
        if claims["client_id"] != client_id:
            raise InputError("its client_id claim names another client")
        if "iat" not in claims or claims["exp"] > clock.now() + MAX_LIFE + jwt.LEEWAY:
            raise InputError("it needs an iat claim, and an exp claim within an hour")
    except InputError as error:
        raise bad_assertion(error) from None
    attempts.about(client_id=client_id)
    _require_vouched(provider, provider.vouch_clients, client_id, "client")
    return Vouched(provider, oidc.describe(provider, claims), claims)


def _require_vouched(provider: Provider, listed: list[str], name: str, what: str) -> None:
    if name not in listed:
        raise Refusal(
            "access_denied",
            f"{provider.label} may not vouch for this {what}.",
            reason="client not vouched for" if what == "client" else "resource not vouched for",
            remedy=f"Add it to the identity provider with --vouch-{what}.",
            sent=name,
            expected=" ".join(listed),
        )


def find(db: Session, call: Call, client: Client) -> Redemption:
    hold_off_revocations(db)
    vouched: Vouched = call.assertion
    claims, jkt = vouched.claims, jwt.bound_key(vouched.claims)
    # MCP's extension admits a public document client, which here an admin has named. Any other must prove itself.
    if call.credentials.method == metadata.NONE and client.kind != "document" and jkt is None:
        remedy = "Give the client a secret or a key, or have the provider bind the ID-JAG to a DPoP key."
        raise credentials.unauthenticated(
            "An ID-JAG needs a client that authenticates.", reason="wrong authentication method", remedy=remedy
        )
    if jkt and call.proof is None:
        raise dpop.refused("there is none, and the ID-JAG is bound to a key")
    if jkt and call.proof and call.proof.jkt != jkt:
        raise bad_assertion("its cnf claim names another DPoP key")
    provider = db.get(Provider, vouched.provider.id)
    if provider is None:
        raise bad_assertion("its provider has just been removed")
    resource = _resource(db, call, claims, provider)
    attempts.about(resource=resource.url)
    _require_vouched(provider, provider.vouch_clients, client.id, "client")
    _require_vouched(provider, provider.vouch_resources, resource.key, "resource")
    identity = db.scalar(select(Identity).where(Identity.provider_id == provider.id, Identity.subject == claims["sub"]))
    if not vouched.heard and (identity is None or is_news(identity, claims["iat"])):
        raise NewsError
    if identity is None or not identity.confirmed_at or _is_withdrawn(identity, claims["iat"]):
        remedy = "The client must get a new ID-JAG, 30 seconds or more after that."
        raise bad_assertion("the provider has since signed this user out", remedy)
    user = identity.user
    attempts.about(user=user.name)
    asked = call.params.get("scope")
    held = scopes.split(str(claims["scope"])) if "scope" in claims else resources.narrow(resource, scopes.split(asked))
    methods = "fed mfa" if provider.trust_mfa and vouched.person.strong else "fed"
    key, how = (
        shared_grant.key_for(Kind.ID_JAG, client.id, resource.key, identity.id, methods),
        SignIn(clock.now(), methods, provider.id),
    )
    grant = shared_grant.find(db, key) or shared_grant.new(key, Kind.ID_JAG, client, resource, user, sign_in=how)
    return shared_grant.claim(db, grant, narrow(resource, held, asked), jkt=jkt, denied_as="access_denied")


def _resource(db: Session, call: Call, claims: jwt.Claims, provider: Provider) -> Resource:
    """The claim decides. The request only chooses among several, or when there is none."""
    named, sent = claims.get("resource", []), resources.requested_key(call.params.all("resource"))
    try:
        keys = [str(resources.requested_key([str(one)])) for one in (named if isinstance(named, list) else [named])]
        choices = keys or ([sent] if sent else provider.vouch_resources)
        return resources.require(
            db, [sent] if sent in choices and sent else choices if keys or len(choices) == 1 else []
        )
    except Refusal as refusal:
        if "resource" not in claims:
            raise
        raise bad_assertion("its resource claim does not name one MCP server of ours", refusal.remedy, named) from None
