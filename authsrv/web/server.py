"""Running the application under uvicorn."""

import ctypes
import gc
import os
import platform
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

_held_by_worker = ExitStack()


def options(instance: Instance) -> dict[str, Any]:
    return {
        "host": instance.settings.host,
        "port": instance.settings.port,
        "log_config": None,
        "access_log": False,  # It would record query strings.
        "proxy_headers": False,  # It believes loopback by default; AUTHSRV_TRUSTED_PROXIES decides instead.
        "server_header": False,
        "ws": "none",
        "timeout_graceful_shutdown": 10,
    }


def _return_large_blocks() -> None:
    """Else glibc keeps the 19 MiB of a password's hash for good, once in each thread that made one."""
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)


def _build(instance: Instance) -> App:
    _return_large_blocks()
    logs.configure(instance.settings.log_format)
    app = App(instance)
    gc.collect()
    gc.freeze()  # What is loaded by now stays for good, so collections need not walk it.
    return app


def worker() -> App:
    """What each process of several builds, from the environment that `run` left."""
    return _build(_held_by_worker.enter_context(open_instance(configuration.load({}))))


def run(instance: Instance, flags: Mapping[str, object], config: Path | None) -> None:
    if instance.settings.workers == 1:
        uvicorn.run(_build(instance), workers=1, **options(instance))
        return
    logs.configure(instance.settings.log_format)
    given = {name: value for name, value in {**flags, "config": config}.items() if value is not None}
    os.environ.update({f"{configuration.PREFIX}{name.upper()}": str(value) for name, value in given.items()})
    with tempfile.TemporaryDirectory() as os.environ[metrics.SHARED_FOLDER]:
        uvicorn.run(f"{__name__}:worker", factory=True, workers=instance.settings.workers, **options(instance))
