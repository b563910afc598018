"""The settings of a stored upstream, as an operator gives them and as they are stored."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any
from urllib.parse import unquote, unquote_plus

from pydantic.dataclasses import dataclass

from authsrv.outbound import survey
from authsrv.protocol import credential_headers, short_names, text, urls
from authsrv.protocol.errors import InputError
from authsrv.server.core.protections import PROTECTS
from authsrv.server.core.settings import Settings
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.inputs import GROUPS, RARE, STRICT, AllowPrivate, Duration, Flag, Form, ask, hidden_text
from authsrv.server.resources.stored import IN_QUERY

_OWN_PATHS = """
account activity admin approvals authorize calls connect connections consent device healthz introspect invitation
jwks logos logout metrics par providers readyz register revocations revoke scim second-factor servers services setup
sign-in sign-out static token tool-rules tools userinfo verifiers
"""
OWN_PATHS = frozenset(_OWN_PATHS.split())
"""The first segments of authsrv's own paths, as far as they could be short names. A test keeps this complete."""
MAX_CREDENTIAL = 4000
_NAMES_A_KEY = re.compile(
    r".*(api[_-]?key|token|secret|password|signature|credentials?)|(.*[_-])?(key|auth)|(?-i:.*[a-z]Key)|code|sig",
    re.IGNORECASE,
)
_ONLY_WHEN_ADDING = Form(omitted=True)

Credential = Annotated[
    str,
    hidden_text("A key for everyone", "Empty keeps the present one, unless the upstream's URL changes."),
    Flag(help="Read a key for everyone from standard input.", from_stdin="--credential-stdin"),
]
UserKeys = Annotated[bool, ask("Each user gives a key of their own"), Flag(has_negation=False)]
CredentialHeader = Annotated[
    str, ask("The header that carries the key", "Such as x-api-key. If it is empty, the key goes as a bearer token.")
]
IdentityHeaders = Annotated[
    bool, ask("Tell it who calls", "In the X-Authsrv-* headers. Only for a server of your own.")
]
ClientId = Annotated[str, ask("Client id", "Only if its vendor makes you register an app.")]
ClientSecret = Annotated[str, hidden_text("Client secret")]
AcceptIssuer = Annotated[
    str,
    ask("Accept this issuer", "For an authorization server whose metadata names an issuer other than its own URL."),
    Flag(metavar="URL"),
]
AssumePkce = Annotated[
    bool,
    ask("Unsafe: accept an authorization server that names no PKCE", "If it has none, a stolen code can be used."),
]


@dataclass(frozen=True, config=STRICT, kw_only=True)
class UpstreamFields:
    upstream: Annotated[
        str,
        ask("Upstream", "The URL of the MCP server that authsrv passes the calls on to."),
        Flag(help="Have authsrv serve the MCP server at this URL, at ISSUER/NAME/mcp.", metavar="URL"),
        RARE,
        PROTECTS,
    ] = ""
    allow_private: Annotated[AllowPrivate, RARE] = False
    credential_header: Annotated[CredentialHeader, RARE] = ""
    identity_headers: Annotated[IdentityHeaders, RARE] = False
    timeout: Annotated[Duration, ask("Timeout", "How long the upstream may take to answer; 120s."), RARE] = ""
    # The others are acted on, and are not kept as settings of the resource.
    credential: Annotated[Credential, RARE] = ""
    drop_credential: Annotated[
        bool, ask("Forget the key for everyone"), Flag(only_in="set", has_negation=False), RARE
    ] = False
    user_keys: Annotated[UserKeys, RARE] = False
    client_id: Annotated[ClientId, _ONLY_WHEN_ADDING] = ""
    client_secret: Annotated[ClientSecret, _ONLY_WHEN_ADDING] = ""
    accept_issuer: Annotated[AcceptIssuer, _ONLY_WHEN_ADDING] = ""
    unsafe_assume_pkce: Annotated[AssumePkce, Flag(has_negation=False), _ONLY_WHEN_ADDING] = False


@dataclass(frozen=True, config=STRICT)
class PastedUpstream:
    """The settings that a new stored upstream usually needs."""

    upstream: Annotated[str, ask("The server's own URL", "Such as https://mcp.vendor.example/mcp.")]
    allow_private: AllowPrivate = False
    name: Annotated[str, ask("Name", "Users see it at consent, and in their list of servers.")] = ""
    short_name: Annotated[str, ask("Short name", "It is served at /NAME/mcp. If it is empty, one is chosen.")] = ""
    everyone: Annotated[bool, ask("For every user", "With neither this nor a group, it is only for admins.")] = False
    groups: Annotated[Sequence[str], ask("Or for users in these groups"), GROUPS] = ()
    credential: Credential = ""
    user_keys: UserKeys = False
    credential_header: Annotated[CredentialHeader, RARE] = ""
    identity_headers: Annotated[IdentityHeaders, RARE] = False
    client_id: Annotated[ClientId, RARE] = ""
    client_secret: Annotated[ClientSecret, RARE] = ""
    accept_issuer: Annotated[AcceptIssuer, RARE] = ""
    unsafe_assume_pkce: Annotated[AssumePkce, RARE] = False


def served_path(typed_name: str) -> str:
    """Beneath the issuer."""
    return check_served_path(f"/{short_names.parse(typed_name)}/mcp")


def check_served_path(path: str) -> str:
    if not re.fullmatch("(/[a-z0-9_-]+)+", path):
        raise InputError(f"a stored upstream cannot be served at {text.clean(path)}; give a path such as /wiki/mcp")
    name = path.split("/")[1]
    if name in OWN_PATHS:
        raise InputError(
            f"/{name} is one of authsrv's own paths, so no server can be served there; choose another name"
        )
    return path


def check_length(url_with_key: str) -> None:
    if len(url_with_key) > urls.MAX_LENGTH:
        raise InputError(f"with its key, the upstream's URL has more than {urls.MAX_LENGTH:,} characters")


def refuse_without_upstream(wanted: UpstreamFields) -> None:
    for setting in fields(UpstreamFields):
        if getattr(wanted, setting.name) and setting.name not in ("upstream", "allow_private"):  # The portal uses that.
            raise InputError(f"{setting.name} is only for a resource that has an upstream (--upstream)")


def parse(wanted: UpstreamFields, settings: Settings) -> tuple[dict[str, Any], str]:
    """Return the columns that they set, and the key for everyone if one was given."""
    url, key_in_url = _take_key_from_url(survey.parse_target(wanted.upstream))
    if _is_ours(url, settings):
        raise InputError("the upstream's URL is one of authsrv's own; give that of the MCP server behind it")
    inputs.check_url("the upstream's URL", url, wanted.allow_private)
    if sum(map(bool, (wanted.credential.strip(), key_in_url, wanted.user_keys))) > 1:
        raise InputError("give one key for everyone, in the URL or beside it, or else let each user give their own")
    header, credential = key_in_url or (wanted.credential_header.strip(), wanted.credential.strip())
    if not credential_headers.is_one_ascii_line(credential) or len(credential) > MAX_CREDENTIAL:
        raise InputError(f"a key is one line of ASCII, of at most {MAX_CREDENTIAL:,} characters")
    if wanted.timeout.strip() and not text.parse_duration(wanted.timeout):
        raise InputError("timeout must be a second or more; for slow tools, give a long one such as 1h")
    columns = {
        "upstream": url,
        "allow_private": wanted.allow_private,
        "credential_header": _check_header(header),
        "identity_headers": wanted.identity_headers,
        "timeout": wanted.timeout.strip(),
    }
    return columns, credential


def _check_header(typed: str) -> str:
    if not typed or re.fullmatch(r"\?[\w.-]{1,60}", typed, re.ASCII):
        return typed
    return credential_headers.parse_name("credential_header", typed)


def _take_key_from_url(url: str) -> tuple[str, tuple[str, str] | None]:
    """Some vendors put the key into the query. The URL is shown and exported, so the key must leave it."""
    address, _, query = url.partition("?")
    kept = []
    keys = []
    for parameter in filter(None, query.split("&")):
        name, _, value = parameter.partition("=")
        if value and _NAMES_A_KEY.fullmatch(unquote_plus(name)):
            keys.append((IN_QUERY + unquote_plus(name), unquote(value)))
        else:
            kept.append(parameter)
    if len(keys) > 1:
        raise InputError("the upstream's URL seems to hold several keys, and only one can be kept secret")
    return (f"{address}?{'&'.join(kept)}" if kept else address), (keys[0] if keys else None)


def _is_ours(url: str, settings: Settings) -> bool:
    """By the URL alone. Under any other name, authsrv knows its own request when that arrives."""
    parsed = urls.parse(url)
    issuer = settings.issuer_url
    is_loopback_alias = parsed.is_loopback and issuer.is_loopback and parsed.port == issuer.port
    return is_loopback_alias or urls.covers(settings.issuer, url)
