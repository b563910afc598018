"""The proxy's side of confinement: whether the system can do it, and the launcher's command for each process."""

import functools
import glob
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from authsrv import files, per_user_paths, user_folders
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.proxy.confinement import arguments, package_settings, paths, programs, spec, surroundings
from authsrv.proxy.confinement.arguments import CommandLine, Needs, Place
from authsrv.proxy.confinement.policy import Policy
from authsrv.proxy.confinement.spec import Permission, Spec
from authsrv.proxy.confinement.surroundings import Surroundings
from authsrv.user_folders import Folders

_START_LAUNCHER = "import sys; sys.path[:] = sys.argv[1:]; from authsrv.proxy.confinement.launcher import main; main()"
_TRIAL_TIMEOUT = 60


def _import_path() -> list[str]:
    """Where the launcher finds authsrv and its libraries. The working folder, from `python -m`, is left out."""
    package_parent = str(files.PACKAGE.parent)
    absolute = [entry for entry in sys.path if os.path.isabs(entry) and entry != os.getcwd()]
    return list(dict.fromkeys([*absolute, package_parent]))


def _launcher() -> list[str]:
    return [sys.executable, "-I", "-S", "-c", _START_LAUNCHER, *_import_path()]


def _launchers_env() -> dict[str, str]:
    """Python itself may need the first. The others say how it turns paths into bytes, which must be as we do."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE") if name in os.environ}


@functools.cache
def landlock_version() -> int:
    """The version of Landlock, found by confining a test process; 0 on macOS. Raises InputError if that fails."""
    trial = subprocess.run(  # noqa: S603
        _launcher(), env=_launchers_env(), capture_output=True, text=True, timeout=_TRIAL_TIMEOUT, check=False
    )
    if trial.returncode != 0:
        cause = text.clean(trial.stderr.strip().rpartition("\n")[2].removeprefix("authsrv: "))
        raise InputError(
            f"this system cannot confine a command: {cause}. To run it all the same, give --unconfined, or "
            "unconfined = true in its entry. It can then reach all that authsrv can, the secret key included"
        )
    return int(trial.stdout)


@dataclass(frozen=True)
class Confined:
    """How to start one confined process."""

    argv: list[str]
    env: dict[str, str] = field(repr=False)
    policy: Policy
    cwd: str
    """That of the server, which the launcher changes to."""
    home: str


class Confiner:
    """Knows all commands of one proxy, since none may change the program of another."""

    def __init__(self, data_dir: Path, private_paths: Iterable[Path]) -> None:
        self.private_paths = (data_dir, *(data_dir / kind for kind in user_folders.KINDS), *private_paths)
        self._data_dir = data_dir
        self._needs_at_start: list[tuple[CommandLine, Needs]] = []

    def add(self, command: CommandLine, earlier: "Confiner | None" = None) -> None:
        """Every command is added before any is started, those that are not confined too.

        One that `earlier` had before a reload keeps its paths, which its processes may have tampered with since.
        """
        known = (needs for added, needs in (earlier._needs_at_start if earlier else ()) if added == command)
        self._needs_at_start.append((command, next(known, None) or _needs_of(command)))

    @functools.cached_property
    def _own_needs(self) -> Needs:
        return _our_own_needs()

    def _at_start(self, command: CommandLine) -> Needs:
        return next(needs for added, needs in self._needs_at_start if added == command)

    def _policy(self, needs: Needs, user_id: str | None) -> Policy:
        private = (os.path.abspath(path.expanduser()) for path in self.private_paths)
        all_needs = [needs, self._own_needs, *(others for _, others in self._needs_at_start)]
        return Policy(needs, Surroundings(private, all_needs, per_user_paths.recorded(self._data_dir)), user_id)

    def record_per_user_paths(self, command: CommandLine) -> None:
        """Users may have files there already, so this does not wait for the command's first start."""
        try:
            per_user_paths.record(self._data_dir, surroundings.per_user_patterns(self._at_start(command)))
        except OSError as error:
            raise InputError(f"cannot write to the data folder {self._data_dir}: {error.strerror}") from None

    def describe(self, command: CommandLine) -> Policy:
        """What holds for all users of the command."""
        policy = self._policy(self._at_start(command), user_id=None)
        excepted = {path for permission in policy.permissions for path in permission.exceptions}
        for pattern in sorted(excepted & policy.around.formerly_per_user):
            policy.notes.append(
                f"It cannot reach {pattern}, where an earlier server kept each user's own files. If all its users may "
                f"have those, delete {per_user_paths.link_for(self._data_dir.resolve(), pattern)}, and restart authsrv."
            )
        if policy.names_socket and 0 < landlock_version() < spec.LANDLOCK_NAMED_SOCKETS:
            policy.notes.append("This kernel cannot tell Unix sockets apart, so naming one opens all of them to it.")
        return policy

    def prepare(
        self, command: CommandLine, argv: Sequence[str], env: Mapping[str, str], cwd: str | None, folders: Folders
    ) -> Confined:
        """`argv`, `env` and `cwd` are those of `command`, filled in for one user. This reads folders, and so blocks."""
        for kind in (user_folders.HOMES, user_folders.TEMPORARY):
            folders.create(kind)
        home = str(folders.path(user_folders.HOMES))
        # The program may have been installed or upgraded since. Its data paths stay those found at start-up.
        needs = replace(_needs_of(command), places=self._at_start(command).places)
        policy = self._policy(needs, folders.user_id)
        policy.permissions += [Permission(os.path.realpath(folders.path(kind)), "full") for kind in user_folders.KINDS]
        settings = package_settings.for_command(command.argv, command.env)
        links = _home_links(command, home)
        copies = ((os.path.join(home, name), content) for name, content in settings.files.items())
        launch = Spec(
            argv=argv,
            env=_folders_env(command, folders) | dict(env) | settings.env,
            cwd=os.path.abspath(cwd or ("." if needs.uses_our_cwd else home)),
            landlock_version=landlock_version(),
            permissions=policy.permissions,
            data_files=[file for file in policy.data_files if not _is_in_writable_folder(file, policy)],
            listable=sorted(policy.listable),
            names_socket=policy.names_socket,
            settings_files=[
                (path, "" if path in links else content)
                for path, content in copies
                if not paths.is_within(os.path.dirname(path), links)
            ],
            home_links=sorted(links.items()),
        )
        launchers_env = _launchers_env() | {spec.VARIABLE: launch.to_json()}
        return Confined(_launcher(), launchers_env, policy, launch.cwd, home)


def _folders_env(command: CommandLine, folders: Folders) -> dict[str, str]:
    home = folders.path(user_folders.HOMES)
    temporary = folders.path(user_folders.TEMPORARY)
    env = {"HOME": str(home), "TMPDIR": str(temporary)}
    if package_settings.programs_in(command.argv) & {"java", "jbang"}:  # Java reads neither variable.
        env["JAVA_TOOL_OPTIONS"] = f'"-Duser.home={home}" "-Djava.io.tmpdir={temporary}"'
    if any(argument.startswith("@modelcontextprotocol/server-memory") for argument in command.argv):
        # It would keep its data inside its package, which npx deletes when there is a new release.
        env["MEMORY_FILE_PATH"] = str(home / "memory.jsonl")
    return env


def _home_links(command: CommandLine, home: str) -> dict[str, str]:
    """What `readable` or `writable` names in the operator's home is found at the same place in the process's own."""
    ours = os.path.expanduser("~")
    named = {path for path in (*command.readable, *command.writable) if paths.is_beneath(path, ours)}
    outermost = (path for path in named if os.path.exists(path) and not paths.is_within(os.path.dirname(path), named))
    return {os.path.join(home, os.path.relpath(path, ours)): path for path in outermost}


def _needs_of(command: CommandLine) -> Needs:
    settings = package_settings.for_command(command.argv, command.env)
    needs = arguments.needs_of(replace(command, env={**command.env, **settings.env}))
    needs.places += [Place(path, is_to_be_written=False) for path in settings.certificates]
    return needs


def _our_own_needs() -> Needs:
    """authsrv and the launcher run unconfined, so their code matters most."""
    code = programs.ProgramFiles()
    code.add_program(sys.executable)
    for path in (files.PACKAGE, files.shipped("templates"), files.shipped("migrations")):
        code.add_library(str(path))
    for entry in map(os.path.realpath, _import_path()):
        if glob.glob("*.dist-info", root_dir=entry):
            code.add_library(entry)
        elif not paths.is_within(entry, code.installed):  # Such as a clone of authsrv, which may hold anything else.
            code.add_code_in(entry)
            code.fixed.add(os.path.join(entry, "__init__.py"))
    # These in our working folder would steer our next start, or a command that starts there.
    code.add_packages_for(os.getcwd())
    code.fixed.update(map(os.path.abspath, ("authsrv.toml", ".env", ".npmrc", "uv.toml", ".python-version")))
    return Needs(code)


def _is_in_writable_folder(file: str, policy: Policy) -> bool:
    """Then Landlock allows the files beside it too, such as a journal, and the supervisor need not be asked."""
    folder = os.path.dirname(file)
    return any(
        permission.access != "read" and not permission.exceptions and paths.is_within(folder, {permission.path})
        for permission in policy.permissions
    )
