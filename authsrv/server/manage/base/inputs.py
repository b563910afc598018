"""Declaring an input once, for the console's forms, the API's schema, the command line and the configuration file.

An input is a pydantic dataclass. Each field is annotated with `ask` or one of its relatives, and with a `Flag` if its
command-line option is not simply its name, and with a `Form` if the console needs to know more.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass as plain_dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from authsrv import clock
from authsrv.protocol import jsontext, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt

Choice = TypeVar("Choice", bound=str)
STRICT = ConfigDict(extra="forbid")
Duration = Annotated[str, BeforeValidator(lambda given: str(given) if type(given) is int else given)]
"""Such as 7d. A file may also give it as a number of seconds."""


def ask(title: str, hint: str | None = None) -> Any:
    return Field(title=title, description=hint)


def target(title: str) -> Any:
    """A field that a form carries along and does not offer to change, such as the name of the thing acted on."""
    return Field(title=title, json_schema_extra={"x-form": "target"})


def long_text(title: str, hint: str | None = None) -> Any:
    return Field(title=title, description=hint, json_schema_extra={"x-form": "document"})


def hidden_text(title: str, hint: str | None = None) -> Any:
    """A secret. The command line reads it from standard input."""
    return Field(title=title, description=hint, json_schema_extra={"x-form": "password", "writeOnly": True})


@plain_dataclass(frozen=True)
class Flag:
    """How a field is given on the command line."""

    name: str = ""
    help: str = ""
    """In place of the form's title and hint."""
    metavar: str | None = None
    parse: Callable[[list[str]], object] | None = None
    """For a mapping: makes it from the values of the repeated option."""
    from_file: bool = False
    """The option names a file that holds the value."""
    from_stdin: str = "--secret-stdin"
    """For a secret: the option that has it read from standard input."""
    omitted: bool = False
    only_in: Literal["", "add", "set"] = ""
    """The other of these two commands does not have the option."""
    has_negation: bool = True
    """For a switch: whether there is also a `--no-` form."""
    never_empty: bool = False
    """In a command that adds, an empty value is refused."""

    def spelling(self, field_name: str) -> str:
        return self.name or f"--{field_name.replace('_', '-')}"


Picks = Literal[
    "",
    "apps",
    "events",
    "groups",
    "users",
    "resources",
    "resources or all",
    "resource scopes",
    "scopes",
    "own scopes",
    "scope groups",
    "arguments",
    "conditions",
]


@plain_dataclass(frozen=True)
class Form:
    """How a field is shown in the console."""

    picks: Picks = ""
    """Its values are picked from those that exist. A field that picks resources takes short names too."""
    first: bool = False
    """It goes at the top, since it decides which other fields are shown."""
    omitted: bool = False
    """The form says the same with its other fields."""
    rare: bool = False
    """It is folded away until it has a value."""
    not_for: tuple[str, ...] = ()
    """It is hidden while one of these presets is chosen. The stylesheet has a rule for each."""


FIRST = Form(first=True)
RARE = Form(rare=True)
GROUPS = Form(picks="groups")
RESOURCES = Form(picks="resources")
SCOPES = Form(picks="scopes")


def parse_pairs(flag: str, items: list[str], *, at_last_sign: bool = False) -> dict[str, list[str]]:
    """Read NAME=VALUE items. With `at_last_sign`, a name may itself hold an equals sign, as a directory's groups do."""
    found: dict[str, list[str]] = {}
    for item in items:
        name, equals, value = item.rpartition("=") if at_last_sign else item.partition("=")
        if not equals or not name.strip() or not value.strip():
            raise InputError(f"write {flag} as NAME=VALUE, not {item!r}")
        found.setdefault(name.strip(), []).append(value.strip())
    return found


@dataclass(frozen=True, config=STRICT)
class Nothing:
    pass


@dataclass(frozen=True, config=STRICT)
class ByName:
    name: Annotated[str, target("Name")]


@dataclass(frozen=True, config=STRICT)
class ById:
    id: Annotated[str, target("Id")]


AllowPrivate = Annotated[bool, ask("It is on a private network", "Also allows plain http.")]


def find_choice(typed: str, choices: Iterable[Choice]) -> Choice | None:
    """The choice that was meant, whatever the case, the spaces around it, and _ for -."""
    wanted = typed.strip().lower().replace("_", "-")
    return next((choice for choice in choices if choice.lower() == wanted), None)


def require_choice(what: str, typed: str, choices: Sequence[Choice]) -> Choice:
    choice = find_choice(typed, choices)
    if choice is None:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {text.clean(typed, 60)!r}")
    return choice


def check_name(what: str, typed: str) -> str:
    """Check a name that goes into URLs and code."""
    name = typed.strip().lower()
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,29}", name):
        raise InputError(f"{typed!r} cannot name {what}: use up to 30 ASCII letters, digits, - and _")
    return name


def parse_future_expiry(typed: str, what: str) -> float | None:
    """Read a duration or a date that has not passed. Empty means never."""
    if not typed.strip():
        return None
    expires_at = text.parse_expiry(typed, clock.now())
    if expires_at <= clock.now():
        raise InputError(f"the {what}'s expiry is in the past")
    return expires_at


def check_url(what: str, typed: str, allow_private: bool) -> str:
    """Check a URL that the server will call."""
    try:
        url = urls.parse(typed.strip())
    except InputError as error:
        raise InputError(f"{what} cannot be used: {error}") from None
    if (url.scheme != "https" or url.is_loopback) and not allow_private:
        raise InputError(
            f"{what} must be a public https URL, unless you allow a private network for it (--allow-private)"
        )
    return typed.strip()


def resource_keys(typed: Iterable[str]) -> list[str]:
    """The keys of these resources, which need not exist."""
    return sorted({urls.resource_key(urls.parse_server(url.strip(), "a resource").href) for url in typed})


def parse_jwks(typed: str) -> list[dict[str, str]]:
    """Read a JSON key set, or a single key."""
    if not typed.strip():
        return []
    try:
        parsed = jsontext.load_object(typed.encode())
        keys = jwt.public_keys(parsed if "keys" in parsed else {"keys": [parsed]})
    except InputError as error:
        raise InputError(f"the keys cannot be used: {error}") from None
    if not keys:
        raise InputError("the key set has no usable key")
    return keys


def format_jwks(keys: list[dict[str, str]]) -> str:
    return jsontext.dumps({"keys": keys}).decode() if keys else ""


def explain(problems: Any, known_keys: list[str]) -> InputError:
    """Put pydantic's errors in one line that names each key. Positions count from 1, as people do."""
    said = []
    for problem in (problems.errors() if isinstance(problems, ValidationError) else problems)[:5]:
        where = "".join(f" {part + 1}" if isinstance(part, int) else f", {part}" for part in problem["loc"])
        is_unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        if is_unknown and problem["loc"][-1] in known_keys:
            cause = "there is no such key here; it belongs elsewhere, such as at the top of the file"
        elif is_unknown:
            cause = f"there is no such key.{text.did_you_mean(str(problem['loc'][-1]), known_keys)}"
        else:
            cause = problem["msg"].replace("'Sequence'", "list").replace("a Sequence value", "a list; put it in [ ]")
        said.append(f"{where.lstrip(', ')}: {cause}".lstrip(": "))
    return InputError(text.clean("; ".join(said), 1000))
