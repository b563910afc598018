"""Running the application under uvicorn."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from authsrv.server.core import settings as configuration
from authsrv.server.core.instance import Instance, open_instance
from authsrv.server.core.records import attempts
from authsrv.server.web.app import App
from authsrv.serving import logs, metrics, process
from authsrv.serving.settings import PREFIX

Mount = Callable[[Instance, App], ASGIApp]
"""Makes the app to serve out of the server's own. It is called with the event loop running, and must be picklable."""

# Keeps a worker's instance open for as long as its process lives.
_worker_resources = ExitStack()


def _uvicorn_options(instance: Instance) -> dict[str, Any]:
    settings = instance.settings
    return process.uvicorn_options(settings.host, settings.port, settings.keep_alive) | {
        "timeout_graceful_shutdown": 10
    }


def _request_id() -> str | None:
    trail = attempts.current.get()
    return trail.request_id if trail else None


def _build(instance: Instance, mount: Mount) -> ASGIApp:
    process.raise_file_limit()
    process.return_freed_memory()
    logs.configure(instance.settings.log_format, _request_id)
    app = mount(instance, App(instance))
    # A preview may keep a thread busy for seconds. A token request needs the interpreter's lock back many times, and
    # by default would wait 5 ms for it each time.
    sys.setswitchinterval(0.001)
    process.freeze_loaded_objects()
    return app


def worker(mount: Mount) -> ASGIApp:
    """Build the application in one of several worker processes, from the environment variables that `run` set."""
    instance = _worker_resources.enter_context(open_instance(configuration.load({})))
    return _build(instance, mount)


def run(instance: Instance, flags: Mapping[str, object], config: Path | None, mount: Mount, *, reloads: bool) -> None:
    """`reloads` says that the app handles SIGHUP."""
    if instance.settings.workers == 1:
        uvicorn.run(partial(_build, instance, mount), factory=True, workers=1, **_uvicorn_options(instance))
        return
    logs.configure(instance.settings.log_format, _request_id)
    # Workers are new processes, so the command line's settings reach them through the environment.
    for name, value in {**flags, "config": config}.items():
        if value is not None:
            os.environ[f"{PREFIX}{name.upper()}"] = str(value)
    with metrics.shared_by_workers():
        options = _uvicorn_options(instance)
        workers = uvicorn.Config(partial(worker, mount), factory=True, workers=instance.settings.workers, **options)
        with suppress(KeyboardInterrupt):
            supervisor = process.ReloadingSupervisor if reloads else Multiprocess
            supervisor(workers, sockets=[workers.bind_socket()]).run()
