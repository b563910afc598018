"""What an app does with its secret, apart from completing logins: listing and ending its users' grants."""

from collections.abc import Iterable, Mapping

from sqlalchemy import ColumnElement, Text, delete, literal_column, select
from sqlalchemy.orm import Session, joinedload, undefer

from authsrv.protocol import secret, text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import redirects
from authsrv.server.access import revocation
from authsrv.server.clients import lookup
from authsrv.server.core.db.locks import hold_off_new_grants
from authsrv.server.core.db.models import BrowserSession, Grant, PendingRequest, Provider, User
from authsrv.server.core.db.statements import among
from authsrv.server.federation import given_access, providers
from authsrv.server.federation.own_login import logins
from authsrv.server.federation.own_login.messages import RevocationRequest

SECRET_PREFIX = "authsrv_app_"
MAX_LISTED = 500
# SQLite uses the partial index on organizations only if the query spells out its condition.
_NO_ORGANIZATION = literal_column("''", Text)


def authenticate(db: Session, name: str, unverified_secret: str) -> Provider:
    provider = providers.find(db, name) if name.isprintable() else None
    if provider is None or not secret.same(provider.app_secret_digest or "", secret.digest(unverified_secret)):
        raise Refusal(
            "invalid_token",
            f"That is not the secret of an app named {text.clean(name, 60)!r}. Check the provider's name and secret.",
            reason="wrong app secret",
            remedy="`authsrv provider list` has the names, and `provider rotate-secret` makes a new secret.",
            sent=name,
            status=401,
        )
    return provider


def connected_apps(db: Session, provider: Provider, subject: str) -> list[dict[str, object]]:
    """The user's grants, newest first. Those from a token exchange are left out, since they end with their parents."""
    theirs = select(Grant).where(revocation.live(), _of_user(provider, subject), Grant.parent_id.is_(None))
    loaded = theirs.options(joinedload(Grant.client), joinedload(Grant.resource), undefer(Grant.last_call_at))
    query = loaded.order_by(Grant.created_at.desc())
    return [_describe(grant) for grant in db.scalars(query.limit(MAX_LISTED))]


def _describe(grant: Grant) -> dict[str, object]:
    return {
        "id": grant.id,
        "client_id": grant.client_id,
        "client_name": lookup.label(grant.client),
        "name_is_verified": grant.client.kind != "registered",
        "redirects_to": redirects.parse(grant.redirect_uri).place if grant.redirect_uri else None,
        "resource": grant.resource.url,
        "organization": grant.organization_id or None,
        "organization_name": grant.organization_name or None,
        "scopes": grant.scopes,
        "read_only": grant.read_only,
        "created_at": int(grant.created_at),
        "last_used_at": int(grant.last_active_at) if grant.last_active_at else None,
    }


def _user_id(provider: Provider, subject: str) -> ColumnElement[str]:
    return select(User.id).where(User.app == provider.name, User.external_id == subject).scalar_subquery()


def _of_user(provider: Provider, subject: str) -> ColumnElement[bool]:
    return Grant.user_id == _user_id(provider, subject)


def revoke(db: Session, provider: Provider, which: RevocationRequest) -> int:
    """End the grants that match, and whatever could still become such a grant. Returns how many grants ended."""
    hold_off_new_grants(db)
    conditions = [Grant.provider_id == provider.id]
    if which.subject:
        conditions.append(_of_user(provider, which.subject))
    if which.organization:
        conditions += [Grant.organization_id == which.organization, Grant.organization_id != _NO_ORGANIZATION]
    if which.grant:
        conditions.append(Grant.id == which.grant)
    else:
        logins.void_earlier(db, provider, which)
        _void_consent_pages(db, provider, which)
    if which.subject and not which.organization and not which.grant:
        db.execute(delete(BrowserSession).where(BrowserSession.user_id == _user_id(provider, which.subject)))
    return revocation.revoke_grants(db, given_access.actor(provider), f"{provider.label} revoked it", *conditions)


def _void_consent_pages(db: Session, provider: Provider, which: RevocationRequest) -> None:
    unanswered = select(PendingRequest.id, PendingRequest.organizations).where(
        PendingRequest.provider_id == provider.id, PendingRequest.decision.is_(None)
    )
    if which.subject:
        unanswered = unanswered.where(PendingRequest.user_id == _user_id(provider, which.subject))
    void = [request_id for request_id, organizations in db.execute(unanswered) if _is_affected(which, organizations)]
    db.execute(delete(PendingRequest).where(among(db, PendingRequest.id, void)))


def _is_affected(which: RevocationRequest, on_offer: Iterable[Mapping[str, object]]) -> bool:
    return which.organization is None or any(organization["id"] == which.organization for organization in on_offer)
