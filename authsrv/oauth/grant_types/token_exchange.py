"""Token exchange (RFC 8693): an MCP server trades its caller's token for one to another server."""

from sqlalchemy.orm import Session

from authsrv import resources
from authsrv.core.db.locks import hold_off_revocations
from authsrv.core.db.models import Client, Grant, Resource
from authsrv.core.records import attempts
from authsrv.oauth import resource_auth
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import shared_grant
from authsrv.oauth.grant_types.redemption import Redemption, narrow
from authsrv.oauth.token import token_lookup
from authsrv.protocol import grant_types
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.grant_types import Kind

MAX_DEPTH = 3
_TOKEN_TYPES = (grant_types.ACCESS_TOKEN, "urn:ietf:params:oauth:token-type:jwt")


def _bad_subject(cause: str) -> Refusal:
    remedy = "The MCP server must send the live access token of the request that it is serving."
    return Refusal(
        "invalid_request", f"The subject_token was refused: {cause}.", reason="bad subject token", remedy=remedy
    )


def _subject(db: Session, call: Call, actor: Resource) -> token_lookup.Token:
    token = token_lookup.find(db, call.instance, call.params.require("subject_token"))
    if token is None or not token.is_access_token:
        raise _bad_subject("it is not an unexpired access token of ours")
    if token.grant.resource_id != actor.id:
        raise _bad_subject("its aud claim names another MCP server")
    attempts.about_grant(token.grant)
    if not token.is_live_access_token:
        raise _bad_subject("it has expired or has been revoked")
    return token


def authenticate(db: Session, call: Call) -> Client:
    """The caller is a resource. The new token keeps the client that the user approved."""
    hold_off_revocations(db)
    actor = resource_auth.authenticate(db, resource_auth.parse(call.params, call.authorization))
    grant = _subject(db, call, actor).grant
    # Locked, and then read again by `find`, so that a revocation either precedes this or finds the new grant.
    return db.get_one(Grant, grant.id, with_for_update=True, populate_existing=True).client


def find(db: Session, call: Call, client: Client) -> Redemption:
    params, actor = call.params, resource_auth.authenticate(db, resource_auth.parse(call.params, call.authorization))
    kinds = (params.require("subject_token_type"), params.get("requested_token_type") or grant_types.ACCESS_TOKEN)
    if not set(kinds) <= set(_TOKEN_TYPES) or params.get("actor_token"):
        raise malformed("Only an access token is exchanged, for another, and the actor is whoever authenticates.")
    subject = _subject(db, call, actor)
    parent, target = (
        subject.grant,
        resources.require(db, params.all("resource") + params.all("audience") or [params.require("resource")]),
    )
    if target.key not in actor.exchanges:
        raise Refusal(
            "invalid_target",
            f"{actor.url} may not exchange tokens for {target.url}.",
            reason="exchange not listed",
            remedy="List it: `authsrv resource set URL --exchange TARGET=SCOPE`.",
            sent=target.url,
            expected=" ".join(actor.exchanges),
        )
    actors = [actor.url, *parent.actors.split()]
    if len(actors) > MAX_DEPTH:
        raise _bad_subject(f"its act claim already names {MAX_DEPTH} servers")
    key = shared_grant.key_for(Kind.EXCHANGE, parent.id, target.key)
    inherited = {
        "parent_id": parent.id,
        "actors": " ".join(actors),
        "subject": parent.subject,
        "sign_in": parent.sign_in,
    }
    grant = shared_grant.find(db, key) or shared_grant.new(key, Kind.EXCHANGE, client, target, parent.user, **inherited)
    wanted = narrow(target, actor.exchanges[target.key], params.get("scope"))
    return shared_grant.claim(db, grant, wanted, until=subject.claims["exp"], denied_as="invalid_request")
