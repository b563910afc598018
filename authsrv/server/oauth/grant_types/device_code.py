"""The device grant (RFC 8628 §3.4 and §3.5).

`authorize/device_authorization.py` began the flow, and stored it as a PushedRequest. Consent then made the grant.
"""

from functools import partial
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import grant_types
from authsrv.server.core.db.models import PushedRequest, Resource
from authsrv.server.core.records import attempts
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types.base import GrantType, Redemption, invalid_grant, some_client_is_given
from authsrv.server.oauth.token import stored_grants
from authsrv.server.oauth.token.stored_grants import Columns

_SLOW_DOWN_BY = 5
_POLL_MAY_BE_EARLY_BY = 1


class DeviceCode(GrantType):
    GRANT_TYPE = grant_types.DEVICE

    @classmethod
    def is_advertised(cls, db: Session) -> bool:
        trusting_resource = select(Resource.id).where(Resource.default_verdict == "trust").limit(1)
        return some_client_is_given(db, cls.GRANT_TYPE) or db.scalar(trusting_resource) is not None

    @classmethod
    def metadata(cls, issuer: str) -> dict[str, Any]:
        return super().metadata(issuer) | {"device_authorization_endpoint": f"{issuer}/device_authorization"}

    def authenticate(self, db: Session) -> KnownClient:
        # Polls are answered before the client authenticates, since its document is not fetched until a user signs in.
        self._require_approved(db)
        return super().authenticate(db)

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        device_request = self._require_approved(db)  # `authenticate` saw it approved, so this only reads it.
        grant = stored_grants.find(db, device_request.grant_id, lock=True) if device_request.grant_id else None
        if grant is None:
            raise invalid_grant(
                "The grant has ended. Start again.", reason="grant revoked", remedy="The user must connect again."
            )
        facts = grant.read_facts(db)
        stored_grants.note_attempt(grant, facts)
        return Redemption(grant, facts, grant.scopes, partial(_spend, device_request), binds_dpop_key=True)

    def _require_approved(self, db: Session) -> PushedRequest:
        digest = secret.digest(self.request.params.require("device_code"))
        found = db.get(PushedRequest, digest, with_for_update=True)
        is_from_a_device = found is not None and found.user_code_mac is not None
        client_id = self.request.credentials.unverified_client_id
        if found is None or not is_from_a_device or found.client_id != client_id or found.used_at:
            raise invalid_grant(
                "The device code is unknown or used, or is another client's.",
                reason="unknown code",
                remedy="The client must start again.",
            )
        # These are usual answers to a poll. With an empty reason, they are not recorded as failures.
        if found.decision == "deny":
            raise Refusal("access_denied", "The user denied the request.", reason="", remedy="")
        if found.expires_at <= clock.now():
            raise Refusal("expired_token", "The device code has expired. Start again.", reason="", remedy="")
        if found.decision is None:
            raise _keep_polling(found)
        return found


def _keep_polling(device_request: PushedRequest) -> Refusal:
    """Record the poll. The refusal commits that."""
    now = clock.now()
    is_early = now < device_request.polled_at + device_request.interval - _POLL_MAY_BE_EARLY_BY
    device_request.polled_at = now
    if is_early:
        device_request.interval += _SLOW_DOWN_BY
        return Refusal("slow_down", "Poll less often.", reason="", remedy="", commit=True)
    return Refusal("authorization_pending", "The user has not answered.", reason="", remedy="", commit=True)


def _spend(device_request: PushedRequest) -> Columns:
    device_request.used_at = clock.now()
    attempts.passed("token")
    return {}
