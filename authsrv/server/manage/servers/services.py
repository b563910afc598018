"""Services: the third parties that tools call for their users."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from authsrv.outbound import survey
from authsrv.protocol import secret, text, urls
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.oauth import scopes
from authsrv.server.connections import oauth, registration
from authsrv.server.connections.presets import PRESETS
from authsrv.server.core.db import versions
from authsrv.server.core.db.models import Connection, ConnectionLink, RedirectState, Resource, Service
from authsrv.server.core.protections import PROTECTS
from authsrv.server.core.records import differences
from authsrv.server.manage.base import client_secrets, inputs, listing, standard_actions
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import (
    RESOURCES,
    STRICT,
    AllowPrivate,
    ByName,
    Flag,
    Form,
    ask,
    hidden_text,
    target,
)
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import View
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.servers import mcp_services
from authsrv.server.manage.servers.upstream_settings import AcceptIssuer, AssumePkce
from authsrv.server.resources import stored as stored_upstreams

_URLS = ("issuer", "authorize_url", "token_url", "revoke_url")
_WHO_GETS_SECRETS = {"api_key", "issuer", "token_url", "revoke_url", "client_id", "mcp", "always_register"}
_DISCOVERY_DEPENDS_ON = {"allow_private", "accept_issuer", "unsafe_assume_pkce"}
_OUR_PARAMS = re.compile(
    "client_(id|secret)|code_challenge.*|nonce|re(direct_uri|quest.*|source|sponse_.*)|scope|state"
)
_OAUTH = Form(not_for=("api-key",))
_RARE_OAUTH = Form(rare=True, not_for=("api-key",))
_NO_PRESET = Form(not_for=("api-key", "github", "google", "microsoft", "slack", "atlassian", "mcp"))


def _parse_param_flags(items: list[str]) -> dict[str, str]:
    return {name: values[-1] for name, values in inputs.parse_pairs("--param", items).items()}


@dataclass(frozen=True, config=STRICT)
class NewService:
    name: Annotated[str, ask("Name", "Short, such as github. Tools ask for it by this.")]
    resources: Annotated[Sequence[str], ask("The resources that may use it"), Flag("--resource"), RESOURCES] = ()
    label: Annotated[str, ask("Label", "What users see.")] = ""
    api_key: Annotated[
        bool, ask("Users paste an API key", "In place of OAuth."), Form(first=True, not_for=("mcp",))
    ] = False
    instructions: Annotated[str, ask("Instructions", "Where users find their key."), Form(not_for=("no-api-key",))] = ""
    preset: Annotated[
        Literal["", "oauth", "github", "google", "microsoft", "slack", "atlassian"],
        ask("OAuth preset", "By the name, if empty."),
        Form(first=True, not_for=("api-key", "mcp")),
    ] = ""
    client_id: Annotated[
        str, ask("Client id", "Of the app that you registered there. Most MCP servers need none."), _OAUTH
    ] = ""
    client_secret: Annotated[
        str,
        hidden_text("Client secret", "Empty keeps the present one, unless an endpoint or the client id changes."),
        _OAUTH,
    ] = ""
    scopes: Annotated[
        Sequence[str], ask("Scopes", "Always asked for. A tool can ask for more."), Flag("--scope"), _OAUTH
    ] = ()
    tenant: Annotated[
        str,
        ask("Microsoft tenant", "Its id, for an app of one tenant."),
        Form(not_for=("api-key", "oauth", "github", "google", "slack", "atlassian", "mcp")),
    ] = ""
    issuer: Annotated[str, ask("Issuer", "With no preset, to discover its endpoints."), _NO_PRESET] = ""
    authorize_url: Annotated[str, ask("Or its authorization endpoint"), _NO_PRESET] = ""
    token_url: Annotated[str, ask("And its token endpoint"), _NO_PRESET] = ""
    revoke_url: Annotated[str, ask("Its revocation endpoint"), _NO_PRESET] = ""
    secret_in_body: Annotated[
        bool, ask("Send the secret in the body", "If it does not take HTTP Basic."), _RARE_OAUTH
    ] = False
    allow_private: Annotated[AllowPrivate, _RARE_OAUTH] = False
    mcp: Annotated[
        str,
        ask("URL of an MCP server", "If the service is one, and has its own OAuth. The rest is then discovered."),
        Flag(metavar="URL"),
        Form(first=True, not_for=("api-key",)),
        PROTECTS,
    ] = ""
    always_register: Annotated[
        bool,
        ask("Always register at that MCP server", "For one that cannot fetch our client metadata document."),
        _RARE_OAUTH,
        PROTECTS,  # Users' credentials hang on the registration.
    ] = False
    accept_issuer: Annotated[AcceptIssuer, _RARE_OAUTH] = ""
    unsafe_assume_pkce: Annotated[AssumePkce, _RARE_OAUTH] = False
    params: Annotated[
        Mapping[str, str],
        ask("More parameters for its sign-in page", "Such as: access_type = offline"),
        Flag("--param", "A parameter to add to each authorization request.", "NAME=VALUE", _parse_param_flags),
        _RARE_OAUTH,
    ] = field(default_factory=dict)


@dataclass(frozen=True, config=STRICT)
class ServerAcceptance(ByName):
    server: Annotated[str, target("Authorization server"), Flag(help="As `service list` shows it under new_server.")]


class ServiceView(View):
    name: str
    label: str
    api_key: bool
    preset: str
    issuer: str
    token_url: str
    client_id: str
    scopes: list[str]
    resources: list[str]
    allow_private: bool
    mcp: str
    authorization_server: str
    identified_by: str = Field(description="For an MCP server: client id, document or registration.")
    new_server: str = Field(description="An authorization server that waits for `accept`.")


KIND = Kind(
    "services",
    "Third parties that tools call with each user's own credential.",
    listing.of_table(
        ServiceView, Service.name, Service.label, when_empty="None yet. Add one with `authsrv service add`."
    ),
)


def _endpoints(wanted: NewService, preset: str) -> dict[str, str]:
    found = {name: getattr(wanted, name).strip() for name in _URLS}
    if wanted.mcp:
        _check_mcp(wanted, has_endpoints=any(found.values()))
        return found
    if wanted.always_register:
        raise InputError("only a service that is an MCP server (--mcp) can be registered at")
    if wanted.accept_issuer.strip() or wanted.unsafe_assume_pkce:
        raise InputError("accept_issuer and unsafe_assume_pkce are only for a service that is an MCP server (--mcp)")
    if wanted.api_key:
        of_oauth = (wanted.client_id.strip(), wanted.client_secret.strip(), wanted.scopes, wanted.params)
        if any(found.values()) or any(of_oauth):
            raise InputError("a service that takes an API key has no endpoints, client or scopes")
        return found
    tenant = wanted.tenant.strip().lower()
    if tenant and (preset != "microsoft" or found["token_url"] or not re.fullmatch("[a-z0-9][a-z0-9.-]*", tenant)):
        raise InputError("a tenant is an id or a domain, and goes only with the microsoft preset's own endpoints")
    found["issuer"] = re.sub("/.well-known/(openid-configuration|oauth-authorization-server)$", "", found["issuer"])
    if not found["issuer"] and not found["token_url"]:
        known = {name: getattr(PRESETS[preset], name).replace("{tenant}", tenant or "common") for name in _URLS[1:]}
        found |= {name: found[name] or url for name, url in known.items()}
    has_both_endpoints = found["token_url"] and found["authorize_url"]
    can_discover_them = found["issuer"] and not found["token_url"]
    if not has_both_endpoints and not can_discover_them:
        raise InputError(
            "say that it takes an API key; or give its MCP URL, a preset, its issuer, or both of its endpoints"
        )
    if not wanted.client_id.strip():
        raise InputError("give the client id of the app that you registered at the service")
    for name, url in found.items():
        if url:
            inputs.check_url(
                f"the {name.replace('_url', ' URL')}", url.replace("{client_id}", "id"), wanted.allow_private
            )
    return found


def _check_mcp(wanted: NewService, *, has_endpoints: bool) -> None:
    if has_endpoints or wanted.api_key or wanted.tenant.strip() or wanted.preset not in ("", "oauth"):
        raise InputError("an MCP server's endpoints are discovered, so give no issuer, endpoint, preset or API key")
    if wanted.client_id.strip() and wanted.always_register:
        raise InputError("give a client id or have authsrv register, but not both")
    if wanted.client_secret.strip() and not wanted.client_id.strip():
        raise InputError("give the client id that goes with the secret")


def _columns(wanted: NewService) -> dict[str, Any]:
    name = inputs.check_name("a service", wanted.name)
    preset_by_name = name if name in PRESETS else "oauth"
    preset = "oauth" if wanted.api_key or wanted.mcp else wanted.preset or preset_by_name
    if not wanted.resources:
        raise InputError("name the resources that may use the service")
    return _endpoints(wanted, preset) | {
        "name": name,
        "label": text.clean(wanted.label, 40)
        or PRESETS[preset].label
        or PRESETS[preset_by_name].label
        or name.capitalize(),
        "api_key": wanted.api_key,
        "instructions": text.clean(wanted.instructions, 1000),
        "preset": preset,
        "client_id": wanted.client_id.strip(),
        "scopes": [scopes.check_syntax(scope) for scope in scopes.split_typed(wanted.scopes)],
        "resources": inputs.resource_keys(wanted.resources),
        "secret_in_body": wanted.secret_in_body,
        "allow_private": wanted.allow_private,
        "mcp": inputs.check_url("the MCP server's URL", wanted.mcp, wanted.allow_private) if wanted.mcp else "",
        "always_register": wanted.always_register,
        "accept_issuer": text.clean(wanted.accept_issuer, 500),
        "unsafe_assume_pkce": wanted.unsafe_assume_pkce,
        "params": _check_params(wanted.params),
    }


def _check_params(typed: Mapping[str, str]) -> dict[str, str]:
    params = {name.strip(): text.clean(value, 500) for name, value in typed.items()}
    for name in params:
        if not re.fullmatch(r"[\w.:-]{1,60}", name, re.ASCII) or _OUR_PARAMS.fullmatch(name.lower()):
            raise InputError(f"{text.clean(name, 60)!r} cannot be added: authsrv sets it itself, or it is not a name")
    return params


def as_input(service: Service) -> NewService:
    """The stored settings, without the secret. A tenant has become part of the endpoints."""
    stored = {name: getattr(service, name) for name in NewService.__annotations__ if hasattr(service, name)}
    return NewService(**stored)


def _find(db: Session, name: str) -> Service | None:
    return db.scalar(select(Service).where(Service.name == name.strip().lower()).with_for_update())


def forget_links(op: Operation, service: Service) -> None:
    """End every attempt to connect that is under way."""
    versions.outdate(op.db, Service, Service.id == service.id)
    op.db.execute(delete(RedirectState).where(RedirectState.destination == service.id))
    op.db.execute(delete(ConnectionLink).where(ConnectionLink.service_id == service.id))


def disconnect_all(op: Operation, service: Service) -> None:
    forget_links(op, service)
    deleted = op.db.scalars(
        delete(Connection).where(Connection.service_id == service.id).returning(Connection.id)
    ).all()
    if deleted:
        users = text.count(len(deleted), "user")
        op.notes.append(f"That forgets the credentials of {users}, without revoking them at {service.label}.")


def put(op: Operation, wanted: NewService) -> Service:
    stored = _find(op.db, wanted.name)
    mcp = wanted.mcp.strip()
    columns = _columns(replace(wanted, mcp=mcp and survey.parse_target(mcp)))
    service = stored or Service(id=secret.new_id())
    before = as_input(stored) if stored else None
    changed = op.set_fields(service, columns)
    redirected = stored is not None and not _WHO_GETS_SECRETS.isdisjoint(changed)
    if redirected:
        # Otherwise whoever can change the service could have users' tokens sent elsewhere.
        disconnect_all(op, service)
    hidden = client_secrets.store(op, service, wanted.client_secret, oauth.secret_place(service), redirected=redirected)
    if stored and (hidden or changed):  # It may have been our settings that the service refused.
        op.db.execute(update(Connection).where(Connection.service_id == service.id).values(times_refused=0))
    if "mcp" in changed:
        mcp_services.forget(service)
    if service.mcp and (stored is None or redirected or not _DISCOVERY_DEPENDS_ON.isdisjoint(changed)):
        mcp_services.set_up(op, service, needs_identity=stored is None or redirected)
    difference = differences.between("service", service.name, before, as_input(service), hidden)
    op.changed("service.change" if stored else "service.add", service.name, difference, **changed)
    op.db.add(service)
    if changed:
        _tell_upstreams(op, service)
    if service.client_id and service.secret_encrypted is None and not hidden:
        op.notes.append(f"{service.label} has no client secret. Most services need one.")
    return service


def is_at(service: Service, url: str) -> bool:
    """Whether it is the MCP server at this URL."""
    return bool(service.mcp) and urls.resource_key(service.mcp) == urls.resource_key(url)


def _tell_upstreams(op: Operation, service: Service) -> None:
    """A stored upstream is sent each user's credential at the service that names it."""
    if stored_upstreams.were_ever_stored(op.db):
        stored_upstreams.mark_changed(op.db)
    for resource in op.db.scalars(select(Resource).where(Resource.upstream != "", Resource.key.in_(service.resources))):
        op.last_steps["service of", resource.id] = partial(check_upstream, op.db, resource)


def check_upstream(db: Session, resource: Resource) -> None:
    naming = stored_upstreams.services_of(db, resource)
    if len(naming) > 1:
        names = " and ".join(service.name for service in naming)
        raise InputError(f"{resource.short_name} is sent one credential, so {names} cannot both name it")
    if naming and naming[0].mcp and not is_at(naming[0], resource.upstream):
        raise InputError(
            f"the tokens of {naming[0].name} are for {naming[0].mcp}, and {resource.short_name} would send them to "
            f"{resource.upstream}"
        )


def _require(db: Session, name: str) -> Service:
    service = _find(db, name)
    if service is None:
        raise NotFoundError(f"there is no service {text.clean(name, 60)!r}")
    return service


def remove(op: Operation, name: str) -> None:
    """Remove a service, and forget its users' connections."""
    service = _require(op.db, name)
    disconnect_all(op, service)
    op.changed("service.remove", service.name, differences.between("service", service.name, as_input(service), None))
    op.db.delete(service)
    _tell_upstreams(op, service)


def _prune(op: Operation, name: str) -> None:
    """A file need not list the service that one of its upstreams has made for itself."""
    service = _find(op.db, name)
    if service is None:
        return
    if op.db.scalar(select(Resource.id).where(Resource.upstream != "", Resource.key.in_(service.resources)).limit(1)):
        op.notes.append(f"The service {name} is kept, since a served resource signs in by it.")
    else:
        remove(op, name)


def _prune_last(op: Operation, service: Service) -> None:
    """After the resources have been pruned."""
    op.last_steps["prune service", service.id] = partial(_prune, op, service.name)


def _addresses(issuer: str, service: Service) -> dict[str, str]:
    if service.api_key:
        return {}
    addresses = {"redirect_uri": registration.redirect_uri(issuer, service.name)}
    if service.identified_by == "document":
        addresses["client_id"] = registration.document_url(issuer, service.name)
    return addresses


standard_actions.declare(
    KIND,
    table="service",
    noun="service",
    model=Service,
    settings=NewService,
    as_input=as_input,
    put=put,
    remove=remove,
    addresses=_addresses,
    prune=_prune_last,
)


@KIND.action("accept", "Accept the new authorization server", arguments=("name", "server"))
def accept(op: Operation, given: ServerAcceptance) -> Outcome:
    """Accept the new authorization server that an MCP server names. Its users must all connect again."""
    service = _require(op.db, given.name)
    server = given.server.strip()
    if not service.mcp or not server or server == service.authorization_server:
        raise InputError(f"{service.label} has named no new authorization server")
    before = {"authorization_server": service.authorization_server}
    disconnect_all(op, service)
    if service.secret_encrypted:
        service.secret_encrypted = None
        op.notes.append(
            "The client secret is erased, and never sent there. Give the new one with `authsrv service set`."
        )
    if not op.invocation.is_dry_run:  # A preview sends nothing there either.
        mcp_services.set_up(op, service, needs_identity=True, accepting=server)
    difference = differences.between("service", service.name, before, {"authorization_server": server})
    op.changed("service.accept", service.name, difference)
    return Outcome(f"Accepting {text.clean(server)} for {service.label}")
