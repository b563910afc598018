"""Who is calling, as a tool sees it."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Literal, overload

from authsrv.protocol.oauth import jwt, scopes

SCOPE_KEY = "authsrv.caller"


@dataclass(frozen=True)
class Caller:
    """The user or machine, and the client, that a verified token speaks for."""

    subject: str
    """Stable and unique: key your data by this, since a user name can be reused."""
    username: str | None
    client_id: str
    scopes: list[str]
    groups: list[str]
    claims: Mapping[str, Any] = field(repr=False)
    _token: str = field(default="", repr=False, compare=False)
    _checked_by: Any = field(default=None, repr=False, compare=False)

    @property
    def is_machine(self) -> bool:
        """A client acting as itself, or a workload, with no person behind it."""
        return self.username is None

    @property
    def external_id(self) -> str | None:
        """For a user who signed in at your own app: the subject that you gave, as a string."""
        return self.claims.get("external_id")

    @property
    def organization(self) -> str | None:
        """The id of the organization that the user chose for this connection, as a string."""
        return self.claims.get("org_id")

    @property
    def actors(self) -> list[str]:
        """The MCP servers that this call came through by token exchange, the nearest first."""
        actors = []
        act = self.claims.get("act")
        while isinstance(act, dict):
            actors.append(str(act.get("sub")))
            act = act.get("act")
        return actors

    @classmethod
    def from_claims(cls, claims: jwt.Claims, _token: str = "", _checked_by: Any = None) -> "Caller":
        scope = claims.get("scope")
        groups = claims.get("groups")
        return cls(
            subject=claims["sub"],
            username=claims.get("username"),
            client_id=claims["client_id"],
            scopes=scopes.split(scope if isinstance(scope, str) else ""),
            groups=list(groups) if isinstance(groups, list) else [],
            claims=MappingProxyType(claims),
            _token=_token,
            _checked_by=_checked_by,
        )

    # What Starlette expects of `request.user`.
    is_authenticated = True

    @property
    def identity(self) -> str:
        return self.subject

    @property
    def display_name(self) -> str:
        return self.username or self.client_id


current: ContextVar[Caller | None] = ContextVar("authsrv_caller", default=None)


def mcp1_scope() -> Mapping[str, Any]:
    """The ASGI scope of the request that mcp 1.x is handling, or else an empty one.

    mcp 1.x runs every handler in the task that opened the session, where our context variables keep their first values.
    """
    request_ctx = getattr(sys.modules.get("mcp.server.lowlevel.server"), "request_ctx", None)
    if request_ctx is None:
        return {}
    request = getattr(request_ctx.get(None), "request", None)
    return getattr(request, "scope", {})


stand_in: Callable[[], Caller | None] | None = None
"""Set only by `testing.as_caller`."""


@overload
def caller(*, required: Literal[True] = True) -> Caller: ...
@overload
def caller(*, required: bool) -> Caller | None: ...
def caller(*, required: bool = True) -> Caller | None:
    """The verified caller of the request that is being served.

    In a public tool, pass `required=False`, and get None if nobody has signed in.
    """
    found = _find_caller()
    if found is None and required:
        raise LookupError(
            "Nobody has signed in. caller() works only while serving a request that passed through a Guard with a "
            "token. In a public tool, use caller(required=False); in a test, authsrv.guard.testing.as_caller."
        )
    return found


def _find_caller() -> Caller | None:
    scope = mcp1_scope()
    from_guard: Caller | None = scope[SCOPE_KEY] if SCOPE_KEY in scope else current.get()
    if from_guard or SCOPE_KEY in scope:
        return from_guard
    if stand_in and (made_up := stand_in()):
        return made_up
    # With a Verifier, and in FastMCP's background tasks, only the SDK's context has the token.
    token = _sdk_access_token(scope)
    if token is None or "gid" not in (token.claims or {}):
        return None
    return replace(Caller.from_claims(token.claims), scopes=list(token.scopes), _token=token.token)


def account_url(who: Caller) -> str:
    """An app's users reach their account page by way of its login."""
    app = who.claims.get("app")
    return f"{who.claims['iss']}/providers/{app}/account" if app else f"{who.claims['iss']}/account"


def _sdk_access_token(scope: Mapping[str, Any]) -> Any:
    user = scope.get("user")
    sdk = sdk_if_imported()
    if not user and sdk:
        user = sdk.auth_context.get()
    return getattr(user, "access_token", None)


@dataclass(frozen=True)
class Sdk:
    """The official SDK's auth context, which FastMCP shares."""

    auth_context: ContextVar[Any]
    user_class: Any
    token_class: Any

    def access_token(self, encoded: str, who: Caller) -> Any:
        return self.token_class(
            token=encoded,
            client_id=who.client_id,
            scopes=who.scopes,
            expires_at=int(who.claims["exp"]),
            resource=jwt.audiences(dict(who.claims))[0],
            # The SDK ties a session to (client, issuer, subject). All users of a document client share its id.
            subject=who.subject,
            claims=dict(who.claims),
        )


def sdk_if_imported() -> Sdk | None:
    """None unless the app uses the SDK: importing it would cost other apps a second."""
    return load_sdk() if "mcp" in sys.modules else None


@functools.cache
def load_sdk() -> Sdk:
    from mcp.server.auth.middleware.auth_context import auth_context_var
    from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
    from mcp.server.auth.provider import AccessToken

    return Sdk(auth_context_var, AuthenticatedUser, AccessToken)
