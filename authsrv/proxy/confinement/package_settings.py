"""What npm, uv and Python would have found in the operator's home, for a process that has a home of its own."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from authsrv.proxy.confinement import paths, programs

_MAX_FILE_SIZE = 2**15
_NPM = {"npx", "npm", "pnpm", "pnpx", "yarn", "bun", "bunx"}
_UV = {"uv", "uvx", "pipx"}
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|da|z)?sh\b")
_NPM_FILE = ".npmrc"
_PYTHON_FILES = (".config/uv/uv.toml", ".config/pip/pip.conf", ".pip/pip.conf")
_REGISTRY = re.compile(r"^\s*(?:@\S+:)?registry\s*=\s*[\"']?https?://([^/\s\"']+)", re.MULTILINE)
_CREDENTIAL = re.compile(r"\s*//([^/\s]+?)(?:/\S*)?:[\w-]+\s*=")
_CACHE_OR_COMMENT = re.compile(r"\s*([#;]|(cache|cache-dir|logs-dir|store-dir|tmp)\s*=)")
_HOME = re.compile(r"""(=\s*["']?)(~|\$\{HOME\})(?=/)""")
_CERTIFICATE = re.compile(r"(?:cafile|certfile|keyfile|cert)\s*=\s*[\"']?(/[^\"'\r\n]*?)[\"']?\s*$", re.MULTILINE)


class PackageSettings(NamedTuple):
    files: dict[str, str]
    """The text of each, by its path in the home. It is empty if the operator has no such file."""
    env: dict[str, str]
    certificates: list[str]


def for_command(argv: Sequence[str], env: Mapping[str, str]) -> PackageSettings:
    """A file may hold a registry's credentials, so only a command that downloads packages gets it."""
    home = programs.operators_home()
    words = programs_in(argv)
    files = {}
    more_env = {}
    if words & _NPM:
        files[_NPM_FILE] = _without_other_hosts(_read(f"{home}/{_NPM_FILE}", home), env)
    if words & _UV:
        files |= {name: _read(f"{home}/{name}", home) for name in _PYTHON_FILES}
        if pythons := sorted(glob.glob(f"{glob.escape(home)}/.local/share/uv/python/*/bin"), reverse=True):
            more_env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), *pythons])
    if glob.glob(f"{glob.escape(home)}/.local/lib/python*") and "PYTHONUSERBASE" not in env:
        more_env["PYTHONUSERBASE"] = f"{home}/.local"
    certificates = [path for content in files.values() for path in _CERTIFICATE.findall(content)]
    return PackageSettings(files, more_env, certificates)


def programs_in(argv: Sequence[str]) -> set[str]:
    """The names that may be programs' in a command, or in the shell script that it starts with."""
    script = paths.start_of(argv[0], _MAX_FILE_SIZE) if "/" in argv[0] else b""
    lines = (*argv, os.fsdecode(script) if _SHELL_SCRIPT.match(script) else "")
    return {os.path.basename(word) for line in lines for word in line.split()}


def _read(path: str, home: str) -> str:
    lines = os.fsdecode(paths.start_of(path, _MAX_FILE_SIZE)).removeprefix("\ufeff").splitlines()
    return "".join(
        _HOME.sub(lambda match: match[1] + home, line) + "\n" for line in lines if not _CACHE_OR_COMMENT.match(line)
    )


def _without_other_hosts(npmrc: str, env: Mapping[str, str]) -> str:
    """Keep the credentials of the registries that are named. Any other is the operator's own, as for publishing."""
    named = "\n".join((npmrc, *_registries_in(env)))
    hosts = set(_REGISTRY.findall(named))
    credentials = ((line, _CREDENTIAL.match(line)) for line in npmrc.splitlines(keepends=True))
    return "".join(line for line, credential in credentials if credential is None or credential[1] in hosts)


def _registries_in(env: Mapping[str, str]) -> Iterator[str]:
    yield from (f"registry={value}" for name, value in env.items() if name.lower() == "npm_config_registry")
    yield os.fsdecode(paths.start_of("/etc/npmrc"))
