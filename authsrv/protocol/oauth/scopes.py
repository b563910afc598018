"""Scope names."""

import re
from collections.abc import Iterable, Sequence

from authsrv.protocol.errors import InputError

OFFLINE_ACCESS = "offline_access"
OPENID = "openid"
PERSONAL = {"profile": "See your user name", "email": "See your email address", "groups": "See your groups"}
"""The scopes that release claims about the user, each with its wording on the consent page."""
IDENTITY = (OPENID, *PERSONAL)
"""OpenID Connect's scopes, which may be requested with any resource."""
# RFC 6749 §3.3: printable ASCII without space, quote or backslash.
_NAME = re.compile(r"[\x21\x23-\x5b\x5d-\x7e]{1,100}")


def check_syntax(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} is not a scope: use up to 100 ASCII characters, with no space, quote or backslash")
    return name


def check_name(name: str) -> str:
    """Return `name` if a resource may use it as the name of a scope."""
    if check_syntax(name) == OFFLINE_ACCESS:
        raise InputError("offline_access is not a scope of a resource; clients get refresh tokens without it")
    return name


def split(scope: str | None) -> list[str]:
    """Split a `scope` parameter into names, keeping their order and dropping duplicates."""
    return list(dict.fromkeys((scope or "").split()))


def split_typed(names: Iterable[str]) -> list[str]:
    """Split scopes that an operator typed. Each item may hold several names, separated by spaces or commas."""
    return split(" ".join(names).replace(",", " "))


def identity(asked: Sequence[str]) -> list[str]:
    """Return the requested OpenID Connect scopes. They count only if `openid` is among them."""
    if OPENID not in asked:
        return []
    return [name for name in IDENTITY if name in asked]


def of_resource(names: Sequence[str]) -> list[str]:
    """Return the scopes that belong to the resource, which are all but OpenID Connect's."""
    return [name for name in names if name not in IDENTITY]
