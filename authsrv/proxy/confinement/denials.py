"""Finding, in what a process prints, a path that it was denied, and saying what would open it."""

import os
import re
import stat
from contextlib import suppress

from authsrv.proxy.confinement import arguments, paths, programs
from authsrv.proxy.confinement.confiner import Confined
from authsrv.proxy.confinement.policy import Policy

_DENIED = re.compile(r"EACCES|EPERM|permission denied|operation not permitted|access ?(is )?denied", re.IGNORECASE)
_ABSENT = re.compile(r"ENOENT|no such file", re.IGNORECASE)
_QUOTED_PATH = r"""['"`]([^'"`]*[/.][^'"`]*)['"`]"""
_BARE_PATH = r"""(?:unix://|(?<![\w/:.]))(/[^\s'"`:,;()]+)"""
_PATH = re.compile(f"{_QUOTED_PATH}|{_BARE_PATH}")
_INSTALLED_PACKAGES = re.compile(r"/(uv\.lock|package-lock\.json|node_modules|\.tmp\w+|[^/]+\.egg-info)$|/\.venv(/|$)")
_MAX_PATHS_A_LINE = 4
_READS_OWN_PROC_FOLDER = "uv_resident_set_memory"  # Node names this function, and not the path.


def tells_of_denial(line: str) -> bool:
    return bool(_DENIED.search(line) or _ABSENT.search(line))


def remedy_for(line: str, line_before: str, confined: Confined) -> str | None:
    """None if no path is named that confinement has kept from it. Rust's programs name the path on the line before."""
    policy = confined.policy
    named = _paths_in(line, confined.cwd) or _paths_in(line_before, confined.cwd)
    if not _DENIED.search(line):
        return _remedy_for_empty_home(named, confined.home)
    if _READS_OWN_PROC_FOLDER in line:
        named = ["/proc/self/stat"]
    access = {path: policy.access_to(_real(path, policy)) for path in named}
    closed = [path for path in access if access[path] is None]
    read_only = [path for path in access if access[path] == "read"]
    if not (closed or read_only):
        return None
    # A message may begin with the name of the program.
    return _remedy(closed[0] if closed else read_only[-1], policy)


def _remedy_for_empty_home(named: list[str], home: str) -> str | None:
    for path in named:
        ours = os.path.join(programs.operators_home(), os.path.relpath(path, home))
        if paths.is_beneath(path, home) and os.path.exists(ours):
            return f"Its home is its own, and lacks {ours}. If all its users should have that, add it to readable."
    return None


def _paths_in(line: str, cwd: str) -> list[str]:
    found = (quoted or bare for quoted, bare in _PATH.findall(line))
    return [os.path.normpath(os.path.join(cwd, path)) for path in found if "://" not in path][:_MAX_PATHS_A_LINE]


def _real(path: str, policy: Policy) -> str:
    """This runs on the event loop, so it follows no link that a user can make: a chain of them could take seconds."""
    is_users = policy.is_private(path) or paths.is_within(path, policy.around.shared)
    return path if is_users or paths.is_within(path, {"/proc"}) else os.path.realpath(path)


def _remedy(path: str, policy: Policy) -> str:
    real = _real(path, policy)
    around = policy.around
    if policy.is_private(real):
        return f"It was denied {path}, which is authsrv's own or another user's. No option opens that."
    if paths.is_within(real, {"/proc"}):
        return f"It was denied {path}. Adding /proc to readable opens that, and shows it every process's command line."
    if _is_socket_or_device(real):
        return f"It was denied {path}. If all its users should have that socket or device, add it to writable."
    if policy.access_to(real) is None:
        return f"It was denied {path}. If all its users should have that, {_how_to_open(real)}"
    if _INSTALLED_PACKAGES.search(real):
        return f"It may not change {path}, which runs for every user. Install it first, as with `uv sync`."
    if paths.is_within(real, around.installed | around.projects):
        return (
            f"It may not change {path}, which lies with a program that runs for every user. Have it keep its data in "
            f"{arguments.USER_DIR}. If all its users should share that, add it to writable.{_create(real)}"
        )
    return f"It may only read {path}. If all its users should change that, add it to writable."


def _how_to_open(path: str) -> str:
    if path.endswith(programs.CODE_SUFFIXES):
        project = next(filter(programs.manifests_in, paths.with_parents(path)), os.path.dirname(path))
        return f"add {project} to readable."
    return f"add it to readable, or to writable.{_create(path)}"


def _create(path: str) -> str:
    return "" if os.path.exists(path) or path.endswith(arguments.DATA_SUFFIXES) else " Create it first."


def _is_socket_or_device(path: str) -> bool:
    with suppress(OSError):
        return stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK)
    return False
