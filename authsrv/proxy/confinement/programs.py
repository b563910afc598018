"""The files that make up a program: its script, its interpreter, and the installations that those come from."""

import glob
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from authsrv.proxy.confinement import paths

SCRIPT_SUFFIXES = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".mts", ".tsx", ".sh", ".rb", ".php", ".pl")
CODE_SUFFIXES = (
    *SCRIPT_SUFFIXES,
    ".go",
    ".R",
    ".lua",
    ".exs",
    ".cs",
    ".jar",
    ".dll",
    ".so",
    ".dylib",
    ".node",
    ".wasm",
    ".whl",
)
MANIFESTS = ("package.json", "pyproject.toml", "go.mod", "Cargo.toml")
CODE_FOLDERS = ("lib", "src", "dist", "build", "out", "_internal")
VIRTUAL_ENVIRONMENTS = (".venv", "venv")

_BIN_FOLDERS = ("bin", "sbin")
_PARTS_OF_INSTALLATION = (*_BIN_FOLDERS, "lib", "lib32", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_PARTS_OF_HOMEBREW = ("Cellar", "opt", "Frameworks")
_SETTINGS_OF_INSTALLATION = ("etc", "ssl", "conf")
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_SYSTEM_BIN_FOLDERS = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_OTHER_SYSTEM_FOLDERS = (
    *("/nix/store", "/snap", "/var/lib/ca-certificates", "/var/cache/fontconfig"),
    *("/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes", "/Library/Apple"),
    *("/Library/Frameworks", "/Library/Developer", "/private/var/db/timezone", "/private/var/select"),
)


def operators_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def _holds_unrelated_files(folder: str) -> bool:
    """Whether a script that lies here says nothing about the other files."""
    temporary = map(os.path.realpath, (os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp"))  # noqa: S108
    return folder in paths.with_parents(operators_home()) or folder in temporary


@dataclass
class ProgramFiles:
    """What a process must read in order to run. Every path is a real one."""

    search_path: str = ""
    installed: set[str] = field(default_factory=set)
    """Files and folders that hold only code."""
    etc_folders: set[str] = field(default_factory=set)
    """Folders such as /etc, which hold secrets too."""
    projects: set[str] = field(default_factory=set)
    """The folders of scripts, which may hold data too."""
    listable: set[str] = field(default_factory=set)
    """Folders of which only the code is among `installed`. Python lists a folder to import from it."""
    fixed: set[str] = field(default_factory=set)
    """Paths that need not be read, but decide what runs: links on the way to code, and files that must not appear."""
    _seen: set[tuple[str, str]] = field(default_factory=set)

    def _is_new(self, kind: str, path: str) -> bool:
        is_new = (kind, path) not in self._seen
        self._seen.add((kind, path))
        return is_new

    def _resolve(self, path: str) -> str:
        real = os.path.realpath(path)
        if real != path:
            self.fixed.update(paths.links_on_the_way(path))
        return real

    def add_system(self) -> None:
        """The system's own folders, and every installation on the search path."""
        for prefix in _SYSTEM_PREFIXES:
            self.add_installation(prefix)
        self.installed.update(filter(os.path.isdir, _OTHER_SYSTEM_FOLDERS))
        name_servers = self._resolve("/etc/resolv.conf")
        folder = os.path.dirname(name_servers)
        # Its manager replaces the file when the network changes, so a rule for the file alone would not last.
        self.etc_folders.add(folder if paths.is_beneath(folder, "/run") else name_servers)
        for entry in filter(os.path.isabs, self.search_path.split(os.pathsep)):
            self._add_search_folder(self._resolve(entry))

    def _add_search_folder(self, folder: str) -> None:
        self._add_bin_folder(folder)
        if folder in _SYSTEM_BIN_FOLDERS:
            return
        # As pipx, uv and npm install their programs: by a link into an installation of its own.
        for entry in paths.entries(folder):
            if entry.is_symlink() and os.access(entry.path, os.X_OK) and os.path.isfile(entry.path):
                target = self._resolve(entry.path)
                self.installed.add(_outermost_node_modules(target) or target)
                if os.path.basename(os.path.dirname(target)) in _BIN_FOLDERS:
                    self._add_bin_folder(os.path.dirname(target))

    def _add_bin_folder(self, folder: str) -> None:
        prefix, name = os.path.split(folder)
        self.add_library(folder)
        if name in _BIN_FOLDERS:
            self.add_installation(prefix)
        elif name in ("shims", ".bin") and not _holds_unrelated_files(prefix):  # pyenv and its kind; node_modules.
            self.installed.add(prefix)

    def add_installation(self, prefix: str) -> None:
        """Only the usual parts are taken, since ~/.cargo and its kind keep credentials beside them."""
        if not self._is_new("installation", prefix) or (prefix != "/" and _holds_unrelated_files(prefix)):
            return
        present = {entry.name for entry in paths.entries(prefix)}
        if os.path.basename(prefix) == ".local":  # Every desktop program keeps its user's data there.
            present.discard("share")
        parts = (*_PARTS_OF_INSTALLATION, *(_PARTS_OF_HOMEBREW if "Cellar" in present else ()))
        self.installed.update(self._resolve(os.path.join(prefix, name)) for name in present.intersection(parts))
        settings = present.intersection(_SETTINGS_OF_INSTALLATION)
        self.etc_folders.update(self._resolve(os.path.join(prefix, name)) for name in settings)
        if base := re.search(rb"^home *= *(/.*?)\s*$", paths.start_of(f"{prefix}/pyvenv.cfg"), re.MULTILINE):
            self._add_bin_folder(self._resolve(os.fsdecode(base[1])))

    def add_library(self, path: str) -> None:
        """A file of code, or a folder from which code is loaded."""
        real = self._resolve(path)
        if _holds_unrelated_files(real):
            self.add_code_in(real)
        else:
            self.installed.add(real)

    def add_program(self, name: str) -> None:
        """A program that is run, by its absolute path or its name on the search path."""
        found = name if os.path.isabs(name) else shutil.which(name, path=self.search_path)
        if not found or not os.path.isabs(found) or not self._is_new("program", found):
            return
        real = self._resolve(found)
        self.installed.add(real)
        for step in (*paths.links_on_the_way(found), real):
            folder = os.path.dirname(step)
            if os.path.basename(folder) in (*_BIN_FOLDERS, "shims") and os.path.isfile(step):
                self._add_bin_folder(folder)
                if os.path.basename(step).startswith("python"):
                    self._add_editable_packages(os.path.dirname(folder))
        first_line = paths.start_of(real).partition(b"\n")[0]
        if first_line.startswith(b"#!"):
            self.add_script(real)
            for word in os.fsdecode(first_line[2:]).split():  # As in `#!/usr/bin/env node`.
                self.add_program(word)
        elif not paths.is_within(os.path.dirname(real), self.installed):
            self.add_code_in(os.path.dirname(real), stem=os.path.basename(real))

    def add_script(self, path: str) -> None:
        """A file that an interpreter runs, with its folder and the packages that it can import."""
        real = self._resolve(path)
        folder = os.path.dirname(real)
        self.installed.add(real)
        self.add_project(folder)
        has_manifest = (parent for parent in paths.with_parents(folder) if manifests_in(parent))
        root = next(has_manifest, folder)
        if root == folder or _holds_unrelated_files(root) or paths.is_within(root, self.installed):
            return
        if os.path.relpath(folder, root).split("/")[0] in (
            *CODE_FOLDERS,
            "bin",
        ):  # As in `node PROJECT/build/index.js`.
            self.add_project(root)
        else:
            self.add_code_in(root)

    def add_project(self, path: str) -> None:
        folder = self._resolve(path)
        if not self._is_new("project", folder):
            return
        if packages := _outermost_node_modules(folder):
            self.installed.add(packages)
        elif _holds_unrelated_files(folder):
            self.add_code_in(folder)
        elif not paths.is_within(folder, self.installed):
            self.projects.add(folder)
        self.add_packages_for(folder)

    def add_packages_for(self, folder: str) -> None:
        """What Node and uv look for in a folder, and in each one above it."""
        for parent in paths.with_parents(folder):
            found = filter(os.path.exists, (os.path.join(parent, name) for name in (*MANIFESTS, "node_modules")))
            self.installed.update(map(self._resolve, found))
            if parent == folder or manifests_in(parent):
                for python in (os.path.join(parent, name, "bin/python") for name in VIRTUAL_ENVIRONMENTS):
                    if os.path.exists(python):
                        self.add_program(python)

    def add_code_in(self, folder: str, stem: str = "") -> None:
        """Take only what looks like code, and whatever is named after the program `stem`."""
        self.listable.add(folder)
        code_folders = () if _holds_unrelated_files(folder) else CODE_FOLDERS
        for entry in paths.entries(folder):
            if entry.is_dir(follow_symlinks=False):
                is_code = entry.name in code_folders or os.path.exists(f"{entry.path}/__init__.py")
            else:
                is_code = entry.name.endswith(CODE_SUFFIXES) or ".so." in entry.name
                is_code |= bool(stem) and entry.name in (f"{stem}.deps.json", f"{stem}.runtimeconfig.json")  # .NET
            if is_code and not entry.is_symlink():
                self.installed.add(entry.path)

    def _add_editable_packages(self, prefix: str) -> None:
        for folder in _editable_folders(prefix):
            real = self._resolve(folder)
            if os.path.isdir(real) and self._is_new("editable", real):
                self.add_code_in(real)


def manifests_in(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in MANIFESTS)


def _outermost_node_modules(path: str) -> str | None:
    before, separator, _ = f"{path}/".partition("/node_modules/")
    return f"{before}/node_modules" if separator else None


def _editable_folders(prefix: str) -> Iterator[str]:
    """The folders outside a Python installation that its packages are imported from (PEP 610, and `site`)."""
    for pattern in ("lib/python*/*-packages", "versions/*/lib/python*/site-packages"):
        for packages in glob.glob(f"{glob.escape(prefix)}/{pattern}"):
            for file in glob.glob(f"{glob.escape(packages)}/*.pth"):
                yield from filter(os.path.isabs, os.fsdecode(paths.start_of(file)).splitlines())
            for file in glob.glob(f"{glob.escape(packages)}/*.dist-info/direct_url.json"):
                origin = paths.start_of(file).decode(errors="replace")
                if re.search(r'"editable": *true', origin):
                    yield from map(unquote, re.findall(r'"file://(/[^"]*)"', origin))
