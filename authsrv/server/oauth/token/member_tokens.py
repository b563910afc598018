"""The access tokens with which the portal calls its members. No endpoint gives them out, and no client sees one."""

from urllib.parse import urlencode

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp.portal import MemberToken, MemberTokens
from authsrv.protocol.oauth import jwt
from authsrv.server import resources
from authsrv.server.access import entitlement, portal_members, revocation
from authsrv.server.clients import metadata
from authsrv.server.core.db import versions
from authsrv.server.core.db.locks import hold_off_revocations
from authsrv.server.core.db.models import Grant
from authsrv.server.core.instance import Instance
from authsrv.server.oauth.token import stored_grants, tokens
from authsrv.server.tools import enforcement

_SHORTEST = 10
"""In seconds. The portal still takes a token that has only just expired."""
_AWAITS_REVIEW = "An admin must first approve this app for it. It will then appear by itself."
_NEEDS_DPOP = "It takes only tokens that are bound by DPoP, and this app's is not."
_NOT_READ_ONLY = "You let this app use only tools that read, and this MCP server does not enforce that."


def issue(db: Session, instance: Instance, public_id: str, jkt: str | None) -> MemberTokens | None:
    """For the portal's grant with this public id, whose token the portal has verified. None if that has ended.

    `jkt` is the thumbprint of the portal's own key, if the client's token was bound by DPoP. These are then bound too.
    """
    hold_off_revocations(db)
    its_own = (Grant.public_id == public_id, Grant.resource_id == resources.PORTAL)
    parent = db.scalar(select(Grant).where(revocation.live(), *its_own).with_for_update())
    if parent is None:
        return None
    portal_members.admit_reviewed(db, parent)
    portal_members.renew_review_requests(db, parent)
    # A public client that began without a key can bring any key to a refresh, and so can a thief.
    must_authenticate = parent.used_key or metadata.NONE not in parent.client.auth_methods
    is_sender_constrained = jkt is not None and (parent.jkt is not None or must_authenticate)
    now = int(clock.now())
    # They end with the client's own latest token.
    expires_at = max(int(min(now + instance.settings.access_token_ttl, parent.tokens_expire_at - 1)), now + _SHORTEST)
    grants = portal_members.grants_of(db, [parent.id])
    issued = [_token_for(db, instance, grant, jkt, is_sender_constrained, expires_at) for grant in grants]
    issued += [
        MemberToken(awaited, problem=_AWAITS_REVIEW, awaits_review=True) for awaited in parent.awaited_members or ()
    ]
    key_ids = {str(jwt.parse(member.token).kid) for member in issued if member.token}
    return MemberTokens(
        tokens=issued,
        settings_url=f"{instance.settings.issuer}/account/servers?{urlencode({'grant': parent.id})}",
        good_for=min(expires_at - clock.now(), versions.KEPT_AT_MOST),
        ends_with=(versions.id_of(parent), *(grant.public_id for grant in grants), *key_ids),
    )


def _token_for(
    db: Session, instance: Instance, grant: Grant, jkt: str | None, is_sender_constrained: bool, expires_at: int
) -> MemberToken:
    stored = stored_grants.find(db, grant.id, lock=True)
    if stored is None or not stored.is_live:
        return MemberToken(grant.resource_id, problem="Its access has just ended.")
    # So that a later change to the grant is listed, and the portal asks again, even if it gets no token now.
    stored_grants.change(db, stored, {"tokens_expire_at": max(stored.tokens_expire_at, expires_at + 1)})
    facts = stored.read_facts(db)
    try:
        entitled = entitlement.judge(facts)
    except Refusal as refusal:
        return MemberToken(grant.resource_id, problem=refusal.description)
    if entitled.needs_dpop and not is_sender_constrained:
        return MemberToken(grant.resource_id, problem=_NEEDS_DPOP)
    if stored.read_only and not enforcement.can_limit_to_reading(grant.resource):
        return MemberToken(grant.resource_id, problem=_NOT_READ_ONLY)

    claims = tokens.access_claims(instance.settings.issuer, stored, facts, entitled.scopes)
    claims |= {"iat": int(clock.now()), "exp": expires_at, "jti": secret.new_id()}
    if jkt:
        claims["cnf"] = {"jkt": jkt}
    stored_grants.change(db, stored, {"last_used_at": claims["iat"]})
    signer = instance.keys.signer(db, facts.resource.algorithm)
    return MemberToken(grant.resource_id, signer.sign(jwt.ACCESS_TOKEN_TYPE, claims))
