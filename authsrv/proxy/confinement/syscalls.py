"""The seccomp filter, which closes what Landlock leaves open between the processes of one account.

A call is refused outright if its numbers are enough to judge it. Otherwise the `supervisor` is asked.
"""

import errno
import fcntl
import os
import socket

import seccompy
from seccompy import ArgCmp, CmpOp, Filter, FilterFlag
from seccompy.notify import Listener

from authsrv.proxy.confinement.spec import LANDLOCK_NAMED_SOCKETS, LANDLOCK_SIGNALS, Spec

# Programs take ENOSYS for a kernel without the feature, and do without.
_ABSENT = (
    "io_uring_setup",  # It does the work of other calls, unseen by this filter.
    *("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl"),  # All of an account share these.
    *("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink", "add_key", "request_key", "keyctl"),
    *("bpf", "perf_event_open", "syslog", "fanotify_init"),  # They watch other processes.
    *("open_by_handle_at", "open_tree", "open_tree_attr", "fsopen", "fspick", "mount_setattr"),  # They go round paths.
    *("utime", "utimes", "futimesat", "file_setattr"),  # The supervisor knows only utimensat, which has replaced them.
)
_EXTENDED_ATTRIBUTES = (
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat", "getxattr", "lgetxattr", "getxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat", "listxattr", "llistxattr", "listxattrat"),
)
_INDEX_OF_OWNER = {"chown": 1, "lchown": 1, "fchown": 1, "fchownat": 2}
_INDEX_OF_OPEN_FLAGS = {"open": 1, "openat": 2}
_ON_A_FILE = ("chmod", "fchmod", "fchmodat", "fchmodat2", "utimensat", "inotify_add_watch")
_ON_A_NAME = ("unlink", "unlinkat", "rename", "renameat", "renameat2")
ON_A_PROCESS = ("prlimit64", "sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr")
SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
"""These and ON_A_PROCESS have the process as their first argument."""
PRIORITIES = {"setpriority": 0, "ioprio_set": 1}
"""Each with the first argument by which its second is one process, and not a group or a whole account."""

_SET_FILE_FLAGS = (0x40086602, 0x401C5820, 0x40806685)  # FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR, FS_IOC_ENABLE_VERITY
_SET_SIGNAL_TARGET = (0x8901, 0x8902)  # FIOSETOWN, SIOCSPGRP
_F_SETOWN_EX = 15
_SOCKET_TYPE_MASK = 0xF
_INT_MASK = 0xFFFFFFFF
_X32 = 0x40000000
_ONLY_IN_X32 = range(512, 548)
_ALLOW = -1
_ASK = -2


def _is(index: int, value: int, mask: int = _INT_MASK) -> ArgCmp:
    """The kernel ignores the upper half of an int argument, so the comparison must too."""
    return ArgCmp(index, CmpOp.MASKED_EQ, value & mask, mask)


class _Rules:
    """A filter that allows what it does not name. Of a call's rules, the first that matches decides."""

    def __init__(self) -> None:
        flags = FilterFlag.NEW_LISTENER | FilterFlag.WAIT_KILLABLE_RECV
        self._filter = Filter(flags=flags)
        self._numbers: set[int] = set()

    def add(self, name: str, action: int, *conditions: ArgCmp) -> None:
        """`action` is an errno, where 0 means success with nothing done, or else _ALLOW or _ASK."""
        number = _number_of(name)
        if number is None:
            return
        self._numbers.add(number)
        if action == _ALLOW:
            self._filter.allow(number, args=conditions)
        elif action == _ASK:
            self._filter.notify(number, args=conditions)
        else:
            self._filter.errno(number, action, args=conditions)

    def load(self) -> Listener:
        if seccompy.arch() == "x86_64":  # Its x32 interface has the same calls under other numbers.
            for number in (*self._numbers, *_ONLY_IN_X32):
                self._filter.errno(_X32 | number, errno.ENOSYS)
        listener = self._filter.load()
        assert listener is not None  # noqa: S101
        return listener


def _number_of(name: str) -> int | None:
    """None if this processor has no such call. Arm lacks the older ones, such as `open`."""
    try:
        return seccompy.syscall_nr(name)
    except ValueError:
        return None


def require_support() -> None:
    """Call this before Landlock is applied. At its first use, seccompy runs a program to find the C library."""
    if not seccompy.supported():
        raise OSError("its kernel has no seccomp filters")


def restrict(spec: Spec) -> Listener:
    """Put this process under the filter, for good. Return the listener, which is for the supervisor alone."""
    rules = _Rules()
    for name in _ABSENT:
        rules.add(name, errno.ENOSYS)
    # With a listener of its own, a process could answer in the supervisor's place once that has gone.
    rules.add("seccomp", errno.EPERM, _is(1, FilterFlag.NEW_LISTENER, FilterFlag.NEW_LISTENER))
    _protect_metadata(rules)
    _protect_processes(rules)
    _ask_about_shared_folders(rules, spec)
    if spec.landlock_version < LANDLOCK_SIGNALS:
        _limit_signals(rules)
    if spec.landlock_version < LANDLOCK_NAMED_SOCKETS and not spec.names_socket:
        _forbid_unix_sockets(rules)
    return rules.load()


def _protect_metadata(rules: _Rules) -> None:
    """Landlock lets a file's owner change its mode, group, times and attributes, and watch any folder."""
    for name in _ON_A_FILE:
        rules.add(name, _ASK)
    for name in _EXTENDED_ATTRIBUTES:
        rules.add(name, errno.ENOTSUP)
    for name, index in _INDEX_OF_OWNER.items():
        # What a process makes is its own already, so there is nothing to do.
        for user in (-1, os.geteuid()):
            for group in (-1, os.getegid()):
                rules.add(name, 0, _is(index, user), _is(index + 1, group))
        rules.add(name, errno.EPERM)
    for request in _SET_FILE_FLAGS:
        rules.add("ioctl", errno.ENOTTY, _is(1, request))
    rules.add("fcntl", errno.EPERM, _is(1, fcntl.F_SETLEASE))  # A lease holds up everyone who opens the file.


def _protect_processes(rules: _Rules) -> None:
    """A lowered limit or priority would end or starve another process as surely as a signal."""
    for name in ON_A_PROCESS:
        rules.add(name, _ALLOW, _is(0, 0))
        rules.add(name, _ASK)
    for name, one_process in PRIORITIES.items():
        rules.add(name, _ASK, _is(0, one_process))
        rules.add(name, errno.EPERM)


def _ask_about_shared_folders(rules: _Rules, spec: Spec) -> None:
    """Each question costs the process some microseconds, so only those are asked that its spec needs."""
    for name, index in _INDEX_OF_OPEN_FLAGS.items():
        if spec.data_files:
            rules.add(name, _ASK)
        elif spec.listable:
            rules.add(name, _ASK, _is(index, os.O_DIRECTORY, os.O_DIRECTORY))
    if spec.data_files:
        for name in _ON_A_NAME:
            rules.add(name, _ASK)


def _limit_signals(rules: _Rules) -> None:
    for name in SIGNALLING:
        rules.add(name, _ASK)
    rules.add("pidfd_send_signal", errno.ENOSYS)
    for command in (fcntl.F_SETOWN, _F_SETOWN_EX):
        rules.add("fcntl", errno.EPERM, _is(1, command))
    for request in _SET_SIGNAL_TARGET:
        rules.add("ioctl", errno.EPERM, _is(1, request))


def _forbid_unix_sockets(rules: _Rules) -> None:
    """A filter cannot see where a socket connects to. A pair of datagram sockets could send anywhere too."""
    rules.add("socket", errno.EACCES, _is(0, socket.AF_UNIX))
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        rules.add("socketpair", _ALLOW, _is(1, kind, _SOCKET_TYPE_MASK))
    rules.add("socketpair", errno.EACCES)
