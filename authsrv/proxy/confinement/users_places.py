"""The paths with `{user_id}` that any command has ever been started with, recorded in the data folder.

Users' files outlast the entry that made them. Other commands must stay out of those after it is disabled or removed.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from authsrv.proxy.confinement import paths

FOLDER = "per-user-paths"


def record(data_dir: Path, patterns: Iterable[str]) -> None:
    """Each has a link of its own, which is made in one step, so any number of processes may record at once."""
    for pattern in patterns:
        (data_dir / FOLDER).mkdir(mode=0o700, exist_ok=True)
        link = data_dir / FOLDER / hashlib.sha256(os.fsencode(pattern)).hexdigest()[:16]
        with suppress(FileExistsError):
            link.symlink_to(pattern)


def recorded(data_dir: Path) -> list[str]:
    """Those whose folder is still there."""
    patterns = [os.readlink(entry.path) for entry in paths.entries(str(data_dir / FOLDER)) if entry.is_symlink()]
    return [pattern for pattern in patterns if os.path.isdir(os.path.dirname(pattern))]
