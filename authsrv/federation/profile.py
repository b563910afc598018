"""What a provider says of a person, and what our rules make of that."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from authsrv.core.db.models import Provider
from authsrv.core.instance import Instance
from authsrv.core.outbound.oauth_client import RemoteServer


@dataclass(frozen=True)
class Profile:
    subject: str
    username: str
    """Unverified: in many providers, users choose it."""
    email: str | None
    """Only ever a verified one."""
    domains: list[str]
    """Those at which the provider has verified that the person has an address."""
    groups: list[str]
    signed_in_at: float
    strong: bool = False
    session_id: str | None = None
    claims: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.email or self.username or self.subject


@dataclass(frozen=True)
class Standing:
    may_join: bool
    groups: list[str]
    admin: bool


def judge(provider: Provider, domains: Collection[str], groups: Collection[str]) -> Standing:
    held = set(groups)
    return Standing(
        may_join=provider.join_everyone
        or not (held.isdisjoint(provider.join_groups) and set(domains).isdisjoint(provider.join_domains)),
        groups=sorted({ours for theirs, mapped in provider.group_map.items() if theirs in held for ours in mapped}),
        admin=not held.isdisjoint(provider.admin_groups),
    )


def group_name(preset: str, raw: str) -> str:
    """Keycloak writes a group as a path. GitHub's names, and Entra's ids, are the same in any case."""
    name = raw.strip().removeprefix("/") if preset == "keycloak" else raw.strip()
    return (
        name.lower() if preset == "github" or (preset == "entra" and len(name) == 36 and name.count("-") == 4) else name
    )


def domain_of(email: str) -> str:
    """Lower case only if it is ASCII: the Kelvin sign would otherwise become a k."""
    domain = email.rpartition("@")[2]
    return domain.lower() if domain.isascii() else domain


def site(provider: Provider) -> RemoteServer:
    return RemoteServer(provider.label, "identity provider", provider.allow_private)


def redirect_uri(issuer: str, name: str) -> str:
    """One for each provider, so that none can pass off its answer as another's (RFC 9700 §4.4.2.2)."""
    return f"{issuer}/providers/{name}/callback"


def logout_uri(issuer: str, name: str) -> str:
    return f"{issuer}/providers/{name}/logout"


def client_secret(instance: Instance, provider: Provider) -> str | None:
    encrypted = provider.secret_encrypted
    return instance.keys.decrypt(encrypted, f"provider {provider.id}").decode() if encrypted else None
