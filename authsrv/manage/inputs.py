"""How an input is declared once, for the console's forms, the API's schema and the configuration file."""

from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

STRICT = ConfigDict(extra="forbid")


def ask(title: str, hint: str | None = None) -> Any:
    return Field(title=title, description=hint)


def target(title: str) -> Any:
    """Names the thing acted on. A form carries it along, and does not offer to change it."""
    return Field(title=title, json_schema_extra={"x-form": "target"})


def long_text(title: str, hint: str | None = None) -> Any:
    return Field(title=title, description=hint, json_schema_extra={"x-form": "document"})


def explain(problems: Any, known: list[str]) -> InputError:
    """pydantic's errors in one line that names each key, counting from 1 as people do."""
    said = []
    for problem in (problems.errors() if isinstance(problems, ValidationError) else problems)[:5]:
        where = "".join(f" {part + 1}" if isinstance(part, int) else f", {part}" for part in problem["loc"])
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            cause = f"there is no such key.{text.did_you_mean(str(problem['loc'][-1]), known)}"
        else:
            cause = problem["msg"].replace("'Sequence'", "list").replace("a Sequence value", "a list; put it in [ ]")
        said.append(f"{where.lstrip(', ')}: {cause}".lstrip(": "))
    return InputError(text.clean("; ".join(said), 1000))
