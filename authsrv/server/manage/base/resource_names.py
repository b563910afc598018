"""Short names in inputs. Whatever field picks a resource takes its short name too, and is given its URL."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_type_hints

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import short_names
from authsrv.server import resources
from authsrv.server.core.db.models import Resource
from authsrv.server.manage.base.inputs import Form

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = TypeVar("Settings", bound="DataclassInstance")


def as_urls(db: Session, settings: Settings, to_be_added: Mapping[str, str] | None = None) -> Settings:
    """`to_be_added` has the URL for each short name that a file gives."""

    def url_of(typed: str) -> str:
        name = short_names.as_typed(typed)
        if name is None or name in (short_names.ALL, short_names.NONE):
            return name or typed
        return (to_be_added or {}).get(name) or resources.require_typed(db, name).url

    return translate(settings, url_of)


def of_served(db: Session) -> dict[str, str]:
    """The short name of each resource that the built-in proxy serves or has served, by its URL and by its key."""
    served = select(Resource.url, Resource.key, Resource.short_name).where(Resource.served_path.is_not(None))
    return {spelling: name or url for url, key, name in db.execute(served) for spelling in (url, key)}


def translate(settings: Settings, convert: Callable[[str], str]) -> Settings:
    """A copy of an input, in which each mention of a resource has been converted."""
    changes: dict[str, Any] = {}
    input_type: Any = type(settings)
    for name in _fields_that_pick(input_type):
        value = getattr(settings, name)
        if isinstance(value, str):
            changes[name] = convert(value)
        elif isinstance(value, Mapping):
            changes[name] = {}
            for resource, scopes in value.items():
                changes[name].setdefault(convert(resource), []).extend(scopes)
        elif value:
            changes[name] = list(map(convert, value))
    return replace(settings, **changes) if changes else settings


@functools.cache
def _fields_that_pick(input_type: Any) -> list[str]:
    return [
        name
        for name, annotation in get_type_hints(input_type, include_extras=True).items()
        if any(isinstance(item, Form) and item.picks.startswith("resource") for item in get_args(annotation))
    ]
