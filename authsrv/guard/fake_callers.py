"""Made-up callers, for tests."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from authsrv import clock
from authsrv.guard import context
from authsrv.guard.context import Caller
from authsrv.protocol import secret
from authsrv.protocol.oauth import jwt

_CLAIM_NAMES = {"subject": "sub", "organization": "org_id"}
"""For the attributes of a Caller whose claims have other names."""

_of_this_task: ContextVar[Caller | None] = ContextVar("authsrv_made_up_caller", default=None)
_of_all_tasks: list[Caller] = []


def claims_for(
    issuer: str, resource: str, username: str, scopes: Sequence[str], groups: Sequence[str], others: Mapping[str, Any]
) -> jwt.Claims:
    now = int(clock.now())
    claims = {
        "iss": issuer,
        "aud": resource,
        "sub": username,
        "client_id": "test-client",
        "iat": now,
        "exp": now + 900,
        "jti": secret.new_id(),
        "gid": secret.new_id(),
        "username": username,
        "scope": scopes if isinstance(scopes, str) else " ".join(scopes),
        "groups": groups.split() if isinstance(groups, str) else list(groups),
    }
    claims |= {claim: others[name] for name, claim in _CLAIM_NAMES.items() if name in others} | dict(others)
    for name in ("external_id", "org_id"):
        if claims.get(name) is not None:
            claims[name] = str(claims[name])  # In real tokens they are strings, whatever the app has sent.
    return claims


@contextmanager
def as_caller(
    username: str = "alice", *, scopes: Sequence[str] = (), groups: Sequence[str] = (), **claims: Any
) -> Iterator[Caller]:
    """Make `caller()` give this user, in a tool that is called directly or through an in-memory client.

    The keywords are as for `FakeIssuer.token`. No guard runs, so no scope and no rule is checked.
    """
    who = Caller.from_claims(
        claims_for("https://issuer.invalid", "https://server.invalid/mcp", username, scopes, groups, claims)
    )
    context.stand_in = _current
    with ExitStack() as undo:
        undo.callback(_of_this_task.reset, _of_this_task.set(who))
        _of_all_tasks.append(who)
        undo.callback(_of_all_tasks.remove, who)
        sdk = context.sdk_if_imported()
        if sdk and not _is_mcp1():  # For the SDKs' own `get_access_token`.
            undo.callback(sdk.auth_context.reset, sdk.auth_context.set(sdk.user_class(sdk.access_token("", who))))
        yield who


def _is_mcp1() -> bool:
    return hasattr(sys.modules.get("mcp.server.lowlevel.server"), "request_ctx")


def _current() -> Caller | None:
    """mcp 1.x runs tools in a task of the server's own, which the test's context variables do not reach."""
    if _is_mcp1():
        return _of_all_tasks[-1] if _of_all_tasks else None
    return _of_this_task.get()
