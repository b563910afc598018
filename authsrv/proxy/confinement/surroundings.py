"""What limits every command of one proxy: authsrv's own files, and what the other commands run and share."""

import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from authsrv import files
from authsrv.proxy.confinement import arguments, paths
from authsrv.proxy.confinement.arguments import Needs
from authsrv.proxy.confinement.spec import USER_ID

_MAX_ENV_FILE = 2**18


class Surroundings:
    def __init__(
        self, private_paths: Iterable[str], all_needs: Sequence[Needs], earlier_per_user: Iterable[str]
    ) -> None:
        """`all_needs` includes authsrv's own, and those of the commands that are not confined."""
        self.private: set[str] = set(our_files_in(os.getcwd()))
        """authsrv's own files. No process may reach them."""
        self.installed: set[str] = set()
        """The programs and libraries of all commands."""
        self.projects: set[str] = set()
        """The folders of all commands' scripts."""
        self.unchangeable: set[str] = set()
        """`installed` and `projects`, and the paths that decide what is run or where our files lie, such as links."""
        self.implicitly_readable: set[str] = set()
        """The settings and certificates that commands name."""
        self.shared: set[str] = set()
        """The places that users can write to, and so may have left links in."""
        self.per_user: set[str] = set()
        """Patterns, with USER_ID in their last part, of the places that are each one user's."""
        for path in private_paths:
            self.private.add(os.path.realpath(path))
            self.unchangeable.update(paths.links_on_the_way(path))
        for needs in all_needs:
            self._add(needs)
        still_there = {pattern for pattern in earlier_per_user if os.path.isdir(os.path.dirname(pattern))}
        self.formerly_per_user = still_there - self.per_user
        """Those of `per_user` that no command names any longer."""
        self.per_user |= self.formerly_per_user
        self.shared.update(map(os.path.dirname, self.per_user))

    def _add(self, needs: Needs) -> None:
        code = needs.code
        self.installed |= code.installed | code.etc_folders
        self.projects |= code.projects
        self.unchangeable |= code.installed | code.etc_folders | code.projects | code.fixed
        self.per_user.update(per_user_patterns(needs))
        for place in needs.places:
            if USER_ID in place.path:
                continue
            if place.is_to_be_written:
                self.shared.add(paths.real(place.path))
            elif not place.is_explicit:
                self.implicitly_readable.add(paths.real(place.path))


def per_user_patterns(needs: Needs) -> Iterator[str]:
    for place in needs.places:
        if USER_ID in place.path:
            folder, name = os.path.split(arguments.users_part(place.path))
            yield os.path.join(os.path.realpath(folder), name)


def our_files_in(folder: str) -> Iterator[str]:
    """The backups, and the .env files with AUTHSRV_ variables, that the operator keeps in a folder."""
    for entry in paths.entries(folder):
        if entry.is_dir(follow_symlinks=False):
            if "backup" in entry.name.lower() and any(map(_is_backup, paths.entries(entry.path))):
                yield entry.path
        elif _is_backup(entry) or (".env" in entry.name and has_our_variables(entry.path)):
            yield entry.path


def has_our_variables(path: str) -> bool:
    return b"AUTHSRV_" in paths.start_of(path, _MAX_ENV_FILE)


def _is_backup(entry: os.DirEntry[str]) -> bool:
    """Only a file that has a backup's mode or name is opened."""
    start = b""
    with suppress(OSError, zlib.error):
        if stat.S_IMODE(entry.stat().st_mode) == 0o600 or "backup" in entry.name or entry.name.endswith(".gz"):
            start = paths.start_of(entry.path)
            # Releases before 0.3.0 compressed the whole file.
            start = zlib.decompressobj(wbits=31).decompress(start, len(files.BACKUP_START))
    return start.startswith(files.BACKUP_START)
