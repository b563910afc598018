"""Authorization server metadata (RFC 8414), which is also the OpenID provider's."""

from dataclasses import dataclass
from typing import Any

from authlib.oidc.discovery import OpenIDProviderMetadata
from sqlalchemy.orm import Session

from authsrv.protocol import urls
from authsrv.protocol.oauth import jwt, scopes
from authsrv.server.clients import rulebook
from authsrv.server.clients.metadata import AUTH_METHODS, NONE
from authsrv.server.core.settings import Settings
from authsrv.server.oauth.grant_types.base import GrantType
from authsrv.server.oauth.grant_types.registry import GRANT_TYPES

_CLAIMS = ["sub", "auth_time", "amr", "name", "preferred_username", "email", "email_verified", "groups"]


def paths(settings: Settings) -> list[str]:
    """Where clients look for the metadata, in the order that they look."""
    issuer = settings.issuer_url
    found = [
        urls.well_known(issuer, "oauth-authorization-server"),
        urls.well_known(issuer, "openid-configuration"),
        f"{issuer.path}/.well-known/openid-configuration",
        f"{issuer.path}/.well-known/oauth-authorization-server",
    ]
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Features:
    """The optional features that are on, and so are advertised. The defaults are those of a new server."""

    registration: bool = True
    pushed_requests: bool = True
    grant_types: tuple[type[GrantType], ...] = tuple(
        grant_type for grant_type in GRANT_TYPES if grant_type.ALWAYS_ADVERTISED
    )


def read_features(db: Session) -> Features:
    options = rulebook.load(db).options
    return Features(
        registration=options.registration != "off",
        pushed_requests=options.pushed_requests,
        grant_types=tuple(grant_type for grant_type in GRANT_TYPES if grant_type.is_advertised(db)),
    )


def document(settings: Settings, features: Features) -> dict[str, Any]:
    issuer = settings.issuer
    members: dict[str, Any] = {
        "issuer": issuer,
        "authorization_endpoint": f"{issuer}/authorize",
        "jwks_uri": f"{issuer}/jwks",
        # Resources' scopes are left out, since a client may ask for every scope that is listed here.
        "scopes_supported": [*scopes.IDENTITY, scopes.OFFLINE_ACCESS],
        "userinfo_endpoint": f"{issuer}/userinfo",
        "end_session_endpoint": f"{issuer}/logout",
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["RS256", "ES256"],
        "claims_supported": _CLAIMS,
        "prompt_values_supported": ["none", "login", "consent", "select_account"],
        "request_uri_parameter_supported": False,
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "dpop_signing_alg_values_supported": list(jwt.ALGORITHMS),
        "code_challenge_methods_supported": ["S256"],
        "client_id_metadata_document_supported": True,
        "authorization_response_iss_parameter_supported": True,
    }
    for grant_type in features.grant_types:
        for name, value in grant_type.metadata(issuer).items():
            members[name] = list(dict.fromkeys([*members.get(name, []), *value])) if isinstance(value, list) else value
    if features.pushed_requests:
        members["pushed_authorization_request_endpoint"] = f"{issuer}/par"
    if features.registration:
        members["registration_endpoint"] = f"{issuer}/register"
    for endpoint, path in (("token", "token"), ("revocation", "revoke"), ("introspection", "introspect")):
        methods = [method for method in AUTH_METHODS if method != NONE or endpoint != "introspection"]
        members[f"{endpoint}_endpoint"] = f"{issuer}/{path}"
        members[f"{endpoint}_endpoint_auth_methods_supported"] = methods
        members[f"{endpoint}_endpoint_auth_signing_alg_values_supported"] = list(jwt.ALGORITHMS)
    OpenIDProviderMetadata(members).validate()
    return members
