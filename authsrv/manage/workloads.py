"""Managing workloads. Each has a built-in client, so that policy and the console treat it as they do any machine."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv.access import revocation
from authsrv.clients import metadata
from authsrv.core.db.models import Client, Grant, Workload
from authsrv.core.keys import Keys
from authsrv.core.records import events
from authsrv.manage import clients, inputs
from authsrv.manage.effects import Effect
from authsrv.manage.inputs import STRICT, ask
from authsrv.protocol import grant_types, jsontext, scopes, secret, workloads
from authsrv.protocol.errors import InputError, NotFoundError


@dataclass(frozen=True, config=STRICT)
class NewWorkload:
    name: Annotated[str, ask("Name")]
    preset: Annotated[Literal["oidc", "github-actions", "kubernetes", "spiffe"], ask("Platform")] = "oidc"
    issuer: Annotated[str, ask("Issuer", "The iss claim of its tokens. Empty for GitHub Actions.")] = ""
    claims: Annotated[
        Mapping[str, Sequence[str]],
        ask("Conditions", "All must hold, and one must name the subject or its owner: sub = repo:acme/*"),
    ] = field(default_factory=dict)
    resources: Annotated[Sequence[str], ask("It may use these resources")] = ()
    scopes: Annotated[Sequence[str], ask("With these scopes")] = ()
    jwks_uri: Annotated[str, ask("URL of its keys", "Only if the issuer has no discovery document.")] = ""
    jwks: Annotated[str, ask("Or its keys", "A JSON key set, if this server cannot reach the issuer.")] = ""
    allow_private: Annotated[bool, ask("The issuer is on a private network", "Also allows plain http.")] = False


def _columns(wanted: NewWorkload) -> dict[str, Any]:
    issuer = wanted.issuer.strip() or workloads.PRESETS[wanted.preset].issuer
    known = [name for name, one in workloads.PRESETS.items() if one.issuer and issuer.startswith(one.issuer)]
    preset, keys = next(iter(known), wanted.preset), clients.parse_jwks(wanted.jwks)
    if not issuer or (keys and wanted.jwks_uri.strip()):
        raise InputError("give the issuer, and at most one of its keys and their URL")
    if not keys:
        inputs.check_url(
            "the keys' URL" if wanted.jwks_uri.strip() else "the issuer",
            wanted.jwks_uri.strip() or issuer,
            wanted.allow_private,
        )
    claims = {
        name.strip(): [one.strip() for value in values for one in value.split(",") if one.strip()]
        for name, values in wanted.claims.items()
    }
    workloads.check(preset, claims)
    return {
        "preset": preset,
        "issuer": issuer,
        "claims": claims,
        "keys": keys,
        "jwks_uri": wanted.jwks_uri.strip(),
        "allow_private": wanted.allow_private,
    }


def as_wanted(row: Workload) -> NewWorkload:
    stored: dict[str, Any] = {
        name: getattr(row, name) for name in ("name", "preset", "issuer", "claims", "jwks_uri", "allow_private")
    }
    jwks = jsontext.dumps({"keys": row.keys}).decode() if row.keys else ""
    return NewWorkload(
        **stored, resources=row.client.only_resources or (), scopes=row.client.only_scopes or (), jwks=jwks
    )


def put(db: Session, actor: str, vault: Keys, wanted: NewWorkload) -> Effect:
    name, columns = inputs.check_name("a workload", wanted.name), _columns(wanted)
    if not wanted.resources:
        raise InputError("name the resources that the workload may use")
    blank = {"redirect_uris": [], "auth_methods": [metadata.NONE], "grant_types": [grant_types.JWT_BEARER]}
    found = db.get(Workload, name)
    row = found or Workload(
        name=name, client=Client(id=secret.new_id(), kind="static", name=f"Workload {name}", built_in=True, **blank)
    )
    before = found and as_wanted(found)
    for column, value in columns.items():
        setattr(row, column, value)
    row.client.only_resources = inputs.resource_keys(wanted.resources)
    row.client.only_scopes = [scopes.check_name(one) for one in scopes.typed(wanted.scopes)]
    if as_wanted(row) == before:
        return Effect()
    db.add(row)
    facts = {
        "issuer": row.issuer,
        "claims": row.claims,
        "resources": row.client.only_resources,
        "scopes": row.client.only_scopes,
    }
    events.audit(db, actor, "workload.change" if found else "workload.add", name, **facts)
    # Jobs that still qualify simply ask again.
    return Effect.of(revocation.revoke_grants(db, actor, "the workload was changed", Grant.client_id == row.client.id))


def remove(db: Session, actor: str, name: str) -> Effect:
    row = db.get(Workload, name.strip().lower())
    if row is None:
        raise NotFoundError(f"there is no workload {name!r}")
    events.audit(db, actor, "workload.remove", row.name)
    return clients.remove(db, actor, row.client_id)
