"""Users' folders as the records of a backup, and back.

A user's process may be changing them meanwhile, and may have put links anywhere. So every file is opened by its bare
name in a folder that is open already, and no link is followed.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from authsrv import user_folders
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.server.manage.system.backup_format import Record

# Only what is downloaded again when it is missing. Installed packages are kept, since some keep their data inside.
_DOWNLOAD_CACHE = re.compile(r"homes/[^/]+/[^/]+/(\.npm/_cacache|\.cache/(pip|node-gyp|uv/simple-v\d+))")
_CHUNK = 2**20
_MAX_DEPTH = 200
_MAX_WARNINGS = 200
_MAX_WARNINGS_AN_OWNER = 5
_MAX_LINK_TARGET = 1000  # As on macOS.
_SMALLEST_LINKED_FILE = 4096
_MAX_LINKED_FILES = 100_000
"""Of one owner. This bounds the memory, and a further file is copied for each of its names."""
_LINKED = "linked"
# What a user's own file can be refused with, by another file system than the one that it was made on.
_UNFIT = (errno.ENAMETOOLONG, errno.EFBIG, errno.EEXIST, errno.EILSEQ, errno.EINVAL, errno.EMLINK)
_OWNERS_DEPTH = 3  # As in homes/SERVER/OWNER.
_AS_FOLDER = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_NOFOLLOW", 0)  # Windows has neither.


@dataclass
class Contents:
    """What a backup holds, as far as it has been written or read."""

    rows: int = 0
    folders: int = 0
    files: int = 0
    size: int = 0
    warnings: list[str] = field(default_factory=list)
    unlisted_warnings: int = 0
    _listed_for_owner: int = 0

    def begin_owner(self) -> None:
        self.folders += 1
        self._listed_for_owner = 0

    def warn(self, warning: str) -> None:
        """One owner's warnings cannot crowd out those of the others."""
        self._listed_for_owner += 1
        if len(self.warnings) < _MAX_WARNINGS and self._listed_for_owner <= _MAX_WARNINGS_AN_OWNER:
            self.warnings.append(text.clean(warning, 600))
        else:
            self.unlisted_warnings += 1


class Packer:
    def __init__(self, data_dir: Path, contents: Contents) -> None:
        self._data_dir = data_dir.resolve()
        self._contents = contents
        self._linked: dict[tuple[int, int], int] = {}
        """The number of each of this owner's files that has several names, by its device and inode."""

    def records(self) -> Iterator[Record]:
        for kind in user_folders.LASTING_KINDS:
            if (self._data_dir / kind).exists():  # Only the operator can have made this one a link.
                yield from self._folder(os.open((self._data_dir / kind).resolve(), _AS_FOLDER), kind)

    def _folder(self, descriptor: int, path: str) -> Iterator[Record]:
        """`path` starts from the data folder. The descriptor is closed."""
        try:
            depth = path.count("/") + 1
            if depth == _OWNERS_DEPTH:
                self._contents.begin_owner()
                self._linked.clear()
            with os.scandir(descriptor) as entries:
                yield Record({"enter": os.path.basename(path), **_attributes(os.fstat(descriptor))})
                for entry in entries:
                    yield from self._entry(descriptor, entry, f"{path}/{entry.name}", depth + 1)
            yield Record({"end": True})
        finally:
            os.close(descriptor)

    def _entry(self, folder: int, entry: os.DirEntry[str], path: str, depth: int) -> Iterator[Record]:
        """What one user has made unreadable must not cost the others their backup. Sockets and pipes hold nothing."""
        if depth == _OWNERS_DEPTH and user_folders.is_trial(entry.name):
            return
        try:
            if entry.is_symlink():
                yield Record({"link": entry.name, "to": self._portable(os.readlink(entry.name, dir_fd=folder), path)})
                if depth <= _OWNERS_DEPTH:
                    self._contents.warn(f"{self._data_dir / path} is a link. What it leads to is left out.")
            elif entry.is_file(follow_symlinks=False):
                descriptor = os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                yield from self._file(descriptor, path)
            elif depth > _MAX_DEPTH:
                self._contents.warn(f"What is over {_MAX_DEPTH} folders deep is left out: {self._data_dir / path}")
            elif entry.is_dir(follow_symlinks=False) and not _DOWNLOAD_CACHE.fullmatch(path):
                yield from self._folder(os.open(entry.name, _AS_FOLDER, dir_fd=folder), path)
        except OSError as error:
            if error.filename != entry.name or error.errno in (errno.EIO, errno.EMFILE):  # Not a user's doing.
                raise InputError(f"cannot read {self._data_dir / path}: {error.strerror}") from None
            if error.errno != errno.ENOENT:
                self._contents.warn(f"{self._data_dir / path} is left out: {error.strerror}.")

    def _portable(self, target: str, path: str) -> str:
        """A link within the data folder is made relative, so that it still holds in another."""
        if Path(target).is_relative_to(self._data_dir):
            relative = os.path.relpath(target, (self._data_dir / path).parent)
            if len(os.fsencode(relative)) <= _MAX_LINK_TARGET:
                return relative
        return target

    def _file(self, descriptor: int, path: str) -> Iterator[Record]:
        try:
            before = os.fstat(descriptor)
            if not stat.S_ISREG(before.st_mode):
                return
            self._contents.files += 1
            fields = {"file": os.path.basename(path), "length": before.st_size, **_attributes(before)}
            identity = (before.st_dev, before.st_ino)
            if identity in self._linked:
                yield Record({"file": fields["file"], "same_as": self._linked[identity]})
                return
            if (
                before.st_nlink > 1
                and before.st_size >= _SMALLEST_LINKED_FILE
                and len(self._linked) < _MAX_LINKED_FILES
            ):
                fields["number"] = self._linked[identity] = self._contents.files
            yield Record(fields)
            for offset, chunk in _chunks(descriptor, before.st_size):
                self._contents.size += len(chunk)
                yield Record({"at": offset}, chunk)
            yield Record({"end": True})
            if os.fstat(descriptor).st_mtime_ns != before.st_mtime_ns:
                self._contents.warn(f"{self._data_dir / path} changed while it was read, so its copy may be mixed.")
        finally:
            os.close(descriptor)


def _attributes(status: os.stat_result) -> dict[str, int]:
    return {"mode": status.st_mode & 0o777, "changed_at": status.st_mtime_ns}


def _chunks(descriptor: int, length: int) -> Iterator[tuple[int, bytes]]:
    """Holes are skipped: a file can claim a petabyte and use no disk."""
    offset = 0
    while offset < length:
        try:
            offset = os.lseek(descriptor, offset, os.SEEK_DATA)
            size = min(os.lseek(descriptor, offset, os.SEEK_HOLE), length) - offset
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole is left.
                return
            raise
        chunk = os.pread(descriptor, max(0, min(size, _CHUNK)), offset)
        if not chunk:
            return
        yield offset, chunk
        offset += len(chunk)


class Unpacker:
    """Nothing is replaced and no link is followed, so nothing is written outside the folder `into`, which is empty."""

    def __init__(self, into: Path, contents: Contents) -> None:
        self._into = into
        self._contents = contents
        self._opened: list[tuple[int | None, dict[str, Any]]] = []
        """The folders and the file that have not ended yet. One that is being left out has no descriptor."""

    def unpack(self, records: Iterable[Record]) -> None:
        (self._into / _LINKED).mkdir()  # Holds a name, by number, of each file that further names will be given.
        self._opened.append((os.open(self._into, _AS_FOLDER), {}))
        try:
            for record in records:
                self._take(*record)
        finally:
            for descriptor, _ in self._opened:
                if descriptor is not None:
                    os.close(descriptor)

    def _take(self, fields: dict[str, Any], content: bytes) -> None:
        current, begun_with = self._opened[-1]
        if "end" in fields:
            self._opened.pop()
            if current is not None:
                _finish(current, begun_with)
            return
        made = None
        try:
            if current is not None:
                made = self._make(current, fields, content)
        except OSError as error:
            if error.errno not in _UNFIT and not (error.errno == errno.ENOENT and "same_as" in fields):
                raise
            names = (one.get("enter") or one.get("file") or one.get("link") for _, one in (*self._opened, (0, fields)))
            self._contents.warn(f"{'/'.join(filter(None, names))} is left out: {error.strerror}.")
        if "mode" in fields:
            self._opened.append((made, fields))

    def _make(self, current: int, fields: dict[str, Any], content: bytes) -> int | None:
        """Return the descriptor of a new file or folder."""
        if "enter" in fields:
            if len(self._opened) == _OWNERS_DEPTH:
                self._contents.begin_owner()
            os.mkdir(_bare_name(fields["enter"]), 0o700, dir_fd=current)
            return os.open(fields["enter"], _AS_FOLDER, dir_fd=current)
        if "link" in fields:
            os.symlink(fields["to"], _bare_name(fields["link"]), dir_fd=current)
        elif "at" in fields:
            _write_at(current, content, fields["at"])
            self._contents.size += len(content)
        elif "same_as" in fields:
            os.link(self._linked(fields["same_as"]), _bare_name(fields["file"]), dst_dir_fd=current)
            self._contents.files += 1
        else:
            return self._make_file(current, fields)
        return None

    def _make_file(self, folder: int, fields: dict[str, Any]) -> int:
        descriptor = os.open(_bare_name(fields["file"]), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            os.ftruncate(descriptor, fields["length"])
            if "number" in fields:
                os.link(fields["file"], self._linked(fields["number"]), src_dir_fd=folder)
        except OSError:
            os.close(descriptor)
            raise
        self._contents.files += 1
        return descriptor

    def _linked(self, number: int) -> Path:
        return self._into / _LINKED / str(int(number))


def _bare_name(name: str) -> str:
    if "/" in name or name in ("", ".", ".."):
        raise InputError(f"the backup has a file named {text.clean(name)!r}, which would lead out of its folder")
    return name


def _write_at(descriptor: int, content: bytes, offset: int) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.seek(offset)
        file.write(content)


def _finish(descriptor: int, fields: dict[str, Any]) -> None:
    """The mode is set last, since a folder may be read-only."""
    try:
        os.utime(descriptor, ns=(fields["changed_at"], fields["changed_at"]))
        os.chmod(descriptor, fields["mode"] & 0o777)
    finally:
        os.close(descriptor)
