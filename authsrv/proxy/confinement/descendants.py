"""The processes beneath the supervisor. None can leave, since it adopts their orphans."""

import errno
import os
from contextlib import suppress


def _status_field(pid: int, name: bytes) -> int:
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(name))
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)) from None


def process_of(thread: int) -> int:
    return _status_field(thread, b"Tgid:")


def includes(pid: int) -> bool:
    """Raises ProcessLookupError if there is no such process or thread."""
    while pid > 0:
        pid = _status_field(pid, b"PPid:")
        if pid == os.getpid():
            return True
    return False


def signal_all(number: int, *, spare_our_group: bool = False) -> None:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if includes(pid) and not (spare_our_group and os.getpgid(pid) == os.getpgrp()):
                os.kill(pid, number)
