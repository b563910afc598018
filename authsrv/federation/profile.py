"""What an identity provider says about a person, and what access the provider's rules give them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from authsrv.core.db.models import Provider
from authsrv.core.instance import Instance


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
    strong: bool = False
    """Whether the provider reported multi-factor authentication."""
    session_id: str | None = None
    """The provider's `sid`, by which a logout token may name this sign-in."""
    claims: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.email or self.username or self.subject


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
    is_uuid = len(name) == 36 and name.count("-") == 4
    if preset == "entra" and is_uuid:  # Entra's group ids are case-insensitive.
        return name.lower()
    return name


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
