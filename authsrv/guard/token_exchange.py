"""What a tool calls to act for its caller at another MCP server (RFC 8693)."""

from authsrv.guard import config
from authsrv.guard.context import caller
from authsrv.guard.issuer.client import UnreachableError
from authsrv.guard.issuer.link import link_with_secret
from authsrv.protocol.errors import InputError


class ExchangeError(Exception):
    """The exchange was refused, or authsrv cannot be reached. The message can be shown to the user."""


async def exchange_token(resource: str, scopes: config.Names = ()) -> str:
    """An access token with which this server calls `resource` for its caller. It is cached while it is valid."""
    who = caller()
    scope = " ".join(config.scope_list("scopes", scopes))
    token_client = link_with_secret(who, "exchange_token").tokens.token_client
    try:
        return await token_client.exchange(who._token, resource, scope, who.claims["exp"])
    except InputError as error:
        raise ExchangeError(f"Cannot call {resource} for you: {error}.") from None
    except UnreachableError:
        raise ExchangeError("The authorization server cannot be reached. Try again shortly.") from None
