"""What an identity provider says about a person, and what access the provider's rules give them."""

import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import jwt
from authsrv.protocol.oauth.code_flow import CodeFlow
from authsrv.server.accounts import users
from authsrv.server.core.db.models import Provider
from authsrv.server.core.instance import Instance
from authsrv.server.core.redirect_state import RequestSecrets
from authsrv.server.federation.presets import PRESETS

Prompt = Literal["", "login", "select_account"]
"""What to ask of a provider that still has a session: nothing, a new sign-in, or a choice of account."""
MAX_PASSED_BYTES = 1024
"""Passed claims go into every access token, which must stay small."""
ADMITTING_ASSERTIONS = (
    "An ID-JAG that has neither groups nor email_verified, as Okta's, admits only users who have signed in once by "
    "a browser or are provisioned by SCIM. To admit all whom the provider assigns the app to, let everyone there join."
)


@dataclass(frozen=True)
class Profile:
    subject: str
    username: str
    """This is not verified: at many providers, users choose it themselves."""
    email: str | None
    """An address that the provider has verified, or None."""
    domains: list[str]
    """The domains at which the provider has verified that the person has an address."""
    groups: list[str]
    signed_in_at: float
    """0 if the provider does not say."""
    display_name: str = ""
    external_id: str | None = None
    """What SCIM's `externalId` is for this person."""
    has_groups_claim: bool = True
    passed_claims: str = ""
    """As in `SignIn`."""
    ignored: list[str] = field(default_factory=list)
    """What the provider sent that could not be used, in words for the operator."""
    userinfo_failure: Refusal | None = None
    strong: bool = False
    """Whether the provider reported multi-factor authentication."""
    session_id: str | None = None
    """The provider's `sid`, by which a logout token may name this sign-in."""
    claims: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.email or self.username or self.subject


def to_json(person: Profile) -> str:
    """All that linking needs, for `from_json`."""
    return json.dumps(asdict(replace(person, userinfo_failure=None, claims={})))


def from_json(stored: str) -> Profile:
    return Profile(**json.loads(stored))


@dataclass(frozen=True)
class Access:
    """What a provider's rules give one person."""

    may_join: bool
    groups: list[str]
    """The authsrv groups that the person's groups at the provider map to."""
    admin: bool


def evaluate_access(provider: Provider, domains: Collection[str], groups: Collection[str]) -> Access:
    """Apply the provider's rules to a person's verified domains and to their groups at the provider."""
    in_join_group = any(group in groups for group in provider.join_groups)
    in_join_domain = any(domain in domains for domain in provider.join_domains)
    local_groups: set[str] = set()
    for provider_group, mapped_groups in provider.group_map.items():
        if provider_group in groups:
            local_groups.update(mapped_groups)
    return Access(
        may_join=provider.join_everyone or in_join_group or in_join_domain,
        groups=sorted(local_groups),
        admin=any(group in groups for group in provider.admin_groups),
    )


def group_name(preset: str, raw: str) -> str:
    """Normalize the name of a group at a provider, so that it can be compared with the names in rules."""
    name = raw.strip()
    if preset == "keycloak":  # Keycloak writes a group as a path.
        return name.removeprefix("/")
    if preset == "github":  # GitHub's names are case-insensitive.
        return name.lower()
    if preset == "entra" and is_uuid(name):  # Entra's group ids are case-insensitive.
        return name.lower()
    return name


def is_uuid(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", name.lower()) is not None


def usable_email(verified: str | None) -> str | None:
    try:
        return users.check_email(verified)
    except InputError:
        return None


def scim_claim(provider: Provider) -> str:
    return provider.scim_claim or PRESETS[provider.preset].scim_claim


def claims_to_pass(provider: Provider, claims: jwt.Claims, ignored: list[str]) -> str:
    """Return the claims that the provider's settings pass on to tools. One that does not fit is added to `ignored`."""
    passed: jwt.Claims = {}
    for name in provider.pass_claims:
        value = jwt.lookup(claims, name)
        if value is None:
            continue
        if len(jsontext.dumps(passed | {name: value})) > MAX_PASSED_BYTES:
            ignored.append(f"the claim {name} is not passed on, since the limit for all is {MAX_PASSED_BYTES} bytes")
        else:
            passed[name] = value
    return jsontext.dumps(passed).decode() if passed else ""


def domain_of(email: str) -> str:
    """Return the address's domain. It is put in lower case only if it is ASCII, or the Kelvin sign would become k."""
    domain = email.rpartition("@")[2]
    return domain.lower() if domain.isascii() else domain


def redirect_uri(issuer: str, name: str) -> str:
    """Return the provider's redirect URI. Each has its own, to prevent mix-up attacks (RFC 9700 §4.4.2.2)."""
    return f"{issuer}/providers/{name}/callback"


def logout_uri(issuer: str, name: str) -> str:
    return f"{issuer}/providers/{name}/logout"


def client_secret(instance: Instance, provider: Provider) -> str | None:
    encrypted = provider.secret_encrypted
    return instance.keys.decrypt(encrypted, f"provider {provider.id}").decode() if encrypted else None


def code_flow(instance: Instance, provider: Provider, ticket: RequestSecrets) -> CodeFlow:
    return ticket.code_flow(provider.client_id, redirect_uri(instance.settings.issuer, provider.name))
