"""References to authsrv's environment in the proxy's file, as clients write them in theirs."""

import os
import re

from authsrv.protocol.errors import InputError

# Claude Code has ${NAME} and ${NAME:-default}. Cursor and VS Code have ${env:NAME}.
REFERENCE = re.compile(r"\$\{(?:env:)?(?P<variable>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\}", re.ASCII)
EDITORS_OWN = re.compile(r"\$\{((input|config|command|file):[^}]*|userHome|workspaceFolder[^}]*|pathSeparator|/)\}")
_ANY = re.compile(r"\$\{[^}]*\}?")


def value_of(reference: re.Match[str], option: str) -> str:
    """As in a shell, the default also stands in for a variable that is empty."""
    name = reference["variable"]
    if reference["default"] is not None:
        return os.environ.get(name) or reference["default"]
    if name not in os.environ:
        raise InputError(f"{option} needs the variable {name}, which is not set for authsrv")
    return os.environ[name]


def require_fillable(option: str, template: str) -> None:
    """Raise InputError unless every ${...} in it can be filled in."""
    if other := EDITORS_OWN.search(template) or _ANY.search(REFERENCE.sub("", template)):
        raise InputError(f"{option}: {other[0][:60]} is not filled in here; write ${{NAME}} or ${{NAME:-default}}")
    for reference in REFERENCE.finditer(template):
        value_of(reference, option)


def fill_all(option: str, template: str) -> str:
    require_fillable(option, template)
    return REFERENCE.sub(lambda reference: value_of(reference, option), template)
