"""A grant's row, as the token path reads and writes it: with prebuilt statements, and not through the ORM."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import JSON, Text, Update, bindparam, cast, insert, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, urls
from authsrv.server.access import facts
from authsrv.server.access.facts import Facts, GrantFacts
from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import Grant, SignIn
from authsrv.server.core.db.prepared import RowReader
from authsrv.server.core.records import attempts

Columns = dict[str, Any]
"""New values for some of a grant's columns, by name."""


@dataclass(frozen=True)
class StoredGrant:
    """`core.db.models.Grant` says what each field means. The defaults are those of a new grant."""

    kind: str
    client_id: str
    resource_id: str
    expires_at: float
    user_id: str | None = None
    id: str = field(default_factory=secret.new_id)
    public_id: str = field(default_factory=secret.new_id)
    salt: str = field(default_factory=secret.new_id)
    attempt_id: str | None = None
    shared_key: str | None = None
    parent_id: str | None = None
    actors: str = ""
    subject: str | None = None
    label: str = ""
    jkt: str | None = None
    scopes: tuple[str, ...] = ()
    asked_scopes: tuple[str, ...] = ()
    read_only: bool = False
    organization_id: str = ""
    organization_name: str = ""
    redirect_uri: str = ""
    signed_in_at: float = 0
    methods: str = ""
    provider_id: str | None = None
    ends_at: float | None = None
    passed_claims: str = ""
    used_key: bool = False
    generation: int = 0
    rotated_at: tuple[float, ...] = ()
    refreshed_from: str | None = None
    tokens_expire_at: float = 0
    last_used_at: float | None = None
    revoked_at: float | None = None
    revoked_why: str | None = None

    @property
    def is_live(self) -> bool:
        return self.revoked_at is None and self.expires_at > clock.now()

    @property
    def sign_in(self) -> SignIn:
        return SignIn(self.signed_in_at, self.methods, self.provider_id, self.ends_at, self.passed_claims)

    def read_facts(self, db: Session, scopes: Sequence[str] | None = None) -> Facts:
        """The facts to judge it on, with the scopes that it holds unless others are given."""
        held = GrantFacts(self.kind, self.scopes if scopes is None else scopes, self.redirect_uri, self.sign_in)
        acting_resource_key = urls.resource_key(self.actors.split()[0]) if self.actors else None
        return facts.read(db, held, self.user_id, self.client_id, self.resource_id, acting_resource_key)


def note_attempt(grant: StoredGrant, known: Facts) -> None:
    """Put whatever happens to this request on the timeline of the attempt that made the grant."""
    user = known.user.name if known.user else None
    attempts.about(attempt_id=grant.attempt_id, user=user, client_id=grant.client_id, resource=known.resource.url)


_GRANTS = RowReader(StoredGrant, Grant)
_BY_ID = select(*_GRANTS.columns).where(Grant.id == bindparam("id"))
_BY_ID_LOCKED = _BY_ID.with_for_update()
_BY_PUBLIC_ID = select(*_GRANTS.columns).where(Grant.public_id == bindparam("public_id"))
_SHARED = select(*_GRANTS.columns).where(
    Grant.shared_key == bindparam("key"), Grant.revoked_at.is_(None), Grant.expires_at > bindparam("now")
)
_SHARED_LOCKED = _SHARED.with_for_update()


def find(db: Session, grant_id: str, *, lock: bool) -> StoredGrant | None:
    rows = prepared.run(db, _BY_ID_LOCKED if lock else _BY_ID, id=grant_id)
    return _GRANTS.build(rows[0]) if rows else None


def find_by_public_id(db: Session, public_id: str) -> StoredGrant | None:
    rows = prepared.run(db, _BY_PUBLIC_ID, public_id=public_id)
    return _GRANTS.build(rows[0]) if rows else None


def find_shared(db: Session, key: str, *, lock: bool) -> StoredGrant | None:
    """The live grant that has this key."""
    rows = prepared.run(db, _SHARED_LOCKED if lock else _SHARED, key=key, now=clock.now())
    return _GRANTS.build_cached(rows[0]) if rows else None


def add(db: Session, grant: StoredGrant, columns: Columns) -> None:
    db.execute(insert(Grant).values(dataclasses.asdict(grant) | columns))


def change(db: Session, grant: StoredGrant, columns: Mapping[str, Any]) -> None:
    values = {name: json.dumps(value) if name in _JSON_COLUMNS else value for name, value in columns.items()}
    prepared.run(db, _update(*columns), grant_id=grant.id, **values)


_JSON_COLUMNS = {column.name for column in Grant.__table__.columns if isinstance(column.type, JSON)}
# PostgreSQL will not store text as JSON unless told to, and SQLite would read a cast to JSON as one to a number.
_JSON_TEXT = JSON().with_variant(Text, "sqlite")


@functools.cache
def _update(*names: str) -> Update:
    values = {
        name: cast(bindparam(name, type_=Text), _JSON_TEXT) if name in _JSON_COLUMNS else bindparam(name)
        for name in names
    }
    return update(Grant).where(Grant.id == bindparam("grant_id")).values(values)
