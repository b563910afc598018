"""Reading a command for the paths that it names, and telling its code from its data.

Only what the operator wrote is read. A user's credential is never taken for a path.
"""

import glob
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from authsrv.proxy.confinement import paths, programs
from authsrv.proxy.confinement.programs import ProgramFiles
from authsrv.proxy.confinement.spec import USER_ID

USER_DIR = "{user_dir}"
DATA_SUFFIXES = (
    *(".db", ".db3", ".sqlite", ".sqlite3", ".duckdb", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"),
    *(".txt", ".log", ".md", ".org", ".xml", ".ics", ".xlsx", ".docx", ".ods", ".dat"),
)
"""Only such a file is written without `writable`. Any other may be a program, a key, or settings that steer one."""
KERNELS_FOLDERS = ("/proc", "/sys", "/dev")

_SETTINGS_NAME = re.compile(
    r"cert|\bca\b|cafile|config|settings|credential|secret|\bkeys?\b|keyfile|requirements|\bpackage\b", re.IGNORECASE
)
_CODE_VARIABLE = re.compile(
    r"(PYTHON|NODE_|CLASS|GEM_|D?Y?LD_LIBRARY_|PLAYWRIGHT_BROWSERS_)PATH|(PERL5|RUBY)LIB|LD_PRELOAD|VIRTUAL_ENV"
    r"|PYTHONUSERBASE|(PYTHON|JAVA_|GEM_|RUSTUP_|VOLTA_)HOME|(PYENV|DOTNET)_ROOT|CONDA_PREFIX|NVM_DIR"
    r"|UV_PYTHON(_INSTALL_DIR)?"
)
_FILE_URL = re.compile(r"(?:file|sqlite|duckdb)[+\w]*:(?://)?([^?]+).*", re.IGNORECASE)
# As a value, such as BASE_PATH=/, these hardly mean the folder. They hold other accounts' files, or the system's jobs.
_TOO_WIDE = ("/", "/home", "/Users", "/var", "/run", "/boot", "/Library", "/private")

# A runner is a program that runs another. Its own words come first, up to the name of what it runs.
_SHELLS = ("sh", "bash", "dash", "zsh")
_INTERPRETER = re.compile(r"python[\d.]*|uvx?|node|npx|bunx?|deno|java")
_RUNNER = re.compile(
    rf"{_INTERPRETER.pattern}|pipx?|poetry|pdm|fastmcp|mcp|npm|pnp[mx]|yarn|tsx|dotnet|ruby|php|perl|go|cargo|Rscript"
    rf"|env|exec|cd|source|{'|'.join(_SHELLS)}"
)
_SUBCOMMANDS = ("run", "start", "tool", "exec", "dlx", "x")
_FOLDER_OPTIONS = ("--directory", "--project", "--prefix", "--cwd", "--dir", "-C", "cd")
_LONG_FLAG = re.compile(r"--(yes|quiet|silent|frozen|locked|offline|isolated|refresh|native-tls|no-.*|allow-.*)")
_SHORT_OPTIONS_WITH_VALUE = ("-p", "-r", "-w", "-W", "-X", "-C", "-cp", "-classpath")


@dataclass(frozen=True)
class CommandLine:
    """A command as the operator wrote it. Of its placeholders, only the user's id and folder are left."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None = None
    readable: Sequence[str] = ()
    writable: Sequence[str] = ()
    """These paths, and those of `readable`, are absolute."""


class Place(NamedTuple):
    """A file or folder that a command names, other than its code. The path may hold USER_ID."""

    path: str
    is_to_be_written: bool
    is_explicit: bool = False
    """It is named by `readable` or `writable`, and not merely by an argument or a variable."""
    looks_like_code: bool = False
    """It is a folder that a script beside it might import from."""


@dataclass
class Needs:
    code: ProgramFiles
    places: list[Place] = field(default_factory=list)
    uses_our_cwd: bool = False
    """It has no `cwd`, and names something in authsrv's."""


def needs_of(command: CommandLine) -> Needs:
    reader = _Reader(command)
    reader.read_words(list(_words(command.argv)))
    for name, value in command.env.items():
        reader.read_variable(name, value)
    for given, is_to_be_written in ((command.readable, False), (command.writable, True)):
        for path in given:
            reader.needs.places.append(Place(path, is_to_be_written, is_explicit=True))
    return reader.needs


def _words(argv: Sequence[str]) -> Iterator[str]:
    """The command line that a shell is given counts as its words."""
    for index, word in enumerate(argv):
        if index >= 2 and os.path.basename(argv[index - 2]) in _SHELLS and re.fullmatch("-[a-z]*c", argv[index - 1]):
            with suppress(ValueError):
                yield from shlex.split(re.sub(r"[;&|<>()]", " ", word))
        else:
            yield word


def _begins_inner_command(previous: str, word: str) -> bool:
    """As `node` does in `timeout 1h node server`."""
    is_value = previous.startswith("-") and previous != "--"
    return not is_value and bool(_INTERPRETER.fullmatch(os.path.basename(word))) and not os.path.isdir(word)


def _takes_value(option: str) -> bool:
    """An unknown long option is taken to have one. At worst, a data folder is then read-only."""
    if option.startswith("--"):
        return option != "--" and "=" not in option and not _LONG_FLAG.fullmatch(option)
    return option in _SHORT_OPTIONS_WITH_VALUE


def _alternatives(value: str) -> list[str]:
    """The paths that a value may stand for: itself, the file of a URL, or the items of a list."""
    if url := _FILE_URL.fullmatch(value):
        # SQLAlchemy reads sqlite:///a.db as a relative path, and others as an absolute one.
        return [f"/{url[1].lstrip('/')}"] if url[1].count("/") > 1 else [url[1].lstrip("/")]
    if "://" in value or value.startswith(("{", "[")) or os.path.lexists(value):
        return [value]
    return [item.strip() for item in re.split("[,:]", value)]


class _Reader:
    def __init__(self, command: CommandLine) -> None:
        self.needs = Needs(ProgramFiles(command.env.get("PATH", os.defpath)))
        self._code = self.needs.code
        self._code.add_system()
        self._has_own_cwd = command.cwd is not None
        self._cwd: str | None = os.path.abspath(command.cwd or ".")
        """None if it differs between users."""
        if command.cwd and (USER_DIR in command.cwd or USER_ID in command.cwd):
            self._read_data(command.cwd)
            self._cwd = None
        elif command.cwd:
            self._code.add_project(os.path.abspath(command.cwd))

    def _locate(self, word: str) -> str | None:
        """The absolute path, if the word names something that exists or that a server would create."""
        if not word or USER_DIR in word or word.startswith("~") or (self._cwd is None and not os.path.isabs(word)):
            return None
        path = os.path.abspath(os.path.join(self._cwd or "/", word))
        if USER_ID in path:
            has_form = "/" in word or word.endswith(DATA_SUFFIXES)
            is_path = has_form and os.path.isdir(os.path.dirname(users_part(path)))
        else:
            is_to_be_made = path.endswith(DATA_SUFFIXES) and os.path.isdir(os.path.dirname(path))
            is_missing_code = os.path.isabs(word) and path.endswith(programs.CODE_SUFFIXES)
            is_path = os.path.lexists(path) or is_to_be_made or is_missing_code
        if not is_path or path in _TOO_WIDE or paths.is_within(path, KERNELS_FOLDERS):
            return None
        if not os.path.isabs(word):
            self._use_cwd()
        return path

    def _use_cwd(self) -> None:
        self.needs.uses_our_cwd |= not self._has_own_cwd

    # Arguments

    def read_words(self, words: list[str]) -> None:
        belongs_to_runner = True  # The first word is the program, which is read in the same way.
        previous = ""
        for word in words:
            option, equals, value = (word, "", "") if word.startswith("/") else word.partition("=")
            if belongs_to_runner and equals and option.startswith("-"):
                self._read_runners_word(option, value)
            elif belongs_to_runner and equals and option.isidentifier() and not value.startswith("="):
                self.read_variable(option, value)  # As in `env NAME=VALUE program`.
            elif belongs_to_runner:
                belongs_to_runner = self._read_runners_word(previous, word)
            elif _begins_inner_command(previous, word):
                belongs_to_runner = self._read_runners_word("", word)
            else:
                self._read_value(option if equals else previous, value if equals else word)
            previous = word

    def _read_runners_word(self, previous: str, word: str) -> bool:
        """Return whether the next word is the runner's too."""
        if word.startswith("-"):
            return True
        if previous == "-m":
            self._read_module(word)
            return bool(_RUNNER.fullmatch(word))
        if previous in _FOLDER_OPTIONS and (folder := self._locate(word)):
            self._code.add_project(folder)
            self._has_own_cwd = True
            self._cwd = folder
            return True
        if previous.startswith("-") and _takes_value(previous):
            for item in _alternatives(word):
                self._read_code(item)
            return True
        if word in _SUBCOMMANDS:
            if word in ("run", "start") and self._cwd and programs.manifests_in(self._cwd):
                self._read_code(".")
            return True
        is_in_cwd = os.path.lexists(os.path.join(self._cwd or "/", word))
        self._read_program(word, may_be_on_path=not (previous and is_in_cwd))
        return bool(_RUNNER.fullmatch(os.path.basename(word)))

    def _read_program(self, word: str, *, may_be_on_path: bool) -> None:
        """What a runner runs may also be a package. npx prefers one that is installed in the working folder."""
        if "/" not in word and may_be_on_path:
            self._code.add_program(word)
        else:
            self._read_code(word)
        package = re.sub(r"(?<=.)@.*", "", word)
        installed = (f"{self._cwd}/node_modules/{place}" for place in (package, f".bin/{package}"))
        if self._cwd and not word.startswith(("/", ".")) and any(map(os.path.exists, installed)):
            self._code.add_packages_for(self._cwd)
            self._use_cwd()

    def _read_module(self, module: str) -> None:
        first = os.path.join(self._cwd or "/", module.partition(".")[0])
        if self._cwd and (os.path.isfile(f"{first}.py") or _holds_code(first)):
            self._read_code(".")

    def _read_code(self, word: str) -> None:
        path = self._locate(word)
        if path is None or USER_ID in path:
            return
        is_code = path.endswith(programs.CODE_SUFFIXES)
        if os.path.isdir(path):
            self._code.add_project(path)
        elif os.access(path, os.X_OK) and (paths.start_of(path, 2) == b"#!" or not is_code):
            self._code.add_program(path)
        elif is_code:
            self._code.add_script(path)
        else:
            self.needs.places.append(Place(path, is_to_be_written=False))

    def _read_value(self, name: str, value: str) -> None:
        """`name` is the option or variable that the value is given to."""
        for item in _alternatives(value):
            if item.endswith(programs.CODE_SUFFIXES):
                self._read_code(item)
            else:
                self._read_data(item, given_to="" if "/" in name else name)

    def _read_data(self, word: str, given_to: str = "") -> None:
        """Settings and programs are only read: whoever could change them would control every user's process."""
        path = self._locate(word)
        if path is None:
            return
        is_file = os.path.isfile(path) or not (os.path.lexists(path) or USER_ID in path)
        names = f"{given_to} {os.path.basename(path) if is_file else ''}".replace("_", " ")
        is_data = (path.endswith(DATA_SUFFIXES) or not is_file) and not _SETTINGS_NAME.search(names)
        self.needs.places.append(
            Place(path, is_data, looks_like_code=os.path.isdir(path) and self._is_importable(path))
        )

    def _is_importable(self, folder: str) -> bool:
        """Whether it holds code, or would take the place of a Python module if a user put some into it."""
        name = os.path.basename(folder)
        if _holds_code(folder) or name in programs.CODE_FOLDERS:
            return True
        if not any(entry.name.endswith(".py") for entry in paths.entries(os.path.dirname(folder))):
            return False
        patterns = (
            f"{glob.escape(installed)}/{packages}/{glob.escape(name)}{suffix}"
            for installed in self._code.installed
            for packages in ("python*/*-packages", "versions/*/lib/python*/site-packages")
            for suffix in ("", ".py")
        )
        return name in sys.stdlib_module_names or os.path.exists(f"{folder}.py") or any(map(glob.glob, patterns))

    # Variables

    def read_variable(self, name: str, value: str) -> None:
        if _CODE_VARIABLE.fullmatch(name):
            for path in filter(None, map(self._locate, value.split(os.pathsep))):
                self._code.add_library(path)
                self._code.add_installation(os.path.realpath(path))
        elif name == "NODE_OPTIONS":
            for word in re.split(r"[\s=]", value):
                if word.endswith(programs.CODE_SUFFIXES):
                    self._read_code(word)
        elif name not in ("PATH", "SHELL", "PWD", "TZ") and ("/" in value or value.endswith(DATA_SUFFIXES)):
            self._read_value(name, value)


def users_part(template: str) -> str:
    """A path with USER_ID in it, up to the file or folder that is named after the user."""
    before, _, after = template.partition(USER_ID)
    return before + USER_ID + after.partition("/")[0]


def _holds_code(folder: str) -> bool:
    return any(entry.name.endswith(programs.CODE_SUFFIXES) for entry in paths.entries(folder))
