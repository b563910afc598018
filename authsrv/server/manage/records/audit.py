"""The audit log, which can only be read."""

import json
from typing import Any

from sqlalchemy import ColumnElement, Text, cast, or_, select
from sqlalchemy.orm import Session

from authsrv.server import resources
from authsrv.server.accounts import users
from authsrv.server.core.db import text_search
from authsrv.server.core.db.models import AuditEntry, Client, Resource
from authsrv.server.core.records.differences import describe_value
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import EventSearch, Listing, Moment, Page, View

_MAX_NAMESAKES = 500
_MAX_SOUGHT_IN_DETAILS = 10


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


def _is_actor(typed: str) -> ColumnElement[bool]:
    return AuditEntry.actor.in_([typed, f"user:{typed}"])


def _as_logged(db: Session, typed: str) -> list[str]:
    """The console shows a resource and a client by its name, and the log has its URL or id."""
    resource_urls = db.scalars(select(Resource.url).where(resources.named(typed)))
    client_ids = db.scalars(select(Client.id).where(text_search.is_named(Client.name, typed)).limit(_MAX_NAMESAKES))
    return [typed, *resource_urls, *client_ids]


def _mentions(db: Session, words: str) -> ColumnElement[bool]:
    """A user's name and an action are found by index. Anything else is looked for in every column."""
    if user := users.find(db, words):
        return or_(_is_actor(user.name), AuditEntry.target == user.name, AuditEntry.user == user.name)
    is_that_action = AuditEntry.action == words.lower()
    if db.scalar(select(1).where(is_that_action).limit(1)):
        return is_that_action
    names = _as_logged(db, words)
    # In the details, a letter that is not ASCII is an escape, which differs with its case.
    escaped = (json.dumps(spelling)[1:-1].lower() for spelling in (words, words.lower(), words.title()))
    in_details = dict.fromkeys([*escaped, *map(str.lower, names[:_MAX_SOUGHT_IN_DETAILS])])
    return or_(
        AuditEntry.target.in_(names),
        *(text_search.contains(column, words) for column in (AuditEntry.actor, AuditEntry.action, AuditEntry.target)),
        *(text_search.contains(cast(AuditEntry.details, Text), name) for name in in_details),
    )


def search_entries(db: Session, search: AuditSearch) -> Page[AuditView]:
    matching = [_mentions(db, search.words)] if search.words else []
    if actor := search.actor.strip():
        matching.append(_is_actor(actor))
    if action := search.action.strip():
        matching.append(AuditEntry.action == action)
    if target := search.target.strip():
        matching.append(AuditEntry.target.in_(_as_logged(db, target)))
    within = search.within(AuditEntry.at)
    query = select(AuditEntry).where(*matching, *within)
    # In the order of ids, a range long ago would be reached only by reading every later entry.
    order = (AuditEntry.at, AuditEntry.id) if within else (AuditEntry.id,)
    return listing.page(db, AuditView, query, search, *order, newest=True)


KIND = Kind(
    "audit", "Who changed, approved or revoked what.", Listing(AuditView, search_entries, "No entries.", AuditSearch)
)
