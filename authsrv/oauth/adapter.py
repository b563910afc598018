"""Authlib's framework-neutral server, fitted to one request and one transaction at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from authlib.oauth2 import AuthorizationServer, OAuth2Error, OAuth2Request
from authlib.oauth2.rfc6749 import ClientMixin, InvalidClientError
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import credentials, lookup, metadata
from authsrv.core.db.models import Client
from authsrv.core.records import attempts
from authsrv.oauth.call import Call
from authsrv.protocol import grant_types, secret
from authsrv.protocol.errors import Refusal

Reply = dict[str, Any]
_READ_BY_AUTHLIB = ("grant_type", "client_secret", "token", "token_type_hint")


@dataclass
class Party(ClientMixin):
    """A client as Authlib sees it."""

    row: Client

    def check_client_secret(self, client_secret: str) -> bool:
        row, sent = self.row, secret.digest(client_secret)
        rotating = (row.old_secret_until or 0) > clock.now()
        return secret.same(row.secret_digest or "", sent) or (
            rotating and secret.same(row.old_secret_digest or "", sent)
        )

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        # Clients mix up Basic and the body, and the secret is the same in both.
        if method in metadata.SECRET_METHODS:
            return self.row.secret_digest is not None
        return method in self.row.auth_methods


class Request(OAuth2Request[Party, None]):
    def __init__(self, call: Call) -> None:
        # The URI comes from the issuer: behind a proxy the real one is plain http, which Authlib refuses.
        super().__init__("POST", call.instance.settings.issuer, headers={"Authorization": call.authorization or ""})
        sent = {name: value for name in _READ_BY_AUTHLIB if (value := call.params.get(name))}
        self.payload = BasicOAuth2Payload(sent | {"client_id": call.credentials.unverified_client_id})

    @property
    def form(self) -> Mapping[str, str]:
        return self.payload.data


class Server(AuthorizationServer[Party, None, Reply]):
    db: Session
    call: Call

    def __init__(self) -> None:
        super().__init__()
        self.register_client_auth_method(metadata.PRIVATE_KEY, lambda *_: self._authenticate_by_key())

    @contextmanager
    def serving(self, db: Session, call: Call) -> Iterator[Self]:
        self.db, self.call = db, call
        try:
            yield self
        finally:
            del self.db, self.call

    def query_client(self, client_id: str) -> Party:
        # 401 makes some clients register again, which is the mend.
        party = Party(lookup.require(self.db, client_id, status=401))
        attempts.about(client_id=client_id)
        return party

    def authenticate_client(
        self, request: OAuth2Request[Party, None], methods: Sequence[str], endpoint: str = "token"
    ) -> Party:
        """Try only the method that the request used, so that a wrong secret never falls through to `none`."""
        offered = self.call.credentials
        party = self.query_client(offered.unverified_client_id)
        if offered.method not in methods or not party.check_endpoint_auth_method(offered.method, endpoint):
            usable = " or ".join(method for method in party.row.auth_methods if method in methods)
            raise credentials.unauthenticated(
                f"This client must authenticate by {usable}." if usable else "This endpoint needs a secret or a key.",
                reason="wrong authentication method",
                remedy="Give the client its secret, or remove the secret from a public client's settings.",
                sent=offered.method,
                expected=usable,
            )
        try:
            return super().authenticate_client(request, [offered.method], endpoint)
        except InvalidClientError:
            raise credentials.unauthenticated(
                "The client secret is wrong.",
                reason="wrong client secret",
                remedy="Enter the secret in the client again. If it is lost, the client needs a new one.",
            ) from None

    def _authenticate_by_key(self) -> Party | None:
        settings, offered = self.call.instance.settings, self.call.credentials
        if offered.assertion is None:
            return None
        party = self.query_client(offered.unverified_client_id)
        # A hostile server can name our token endpoint as its own and relay the assertion. That is tolerable only where
        # the relay would also need the client's code or token.
        tolerant = not settings.strict_assertion_audience and self._needs_a_token_too()
        audiences = [settings.issuer, f"{settings.issuer}/token"] if tolerant else [settings.issuer]
        credentials.verify_assertion(self.db, party.row, offered.assertion, audiences)
        return party

    def _needs_a_token_too(self) -> bool:
        return self.call.endpoint == "revoke" or (
            self.call.endpoint == "token"
            and self.call.params.get("grant_type") in (grant_types.CODE, grant_types.REFRESH)
        )

    def create_oauth2_request(self, request: Any) -> Request:
        return Request(self.call)

    def handle_response(self, status: int | None, body: Reply | str | None, headers: list[tuple[str, str]]) -> Reply:
        return body if isinstance(body, dict) else {}

    def handle_error_response(self, request: Any, error: OAuth2Error) -> NoReturn:
        """Authlib's errors become refusals, so that they roll the transaction back and are reported like ours."""
        raise Refusal(
            error.error or "invalid_request",
            error.get_error_description() or "The request is not valid.",
            reason="unsupported grant type" if error.error == "unsupported_grant_type" else "malformed request",
            remedy="The client sent this; pass the description on to its makers.",
        )

    def send_signal(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Nothing listens."""
