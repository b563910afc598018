"""Spotting a name or host made to be mistaken for another. A hint for people, which no decision rests on."""

import difflib
import functools
import unicodedata
from contextlib import suppress

import idna

from authsrv.protocol import patterns

# Cyrillic and Greek letters, and digits, that pass for Latin ones. i and l are one because I and l look alike.
_ALIKE = str.maketrans(
    "авсԁеһніјкӏморԛѕтуԝхαβεικνορτυχıɡ0135i",  # noqa: RUF001
    "abcdehhljklmopqstywxabelkvoptuxlgolesl",
)


def skeleton(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).casefold().translate(_ALIKE)
    return "".join(filter(str.isalnum, plain)).replace("rn", "m").replace("vv", "w")


def site(host: str) -> str:
    """The part of a host that one owner registered."""
    return patterns.suffixes().privatesuffix(host) or host


@functools.lru_cache(512)
def _readable(host: str) -> str:
    with suppress(UnicodeError):
        return idna.decode(host)
    return host


def brand(host: str) -> str:
    return _readable(site(host)).partition(".")[0]


def _near(one: str, other: str) -> bool:
    close = len(other) >= 5 and abs(len(one) - len(other)) <= 1
    return one == other or (close and difflib.SequenceMatcher(None, one, other).ratio() >= 0.82)


@functools.lru_cache(16)
def _runs(name: str) -> frozenset[str]:
    """Every run of up to four words. Of a long host, the two ends are what a person reads."""
    words = [skeleton(word) for word in name.replace("-", " ").replace(".", " ").split()]
    words = words if len(words) <= 12 else words[:6] + words[-6:]
    return frozenset("".join(words[start : start + size]) for start in range(len(words)) for size in (1, 2, 3, 4, 12))


def name_imitates(name: str, trusted: str) -> bool:
    target = skeleton(trusted)
    return len(target) >= 3 and any(_near(run, target) for run in _runs(name))


def host_imitates(host: str, trusted: str) -> bool:
    return site(host) != site(trusted) and name_imitates(_readable(host).rpartition(".")[0], brand(trusted))
