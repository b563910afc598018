"""The queue of clients that are waiting for an admin's review."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, selectinload

from authsrv import clock
from authsrv.protocol import secret
from authsrv.server.clients import lookup
from authsrv.server.core.db.models import Client, Resource, ReviewRequest, User
from authsrv.server.core.records import events

LIFETIME = 14 * 86400
MAX_PER_USER = 20
MAX_REQUESTS = 2000


@dataclass(frozen=True)
class Review:
    """All the pending review requests for one client, merged."""

    client: Client
    users: list[str]
    resources: list[Resource]
    times: int
    last_asked_at: float

    @property
    def version(self) -> str:
        """A digest of what the admin is asked to approve, by which an approval of an outdated review is detected."""
        client = self.client
        # The keys at a jwks_uri may rotate freely, so only that URL counts.
        keys = client.jwks_uri or client.keys
        covered = (client.redirect_uris, client.auth_methods, keys, sorted(self.resource_urls))
        return secret.digest(repr(covered))[:12]

    @property
    def resource_urls(self) -> list[str]:
        return [resource.url for resource in self.resources]


def ask(db: Session, user: User, client: Client, resource: Resource, fingerprint: str) -> None:
    """Record that a user wants to connect a client to a resource, and notify webhooks if it was not yet queued.

    `fingerprint` identifies the authorization request, so that it counts once although its waiting page reloads.
    """
    now = clock.now()
    request = db.scalar(select(ReviewRequest).filter_by(client_id=client.id, user_id=user.id, resource_id=resource.id))
    if request is None:
        request = ReviewRequest(client_id=client.id, user_id=user.id, resource_id=resource.id, times=0, fingerprints=[])
    if fingerprint in request.fingerprints and request.expires_at > now:
        return
    already_pending = db.scalar(
        select(ReviewRequest.id).where(ReviewRequest.client_id == client.id, ReviewRequest.expires_at > now).limit(1)
    )
    if not already_pending:
        summary = f"{user.name} asks to connect {lookup.label(client)} to {resource.url}."
        events.notify(db, "review.pending", summary, client_id=client.id, user=user.name, resource=resource.url)
    request.times += 1
    request.expires_at = now + LIFETIME
    request.fingerprints = [fingerprint, *request.fingerprints[:9]]
    db.add(request)
    if client.expires_at is not None:
        client.expires_at = request.expires_at
    # One user's flood pushes out only their own requests.
    newest = select(ReviewRequest.id).order_by(ReviewRequest.expires_at.desc())
    for surplus in (newest.where(ReviewRequest.user_id == user.id).offset(MAX_PER_USER), newest.offset(MAX_REQUESTS)):
        db.execute(delete(ReviewRequest).where(ReviewRequest.id.in_(surplus)))


def pending(db: Session, client_id: str | None = None) -> list[Review]:
    query = select(ReviewRequest).where(ReviewRequest.expires_at > clock.now()).order_by(ReviewRequest.created_at)
    if client_id:
        query = query.where(ReviewRequest.client_id == client_id)
    by_client: dict[str, list[ReviewRequest]] = {}
    for request in db.scalars(query.options(selectinload("*"))):
        by_client.setdefault(request.client_id, []).append(request)
    return [_merge(requests) for requests in by_client.values()]


def _merge(requests: Sequence[ReviewRequest]) -> Review:
    return Review(
        client=requests[0].client,
        users=list(dict.fromkeys(request.user.name for request in requests)),
        resources=list(dict.fromkeys(request.resource for request in requests)),
        times=sum(request.times for request in requests),
        last_asked_at=max(request.expires_at for request in requests) - LIFETIME,
    )


def close(db: Session, client_id: str, resources: Sequence[Resource]) -> None:
    """Remove the client's requests for these resources from the queue."""
    answered = ReviewRequest.resource_id.in_([resource.id for resource in resources])
    db.execute(delete(ReviewRequest).where(ReviewRequest.client_id == client_id, answered))
