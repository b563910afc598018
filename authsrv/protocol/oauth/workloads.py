"""Conditions on the claims of a platform's JWT.

A platform signs for all its customers, so one of the conditions must name an owner.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt


@dataclass(frozen=True)
class WorkloadPreset:
    issuer: str
    """Empty where the admin supplies it."""
    owner_patterns: Mapping[str, str]
    """The claims that can name an owner, each with a regex that the start of its value must match to do so."""
    example: str


PRESETS = {
    "github-actions": WorkloadPreset(
        "https://token.actions.githubusercontent.com",
        {"sub": r"repo:[^/*]+/", "repository": r"[^/*]+/"}
        | dict.fromkeys(("repository_owner", "repository_owner_id", "repository_id"), r"[^*]+$"),
        "repository_owner_id=12345",
    ),
    "kubernetes": WorkloadPreset(
        "",
        {"sub": r"system:serviceaccount:[^:*]+:", "kubernetes.io.namespace": r"[^*]+$"},
        "sub=system:serviceaccount:NAMESPACE:NAME",
    ),
    "spiffe": WorkloadPreset("", {"sub": r"spiffe://[^/*]+/"}, "sub=spiffe://example.com/billing/*"),
    # A whole subject, or a prefix of at least two parts: org:acme:* passes, and org:* does not.
    # In the subjects of Kubernetes and AWS, the owner comes later than that.
    "oidc": WorkloadPreset(
        "", {"sub": r"[^*]+$|(?!system:[^:]*:\*|arn:([^:]*:){0,3}\*)[^:/*]+[:/]+[^:/*]+[:/]"}, "sub=THE_SUBJECT"
    ),
}


def check(preset: str, conditions: Mapping[str, Sequence[str]]) -> None:
    for name, values in conditions.items():
        for value in values:
            # After a separator only: repo:acme* would also admit acme-evil.
            if "*" in value and not re.fullmatch(r"[^*]*[:/]\*", value):
                raise InputError(f"{name}={value}: a * may stand only at the end, after a colon or a slash")
    if not names_an_owner(preset, conditions):
        raise InputError(f"a workload needs a condition on its subject or its owner, such as {PRESETS[preset].example}")


def names_an_owner(preset: str, conditions: Mapping[str, Sequence[str]]) -> bool:
    patterns = PRESETS[preset].owner_patterns
    return any(
        name in patterns and values and all(re.match(patterns[name], value) for value in values)
        for name, values in conditions.items()
    )


def unmet(conditions: Mapping[str, Sequence[str]], claims: jwt.Claims) -> str | None:
    """The name of the first claim that has none of its listed values."""
    for name, values in conditions.items():
        sent = _as_text(jwt.lookup(claims, name))
        if sent is None or not any(_matches(value, sent) for value in values):
            return name
    return None


def has_github_ids(subject: str) -> bool:
    return re.match(r"repo:[^/@]+@\d+/", subject) is not None


def admits_all_of(conditions: Mapping[str, Sequence[str]], earlier: Mapping[str, Sequence[str]]) -> bool:
    """True only if every JWT that met the earlier conditions is sure to meet these."""
    for name, values in conditions.items():
        if name not in earlier:
            return False
        # An earlier value is matched as if it were a claim, which holds for prefixes too: a/* admits all of a/b/*.
        if not all(any(_matches(value, earlier_value) for value in values) for earlier_value in earlier[name]):
            return False
    return True


def _matches(value: str, sent: str) -> bool:
    return sent.startswith(value[:-1]) if value.endswith("*") else sent == value


def _as_text(claim: object) -> str | None:
    """Numbers and booleans are compared as JSON writes them. Lists and objects never match."""
    if isinstance(claim, str):
        return claim
    return str(claim).lower() if isinstance(claim, int) else None
