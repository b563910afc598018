"""Authlib's framework-neutral server, fitted to our requests and refusals. It keeps no state between requests."""

from collections.abc import Sequence
from typing import Any, NoReturn

from authlib.oauth2 import AuthorizationServer, OAuth2Error

from authsrv.protocol.errors import Refusal
from authsrv.server.oauth import client_auth
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.client_request import ClientRequest, Reply


class Server(AuthorizationServer[KnownClient, None, Reply]):
    def create_oauth2_request(self, request: ClientRequest) -> ClientRequest:
        return request

    def authenticate_client(self, request: Any, methods: Sequence[str], endpoint: str = "token") -> KnownClient:
        client = client_auth.find(request.db, request.credentials.unverified_client_id)
        return client_auth.authenticate(request.db, request, client, methods)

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
        """Nothing listens to Authlib's signals."""
