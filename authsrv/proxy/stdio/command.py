"""An upstream's command: its options, its placeholders, and the environment that it starts with."""

import hashlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from authsrv.guard import config
from authsrv.guard.context import Caller
from authsrv.protocol import text
from authsrv.protocol.errors import InputError

OPTIONS = {"command", "args", "env", "cwd", "shared", "idle_timeout"}
DEFAULT_IDLE_TIMEOUT = 600
# Without these, npx and uvx cannot download anything behind a company's own certificate authority.
_CERTIFICATE_PATHS = ("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE")
_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER", *_CERTIFICATE_PATHS)
# ${NAME} is how Claude Code names a variable of its own environment, and ${env:NAME} how Cursor and VS Code do.
_PLACEHOLDER = re.compile(
    r"\$\{(?:env:)?(?P<variable>\w+)\}|\{connection:(?P<service>[\w.-]+)\}|\{(?P<user>user_id|user_dir)\}"
)
_USER_PLACEHOLDER = re.compile(r"\{(?P<user>user_id|user_dir)\}")
_MEANT_AS_PLACEHOLDER = re.compile(r"(?<!\$)\{ ?(user|org|connection)[\w:. -]*\}", re.IGNORECASE)
_EDITORS_PLACEHOLDER = re.compile(r"\$\{(env:\w+|input:[\w-]+|userHome|workspaceFolder)\}")
_PLAIN_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Launch:
    """A command with its placeholders filled in."""

    argv: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    user_dir: Path | None
    """The folder to create first, if the command names it."""
    secrets: list[str] = field(repr=False)
    """What must be hidden in anything that the process prints."""


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None
    is_shared: bool
    idle_timeout: int
    user_dirs: Path
    """Holds each user's own folder."""
    services: tuple[str, ...]
    """Those whose credentials `env` names."""

    @classmethod
    def parse(cls, options: Mapping[str, Any], data_dir: Path, resource_path: str) -> Self:
        if sys.platform == "win32":
            raise InputError("a command needs Linux or macOS; on Windows, run authsrv in WSL")
        env = _parse_env(options.get("env", {}))
        services = (match["service"] for value in env.values() for match in _PLACEHOLDER.finditer(value))
        command = cls(
            argv=_parse_argv(options["command"], options.get("args", [])),
            env=env,
            cwd=_parse_argument("cwd", options["cwd"]) if options.get("cwd") else None,
            is_shared=config.flag("shared", options.get("shared", False)),
            idle_timeout=_parse_idle_timeout(options.get("idle_timeout", DEFAULT_IDLE_TIMEOUT)),
            # By the path alone, so that users keep their folders when a tunnel's host name changes.
            user_dirs=data_dir.expanduser().resolve() / "users" / _folder_name(resource_path),
            services=tuple(dict.fromkeys(service.lower() for service in services if service)),
        )
        if command.is_shared and (command.services or command.names("{user_id}") or command.names("{user_dir}")):
            raise InputError("a shared process serves every user, so it cannot have a placeholder for one of them")
        return command

    def names(self, placeholder: str) -> bool:
        return any(placeholder in value for value in (*self.argv, *self.env.values(), self.cwd or ""))

    def __str__(self) -> str:
        return text.reveal(shlex.join(self.argv))

    @property
    def is_found(self) -> bool:
        program = self.argv[0]
        if os.sep in program:
            program = os.path.join(self.cwd or ".", program)
        return shutil.which(program, path=self.env.get("PATH")) is not None

    def refuse_exposing(self, private_paths: Iterable[Path]) -> None:
        """Raise if an argument is a folder that holds one of these. A server of files would give it to every user."""
        resolved = [path.expanduser().resolve() for path in (*private_paths, self.user_dirs)]
        for argument in self.argv[1:]:
            # A folder may also be named as in --root=DIR, or as in Docker's DIR:/mount and src=DIR,dst=/mount.
            parts = (part.partition(":")[0] for part in re.split("[=,]", argument))
            for name in filter(None, (argument, *parts)):
                folder = Path(os.path.realpath(Path(self.cwd or ".") / os.path.expanduser(name)))
                exposed = [path for path in resolved if path.is_relative_to(folder)]
                if exposed:
                    raise InputError(
                        f"the command's argument {argument!r} is a folder that holds {exposed[0]}, so users could read "
                        "authsrv's secret key or each other's data. Name a narrower folder, or keep authsrv's data "
                        "elsewhere with --data-dir"
                    )

    def launch_for(self, caller: Caller, credentials: Mapping[str, str]) -> Launch:
        """A variable is left out if it names a service for which there is no credential."""
        user_id = _safe_id(caller.subject)
        # Side by side and not nested, so that a user's own folder holds none of their organizations'.
        folder = f"{user_id}+{_safe_id(caller.organization)}" if caller.organization else user_id
        of_user = {"user_id": user_id, "user_dir": str(self.user_dirs / folder)}

        def fill(match: re.Match[str]) -> str:
            if match["user"]:
                return of_user[match["user"]]
            return os.environ[match["variable"]] if match["variable"] else credentials[match["service"].lower()]

        def can_be_filled(value: str) -> bool:
            services = (match["service"] for match in _PLACEHOLDER.finditer(value))
            return all(service.lower() in credentials for service in services if service)

        own_env = {name: _PLACEHOLDER.sub(fill, value) for name, value in self.env.items() if can_be_filled(value)}
        variables = (match["variable"] for value in self.env.values() for match in _PLACEHOLDER.finditer(value))
        passed_on = [os.environ[name] for name in variables if name]
        return Launch(
            argv=[_USER_PLACEHOLDER.sub(fill, argument) for argument in self.argv],
            env={name: os.environ[name] for name in _INHERITED if name in os.environ} | own_env,
            cwd=self.cwd and _USER_PLACEHOLDER.sub(fill, self.cwd),
            user_dir=self.user_dirs / folder if self.names("{user_dir}") else None,
            secrets=[*credentials.values(), *_likely_secrets([*own_env.values(), *passed_on])],
        )


def _safe_id(given: str) -> str:
    """An app or a workload's issuer chooses some ids. One that could mean something to a shell or in a path is hashed.

    So is one with capitals, since some file systems ignore case. No plain id has a dot, so the two kinds never meet.
    """
    if _PLAIN_ID.fullmatch(given):
        return given
    return "x." + hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:32]


def _folder_name(resource_path: str) -> str:
    return quote(resource_path.strip("/"), safe="").replace("%2F", "+") or "+"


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
    if editors := _EDITORS_PLACEHOLDER.search(value):
        raise InputError(f"{option}: {editors[0]} is not filled in here; write its value, or pass a secret in env")
    return os.path.expanduser(value)


def _parse_env(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InputError('env must map names to values, as in { API_URL = "https://api.example.com" }')
    env = {}
    for name, value in given.items():
        if not re.fullmatch(r"[\w.-]+", name.strip(), re.ASCII):
            raise InputError(f"env: {name!r} is not the name of a variable")
        env[name.strip()] = template = _parse_text(f"env: {name}", value)
        if editors := _EDITORS_PLACEHOLDER.search(_PLACEHOLDER.sub("", template)):
            raise InputError(f"env: {name}: {editors[0]} is not filled in here; write ${{NAME}} for a variable")
        for match in _PLACEHOLDER.finditer(template):
            if match["variable"] and match["variable"] not in os.environ:
                raise InputError(f"env: {name} needs the variable {match['variable']}, which is not set for authsrv")
    return env


def _parse_text(option: str, given: object) -> str:
    """Numbers and booleans are taken too, since people leave the quotes off them."""
    if not isinstance(given, str | int | float):
        raise InputError(f"{option}: a {type(given).__name__} stands where a string belongs")
    value = str(given).lower() if isinstance(given, bool) else str(given)
    if "\0" in value:
        raise InputError(f"{option} holds a NUL character")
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
