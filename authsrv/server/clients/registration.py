"""Dynamic registration (RFC 7591) and its management endpoint (RFC 7592)."""

from typing import Any

from sqlalchemy.orm import Session

from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.clients import changes, lookup, metadata, reviews, rulebook
from authsrv.server.clients.metadata import Metadata
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Client
from authsrv.server.core.records import attempts

INITIAL_TOKEN = "initial_access_token_digest"


def parse(body: bytes, client_id: str | None = None) -> Metadata:
    """Parse the body of a registration request, or of a request to update `client_id`."""
    try:
        members = jsontext.load_object(body)
        if client_id and members.get("client_id") not in (client_id, None):
            raise InputError("client_id differs from the client being updated")
        # A software_statement is ignored like any unknown member: we trust no signer of them (RFC 7591 §3.1.1).
        return metadata.parse_registration(members)
    except InputError as error:
        raise Refusal(
            "invalid_redirect_uri" if isinstance(error, metadata.RedirectError) else "invalid_client_metadata",
            f"The registration cannot be used: {error}.",
            reason="unusable registration",
            remedy="Pass the description on to the client's makers, or add it as a static client.",
        ) from None


def require_open(db: Session, unverified_token: str) -> None:
    """Refuse if registration is off, or if it needs an initial access token and this is not the one."""
    mode = rulebook.load(db).options.registration
    if mode == "off":
        raise Refusal(
            "access_denied",
            "This server takes no registrations. Use a client ID metadata document, or ask the admin for a client id.",
            reason="registration off",
            remedy="Add the client with `authsrv client add`, or run `authsrv policy set registration open`.",
            status=403,
        )
    if mode == "token" and not secret.same(state.get(db, INITIAL_TOKEN) or "", secret.digest(unverified_token)):
        raise Refusal(
            "invalid_token",
            "Registration needs an initial access token from the admin, sent as a bearer token.",
            reason="no initial access token",
            remedy="Give the client the token from `authsrv policy registration-token`.",
            status=401,
        )


def register(db: Session, issuer: str, requested: Metadata, unverified_token: str) -> dict[str, Any]:
    """Register a client, and return the registration response."""
    require_open(db, unverified_token)
    token = secret.new("authsrv_reg_")
    client = Client(id=secret.new_id(), kind="registered", registration_digest=secret.digest(token))
    requested.apply(client)
    secret_members = _issue_or_clear_secret(client)
    client.expires_at = lookup.make_room(db, client.kind)
    db.add(client)
    db.flush()
    attempts.identify("registration", client.id)
    attempts.about(client_id=client.id)
    attempts.passed("registration", " ".join(client.redirect_uris))
    return describe(issuer, client, token) | secret_members


def authenticate(db: Session, client_id: str, token: str) -> Client:
    """Return the client if `token` is its registration access token."""
    client = lookup.find(db, client_id)
    if client is None or not secret.same(client.registration_digest or "", secret.digest(token)):
        raise Refusal(
            "invalid_token",
            "The registration access token is not valid for this client.",
            reason="wrong registration token",
            remedy="The client must register again.",
            status=401,
        )
    return client


def update(db: Session, issuer: str, client: Client, token: str, requested: Metadata) -> dict[str, Any]:
    """Replace the client's metadata. Anything that an admin set on the client is kept."""
    if requested.auth_methods == [metadata.NONE] and client.auth_methods != [metadata.NONE]:
        raise Refusal(
            "invalid_client_metadata",
            "A client that authenticates cannot become a public one. Register a new client.",
            reason="unusable registration",
            remedy="Its refresh tokens would work without its secret, so the client must register again.",
        )
    if set(requested.redirect_uris) != set(client.redirect_uris) and reviews.pending(db, client.id):
        raise Refusal(
            "invalid_redirect_uri",
            "The redirects cannot change while an admin is reviewing this client.",
            reason="unusable registration",
            remedy="Approve or reject the client as it stands.",
        )
    with changes.watching(db, client, f"client:{client.id}"):
        requested.apply(client)
    secret_members = _issue_or_clear_secret(client)
    return describe(issuer, client, token) | secret_members


def _issue_or_clear_secret(client: Client) -> dict[str, Any]:
    """Make the client have a secret only if its method needs one. Return the response members for a new secret."""
    if client.auth_methods[0] not in metadata.SECRET_METHODS:
        client.secret_digest = None
    elif client.secret_digest is None:
        client_secret = secret.new("authsrv_cs_")
        client.secret_digest = secret.digest(client_secret)
        return {"client_secret": client_secret, "client_secret_expires_at": 0}
    return {}


def describe(issuer: str, client: Client, token: str) -> dict[str, Any]:
    """Build the client information response (RFC 7591 §3.2.1).

    It omits `scope`, which would make the MCP Python SDK register again at every step-up.
    """
    members = {
        "client_id": client.id,
        "client_id_issued_at": int(client.created_at),
        "client_name": client.name,
        "redirect_uris": client.redirect_uris,
        "post_logout_redirect_uris": client.logout_uris,
        "dpop_bound_access_tokens": client.require_dpop,
        "token_endpoint_auth_method": client.auth_methods[0],
        "grant_types": client.grant_types,
        "response_types": ["code"],
        "jwks_uri": client.jwks_uri,
        "jwks": {"keys": client.keys} if client.keys and not client.jwks_uri else None,
        "registration_client_uri": f"{issuer}/register/{client.id}",
        "registration_access_token": token,
    }
    return client.details | {name: value for name, value in members.items() if value}
