"""Identity providers."""

from dataclasses import fields, replace
from typing import Any

from sqlalchemy import delete, func, or_, select, update
from sqlalchemy.orm import Session

from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError
from authsrv.server.access import grant_kinds
from authsrv.server.core.db.locks import hold_off_new_grants
from authsrv.server.core.db.models import (
    BrowserSession,
    Grant,
    Identity,
    PendingRequest,
    Provider,
    ScimGroup,
    ScimToken,
    User,
)
from authsrv.server.core.records import differences
from authsrv.server.federation import bulk_access, identities, profile, providers
from authsrv.server.manage.base import client_secrets, inputs, listing, standard_actions
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import View, read_from
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people import groups, own_login, provisioning
from authsrv.server.manage.people.provider_settings import NewProvider, as_columns, as_input, parse_max_age
from authsrv.server.manage.people.users import disable

MAX_PROVIDERS = 20


class ProviderView(View):
    name: str
    label: str
    preset: str
    issuer: str
    client_id: str
    join_domains: list[str]
    join_groups: list[str]
    join_everyone: bool
    group_map: dict[str, list[str]]
    admin_groups: list[str]
    max_age: int
    trust_mfa: bool
    vouch_clients: list[str]
    vouch_resources: list[str]
    allow_private: bool
    pass_claims: list[str]
    scim_claim: str
    app: str = read_from("login_url")


KIND = Kind(
    "providers",
    "Identity providers that users sign in with.",
    listing.of_table(
        ProviderView, Provider.name, Provider.issuer, when_empty="None yet. Add one with `authsrv provider add`."
    ),
    has_page=True,
)


def put(op: Operation, wanted: NewProvider) -> Provider:
    db = op.db
    provider = providers.find(db, wanted.name)
    is_new = provider is None
    if is_new and (db.scalar(select(func.count()).select_from(Provider)) or 0) >= MAX_PROVIDERS:
        raise InputError(f"there may be at most {MAX_PROVIDERS} identity providers")
    if wanted.app or (provider and provider.login_url):
        return _put_app(op, wanted, provider)
    columns = as_columns(wanted)
    if provider is None:
        provider = Provider(id=secret.new_id())
    _check_issuer_change(db, provider, columns)
    settings_before = None if is_new else as_input(provider)
    before = Provider(**{name: getattr(provider, name) for name in columns})  # A copy, which is never stored.
    changed = op.set_fields(provider, columns)
    place = f"provider {provider.id}"
    # GitHub's endpoints are fixed, while those of every other preset come from the issuer's discovery document.
    redirected = "issuer" in changed or ("preset" in changed and "github" in (before.preset, provider.preset))
    hidden = client_secrets.store(op, provider, wanted.client_secret, place, redirected=redirected)
    difference = differences.between("provider", provider.name, settings_before, as_input(provider), hidden)
    op.changed("provider.add" if is_new else "provider.change", provider.name, difference, **changed)
    if "group_map" in changed or "admin_groups" in changed:
        _note_unknown_groups(op, provider)
    db.add(provider)
    if changed and not is_new:
        _apply_changed_rules(op, before, provider)
        _limit_earlier_sign_ins(op, provider)
    if "scim_claim" in changed:
        db.execute(update(Identity).where(Identity.provider_id == provider.id).values(external_id=None))
    _note_who_cannot_join(op, provider)
    return provider


def _put_app(op: Operation, wanted: NewProvider, provider: Provider | None) -> Provider:
    if provider and bool(provider.login_url) != bool(wanted.app):
        raise InputError("a provider cannot become an app with its own login, or stop being one; add another")
    for setting in fields(NewProvider):
        value = getattr(wanted, setting.name)
        if value and value != setting.default and setting.name not in ("name", "label", "max_age", "app"):
            raise InputError(f"an app with its own login takes no {setting.name.replace('_', ' ')}")
    name = inputs.check_name("an identity provider", wanted.name)
    before = as_input(provider) if provider else None
    provider = provider or _new_app(name)
    columns = {
        "label": text.clean(wanted.label, 40) or name.capitalize(),
        "login_url": own_login.check_login_url(wanted.app),
        "max_age": parse_max_age(wanted.max_age) if wanted.max_age.strip() else 0,
    }
    changed = op.set_fields(provider, columns)
    hidden = {} if before else own_login.new_secret(op, provider)
    difference = differences.between("provider", name, before, as_input(provider), hidden)
    op.changed("provider.change" if before else "provider.add", name, difference, **changed)
    op.db.add(provider)
    if before is None:
        op.notes.append(
            "Give the app its secret, which is shown once. "
            f"Then register its MCP server: `authsrv resource add URL --sign-in {name}`."
        )
    elif "max_age" in changed:
        own_login.apply_max_age(op, provider)
    return provider


def _new_app(name: str) -> Provider:
    """The columns that are for other providers are empty. The issuer is only there to be unique."""
    provider = Provider(id=secret.new_id(), name=name, preset=own_login.PRESET, issuer=f"{own_login.PRESET}:{name}")
    for column in ("api_url", "client_id", "groups_claim"):
        setattr(provider, column, "")
    for column in ("join_everyone", "trust_mfa", "allow_private"):
        setattr(provider, column, False)
    for column in ("scopes", "join_domains", "join_groups", "admin_groups", "vouch_clients", "vouch_resources"):
        setattr(provider, column, [])
    provider.group_map = {}
    return provider


def _note_unknown_groups(op: Operation, provider: Provider) -> None:
    mapped_to = [name for names in provider.group_map.values() for name in names]
    groups.note_unknown(op, mapped_to, outcome=" yet, so it is made when it gets its first member")
    if op.db.get(ScimToken, provider.id):
        theirs = [*provider.group_map, *provider.admin_groups]
        groups.note_unknown(op, [name for name in theirs if name.startswith(f"{provider.name}/")])


def _apply_changed_rules(op: Operation, before: Provider, provider: Provider) -> None:
    admins = select(User.name).where(User.role == "admin")
    admins_before = set(op.db.scalars(admins))
    bulk_access.apply_changed_rules(op.change, before, provider)
    admins_after = set(op.db.scalars(admins))
    if promoted := admins_after - admins_before:
        op.notes.append(f"This gives the admin role to {text.clean(', '.join(sorted(promoted)), 300)}.")
    if demoted := admins_before - admins_after:
        op.notes.append(f"This takes the admin role from {text.clean(', '.join(sorted(demoted)), 300)}.")


def _note_who_cannot_join(op: Operation, provider: Provider) -> None:
    uses_scim = op.db.get(ScimToken, provider.id) is not None
    if provider.join_everyone or uses_scim:
        return
    if not provider.join_domains and not provider.join_groups:
        who_can = "Users whom you invite can link it, and those whom it provisions by SCIM get in."
        op.notes.append(f"Nobody may join by {provider.label}. {who_can}")
    if provider.vouch_clients:
        op.notes.append(profile.ADMITTING_ASSERTIONS)


def _check_issuer_change(db: Session, provider: Provider, columns: dict[str, Any]) -> None:
    if columns["issuer"] == provider.issuer and columns["preset"] == provider.preset:
        return
    if db.scalar(select(Identity.id).where(Identity.provider_id == provider.id).limit(1)):
        raise InputError("users are known by this provider's issuer, so it cannot change; add another provider")
    other = providers.with_issuer(db, columns["issuer"])
    if other and other.id != provider.id:
        raise InputError(f"the identity provider {other.name} already has that issuer")


def _limit_earlier_sign_ins(op: Operation, provider: Provider) -> None:
    """Hold the sessions and grants that came from this provider to its present maximum age and second-factor trust."""
    hold_off_new_grants(op.db)  # Consent takes this lock before it locks a pending request.
    op.db.execute(delete(PendingRequest).where(PendingRequest.provider_id == provider.id))
    its_sessions = update(BrowserSession).where(BrowserSession.provider_id == provider.id)
    its_grants = Grant.provider_id == provider.id

    too_long = its_sessions.where(BrowserSession.ends_at > BrowserSession.created_at + provider.max_age)
    op.db.execute(too_long.values(ends_at=BrowserSession.signed_in_at + provider.max_age))
    # A personal access token may outlast its sign-in, but only while the provider has to keep confirming its user.
    bound_by_sign_in = or_(
        Grant.kind != grant_kinds.PERSONAL_TOKEN.name, Grant.user.has(User.confirmed_until.is_(None))
    )
    op.change.update_grants(
        {"ends_at": Grant.signed_in_at + provider.max_age},
        its_grants,
        bound_by_sign_in,
        Grant.ends_at > Grant.created_at + provider.max_age,
    )
    if not provider.trust_mfa:
        op.db.execute(its_sessions.where(BrowserSession.methods == "fed mfa").values(methods="fed"))
        op.change.update_grants({"methods": "fed"}, its_grants, Grant.methods == "fed mfa")


def remove(op: Operation, name: str) -> None:
    """Remove an identity provider, and end what rests on it."""
    provider = providers.require_any(op.db, name)
    if provider.login_url:
        own_login.remove_users(op, provider)
    for group in op.db.scalars(select(ScimGroup.group_name).where(ScimGroup.provider_id == provider.id)).all():
        groups.note_widening(op, group)
    disabled = 0
    for identity in identities.of_provider(op.db, provider):
        if identity.anchors and not identity.user.disabled:  # Otherwise a passkey would keep them in for good.
            disable(op, identity.user.name, name_others=False)
            disabled += 1
        identities.unlink(op.change, identity)
    if disabled:
        op.notes.append(
            f"That disables the {text.count(disabled, 'user')} who came in by it. You can enable and recover them."
        )
    op.changed(
        "provider.remove", provider.name, differences.between("provider", provider.name, as_input(provider), None)
    )
    op.db.delete(provider)


def _addresses(issuer: str, provider: Provider) -> dict[str, str]:
    if provider.login_url:
        return {"complete_url": f"{issuer}/providers/{provider.name}/complete"}
    return {
        "redirect_uri": profile.redirect_uri(issuer, provider.name),
        "backchannel_logout_uri": profile.logout_uri(issuer, provider.name),
    }


standard_actions.declare(
    KIND,
    table="provider",
    noun="identity provider",
    model=Provider,
    settings=NewProvider,
    as_input=as_input,
    put=put,
    remove=remove,
    addresses=_addresses,
)
provisioning.declare(KIND)
KIND.action("rotate-secret", "Replace the app's secret")(own_login.rotate_secret)


def _put_from_file(op: Operation, wanted: NewProvider, stored: Provider | None) -> Provider:
    provider = put(op, wanted)
    if "secret" in op.secrets:  # A file may add several.
        op.secrets[f"providers/{provider.name}"] = op.secrets.pop("secret")
    return provider


def _prune(op: Operation, provider: Provider) -> None:
    if provider.login_url:
        raise InputError(
            f"pruning the app {provider.name} would delete all of its users; list it in the file, "
            f"or run `authsrv provider remove {provider.name}`"
        )
    remove(op, provider.name)


KIND.section = KIND.section and replace(KIND.section, put=_put_from_file, remove=_prune)
