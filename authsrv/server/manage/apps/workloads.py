"""Workloads. Each has a built-in client, so that policy and the console treat it as they do any machine."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass

from authsrv.protocol import secret
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.oauth import grant_types, scopes, workloads
from authsrv.server.clients import metadata
from authsrv.server.core.db.models import Client, Grant, Workload
from authsrv.server.core.records import differences
from authsrv.server.manage.base import inputs, listing, standard_actions
from authsrv.server.manage.base.inputs import FIRST, RESOURCES, SCOPES, STRICT, Flag, Form, ask
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import View, read_from
from authsrv.server.manage.base.operation import Operation

_RARE = Form(rare=True, not_for=("github-actions",))


@dataclass(frozen=True, config=STRICT)
class NewWorkload:
    name: Annotated[str, ask("Name")]
    preset: Annotated[Literal["oidc", "github-actions", "kubernetes", "spiffe"], ask("Platform"), FIRST] = "oidc"
    issuer: Annotated[
        str, ask("Issuer", "The iss claim of its tokens. Empty for GitHub Actions."), Form(not_for=("github-actions",))
    ] = ""
    claims: Annotated[
        Mapping[str, Sequence[str]],
        ask("Conditions", "All must hold, and one must name the subject or its owner: repository_owner_id = 12345"),
        Flag(
            "--claim", "A condition. A value may end in :* or /*.", "NAME=VALUE", partial(inputs.parse_pairs, "--claim")
        ),
    ] = field(default_factory=dict)
    resources: Annotated[Sequence[str], ask("It may use these resources"), Flag("--resource"), RESOURCES] = ()
    scopes: Annotated[Sequence[str], ask("With these scopes"), Flag("--scope"), SCOPES] = ()
    jwks_uri: Annotated[str, ask("URL of its keys", "Only if the issuer has no discovery document."), _RARE] = ""
    jwks: Annotated[
        str,
        ask("Or its keys", "A JSON key set, if this server cannot reach the issuer."),
        Flag(help="A file of its keys, if this server cannot reach it.", from_file=True),
        _RARE,
    ] = ""
    allow_private: Annotated[bool, ask("The issuer is on a private network", "Also allows plain http."), _RARE] = False


class WorkloadView(View):
    name: str
    preset: str
    issuer: str
    claims: dict[str, list[str]]
    client_id: str
    resources: list[str] = read_from("client", "only_resources")
    scopes: list[str] = read_from("client", "only_scopes")


KIND = Kind(
    "workloads",
    "CI jobs and pods that exchange their platform's JWT for a token. Experimental.",
    listing.of_table(
        WorkloadView, Workload.name, Workload.issuer, when_empty="None yet. Add one with `authsrv workload add`."
    ),
)


def _columns(wanted: NewWorkload) -> dict[str, Any]:
    """Check the settings, and return the columns that they set."""
    issuer = (
        wanted.issuer.strip().removesuffix("/.well-known/openid-configuration")
        or workloads.PRESETS[wanted.preset].issuer
    )
    # A well-known issuer gets its own preset whatever was chosen, since the preset holds checks that it needs.
    known = [name for name, preset in workloads.PRESETS.items() if preset.issuer and issuer.startswith(preset.issuer)]
    preset = known[0] if known else wanted.preset
    keys = inputs.parse_jwks(wanted.jwks)
    jwks_uri = wanted.jwks_uri.strip()
    if not issuer or (keys and jwks_uri):
        raise InputError("give the issuer, and at most one of its keys and their URL")
    if jwks_uri:
        inputs.check_url("the keys' URL", jwks_uri, wanted.allow_private)
    elif not keys:
        inputs.check_url("the issuer", issuer, wanted.allow_private)
    claims = {
        name.strip(): [part.strip() for value in values for part in value.split(",") if part.strip()]
        for name, values in wanted.claims.items()
    }
    workloads.check(preset, claims)
    return {
        "preset": preset,
        "issuer": issuer,
        "claims": claims,
        "keys": keys,
        "jwks_uri": jwks_uri,
        "allow_private": wanted.allow_private,
    }


def as_input(workload: Workload) -> NewWorkload:
    same_as_stored = ("name", "preset", "issuer", "claims", "jwks_uri", "allow_private")
    return NewWorkload(
        **{name: getattr(workload, name) for name in same_as_stored},
        resources=workload.client.only_resources or (),
        scopes=workload.client.only_scopes or (),
        jwks=inputs.format_jwks(workload.keys),
    )


def _new(name: str) -> Workload:
    client = Client(
        id=secret.new_id(),
        kind="static",
        name=f"Workload {name}",
        built_in=True,
        redirect_uris=[],
        auth_methods=[metadata.NONE],
        grant_types=[grant_types.JWT_BEARER],
    )
    return Workload(name=name, client=client)


def put(op: Operation, wanted: NewWorkload) -> Workload:
    name = inputs.check_name("a workload", wanted.name)
    columns = _columns(wanted)
    if not wanted.resources:
        raise InputError("name the resources that the workload may use")
    limits: dict[str, Any] = {
        "only_resources": inputs.resource_keys(wanted.resources),
        "only_scopes": [scopes.check_name(scope) for scope in scopes.split_typed(wanted.scopes)],
    }
    stored = op.db.get(Workload, name)
    workload = stored or _new(name)
    before = as_input(stored) if stored else None
    signer_before = workload.signer
    conditions_before = workload.claims
    changed = op.set_fields(workload, columns) | op.set_fields(workload.client, limits)
    if not changed:
        return workload
    op.db.add(workload)
    op.changed(
        "workload.change" if stored else "workload.add",
        name,
        differences.between("workload", name, before, as_input(workload)),
        issuer=workload.issuer,
        claims=workload.claims,
        resources=workload.client.only_resources,
        scopes=workload.client.only_scopes,
    )
    if stored and (workload.signer != signer_before or not workloads.admits_all_of(workload.claims, conditions_before)):
        # A job's JWT is not kept, so nothing can say whether it would still be admitted. Those that are ask again.
        op.change.renew(Grant.client_id == workload.client_id)
    return workload


def remove(op: Operation, name: str) -> None:
    """Remove a workload, and end its grants."""
    workload = op.db.get(Workload, name.strip().lower())
    if workload is None:
        raise NotFoundError(f"there is no workload {name!r}")
    op.changed(
        "workload.remove", workload.name, differences.between("workload", workload.name, as_input(workload), None)
    )
    client = workload.client  # The workload's row goes with its client's.
    op.change.delete(client, "the app was removed", "client.remove", client.id, name=client.name)


standard_actions.declare(
    KIND,
    table="workload",
    noun="workload",
    model=Workload,
    settings=NewWorkload,
    as_input=as_input,
    put=put,
    remove=remove,
)
