"""Managing services."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.connections import oauth
from authsrv.connections.presets import PRESETS
from authsrv.core.db.models import Connection, ConnectionLink, Service
from authsrv.core.keys import Keys
from authsrv.core.records import events
from authsrv.manage import inputs
from authsrv.manage.effects import Effect
from authsrv.manage.inputs import STRICT, ask, hidden_text
from authsrv.protocol import scopes, secret, text
from authsrv.protocol.errors import InputError, NotFoundError

_URLS = ("issuer", "authorize_url", "token_url", "revoke_url")
_WHO_GETS_SECRETS = {"api_key", "issuer", "token_url", "revoke_url", "client_id"}


@dataclass(frozen=True, config=STRICT)
class NewService:
    name: Annotated[str, ask("Name", "Short, such as github. Tools ask for it by this.")]
    resources: Annotated[Sequence[str], ask("The resources that may use it")] = ()
    label: Annotated[str, ask("Label", "What users see.")] = ""
    api_key: Annotated[bool, ask("Users paste an API key", "In place of OAuth.")] = False
    instructions: Annotated[str, ask("Instructions", "Where users find their key.")] = ""
    preset: Annotated[
        Literal["", "oauth", "github", "google", "microsoft", "slack", "atlassian"],
        ask("OAuth preset", "By the name, if empty."),
    ] = ""
    client_id: Annotated[str, ask("Client id", "Of the app that you registered there.")] = ""
    client_secret: Annotated[str, hidden_text("Client secret", "Leave it empty to keep the present one.")] = ""
    scopes: Annotated[Sequence[str], ask("Scopes", "Always asked for. A tool can ask for more.")] = ()
    tenant: Annotated[str, ask("Microsoft tenant", "Its id, for an app of one tenant.")] = ""
    issuer: Annotated[str, ask("Issuer", "With no preset, to discover its endpoints.")] = ""
    authorize_url: Annotated[str, ask("Or its authorization endpoint")] = ""
    token_url: Annotated[str, ask("And its token endpoint")] = ""
    revoke_url: Annotated[str, ask("Its revocation endpoint")] = ""
    secret_in_body: Annotated[bool, ask("Send the secret in the body", "If it does not take HTTP Basic.")] = False
    allow_private: Annotated[bool, ask("It is on a private network", "Also allows plain http.")] = False


def _endpoints(wanted: NewService, preset: str) -> dict[str, str]:
    found = {name: getattr(wanted, name).strip() for name in _URLS}
    if wanted.api_key:
        if any(found.values()) or wanted.client_id.strip() or wanted.client_secret.strip() or wanted.scopes:
            raise InputError("a service that takes an API key has no endpoints, client or scopes")
        return found
    tenant = wanted.tenant.strip().lower()
    if tenant and (preset != "microsoft" or found["token_url"] or not re.fullmatch("[a-z0-9][a-z0-9.-]*", tenant)):
        raise InputError("a tenant is an id or a domain, and goes only with the microsoft preset's own endpoints")
    found["issuer"] = re.sub("/.well-known/(openid-configuration|oauth-authorization-server)$", "", found["issuer"])
    if not found["issuer"] and not found["token_url"]:
        known = {name: getattr(PRESETS[preset], name).replace("{tenant}", tenant or "common") for name in _URLS[1:]}
        found |= {name: found[name] or url for name, url in known.items()}
    if not (found["authorize_url"] if found["token_url"] else found["issuer"]):
        raise InputError("say that it takes an API key; or give a preset, its issuer, or both of its endpoints")
    if not wanted.client_id.strip():
        raise InputError("give the client id of the app that you registered at the service")
    for name, url in found.items():
        if url:
            inputs.check_url(
                f"the {name.replace('_url', ' URL')}", url.replace("{client_id}", "id"), wanted.allow_private
            )
    return found


def _columns(wanted: NewService) -> dict[str, Any]:
    name = inputs.check_name("a service", wanted.name)
    named = PRESETS.get(name, PRESETS["oauth"])
    preset = "oauth" if wanted.api_key else wanted.preset or (name if name in PRESETS else "oauth")
    if not wanted.resources:
        raise InputError("name the resources that may use the service")
    return _endpoints(wanted, preset) | {
        "name": name,
        "label": text.clean(wanted.label, 40) or PRESETS[preset].label or named.label or name.capitalize(),
        "api_key": wanted.api_key,
        "instructions": text.clean(wanted.instructions, 1000),
        "preset": preset,
        "client_id": wanted.client_id.strip(),
        "scopes": [scopes.check_syntax(one) for one in scopes.typed(wanted.scopes)],
        "resources": inputs.resource_keys(wanted.resources),
        "secret_in_body": wanted.secret_in_body,
        "allow_private": wanted.allow_private,
    }


def as_wanted(service: Service) -> NewService:
    """Without the secret. A tenant is part of the endpoints."""
    return NewService(
        **{one.name: getattr(service, one.name) for one in fields(NewService) if hasattr(service, one.name)}
    )


def _find(db: Session, name: str) -> Service | None:
    return db.scalar(select(Service).where(Service.name == name.strip().lower()).with_for_update())


def _disconnect_all(db: Session, service: Service) -> Effect:
    db.execute(delete(ConnectionLink).where(ConnectionLink.service_id == service.id))
    gone = db.scalars(delete(Connection).where(Connection.service_id == service.id).returning(Connection.id)).all()
    note = f"That forgets the credentials of {text.count(len(gone), 'user')}, without revoking them at {service.label}."
    return Effect(notes=[note] if gone else [])


def put(db: Session, actor: str, vault: Keys, wanted: NewService) -> Effect:
    columns, found, client_secret = _columns(wanted), _find(db, wanted.name), wanted.client_secret.strip()
    service, effect = found or Service(id=secret.new_id()), Effect()
    changed = {name: value for name, value in columns.items() if getattr(service, name) != value}
    if found and _WHO_GETS_SECRETS & changed.keys():  # Else whoever can change it could have them sent elsewhere.
        effect, service.secret_encrypted = _disconnect_all(db, service), None
    if client_secret:
        service.secret_encrypted = vault.encrypt(client_secret.encode(), oauth.secret_place(service))
    if changed or client_secret:
        events.audit(db, actor, "service.change" if found else "service.add", columns["name"], **changed)
    for name, value in changed.items():
        setattr(service, name, value)
    db.add(service)
    if not service.api_key and service.secret_encrypted is None:
        effect.notes.append(f"{service.label} has no client secret. Most services need one.")
    return effect


def remove(db: Session, actor: str, name: str) -> Effect:
    service = _find(db, name)
    if service is None:
        raise NotFoundError(f"there is no service {text.clean(name, 60)!r}")
    effect = _disconnect_all(db, service)
    events.audit(db, actor, "service.remove", service.name)
    db.delete(service)
    return effect
