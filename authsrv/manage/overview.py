"""How the server is doing, and what became of one attempt."""

from collections import Counter
from datetime import UTC, date, datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import revocation
from authsrv.clients import rulebook
from authsrv.core.db.models import Attempt, Client, Grant, Resource, ReviewRequest, Step, Tally, User, Webhook
from authsrv.core.records import timeline
from authsrv.core.settings import Settings
from authsrv.manage import views
from authsrv.protocol import text
from authsrv.protocol.errors import NotFoundError
from authsrv.resources import REGISTERED

DAYS = 14


class Day(BaseModel):
    day: date
    connections: int
    refusals: int


class Overview(BaseModel):
    checklist: dict[str, bool]
    days: list[Day]
    causes: dict[str, int]
    pending_reviews: int
    warnings: list[str]


def overview(db: Session, settings: Settings) -> Overview:
    today = int(clock.now() // 86400)
    tallies = db.scalars(select(Tally).where(Tally.day > today - DAYS)).all()
    per_day: Counter[tuple[int, bool]] = Counter()
    causes: Counter[str] = Counter()
    for tally in tallies:
        per_day[tally.day, tally.kind == timeline.CONNECTED] += tally.count
        causes[tally.kind] += tally.count
    del causes[timeline.CONNECTED]
    waiting = select(func.count(ReviewRequest.client_id.distinct())).where(ReviewRequest.expires_at > clock.now())
    return Overview(
        checklist={
            "resource": _any(db, select(Resource.id).where(REGISTERED)),
            "user": _any(db, select(User.id).offset(1)),
            "policy": rulebook.was_ever_changed(db),
            "connection": _any(db, select(Grant.id)),
        },
        days=[
            Day(
                day=datetime.fromtimestamp(day * 86400, UTC).date(),
                connections=per_day[day, True],
                refusals=per_day[day, False],
            )
            for day in range(today - DAYS + 1, today + 1)
        ],
        causes=dict(causes.most_common(6)),
        pending_reviews=db.scalar(waiting) or 0,
        warnings=_warnings(db, settings),
    )


def _any(db: Session, query: Any) -> bool:
    return db.scalar(query.limit(1)) is not None


def _warnings(db: Session, settings: Settings) -> list[str]:
    hosts = db.scalars(select(Resource.key).where(REGISTERED).limit(100))
    public = any(not key.startswith(("http://", "https://localhost", "https://127.")) for key in hosts)
    found = {
        "The issuer is on loopback, so only clients on this machine can connect. Set AUTHSRV_ISSUER to a public URL.": (
            settings.issuer_url.is_loopback and public
        ),
        "AUTHSRV_TRUSTED_PROXIES is empty, so all users share the proxy's address and its rate limits.": (
            settings.issuer_url.scheme == "https" and not settings.trusted_proxies
        ),
        "Rate limits are off.": not settings.rate_limits,
        f"Access tokens last {text.span(settings.access_token_ttl)}, so some clients refresh constantly.": (
            settings.access_token_ttl < 600
        ),
        "AUTHSRV_FETCH_ALLOW_NETWORKS lets any signed-in user make this server fetch from a private network.": bool(
            settings.fetch_allow_networks
        ),
        "The default verdict is trust: every document client on the web is shown as trusted by you.": (
            rulebook.load(db).options.default == "trust"
        ),
        "A client is excused from PKCE.": _any(
            db, select(Client.id).where(Client.kind == "static", Client.unsafe_without_pkce)
        ),
        "A webhook is failing.": _any(db, select(Webhook.id).where(Webhook.failure.is_not(None))),
    }
    return [warning for warning, applies in found.items() if applies]


def attempt(db: Session, typed: str) -> views.AttemptDetail:
    """By its id, or by the reference on an error page."""
    wanted = typed.strip().lower()
    referred = select(Step.attempt_id).where(Step.reference == wanted)
    found = db.scalar(select(Attempt).where(or_(Attempt.id == wanted, Attempt.id.in_(referred))).limit(1))
    if found is None:
        raise NotFoundError(f"there is no attempt {typed.strip()!r}; it may have expired")
    steps = [
        views.StepView.model_validate(step) for step in db.scalars(select(Step).where(Step.attempt_id == found.id))
    ]
    grant = db.scalar(select(Grant).where(Grant.attempt_id == found.id).order_by(Grant.created_at.desc()).limit(1))
    # Read from the grant, so that a refresh writes nothing to the timeline.
    if grant and grant.rotated_at:
        last = grant.rotated_at[0]
        steps.append(
            views.StepView(
                name="refresh", first_at=last, at=last, times=grant.generation, reference="", reason=None, facts={}
            )
        )
    if grant and grant.revoked_at:
        ended, why = grant.revoked_at, {"detail": grant.revoked_why or ""}
        steps.append(
            views.StepView(name="revocation", first_at=ended, at=ended, times=1, reference="", reason=None, facts=why)
        )
    detail = views.AttemptDetail.model_validate(found)
    detail.steps = sorted(steps, key=lambda step: step.first_at)
    detail.grant_id = grant.id if grant and revocation.is_live(grant) else None
    return detail
