"""Parsers for the values of options. Each raises an InputError that names the option and says what it must be."""

import ssl
from collections.abc import Iterable, Mapping, Sequence

from authsrv.protocol import text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import scopes

Names = str | Iterable[str]
ScopeMap = Mapping[str, Names]


def strings(option: str, given: object) -> list[str]:
    """A list of strings without repeats. A single string is split at white space."""
    if isinstance(given, str):
        items = given.split()
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        items = list(given)
    else:
        items = None
    if items is None or not all(isinstance(item, str) for item in items):
        raise InputError(f"{option} must be a list of strings, not {given!r}")
    return list(dict.fromkeys(str(item).strip() for item in items))


def scope_list(option: str, given: object) -> list[str]:
    """Scope names, which may also be separated by commas."""
    names: list[str] = []
    for item in strings(option, given):
        names += item.strip(",").split(",")
    try:
        return [scopes.check_name(name.strip()) for name in names]
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def scope_map(option: str, given: object) -> dict[str, list[str]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name.strip() for name in given):
        raise InputError(f'{option} must map names to scopes, as in {{"delete_note": ["notes:write"]}}')
    return {name.strip(): scope_list(f"{option}[{name!r}]", needed) for name, needed in given.items()}


def choice(option: str, given: object, choices: Sequence[str]) -> str:
    chosen = str(given).strip().lower()
    if chosen not in choices:
        allowed = " or ".join(map(repr, choices))
        raise InputError(f"{option} must be {allowed}.{text.did_you_mean(chosen, choices)}")
    return chosen


def flag(option: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise InputError(f"{option} must be true or false, not {given!r}")
    return given


def url(option: str, given: object) -> str:
    if given is None:
        raise InputError(f"{option} is missing; it must be a URL")
    if not isinstance(given, str) or not given.strip():
        raise InputError(f"{option} must be a URL, as a plain string")
    return given.strip()


def connect_to(given: object) -> str:
    typed = url("connect_to", given)
    try:
        return urls.parse(typed).href.rstrip("/")
    except InputError as error:
        problem = str(error).replace("https://", "http:// or https://")  # An internal URL may use either.
        raise InputError(f"connect_to: {typed!r} cannot be used: {problem}") from None


def ca_file(given: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=given)
    except OSError as error:
        raise InputError(f"ca_file: cannot load {given}: {error}") from None
