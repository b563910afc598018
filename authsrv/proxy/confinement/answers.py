"""The supervisor's answers to the system calls that the seccomp filter cannot judge.

A waiting process can change the memory that its arguments point to (seccomp_unotify(2), "Design goals"). So whatever
depends on a path is done here, on the very file that was checked. A call goes on to the kernel only if it was judged
by its numbers alone, or if Landlock has yet to judge it.
"""

import errno
import os
import re
import signal
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import seccompy
from seccompy.notify import AddFdFlag, Listener, Notification, RespFlag, pidfd_getfd, pidfd_open

from authsrv.proxy.confinement import descendants, paths, syscalls
from authsrv.proxy.confinement.privileges import check, libc
from authsrv.proxy.confinement.spec import COMPANION_SUFFIX, Permission, Spec

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_IN_DONT_FOLLOW = 0x02000000
_PATH_MAX = 4096
_TWO_TIMESPECS = 32

# Each older call as the one that has replaced it, with its arguments in their new places.
_NEWER_FORMS: dict[str, Callable[[list[int]], tuple[str, list[int]]]] = {
    "chmod": lambda args: ("fchmodat2", [_AT_FDCWD, args[0], args[1], 0]),
    "fchmod": lambda args: ("fchmodat2", [args[0], 0, args[1], 0]),
    "fchmodat": lambda args: ("fchmodat2", [*args[:3], 0]),
    "open": lambda args: ("openat", [_AT_FDCWD, *args[:3]]),
    "unlink": lambda args: ("unlinkat", [_AT_FDCWD, args[0], 0]),
    "rename": lambda args: ("renameat2", [_AT_FDCWD, args[0], _AT_FDCWD, args[1], 0]),
    "renameat": lambda args: ("renameat2", [*args[:4], 0]),
}


class _SystemCall:
    """A system call that waits for its answer."""

    def __init__(self, listener: Listener, notification: Notification, name: str) -> None:
        self.thread = notification.pid
        self.name = name
        self.args = list(notification.args)
        if name in _NEWER_FORMS:
            self.name, self.args = _NEWER_FORMS[name](self.args)
        self._listener = listener
        self._id = notification.id

    def integer(self, index: int) -> int:
        """An argument of C's type int."""
        return (self.args[index] + 2**31) % 2**32 - 2**31

    def memory(self, index: int, size: int) -> bytes:
        """What an argument points to. It is shorter where the process's memory ends."""
        descriptor = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, self.args[index])
        finally:
            os.close(descriptor)

    def path(self, index: int, folder: int) -> str:
        """A path argument as it is reached from this process. If it is empty, that is the file `folder` itself."""
        start = f"/proc/{self.thread}/cwd" if folder == _AT_FDCWD else f"/proc/{self.thread}/fd/{folder}"
        given = os.fsdecode(self.memory(index, _PATH_MAX).partition(b"\0")[0]) if self.args[index] else ""
        if given.startswith("/proc/self/"):  # glibc's lchmod uses this.
            return given.replace("self", str(self.thread), 1)
        return os.path.join(start, given) if given else start

    def path_at(self, index: int) -> str:
        """The path that two arguments give, as in openat(2)."""
        return self.path(index + 1, self.integer(index))

    def succeed(self, result: int = 0) -> None:
        self._listener.respond(self._id, val=result)

    def succeed_with_file(self, descriptor: int, open_flags: int) -> None:
        self._listener.addfd(self._id, descriptor, flags=AddFdFlag.SEND, newfd_flags=open_flags & os.O_CLOEXEC)

    def fail(self, number: int) -> None:
        self._listener.respond(self._id, error=number)

    def leave_to_kernel(self) -> None:
        self._listener.respond(self._id, flags=RespFlag.CONTINUE)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _pinned(path: str, *, follow: bool = True) -> Iterator[str]:
    """Yield a path that leads to this very file, whatever becomes of its name."""
    is_descriptor = re.fullmatch(r"/proc/\d+/(fd/\d+|cwd)", path)
    with _closing(os.open(path, os.O_PATH if follow or is_descriptor else os.O_PATH | os.O_NOFOLLOW)) as descriptor:
        yield f"/proc/self/fd/{descriptor}"


def _real_path(pinned: str) -> str:
    """Empty for a file in another container, which /proc/PID/root leads to. Its path there may be one of ours."""
    path = os.readlink(pinned)
    status = os.stat(pinned)
    with suppress(OSError):
        if status.st_nlink == 0 or os.path.samestat(status, os.lstat(path)):
            return path
    return ""


def _refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Answers:
    def __init__(self, listener: Listener, spec: Spec, permissions: Iterable[Permission]) -> None:
        """The permissions must have no exceptions."""
        self._listener = listener
        self._listable = set(spec.listable)
        self._readable = {permission.path for permission in permissions}
        self._writable = {permission.path for permission in permissions if permission.access != "read"}
        self._data_paths = _with_companions(spec.data_files)
        self._data_names = _with_companions(map(os.path.basename, spec.data_files))
        self._handlers: dict[str, Callable[[_SystemCall], None]] = {
            "fchmodat2": self._change_mode,
            "utimensat": self._change_times,
            "inotify_add_watch": self._watch,
            "openat": self._open,
            "unlinkat": self._remove,
            "renameat2": self._rename,
            **dict.fromkeys((*syscalls.ON_A_PROCESS, *syscalls.SIGNALLING), partial(self._act_on_process, 0)),
            **dict.fromkeys(syscalls.PRIORITIES, partial(self._act_on_process, 1)),
        }

    def serve(self) -> None:
        names: dict[int, str] = {}
        while True:
            with suppress(OSError):  # The caller has been killed meanwhile.
                notification = self._listener.recv()
                if notification.nr not in names:
                    names[notification.nr] = seccompy.syscall_name(notification.nr)
                self._answer(_SystemCall(self._listener, notification, names[notification.nr]))

    def _answer(self, call: _SystemCall) -> None:
        try:
            self._handlers[call.name](call)
        except OSError as error:
            call.fail(error.errno or errno.EPERM)
        except (ValueError, OverflowError):  # An argument that no call could take.
            call.fail(errno.EINVAL)

    # Processes

    def _act_on_process(self, index: int, call: _SystemCall) -> None:
        """0 is the caller or its group. A negative number is a group by its leader, and we lead the child's."""
        target = call.integer(index)
        if target not in (0, -os.getpid()) and not descendants.includes(abs(target)):
            raise _refusal(errno.EPERM)
        if call.name == "kill" and target in (0, -os.getpid()) and call.integer(1) in (signal.SIGKILL, signal.SIGSTOP):
            raise _refusal(errno.EPERM)  # It would reach us too, and these two cannot be blocked.
        call.leave_to_kernel()

    # Metadata

    @contextmanager
    def _file_to_change(self, call: _SystemCall) -> Iterator[str]:
        with _pinned(call.path_at(0), follow=not call.integer(3) & _AT_SYMLINK_NOFOLLOW) as file:
            real_path = _real_path(file)
            is_writable = paths.is_within(real_path, self._writable) or self._data_paths.fullmatch(real_path)
            is_device = stat.S_IFMT(os.stat(file).st_mode) in (stat.S_IFCHR, stat.S_IFBLK)  # /dev/null is writable.
            if is_device or not is_writable:
                raise _refusal(errno.EPERM)
            yield file

    def _change_mode(self, call: _SystemCall) -> None:
        with self._file_to_change(call) as file:
            os.chmod(file, stat.S_IMODE(call.args[2] & 0xFFFF) & ~stat.S_ISUID)
        call.succeed()

    def _change_times(self, call: _SystemCall) -> None:
        times = call.memory(2, _TWO_TIMESPECS).ljust(_TWO_TIMESPECS, b"\0") if call.args[2] else None
        with self._file_to_change(call) as file:
            check(libc.utimensat(_AT_FDCWD, file.encode(), times, 0))
        call.succeed()

    def _watch(self, call: _SystemCall) -> None:
        """A watch tells the names of the files that change in a folder."""
        events = call.integer(2)
        with ExitStack() as stack:
            file = stack.enter_context(_pinned(call.path(1, _AT_FDCWD), follow=not events & _IN_DONT_FOLLOW))
            real_path = _real_path(file)
            if not (paths.is_within(real_path, self._readable) or self._data_paths.fullmatch(real_path)):
                raise _refusal(errno.EACCES)
            process = stack.enter_context(_closing(pidfd_open(descendants.process_of(call.thread))))
            watcher = stack.enter_context(_closing(pidfd_getfd(process, call.integer(0))))
            call.succeed(check(libc.inotify_add_watch(watcher, file.encode(), events & ~_IN_DONT_FOLLOW)))

    # Data files and listable folders, which Landlock cannot allow without all that is beside or beneath them

    def _path_if_readable(self, call: _SystemCall, index: int) -> str:
        """Empty if the process's memory cannot be read. Landlock then judges the call alone."""
        try:
            return call.path_at(index)
        except (OSError, OverflowError):
            return ""

    def _data_file(self, path: str, stack: ExitStack) -> str | None:
        """If the path names a data file or a companion, that name in its pinned folder."""
        folder, _, name = path.rpartition("/")
        if not self._data_names.fullmatch(name):
            return None
        pinned_folder = stack.enter_context(_pinned(folder or "/"))
        if not self._data_paths.fullmatch(os.path.join(_real_path(pinned_folder), name)):
            return None
        return f"{pinned_folder}/{name}"

    def _open(self, call: _SystemCall) -> None:
        flags = call.integer(2)
        path = self._path_if_readable(call, 0)
        with ExitStack() as stack:
            if flags & os.O_PATH or not path:
                opened = None
            elif flags & os.O_DIRECTORY:
                opened = self._open_listable(path, flags)
            else:
                opened = self._open_data_file(self._data_file(path, stack), flags, call.args[3] & 0o666)
            if opened is None:
                call.leave_to_kernel()
            else:
                call.succeed_with_file(stack.enter_context(_closing(opened)), flags)

    def _open_listable(self, path: str, flags: int) -> int | None:
        """Whatever is opened by way of this folder is still Landlock's to judge."""
        if flags & os.O_ACCMODE != os.O_RDONLY:
            return None
        with suppress(OSError), _pinned(path, follow=not flags & os.O_NOFOLLOW) as folder:
            if _real_path(folder) in self._listable:
                return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        return None

    def _open_data_file(self, file: str | None, flags: int, mode: int) -> int | None:
        if file is None:
            return None
        descriptor = os.open(file, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            return None
        os.set_blocking(descriptor, not flags & os.O_NONBLOCK)
        return descriptor

    def _remove(self, call: _SystemCall) -> None:
        with ExitStack() as stack:
            file = self._data_file(self._path_if_readable(call, 0), stack)
            if file is None or call.integer(2):
                return call.leave_to_kernel()
            os.unlink(file)
        call.succeed()

    def _rename(self, call: _SystemCall) -> None:
        with ExitStack() as stack:
            old = self._data_file(self._path_if_readable(call, 0), stack)
            new = self._data_file(self._path_if_readable(call, 2), stack)
            if old is None or new is None or call.integer(4) or not stat.S_ISREG(os.lstat(old).st_mode):
                return call.leave_to_kernel()
            os.rename(old, new)
        call.succeed()


def _with_companions(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of these, alone or with a companion's suffix. With no names it matches nothing."""
    alternatives = "|".join(map(re.escape, names)) or "(?!)"
    return re.compile(f"({alternatives}){COMPANION_SUFFIX}?")
