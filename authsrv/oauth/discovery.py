"""Authorization server metadata (RFC 8414), which is also the OpenID provider's."""

from dataclasses import dataclass
from typing import Any

from authlib.oidc.discovery import OpenIDProviderMetadata
from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from authsrv.clients import rulebook
from authsrv.clients.metadata import AUTH_METHODS, NONE
from authsrv.core.db.models import Client, Provider, Resource, Workload
from authsrv.core.settings import Settings
from authsrv.oauth.grant_types.id_jag import PROFILE
from authsrv.protocol import grant_types, jwt, scopes, urls


def paths(settings: Settings) -> list[str]:
    """Where clients look, in the order that they look. Some try the root even for an issuer with a path."""
    issuer = settings.issuer_url
    found = [
        urls.well_known(issuer, "oauth-authorization-server"),
        urls.well_known(issuer, "openid-configuration"),
        f"{issuer.path}/.well-known/openid-configuration",
        f"{issuer.path}/.well-known/oauth-authorization-server",
    ]
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Offered:
    """What is on. Nothing else is advertised."""

    registration: bool = True
    pushes: bool = True
    grant_types: tuple[str, ...] = ()
    id_jag: bool = False


def offered(db: Session) -> Offered:
    book = rulebook.load(db)

    def exists(*where: Any) -> bool:
        return db.scalar(select(1).where(*where).limit(1)) is not None

    def given(grant_type: str) -> bool:
        return grant_type in book.given or exists(
            Client.kind == "static", cast(Client.grant_types, Text).contains(grant_type)
        )

    id_jag = exists(cast(Provider.vouch_clients, Text) != "[]")
    on = {
        grant_types.MACHINE: given(grant_types.MACHINE),
        grant_types.DEVICE: given(grant_types.DEVICE),
        grant_types.JWT_BEARER: id_jag or exists(Workload.name.is_not(None)),
        grant_types.JWT_DPOP: id_jag,
        grant_types.EXCHANGE: exists(cast(Resource.exchanges, Text) != "{}"),
    }
    return Offered(book.options.registration != "off", book.options.pushed_requests, tuple(filter(on.get, on)), id_jag)


def document(settings: Settings, on: Offered) -> dict[str, Any]:
    issuer = settings.issuer
    members: dict[str, Any] = {
        "issuer": issuer,
        "authorization_endpoint": f"{issuer}/authorize",
        "jwks_uri": f"{issuer}/jwks",
        # One client asks for everything listed here, so resources' scopes are not.
        "scopes_supported": [*scopes.IDENTITY, scopes.OFFLINE_ACCESS],
        "userinfo_endpoint": f"{issuer}/userinfo",
        "end_session_endpoint": f"{issuer}/logout",
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["RS256", "ES256"],
        "claims_supported": [
            "sub",
            "auth_time",
            "amr",
            "name",
            "preferred_username",
            "email",
            "email_verified",
            "groups",
        ],
        "prompt_values_supported": ["none", "login", "consent", "select_account"],
        "request_uri_parameter_supported": False,
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": [grant_types.CODE, grant_types.REFRESH, *on.grant_types],
        "dpop_signing_alg_values_supported": list(jwt.ALGORITHMS),
        "code_challenge_methods_supported": ["S256"],
        "client_id_metadata_document_supported": True,
        "authorization_response_iss_parameter_supported": True,
    }
    if on.pushes:
        members["pushed_authorization_request_endpoint"] = f"{issuer}/par"
    if grant_types.DEVICE in on.grant_types:
        members["device_authorization_endpoint"] = f"{issuer}/device_authorization"
    if on.id_jag:
        members["authorization_grant_profiles_supported"] = [PROFILE]
    if on.registration:
        members["registration_endpoint"] = f"{issuer}/register"
    for endpoint, path in (("token", "token"), ("revocation", "revoke"), ("introspection", "introspect")):
        methods = [method for method in AUTH_METHODS if method != NONE or endpoint != "introspection"]
        members[f"{endpoint}_endpoint"] = f"{issuer}/{path}"
        members[f"{endpoint}_endpoint_auth_methods_supported"] = methods
        members[f"{endpoint}_endpoint_auth_signing_alg_values_supported"] = list(jwt.ALGORITHMS)
    OpenIDProviderMetadata(members).validate()
    return members
