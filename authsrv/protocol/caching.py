"""How long a fetched document stays fresh (RFC 9111 §4.2), between our own floor and ceiling."""

import re
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

FLOOR = 60
DEFAULT = 15 * 60
CEILING = 24 * 3600


def lifetime(headers: Mapping[str, str], now: float) -> float:
    control = headers.get("cache-control", "").lower()
    ages = dict(re.findall(r'\b(s-maxage|max-age)="?([0-9]{1,12})', control))
    if "no-store" in control or "no-cache" in control:
        seconds = 0.0
    elif ages:
        seconds = int(ages.get("s-maxage") or ages["max-age"])
    elif "expires" in headers:
        seconds = _date(headers["expires"]) - (_date(headers.get("date", "")) or now)
    else:
        return DEFAULT
    age = re.fullmatch(r"[0-9]{1,12}", headers.get("age", ""))
    return min(max(seconds - (int(age[0]) if age else 0), FLOOR), CEILING)


def _date(header: str) -> float:
    try:
        parsed = parsedate_tz(header)
        return mktime_tz(parsed) if parsed else 0
    except (ValueError, OverflowError):
        return 0
