"""Why the guard turns a request away."""

from collections.abc import Sequence
from dataclasses import dataclass

from authsrv.guard.context import Caller
from authsrv.guard.tokens import WrongAudienceError
from authsrv.protocol import jwt
from authsrv.protocol.errors import InputError, Refusal

NO_TOKEN = "unauthorized"


@dataclass(eq=False, kw_only=True)
class GuardRefusal(Refusal):
    challenge: Sequence[str] = ()
    """The scopes that the client should ask for, if not just the base ones."""
    claims: jwt.Claims | None = None
    """Those of a token that the issuer did sign."""


def no_token() -> Refusal:
    return Refusal(NO_TOKEN, "Sign in to use this server.", reason="no token", remedy="None.", status=401)


def bad_token(error: InputError) -> Refusal:
    description = f"The token was refused: {error}."
    if isinstance(error, WrongAudienceError):
        return GuardRefusal(
            "invalid_token",
            description,
            reason="wrong audience",
            remedy="Spell the guard's resource= exactly as the resource is registered.",
            sent=str(error.claims.get("aud")),
            expected=error.resource,
            status=401,
            claims=error.claims,
        )
    return Refusal("invalid_token", description, reason="bad token", remedy="The client must refresh.", status=401)


def missing_scope(who: Caller, needed: Sequence[str], held: Sequence[str]) -> Refusal:
    missing = " ".join(dict.fromkeys(name for name in needed if name not in who.scopes))
    return GuardRefusal(
        "insufficient_scope",
        f"This needs a permission that you have not given the app: {missing}. Connect again and allow it.",
        reason="missing scope",
        remedy="The user must connect again and tick the scope. If it is not offered, add it to the resource.",
        sent=" ".join(who.scopes),
        expected=" ".join(dict.fromkeys(needed)),
        status=403,
        challenge=list(dict.fromkeys([*held, *needed])),
        claims=dict(who.claims),
    )


def unlisted(who: Caller, what: str) -> Refusal:
    # Not insufficient_scope: no step-up would help.
    return GuardRefusal(
        "access_denied",
        f"This server does not allow the {what}.",
        reason="unlisted operation",
        remedy="List it in the guard's tools=, prompts=, resources= or methods=.",
        sent=what,
        status=403,
        claims=dict(who.claims),
    )


def foreign_origin(origin: str) -> Refusal:
    description, remedy = "Pages on this origin may not call this server.", "List the origin in the guard's origins=."
    return Refusal("access_denied", description, reason="foreign origin", remedy=remedy, sent=origin, status=403)


def unreachable() -> Refusal:
    # Never 401: the token may be good, and the client would throw it away.
    return Refusal(
        "temporarily_unavailable",
        "The token cannot be checked, because the authorization server is unreachable.",
        reason="issuer unreachable",
        remedy="Check that authsrv is running, and the guard's issuer= and secret=.",
        status=503,
        retry_after=2,
    )


def unreadable_reply() -> Refusal:
    description = "The MCP server's reply could not be passed on; its log says why."
    return Refusal("server_error", description, reason="unreadable reply", remedy="See the log.", status=502)
