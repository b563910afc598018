"""The client's side of the authorization code flow, for identity providers, services and `authsrv check` alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from authsrv.protocol import secret
from authsrv.protocol.oauth import grant_types, redirects
from authsrv.protocol.oauth.params import Params


@dataclass(frozen=True)
class CodeFlow:
    """One trip to an authorization server and back."""

    client_id: str
    redirect_uri: str
    state: str
    verifier: str = field(repr=False)
    """For PKCE (RFC 7636)."""

    def authorization_url(self, endpoint: str, more_params: Mapping[str, str]) -> str:
        """RFC 6749 §4.1.1"""
        params = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": self.redirect_uri,
            "state": self.state,
            "code_challenge": secret.digest(self.verifier),
            "code_challenge_method": "S256",
        }
        return redirects.with_params(endpoint, {**params, **more_params})

    def token_request(self, callback: Params) -> dict[str, str]:
        """RFC 6749 §4.1.3: the form that redeems the callback's code, without the client's credentials."""
        return {
            "grant_type": grant_types.CODE,
            "code": callback.require("code"),
            "redirect_uri": self.redirect_uri,
            "code_verifier": self.verifier,
        }


def is_from_issuer(sent_iss: str | None, issuer: str, metadata: Mapping[str, Any]) -> bool:
    """RFC 9207 §2.4: a callback's `iss` must match, and must be present if the metadata says that it will be."""
    if sent_iss:
        return sent_iss == issuer
    return metadata.get("authorization_response_iss_parameter_supported") is not True
