"""Where the processes of stdio servers keep each user's files: DATA_DIR/KIND/SERVER/OWNER."""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from authsrv import clock
from authsrv.protocol.errors import InputError

USER_DIRS = "users"
HOMES = "homes"
TEMPORARY = "tmp"
LASTING_KINDS = (USER_DIRS, HOMES)
KINDS = (*LASTING_KINDS, TEMPORARY)
BEFORE_RESTORE = "before-restore-"
"""How the name of a folder begins to which a restore has moved the earlier files."""
SHARED_OWNER = "+shared"
"""Stands for the owner where one process serves all users. No user's id begins so."""
TRIAL_USER = "0" * 24
"""Stands for the user in a trial run, in which authsrv asks a command what it offers. Its files are nobody's."""

_TRIAL_ABANDONED_AFTER = 24 * 3600
_HASHED = "x."
_PLAIN_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


@dataclass(frozen=True, order=True)
class Folders:
    """One owner's folders at one server."""

    data_dir: Path
    server: str
    owner: str

    @property
    def user_id(self) -> str:
        """As `safe_id` gives it. It is empty for a shared process."""
        return self.owner.partition("+")[0]

    def path(self, kind: str) -> Path:
        return self.data_dir / kind / self.server / self.owner

    @property
    def lock_file(self) -> Path:
        return self.path(TEMPORARY).with_name(f".{self.owner}.lock")

    def create(self, kind: str) -> None:
        """No other account may enter a folder on the way, whatever mode a process later gives its own."""
        path = self.path(kind)
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (path.parent.parent, path.parent, path):
            folder.mkdir(mode=0o700, exist_ok=True)

    def delete(self) -> None:
        for kind in KINDS:
            delete_tree(self.path(kind))
        self.lock_file.unlink(missing_ok=True)


def is_trial(owner: str) -> bool:
    return owner.startswith(f"{TRIAL_USER}+")


def delete_abandoned_trials(data_dir: Path, server: str) -> None:
    """Delete what a trial run left when authsrv was killed. Recent folders may be in use by another replica."""
    for kind in KINDS:
        for owner in list(filter(is_trial, _folders_in(data_dir / kind / server))):
            folders = Folders(data_dir, server, owner)
            with suppress(FileNotFoundError):
                if folders.path(kind).stat().st_mtime < clock.now() - _TRIAL_ABANDONED_AFTER:
                    folders.delete()


def existing(data_dir: Path) -> set[Folders]:
    return {
        Folders(data_dir, server, owner)
        for kind in LASTING_KINDS
        for server in _folders_in(data_dir / kind)
        for owner in _folders_in(data_dir / kind / server)
        if not is_trial(owner)
    }


def _folders_in(folder: Path) -> Iterator[str]:
    if folder.is_dir():
        with os.scandir(folder) as entries:
            yield from (entry.name for entry in entries if entry.is_dir())


def delete_tree(path: Path) -> None:
    """No link is followed. Read-only folders, such as Go makes, are deleted too."""
    try:
        if path.is_symlink():
            path.unlink()
        elif path.exists():
            _unlock(str(path), None)
            for _, subfolders, _, folder in os.fwalk(path):
                for name in subfolders:
                    _unlock(name, folder)
            shutil.rmtree(path)
    except (OSError, RecursionError, NotImplementedError) as error:
        raise InputError(f"cannot delete all of {path}, so delete the rest by hand: {error}") from None


def _unlock(name: str, folder: int | None) -> None:
    mode = os.lstat(name, dir_fd=folder).st_mode
    if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(name, stat.S_IRWXU, dir_fd=folder, follow_symlinks=False)


def is_hashed(user_id: str) -> bool:
    return user_id.startswith(_HASHED)


def safe_id(given: str) -> str:
    """An id in a form that means nothing to a shell or in a path.

    An app or a workload's issuer chooses some ids, so any unusual one is hashed. So is one with capitals, since some
    file systems ignore case. No plain id has a dot, so the two kinds never meet.
    """
    if _PLAIN_ID.fullmatch(given):
        return given
    return _HASHED + hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:32]


def owner_name(subject: str, organization: str | None) -> str:
    """An organization's folder stands beside the user's own and not in it, so that neither holds the other."""
    return f"{safe_id(subject)}+{safe_id(organization)}" if organization else safe_id(subject)


def server_name(resource_path: str) -> str:
    """A server's folders go by its path alone, so that users keep them when a tunnel's host name changes."""
    return quote(resource_path.strip("/"), safe="").replace("%2F", "+") or "+"
