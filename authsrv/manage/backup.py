"""Backups: gzipped JSON lines that load into either database.

The first line is a header, each further one a batch of one table's rows, and the last a MAC over all the others.
"""

import base64
import gzip
import hmac
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from sqlalchemy import Connection, Integer, LargeBinary, MetaData, Table, func, insert, select, text
from sqlalchemy.orm import Session

from authsrv import clock, files
from authsrv.access import revocation
from authsrv.core import root_key
from authsrv.core.db import database as database
from authsrv.core.db import engine, migrate, state
from authsrv.core.db.models import Approval, Base
from authsrv.core.instance import Instance
from authsrv.core.records import events
from authsrv.core.settings import Settings
from authsrv.federation import given_access
from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError

FORMAT = "authsrv backup 1"
Progress = Callable[[int, int], None]
"""Given the rows done, and the rows in all."""

# A database that has only these has been opened, but never used.
_MADE_AT_FIRST_START = {
    "alembic_version",
    "state",
    "signing_keys",
    "outages",
    "attempts",
    "steps",
    "tallies",
    "throttles",
    "submissions",
}


def _mac(root: bytes) -> hmac.HMAC:
    return hmac.new(root_key.derive(root, "backup"), digestmod="sha256")


def _database_id(instance: Instance) -> str:
    return instance.keys.mac("database id")[:16]


def _as_json(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _lines(db: Session, instance: Instance, progress: Progress) -> Iterator[Any]:
    """The header and the batches of rows. `db` is a snapshot, so all tables are read at one moment."""
    # A restore must not bring back an approval that has since been spent, nor a file keep a call's arguments.
    tables = [table for table in Base.metadata.sorted_tables if table is not Approval.__table__]
    done = 0
    total = sum(db.scalar(select(func.count()).select_from(table)) or 0 for table in tables)
    yield {
        "format": FORMAT,
        "database": _database_id(instance),
        "schema": migrate.revisions()[-1],
        "made_at": clock.now(),
        "rows": total,
        "secret_key_fingerprint": root_key.fingerprint(root_key.secret_key(instance.settings)),
        "root_key": state.get(db, root_key.STATE),
    }
    for table in tables:
        for rows in db.execute(select(table).execution_options(yield_per=500)).partitions():
            plain = [[_as_json(value) for value in row] for row in rows]
            yield {"table": table.name, "columns": list(table.columns.keys()), "rows": plain}
            done += len(rows)
            progress(done, total)


def back_up(instance: Instance, path: Path, progress: Progress) -> None:
    """The file appears whole or not at all, and replaces only an earlier backup of the same database."""
    mac = _mac(instance.keys.root)
    try:
        if path.exists() and path.stat().st_size and _header(path).get("database") != _database_id(instance):
            raise InputError(f"{path} is a backup of another database; check the data folder, or choose another file")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder, instance.database.snapshot() as db:
            draft = Path(folder, "backup")
            with open(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as raw:
                with gzip.GzipFile(fileobj=raw, mode="wb", compresslevel=3) as file:
                    for value in _lines(db, instance, progress):
                        line = jsontext.dumps(value) + b"\n"
                        mac.update(line)
                        file.write(line)
                    file.write(mac.hexdigest().encode())
                raw.flush()
                os.fsync(raw.fileno())
            draft.replace(path)
        files.sync_folder(path.parent)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _read(path: Path) -> Iterator[bytes]:
    try:
        with gzip.open(path) as file:
            yield from file
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged, cut short, or not an authsrv backup") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _header(path: Path) -> dict[str, Any]:
    first = next(_read(path), b"")
    if not first.startswith(jsontext.dumps({"format": FORMAT})[:-1]):
        raise InputError(f"{path} is not a backup that this release of authsrv can read")
    return jsontext.load_object(first)


def _verified(path: Path, root: bytes) -> Iterator[bytes]:
    """Yield every line but the last, and then raise unless the last line is their MAC."""
    mac = _mac(root)
    line = b""
    for line in _read(path):
        if line.endswith(b"\n"):
            mac.update(line)
            yield line
    if not hmac.compare_digest(line, mac.hexdigest().encode()):
        raise InputError(f"{path} is damaged or cut short")


def restore(settings: Settings, path: Path, progress: Progress) -> None:
    """Check the whole file before touching the database, and then load it in one transaction."""
    header = _header(path)
    try:
        root = root_key.unwrap(header["root_key"], root_key.secret_key(settings), "backup")
    except (InvalidTag, KeyError, TypeError, json.JSONDecodeError):
        raise InputError(f"{path} is damaged") from None
    for _ in _verified(path, root):
        pass
    if header["schema"] not in migrate.revisions():
        raise InputError(f"{path} is from a newer authsrv; upgrade authsrv to restore it")
    with migrate.locked(engine.locate(settings)) as connection:
        _require_unused(connection).drop_all(connection)
        migrate.to(connection, header["schema"])
        _load(connection, path, root, lambda done: progress(done, header["rows"]))
        migrate.to(connection, "head")
        with Session(connection) as db:
            state.put(db, revocation.EPOCH, secret.new_id())  # Guards then read the whole list again.
            given_access.stop_confirming_by_scim(db)  # A provider does not tell again of those who left meanwhile.
            events.audit(db, events.CLI, "backup.restore", path.name, made_at=header["made_at"])
            db.flush()


def _reflect(connection: Connection) -> MetaData:
    tables = MetaData()
    tables.reflect(connection)
    return tables


def _require_unused(connection: Connection) -> MetaData:
    tables = _reflect(connection)
    for name, table in tables.tables.items():
        foreign = name not in Base.metadata.tables
        if name not in _MADE_AT_FIRST_START and (foreign or connection.execute(select(table).limit(1)).first()):
            raise InputError(
                f"the database is not empty (see its table {name}). Restore into a new one: move the SQLite file "
                "aside and keep the secret key, or create a PostgreSQL database and name it in AUTHSRV_DATABASE_URL"
            )
    return tables


def _load(connection: Connection, path: Path, root: bytes, progress: Callable[[int], None]) -> None:
    tables = _reflect(connection).tables
    done = 0
    for batch in map(json.loads, _verified(path, root)):
        if "table" in batch:
            table = tables[batch["table"]]
            rows = [dict(zip(batch["columns"], row, strict=True)) for row in batch["rows"]]
            for name in (column.name for column in table.columns if isinstance(column.type, LargeBinary)):
                for row in rows:
                    row[name] = base64.b64decode(row[name])
            connection.execute(insert(table), rows)
            done += len(rows)
            progress(done)
    if connection.dialect.name == "postgresql":
        for table in tables.values():
            _advance_sequence(connection, table)


def _advance_sequence(connection: Connection, table: Table) -> None:
    if "id" in table.columns and isinstance(table.c.id.type, Integer):
        following = (connection.scalar(select(func.max(table.c.id))) or 0) + 1
        advance = text("SELECT setval(pg_get_serial_sequence(:table, 'id'), :following, false)")
        connection.execute(advance, {"table": table.name, "following": following})
