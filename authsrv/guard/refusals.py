"""Why the guard turns a request away."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from authsrv.guard.context import Caller
from authsrv.guard.issuer.tokens import WrongAudienceError
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp.jsonrpc import INVALID_REQUEST, RpcError
from authsrv.protocol.oauth import jwt

NO_TOKEN = "unauthorized"


@dataclass(eq=False, kw_only=True)
class ScopedRefusal(Refusal):
    scopes_to_request: tuple[str, ...] = ()
    """For the challenge, if the base scopes are not enough."""


@dataclass(eq=False, kw_only=True)
class SignedTokenRefusal(ScopedRefusal):
    """The refusal of a token that the issuer did sign, so its claims can be believed."""

    claims: jwt.Claims


def no_token(description: str = "Sign in to use this server.", scopes: Sequence[str] = ()) -> Refusal:
    to_request = tuple(dict.fromkeys(scopes))
    return ScopedRefusal(
        NO_TOKEN, description, reason="no token", remedy="None.", status=401, scopes_to_request=to_request
    )


def too_many_anonymous_requests(address: str, limit: int, seconds_left: float) -> Refusal:
    return Refusal(
        "temporarily_unavailable",
        f"Without signing in, one address may send {limit:,} requests a minute. Sign in, or try again shortly.",
        reason="rate limit",
        remedy=f"The address is {address}. If that is a reverse proxy's, name it in trusted_proxies. "
        "Otherwise raise anonymous_per_minute.",
        status=429,
        retry_after=max(math.ceil(seconds_left), 1),
    )


def bad_token(error: InputError) -> Refusal:
    description = f"The token was refused: {error}."
    if isinstance(error, WrongAudienceError):
        return SignedTokenRefusal(
            "invalid_token",
            description,
            reason="wrong audience",
            remedy="Spell the guard's resource= exactly as the resource is registered.",
            sent=str(error.claims.get("aud")),
            expected=error.resource,
            status=401,
            claims=error.claims,
        )
    remedy = "The client must refresh. If every token is refused, spell the guard's issuer= as authsrv prints it."
    return Refusal("invalid_token", description, reason="bad token", remedy=remedy, status=401)


def missing_scope(who: Caller, needed: Sequence[str], keep: Sequence[str]) -> Refusal:
    """`keep` are scopes that the caller holds, and should ask for again along with the needed ones."""
    missing = " ".join(dict.fromkeys(name for name in needed if name not in who.scopes))
    return SignedTokenRefusal(
        "insufficient_scope",
        f"This needs a permission that you have not given the app: {missing}. Connect again and allow it. "
        "If you cannot tick it, that page says why, and only your admin can help.",
        reason="missing scope",
        remedy="The user must connect again and tick the scope. If it is not offered, add it to the resource.",
        sent=" ".join(who.scopes),
        expected=" ".join(dict.fromkeys(needed)),
        status=403,
        scopes_to_request=tuple(dict.fromkeys([*keep, *needed])),
        claims=dict(who.claims),
    )


def unlisted(who: Caller, operation: str) -> Refusal:
    # Not insufficient_scope: no step-up would help.
    return SignedTokenRefusal(
        "access_denied",
        f"This server does not allow the {operation}.",
        reason="unlisted operation",
        remedy="List it in the guard's tools=, prompts=, resources= or methods=.",
        sent=operation,
        status=403,
        claims=dict(who.claims),
    )


def foreign_origin(origin: str) -> Refusal:
    return Refusal(
        "access_denied",
        "Pages on this origin may not call this server.",
        reason="foreign origin",
        remedy="List the origin in the guard's origins=.",
        sent=origin,
        status=403,
    )


def body_too_large(limit: int) -> RpcError:
    return RpcError(INVALID_REQUEST, f"The body is larger than this server's limit of {limit:,} bytes.", 413)


def body_lost_to_upgrade() -> RpcError:
    return RpcError(
        INVALID_REQUEST,
        "The client offered to upgrade to h2c, and uvicorn's httptools parser then dropped the body. Run uvicorn with "
        "--http h11, or use https, or set the client to HTTP/1.1 (in Java, HttpClient.Version.HTTP_1_1).",
    )


def ended_early(cause: str) -> str:
    """For a request that had reached the app. It never gets 401 or 503, since clients then send it again."""
    return f"The request was ended because {cause}. It may have run, in whole or in part: check before you repeat it."


def unreachable() -> Refusal:
    # Never 401: the token may be good, and the client would throw it away.
    return Refusal(
        "temporarily_unavailable",
        "The token cannot be checked, because the authorization server is unreachable.",
        reason="issuer unreachable",
        remedy="Check that authsrv is running, and the guard's issuer=, connect_to= and secret=.",
        status=503,
        retry_after=2,
    )


def server_too_old() -> Refusal:
    return Refusal(
        "temporarily_unavailable",
        "The token cannot be checked, because the authorization server is too old for this server's guard.",
        reason="issuer unreachable",
        remedy="Upgrade authsrv.",
        status=503,
    )


def share_used_up(who: Caller, of_what: str, remedy: str) -> Refusal:
    return SignedTokenRefusal(
        "temporarily_unavailable",
        f"You have used up your share of this server's {of_what}. Try again shortly.",
        reason="share used up",
        remedy=f"The caller is {text.clean(who.display_name)}. {remedy}",
        status=429,
        retry_after=5,
        claims=dict(who.claims),
    )


def why_paused(reason: str) -> str:
    """It follows "because"."""
    return (
        f"an admin has paused this MCP server ({reason.rstrip('.')})"
        if reason
        else "an admin has paused this MCP server"
    )


def paused(reason: str) -> Refusal:
    # Never 401: the token is good, and works again when the pause ends.
    return Refusal(
        "temporarily_unavailable",
        f"Nothing can be done, because {why_paused(reason)}. Try again later; there is no need to sign in again.",
        reason="paused",
        remedy="`authsrv resource resume` ends the pause.",
        status=503,
        retry_after=30,
    )


def rules_unavailable(remedy: str) -> Refusal:
    return Refusal(
        "temporarily_unavailable",
        "Nothing can be called or read, because this server cannot get its tool rules. Its log tells the operator why.",
        reason="tool rules unavailable",
        remedy=remedy,
        status=503,
        retry_after=2,
    )


def unreadable_reply() -> Refusal:
    description = "The MCP server's reply could not be passed on; its log says why. The request may have run."
    return Refusal("server_error", description, reason="unreadable reply", remedy="See the log.", status=502)
