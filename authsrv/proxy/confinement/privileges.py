"""A Linux process's own privileges. Python has no functions for these calls."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)

_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38


def check(result: int) -> int:
    """Return the result of a call into `libc`, or raise its error."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def drop_capabilities() -> None:
    """Give up root's powers for good. With them, a process could read others' environments in spite of Landlock.

    Root keeps one: to pass over files' modes, as it must in a container whose volume belongs to another account.
    Landlock limits that too.
    """
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    held = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable: the low words, and then the high ones.
    check(libc.capget(header, held))
    kept = held[0] & _CAP_DAC_OVERRIDE if os.geteuid() == 0 else 0
    check(libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))
    _turn_on(_PR_SET_NO_NEW_PRIVS)  # Otherwise root would get them all back with its next program.


def adopt_orphans() -> None:
    """Stay the ancestor of all descendants. Many systems let a process read the memory of those alone."""
    _turn_on(_PR_SET_CHILD_SUBREAPER)


def _turn_on(option: int) -> None:
    check(libc.prctl(option, *map(ctypes.c_ulong, (1, 0, 0, 0))))
