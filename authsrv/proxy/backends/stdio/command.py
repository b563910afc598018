"""An upstream's command: its options, its placeholders, and the environment that it starts with."""

import errno
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from authsrv import user_folders
from authsrv.guard import config
from authsrv.guard.context import Caller
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.proxy import variables
from authsrv.proxy.confinement.arguments import USER_DIR, CommandLine
from authsrv.proxy.confinement.spec import USER_ID
from authsrv.user_folders import Folders

CONFINEMENT_OPTIONS = {"readable", "writable", "unconfined"}
OPTIONS = {"command", "args", "env", "cwd", "shared", "idle_timeout", *CONFINEMENT_OPTIONS}
DEFAULT_IDLE_TIMEOUT = 600
# Without these, npx and uvx cannot download anything behind a company's own certificate authority.
_CERTIFICATE_PATHS = ("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE")
_INHERITED = ("LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TZ", "USER", *_CERTIFICATE_PATHS)
_INHERITED_IF_UNCONFINED = ("HOME", "TMPDIR")
_PLACEHOLDER = re.compile(
    variables.REFERENCE.pattern + r"|\{connection:(?P<service>[\w.-]+)\}|\{(?P<user>user_id|user_dir)\}"
)
_USER_PLACEHOLDER = re.compile(r"\{(?P<user>user_id|user_dir)\}")
_MEANT_AS_PLACEHOLDER = re.compile(r"(?<!\$)\{ ?(user|org|connection)[\w:. -]*\}", re.IGNORECASE)
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Launch:
    """A command with its placeholders filled in."""

    argv: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    folders: Folders
    secrets: list[str] = field(repr=False)
    """What must be hidden in anything that the process prints."""

    def require_runnable(self) -> None:
        """Raise the OSError that starting it would. The launcher of a confined process could only print it."""
        program = self.argv[0]
        lacks_cwd = self.cwd and not os.path.isdir(self.cwd)
        if lacks_cwd or not _find(program, self.cwd, self.env, os.F_OK):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), program)
        if not _find(program, self.cwd, self.env):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), program)


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...] = field(repr=False)
    argv_as_written: tuple[str, ...]
    """Its variables are not filled in, since they may hold secrets."""
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None
    is_shared: bool
    idle_timeout: int
    is_confined: bool
    readable: tuple[str, ...]
    writable: tuple[str, ...]
    data_dir: Path
    folder_name: str
    """Its users' folders are kept under this name."""
    services: tuple[str, ...]
    """Those whose credentials `env` names."""

    @classmethod
    def parse(cls, options: Mapping[str, Any], data_dir: Path, resource_path: str) -> Self:
        if sys.platform == "win32":
            raise InputError("a command needs Linux or macOS; on Windows, run authsrv in WSL")
        env = _parse_env(options.get("env", {}))
        argv = _parse_argv(options["command"], options.get("args", []))
        command = cls(
            argv=tuple(_fill_argument("command", word, env) for word in argv),
            argv_as_written=argv,
            env=env,
            cwd=_fill_argument("cwd", _parse_argument("cwd", options["cwd"]), {}) if options.get("cwd") else None,
            is_shared=config.flag("shared", options.get("shared", False)),
            idle_timeout=_parse_idle_timeout(options.get("idle_timeout", DEFAULT_IDLE_TIMEOUT)),
            is_confined=not config.flag("unconfined", options.get("unconfined", False)),
            readable=_parse_paths("readable", options.get("readable", [])),
            writable=_parse_paths("writable", options.get("writable", [])),
            data_dir=data_dir.expanduser().resolve(),
            folder_name=user_folders.server_name(resource_path),
            services=tuple(dict.fromkeys(service for value in env.values() for service in _services_in(value))),
        )
        if command.is_shared and (command.services or command.names(USER_ID) or command.names(USER_DIR)):
            raise InputError("a shared process serves every user, so it cannot have a placeholder for one of them")
        if not command.is_confined and (command.readable or command.writable):
            raise InputError("an unconfined command reaches every file; remove unconfined, or readable and writable")
        return command

    def names(self, placeholder: str) -> bool:
        values = (*self.argv, *self.env.values(), self.cwd or "", *self.readable, *self.writable)
        return any(placeholder in value for value in values)

    def __str__(self) -> str:
        return text.reveal(shlex.join(self.argv_as_written))

    @property
    def unfilled_references(self) -> list[str]:
        """Those in its arguments that name a variable of its own `env`."""
        return [
            match[0]
            for word in self.argv
            for match in variables.REFERENCE.finditer(word)
            if match["variable"] in self.env
        ]

    @property
    def is_found(self) -> bool:
        return _find(self.argv[0], self.cwd, self.env) is not None

    @property
    def keeps_files(self) -> bool:
        """Whether its users have folders in the data folder."""
        return self.is_confined or self.names(USER_DIR)

    @cached_property
    def line(self) -> CommandLine:
        """The command as confinement reads it. A variable that holds a credential is left out."""

        def fill(match: re.Match[str]) -> str:
            return variables.value_of(match, "env") if match["variable"] else match[0]

        own_env = {name: _PLACEHOLDER.sub(fill, value) for name, value in self.env.items() if not _services_in(value)}
        return CommandLine(self.argv, self._with_inherited(own_env), self.cwd, self.readable, self.writable)

    def _with_inherited(self, own_env: dict[str, str]) -> dict[str, str]:
        names = _INHERITED if self.is_confined else (*_INHERITED, *_INHERITED_IF_UNCONFINED)
        # A file may pass ours on by name. That would undo what keeps its users apart.
        is_ours = {name: own_env.get(name) == os.environ.get(name) for name in _INHERITED_IF_UNCONFINED}
        kept = {name: value for name, value in own_env.items() if not is_ours.get(name)}
        return {name: os.environ[name] for name in names if name in os.environ} | kept

    def refuse_opening(self, private_paths: Iterable[Path]) -> None:
        """Raise if `readable` or `writable` names one of these, or something in one."""
        resolved = [path.expanduser().resolve() for path in private_paths]
        for option, paths in (("readable", self.readable), ("writable", self.writable)):
            for path in paths:
                if any(map(Path(path).resolve().is_relative_to, resolved)):
                    raise InputError(f"{option}: {path} is among authsrv's own files, which no server may reach")

    def refuse_exposing(self, secret_paths: Iterable[Path]) -> None:
        """Raise if an argument is a folder that holds one of these. A server of files would give it to every user."""
        resolved = [path.expanduser().resolve() for path in (*secret_paths, self.data_dir / user_folders.USER_DIRS)]
        for argument, as_written in zip(self.argv[1:], self.argv_as_written[1:], strict=True):
            # A folder may also be named as in --root=DIR, or as in Docker's DIR:/mount and src=DIR,dst=/mount.
            parts = (part.partition(":")[0] for part in re.split("[=,]", argument))
            for name in filter(None, (argument, *parts)):
                folder = Path(os.path.realpath(Path(self.cwd or ".") / os.path.expanduser(name)))
                exposed = [path for path in resolved if path.is_relative_to(folder)]
                if exposed:
                    raise InputError(
                        f"the command's argument {as_written!r} is a folder that holds {exposed[0]}, which is "
                        "authsrv's own. Name a narrower folder, or keep authsrv's data elsewhere with --data-dir"
                    )

    def launch_for(self, caller: Caller, credentials: Mapping[str, str]) -> Launch:
        """A variable is left out if it names a service for which there is no credential."""
        owner = user_folders.owner_name(caller.subject, caller.organization)
        folders = Folders(self.data_dir, self.folder_name, user_folders.SHARED_OWNER if self.is_shared else owner)
        user_dir = folders.path(user_folders.USER_DIRS)
        of_user = {"user_id": user_folders.safe_id(caller.subject), "user_dir": str(user_dir)}

        def fill(match: re.Match[str]) -> str:
            if match["user"]:
                return of_user[match["user"]]
            return variables.value_of(match, "env") if match["variable"] else credentials[match["service"].lower()]

        fillable = {name: value for name, value in self.env.items() if credentials.keys() >= set(_services_in(value))}
        own_env = {name: _PLACEHOLDER.sub(fill, value) for name, value in fillable.items()}
        templates = (*self.env.values(), *self.argv_as_written)
        names = (match["variable"] for template in templates for match in variables.REFERENCE.finditer(template))
        passed_on = [os.environ.get(name, "") for name in names]
        return Launch(
            argv=[_USER_PLACEHOLDER.sub(fill, argument) for argument in self.argv],
            env=self._with_inherited(own_env),
            cwd=self.cwd and _USER_PLACEHOLDER.sub(fill, self.cwd),
            folders=folders,
            secrets=[*credentials.values(), *_likely_secrets([*own_env.values(), *passed_on])],
        )


def _services_in(value: str) -> list[str]:
    return [match["service"].lower() for match in _PLACEHOLDER.finditer(value) if match["service"]]


def _find(program: str, cwd: str | None, env: Mapping[str, str], mode: int = os.X_OK) -> str | None:
    if os.sep in program:
        program = os.path.join(cwd or ".", program)
    return shutil.which(program, mode, env.get("PATH"))


def _likely_secrets(values: Iterable[str]) -> list[str]:
    lines = (line for value in values for line in value.splitlines())
    return [line for line in lines if len(line) >= _SHORTEST_SECRET and not _is_path(line)]


def _is_path(value: str) -> bool:
    """A key in base64 may start with a slash too."""
    first_folder = value.removeprefix("/").partition("/")[0]
    return value.startswith("/") and first_folder != "" and os.path.isdir(f"/{first_folder}")


def _parse_argv(command: object, args: object) -> tuple[str, ...]:
    if not isinstance(args, list):
        raise InputError('args must be a list, as in ["-y", "@modelcontextprotocol/server-memory"]')
    words = command if isinstance(command, list) else _split(command)
    if not words or words[0] == "":
        raise InputError("command is empty")
    return tuple(_parse_argument("command", word) for word in [*words, *args])


def _split(command: object) -> list[str]:
    """A string is the path of a program, which may have spaces in it, or else a whole command line."""
    if not isinstance(command, str):
        raise InputError('command must be a string or a list, as in ["uvx", "mcp-server-time"]')
    if os.path.isfile(os.path.expanduser(command.strip())):
        return [command.strip()]
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"command cannot be split into words: {str(error).lower()}") from None


def _parse_argument(option: str, given: object) -> str:
    value = _parse_text(option, given)
    if "{connection:" in value:
        raise InputError(f"{option}: a credential may stand only in env, since any process can read these")
    if editors := variables.EDITORS_OWN.search(value):
        raise InputError(f"{option}: {editors[0]} is not filled in here; write its value, or pass a secret in env")
    return os.path.expanduser(value)


def _fill_argument(option: str, template: str, own_env: Mapping[str, str]) -> str:
    """A variable of its own `env` is left for the program, as mcp-remote and `sh -c` expect."""

    def fill(reference: re.Match[str]) -> str:
        return reference[0] if reference["variable"] in own_env else variables.value_of(reference, option)

    return os.path.expanduser(variables.REFERENCE.sub(fill, template))


def _parse_paths(option: str, given: object) -> tuple[str, ...]:
    """A relative path starts from authsrv's working folder. One in a user's own folder is open already."""
    paths = [_parse_argument(option, path).strip() for path in (given if isinstance(given, list) else [given])]
    for path in paths:
        if not path or "$" in path or "*" in path:
            raise InputError(f"{option}: {path!r} is not a path; write each one out, with no variable or pattern")
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in paths if not path.startswith(USER_DIR))


def _parse_env(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InputError('env must map names to values, as in { API_URL = "https://api.example.com" }')
    env = {}
    for name, value in given.items():
        if not re.fullmatch(r"[\w.-]+", name.strip(), re.ASCII):
            raise InputError(f"env: {name!r} is not the name of a variable")
        env[name.strip()] = _parse_text(f"env: {name}", value)
        variables.require_fillable(f"env: {name}", env[name.strip()])
    return env


def _parse_text(option: str, given: object) -> str:
    """Numbers and booleans are taken too, since people leave the quotes off them."""
    if not isinstance(given, str | int | float):
        raise InputError(f"{option}: a {type(given).__name__} stands where a string belongs")
    value = str(given).lower() if isinstance(given, bool) else str(given)
    if "\0" in value:
        raise InputError(f"{option} holds a NUL character")
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        raise InputError(f"{option} holds a character that this locale lacks; set LC_ALL=C.UTF-8") from None
    if mistyped := _MEANT_AS_PLACEHOLDER.search(_PLACEHOLDER.sub("", value)):
        raise InputError(
            f"{option}: {mistyped[0]} is not a placeholder; there are {{user_id}}, {{user_dir}} and {{connection:NAME}}"
        )
    return value


def _parse_idle_timeout(given: object) -> int:
    seconds = text.parse_duration(str(given))
    if seconds == 0:
        raise InputError("idle_timeout must be a second or more; to keep processes, give a long one such as 30d")
    return seconds
