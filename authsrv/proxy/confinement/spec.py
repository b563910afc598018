"""What the proxy tells the launcher. A path that gives access is absolute, and leads through no symbolic link."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from authsrv.proxy.confinement import paths

VARIABLE = "AUTHSRV_LAUNCH"
"""The spec travels in the launcher's environment, since it holds secrets and any process can read a command line."""

# The versions of Landlock that first govern each of these.
LANDLOCK_TRUNCATION = 3
LANDLOCK_SIGNALS = 6
LANDLOCK_NAMED_SOCKETS = 9

COMPANION_SUFFIX = r"(-journal|-wal|-shm|\.wal|\.lock|\.tmp|\.[0-9a-zA-Z_-]+\.tmp|\.tmp[.-][0-9a-zA-Z._-]+)"
"""What follows a data file's name in the names of its journals, its lock and the drafts that replace it."""

USER_ID = "{user_id}"

Access = Literal["read", "write", "full"]
"""`full` also lets a process connect to the Unix sockets there, and control the devices."""


class Permission(NamedTuple):
    """Access to a file, or to a folder and all that is beneath it."""

    path: str
    access: Access
    exceptions: Sequence[str] = ()
    """Paths beneath it that it does not cover. They need not exist, and one with USER_ID stands for every user's."""

    def covers(self, path: str) -> bool:
        if not paths.is_within(path, {self.path}) or paths.is_within(path, self.exceptions):
            return False
        return not any(re.match(for_any_user(exception), path) for exception in self.exceptions if USER_ID in exception)


def escape(text: str) -> str:
    """For a regular expression. Seatbelt's would not take all that `re.escape` writes."""
    return re.sub(r"[.^$*+?()[\]{}|\\]", r"\\\g<0>", text)


def for_any_user(template: str) -> str:
    """A regular expression for how every user's such path begins. So it covers a data file's companions too."""
    return "[^/]+".join(map(escape, template.split(USER_ID)))


class Spec(NamedTuple):
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    landlock_version: int
    permissions: Sequence[Permission]
    data_files: Sequence[str] = ()
    """Files that it may read, write and replace, with their companions, in folders that it may not otherwise change."""
    listable: Sequence[str] = ()
    """Folders that it may list, though it may not read all that is in them."""
    names_socket: bool = False
    settings_files: Sequence[tuple[str, str]] = ()
    """The path and text of each file to put into its home."""
    home_links: Sequence[tuple[str, str]] = ()
    """The path and target of each link to put there."""

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, source: str) -> "Spec":
        spec = cls(**json.loads(source))
        return spec._replace(permissions=[Permission(*permission) for permission in spec.permissions])
