"""A resource's name in commands and files, such as `notes`."""

import itertools
import re
from collections.abc import Container

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

ALL = "all"
"""In a tool rule, it stands for every resource."""
NONE = "none"
"""In a group's list of the only resources that its members may use, it stands for no resource."""
MAX_LENGTH = 30
_MAX_DERIVED = 24  # It leaves room for a number.
_SHORT_NAME = re.compile("[a-z0-9][a-z0-9-]*")
_SAYS_NOTHING = re.compile(r"mcp|api|www|v?\d+")


def as_typed(typed: str) -> str | None:
    """The short name that was meant, whatever the case and the spaces around it. None for a URL or anything else."""
    name = typed.strip().lower()
    return name if _SHORT_NAME.fullmatch(name) else None


def parse(typed: str) -> str:
    name = as_typed(typed)
    if name is None or len(name) > MAX_LENGTH:
        raise InputError(
            f"{text.clean(typed, 60)!r} cannot be a short name: use up to {MAX_LENGTH} ASCII letters, digits and -"
        )
    if name in (ALL, NONE):
        raise InputError(f"{name} has a meaning of its own, so it cannot be a short name")
    return name


def derive(name: str, path: str, host: str = "") -> str:
    """From the resource's name, or else from the first telling part of its URL."""
    for source in (name, *path.split("/"), *host.split(".")[:-1]):
        slug = "-".join(re.findall("[a-z0-9]+", source.lower()))[:_MAX_DERIVED].rstrip("-")
        if slug and not _SAYS_NOTHING.fullmatch(slug):
            return slug
    return "server"


def first_free(wanted: str, taken: Container[str]) -> str:
    """It, or else it with a number."""
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken and name not in (ALL, NONE))
