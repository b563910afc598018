"""Keeping the memory for large replies near their size."""

import asyncio
from collections.abc import Set
from typing import Any, cast

import msgspec
from starlette.types import Message, Send

from authsrv.guard.http.memory import Reservation
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError

LARGE = 2**20
MAX_MESSAGE = 64 * 2**20
SENT_AT_ONCE = 64 * 1024
"""As much as an HTTP server buffers without waiting for the client. A longer reply goes by `send_in_pieces`."""
READ_WITHIN = 60
"""A client loses a large reply if it takes nothing of it for this many seconds."""
_MAX_PARSED_WHOLE = 8 * 2**20
_PIECE = 256 * 1024
_SMALL_MEMBER = 16 * 1024
_ONE_LEVEL = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw])


class HeldBody(bytearray):
    """A reply that is held until it is whole. It belongs to one request, so the guard may edit it in place."""

    def add(self, part: bytes, reservation: Reservation) -> None:
        """Raises InputError past a limit."""
        if len(self) + len(part) > MAX_MESSAGE:
            raise InputError(f"it is larger than {MAX_MESSAGE // 2**20} MiB")
        reservation.resize(len(self) + len(part))
        self.extend(part)

    def for_sending(self) -> bytes:
        """A large body is not copied. `send_in_pieces` makes bytes of it, as ASGI requires."""
        return cast(bytes, self) if len(self) > LARGE else bytes(self)


async def send_in_pieces(send: Send, message: Message) -> None:
    """Return when the client has taken nearly all of it. The server never has more than one piece in its buffer."""
    body = memoryview(message["body"])
    for start in range(0, len(body), _PIECE):
        await _send_in_time(send, {**message, "body": bytes(body[start : start + _PIECE]), "more_body": True})
    # A server waits for room before it writes, so only a further message waits for the last piece to leave.
    await _send_in_time(send, {**message, "body": b""})


async def _send_in_time(send: Send, message: Message) -> None:
    try:
        async with asyncio.timeout(READ_WITHIN):
            await send(message)
    except TimeoutError:
        raise InputError(f"the client has read none of it for {READ_WITHIN} seconds") from None


def needs_outline(payload: bytes) -> bool:
    """Whether this JSON is to be read by `load_outline`. Raises InputError if it can be read in no way."""
    if len(payload) <= LARGE:
        return False
    try:
        msgspec.json.decode(payload, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        # Python writes NaN, and JavaScript half of a surrogate pair. Only the standard parser takes those.
        if len(payload) > _MAX_PARSED_WHOLE:
            raise InputError(f"it is larger than {_MAX_PARSED_WHOLE // 2**20} MiB, and not strict JSON") from None
        return False
    return True


def load_outline(payload: bytes, read_keys: Set[str]) -> Any:
    """Parse JSON, but leave each large value as bytes unless its key is one of `read_keys`.

    Parsed whole, JSON can take twenty times its size. `encode_message` writes those bytes back as they were.
    """
    try:
        return _outline(msgspec.Raw(payload), read_keys)
    except (ValueError, RecursionError):
        raise InputError("it is large, and not valid JSON") from None


def _outline(raw: msgspec.Raw, read_keys: Set[str], is_read: bool = True) -> Any:
    if len(raw) <= _SMALL_MEMBER:
        return jsontext.load_reply(bytes(raw))
    if not is_read:
        return raw
    try:
        members = _ONE_LEVEL.decode(raw)
    except msgspec.ValidationError:  # A long string.
        return raw
    if isinstance(members, list):
        return [_outline(member, read_keys) for member in members]
    return {key: _outline(member, read_keys, key in read_keys) for key, member in members.items()}
