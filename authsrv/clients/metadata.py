"""Client metadata (RFC 7591 §2), from a document or a registration. The usable part is kept."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from authlib.oauth2.rfc7591 import ClientMetadataClaims
from joserfc.errors import JoseError

from authsrv.core.db.models import Client
from authsrv.protocol import jsontext, jwt, redirects, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.grant_types import CLIENT_CREDENTIALS, CODE, DEVICE, JWT_BEARER, REFRESH

MAX_REDIRECTS = 64
MAX_KEPT_BYTES = 16 * 1024
NONE, PRIVATE_KEY = "none", "private_key_jwt"
SECRET_METHODS = ("client_secret_basic", "client_secret_post")
AUTH_METHODS = (NONE, *SECRET_METHODS, PRIVATE_KEY)
_DETAILS = ("client_uri", "logo_uri", "tos_uri", "policy_uri", "software_id", "software_version", "application_type")
ID_TOKEN_ALGORITHM = "id_token_signed_response_alg"


class RedirectError(InputError):
    """RFC 7591 §3.2.2 gives bad redirects an error code of their own."""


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
        values = asdict(self)
        if self.jwks_uri and self.jwks_uri == client.jwks_uri:
            del values["keys"]  # The ones fetched from there still hold.
        else:
            client.keys_fetched_at = client.keys_fresh_until = 0
        for name, value in values.items():
            setattr(client, name, value)


def parse_document(raw: bytes, url: str) -> Metadata:
    members = _present(jsontext.load_object(raw))
    if members.get("client_id") != url:
        raise WrongIdError(members.get("client_id"))
    # Anyone can read a document, so it can hold no secret.
    if "client_secret" in members or "client_secret_expires_at" in members:
        raise InputError("a document may not hold client_secret or client_secret_expires_at")
    declared = _declared_methods(members) or [NONE]
    if any(method.startswith("client_secret") for method in declared):
        raise InputError("a document may not use a shared secret; use none or private_key_jwt")
    if not _name(members):
        raise InputError("client_name is missing")
    return _parse(members, declared, (CODE, DEVICE, JWT_BEARER, CLIENT_CREDENTIALS))


class WrongIdError(InputError):
    """The document is not this client's. One that names another id has changed hands."""

    def __init__(self, claimed: object) -> None:
        super().__init__("its client_id is not exactly the URL that it is served at")
        self.claimed = claimed if isinstance(claimed, str) else None


def parse_registration(members: Mapping[str, Any]) -> Metadata:
    members = _present(members)
    declared = _declared_methods(members) or [SECRET_METHODS[0]]
    # A registration has one method. A public client must get no secret, since some would then send it.
    chosen = members.get("token_endpoint_auth_method") or next((m for m in declared if m in AUTH_METHODS), declared[0])
    return _parse(members, [chosen], (CODE, DEVICE))


def _present(members: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value not in (None, "", [], {})}


def _strings(members: Mapping[str, Any], name: str) -> list[str]:
    value = members.get(name, [])
    if not isinstance(value, list):
        raise (RedirectError if name == "redirect_uris" else InputError)(f"{name} must be a list of strings")
    return list(dict.fromkeys(item for item in value if isinstance(item, str)))


def _name(members: Mapping[str, Any]) -> str:
    name = members.get("client_name")
    return text.clean(name, 80) if isinstance(name, str) else ""


def _declared_methods(members: Mapping[str, Any]) -> list[str]:
    listed = _strings(members, "token_endpoint_auth_methods_supported")
    single = members.get("token_endpoint_auth_method")
    if single is not None and not isinstance(single, str):
        raise InputError("token_endpoint_auth_method must be a string")
    if single and listed and single not in listed:
        raise InputError("token_endpoint_auth_method is not among token_endpoint_auth_methods_supported")
    return listed or ([single] if single else [])


def _parse(members: Mapping[str, Any], declared: list[str], usable_grants: tuple[str, ...]) -> Metadata:
    """Declaring a grant type does not give it: all but the code flow also need an admin's word."""
    grants = [name for name in usable_grants if name in (_strings(members, "grant_types") or [CODE])]
    if not grants:
        raise InputError("grant_types must include authorization_code")
    if CODE in grants and "code" not in (_strings(members, "response_types") or ["code"]):
        raise InputError("response_types must include code")
    jwks_uri, keys = parse_keys(members)
    methods = [method for method in declared if method in AUTH_METHODS]
    if not methods:
        raise InputError(f"token_endpoint_auth_method must be one of {', '.join(AUTH_METHODS)}")
    if not (jwks_uri or keys):
        methods = [method for method in methods if method != PRIVATE_KEY]
        if not methods:
            raise InputError("private_key_jwt needs an https jwks_uri, or a usable key in jwks")
    listed = members.get("post_logout_redirect_uris")
    logout_uris = _usable([uri for uri in listed if isinstance(uri, str)])[0] if isinstance(listed, list) else []
    redirect_uris = _redirects(members) if CODE in grants else []
    bound = members.get("dpop_bound_access_tokens") is True
    kept = Metadata(
        _name(members),
        redirect_uris,
        methods,
        [*grants, REFRESH],
        jwks_uri,
        keys,
        _details(members),
        logout_uris,
        bound,
    )
    if len(jsontext.dumps(asdict(kept))) > MAX_KEPT_BYTES:
        raise InputError(f"its redirects, keys and links come to more than {MAX_KEPT_BYTES // 1024} KiB")
    return kept


def _redirects(members: Mapping[str, Any]) -> list[str]:
    listed = _strings(members, "redirect_uris")
    if not 0 < len(listed) <= MAX_REDIRECTS:
        raise RedirectError(f"redirect_uris must list 1 to {MAX_REDIRECTS} URIs")
    usable, problems = _usable(listed)
    if not usable:
        raise RedirectError(problems[0])
    return usable


def _usable(listed: list[str]) -> tuple[list[str], list[str]]:
    usable, problems = [], []
    for raw in listed[:MAX_REDIRECTS]:
        try:
            usable.append(redirects.parse_registered(raw.strip()).uri)
        except InputError as error:
            problems.append(f"{text.clean(raw, 100)} cannot be a redirect: {error}")
    return list(dict.fromkeys(usable)), problems


def parse_keys(members: Mapping[str, Any]) -> tuple[str | None, list[dict[str, str]]]:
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
    """An allowlist. Authlib judges each member alone, so that one bad link costs only itself."""
    details = {ID_TOKEN_ALGORITHM: "ES256"} if members.get(ID_TOKEN_ALGORITHM) == "ES256" else {}
    for name in _DETAILS:
        value = members.get(name)
        if isinstance(value, str) and value == text.clean(value, urls.MAX_LENGTH):
            with suppress(JoseError, ValueError):
                ClientMetadataClaims({name: value}, {}).validate()
                details[name] = value
    return details
