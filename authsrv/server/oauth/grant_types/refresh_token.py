"""The refresh token grant (RFC 6749 §6), with rotation (OAuth 2.1 §4.3.1) and a grace period for retries."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import grant_types, scopes
from authsrv.server.access import grant_kinds
from authsrv.server.access.facts import Facts
from authsrv.server.core.records import attempts
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types.base import GrantType, Redemption, invalid_grant, revoke_after_replay
from authsrv.server.oauth.token import stored_grants, tokens
from authsrv.server.oauth.token.stored_grants import Columns, StoredGrant

ROTATIONS_KEPT = 8


class RefreshGrant(GrantType):
    GRANT_TYPE = grant_types.REFRESH
    ALWAYS_ADVERTISED = True

    async def prepare(self) -> None:
        # `client_auth` then also accepts a client assertion that is addressed to the token endpoint.
        self.request.brings_code_or_token = True

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        request = self.request
        grant_kinds.require_grant_type(client.grant_types, self.GRANT_TYPE)
        attempts.about(stage="refresh")
        # The grant's row stays locked until commit, so parallel refreshes take turns and see each other's rotation.
        token = tokens.read_refresh_token(db, request.instance, request.params.require("refresh_token"), lock=True)
        if token is None or token.grant.client_id != client.id:
            raise invalid_grant(
                "The refresh token is unknown, or was issued to another client. Sign in again.",
                reason="unknown refresh token",
                remedy="Its grant ended long ago, or the client registered again. Connect again.",
            )
        facts = token.grant.read_facts(db)
        stored_grants.note_attempt(token.grant, facts)
        wanted = _wanted_scopes(token.grant, facts, scopes.split(request.params.get("scope")))
        # A refresh never binds a DPoP key. Otherwise a thief could bind the grant to their own key, and its owner's
        # replay would never be seen as reuse.
        return Redemption(token.grant, facts, wanted, partial(self._rotate, db, token, facts))

    def _rotate(self, db: Session, token: tokens.RefreshToken, facts: Facts) -> Columns:
        grant = token.grant
        if token.generation < grant.generation:
            if self._is_within_grace(db, grant, generations_behind=grant.generation - token.generation):
                return {}  # A retry gets the grant's current refresh token, never a second branch.
            remedy = "The token was stolen, or copies of the client share it; for those, raise AUTHSRV_REFRESH_GRACE."
            raise revoke_after_replay(db, grant, facts, "refresh token", reason="refresh reuse", remedy=remedy)

        now = clock.now()
        earlier_rotations = grant.rotated_at
        if token.generation > grant.generation:
            # Only we can make a token, so one that is ahead of its row means that the database was restored.
            # The times of the lost rotations are unknown, so their tokens get a grace period from now.
            earlier_rotations = (now,) * ROTATIONS_KEPT
        source = self.request.source
        return {
            "generation": token.generation + 1,
            "rotated_at": [now, *earlier_rotations][:ROTATIONS_KEPT],
            "refreshed_from": source.address if source.certain else None,
        }

    def _is_within_grace(self, db: Session, grant: StoredGrant, generations_behind: int) -> bool:
        if generations_behind > len(grant.rotated_at):
            return False
        instance = self.request.instance
        source = self.request.source
        grace = instance.settings.refresh_grace
        # Several processes of one client may share a grant, and replay old tokens minutes late.
        if source.certain and source.address == grant.refreshed_from:
            grace = max(grace, instance.settings.refresh_grace_same_address)
        replaced_at = grant.rotated_at[generations_behind - 1]
        return instance.uptime.since(db, replaced_at) < grace


def _wanted_scopes(grant: StoredGrant, facts: Facts, asked: list[str]) -> Sequence[str]:
    """§6: a refresh may ask for fewer scopes than the grant has, and not for more."""
    # mcp-remote and Codex send `scope` again at refresh, with scopes that the user unticked. That is allowed.
    not_new = (*grant.scopes, *grant.asked_scopes)
    wider = [name for name in asked if name in facts.resource.scopes and name not in not_new]
    if wider:
        raise Refusal(
            "invalid_scope",
            f"A refresh cannot add scopes. Sign in again to ask for {' '.join(wider)}.",
            reason="wider scope at refresh",
            remedy="The user must connect again and allow those scopes.",
            sent=" ".join(asked),
            expected=" ".join(grant.scopes),
        )
    kept = [name for name in grant.scopes if name in asked]
    if not kept:
        return grant.scopes
    if not scopes.of_resource(kept):
        # It named only OpenID's scopes. As at /authorize, that is not a wish to lose the resource's.
        return scopes.of_resource(grant.scopes) + kept
    return kept
