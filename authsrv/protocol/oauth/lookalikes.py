"""Detecting names and hosts that imitate trusted ones. The result is a warning for people, and never decides access."""

import difflib
import functools
import unicodedata
from contextlib import suppress

import idna

from authsrv.protocol.oauth import patterns

# Maps Cyrillic and Greek letters, and digits, to the Latin letters that they resemble. i maps to l, as I resembles l.
_CONFUSABLES = str.maketrans(
    "авсԁеһніјкӏморԛѕтуԝхαβεικνορτυχıɡ0135i",  # noqa: RUF001
    "abcdehhljklmopqstywxabelkvoptuxlgolesl",
)


def skeleton(name: str) -> str:
    """Reduce a name to a form in which lookalikes are equal."""
    plain = unicodedata.normalize("NFKD", name).casefold().translate(_CONFUSABLES)
    return "".join(filter(str.isalnum, plain)).replace("rn", "m").replace("vv", "w")


def registrable_domain(host: str) -> str:
    """Return the host's registrable domain: `example.co.uk` for `www.example.co.uk`."""
    return patterns.suffixes().privatesuffix(host) or host


@functools.lru_cache(512)
def _to_unicode(host: str) -> str:
    with suppress(UnicodeError):
        return idna.decode(host)
    return host


def brand(host: str) -> str:
    """Return the first label of the registrable domain: `example` for `www.example.co.uk`."""
    return _to_unicode(registrable_domain(host)).partition(".")[0]


def _is_similar(candidate: str, target: str) -> bool:
    if candidate == target:
        return True
    if len(target) < 5 or abs(len(candidate) - len(target)) > 1:
        return False
    return difflib.SequenceMatcher(None, candidate, target).ratio() >= 0.82


@functools.lru_cache(16)
def _phrases(name: str) -> frozenset[str]:
    """Return the skeleton of every run of one to four words, and of every run that reaches the end of the name."""
    words = [skeleton(word) for word in name.replace("-", " ").replace(".", " ").split()]
    if len(words) > 12:
        words = words[:6] + words[-6:]  # People read only the two ends of a long host.
    return frozenset("".join(words[start : start + size]) for start in range(len(words)) for size in (1, 2, 3, 4, 12))


def name_imitates(name: str, trusted: str) -> bool:
    target = skeleton(trusted)
    return len(target) >= 3 and any(_is_similar(phrase, target) for phrase in _phrases(name))


def host_imitates(host: str, trusted: str) -> bool:
    if registrable_domain(host) == registrable_domain(trusted):
        return False
    without_tld = _to_unicode(host).rpartition(".")[0]
    return name_imitates(without_tld, brand(trusted))
