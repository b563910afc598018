"""Sanitising untrusted text, parsing what people type, and formatting counts and durations."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime

from authsrv.protocol.errors import InputError

_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION = re.compile(r"([0-9]{1,9}) ?(|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:rs?|ours?)?|d(?:ays?)?|w(?:eeks?)?)")
_DAYS_AGO = {"today": 0, "yesterday": 1}
# A zero-width joiner or non-joiner after a character of the scripts that use them (Arabic to Sinhala, Myanmar, Khmer,
# Mongolian, emoji), and the tags in the flags of England, Scotland and Wales. In Latin text a joiner only hides.
_SPELLING = re.compile(
    r"(?<=[\u0620-\u0dff\u1000-\u109f\u1780-\u18af\u2190-\u2bff\ufe0f\U0001f000-\U0001faff])[\u200c\u200d]"
    r"|(?<=\U0001f3f4)\U000e0067\U000e0062[\U000e0061-\U000e007a]{3}\U000e007f"
)
# Python calls these printable, but they draw nothing: a joiner, fillers, blank Braille and variation selectors.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U0001d159\U000e0100-\U000e01ef]"
)


def clean(unverified: str, limit: int = 200) -> str:
    """Reduce text to one line with no control or format characters (such as bidi), for a page, log or terminal.

    The format characters that spell a word or an emoji are kept.
    """
    line = " ".join(unverified[: limit * 4].split())  # Bounds the work, with room for what is dropped.
    if not line.isprintable():
        spelling = {position for match in _SPELLING.finditer(line) for position in range(*match.span())}
        kept = (char for position, char in enumerate(line) if position in spelling or not is_invisible(char))
        line = "".join(kept).strip()
    return line if len(line) <= limit else line[: limit - 1] + "…"


def is_invisible(char: str) -> bool:
    return unicodedata.category(char) in ("Cc", "Cf", "Cs")


def reveal(unverified: str) -> str:
    """Write each character that cannot be seen as its code, as in <U+200B>. A model reads those, so a reviewer must."""
    if unverified.isascii() and unverified.isprintable():
        return unverified
    return "".join(char if can_be_seen(char) else code_of(char) for char in unverified)


def code_of(char: str) -> str:
    return f"<U+{ord(char):04X}>"


def can_be_seen(char: str) -> bool:
    return char.isprintable() and not _BLANK.match(char)


def decode_file(raw: bytes) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def did_you_mean(typed: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence, with a leading space, that suggests the closest known word. It is empty if none is close."""
    matches = difflib.get_close_matches(typed, list(known), 1, cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def parse_duration(typed: str) -> int:
    """Parse a duration such as `900`, `15m` or `2 hours` into seconds."""
    match = _DURATION.fullmatch(typed.strip().lower())
    if not match:
        raise InputError(f"{typed!r} is not a duration; write seconds, or a number with s, m, h, d or w, as in 15m")
    seconds = int(match[1]) * _UNIT_SECONDS[match[2][:1]]
    if seconds > 100 * 365 * 86400:
        raise InputError(f"{typed!r} is longer than 100 years")
    return seconds


def format_duration(seconds: int) -> str:
    """Format seconds for `parse_duration` to read back, in the largest unit that divides them exactly."""
    unit = next(unit for unit in "dhms" if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"


def _parse_iso_time(typed: str) -> float:
    moment = datetime.fromisoformat(typed.upper().strip().removesuffix("UTC").strip())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def parse_expiry(typed: str, now: float) -> float:
    """Parse a duration from now, or an ISO date or time, into a Unix time.

    A time without a zone is in UTC. One that is over 200 years away is brought forward to that.
    """
    duration = typed.strip().lower().removeprefix("in ")
    if _DURATION.fullmatch(duration):
        return float(math.ceil(now + parse_duration(duration)))
    try:
        seconds = _parse_iso_time(typed)
        return float(min(math.ceil(seconds), now + 200 * 365 * 86400))
    except (ValueError, OverflowError):
        raise InputError(f"{typed!r} is not an expiry; write a duration such as 30d, or a date as YYYY-MM-DD") from None


def parse_past_time(typed: str, now: float, *, to_its_end: bool = False) -> float:
    """Parse an age such as `1h`, a word such as `today`, or an ISO date or time, into a Unix time.

    The result is the start of the day, minute or second that was written, or with `to_its_end` its end.
    A time without a zone is in UTC, and so is a day.
    """
    spelling = " ".join(typed.lower().split()).removesuffix(" ago").removesuffix("utc").strip()
    if spelling in ("now", "just now"):
        return math.floor(now) + 1 if to_its_end else now
    if spelling in _DAYS_AGO:
        return (now // 86400 - _DAYS_AGO[spelling] + to_its_end) * 86400
    is_age = _DURATION.fullmatch(spelling) and not spelling.isdecimal()  # A bare number is more likely a year or date.
    if is_age:
        return now - parse_duration(spelling)
    try:
        seconds = _parse_iso_time(spelling)
    except (ValueError, OverflowError):
        raise InputError(
            f"{typed!r} is not a time; write an age such as 1h, a date as YYYY-MM-DD, or an ISO time"
        ) from None
    if not to_its_end:
        return seconds
    if len(spelling) <= len("YYYY-MM-DD"):
        return seconds + 86400
    has_seconds = re.search(r"[t ]\d\d:?\d\d:?\d\d", spelling)
    return math.floor(seconds) + (1 if has_seconds else 60)


def count(number: int, noun: str) -> str:
    """Format a number with its noun, as in `1 user` or `1,200 users`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_duration(seconds: float) -> str:
    """Describe a length of time in words, as in `3 hours`. One and a half of a unit is given in the next smaller."""
    for size, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        amount = seconds / size
        if amount >= 1.95 or 1 <= amount < 1.05:
            return count(round(amount), unit)
    return count(math.ceil(seconds), "second")


def escape_csv_cell(value: str) -> str:
    """Escape a CSV cell, so that a spreadsheet will not run it as a formula.

    Some spreadsheets also split cells at semicolons, tabs or line breaks, so the text after those is escaped too.
    """
    # The four escapes are the full-width forms of = + @ and -.
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+@\uff1d\uff0b\uff20\uff0d-])", r"\1'", value)
