"""What a tool calls to act for its caller elsewhere."""

from authsrv.guard import config
from authsrv.guard.context import Caller, caller
from authsrv.guard.issuer import UnreachableError
from authsrv.guard.tokens import Tokens
from authsrv.protocol import jwt
from authsrv.protocol.errors import InputError


class ExchangeError(Exception):
    """The exchange was refused, or authsrv cannot be reached. The message can be shown to the user."""


def checker_of(who: Caller, feature: str) -> Tokens:
    """With a Verifier, only the SDK's copy of the token is at hand, so its checker is found by audience."""
    ours = (
        one
        for one in Tokens.every
        if one.issuer_name == who.claims.get("iss") and one.resource in jwt.audiences(dict(who.claims))
    )
    tokens: Tokens | None = who._checked_by or next(ours, None)
    if tokens is None or tokens.issuer.secret is None:
        raise RuntimeError(
            f"{feature} needs the guard's secret=, from `authsrv resource add` or `resource rotate-secret`"
        )
    return tokens


async def exchange_token(resource: str, scopes: config.Names = ()) -> str:
    """An access token with which this server calls `resource` for its caller. It is cached while it counts."""
    who, scope = caller(), " ".join(config.scope_list("scopes", scopes))
    try:
        return await checker_of(who, "exchange_token").trades.exchange(who._token, resource, scope, who.claims["exp"])
    except InputError as error:
        raise ExchangeError(f"Cannot call {resource} for you: {error}.") from None
    except UnreachableError:
        raise ExchangeError("The authorization server cannot be reached. Try again shortly.") from None
