"""Marking the settings whose default is looser than what an operator may have chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session


@dataclass(frozen=True)
class Protects:
    """An annotation. A file or an API request may not loosen this field by merely leaving it out."""

    when: Callable[[Session, Any], bool] = lambda db, stored: True
    """Given the stored settings, in which the field is not at its default: whether the default would be looser."""
    unless_given: tuple[str, ...] = ()
    """Other fields that take its place when they have a value."""


PROTECTS = Protects()
