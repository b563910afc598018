"""Setting a process up to serve, and uvicorn's options."""

import asyncio
import ctypes
import gc
import os
import platform
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn.supervisors import Multiprocess

from authsrv.serving.connection import HttpConnection

_ENOUGH_FILES = 2**17
_TRIM_EVERY = 10


class ReloadingSupervisor(Multiprocess):
    """It passes SIGHUP on to its workers. uvicorn's own would restart them, and so end their streams."""

    def handle_hup(self) -> None:
        for worker in self.processes:
            with suppress(ProcessLookupError):
                if worker.pid:
                    os.kill(worker.pid, signal.SIGHUP)


def before_stopping(action: Callable[[], None]) -> None:
    """uvicorn tells an app of a shutdown only after it has cancelled the open requests, which is too late to answer."""
    loop = asyncio.get_running_loop()
    uvicorns_handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def handle(number: int, frame: Any) -> None:
        loop.call_soon_threadsafe(action)
        if callable(uvicorns_handler := uvicorns_handlers[signal.Signals(number)]):
            uvicorns_handler(number, frame)

    for stop_signal in uvicorns_handlers:
        signal.signal(stop_signal, handle)


def uvicorn_options(host: str, port: int, keep_alive: int) -> dict[str, Any]:
    return {
        "host": host,
        "port": port,
        "http": HttpConnection,
        "ws": "none",
        "timeout_keep_alive": keep_alive,
        # With the default of 5 seconds, a worker on a busy machine is killed while it loads, again and again.
        "timeout_worker_healthcheck": 60,
        "log_config": None,
        "access_log": False,  # It would record query strings.
        "proxy_headers": False,  # uvicorn trusts loopback by default. AUTHSRV_TRUSTED_PROXIES decides instead.
        "server_header": False,
    }


def raise_file_limit() -> int:
    """Raise the soft limit on open files, which is often 1,024, as far as is allowed and of use. Return the limit."""
    if sys.platform == "win32":
        return _ENOUGH_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _ENOUGH_FILES
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    while wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        except (ValueError, OSError):  # macOS reports no hard limit, but has one.
            wanted //= 2
    return soft


def return_freed_memory() -> None:
    """Make glibc give memory back to the system. Call it with the event loop running.

    Otherwise it keeps that of large replies and of many connections, and the 19 MiB of Argon2 for each thread that has
    ever hashed. Blocks of 1 MiB or more go back when they are freed, and smaller ones within seconds.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    m_mmap_threshold = -3  # M_MMAP_THRESHOLD in malloc.h
    libc.mallopt(m_mmap_threshold, 2**20)

    def trim() -> None:
        libc.malloc_trim(0)
        asyncio.get_running_loop().call_later(_TRIM_EVERY, trim)

    trim()


def freeze_loaded_objects() -> None:
    """What is loaded by now stays for good, so garbage collections need not walk it."""
    gc.collect()
    gc.freeze()
