"""Locks that belong to no row. docs/architecture.md gives the order in which to take them.

On PostgreSQL they are advisory locks, held until the transaction ends. SQLite has one writer at a time, and needs none.
"""

from sqlalchemy import Connection, text
from sqlalchemy.orm import Session

from authsrv.protocol import secret

# Any numbers would do, as long as they never change. The first spells "auth".
_MIGRATION_LOCK = 0x61757468
_GRANT_LOCK = _MIGRATION_LOCK + 1
_SWEEP_LOCK = _MIGRATION_LOCK + 2
_ADMIN_LOCK = _MIGRATION_LOCK + 3


def wait_to_migrate(connection: Connection) -> None:
    _lock(connection, "pg_advisory_xact_lock", _MIGRATION_LOCK)


def try_to_sweep(db: Session) -> bool:
    """False if another process is sweeping."""
    return _lock(db, "pg_try_advisory_xact_lock", _SWEEP_LOCK)


def hold_off_other_admins(db: Session) -> None:
    """Take this before reading settings in order to change them, so that no other admin's change comes in between."""
    _lock(db, "pg_advisory_xact_lock", _ADMIN_LOCK)


def lock_name(db: Session, *name: str) -> None:
    """Lock something that has no row yet."""
    number = int.from_bytes(secret.decode(secret.digest(repr(name)))[:7])
    _lock(db, "pg_advisory_xact_lock", number)


def hold_off_revocations(db: Session) -> None:
    """Take the grant lock, shared, before the checks that lead to a new grant.

    A revocation then either comes before those checks, or finds the grant.
    """
    _lock(db, "pg_advisory_xact_lock_shared", _GRANT_LOCK)


def hold_off_new_grants(db: Session) -> None:
    """Take the grant lock, exclusively, before looking for the grants to revoke."""
    _lock(db, "pg_advisory_xact_lock", _GRANT_LOCK)


def _lock(db: Session | Connection, function: str, number: int) -> bool:
    dialect = db.dialect if isinstance(db, Connection) else db.get_bind().dialect
    if dialect.name != "postgresql":
        return True
    return db.scalar(text(f"SELECT {function}(:number)"), {"number": number}) is not False
