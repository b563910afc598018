"""Workload identity (SEP-1933, a draft): a job trades its platform's JWT for a token."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.core.db.locks import hold_off_revocations
from authsrv.core.db.models import Client, Workload
from authsrv.core.instance import Instance
from authsrv.core.outbound.oauth_client import RemoteServer
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import shared_grant
from authsrv.oauth.grant_types.redemption import Redemption, bad_assertion, narrow
from authsrv.protocol import jwt, workloads
from authsrv.protocol.errors import InputError
from authsrv.protocol.grant_types import Kind
from authsrv.protocol.params import Params


@dataclass(frozen=True)
class Job:
    workload: Workload
    claims: jwt.Claims


async def verify(instance: Instance, token: jwt.Unverified, params: Params) -> Job:
    """By the first entry that fits. The claims only choose an entry; its own keys then decide."""
    unverified, wanted = token.unverified_claims, resources.requested_key(params.all("resource"))
    issuer = str(unverified.get("iss"))
    known = select(Workload).where(Workload.issuer == (issuer if issuer.isprintable() else "")).order_by(Workload.name)
    entries = await instance.database.read(lambda db: db.scalars(known).all())
    if not entries:
        remedy = "Add a workload for that issuer. An ID-JAG needs the header typ: oauth-id-jag+jwt."
        raise bad_assertion("its iss claim names no trusted platform", remedy, issuer)
    entry = min(
        entries,
        key=lambda one: (
            bool(workloads.unmet(one.claims, unverified)),
            wanted not in (None, *(one.client.only_resources or ())),
        ),
    )
    try:
        claims = jwt.verify(token, await _keys(instance, entry, token))
        jwt.check_times(claims, clock.now())
        jwt.require_subject(claims)
        if jwt.audiences(claims) not in ([instance.settings.issuer], [f"{instance.settings.issuer}/token"]):
            raise InputError(f"its aud claim must be {instance.settings.issuer} alone")
        if "iat" not in claims:
            raise InputError("its iat claim is missing")
    except InputError as error:
        raise bad_assertion(error) from None
    _require_met(entry, claims)
    return Job(entry, claims)


async def _keys(instance: Instance, entry: Workload, token: jwt.Unverified) -> list[jwt.Key]:
    if entry.keys:
        return [jwt.import_key(key) for key in entry.keys]
    site = RemoteServer(f"The issuer of {entry.name}", "workload issuer", entry.allow_private)
    jwks_uri = entry.jwks_uri or (await instance.oauth_client.metadata(site, entry.issuer, "jwks_uri"))["jwks_uri"]
    return await instance.oauth_client.keys(site, jwks_uri, token)


def _require_met(entry: Workload, claims: jwt.Claims) -> None:
    if name := workloads.unmet(entry.claims, claims):
        remedy = f"To admit it, widen the workload {entry.name}."
        raise bad_assertion(
            f"its {name} claim is not one that is trusted",
            remedy,
            jwt.lookup(claims, name),
            " ".join(entry.claims[name]),
        )


def find(db: Session, call: Call, client: Client) -> Redemption:
    job: Job = call.assertion
    hold_off_revocations(db)
    entry = db.get(Workload, job.workload.name)
    if entry is None or (entry.issuer, entry.keys, entry.jwks_uri) != (
        job.workload.issuer,
        job.workload.keys,
        job.workload.jwks_uri,
    ):
        raise bad_assertion("the trust in its issuer has just changed")
    _require_met(entry, job.claims)
    grant = shared_grant.for_machine(db, call, client, Kind.WORKLOAD, f"workload:{entry.name}:{job.claims['sub']}")
    return shared_grant.claim(
        db, grant, narrow(grant.resource, grant.client.only_scopes or [], call.params.get("scope"))
    )
