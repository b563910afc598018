"""The facts that entitlement is decided on, and reading them from the database.

A field is read from the column of the same name. A change to any field that is compared makes `reconcile` judge the
affected grants again, so a new field needs nothing else to take effect on current tokens.
"""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sqlalchemy import ColumnElement, Text, bindparam, cast, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.policy import Subject
from authsrv.server.clients import rulebook
from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import Client, Group, Membership, Provider, Resource, SignIn, User
from authsrv.server.core.db.prepared import RowReader


@dataclass(frozen=True)
class GrantFacts:
    """A grant that exists, or one that is being asked for."""

    kind: str
    scopes: Sequence[str]
    """The scopes to be judged: those that the grant holds, or those that a request wants."""
    redirect_uri: str = ""
    sign_in: SignIn | None = None


@dataclass(frozen=True)
class UserFacts:
    # These go into tokens and records. No decision rests on them.
    id: str = field(compare=False)
    name: str = field(compare=False)
    display_name: str = field(compare=False)
    email: str | None = field(compare=False)
    external_id: str | None = field(compare=False)

    app: str | None
    role: str
    disabled: bool
    confirmed_until: float | None
    groups: tuple[str, ...]
    only_resources: frozenset[str] | None
    """For a guest: the keys of the resources that their groups list. None if no group of theirs has such a list."""


@dataclass(frozen=True)
class ClientFacts:
    id: str
    kind: str
    redirect_uris: tuple[str, ...] = ()
    grant_types: tuple[str, ...] = ()
    disabled: bool = False
    changed: bool = False
    require_dpop: bool = False
    only_resources: tuple[str, ...] | None = None
    only_scopes: tuple[str, ...] | None = None

    @cached_property
    def subject(self) -> Subject:
        return Subject(self.kind, self.id, self.redirect_uris, self.changed)


@dataclass(frozen=True)
class ResourceFacts:
    id: str
    url: str
    key: str
    scopes: Mapping[str, str]
    groups: tuple[str, ...]
    admins_only: bool
    scope_groups: Mapping[str, Sequence[str]]
    default_verdict: str | None
    second_factor: bool
    require_dpop: bool
    personal_tokens: bool
    exchanges: Mapping[str, Sequence[str]]
    tool_groups: tuple[str, ...]
    sign_in: str
    portal: bool
    served_path: str | None

    # These shape a new token. No decision rests on them.
    default_scopes: tuple[str, ...] = field(compare=False)
    algorithm: str = field(compare=False)
    pass_email: bool = field(compare=False)


@dataclass(frozen=True)
class ProviderFacts:
    id: str
    label: str = field(compare=False)
    vouch_clients: tuple[str, ...]
    vouch_resources: tuple[str, ...]
    pass_claims: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Facts:
    grant: GrantFacts
    user: UserFacts | None
    """None for a machine, which acts as itself."""
    client: ClientFacts
    resource: ResourceFacts
    rules: rulebook.PolicyRules
    now: float
    provider: ProviderFacts | None = None
    """The identity provider that the user signed in with."""
    acting_resource: ResourceFacts | None = None
    """For a token exchange: the resource that holds the new token."""


USERS = RowReader(UserFacts, User)
CLIENTS = RowReader(ClientFacts, Client)
RESOURCES = RowReader(ResourceFacts, Resource)
PROVIDERS = RowReader(ProviderFacts, Provider)
READERS: dict[Any, RowReader[Any]] = {User: USERS, Client: CLIENTS, Resource: RESOURCES, Provider: PROVIDERS}

_GROUP_COLUMNS = (Membership.group_name, cast(Group.only_resources, Text))

# One row for each of the user's groups, or a single row.
_PARTIES = (
    select(*CLIENTS.columns, *RESOURCES.columns, *USERS.columns, *_GROUP_COLUMNS, rulebook.VERSION_QUERY)
    .select_from(Client)
    .join(Resource, Resource.id == bindparam("resource_id"))
    .outerjoin(User, User.id == bindparam("user_id"))
    .outerjoin(Membership, Membership.user_id == User.id)
    .outerjoin(Group, Group.name == Membership.group_name)
    .where(Client.id == bindparam("client_id"))
)
_CLIENT_PART = slice(0, len(CLIENTS.columns))
_RESOURCE_PART = slice(_CLIENT_PART.stop, _CLIENT_PART.stop + len(RESOURCES.columns))
_USER_PART = slice(_RESOURCE_PART.stop, _RESOURCE_PART.stop + len(USERS.columns))
_GROUP_PART = slice(_USER_PART.stop, _USER_PART.stop + len(_GROUP_COLUMNS))
_VERSION_COLUMN = _GROUP_PART.stop

_PROVIDER_BY_ID = select(*PROVIDERS.columns).where(Provider.id == bindparam("id"))
_RESOURCE_BY_KEY = select(*RESOURCES.columns).where(Resource.key == bindparam("key"))


def read(
    db: Session,
    grant: GrantFacts,
    user_id: str | None,
    client_id: str,
    resource_id: str,
    acting_resource_key: str | None = None,
) -> Facts:
    """The present facts about one grant."""
    rows = prepared.run(db, _PARTIES, user_id=user_id, client_id=client_id, resource_id=resource_id)
    if not rows or (user_id and rows[0][_USER_PART.start] is None):
        raise Refusal(
            "access_denied",
            "The account, the app or the MCP server has just been removed.",
            reason="grant revoked",
            remedy="None, unless it was removed by mistake.",
        )
    first = rows[0]
    user = _user_facts(first[_USER_PART], (row[_GROUP_PART] for row in rows)) if user_id else None
    provider_id = grant.sign_in.provider_id if grant.sign_in else None
    return Facts(
        grant=grant,
        user=user,
        client=CLIENTS.build_cached(first[_CLIENT_PART]),
        resource=RESOURCES.build_cached(first[_RESOURCE_PART]),
        rules=rulebook.load_version(db, first[_VERSION_COLUMN]),
        now=clock.now(),
        provider=read_provider(db, provider_id) if provider_id else None,
        acting_resource=read_resource(db, acting_resource_key) if acting_resource_key else None,
    )


def _user_facts(columns: Sequence[Any], group_rows: Iterable[Sequence[Any]]) -> UserFacts:
    groups = []
    only_resources = None
    for name, listed in group_rows:
        if name:
            groups.append(name)
        if listed is not None:
            only_resources = _parse_keys(listed).union(only_resources or ())
    user: UserFacts = USERS.build(columns, groups=tuple(sorted(groups)), only_resources=only_resources)
    return user


@functools.lru_cache(256)
def _parse_keys(json_text: str) -> frozenset[str]:
    return frozenset(json.loads(json_text))


def read_provider(db: Session, provider_id: str) -> ProviderFacts | None:
    rows = prepared.run(db, _PROVIDER_BY_ID, id=provider_id)
    return PROVIDERS.build_cached(rows[0]) if rows else None


def read_resource(db: Session, key: str) -> ResourceFacts | None:
    rows = prepared.run(db, _RESOURCE_BY_KEY, key=key)
    return RESOURCES.build_cached(rows[0]) if rows else None


def read_all(db: Session, model: Any, *which: ColumnElement[bool]) -> dict[str, Any]:
    """The facts of the users, clients, resources or providers that match, by id. It flushes no pending ORM change."""
    connection = db.connection()
    reader = READERS[model]
    rows = connection.execute(select(*reader.columns).where(*which))
    if model is not User:
        return {row.id: reader.build(row) for row in rows}
    group_rows: dict[str, list[Sequence[Any]]] = {}
    memberships = select(Membership.user_id, *_GROUP_COLUMNS).select_from(Membership).join(User).join(Group)
    for user_id, *group in connection.execute(memberships.where(*which)):
        group_rows.setdefault(user_id, []).append(group)
    return {row.id: _user_facts(row, group_rows.get(row.id, ())) for row in rows}
