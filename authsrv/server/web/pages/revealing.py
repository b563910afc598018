"""Showing a stranger's text so that what a person reads is what a program gets."""

import itertools
import unicodedata
from typing import Literal

from markupsafe import Markup, escape

from authsrv.protocol import text

_RIGHT_TO_LEFT = ("R", "AL", "AN")  # Bidi classes, from Unicode's UAX #9.


def reveal(unverified: str) -> Markup:
    """Escape the text, and mark what could not be seen in it: hidden characters, line breaks and spaces at its ends."""
    middle = unverified.strip(" ")
    leading = len(unverified) - len(unverified.lstrip(" "))
    html = [_as_codes(unverified[:leading])]
    for kind, characters in itertools.groupby(middle, _kind_of):
        run = "".join(characters)
        if kind == "hidden":
            html.append(_as_codes(run))
        elif kind == "line break":
            html.append("<mark>↵</mark>\n" * len(run))
        elif kind == "right to left":
            # Each word is isolated, or it would change the order of the words and numbers beside it.
            html.append(f"<bdi>{escape(run)}</bdi>")
        else:
            html.append(escape(run))
    html.append(_as_codes(unverified[leading + len(middle) :]))
    return Markup("".join(html))  # noqa: S704  Each run of the text has been escaped.


def _kind_of(char: str) -> Literal["plain", "line break", "hidden", "right to left"]:
    if char == "\n":
        return "line break"
    if not text.can_be_seen(char):
        return "hidden"
    return "right to left" if unicodedata.bidirectional(char) in _RIGHT_TO_LEFT else "plain"


def _as_codes(run: str) -> str:
    return f"<mark>{escape(''.join(map(text.code_of, run)))}</mark>" if run else ""
