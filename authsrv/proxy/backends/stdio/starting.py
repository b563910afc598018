"""What must happen before a child's process is started."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from authsrv import user_folders
from authsrv.proxy.backends.stdio.command import Command, Launch
from authsrv.proxy.confinement.arguments import USER_DIR
from authsrv.proxy.confinement.confiner import Confined, Confiner

_TRY_LOCK_EVERY = 0.05


def prepare(command: Command, launch: Launch, confiner: Confiner) -> Confined | None:
    """Make its folders, and work out its confinement. This blocks, and raises OSError."""
    if command.names(USER_DIR):
        launch.folders.create(user_folders.USER_DIRS)
    if not command.is_confined:
        return None
    confined = confiner.prepare(command.line, launch.argv, launch.env, launch.cwd, launch.folders)
    launch.require_runnable()
    return confined


@asynccontextmanager
async def alone_in_home(command: Command, launch: Launch) -> AsyncIterator[None]:
    """Keep other processes from starting in the same home. Two first runs of npx would install over each other."""
    if not command.is_confined:
        yield
        return
    launch.folders.create(user_folders.TEMPORARY)
    # A lock on a file holds among replicas too. It lies beside the folder, where no process can reach it.
    with open(launch.folders.lock_file, "w") as lock:  # noqa: ASYNC230
        while not _try_lock(lock.fileno()):  # noqa: ASYNC110
            await asyncio.sleep(_TRY_LOCK_EVERY)
        yield


def _try_lock(descriptor: int) -> bool:
    import fcntl  # Windows has none, and runs the rest of the proxy.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
