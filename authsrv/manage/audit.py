"""The audit log, which can only be read."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.models import AuditEntry
from authsrv.manage.base import listing
from authsrv.manage.base.kind import Kind
from authsrv.manage.base.listing import Listing, Moment, Page, Search, View


class AuditView(View):
    at: Moment
    actor: str
    action: str
    target: str
    details: dict[str, Any]


class AuditSearch(Search):
    actor: str = ""
    action: str = ""
    target: str = ""


def search_entries(db: Session, search: AuditSearch) -> Page[AuditView]:
    words = search.words
    filters = {name: value.strip() for name in ("actor", "action", "target") if (value := getattr(search, name))}
    matching = listing.first_that_matches(
        db,
        search,
        AuditEntry.action == words,
        AuditEntry.actor == words,
        AuditEntry.target == words,
        AuditEntry.actor == f"user:{words}",
    )
    query = select(AuditEntry).filter_by(**filters).where(*matching)
    return listing.page(db, AuditView, query, search, AuditEntry.id, newest=True)


KIND = Kind(
    "audit", "Who changed, approved or revoked what.", Listing(AuditView, search_entries, "No entries.", AuditSearch)
)
