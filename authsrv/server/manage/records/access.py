"""The access review: who can reach which MCP server, why, what they may call there, and when they last did."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cachetools import LRUCache
from pydantic import Field
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text
from authsrv.server import resources
from authsrv.server.access import facts, possible_clients, reach
from authsrv.server.access.facts import UserFacts
from authsrv.server.access.reach import Access
from authsrv.server.accounts import users
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Membership, Resource, User
from authsrv.server.core.db.statements import among
from authsrv.server.core.records import last_uses
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View
from authsrv.server.manage.people import groups
from authsrv.server.tools import enforcement, rulebooks
from authsrv.server.tools.tool_verdicts import SortedTools, ToolSorter

UNUSED_AFTER_DAYS = 90
_MAX_EXAMINED = 20_000
"""The pairs of a user and a server that one page looks at. If few match, the page is short, and not the last."""
_USERS = 0
_MACHINES = 1


class AccessView(View):
    name: str = Field(description="A user's name, or a machine's client's.")
    kind: Literal["user", "machine"]
    subject: str = Field(description="The user's id, or the client's.")
    server: str = Field(description="Its short name.")
    resource: str
    can_reach: bool
    reason: str
    scopes: Sequence[str] = Field(description="Those that some app may be given.")
    tools_allowed: Sequence[str]
    tools_asked: Sequence[str]
    tools_denied: Sequence[str]
    tools_conditional: Sequence[str] = Field(description="The verdict on these depends on the arguments or the app.")
    last_used_at: Moment | None = Field(description="Their last call there, or their last token for it.")
    unused: bool = Field(description=f"They can reach it, and have not used it for {UNUSED_AFTER_DAYS} days.")


class AccessSearch(Search, extra="forbid"):
    q: str = Field("", max_length=600, description="Part of a user's or a machine's name.")
    user: str = Field("", max_length=300)
    group: str = Field("", max_length=300)
    resource: str = Field("", max_length=600)
    unused: bool = Field(False, description=f"Only access that has gone unused for {UNUSED_AFTER_DAYS} days.")
    refused: bool = Field(False, description="Also what they cannot reach, with the reason.")


@dataclass(frozen=True)
class _Server:
    id: str
    key: str
    url: str
    short_name: str
    created_at: float
    remark: str
    """What holds for everyone who reaches it."""
    tools: ToolSorter


@dataclass(frozen=True)
class _Subject:
    place: tuple[int, str]
    """In the order of the report: users by name, then machines by id."""
    id: str
    name: str
    created_at: float
    groups: tuple[str, ...]
    access: Mapping[str, Access]
    must_sign_in: bool = False
    """Their identity provider has not confirmed them lately. Signing in there gives them all of it back."""

    @property
    def is_machine(self) -> bool:
        return self.place[0] == _MACHINES


def _remark(db: Session, resource: Resource) -> str:
    remarks = [" It needs a second factor."] if resource.second_factor else []
    if resource.paused_at is not None:
        remarks.append(" It is paused.")
    if public := rulebooks.public_tools(resource):
        remarks.append(
            f" Without signing in, anyone may call {text.clean(', '.join(public), 300)}, unless a rule restricts it."
        )
    is_in_doubt = not resource.is_served and enforcement.status(resource).state == "unconfirmed"
    if is_in_doubt and rulebooks.has_rules(db, resource):
        remarks.append(" No guard has confirmed its tool rules.")
    return "".join(remarks)


class _Review:
    """One search. The servers and the rules are those of its start, and each page reads its own users."""

    def __init__(self, db: Session, search: AccessSearch) -> None:
        offered = select(Resource).where(resources.OFFERED)
        if search.resource.strip():
            offered = offered.where(Resource.id == resources.require_typed(db, search.resource).id)
        self._servers = [
            _Server(
                one.id,
                one.key,
                one.url,
                str(one.short_name),
                one.created_at,
                _remark(db, one),
                ToolSorter(rulebooks.load(db, one)),
            )
            for one in db.scalars(offered).all()
        ]
        self._servers.sort(key=lambda server: server.short_name)  # As cursors compare, whatever the collation.
        self._keys = [server.key for server in self._servers]
        self._search = search
        self._of_search = listing.containing(search, User.name, User.display_name)
        if search.user.strip():
            self._of_search.append(User.id == users.require(db, search.user).id)
        if search.group.strip():
            self._of_search.append(User.memberships.any(Membership.group_name == groups.require(db, search.group).name))
        self._examiner = reach.Examiner(db)
        self._known_since = last_uses.known_since(db)
        self._unused_before = clock.now() - UNUSED_AFTER_DAYS * 86400
        self._by_facts: LRUCache[UserFacts, Mapping[str, Access]] = LRUCache(max(50_000 // (len(self._keys) + 1), 1))

    def page(self, db: Session, search: Search) -> Page[AccessView]:
        """A cursor is the place of a subject, and the short name of the last server that was looked at for them."""
        section, key, last_server = (
            listing.parse_cursor(search.cursor, [int, str, str]) if search.cursor else (0, "", "")
        )
        items: list[AccessView] = []
        examined = 0
        for batch in self._batches(db, section, key, size=search.limit // (len(self._servers) + 1) + 2):
            uses = last_uses.of(db, [one.id for one in batch], are_machines=batch[0].is_machine)
            for subject in batch:
                done = last_server if subject.place == (section, key) else ""
                for server in (one for one in self._servers if one.short_name > done):
                    item = self._item(subject, server, uses.get((subject.id, server.id)))
                    examined += 1
                    if (item and len(items) == search.limit) or examined > _MAX_EXAMINED:
                        return Page(items=items, next_cursor=listing.make_cursor([*subject.place, done]))
                    items += [item] if item else []
                    done = server.short_name
        return Page(items=items, next_cursor=None)

    def _batches(self, db: Session, section: int, key: str, size: int) -> Iterator[list[_Subject]]:
        """From this place on."""
        if not self._servers:
            return
        if section == _USERS:
            from_here = User.name_key >= key
            while batch := self._users(db, from_here, size):
                yield batch
                from_here = User.name_key > batch[-1].place[1]
        if not (self._search.user.strip() or self._search.group.strip()):
            yield from ([one] for one in self._machines(db, key if section == _MACHINES else ""))

    def _users(self, db: Session, from_here: ColumnElement[bool], size: int) -> list[_Subject]:
        query = select(User.id, User.name_key, User.created_at).where(from_here, *self._of_search)
        rows = db.execute(query.order_by(User.name_key).limit(size)).all()
        by_id = facts.read_all(db, User, among(db, User.id, [row.id for row in rows]))
        scopeless = reach.scopeless_grants(db, by_id)
        subjects = []
        for user_id, name_key, created_at in rows:
            confirmed_until = by_id[user_id].confirmed_until
            must_sign_in = confirmed_until is not None and confirmed_until <= clock.now()
            user = replace(by_id[user_id], confirmed_until=None)
            if user not in self._by_facts:  # Users' facts are equal if all that decides is.
                self._by_facts[user] = self._examiner.of_user(user, self._keys)
            access = reach.with_earlier_grants(self._by_facts[user], scopeless.get(user_id, ()))
            subjects.append(
                _Subject((_USERS, name_key), user_id, user.name, created_at, user.groups, access, must_sign_in)
            )
        return subjects

    def _machines(self, db: Session, first_id: str) -> Iterator[_Subject]:
        for way in possible_clients.machines(db, rulebook.load(db)):
            client_id = way.client.id
            client = db.get(Client, client_id) if client_id >= first_id else None
            name = client.name if client and client.kind == "static" else client_id
            if client_id >= first_id and self._search.words.casefold() in name.casefold():
                access = self._examiner.of_machine(way, self._keys)
                yield _Subject((_MACHINES, client_id), client_id, name, client.created_at if client else 0, (), access)

    def _item(self, subject: _Subject, server: _Server, last_used_at: float | None) -> AccessView | None:
        """None if the search leaves it out."""
        access = subject.access[server.key]
        idle_since = max(last_used_at or max(subject.created_at, server.created_at), self._known_since)
        is_unused = access.allowed and idle_since < self._unused_before
        if (self._search.unused and not is_unused) or not (access.allowed or self._search.refused):
            return None
        reason = access.why
        tools = SortedTools()
        if access.allowed:
            reason += " Only with an app that an admin has allowed." if access.denies_other_apps else ""
            reason += " They must first sign in again at their identity provider." if subject.must_sign_in else ""
            reason += server.remark
            tools = server.tools.sort(subject.id, subject.groups, subject.id if subject.is_machine else "")
        return AccessView.model_construct(
            name=subject.name,
            kind="machine" if subject.is_machine else "user",
            subject=subject.id,
            server=server.short_name,
            resource=server.url,
            can_reach=access.allowed,
            reason=reason,
            scopes=access.scopes,
            tools_allowed=tools.allow,
            tools_asked=tools.ask,
            tools_denied=tools.deny,
            tools_conditional=tools.depends,
            last_used_at=last_used_at,
            unused=is_unused,
        )


class _Reader:
    def __init__(self) -> None:
        self._review: _Review | None = None

    def __call__(self, db: Session, search: AccessSearch) -> Page[AccessView]:
        self._review = self._review or _Review(db, search)
        return self._review.page(db, search)


KIND = Kind(
    "access",
    "Who can reach which MCP server, and what they may call there.",
    Listing(
        AccessView,
        lambda db, search: _Review(db, search).page(db, search),
        "Nobody has such access. With --refused, it says why not.",
        AccessSearch,
        new_reader=_Reader,
    ),
)
