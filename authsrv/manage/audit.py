"""The audit log, which can only be read."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import resources
from authsrv.accounts import users
from authsrv.core.db.models import AuditEntry, Resource
from authsrv.core.records.differences import describe_value
from authsrv.manage.base import listing
from authsrv.manage.base.kind import Kind
from authsrv.manage.base.listing import EventSearch, Listing, Moment, Page, View


class AuditView(View):
    at: Moment
    actor: str
    action: str
    target: str
    details: dict[str, Any]


def readable_details(entry: AuditView) -> list[tuple[str, str | None, str]]:
    """Each detail's name, its earlier value if it was changed, and its value, all in words."""
    if "changes" not in entry.details:
        return [(name, None, _in_words(name, value)) for name, value in entry.details.items()]
    lines: list[tuple[str, str | None, str]] = []
    for change in entry.details["changes"]:
        before = None if change["before"] is None else describe_value(change["before"])
        lines.append((change["field"], before, describe_value(change["after"])))
    return lines


def _in_words(name: str, value: object) -> str:
    return listing.format_time(value) if name.endswith("_at") and isinstance(value, float) else describe_value(value)


def in_one_line(entry: AuditView) -> str:
    details = readable_details(entry)
    return "; ".join(f"{name}: {before} → {after}" if before else f"{name}: {after}" for name, before, after in details)


class AuditSearch(EventSearch):
    actor: str = ""
    action: str = ""
    target: str = ""


def _as_logged(db: Session, typed: str) -> str:
    """The log has a user's name in one spelling, and a resource by its URL. Return that for what was typed."""
    if not typed:
        return typed
    if user := users.find(db, typed):
        return user.name
    return db.scalar(select(Resource.url).where(resources.named(typed)).limit(1)) or typed


def search_entries(db: Session, search: AuditSearch) -> Page[AuditView]:
    words = search.words
    as_logged = _as_logged(db, words)
    filters = {name: value.strip() for name in ("actor", "action", "target") if (value := getattr(search, name))}
    matching = listing.first_that_matches(
        db,
        search,
        AuditEntry.action == words.lower(),
        AuditEntry.actor == words,
        AuditEntry.target == words,
        AuditEntry.actor == f"user:{words}",
        AuditEntry.target == as_logged,
        AuditEntry.actor == f"user:{as_logged}",
    )
    within = search.within(AuditEntry.at)
    query = select(AuditEntry).filter_by(**filters).where(*matching, *within)
    # In the order of ids, a range long ago would be reached only by reading every later entry.
    order = (AuditEntry.at, AuditEntry.id) if within else (AuditEntry.id,)
    return listing.page(db, AuditView, query, search, *order, newest=True)


KIND = Kind(
    "audit", "Who changed, approved or revoked what.", Listing(AuditView, search_entries, "No entries.", AuditSearch)
)
