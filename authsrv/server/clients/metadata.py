"""Parsing client metadata (RFC 7591 §2) from a document or a registration. Unusable optional members are dropped."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from authlib.oauth2.rfc7591 import ClientMetadataClaims
from joserfc.errors import JoseError

from authsrv.protocol import jsontext, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt, redirects
from authsrv.protocol.oauth.grant_types import CLIENT_CREDENTIALS, CODE, DEVICE, JWT_BEARER, REFRESH
from authsrv.server.core.db.models import Client

MAX_REDIRECTS = 64
MAX_KEPT_BYTES = 16 * 1024
NONE = "none"
PRIVATE_KEY = "private_key_jwt"
SECRET_METHODS = ("client_secret_basic", "client_secret_post")
AUTH_METHODS = (NONE, *SECRET_METHODS, PRIVATE_KEY)
_DETAILS = ("client_uri", "logo_uri", "tos_uri", "policy_uri", "software_id", "software_version", "application_type")
ID_TOKEN_ALGORITHM = "id_token_signed_response_alg"


class RedirectError(InputError):
    """RFC 7591 §3.2.2 gives bad redirects an error code of their own."""


class WrongIdError(InputError):
    """A document's `client_id` is not its URL. If it claims another id, the URL now belongs to another client."""

    def __init__(self, claimed: object) -> None:
        super().__init__("its client_id is not exactly the URL that it is served at")
        self.claimed = claimed if isinstance(claimed, str) else None


@dataclass(frozen=True)
class Metadata:
    name: str
    redirect_uris: list[str]
    auth_methods: list[str]
    grant_types: list[str]
    jwks_uri: str | None
    keys: list[dict[str, str]]
    details: dict[str, Any]
    logout_uris: list[str]
    require_dpop: bool

    def apply(self, client: Client) -> None:
        """Copy this metadata to a client's row."""
        values = asdict(self)
        if self.jwks_uri and self.jwks_uri == client.jwks_uri:
            del values["keys"]  # The keys that were fetched from that URL are still valid.
        else:
            client.keys_fetched_at = client.keys_fresh_until = 0
        for name, value in values.items():
            setattr(client, name, value)


def parse_document(raw: bytes, url: str) -> Metadata:
    members = _without_empty_members(jsontext.load_object(raw))
    if members.get("client_id") != url:
        raise WrongIdError(members.get("client_id"))
    # Anyone can read a document, so it can hold no secret.
    if "client_secret" in members or "client_secret_expires_at" in members:
        raise InputError("a document may not hold client_secret or client_secret_expires_at")
    declared_methods = _declared_methods(members) or [NONE]
    if any(method.startswith("client_secret") for method in declared_methods):
        raise InputError("a document may not use a shared secret; use none or private_key_jwt")
    if not _client_name(members):
        raise InputError("client_name is missing")
    return _parse(members, declared_methods, (CODE, DEVICE, JWT_BEARER, CLIENT_CREDENTIALS))


def parse_registration(members: Mapping[str, Any]) -> Metadata:
    members = _without_empty_members(members)
    declared_methods = _declared_methods(members) or [SECRET_METHODS[0]]
    # A registration has exactly one method. A public client must get no secret, since some would then send it.
    method = members.get("token_endpoint_auth_method")
    if not method:
        supported = [name for name in declared_methods if name in AUTH_METHODS]
        method = supported[0] if supported else declared_methods[0]
    return _parse(members, [method], (CODE, DEVICE))


def _without_empty_members(members: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value not in (None, "", [], {})}


def _strings(members: Mapping[str, Any], name: str) -> list[str]:
    value = members.get(name, [])
    if not isinstance(value, list):
        error_class = RedirectError if name == "redirect_uris" else InputError
        raise error_class(f"{name} must be a list of strings")
    return list(dict.fromkeys(item for item in value if isinstance(item, str)))


def _client_name(members: Mapping[str, Any]) -> str:
    name = members.get("client_name")
    return text.clean(name, 80) if isinstance(name, str) else ""


def _declared_methods(members: Mapping[str, Any]) -> list[str]:
    listed = _strings(members, "token_endpoint_auth_methods_supported")
    single = members.get("token_endpoint_auth_method")
    if single is not None and not isinstance(single, str):
        raise InputError("token_endpoint_auth_method must be a string")
    if single and listed and single not in listed:
        raise InputError("token_endpoint_auth_method is not among token_endpoint_auth_methods_supported")
    if listed:
        return listed
    return [single] if single else []


def _parse(members: Mapping[str, Any], declared_methods: list[str], allowed_grants: tuple[str, ...]) -> Metadata:
    """Parse the members that documents and registrations have in common.

    Declaring a grant type does not entitle a client to it. All but the authorization code also need an admin to agree.
    """
    declared_grants = _strings(members, "grant_types") or [CODE]
    grants = [name for name in allowed_grants if name in declared_grants]
    if not grants:
        raise InputError("grant_types must include authorization_code")
    if CODE in grants and "code" not in (_strings(members, "response_types") or ["code"]):
        raise InputError("response_types must include code")
    jwks_uri, keys = parse_keys(members)
    methods = [method for method in declared_methods if method in AUTH_METHODS]
    if not methods:
        raise InputError(f"token_endpoint_auth_method must be one of {', '.join(AUTH_METHODS)}")
    if not (jwks_uri or keys):
        methods = [method for method in methods if method != PRIVATE_KEY]
        if not methods:
            raise InputError("private_key_jwt needs an https jwks_uri, or a usable key in jwks")
    kept = Metadata(
        name=_client_name(members),
        redirect_uris=_redirect_uris(members) if CODE in grants else [],
        auth_methods=methods,
        grant_types=[*grants, REFRESH],
        jwks_uri=jwks_uri,
        keys=keys,
        details=_details(members),
        logout_uris=_logout_uris(members),
        require_dpop=members.get("dpop_bound_access_tokens") is True,
    )
    if len(jsontext.dumps(asdict(kept))) > MAX_KEPT_BYTES:
        raise InputError(f"its redirects, keys and links come to more than {MAX_KEPT_BYTES // 1024} KiB")
    return kept


def _redirect_uris(members: Mapping[str, Any]) -> list[str]:
    listed = _strings(members, "redirect_uris")
    if not 0 < len(listed) <= MAX_REDIRECTS:
        raise RedirectError(f"redirect_uris must list 1 to {MAX_REDIRECTS} URIs")
    usable, problems = _parse_redirects(listed)
    if not usable:
        raise RedirectError(problems[0])
    return usable


def _logout_uris(members: Mapping[str, Any]) -> list[str]:
    listed = members.get("post_logout_redirect_uris")
    if not isinstance(listed, list):
        return []
    usable, _ = _parse_redirects([uri for uri in listed if isinstance(uri, str)])
    return usable


def _parse_redirects(listed: list[str]) -> tuple[list[str], list[str]]:
    """Return the usable URIs, and a message for each of the others."""
    usable = []
    problems = []
    for raw in listed[:MAX_REDIRECTS]:
        try:
            usable.append(redirects.parse_registered(raw.strip()).uri)
        except InputError as error:
            problems.append(f"{text.clean(raw, 100)} cannot be a redirect: {error}")
    return list(dict.fromkeys(usable)), problems


def parse_keys(members: Mapping[str, Any]) -> tuple[str | None, list[dict[str, str]]]:
    """Return the `jwks_uri` and the inline keys. A client has at most one of the two."""
    if "jwks" in members and "jwks_uri" in members:
        raise InputError("jwks and jwks_uri may not both be given")
    if "jwks" in members:
        return None, jwt.public_keys(members["jwks"])
    uri = members.get("jwks_uri")
    with suppress(InputError):
        if isinstance(uri, str) and urls.parse(uri).scheme == "https":
            return uri, []
    return None, []


def _details(members: Mapping[str, Any]) -> dict[str, Any]:
    """Return the valid optional members that we keep. Each is validated alone, so a bad one does not drop the rest."""
    details = {}
    if members.get(ID_TOKEN_ALGORITHM) == "ES256":
        details[ID_TOKEN_ALGORITHM] = "ES256"
    for name in _DETAILS:
        value = members.get(name)
        if isinstance(value, str) and value == text.clean(value, urls.MAX_LENGTH):
            with suppress(JoseError, ValueError):
                ClientMetadataClaims({name: value}, {}).validate()
                details[name] = value
    return details
