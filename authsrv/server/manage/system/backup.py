"""Backing up the database and users' folders, and restoring them onto either kind of database."""

import base64
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from sqlalchemy import JSON, Connection, Integer, LargeBinary, MetaData, Table, func, insert, select, text
from sqlalchemy.orm import Session

from authsrv import clock, files, per_user_paths, user_folders
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.server.access import revocation
from authsrv.server.core import data_folder, root_key
from authsrv.server.core.db import database as database
from authsrv.server.core.db import engine, migrate, state
from authsrv.server.core.db.models import Approval, Base
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.core.settings import Settings
from authsrv.server.federation import given_access
from authsrv.server.manage.system import backup_folders, backup_format
from authsrv.server.manage.system.backup_folders import Contents
from authsrv.server.manage.system.backup_format import Record

Progress = Callable[[str, Contents], None]
"""Given what is being done, and what has been so far."""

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


def _database_id(instance: Instance) -> str:
    return instance.keys.mac("database id")[:16]


def _as_json(value: object) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _header(db: Session, instance: Instance) -> dict[str, Any]:
    return {
        "database": _database_id(instance),
        "schema": migrate.revisions()[-1],
        "made_at": clock.now(),
        "secret_key_fingerprint": root_key.fingerprint(root_key.secret_key(instance.settings)),
        "root_key": state.get(db, root_key.STATE),
    }


def _rows(db: Session, contents: Contents) -> Iterator[Record]:
    """`db` is a snapshot, so all tables are read at one moment. It is closed before the files, which take longer."""
    # A restore must not bring back an approval that has since been spent, nor a file keep a call's arguments.
    tables = [table for table in Base.metadata.sorted_tables if table is not Approval.__table__]
    for table in tables:
        for rows in db.execute(select(table).execution_options(yield_per=500)).partitions():
            plain = [[_as_json(value) for value in row] for row in rows]
            contents.rows += len(rows)
            yield Record({"table": table.name, "columns": list(table.columns.keys()), "rows": plain})
    db.close()


def _reporting(records: Iterable[Record], progress: Progress, doing: str, contents: Contents) -> Iterator[Record]:
    for record in records:
        yield record
        progress(doing, contents)


def back_up(instance: Instance, path: Path, progress: Progress, *, with_folders: bool = True) -> Contents:
    """The file appears whole or not at all, and replaces only an earlier backup of the same database."""
    contents = Contents()
    data_dir = instance.settings.data_dir
    try:
        earlier_schema = _check_destination(instance, path)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder, instance.database.snapshot() as db:
            if with_folders and not data_folder.holds_users_files(db):
                raise InputError(
                    f"users' files are in another data folder than {data_dir.resolve()}. Name that one with "
                    "--data-dir, or leave them out with --database-only"
                )
            header = _header(db, instance) | {"has_folders": with_folders}
            header["per_user_paths"] = per_user_paths.recorded(data_dir)
            folders = backup_folders.Packer(data_dir, contents).records() if with_folders else ()
            records = _reporting(chain(_rows(db, contents), folders), progress, "Backing up", contents)
            draft = Path(folder, "backup")
            with open(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as file:
                backup_format.write(file, header, instance.keys.root, records)
                file.flush()
                os.fsync(file.fileno())
            if earlier_schema not in (None, header["schema"]):
                kept = path.replace(path.with_name(f"{path.name}.schema-{earlier_schema}"))
                contents.warn(f"The earlier backup is kept as {kept}, since only it leads back to an earlier release.")
            draft.replace(path)
        files.sync_folder(path.parent)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return contents


def _check_destination(instance: Instance, path: Path) -> str | None:
    """Return the schema of the backup that is there, if any."""
    for kind in user_folders.KINDS:
        if path.resolve().is_relative_to((instance.settings.data_dir / kind).resolve()):
            raise InputError(f"{path} is among users' folders; choose another place")
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the file to write")
    if not path.exists() or path.stat().st_size == 0:
        return None
    try:
        header = backup_format.read_header(path)
    except InputError as error:
        raise InputError(f"{error}. It is left as it is; choose another file") from None
    if header.get("database") != _database_id(instance):
        raise InputError(f"{path} is a backup of another database; check the data folder, or choose another file")
    return next((revision for revision in migrate.revisions() if revision == header.get("schema")), None)


def restore(settings: Settings, path: Path, progress: Progress, *, with_folders: bool = True) -> Contents:
    """Check the whole file before anything is written, and then load it in one transaction."""
    header = backup_format.read_header(path)
    try:
        root = root_key.unwrap(header["root_key"], root_key.secret_key(settings), "backup")
    except (InvalidTag, KeyError, TypeError, json.JSONDecodeError):
        raise InputError(f"{path} is damaged") from None
    checked = Contents()
    for fields, content in _reporting(backup_format.read_records(path, root), progress, "Checking", checked):
        checked.rows += len(fields.get("rows", ()))
        checked.files += "file" in fields
        checked.size += len(content)
    if header["schema"] not in migrate.revisions():
        raise InputError(f"{path} is from a newer authsrv; upgrade authsrv to restore it")
    contents = Contents()
    with migrate.locked(engine.locate(settings)) as connection:
        _require_unused(connection).drop_all(connection)
        migrate.to(connection, header["schema"])
        records = _reporting(backup_format.read_records(path, root), progress, "Restoring", contents)
        first_of_folders = _load_rows(connection, records, contents)
        migrate.to(connection, "head")
        with Session(connection, info=data_folder.session_info(settings)) as db:
            state.put(db, revocation.EPOCH, secret.new_id())  # Guards then read the whole list again.
            given_access.stop_confirming_by_scim(db)  # A provider does not tell again of those who left meanwhile.
            events.audit(db, events.CLI, "backup.restore", path.name, made_at=header["made_at"])
            db.flush()
            per_user_paths.record(settings.data_dir, header.get("per_user_paths", ()))
            if with_folders and first_of_folders:
                _restore_folders(settings.data_dir.resolve(), chain([first_of_folders], records), contents)
            if with_folders and header.get("has_folders"):
                data_folder.mark(db, settings.data_dir)
            elif not data_folder.holds_users_files(db):
                contents.warn(
                    "Users' folders are not restored. Copy them here, or `serve` will refuse to run commands."
                )
    return contents


def _restore_folders(data_dir: Path, records: Iterable[Record], contents: Contents) -> None:
    """They take their place only when they are whole. What is there already may be newer, so it is moved aside."""
    unpacked = data_dir / f"restoring-{secret.new_id()}"
    aside = data_dir / f"{user_folders.BEFORE_RESTORE}{datetime.fromtimestamp(clock.now(), UTC):%Y%m%dT%H%M%S}"
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        unpacked.mkdir(mode=0o700)
        backup_folders.Unpacker(unpacked, contents).unpack(records)
        for kind in user_folders.LASTING_KINDS:
            if os.path.lexists(data_dir / kind):
                aside.mkdir(mode=0o700, exist_ok=True)
                (data_dir / kind).rename(aside / kind)
                contents.warnings.append(f"The files that were in {data_dir / kind} are now in {aside / kind}.")
            if (unpacked / kind).exists():
                (unpacked / kind).rename(data_dir / kind)
        os.sync()
    except OSError as error:
        raise InputError(f"cannot restore users' folders in {data_dir}: {error}. The database is unchanged") from None
    finally:
        user_folders.delete_tree(unpacked)


def _reflect(connection: Connection) -> MetaData:
    tables = MetaData()
    tables.reflect(connection)
    for table in tables.tables.values():
        for column in table.columns:
            if isinstance(column.type, JSON):  # A reflected column would store None as the JSON text `null`.
                column.type = JSON(none_as_null=True)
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


def _load_rows(connection: Connection, records: Iterator[Record], contents: Contents) -> Record | None:
    """Return the record that follows the rows, if there is one."""
    tables = _reflect(connection).tables
    record = next(records, None)
    while record and "table" in record.fields:
        batch = record.fields
        table = tables[batch["table"]]
        rows = [dict(zip(batch["columns"], row, strict=True)) for row in batch["rows"]]
        for name in (column.name for column in table.columns if isinstance(column.type, LargeBinary)):
            for row in rows:
                row[name] = base64.b64decode(row[name])
        connection.execute(insert(table), rows)
        contents.rows += len(rows)
        record = next(records, None)
    if connection.dialect.name == "postgresql":
        for table in tables.values():
            _advance_sequence(connection, table)
    return record


def _advance_sequence(connection: Connection, table: Table) -> None:
    if "id" in table.columns and isinstance(table.c.id.type, Integer):
        following = (connection.scalar(select(func.max(table.c.id))) or 0) + 1
        advance = text("SELECT setval(pg_get_serial_sequence(:table, 'id'), :following, false)")
        connection.execute(advance, {"table": table.name, "following": following})
