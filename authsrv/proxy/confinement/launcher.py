"""The process that confines itself, and then runs a stdio server.

Until it is confined it uses nothing that a user could have changed: neither the server's variables nor its folders.
"""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from authsrv.proxy.confinement.spec import LANDLOCK_TRUNCATION, VARIABLE, Spec

CANNOT_RUN = 126  # As in a shell.


def main() -> None:
    try:
        if VARIABLE in os.environ:
            _launch(Spec.from_json(os.environ[VARIABLE]))
        else:
            print(_try_confining())
    except (OSError, ImportError) as error:
        print(f"authsrv: {error}", file=sys.stderr, flush=True)
        os._exit(CANNOT_RUN)


def _try_confining() -> int:
    """Confine this process, to show that the system can. Return the version of Landlock, or 0 on macOS."""
    if sys.platform == "darwin":
        from authsrv.proxy.confinement import seatbelt

        seatbelt.restrict(Spec([], {}, "/", 0, []))
        return 0
    import landlockpy

    from authsrv.proxy.confinement import landlock, privileges, syscalls

    version = landlockpy.abi_version()
    if version < LANDLOCK_TRUNCATION:
        raise OSError(
            f"its kernel has {f'version {version} of' if version else 'no'} Landlock, and version "
            f"{LANDLOCK_TRUNCATION} is needed, which came with Linux 6.2"
        )
    syscalls.require_support()
    privileges.drop_capabilities()
    landlock.restrict([], version)
    syscalls.restrict(Spec([], {}, "/", version, []))
    return version


def _launch(spec: Spec) -> None:
    if sys.platform == "darwin":
        from authsrv.proxy.confinement import seatbelt

        seatbelt.restrict(spec)
        _run(spec)
    from authsrv.proxy.confinement import supervisor

    supervisor.fork_and_confine(spec)
    _run(spec)


def _run(spec: Spec) -> NoReturn:
    """This is confined already, so a link that a user has left in their home leads nowhere."""
    try:
        for path, content in spec.settings_files:
            _replace_file(path, content)
        for path, target in spec.home_links:
            _link(path, target)
    except OSError as error:  # The user has put something in the way, which may do no harm.
        print(f"authsrv: {error}", file=sys.stderr, flush=True)
    os.chdir(spec.cwd)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(spec.argv[0], list(spec.argv), spec.env)  # noqa: S606
    except OSError as error:
        raise OSError(error.errno, error.strerror, spec.argv[0]) from None


def _replace_file(path: str, content: str) -> None:
    """An empty text removes the file, so that no copy outlives the operator's own."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    if content:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(os.fsencode(content))


def _link(path: str, target: str) -> None:
    """Whatever the user has there is kept."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(target, path)
