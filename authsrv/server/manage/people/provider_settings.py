"""An identity provider's settings: what an admin may give, how it is checked, and the columns that hold it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv.protocol import text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import scopes
from authsrv.server.access import group_uses
from authsrv.server.accounts import users
from authsrv.server.core.db.models import (
    Provider,
)
from authsrv.server.core.protections import PROTECTS, Protects
from authsrv.server.federation import profile
from authsrv.server.federation.presets import PRESETS
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.inputs import FIRST, RARE, STRICT, AllowPrivate, Flag, Form, ask, hidden_text

DEFAULT_MAX_AGE = "7d"
_NEEDS_GROUPS = Form(not_for=("google",))
_RARE_OIDC = Form(rare=True, not_for=("github",))


def _has_short_max_age(db: Session, stored: "NewProvider") -> bool:
    return bool(stored.app) or parse_max_age(stored.max_age) < parse_max_age(DEFAULT_MAX_AGE)


def _maps_to_restricted_group(db: Session, stored: "NewProvider") -> bool:
    return any(group_uses.restricts(db, name) for names in stored.group_map.values() for name in names)


@dataclass(frozen=True, config=STRICT)
class NewProvider:
    name: Annotated[str, ask("Name", "Short, such as google. It is part of the redirect URI.")]
    client_id: Annotated[str, ask("Client id", "Of the app that you registered there.")] = ""
    client_secret: Annotated[
        str, hidden_text("Client secret", "Empty keeps the present one, unless the issuer changes.")
    ] = ""
    preset: Annotated[
        Literal["", "oidc", "google", "entra", "okta", "keycloak", "authentik", "zitadel", "auth0", "adfs", "github"],
        ask("Preset", "By the name, if empty."),
        FIRST,
    ] = ""
    issuer: Annotated[
        str,
        ask("Issuer", "Its URL. An Entra tenant id will do, or the host of Okta, Auth0, ZITADEL or AD FS."),
        Form(not_for=("google",)),
    ] = ""
    label: Annotated[str, ask("Label", "For the button on the sign-in page.")] = ""
    join_domains: Annotated[
        Sequence[str], ask("Who may join: verified addresses at these domains"), Flag("--join-domain")
    ] = ()
    join_groups: Annotated[
        Sequence[str],
        ask("Or members of these groups there", "For GitHub, ORG or ORG/TEAM. With neither, only invited users."),
        Flag("--join-group"),
        _NEEDS_GROUPS,
    ] = ()
    join_everyone: Annotated[bool, ask("Or everyone who can sign in there"), Form(not_for=("google", "github"))] = False
    group_map: Annotated[
        Mapping[str, Sequence[str]],
        ask("Groups", "Theirs, then ours: Engineering = eng, staff"),
        Flag("--map", "Map a group.", "THEIRS=OURS", partial(inputs.parse_pairs, "--map", at_last_sign=True)),
        _NEEDS_GROUPS,
        Protects(when=_maps_to_restricted_group),
    ] = field(default_factory=dict)
    admin_groups: Annotated[
        Sequence[str], ask("Groups there whose members are admins here"), Flag("--admin-group"), _NEEDS_GROUPS
    ] = ()
    max_age: Annotated[
        inputs.Duration,
        ask(
            "Maximum age of a sign-in", "Someone removed there keeps access no longer. If empty, 7d; for an app, none."
        ),
        RARE,
        Protects(when=_has_short_max_age),
    ] = ""
    trust_mfa: Annotated[
        bool, ask("Accept its second factor as ours", "When its ID token's amr claim has mfa."), _RARE_OIDC
    ] = False
    vouch_clients: Annotated[
        Sequence[str],
        ask("Accept its ID-JAGs for these client ids", "For enterprise-managed authorization."),
        Flag("--vouch-client"),
        _RARE_OIDC,
    ] = ()
    vouch_resources: Annotated[
        Sequence[str],
        ask("And for these resources"),
        Flag("--vouch-resource", "Accept its ID-JAGs for this resource."),
        Form(picks="resources", rare=True, not_for=("github",)),
    ] = ()
    groups_claim: Annotated[str, ask("The claim that lists groups"), Form(rare=True, not_for=("google", "github"))] = (
        "groups"
    )
    scopes: Annotated[Sequence[str], ask("Scopes", "The preset's if empty."), Flag("--scope"), RARE] = ()
    api_url: Annotated[
        str,
        ask("API URL", "Only for GitHub Enterprise or a national Microsoft cloud."),
        Form(rare=True, not_for=tuple(name for name, preset in PRESETS.items() if not preset.api_url)),
    ] = ""
    allow_private: Annotated[AllowPrivate, Form(not_for=("google", "entra"))] = False
    pass_claims: Annotated[
        Sequence[str],
        ask("Claims to pass to tools", "Access tokens carry them under ext."),
        Flag("--pass-claim", "Pass this claim of a sign-in to tools, under ext in access tokens."),
        RARE,
    ] = ()
    scim_claim: Annotated[
        str,
        ask("The claim that SCIM's externalId matches", "Empty for sub, or at Entra oid. Users must not control it."),
        _RARE_OIDC,
        PROTECTS,
    ] = ""
    app: Annotated[
        str,
        ask("Or the login URL of your own app", "It then takes only a name, a label and a maximum age."),
        Flag(metavar="LOGIN_URL"),
        RARE,
    ] = ""


def as_input(provider: Provider) -> NewProvider:
    """The stored settings, without the secret."""
    if provider.login_url:
        max_age = text.format_duration(provider.max_age) if provider.max_age else ""
        return NewProvider(provider.name, label=provider.label, max_age=max_age, app=provider.login_url)
    not_stored = ("client_secret", "app")
    stored = {name: getattr(provider, name) for name in NewProvider.__annotations__ if name not in not_stored}
    stored["max_age"] = text.format_duration(provider.max_age)
    return NewProvider(**stored)


def as_columns(wanted: NewProvider) -> dict[str, Any]:
    """Check the settings, and return the columns that they set."""
    name = inputs.check_name("an identity provider", wanted.name)
    kind = _preset(wanted, name)
    preset = PRESETS[kind]
    issuer = _issuer(wanted, kind)
    if wanted.join_everyone and preset.open_to_all:
        raise InputError(f"anyone can have a {preset.label} account; name the domains or groups that may join")
    if kind == "google" and (wanted.join_groups or wanted.group_map or wanted.admin_groups):
        raise InputError("Google does not say which groups a user is in; admit users by their domain")
    if bool(wanted.vouch_clients) != bool(wanted.vouch_resources):
        raise InputError("name both the clients and the resources that the provider may vouch for")
    if not wanted.client_id.strip():
        raise InputError(
            "give the client id of the app that you registered at the provider; or for your own app, --app"
        )
    enterprise = f"{issuer}/api/v3" if kind == "github" and issuer != preset.issuer else ""
    api_url = wanted.api_url.strip().rstrip("/") or enterprise or preset.api_url

    def their_groups(names: Sequence[str]) -> list[str]:
        return sorted({profile.group_name(kind, group) for group in names} - {""})

    asked = scopes.split_typed(wanted.scopes) or list(preset.scopes)
    groups_claim = wanted.groups_claim.strip()
    return {
        "name": name,
        "label": text.clean(wanted.label, 40) or preset.label or name.capitalize(),
        "preset": kind,
        "issuer": issuer,
        "api_url": api_url and inputs.check_url("the API URL", api_url, wanted.allow_private),
        "client_id": wanted.client_id.strip(),
        "scopes": asked if kind == "github" or scopes.OPENID in asked else [scopes.OPENID, *asked],
        "groups_claim": preset.groups_claim if groups_claim in ("", "groups") else groups_claim,
        "join_domains": sorted({_domain(domain) for domain in " ".join(wanted.join_domains).replace(",", " ").split()}),
        "join_groups": their_groups(wanted.join_groups),
        "join_everyone": wanted.join_everyone,
        "group_map": {
            profile.group_name(kind, name): users.check_groups(ours) for name, ours in wanted.group_map.items()
        },
        "admin_groups": their_groups(wanted.admin_groups),
        "max_age": parse_max_age(wanted.max_age.strip() or DEFAULT_MAX_AGE),
        "trust_mfa": wanted.trust_mfa,
        "vouch_clients": sorted({client_id.strip() for client_id in wanted.vouch_clients} - {""}),
        "vouch_resources": inputs.resource_keys(wanted.vouch_resources),
        "allow_private": wanted.allow_private,
        "pass_claims": sorted({name.strip() for line in wanted.pass_claims for name in line.split(",")} - {""}),
        "scim_claim": wanted.scim_claim.strip(),
    }


def _issuer(wanted: NewProvider, preset: str) -> str:
    typed = wanted.issuer.strip().removesuffix("/.well-known/openid-configuration")
    template = PRESETS[preset].issuer
    needs_filling_in = "{}" in template
    if not typed and needs_filling_in:
        raise InputError("give the provider's issuer: its URL, or else an Entra tenant id or an Okta host")
    is_whole_issuer = "://" in typed or (typed and not needs_filling_in)
    issuer = typed if is_whole_issuer else template.format(typed.lower())
    inputs.check_url("the issuer", issuer, wanted.allow_private)
    if re.search("/(common|organizations|consumers|9188040d-6c67-4c5b-b112-36a304b66dad)/v2", issuer, re.IGNORECASE):
        raise InputError("that issuer stands for every Microsoft account; give your own tenant's id")
    return issuer if preset == "oidc" else issuer.rstrip("/")


def _preset(wanted: NewProvider, name: str) -> str:
    """A well-known issuer gets its preset whatever was chosen, since the preset holds checks that it needs."""
    known = {"accounts.google.com": "google", "github.com": "github", "login.microsoftonline.com": "entra"}
    host = wanted.issuer.strip().lower().partition("://")[2].partition("/")[0]
    return known.get(host) or wanted.preset or (name if name in PRESETS else "oidc")


def _domain(typed: str) -> str:
    try:
        return urls.parse_host(urls.to_ascii(typed.strip().removeprefix("@")))
    except InputError:
        raise InputError(f"{typed!r} is not a domain; write one such as example.com, with no wildcard") from None


def parse_max_age(typed: str) -> int:
    seconds = text.parse_duration(typed)
    if not 60 <= seconds <= 365 * 86400:
        raise InputError("the maximum age must be from a minute to a year; write it with a unit, as in 7d")
    return seconds
