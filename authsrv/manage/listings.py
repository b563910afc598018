"""Every list, searched and paged by cursor. None counts or skips rows, so a page costs the same at any size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import ColumnElement, Select, false, or_, select, tuple_
from sqlalchemy.orm import Session, joinedload

from authsrv import clock
from authsrv.accounts import users
from authsrv.clients import reviews
from authsrv.core.db import models
from authsrv.core.db.models import Attempt, AuditEntry, Client, Grant, Resource, RuleRow, Step, User
from authsrv.manage import inputs, keys, views
from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError
from authsrv.resources import REGISTERED

V = TypeVar("V", bound=views.View)


class Page(BaseModel, Generic[V]):
    items: list[V]
    next_cursor: str | None


class Search(BaseModel):
    q: str = Field("", max_length=600, description="What to look for.")
    cursor: str = Field("", max_length=2000, description="The last page's next_cursor.")
    limit: int = Field(50, ge=1, le=500)

    @property
    def words(self) -> str:
        return self.q.strip()


class AttemptSearch(Search):
    outcome: Literal["", "connected", "refused", "unfinished"] = ""


class ClientSearch(Search):
    kind: Literal["", "document", "registered", "static"] = ""


class UserSearch(Search):
    group: str = ""


class AuditSearch(Search):
    actor: str = ""
    action: str = ""
    target: str = ""


def _position(cursor: str, kinds: Sequence[type]) -> list[Any]:
    try:
        values = jsontext.loads(secret.decode(cursor))
        if isinstance(values, list) and [type(value) for value in values] == list(kinds):  # noqa: SIM102
            if all(value.isprintable() if isinstance(value, str) else 0 <= value < 2**62 for value in values):
                return values
    except ValueError:
        pass
    raise InputError("the cursor is not one that this list gave; start again from the first page")


def _page(db: Session, view: type[V], query: Select[Any], search: Search, *order: Any, newest: bool = False) -> Page[V]:
    if search.cursor:
        after = tuple_(*_position(search.cursor, [column.type.python_type for column in order]))
        query = query.where(tuple_(*order) < after if newest else tuple_(*order) > after)
    rows = db.scalars(query.order_by(*(one.desc() if newest else one for one in order)).limit(search.limit + 1)).all()
    shown = rows[: search.limit]
    cursor = jsontext.dumps([getattr(shown[-1], column.key) for column in order]) if len(rows) > len(shown) else b""
    return Page(items=[view.model_validate(row) for row in shown], next_cursor=secret.encode(cursor) or None)


def _slice(view: type[V], rows: Sequence[object], search: Search) -> Page[V]:
    """For the few lists that are short by construction."""
    items = [view.model_validate(row) for row in rows]
    items = [item for item in items if search.words.lower() in str(list(item.model_dump().values())).lower()]
    end = (_position(search.cursor, [int])[0] if search.cursor else 0) + search.limit
    cursor = secret.encode(jsontext.dumps([end])) if end < len(items) else None
    return Page(items=items[end - search.limit : end], next_cursor=cursor)


def _containing(search: Search, *columns: Any) -> list[ColumnElement[bool]]:
    return [or_(*(column.icontains(search.words, autoescape=True) for column in columns))] if search.words else []


def _first_that_matches(db: Session, search: Search, *choices: ColumnElement[bool]) -> list[ColumnElement[bool]]:
    """For the long lists: whole values only, each tried against an index of its own."""
    if not search.words:
        return []
    return [next((one for one in choices if db.scalar(select(1).where(one).limit(1))), false())]


def attempts(db: Session, search: AttemptSearch) -> Page[views.AttemptView]:
    words = search.words
    by_reference = Attempt.id == db.scalar(select(Step.attempt_id).where(Step.reference == words.lower()).limit(1))
    user = users.find(db, words)
    # What a stranger can write comes last, so that it cannot shadow a cause.
    exact = [by_reference, Attempt.reason == words.lower(), Attempt.outcome == words.lower()]
    exact += [Attempt.user == (user.name if user else words), Attempt.client_id == words, Attempt.resource == words]
    named = Attempt.client_id.in_(select(Client.id).where(*_containing(search, Client.name)))
    loose = or_(
        named, *_containing(search, Attempt.id, Attempt.user, Attempt.client_id, Attempt.resource, Attempt.reason)
    )
    query = select(Attempt).where(*_first_that_matches(db, search, *exact, loose))
    if search.outcome:
        query = query.where(Attempt.outcome == search.outcome)
    return _page(db, views.AttemptView, query, search, Attempt.updated_at, Attempt.id, newest=True)


def resources(db: Session, search: Search) -> Page[views.ResourceView]:
    return _page(
        db,
        views.ResourceView,
        select(Resource).where(REGISTERED, *_containing(search, Resource.url)),
        search,
        Resource.key,
    )


def clients(db: Session, search: ClientSearch) -> Page[views.ClientView]:
    query = select(Client).where(*_containing(search, Client.id, Client.name))
    query = query.where(Client.kind == search.kind) if search.kind else query
    return _page(db, views.ClientView, query, search, Client.created_at, Client.id, newest=True)


def rules(db: Session, search: Search) -> Page[views.RuleView]:
    query = select(RuleRow).where(*_containing(search, RuleRow.id, RuleRow.pattern, RuleRow.verdict, RuleRow.note))
    return _page(db, views.RuleView, query, search, RuleRow.pattern, RuleRow.id)


def people(db: Session, search: UserSearch) -> Page[views.UserView]:
    folded = search.model_copy(update={"q": users.name_key(search.q)})
    query = select(User).where(*_containing(folded, User.name_key, User.email))
    if search.group:
        query = query.where(User.memberships.any(models.Membership.group_name == search.group.strip().lower()))
    return _page(db, views.UserView, query, search, User.name_key)


def grants(db: Session, search: Search) -> Page[views.GrantView]:
    words, user = search.words, users.find(db, search.words)
    resource_id = db.scalar(select(Resource.id).where(or_(Resource.url == words, Resource.key == words.rstrip("/"))))
    choices = [
        Grant.user_id == (user.id if user else ""),
        Grant.client_id == words,
        Grant.resource_id == (resource_id or ""),
    ]
    # The + 0 keeps SQLite off the index of expiry times, which would have it sort every live grant.
    live = (Grant.revoked_at.is_(None), Grant.expires_at + 0 > clock.now())
    query = select(Grant).where(*live, *_first_that_matches(db, search, *choices, Grant.id == words))
    query = query.options(joinedload(Grant.user).lazyload("*"), joinedload(Grant.client), joinedload(Grant.resource))
    return _page(db, views.GrantView, query, search, Grant.created_at, Grant.id, newest=True)


def audit(db: Session, search: AuditSearch) -> Page[views.AuditView]:
    words, entry = search.words, AuditEntry
    given = {name: value.strip() for name in ("actor", "action", "target") if (value := getattr(search, name))}
    choices = (entry.action == words, entry.actor == words, entry.target == words, entry.actor == f"user:{words}")
    query = select(entry).filter_by(**given).where(*_first_that_matches(db, search, *choices))
    return _page(db, views.AuditView, query, search, entry.id, newest=True)


def _whole_table(view: type[V], key: Any, *searched: Any) -> Callable[[Session, Search], Page[V]]:
    return lambda db, search: _page(
        db, view, select(key.class_).where(*_containing(search, key, *searched)), search, key
    )


@dataclass(frozen=True)
class Listing:
    view: type[views.View]
    read: Callable[[Session, Any], Page[Any]]
    search: type[Search] = Search

    def all(self, db: Session, limit: int | None = None, **filters: Any) -> list[Any]:
        try:
            search = self.search(limit=500, **filters)
        except ValidationError as error:
            raise inputs.explain(error, []) from None
        items: list[Any] = []
        while True:
            page = self.read(db, search)
            items += page.items
            if page.next_cursor is None or (limit and len(items) >= limit):
                return items[:limit]
            search.cursor = page.next_cursor


LISTINGS = {
    "attempts": Listing(views.AttemptView, attempts, AttemptSearch),
    "resources": Listing(views.ResourceView, resources),
    "clients": Listing(views.ClientView, clients, ClientSearch),
    "rules": Listing(views.RuleView, rules),
    "reviews": Listing(views.ReviewView, lambda db, search: _slice(views.ReviewView, reviews.pending(db), search)),
    "users": Listing(views.UserView, people, UserSearch),
    "groups": Listing(views.GroupView, _whole_table(views.GroupView, models.Group.name, models.Group.description)),
    "providers": Listing(
        views.ProviderView, _whole_table(views.ProviderView, models.Provider.name, models.Provider.issuer)
    ),
    "services": Listing(views.ServiceView, _whole_table(views.ServiceView, models.Service.name, models.Service.label)),
    "workloads": Listing(
        views.WorkloadView, _whole_table(views.WorkloadView, models.Workload.name, models.Workload.issuer)
    ),
    "grants": Listing(views.GrantView, grants),
    "signing-keys": Listing(
        views.SigningKeyView, lambda db, search: _slice(views.SigningKeyView, keys.every(db), search)
    ),
    "api-keys": Listing(views.ApiKeyView, _whole_table(views.ApiKeyView, models.ApiKey.name)),
    "webhooks": Listing(views.WebhookView, _whole_table(views.WebhookView, models.Webhook.id, models.Webhook.origin)),
    "audit": Listing(views.AuditView, audit, AuditSearch),
}
