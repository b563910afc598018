"""Running the application under uvicorn."""

import ctypes
import gc
import os
import platform
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import uvicorn

from authsrv.core import settings as configuration
from authsrv.core.instance import Instance, open_instance
from authsrv.core.records import logs
from authsrv.web import metrics
from authsrv.web.app import App

# Keeps a worker's instance open for as long as its process lives.
_worker_resources = ExitStack()


def _uvicorn_options(instance: Instance) -> dict[str, Any]:
    return {
        "host": instance.settings.host,
        "port": instance.settings.port,
        "log_config": None,
        "access_log": False,  # It would record query strings.
        "proxy_headers": False,  # uvicorn trusts loopback by default. AUTHSRV_TRUSTED_PROXIES decides instead.
        "server_header": False,
        "ws": "none",
        "timeout_graceful_shutdown": 10,
    }


def _release_large_blocks_when_freed() -> None:
    """Make glibc give blocks of 1 MiB or more back to the system when they are freed.

    Otherwise it keeps the 19 MiB that Argon2 uses, once for each thread that has ever hashed a password.
    """
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3  # M_MMAP_THRESHOLD in malloc.h
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)


def _build(instance: Instance) -> App:
    _release_large_blocks_when_freed()
    logs.configure(instance.settings.log_format)
    app = App(instance)
    # A preview may keep a thread busy for seconds. A token request needs the interpreter's lock back many times, and
    # by default would wait 5 ms for it each time.
    sys.setswitchinterval(0.001)
    gc.collect()
    gc.freeze()  # What is loaded by now stays for good, so collections need not walk it.
    return app


def worker() -> App:
    """Build the application in one of several worker processes, from the environment variables that `run` set."""
    instance = _worker_resources.enter_context(open_instance(configuration.load({})))
    return _build(instance)


def run(instance: Instance, flags: Mapping[str, object], config: Path | None) -> None:
    if instance.settings.workers == 1:
        uvicorn.run(_build(instance), workers=1, **_uvicorn_options(instance))
        return
    logs.configure(instance.settings.log_format)
    # Workers are new processes, so the command line's settings reach them through the environment.
    for name, value in {**flags, "config": config}.items():
        if value is not None:
            os.environ[f"{configuration.PREFIX}{name.upper()}"] = str(value)
    with tempfile.TemporaryDirectory() as metrics_folder:
        os.environ[metrics.SHARED_FOLDER_VARIABLE] = metrics_folder
        uvicorn.run(f"{__name__}:worker", factory=True, workers=instance.settings.workers, **_uvicorn_options(instance))
