"""Workload identity (SEP-1933, a draft): a job exchanges the JWT that its platform gave it for a token."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.outbound.oauth_client import RemoteServer
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types, jwt, workloads
from authsrv.server import resources
from authsrv.server.access import grant_kinds
from authsrv.server.clients import metadata
from authsrv.server.clients.credentials import Credentials
from authsrv.server.core.db.models import Workload
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types import jwt_bearer
from authsrv.server.oauth.grant_types.base import Redemption
from authsrv.server.oauth.grant_types.jwt_bearer import bad_assertion
from authsrv.server.oauth.grant_types.shared_grant import SharedGrantType


class WorkloadIdentity(SharedGrantType):
    GRANT_TYPE = grant_types.JWT_BEARER
    KIND = grant_kinds.WORKLOAD

    # Set by `prepare`.
    workload: Workload
    claims: jwt.Claims

    @classmethod
    def check_token_endpoint(cls, request: Any) -> bool:
        """It gets every assertion that IdJag, which is registered before it, has not claimed."""
        return request.payload.grant_type in jwt_bearer.NAMES

    @classmethod
    def is_advertised(cls, db: Session) -> bool:
        return db.scalar(select(Workload.name).limit(1)) is not None

    async def prepare(self) -> None:
        """Verify the assertion. It is the job's only credential, and stands for the workload's built-in client."""
        assertion = jwt_bearer.parse_assertion(self.request.params)
        self.workload = await self._choose_workload(assertion)
        issuer = self.request.instance.settings.issuer
        try:
            self.claims = jwt.verify(assertion, await self._keys(assertion))
            jwt.check_times(self.claims, clock.now())
            jwt.require_subject(self.claims)
            if jwt.audiences(self.claims) not in ([issuer], [f"{issuer}/token"]):
                raise InputError(f"its aud claim must be {issuer} alone")
            if "iat" not in self.claims:
                raise InputError("its iat claim is missing")
        except InputError as error:
            raise bad_assertion(error) from None
        _require_conditions_met(self.workload, self.claims)
        self.request.credentials = Credentials(self.workload.client_id, metadata.NONE)

    async def _choose_workload(self, assertion: jwt.Unverified) -> Workload:
        """The first that fits best. Unverified claims only choose a workload; its own keys then decide."""
        issuer = jwt_bearer.unverified_issuer(assertion)
        resource_key = resources.requested_key(self.request.params.all("resource"))
        candidates = await self.request.instance.database.read(_with_issuer, issuer)
        if not candidates:
            remedy = "Add a workload for that issuer. An ID-JAG needs the header typ: oauth-id-jag+jwt."
            raise bad_assertion("its iss claim names no trusted platform", remedy, issuer)

        def misfits(workload: Workload) -> tuple[bool, bool]:
            fails_a_condition = workloads.unmet(workload.claims, assertion.unverified_claims) is not None
            lacks_the_resource = resource_key is not None and resource_key not in (workload.client.only_resources or ())
            return fails_a_condition, lacks_the_resource

        return min(candidates, key=misfits)

    async def _keys(self, assertion: jwt.Unverified) -> list[jwt.Key]:
        workload = self.workload
        if workload.keys:
            return [jwt.import_key(key) for key in workload.keys]
        oauth_client = self.request.instance.oauth_client
        platform = RemoteServer(f"The issuer of {workload.name}", "workload issuer", workload.allow_private)
        jwks_uri = workload.jwks_uri or (await oauth_client.metadata(platform, workload.issuer, "jwks_uri"))["jwks_uri"]
        return await oauth_client.keys(platform, jwks_uri, assertion)

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        # An admin may have changed the workload while its keys were being fetched.
        current = db.get(Workload, self.workload.name)
        if current is None or current.signer != self.workload.signer:
            raise bad_assertion("the trust in its issuer has just changed")
        _require_conditions_met(current, self.claims)
        resource = self.requested_resource(db, client)
        subject = f"workload:{current.name}:{self.claims['sub']}"
        key = (client.id, resource.key, subject)
        return self.shared_grant(db, key, client.id, resource, self.requested_scopes(resource), subject=subject)


def _with_issuer(db: Session, issuer: str) -> Sequence[Workload]:
    """A final slash makes no difference. AKS has one, which its discovery URL does not show."""
    spellings = urls.with_and_without_slash(issuer)
    return db.scalars(select(Workload).where(Workload.issuer.in_(spellings)).order_by(Workload.name)).all()


def _require_conditions_met(workload: Workload, claims: jwt.Claims) -> None:
    if not workloads.names_an_owner(workload.preset, workload.claims):  # An earlier release may have stored it.
        remedy = f"The workload {workload.name} would admit a whole platform. Give it a condition that names an owner."
        raise bad_assertion("its subject is not one that is trusted", remedy, sent=claims["sub"])
    if name := workloads.unmet(workload.claims, claims):
        remedy = f"To admit it, widen the workload {workload.name}."
        if name == "sub" and workloads.has_github_ids(claims["sub"]):
            remedy = (
                "GitHub puts ids into this repository's subjects, as in repo:OWNER@ID/NAME@ID. "
                f"Give the workload {workload.name} a condition on repository_id or repository_owner_id instead."
            )
        raise bad_assertion(
            f"its {name} claim is not one that is trusted",
            remedy=remedy,
            sent=jwt.lookup(claims, name),
            expected=" ".join(workload.claims[name]),
        )
