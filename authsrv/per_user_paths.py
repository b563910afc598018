"""The paths with `{user_id}` that any command has ever been served with, recorded in the data folder.

Users' files outlast the entry that made them. Other commands must stay out of those after it is disabled or removed.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

FOLDER = "per-user-paths"


def link_for(data_dir: Path, pattern: str) -> Path:
    return data_dir / FOLDER / hashlib.sha256(os.fsencode(pattern)).hexdigest()[:16]


def record(data_dir: Path, patterns: Iterable[str]) -> None:
    """Each has a link of its own, which is made in one step, so any number of processes may record at once."""
    for pattern in patterns:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (data_dir / FOLDER).mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            link_for(data_dir, pattern).symlink_to(pattern)


def recorded(data_dir: Path) -> list[str]:
    links = (data_dir / FOLDER).iterdir() if (data_dir / FOLDER).is_dir() else ()
    return sorted(os.readlink(link) for link in links if link.is_symlink())
