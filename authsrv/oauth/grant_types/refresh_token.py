"""The refresh token grant (RFC 6749 §6), with rotation and a grace for retries."""

from functools import partial

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Client, Grant
from authsrv.core.records import attempts
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types.redemption import Redemption, invalid_grant, replayed
from authsrv.oauth.token import grant_rows, tokens
from authsrv.protocol import scopes
from authsrv.protocol.errors import Refusal

ROTATIONS_KEPT = 8


def find(db: Session, call: Call, client: Client) -> Redemption:
    attempts.about(stage="refresh")
    # The grant's row stays locked until commit, so parallel refreshes take turns and see each other's rotation.
    token = tokens.read_refresh_token(db, call.instance, call.params.require("refresh_token"), lock=True)
    if token is None or token.grant.client_id != client.id:
        raise invalid_grant(
            "The refresh token is unknown, or was issued to another client. Sign in again.",
            reason="unknown refresh token",
            remedy="Its grant ended long ago, or the client registered again. Connect again.",
        )
    attempts.about_grant(token.grant)
    wanted = _narrow(token.grant, scopes.split(call.params.get("scope")))
    return Redemption(
        token.grant,
        wanted,
        partial(_rotate, db, call, token.grant, token.generation),
        partial(grant_rows.write, db, token.grant),
        # Else a thief could bind the grant to their own key, and its owner's replay would never be seen as reuse.
        binds=False,
    )


def _narrow(grant: Grant, asked: list[str]) -> list[str]:
    # Some clients repeat their first request here, with the scopes that the user unticked. That is no widening.
    wider = [name for name in asked if name in grant.resource.scopes and name not in grant.scopes + grant.asked_scopes]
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
    if scopes.of_resource(kept):
        return kept
    # As at authorize, naming none of the resource's scopes is no wish to lose them.
    return scopes.of_resource(grant.scopes) + kept if kept else grant.scopes


def _rotate(db: Session, call: Call, grant: Grant, generation: int) -> None:
    if generation >= grant.generation:
        # Only we can make a token, so one that is ahead of the row means that the database was restored.
        # The times of the rotations that were lost are unknown, so those tokens get a grace from now.
        history = grant.rotated_at if generation == grant.generation else [clock.now()] * ROTATIONS_KEPT
        grant.generation = generation + 1
        grant.rotated_at = [clock.now(), *history][:ROTATIONS_KEPT]
        grant.refreshed_from = call.source.address if call.source.certain else None
    elif not _within_grace(db, call, grant, behind=grant.generation - generation):
        remedy = "The token was stolen, or copies of the client share it; for those, raise AUTHSRV_REFRESH_GRACE."
        raise replayed(db, grant, "refresh token", reason="refresh reuse", remedy=remedy)


def _within_grace(db: Session, call: Call, grant: Grant, behind: int) -> bool:
    if behind > len(grant.rotated_at):
        return False
    settings = call.instance.settings
    grace = settings.refresh_grace
    # Several processes of one client share a grant, and replay old tokens minutes late.
    if call.source.certain and call.source.address == grant.refreshed_from:
        grace = max(grace, settings.refresh_grace_same_address)
    return call.instance.uptime.since(db, grant.rotated_at[behind - 1]) < grace
