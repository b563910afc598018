"""The parent of a confined process on Linux. It answers the seccomp filter's questions, and exits as its child does."""

import os
import resource
import signal
import socket
import threading
from contextlib import suppress
from typing import NoReturn

from seccompy.notify import FdFlag, Listener

from authsrv import clock
from authsrv.proxy.confinement import descendants, landlock, privileges, syscalls
from authsrv.proxy.confinement.answers import Answers
from authsrv.proxy.confinement.spec import Permission, Spec

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_GRACE = 1.5
"""The seconds from SIGTERM to SIGKILL. They must be fewer than the proxy's own, whose SIGKILL would end us first."""
_LOOK_EVERY = 0.02


def fork_and_confine(spec: Spec) -> None:
    """Return only in the child, which is then confined."""
    syscalls.require_support()
    privileges.drop_capabilities()
    privileges.adopt_orphans()
    permissions = landlock.without_exceptions(spec.permissions)
    parents_end, childs_end = socket.socketpair()
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    child = os.fork()
    if child:
        childs_end.close()
        _supervise(child, parents_end, spec, [*permissions, _own_proc_folder(child)])
    parents_end.close()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    landlock.restrict([*permissions, _own_proc_folder(os.getpid())], spec.landlock_version)
    with childs_end, syscalls.restrict(spec) as listener:
        socket.send_fds(childs_end, [b"."], [listener.fileno()])


def _own_proc_folder(pid: int) -> Permission:
    """The rest of /proc would show every process's command line, where many servers take their passwords."""
    return Permission(f"/proc/{pid}", "read")


def _supervise(child: int, from_child: socket.socket, spec: Spec, permissions: list[Permission]) -> NoReturn:
    # The proxy must see it when the child closes its stdin or stdout, so we keep no copy of them.
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    # When memory is short, the kernel forgets a file in /proc that nobody has open, and Landlock's rule with it.
    for permission in permissions:
        if permission.path.startswith("/proc/"):
            with suppress(OSError):
                os.open(permission.path, os.O_PATH)
    _, descriptors, _, _ = socket.recv_fds(from_child, 1, 1)
    if descriptors:  # Otherwise the child has failed, and has said why.
        listener = Listener(descriptors[0])
        with suppress(OSError):  # It makes answers quicker, from Linux 6.6.
            listener.set_flags(FdFlag.SYNC_WAKE_UP)
        threading.Thread(target=Answers(listener, spec, permissions).serve, daemon=True).start()
    _exit_alike(_Family(child).wait())


class _Family:
    """The child and all that it starts. Those that leave the process group must not outlive it either."""

    def __init__(self, child: int) -> None:
        self._child = child
        self._status: int | None = None

    def wait(self) -> int:
        """Return when all have ended, with the child's exit status. That is negative for a signal."""
        is_stopped_by_proxy = False
        while self._status is None and not is_stopped_by_proxy:
            received = signal.sigwaitinfo({signal.SIGCHLD, *_PASSED_ON})
            is_stopped_by_proxy = received.si_signo == signal.SIGTERM and received.si_pid == os.getppid()
            if received.si_signo in _PASSED_ON and not is_stopped_by_proxy:
                os.kill(self._child, received.si_signo)
            self._collect()
        if self._collect():
            descendants.signal_all(signal.SIGTERM, spare_our_group=is_stopped_by_proxy)  # The proxy signals the group.
        deadline = clock.ticks() + _GRACE
        while self._collect():
            if clock.ticks() > deadline:
                descendants.signal_all(signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, _LOOK_EVERY)
        return self._status or 0

    def _collect(self) -> bool:
        """Collect those that have ended. Return whether any is left."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return True
                if pid == self._child:
                    self._status = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False


def _exit_alike(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    os._exit(status)
