"""Matching what an operator typed, in any case and any script, alike on SQLite and PostgreSQL.

SQLite knows the case only of ASCII letters, and so does PostgreSQL under the C locale. So the pattern itself lists
both cases of every other letter.
"""

import re
import unicodedata
from typing import Any

from sqlalchemy import Boolean, ColumnElement, SQLColumnExpression, func, or_
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

_SIGMA = "\N{GREEK SMALL LETTER SIGMA}"
_FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"


class _Matches(FunctionElement[bool]):
    """Its arguments are a text, a glob for SQLite, and the same as a regular expression for PostgreSQL."""

    type = Boolean()
    inherit_cache = True


@compiles(_Matches)
def _compile(element: _Matches, compiler: SQLCompiler, **options: Any) -> str:
    text, glob, expression = element.clauses
    operator, pattern = ("GLOB", glob) if compiler.dialect.name == "sqlite" else ("~", expression)
    return f"({compiler.process(text, **options)} {operator} {compiler.process(pattern, **options)})"


def _cases(char: str) -> str:
    """Every spelling of the character that `lower()` may leave in the database."""
    if char.isascii():
        return char.lower()
    spellings = {char, char.lower(), char.upper(), char.upper().lower()}
    if _SIGMA in spellings:
        spellings.add(_FINAL_SIGMA)
    return "".join(sorted(spelling for spelling in spellings if len(spelling) == 1))


def matches(column: SQLColumnExpression[Any], typed: str, *, has_wildcards: bool = True) -> ColumnElement[bool]:
    """The condition that the whole text is what was typed. A wildcard is a *, and stands for anything."""
    forms = dict.fromkeys([unicodedata.normalize("NFC", typed), typed])  # Not all stored text is normalized.
    return or_(*(_matches_form(column, form, has_wildcards) for form in forms))


def _matches_form(column: SQLColumnExpression[Any], typed: str, has_wildcards: bool) -> ColumnElement[bool]:
    glob = ""
    expression = ""
    for cases in map(_cases, typed):
        if cases == "*" and has_wildcards:
            glob += "*"
            expression += ".*"
        elif len(cases) > 1:
            glob += f"[{cases}]"
            expression += f"[{cases}]"
        else:
            glob += f"[{cases}]" if cases in "*?[" else cases
            expression += re.escape(cases)
    return _Matches(func.lower(column), glob, f"^{expression}$")


def contains(column: SQLColumnExpression[Any], typed: str) -> ColumnElement[bool]:
    return matches(column, f"*{typed}*")


def is_named(column: SQLColumnExpression[Any], typed: str) -> ColumnElement[bool]:
    return matches(column, typed, has_wildcards=False)
