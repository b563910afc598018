"""Client authentication (RFC 6749 §2.3), at every endpoint that has it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from authlib.oauth2.rfc6749 import ClientMixin, InvalidClientError
from authlib.oauth2.rfc6749.authenticate_client import ClientAuthentication
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from sqlalchemy import bindparam, or_, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.oauth import jwt
from authsrv.server.clients import credentials, lookup, metadata
from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import Client
from authsrv.server.core.db.prepared import RowReader
from authsrv.server.core.records import attempts
from authsrv.server.oauth.client_request import ClientRequest


@dataclass(frozen=True)
class KnownClient(ClientMixin):
    """What a request is checked against before its grant is found. The rest is in `access.facts.ClientFacts`."""

    id: str
    kind: str
    auth_methods: tuple[str, ...]
    grant_types: tuple[str, ...]
    secret_digest: str | None
    old_secret_digest: str | None
    old_secret_until: float | None
    jwks_uri: str | None
    keys: tuple[dict[str, str], ...]
    details: Mapping[str, Any]
    pinned: bool
    fetched_at: float
    fresh_until: float
    keys_fetched_at: float
    keys_fresh_until: float

    def check_client_secret(self, client_secret: str) -> bool:
        sent = secret.digest(client_secret)
        if secret.same(self.secret_digest or "", sent):
            return True
        old_one_still_works = (self.old_secret_until or 0) > clock.now()
        return old_one_still_works and secret.same(self.old_secret_digest or "", sent)

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        # Clients often use Basic when they registered the body, or the reverse. The secret is the same in both.
        if method in metadata.SECRET_METHODS:
            return self.secret_digest is not None
        return method in self.auth_methods


_CLIENTS = RowReader(KnownClient, Client)
_BY_ID = select(*_CLIENTS.columns).where(
    Client.id == bindparam("id"), or_(Client.expires_at.is_(None), Client.expires_at > bindparam("now"))
)


def find(db: Session, client_id: str) -> KnownClient | None:
    rows = prepared.run(db, _BY_ID, id=client_id, now=clock.now())
    return _CLIENTS.build_cached(rows[0]) if rows else None


def authenticate(
    db: Session, request: ClientRequest, client: KnownClient | None, methods: Sequence[str] = metadata.AUTH_METHODS
) -> KnownClient:
    """Check the request's proof that it is from `client`, by one of the endpoint's `methods`.

    Only the method that the request used is tried, so that a wrong secret never falls through to `none`.
    """
    offered = request.credentials
    if client is None:
        # A 401 makes some clients register again, which is what they need to do.
        raise lookup.unknown_client(offered.unverified_client_id, status=401)
    attempts.about(client_id=client.id)
    if offered.method not in methods or not client.check_endpoint_auth_method(offered.method, ""):
        usable = " or ".join(method for method in client.auth_methods if method in methods)
        raise credentials.unauthenticated(
            f"This client must authenticate by {usable}." if usable else "This endpoint needs a secret or a key.",
            reason="wrong authentication method",
            remedy="Give the client its secret, or remove the secret from a public client's settings.",
            sent=offered.method,
            expected=usable,
        )
    if offered.assertion:
        _check_assertion(db, request, client, offered.assertion)
    elif offered.method in metadata.SECRET_METHODS:
        _check_secret(request, client)
    return client


def _check_secret(request: ClientRequest, client: KnownClient) -> None:
    # Authlib looks for the id beside the secret, but a client may send one by Basic and the other in the body.
    request.payload = BasicOAuth2Payload({**request.payload.data, "client_id": client.id})
    try:
        ClientAuthentication(lambda _: client).authenticate(request, [request.credentials.method], "")
    except InvalidClientError:
        raise credentials.unauthenticated(
            "The client secret is wrong.",
            reason="wrong client secret",
            remedy="Enter the secret in the client again. If it is lost, the client needs a new one.",
        ) from None


def _check_assertion(db: Session, request: ClientRequest, client: KnownClient, assertion: jwt.Unverified) -> None:
    settings = request.instance.settings
    audiences = [settings.issuer]
    # ChatGPT addresses its assertions to the token endpoint. A hostile server can name our endpoint as its own and
    # relay such an assertion, so we accept one only where the relay would also need the client's code or token.
    if request.brings_code_or_token and not settings.strict_assertion_audience:
        audiences.append(f"{settings.issuer}/token")
    credentials.verify_assertion(db, client.id, client.keys, assertion, audiences)


def refuse_step_down(request: ClientRequest, grant_used_key: bool) -> None:
    """A client may list both `private_key_jwt` and `none`. Once a grant has used the key, it always must."""
    if grant_used_key and request.credentials.method == metadata.NONE:
        raise credentials.unauthenticated(
            "This grant has been used with private_key_jwt, and now needs it every time.",
            reason="wrong authentication method",
            remedy="The client must send its assertion, or connect again.",
            sent=metadata.NONE,
            expected=metadata.PRIVATE_KEY,
        )
