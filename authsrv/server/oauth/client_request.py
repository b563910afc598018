"""A client's request to one of the endpoints where it authenticates."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from authlib.oauth2 import OAuth2Request
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from sqlalchemy.orm import Session

from authsrv.protocol.addresses import Source
from authsrv.protocol.oauth.dpop import Proof
from authsrv.protocol.oauth.params import Params
from authsrv.server.clients import credentials
from authsrv.server.clients.credentials import Credentials
from authsrv.server.core.instance import Instance

Reply = dict[str, Any]

_READ_BY_AUTHLIB = ("grant_type", "client_secret", "token", "token_type_hint")


class ClientRequest(OAuth2Request[Any, None]):
    """It is also Authlib's request, so Authlib's classes hand it back to ours."""

    db: Session
    """The transaction that is serving it. It is here only for the hooks that Authlib calls with nothing else."""

    def __init__(self, instance: Instance, params: Params, authorization: str | None, source: Source) -> None:
        # The URI comes from the issuer: behind a proxy the real one is plain http, which Authlib refuses.
        super().__init__("POST", instance.settings.issuer, headers={"Authorization": authorization or ""})
        self.payload = BasicOAuth2Payload({name: value for name in _READ_BY_AUTHLIB if (value := params.get(name))})
        self.instance = instance
        self.params = params
        self.authorization = authorization
        self.source = source
        self.proof: Proof | None = None
        """Its DPoP proof, once that has been verified."""
        self.brings_code_or_token = False
        """It must also hold one of the client's codes or tokens, so a client assertion alone gets nothing."""
        self.client_was_fetched = False

    @property
    def form(self) -> Mapping[str, str]:
        return self.payload.data

    @cached_property
    def credentials(self) -> Credentials:
        """Which client it claims to be from, and how it proves that. A grant type that knows better assigns to this."""
        return credentials.parse(self.params, self.authorization)
