"""Making sure that all replicas keep users' files in one data folder.

That folder has a file with a random id, and the database has the same id.
"""

import os
import shlex
from pathlib import Path

from sqlalchemy.orm import Session

from authsrv import files
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.server.core.db import state
from authsrv.server.core.db.models import State
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.settings import Settings

_STATE = "data_folder_id"
_FILE = "folder.id"
_INFO = "data_dir"


def session_info(settings: Settings) -> dict[str, object]:
    return {_INFO: settings.data_dir.resolve()}


def of(db: Session) -> Path:
    """The data folder of the process that has this session. A list is given nothing but its session."""
    folder: Path = db.info[_INFO]
    return folder


def claim(db: Session) -> None:
    """Make ours the folder for users' files, unless one has been chosen. Raises InputError if that is another."""
    data_dir = of(db)
    if insert_new(db, State, name=_STATE, value=secret.new_id()):
        mark(db, data_dir)
    elif not holds_users_files(db):
        raise InputError(
            f"this database's stdio servers keep their users' files in another data folder than {data_dir}, so here "
            "those files would seem to be gone. Give every replica the same folder, on a shared volume, or restore a "
            "backup. If no server has files worth keeping, run: "
            f"mkdir -p {_quoted(data_dir)} && echo {state.get(db, _STATE)} > {_quoted(data_dir / _FILE)}"
        )


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


def mark(db: Session, data_dir: Path) -> None:
    """Put the database's id into this folder, if it has one."""
    if folder_id := state.get(db, _STATE):
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(data_dir / _FILE, "w") as file:
                print(folder_id, file=file, flush=True)
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"cannot write to the data folder {data_dir.resolve()}: {error.strerror}") from None


def holds_users_files(db: Session) -> bool:
    """False if it is known that they are in another folder."""
    folder_id = state.get(db, _STATE)
    file = of(db) / _FILE
    return folder_id is None or (file.exists() and files.read(file).strip() == folder_id.encode())
