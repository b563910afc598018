"""Limiting a process's files, signals and Unix sockets with Landlock."""

import os
import stat
from collections.abc import Iterable, Iterator

import landlockpy
from landlockpy import AccessFS, AccessNet, Ruleset, Scope

from authsrv.proxy.confinement import paths
from authsrv.proxy.confinement.spec import Access, Permission

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
_CHANGE_FILE = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_MAKE = AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.MAKE_SYM | AccessFS.MAKE_FIFO | AccessFS.MAKE_SOCK
_WRITE = _READ | _CHANGE_FILE | _MAKE | AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR | AccessFS.REFER
_SOCKETS_AND_DEVICES = AccessFS.RESOLVE_UNIX | AccessFS.IOCTL_DEV
_RIGHTS: dict[Access, AccessFS] = {"read": _READ, "write": _WRITE, "full": _WRITE | _SOCKETS_AND_DEVICES}
_FOR_A_FILE = AccessFS.READ_FILE | AccessFS.EXECUTE | _CHANGE_FILE | _SOCKETS_AND_DEVICES


def without_exceptions(permissions: Iterable[Permission]) -> list[Permission]:
    """Landlock can only allow. So a folder with an exception is replaced by its other entries, as they are now."""
    return [
        Permission(path, permission.access)
        for permission in permissions
        for path in _around(permission.path, permission)
    ]


def _around(path: str, permission: Permission) -> Iterator[str]:
    if not any(paths.is_beneath(exception, path) for exception in permission.exceptions):
        yield path
        return
    for entry in paths.entries(path):
        if not entry.is_symlink() and permission.covers(entry.path):
            yield from _around(entry.path, permission)


def restrict(permissions: Iterable[Permission], landlock_version: int) -> None:
    """Deny this process all else, for good. The permissions must have no exceptions. The network stays open."""
    with Ruleset(
        handled_fs=landlockpy.fs_for_abi(landlock_version),
        handled_net=AccessNet.NONE,
        scoped=(Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET) & landlockpy.scope_for_abi(landlock_version),
        best_effort=False,
    ) as ruleset:
        for permission in permissions:
            _allow(ruleset, permission)
        ruleset.restrict()


def _allow(ruleset: Ruleset, permission: Permission) -> None:
    try:
        descriptor = os.open(permission.path, os.O_PATH)
    except OSError:  # It does not exist, or this account cannot reach it anyway.
        return
    try:
        opened = f"/proc/self/fd/{descriptor}"
        if os.readlink(opened) == permission.path:  # Otherwise a link has been put on the way since it was decided.
            rights = _RIGHTS[permission.access]
            ruleset.allow_path(opened, rights if stat.S_ISDIR(os.fstat(descriptor).st_mode) else rights & _FOR_A_FILE)
    finally:
        os.close(descriptor)
