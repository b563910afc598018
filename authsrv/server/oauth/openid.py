"""The endpoints that OpenID Connect adds: userinfo, and logout that a client asks for."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError, Refusal, malformed
from authsrv.protocol.oauth import jwt, redirects, scopes
from authsrv.protocol.oauth.dpop import Proof
from authsrv.protocol.oauth.params import Params
from authsrv.server.clients import lookup, rulebook
from authsrv.server.core.db.models import BrowserSession, Client
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts
from authsrv.server.oauth import dpop_proofs
from authsrv.server.oauth.token import stored_grants, token_lookup, tokens


def userinfo(db: Session, instance: Instance, unverified: str, proof: Proof | None) -> jwt.Claims:
    token = token_lookup.find(db, instance, unverified)
    if token is None or not token.is_live_access_token or jwt.bound_key(token.claims) != (proof and proof.jkt):
        raise Refusal(
            "invalid_token",
            "Send a live access token, with its DPoP proof if it is bound.",
            reason="bad token",
            remedy="The client must refresh.",
            status=401,
        )
    stored_grants.note_attempt(token.grant, token.facts)
    if proof:
        dpop_proofs.spend(db, proof, 401)
    held = scopes.split(token.claims.get("scope"))
    if scopes.OPENID not in held or token.facts.user is None:
        raise Refusal(
            "insufficient_scope",
            "The token lacks the scope openid.",
            reason="missing scope",
            remedy="The client must ask for it.",
            status=403,
        )
    return tokens.user_claims(token.facts.user, held)


@dataclass(frozen=True)
class Logout:
    proven: bool
    """The client showed an ID token from this very sign-in, so the user need not be asked."""
    url: str | None
    """Where the browser goes afterwards."""
    place: str
    """That URL's host or scheme, to show to the user."""
    trusted: bool


def check_logout(db: Session, instance: Instance, params: Params, session: BrowserSession | None) -> Logout:
    """OpenID Connect RP-Initiated Logout §2. A hint that we cannot read, as after a change of keys, counts as none."""
    hint = tokens.read_id_token(db, instance, params.get("id_token_hint") or "") or {}
    client_id = params.get("client_id") or hint.get("aud")
    sent = params.get("post_logout_redirect_uri")
    if hint and hint["aud"] != client_id:
        raise malformed("The id_token_hint was issued to another client.")
    proven = (
        session is not None
        and hint.get("sub") == session.user_id
        and hint.get("auth_time") == int(session.signed_in_at)
    )
    client = lookup.find(db, client_id) if client_id else None
    if sent is None or client is None:
        return Logout(proven, None, "", False)
    attempts.about(client_id=client.id)
    place = _require_registered(client, sent).place
    state = params.get("state")
    trusted = not client.disabled and rulebook.load(db).decide(rulebook.subject(client), None).verdict == "trust"
    return Logout(proven, redirects.with_params(sent, {"state": state}) if state else sent, place, trusted)


def _require_registered(client: Client, sent: str) -> redirects.Redirect:
    try:
        redirect = redirects.parse(sent)
        if any(redirects.matches(redirects.parse(uri), redirect) for uri in client.logout_uris):
            return redirect
    except InputError:
        pass
    raise Refusal(
        "invalid_request",
        "The app's post_logout_redirect_uri is not one that it registered. You can sign out on your account page.",
        reason="redirect mismatch",
        remedy="Add it to the client's logout URIs.",
        sent=sent,
        expected=" ".join(client.logout_uris),
    )
