"""What a tool calls to get its caller's credential for a service."""

import asyncio
from typing import Any

from authsrv import clock
from authsrv.guard import config, elicitation
from authsrv.guard.context import Caller, caller
from authsrv.guard.issuer import UnreachableError, log
from authsrv.guard.token_client import said
from authsrv.guard.token_exchange import checker_of

HOLD = 25.0
_POLL = 0.5
_DEADLINE = 20.0  # authsrv may have to refresh the credential first.


class NoConnectionError(Exception):
    """There is no credential to give. The message can be shown to the user. Let it pass, and the guard asks them."""


class NotConnectedError(NoConnectionError):
    """Nothing is wrong, but that the user has yet to connect."""


async def require_connection(service: str, scopes: config.Names = ()) -> str:
    """The caller's token or API key for `service`. Call it first: once they have connected, the tool runs again."""
    return await obtain(caller(), elicitation.this_request(), service, config.strings("scopes", scopes))


async def _ask(who: Caller, service: str, scopes: list[str]) -> dict[str, Any]:
    issuer = checker_of(who, "require_connection").issuer
    form = {"token": who._token, "service": service, "scope": " ".join(scopes)}
    try:
        return await issuer.ask("POST", "/connections", deadline=_DEADLINE, data=form)
    except UnreachableError as error:
        if error.explained and not error.refused:
            raise NoConnectionError(f"{said(error.explained)}.") from None
        log.error("Cannot get a connection: %s", error)
        raise NoConnectionError("The authorization server cannot be used just now. Try again shortly.") from None


async def obtain(who: Caller, request: elicitation.Request | None, service: str, scopes: list[str]) -> str:
    request, service = request or elicitation.Request([], False, False, {}), service.strip().lower()
    request.failure = request.link = None
    try:
        return await _obtain(who, request, service, scopes)
    except NoConnectionError as error:
        request.failure = str(error)
        raise


async def _obtain(who: Caller, request: elicitation.Request, service: str, scopes: list[str]) -> str:
    found = await _ask(who, service, scopes)
    answer = request.answers.get(service)
    # Clients retry as soon as they have opened the link, and soon give up. So the retry waits for the user.
    is_retry = (
        answer == "accept" if request.stateless else request.can_open_links and found.get("id") in request.sent_links
    )
    until = clock.ticks() + HOLD * is_retry
    while "credential" not in found and not found["is_new"] and clock.ticks() < until:
        await asyncio.sleep(_POLL)
        found = await _ask(who, service, scopes)
    if "credential" in found:
        return str(found["credential"])
    if answer not in (None, "accept") or (is_retry and found["is_new"]):  # The link that they were given has ended.
        raise NoConnectionError(f"This needs {found['label']}, which you did not connect.")
    if request.can_open_links:
        request.link = service, elicitation.Link(found["id"], found["url"], found["message"])
    raise NotConnectedError(f"This needs {found['label']}. Connect it at {who.claims['iss']}/account, and try again.")
