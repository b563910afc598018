"""Locks that belong to no row. docs/architecture.md gives the order in which to take them."""

from sqlalchemy import Connection, text
from sqlalchemy.orm import Session

from authsrv.protocol import secret

# SQLite has one writer at a time, which gives all of these. On PostgreSQL they are locks held until commit.
_MIGRATING, _GRANTING, _SWEEPING = range(0x61757468, 0x61757468 + 3)


def _advisory(db: Session | Connection, function: str, lock: int) -> bool:
    dialect = db.dialect if isinstance(db, Connection) else db.get_bind().dialect
    return dialect.name != "postgresql" or db.scalar(text(f"SELECT {function}(:lock)"), {"lock": lock}) is not False


def wait_to_migrate(connection: Connection) -> None:
    _advisory(connection, "pg_advisory_xact_lock", _MIGRATING)


def try_to_sweep(db: Session) -> bool:
    return _advisory(db, "pg_try_advisory_xact_lock", _SWEEPING)


def take_turns(db: Session, *name: str) -> None:
    """For what has no row to lock yet."""
    _advisory(db, "pg_advisory_xact_lock", int.from_bytes(secret.decode(secret.digest(repr(name)))[:7]))


def hold_off_revocations(db: Session) -> None:
    """Before the checks that lead to a new grant, so that a revocation either precedes them or finds the grant."""
    _advisory(db, "pg_advisory_xact_lock_shared", _GRANTING)


def hold_off_new_grants(db: Session) -> None:
    _advisory(db, "pg_advisory_xact_lock", _GRANTING)
