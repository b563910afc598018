"""Managing identity providers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy import and_, delete, func, or_, select, update
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.access.reconcile import reconcile
from authsrv.accounts import users
from authsrv.core.db.models import BrowserSession, Grant, Identity, PendingRequest, Provider, Resource, User
from authsrv.core.keys import Keys
from authsrv.core.records import events
from authsrv.federation import identities, providers
from authsrv.federation.presets import PRESETS
from authsrv.federation.profile import group_name
from authsrv.manage import inputs
from authsrv.manage.effects import Effect
from authsrv.manage.inputs import STRICT, ask, hidden_text
from authsrv.manage.users import disable
from authsrv.protocol import scopes, secret, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.grant_types import Kind

MAX_PROVIDERS = 20


@dataclass(frozen=True, config=STRICT)
class NewProvider:
    name: Annotated[str, ask("Name", "Short, such as google. It is part of the redirect URI.")]
    client_id: Annotated[str, ask("Client id", "Of the app that you registered there.")]
    client_secret: Annotated[str, hidden_text("Client secret", "Leave it empty to keep the present one.")] = ""
    preset: Annotated[
        Literal["", "oidc", "google", "entra", "okta", "keycloak", "github"], ask("Preset", "By the name, if empty.")
    ] = ""
    issuer: Annotated[
        str, ask("Issuer", "Its URL, an Entra tenant id or an Okta host. Empty for Google and GitHub.")
    ] = ""
    label: Annotated[str, ask("Label", "For the button on the sign-in page.")] = ""
    join_domains: Annotated[Sequence[str], ask("Who may join: verified addresses at these domains")] = ()
    join_groups: Annotated[
        Sequence[str],
        ask("Or members of these groups there", "For GitHub, ORG or ORG/TEAM. With neither, only invited users."),
    ] = ()
    join_everyone: Annotated[bool, ask("Or everyone who can sign in there")] = False
    group_map: Annotated[Mapping[str, Sequence[str]], ask("Groups", "Theirs, then ours: Engineering = eng, staff")] = (
        field(default_factory=dict)
    )
    admin_groups: Annotated[Sequence[str], ask("Groups there whose members are admins here")] = ()
    max_age: Annotated[
        inputs.Span, ask("Maximum age of a sign-in", "Someone removed there keeps access no longer than this.")
    ] = "7d"
    trust_mfa: Annotated[bool, ask("Accept its second factor as ours", "When its ID token's amr claim has mfa.")] = (
        False
    )
    vouch_clients: Annotated[
        Sequence[str], ask("Accept its ID-JAGs for these client ids", "For enterprise-managed authorization.")
    ] = ()
    vouch_resources: Annotated[Sequence[str], ask("And for these resources")] = ()
    groups_claim: Annotated[str, ask("The claim that lists groups")] = "groups"
    scopes: Annotated[Sequence[str], ask("Scopes", "The preset's if empty.")] = ()
    api_url: Annotated[str, ask("API URL", "Only for GitHub Enterprise or a national Microsoft cloud.")] = ""
    allow_private: Annotated[bool, ask("It is on a private network", "Also allows plain http.")] = False


def _issuer(wanted: NewProvider, preset: str) -> str:
    typed, pattern = wanted.issuer.strip().removesuffix("/.well-known/openid-configuration"), PRESETS[preset].issuer
    if not typed and "{}" in pattern:
        raise InputError("give the provider's issuer: its URL, or else an Entra tenant id or an Okta host")
    issuer = typed if "://" in typed or (typed and "{}" not in pattern) else pattern.format(typed.lower())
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


def check(wanted: NewProvider) -> dict[str, Any]:
    """The columns that it sets."""
    name = inputs.check_name("an identity provider", wanted.name)
    kind = _preset(wanted, name)
    preset, issuer = PRESETS[kind], _issuer(wanted, kind)
    if wanted.join_everyone and preset.open_to_all:
        raise InputError(f"anyone can have a {preset.label} account; name the domains or groups that may join")
    if kind == "google" and (wanted.join_groups or wanted.group_map or wanted.admin_groups):
        raise InputError("Google does not say which groups a user is in; admit users by their domain")
    if bool(wanted.vouch_clients) != bool(wanted.vouch_resources):
        raise InputError("name both the clients and the resources that the provider may vouch for")
    if not wanted.client_id.strip():
        raise InputError("give the client id of the app that you registered at the provider")
    enterprise = f"{issuer}/api/v3" if kind == "github" and issuer != preset.issuer else ""
    api_url = wanted.api_url.strip().rstrip("/") or enterprise or preset.api_url
    max_age = text.parse_duration(wanted.max_age)
    if not 60 <= max_age <= 365 * 86400:
        raise InputError("the maximum age must be from a minute to a year; write it with a unit, as in 7d")

    def theirs(names: Sequence[str]) -> list[str]:
        return sorted({group_name(kind, one) for one in names} - {""})

    asked = scopes.typed(wanted.scopes) or list(preset.scopes)
    return {
        "name": name,
        "label": text.clean(wanted.label, 40) or preset.label or name.capitalize(),
        "preset": kind,
        "issuer": issuer,
        "api_url": api_url and inputs.check_url("the API URL", api_url, wanted.allow_private),
        "client_id": wanted.client_id.strip(),
        "scopes": asked if kind == "github" or scopes.OPENID in asked else [scopes.OPENID, *asked],
        "groups_claim": wanted.groups_claim.strip() or "groups",
        "join_domains": sorted({_domain(one) for one in " ".join(wanted.join_domains).replace(",", " ").split()}),
        "join_groups": theirs(wanted.join_groups),
        "join_everyone": wanted.join_everyone,
        "group_map": {group_name(kind, name): users.check_groups(ours) for name, ours in wanted.group_map.items()},
        "admin_groups": theirs(wanted.admin_groups),
        "max_age": max_age,
        "trust_mfa": wanted.trust_mfa,
        "vouch_clients": sorted({one.strip() for one in wanted.vouch_clients} - {""}),
        "vouch_resources": inputs.resource_keys(wanted.vouch_resources),
        "allow_private": wanted.allow_private,
    }


def as_wanted(provider: Provider) -> NewProvider:
    """Without the secret."""
    stored = {one.name: getattr(provider, one.name) for one in fields(NewProvider) if one.name != "client_secret"}
    stored["max_age"] = text.duration(provider.max_age)
    return NewProvider(**stored)


def put(db: Session, actor: str, vault: Keys, wanted: NewProvider) -> Effect:
    columns, provider = check(wanted), providers.find(db, wanted.name)
    if provider is None:
        if (db.scalar(select(func.count()).select_from(Provider)) or 0) >= MAX_PROVIDERS:
            raise InputError(f"there may be at most {MAX_PROVIDERS} identity providers")
        provider = Provider(id=secret.new_id())
    changed = {name: value for name, value in columns.items() if getattr(provider, name) != value}
    linked = identities.of_provider(db, provider)
    if linked and ("issuer" in changed or "preset" in changed):
        raise InputError("users are known by this provider's issuer, so it cannot change; add another provider")
    if twin := db.scalar(select(Provider.name).where(Provider.issuer == changed.get("issuer", ""))):
        raise InputError(f"the identity provider {twin} already has that issuer")
    if "issuer" in changed:
        provider.secret_encrypted = None  # Else whoever can change the issuer could have the secret sent to them.
    if wanted.client_secret.strip():
        provider.secret_encrypted = vault.encrypt(wanted.client_secret.strip().encode(), f"provider {provider.id}")
    if changed or wanted.client_secret.strip():
        events.audit(db, actor, "provider.change" if provider.name else "provider.add", columns["name"], **changed)
    for name, value in changed.items():
        setattr(provider, name, value)
    db.add(provider)
    effect = _enforce(db, actor, provider, linked) if linked and changed else Effect()
    if not (provider.join_domains or provider.join_groups or provider.join_everyone):
        effect.notes.append(f"Nobody may join by {provider.label}. Users whom you invite can link it.")
    return effect


def _enforce(db: Session, actor: str, provider: Provider, linked: Sequence[Identity]) -> Effect:
    """Narrower rules hold at once. Wider ones hold from each user's next sign-in."""
    vouched = and_(
        Grant.client_id.in_(provider.vouch_clients), Grant.resource.has(Resource.key.in_(provider.vouch_resources))
    )
    its_word = (Grant.kind == Kind.ID_JAG, Grant.provider_id == provider.id)
    effect = Effect.of(
        revocation.revoke_grants(db, actor, "its provider may no longer vouch for it", *its_word, ~vouched)
    )
    for identity in linked:
        if identity.confirmed_at:
            effect.add(identities.apply(db, actor, identity))
    db.flush()
    db.execute(delete(PendingRequest).where(PendingRequest.provider_id == provider.id))
    for model in (BrowserSession, Grant):
        theirs, latest = update(model).where(model.provider_id == provider.id), model.signed_in_at + provider.max_age
        # A personal token may outlast its sign-in only while the provider must keep confirming its user.
        unwatched = Grant.user.has(User.confirmed_until.is_(None))
        shortened = [or_(Grant.kind != Kind.PERSONAL, unwatched)] if model is Grant else []
        db.execute(theirs.where(model.ends_at > model.created_at + provider.max_age, *shortened).values(ends_at=latest))
        if not provider.trust_mfa:
            db.execute(theirs.where(model.methods == "fed mfa").values(methods="fed"))
    cut = reconcile(db, actor, Grant.user_id.in_(select(Identity.user_id).where(Identity.provider_id == provider.id)))
    effect.add(Effect.of(cut.ended, cut.narrowed))
    return effect


def remove(db: Session, actor: str, name: str) -> Effect:
    provider, effect, joined = providers.named(db, name), Effect(), 0
    for identity in identities.of_provider(db, provider):
        if identity.anchors and not identity.user.disabled:  # Else a passkey would keep them in for good.
            effect.add(disable(db, actor, identity.user.name))
            joined += 1
        effect.add(identities.unlink(db, actor, identity))
    if joined:
        effect.notes.append(
            f"That disables the {text.count(joined, 'user')} who came in by it. You can enable and recover them."
        )
    events.audit(db, actor, "provider.remove", provider.name)
    db.delete(provider)
    return effect
