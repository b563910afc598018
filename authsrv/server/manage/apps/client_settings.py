"""A static client's settings: what an admin may give, how it is checked, and the columns that hold it."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types, redirects, scopes
from authsrv.server import resources
from authsrv.server.clients import metadata
from authsrv.server.core.db.models import Client
from authsrv.server.core.protections import PROTECTS, Protects
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.inputs import RARE, RESOURCES, SCOPES, STRICT, Flag, ask, target

_REFRESHABLE = {grant_types.CODE, grant_types.DEVICE}


def _signs_users_in(db: Session, stored: "StaticClient") -> bool:
    return not set(_check_grants(stored)).isdisjoint(_REFRESHABLE)


@dataclass(frozen=True, config=STRICT)
class StaticClient:
    name: Annotated[str, ask("Name", "Users see it at consent.")]
    public: Annotated[bool, ask("It cannot keep a secret", "As with an app on a user's own device.")] = False
    redirect_uris: Annotated[Sequence[str], ask("Redirect URIs"), Flag("--redirect-uri")] = ()
    grants: Annotated[
        Sequence[str],
        ask("Grant types", "authorization_code if empty; or client_credentials, device_code, id_jag."),
        Flag("--grant"),
        RARE,
    ] = ()
    resources: Annotated[Sequence[str], ask("Only these resources"), Flag("--resource"), RESOURCES, PROTECTS] = ()
    scopes: Annotated[Sequence[str], ask("At most these scopes"), Flag("--scope"), SCOPES, PROTECTS] = ()
    refresh: Annotated[bool, ask("Give it refresh tokens"), RARE, Protects(when=_signs_users_in)] = True
    unsafe_without_pkce: Annotated[bool, ask("Unsafe: waive PKCE", "That leaves it open to code injection."), RARE] = (
        False
    )
    jwks_uri: Annotated[
        str, ask("URL of its public keys", "To authenticate by private_key_jwt, not by a secret."), RARE
    ] = ""
    jwks: Annotated[
        str,
        ask("Or its public keys", "A JSON key set."),
        Flag(help="A file of its public keys, in place of a secret.", from_file=True),
        RARE,
    ] = ""
    client_id: Annotated[str, target("Client id"), Flag(omitted=True)] = ""
    logout_uris: Annotated[
        Sequence[str], ask("Logout URIs", "Where users may go after it signs them out."), Flag("--logout-uri"), RARE
    ] = ()
    require_dpop: Annotated[bool, ask("Require DPoP"), RARE, PROTECTS] = False


def as_input(client: Client) -> StaticClient:
    return StaticClient(
        name=client.name,
        public=metadata.NONE in client.auth_methods,
        redirect_uris=client.redirect_uris,
        grants=[grant_types.SHORT.get(name, name) for name in client.grant_types if name != grant_types.REFRESH],
        resources=client.only_resources or (),
        scopes=client.only_scopes or (),
        refresh=grant_types.REFRESH in client.grant_types or _REFRESHABLE.isdisjoint(client.grant_types),
        unsafe_without_pkce=client.unsafe_without_pkce,
        jwks_uri=client.jwks_uri or "",
        jwks="" if client.jwks_uri else inputs.format_jwks(client.keys),
        client_id=client.id,
        require_dpop=client.require_dpop,
        logout_uris=client.logout_uris,
    )


def as_columns(db: Session, wanted: StaticClient) -> dict[str, Any]:
    """Check the settings, and return the columns that they set."""
    if not text.clean(wanted.name):
        raise InputError("a client needs a name")
    if wanted.unsafe_without_pkce and wanted.public:
        raise InputError("only a client with a secret can do without PKCE")
    redirect_uris = _check_redirects(wanted.redirect_uris)
    grants = _check_grants(wanted)
    if grant_types.CODE in grants and not redirect_uris:
        raise InputError("a client that users sign in to needs a redirect URI, such as http://127.0.0.1/callback")
    if grant_types.CLIENT_CREDENTIALS in grants and wanted.public:
        raise InputError("client_credentials is only for a client with a secret or a key")
    jwks_uri, keys = _check_keys(wanted)
    auth_methods = [metadata.NONE] if wanted.public else list(metadata.SECRET_METHODS)
    if jwks_uri or keys:
        auth_methods = [metadata.PRIVATE_KEY]
    columns: dict[str, Any] = {
        "jwks_uri": jwks_uri,
        "name": text.clean(wanted.name, 80),
        "redirect_uris": redirect_uris,
        "logout_uris": _check_redirects(wanted.logout_uris),
        "auth_methods": auth_methods,
        "grant_types": grants,
        "require_dpop": wanted.require_dpop,
        "only_resources": [_resource_key(db, url, wanted) for url in wanted.resources] or None,
        "only_scopes": [scopes.check_name(name) for name in scopes.split_typed(wanted.scopes)] or None,
        "unsafe_without_pkce": wanted.unsafe_without_pkce,
    }
    if not jwks_uri:  # Otherwise the column holds the keys that were fetched from there.
        columns["keys"] = keys
    return columns


def _resource_key(db: Session, url: str, wanted: StaticClient) -> str:
    """A client that already has an id may name a resource that has since been removed. Dropping it would widen it."""
    if wanted.client_id:
        return inputs.resource_keys([url])[0]
    return resources.require_typed(db, url).key


def _check_keys(wanted: StaticClient) -> tuple[str | None, list[dict[str, str]]]:
    jwks_uri = wanted.jwks_uri.strip() or None
    keys = inputs.parse_jwks(wanted.jwks)
    if jwks_uri and (keys or metadata.parse_keys({"jwks_uri": jwks_uri})[0] is None):
        raise InputError("keys must be at an https URL, or else be given as a key set")
    if wanted.public and (jwks_uri or keys):
        raise InputError("a public client has no keys")
    return jwks_uri, keys


def _check_redirects(typed: Sequence[str]) -> list[str]:
    if len(typed) > metadata.MAX_REDIRECTS:
        raise InputError(f"a client may have at most {metadata.MAX_REDIRECTS} redirects")
    checked = []
    for uri in typed:
        try:
            checked.append(redirects.parse_registered(uri.strip()).uri)
        except InputError as error:
            raise InputError(f"{uri!r} cannot be a redirect: {error}") from None
    return list(dict.fromkeys(checked))


def _check_grants(wanted: StaticClient) -> list[str]:
    grants = {grant_types.parse(name, *grant_types.SHORT) for name in wanted.grants} or {grant_types.CODE}
    has_user = not grants.isdisjoint(_REFRESHABLE)
    if grant_types.REFRESH in grants and not (has_user and wanted.refresh):
        raise InputError(
            "refresh_token goes only with authorization_code or device_code, and not if refresh tokens are off"
        )
    if has_user and wanted.refresh:
        grants.add(grant_types.REFRESH)
    return sorted(grants)
