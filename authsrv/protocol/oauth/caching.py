"""How long a fetched document stays fresh (RFC 9111 §4.2), within our own minimum and maximum."""

import re
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

MIN_LIFETIME = 60
DEFAULT_LIFETIME = 15 * 60
MAX_LIFETIME = 24 * 3600


def lifetime(headers: Mapping[str, str], now: float) -> float:
    """Return the number of seconds for which a response with these headers may be reused."""
    cache_control = headers.get("cache-control", "").lower()
    max_ages = dict(re.findall(r'\b(s-maxage|max-age)="?([0-9]{1,12})', cache_control))
    if "no-store" in cache_control or "no-cache" in cache_control:
        seconds = 0.0
    elif max_ages:
        seconds = int(max_ages.get("s-maxage") or max_ages["max-age"])
    elif "expires" in headers:
        sent_at = _parse_date(headers.get("date", "")) or now
        seconds = _parse_date(headers["expires"]) - sent_at
    else:
        return DEFAULT_LIFETIME
    if age := re.fullmatch(r"[0-9]{1,12}", headers.get("age", "")):
        seconds -= int(age[0])
    return min(max(seconds, MIN_LIFETIME), MAX_LIFETIME)


def _parse_date(header: str) -> float:
    """Return an HTTP date as a Unix time, or 0 if it is not valid."""
    try:
        parsed = parsedate_tz(header)
        return mktime_tz(parsed) if parsed else 0
    except (ValueError, OverflowError):
        return 0
