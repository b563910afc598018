"""How the server is doing: the console's first page."""

from collections import Counter
from datetime import UTC, date, datetime
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.mcp.health import ServerState
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Grant, Resource, ReviewRequest, Service, Tally, Tool, User, Webhook
from authsrv.server.core.records import timeline
from authsrv.server.core.settings import Settings
from authsrv.server.manage.people import groups, twins
from authsrv.server.resources import OFFERED, REGISTERED
from authsrv.server.tools import call_tallies, enforcement, health, rulebooks

DAYS = 14
_HELD_TOOLS = select(func.count()).select_from(Tool).where(Tool.held)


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
    installation_warnings: list[str] = Field(exclude=True)
    """Those of `warnings` that are not about a server's health."""
    call_days: list[call_tallies.CallDay]
    call_losses: list[str]
    held_tools: int


def overview(db: Session, settings: Settings) -> Overview:
    today = int(clock.now() // 86400)
    tallies = db.scalars(select(Tally).where(Tally.day > today - DAYS)).all()
    per_day: Counter[tuple[int, bool]] = Counter()
    causes: Counter[str] = Counter()
    for tally in tallies:
        per_day[tally.day, tally.kind == timeline.CONNECTED] += tally.count
        causes[tally.kind] += tally.count
    del causes[timeline.CONNECTED]
    about_installation = installation_warnings(db, settings)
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
        pending_reviews=count_pending_reviews(db),
        call_days=call_tallies.days(db, DAYS),
        call_losses=call_tallies.losses(db, DAYS),
        held_tools=count_held_tools(db),
        warnings=[*_failing_or_paused(db), *about_installation],
        installation_warnings=about_installation,
    )


def waiting(db: Session) -> dict[str, int]:
    """How many things wait for an admin, by the path of their list."""
    failing = select(func.count()).select_from(Webhook).where(Webhook.failure.is_not(None))
    counts = (query.scalar_subquery() for query in (_waiting_clients(), _HELD_TOOLS, failing))
    clients, tools, webhooks = db.execute(select(*counts)).one()
    return {"reviews": clients + tools, "webhooks": webhooks}


def _waiting_clients() -> Any:
    return select(func.count(ReviewRequest.client_id.distinct())).where(ReviewRequest.expires_at > clock.now())


def count_pending_reviews(db: Session) -> int:
    return db.scalar(_waiting_clients()) or 0


def count_held_tools(db: Session) -> int:
    return db.scalar(_HELD_TOOLS) or 0


def _any(db: Session, query: Any) -> bool:
    return db.scalar(query.limit(1)) is not None


def servers_worst_first(db: Session, limit: int) -> list[tuple[Resource, ServerState]]:
    offered = db.scalars(select(Resource).where(OFFERED)).all()
    states = health.states(db, offered)

    def place(resource: Resource) -> tuple[int, str]:
        return {"failing": 0, "paused": 1}.get(states[resource.key].health, 2), resource.label.casefold()

    return [(resource, states[resource.key]) for resource in sorted(offered, key=place)[:limit]]


def _failing_or_paused(db: Session) -> list[str]:
    warnings = []
    offered = db.scalars(select(Resource).where(OFFERED)).all()
    states = health.states(db, offered)
    for state in ("failing", "paused"):
        if names := sorted(str(resource.short_name) for resource in offered if states[resource.key].health == state):
            warnings.append(f"{state.capitalize()}: {text.clean(', '.join(names), 300)}. See `authsrv status`.")
    return warnings


def installation_warnings(db: Session, settings: Settings) -> list[str]:
    keys = db.scalars(select(Resource.key).where(REGISTERED).limit(100))
    has_public_resource = any(not key.startswith(("http://", "https://localhost", "https://127.")) for key in keys)
    warnings = [f"The file was not reloaded, and the earlier servers stay: {why}" for why in health.file_mistakes(db)]
    if settings.issuer_url.is_loopback and has_public_resource:
        warnings.append(
            "The issuer is on loopback, so only clients on this machine can connect. "
            "Set AUTHSRV_ISSUER to a public URL."
        )
    if settings.issuer_url.scheme == "https" and not settings.trusted_proxies:
        warnings.append("AUTHSRV_TRUSTED_PROXIES is empty, so all users share the proxy's address and its rate limits.")
    if not settings.rate_limits:
        warnings.append("Rate limits are off.")
    if settings.access_token_ttl < 600:
        lifetime = text.describe_duration(settings.access_token_ttl)
        warnings.append(f"Access tokens last {lifetime}, so some clients refresh constantly.")
    if settings.fetch_allow_networks:
        warnings.append(
            "AUTHSRV_FETCH_ALLOW_NETWORKS lets any signed-in user make this server fetch from a private network."
        )
    if rulebook.load(db).options.default == "trust":
        warnings.append("The default verdict is trust: every document client on the web is shown as trusted by you.")
    if _any(db, select(Client.id).where(Client.kind == "static", Client.unsafe_without_pkce)):
        warnings.append("A client is excused from PKCE.")
    if _any(db, select(Webhook.id).where(Webhook.failure.is_not(None))):
        warnings.append("A webhook is failing.")
    if unenforced := [resource.label for resource in enforcement.in_doubt(db)]:
        labels = text.clean(", ".join(unenforced), 300)
        warnings.append(f"No guard has confirmed the tool rules of {labels}: see `authsrv tool rule list`.")
    if outdated := [resource.label for resource in rulebooks.with_rules(db) if enforcement.judges_only_tools(resource)]:
        labels = text.clean(", ".join(outdated), 300)
        warnings.append(
            f"The guard of {labels} judges only tools, and lets MCP resources and prompts pass. It denies what a rule "
            "with a condition, a daily limit or a user might restrict. Upgrade it; this note goes within 15 minutes."
        )
    for name in db.scalars(select(Service.name).where(Service.new_server != "").order_by(Service.name)):
        warnings.append(f"The service {name} names a new authorization server: see `authsrv service list`.")
    for name, earlier in islice(groups.undecided(db).items(), 10):
        warnings.append(f"The group {name} has the name and the restrictions of {earlier}: see `authsrv group list`.")
    if found := twins.count(db):
        warnings.append(f"{text.count(found, 'account')} may be someone's second: see `authsrv twin list`.")
    return warnings
