"""Questions about absolute paths."""

import os
import stat
from collections.abc import Container, Iterator
from contextlib import suppress

_MAX_LINKS = 40  # As in Linux.


def with_parents(path: str) -> Iterator[str]:
    """The path, and then each folder above it."""
    while path:
        yield path
        parent = os.path.dirname(path)
        path = "" if parent == path else parent


def is_within(path: str, places: Container[str]) -> bool:
    """Whether the path is one of these places, or lies beneath one."""
    return any(candidate in places for candidate in with_parents(path))


def is_beneath(path: str, folder: str) -> bool:
    return path != folder and path.startswith(folder.rstrip("/") + "/")


def links_on_the_way(path: str) -> list[str]:
    """Where each symbolic link lies that the path leads through. Whoever can replace one decides where it leads."""
    links: list[str] = []
    remaining = path.split("/")
    reached = "/"
    while remaining and len(links) < _MAX_LINKS:
        step = os.path.normpath(os.path.join(reached, remaining.pop(0)))
        try:
            target = os.readlink(step)
        except OSError:
            reached = step
            continue
        links.append(step)
        remaining = target.split("/") + remaining
        if target.startswith("/"):
            reached = "/"
    return links


def real(path: str) -> str:
    """`realpath`, for a path that may lead through a user's links. It stops where the kernel would."""
    return os.path.realpath(path) if len(links_on_the_way(path)) < _MAX_LINKS else path


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What is in the folder; nothing if it cannot be listed."""
    try:
        with os.scandir(folder) as listing:
            return list(listing)
    except OSError:
        return []


def not_for_every_account(folder: str) -> Iterator[str]:
    """The files and folders beneath this one that other accounts may not read."""
    for entry in entries(folder):
        if entry.is_symlink():
            continue
        needed = stat.S_IROTH | stat.S_IXOTH if entry.is_dir() else stat.S_IROTH
        with suppress(FileNotFoundError):
            if entry.stat().st_mode & needed != needed:
                yield entry.path
            elif entry.is_dir():
                yield from not_for_every_account(entry.path)


def start_of(path: str, size: int = 4096) -> bytes:
    """The first bytes of a regular file; none of anything else, or if it cannot be read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(size) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    except OSError:
        return b""
