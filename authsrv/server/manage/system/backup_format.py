"""The file of a backup: a header, and then records. A record is a line of JSON, and may be followed by bytes.

Format 2 has its header in plain text. The rest is compressed, and encrypted with Cobblestone under the root key.
Format 1, of releases 0.1.0 and 0.2.0, is compressed as a whole. It has only rows, and its last line is a MAC.
"""

import gzip
import hmac
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from authsrv import files
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.server.core import root_key

FORMAT = "authsrv backup 2"
FIRST_FORMAT = "authsrv backup 1"
_GZIP_START = b"\x1f\x8b"
_MAX_HEADER = 2**16
_BLOCK = 2**20


class Record(NamedTuple):
    fields: dict[str, Any]
    content: bytes = b""


class _Encrypting(io.RawIOBase):
    def __init__(self, file: BinaryIO, cipher: Cobblestone256Encryptor) -> None:
        self._file = file
        self._cipher = cipher

    def write(self, plain: Any) -> int:
        self._file.write(self._cipher.update(plain))
        return len(plain)


class _Decrypting(io.RawIOBase):
    """It gives out only what has been authenticated, and raises InvalidTag at a damaged or missing part."""

    def __init__(self, file: BinaryIO, cipher: Cobblestone256Decryptor) -> None:
        self._blocks = self._decrypt(file, cipher)
        self._unread = io.BytesIO()

    @staticmethod
    def _decrypt(file: BinaryIO, cipher: Cobblestone256Decryptor) -> Iterator[bytes]:
        while block := file.read(_BLOCK):
            yield cipher.update(block)
        yield cipher.finalize()

    def readinto(self, buffer: Any) -> int:
        while not (count := self._unread.readinto(buffer)):
            block = next(self._blocks, None)
            if block is None:
                return 0
            self._unread = io.BytesIO(block)
        return count


def _key(root: bytes) -> bytes:
    return root_key.derive(root, "backup encryption")


def write(file: BinaryIO, header: dict[str, Any], root: bytes, records: Iterator[Record]) -> None:
    first_line = jsontext.dumps({"format": FORMAT} | header) + b"\n"
    file.write(first_line)
    cipher = Cobblestone256Encryptor(_key(root), context=first_line)
    with gzip.GzipFile(fileobj=_Encrypting(file, cipher), mode="wb", compresslevel=1) as body:
        for fields, content in records:
            body.write(json.dumps(fields | {"bytes": len(content)}).encode() + b"\n")
            body.write(content)
    file.write(cipher.finalize())


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    """The file from its header on."""
    try:
        with open(path, "rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_START) else file  # type: ignore[misc]
    except (gzip.BadGzipFile, EOFError, zlib.error, InvalidTag):
        raise InputError(f"{path} is damaged or cut short") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_header(path: Path) -> dict[str, Any]:
    """Nothing in it has been authenticated yet."""
    with _reading(path) as file:
        first_line = file.readline(_MAX_HEADER)
    if not first_line.startswith(files.BACKUP_START):
        raise InputError(f"{path} is not an authsrv backup")
    try:
        header = jsontext.load_object(first_line)
    except InputError:
        raise InputError(f"{path} is damaged or cut short") from None
    if header["format"] not in (FORMAT, FIRST_FORMAT):
        raise InputError(f"{path} is from a newer authsrv; upgrade authsrv to restore it")
    return header


def read_records(path: Path, root: bytes) -> Iterator[Record]:
    """Raises InputError, at the latest after the last record, unless the file is whole and unchanged."""
    is_first_format = read_header(path)["format"] == FIRST_FORMAT
    with _reading(path) as file:
        first_line = file.readline()
        if is_first_format:
            yield from _first_formats_records(first_line, file, root)
            return
        with gzip.GzipFile(fileobj=_Decrypting(file, Cobblestone256Decryptor(_key(root), context=first_line))) as body:
            while line := body.readline():
                fields = json.loads(line)
                yield Record(fields, body.read(fields["bytes"]))


def _first_formats_records(first_line: bytes, file: BinaryIO, root: bytes) -> Iterator[Record]:
    mac = hmac.new(root_key.derive(root, "backup"), first_line, digestmod="sha256")
    line = b""
    for line in file:
        if line.endswith(b"\n"):
            mac.update(line)
            try:
                fields = json.loads(line)
            except ValueError:
                raise InvalidTag from None
            yield Record(fields)
    if not hmac.compare_digest(line, mac.hexdigest().encode()):
        raise InvalidTag
