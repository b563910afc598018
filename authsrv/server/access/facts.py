"""The facts that entitlement is decided on, and reading them from the database.

A field is read from the column of the same name. A change to any field that is compared makes `reconcile` judge the
affected grants again, so a new field needs nothing else to take effect on current tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sqlalchemy import ColumnElement, bindparam, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.policy import Subject
from authsrv.server.clients import rulebook
from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import Client, Membership, Provider, Resource, SignIn, User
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

# One row for each of the user's groups, or a single row.
_PARTIES = (
    select(*CLIENTS.columns, *RESOURCES.columns, *USERS.columns, Membership.group_name, rulebook.VERSION_QUERY)
    .select_from(Client)
    .join(Resource, Resource.id == bindparam("resource_id"))
    .outerjoin(User, User.id == bindparam("user_id"))
    .outerjoin(Membership, Membership.user_id == User.id)
    .where(Client.id == bindparam("client_id"))
)
_CLIENT_PART = slice(0, len(CLIENTS.columns))
_RESOURCE_PART = slice(_CLIENT_PART.stop, _CLIENT_PART.stop + len(RESOURCES.columns))
_USER_PART = slice(_RESOURCE_PART.stop, _RESOURCE_PART.stop + len(USERS.columns))
_GROUP_COLUMN = _USER_PART.stop
_VERSION_COLUMN = _GROUP_COLUMN + 1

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
    user = None
    if user_id:
        groups = sorted(row[_GROUP_COLUMN] for row in rows if row[_GROUP_COLUMN])
        user = USERS.build(first[_USER_PART], groups=tuple(groups))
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
    groups: dict[str, list[str]] = {}
    memberships = select(Membership.user_id, Membership.group_name).join(User).where(*which)
    for user_id, group in connection.execute(memberships):
        groups.setdefault(user_id, []).append(group)
    return {row.id: reader.build(row, groups=tuple(sorted(groups.get(row.id, ())))) for row in rows}
