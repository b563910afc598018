"""The cap on the memory that requests and replies hold. All guards and proxies in one process share it."""

from authsrv.guard.shares import SharedCap
from authsrv.protocol.errors import InputError

HELD = SharedCap(512 * 2**20, guaranteed=2**20)
UNCOUNTED = 4096
"""Up to this many bytes, a message takes less than the request that carries it."""


class Reservation:
    """The bytes that one request or reply holds. Give them back with `resize(0)`."""

    __slots__ = ("_size", "_user")

    def __init__(self, user: str) -> None:
        self._user = user
        self._size = 0

    def try_to_resize(self, size: int) -> bool:
        """Return False, and keep its size, if the user's share has no room."""
        before = self._size
        if size <= max(before, UNCOUNTED):
            fits = True
        else:
            self.resize_regardless(0)  # So that a message is judged by its whole size, however it arrives.
            fits = HELD.has_room(self._user, size)
        self.resize_regardless(size if fits else before)
        return fits

    def resize_regardless(self, size: int) -> None:
        counted = size if size > UNCOUNTED else 0
        if counted != self._size:
            HELD.give_back(self._user, self._size)
            HELD.take_regardless(self._user, counted)
            self._size = counted

    def resize(self, size: int) -> None:
        """Raises InputError if the user's share has no room."""
        if not self.try_to_resize(size):
            raise InputError(
                f"the caller's requests and unread replies fill their share of {HELD.limit // 2**20} MiB of memory"
            )
