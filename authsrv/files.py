"""Files: those that ship with the package, and those that an operator names."""

import os
from pathlib import Path

from authsrv.protocol.errors import InputError

PACKAGE = Path(__file__).resolve().parent
BACKUP_START = b'{"format":"authsrv backup '
"""How every backup begins. The proxy knows one by this, and keeps it from the servers that it runs."""


def shipped(folder: str) -> Path:
    """A wheel has the folder inside the package; a checkout has it beside the package."""
    inside = PACKAGE / folder
    return inside if inside.is_dir() else PACKAGE.parent / folder


def read(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def sync_folder(folder: Path) -> None:
    """Make a new name in the folder survive a crash."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
