"""Which scopes a service has granted, when it reports them under other names than they were asked for by."""

from collections.abc import Sequence

# They ask for a refresh token or an ID token, and services often leave them out of what they report.
_NOT_REPORTED = {"offline_access", "openid"}
_ALSO_GRANTS = {
    # Google
    "userinfo.email": ["email"],
    "userinfo.profile": ["profile"],
    # GitHub reports only the widest of the scopes that overlap.
    "repo": ["repo:status", "repo_deployment", "public_repo", "repo:invite", "security_events"],
    "user": ["read:user", "user:email", "user:follow"],
    "project": ["read:project"],
}
_WIDER_PREFIXES = {"admin": ["write", "read"], "write": ["read"]}


def of(asked: Sequence[str], reported: Sequence[str]) -> list[str]:
    """The scopes that were granted, under the names that they were asked for by where there is one."""
    asked_keys = {_key(name) for name in asked}
    granted_keys = _NOT_REPORTED.union(*map(_keys_granted_by, reported))
    kept = [name for name in asked if _key(name) in granted_keys or _key(name) == ".default"]
    return kept + [name for name in reported if asked_keys.isdisjoint(_keys_granted_by(name))]


def _key(scope: str) -> str:
    """Microsoft and Google may add or drop a URL in front of a scope, and Microsoft changes its case."""
    return scope.rpartition("/")[2].lower() if scope.startswith("https://") and scope[-1] != "/" else scope.lower()


def _keys_granted_by(reported: str) -> set[str]:
    key = _key(reported)
    prefix, _, thing = key.partition(":")
    narrower = [f"{lesser}:{thing}" for lesser in _WIDER_PREFIXES.get(prefix, ())]
    return {key, *_ALSO_GRANTS.get(key, ()), *narrower}
