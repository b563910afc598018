"""The call log, which can only be read."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from authsrv.protocol.mcp import anonymous, calls, recorded
from authsrv.server import resources
from authsrv.server.accounts import users
from authsrv.server.core.db import text_search
from authsrv.server.core.db.models import LoggedCall, Resource
from authsrv.server.manage.base import inputs, listing
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import EventSearch, Listing, Moment, Page, Search, View
from authsrv.server.tools import approvals

_PROBED_ROWS = 2000
_WHEN_EMPTY = (
    "No calls match. A guard or proxy that runs outside authsrv reports calls only if it has the resource's secret. "
    "In a search, give names and ids whole, as `user list` and `tool list` show them. A tool's may hold a *."
)


def _read_arguments(stored: object) -> object:
    return recorded.for_showing(stored) if isinstance(stored, str) else stored


class CallView(View):
    at: Moment
    user: str | None
    tool: str
    outcome: str
    cause: str | None = Field(description="Why it was not run.")
    resource: str
    duration_ms: float
    rule: str | None = Field(description="The id of the tool rule that decided.")
    reference: str | None
    client_id: str = Field(description="For a caller who had not signed in, their address.")
    grant_id: str | None
    subject: str = Field(description="It is `anonymous` for a caller who had not signed in.")
    trace_id: str | None
    organization: str | None
    approval: str | None = Field(description="The id of the approval that it waited for, spent or was denied by.")
    approval_outcome: str | None = Field(
        None, description="For a call that waited: waiting, allowed, denied, expired or void. The feed lacks it."
    )
    decided_by: str | None
    decided_with: str | None = Field(description="session or passkey.")
    arguments: Annotated[dict[str, Any] | None, BeforeValidator(_read_arguments)] = Field(
        description="Those that a rule records. A viewer never gets them."
    )

    def hide_from_viewer(self) -> None:
        self.arguments = None


class CallSearch(EventSearch, extra="forbid"):
    q: str = Field("", max_length=600, description="A reference, or a whole user, tool, resource or id.")
    user: str = Field("", max_length=300)
    resource: str = Field("", max_length=600)
    tool: str = Field("", max_length=300, description="A name, or a glob such as get_*.")
    client: str = Field("", max_length=600, description="A client's id.")
    outcome: str = Field("", max_length=60, description=f"One of {', '.join(calls.OUTCOMES)}.")


def _user_as_logged(db: Session, typed: str) -> tuple[Any, str]:
    """The column and its value. The log may have a user who has since been removed or renamed."""
    user = users.find(db, typed)
    if user is None and typed.lower() == anonymous.SUBJECT:
        return LoggedCall.subject, anonymous.SUBJECT
    return LoggedCall.user, user.name if user else typed


def _resource_as_logged(db: Session, typed: str) -> str:
    if "://" not in typed:
        short_name_first = (Resource.short_name == typed.lower()).desc()
        return db.scalar(select(Resource.url).where(resources.named(typed)).order_by(short_name_first)) or typed
    is_logged = db.scalar(select(1).where(LoggedCall.resource == typed).limit(1))
    return typed if is_logged else resources.require_typed(db, typed).url


def find_reference(db: Session, typed: str) -> str | None:
    """The reference of a logged call, if this text has one."""
    reference = listing.reference_in(typed)
    if reference is None:
        return None
    return db.scalar(select(LoggedCall.reference).where(LoggedCall.reference == reference).limit(1))


def _wanted_values(db: Session, search: CallSearch) -> list[tuple[Any, str]]:
    """Each column that the search limits, with the value that it must have."""
    user = search.user.strip()
    resource = search.resource.strip()
    outcome = search.outcome.strip()
    wanted = [
        _user_as_logged(db, user) if user else (LoggedCall.user, ""),
        (LoggedCall.tool, search.tool.strip()),
        (LoggedCall.client_id, search.client.strip()),
        (LoggedCall.outcome, outcome and inputs.require_choice("an outcome", outcome, calls.OUTCOMES)),
        (LoggedCall.resource, resource and _resource_as_logged(db, resource)),
    ]
    if search.words:
        wanted.insert(0, _meaning_of(db, search.words))
    return [(column, value) for column, value in wanted if value]


def _meaning_of(db: Session, words: str) -> tuple[Any, str]:
    if reference := find_reference(db, words):
        return LoggedCall.reference, reference
    named_resource = db.scalar(select(Resource.url).where(resources.named(words)).limit(1))
    candidates = [
        _user_as_logged(db, words),
        (LoggedCall.client_id, words),
        (LoggedCall.resource, named_resource or words),
    ]
    if re.fullmatch("[0-9a-f]{24}|[0-9a-f]{32}", words):  # Only then, since these columns have no index.
        candidates.append((LoggedCall.approval if len(words) == 24 else LoggedCall.trace_id, words))
    for column, value in candidates:
        if db.scalar(select(1).where(column == value).limit(1)):
            return column, value
    return LoggedCall.tool, words


def _by_best_index(db: Session, wanted: list[tuple[Any, str]], within: list[ColumnElement[bool]]) -> list[Any]:
    """The conditions, written so that only the rarest value is looked up in its index.

    SQLite does not know which value is rare, and might read every call to a resource to find one user's.
    """

    def matches(pair: tuple[Any, str]) -> int:
        column, value = pair
        some = select(1).where(column == value, *within).limit(_PROBED_ROWS)
        return db.scalar(select(func.count()).select_from(some.subquery())) or 0

    rarest_first = sorted(wanted, key=matches) if len(wanted) > 1 else wanted
    indexed = [column == value for column, value in rarest_first[:1]]
    return indexed + [column + "" == value for column, value in rarest_first[1:]]  # An expression has no index.


def search_calls(db: Session, search: CallSearch) -> Page[CallView]:
    within = search.within(LoggedCall.at)
    exact = []
    globs = []
    for column, value in _wanted_values(db, search):
        if column is LoggedCall.tool and "*" in value:
            globs.append(text_search.matches(column, value))
        else:
            exact.append((column, value))
    query = select(LoggedCall).where(*_by_best_index(db, exact, within), *globs, *within)
    page = listing.page(db, CallView, query, search, LoggedCall.at, LoggedCall.position, newest=True)
    _add_approval_outcomes(db, page.items)
    return page


def of_subject(db: Session, subject: str, search: Search) -> Page[CallView]:
    """One user's calls under all their names, the last to end first. The first page begins with those that run."""
    theirs = select(LoggedCall).where(LoggedCall.subject == subject)
    page = listing.page(db, CallView, theirs.where(LoggedCall.position > 0), search, LoggedCall.position, newest=True)
    if not search.cursor:
        running = theirs.where(LoggedCall.position < 0).order_by(LoggedCall.position).limit(search.limit)
        page.items[:0] = map(CallView.model_validate, db.scalars(running))
    _add_approval_outcomes(db, page.items)
    return page


def _add_approval_outcomes(db: Session, found: list[CallView]) -> None:
    waited = [(call, call.approval) for call in found if call.outcome == "waiting" and call.approval]
    outcomes = approvals.outcomes(db, {approval_id for _, approval_id in waited})
    for call, approval_id in waited:
        call.approval_outcome = outcomes[approval_id]


KIND = Kind(
    "calls",
    "Who called which tool, and what came of it.",
    Listing(CallView, search_calls, _WHEN_EMPTY, CallSearch),
)
