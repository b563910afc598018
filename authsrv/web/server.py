"""Running the application under uvicorn."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import uvicorn

from authsrv.core import settings as configuration
from authsrv.core.instance import Instance, open_instance
from authsrv.web.app import App

_held_by_worker = ExitStack()


def configure_logging() -> None:
    # Only our own loggers: libraries log URLs and tokens below WARNING.
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("authsrv").setLevel(logging.INFO)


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


def worker() -> App:
    """What each process of several builds, from the environment that `run` left."""
    configure_logging()
    return App(_held_by_worker.enter_context(open_instance(configuration.load({}))))


def run(instance: Instance, flags: Mapping[str, object], config: Path | None) -> None:
    if instance.settings.workers == 1:
        uvicorn.run(App(instance), workers=1, **options(instance))
        return
    given = {name: value for name, value in {**flags, "config": config}.items() if value is not None}
    os.environ.update({f"{configuration.PREFIX}{name.upper()}": str(value) for name, value in given.items()})
    uvicorn.run(f"{__name__}:worker", factory=True, workers=instance.settings.workers, **options(instance))
