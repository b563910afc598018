"""What a tool calls to get its caller's credential for a service."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from authsrv import clock
from authsrv.guard import config
from authsrv.guard.call import elicitation
from authsrv.guard.context import Caller, account_url, caller
from authsrv.guard.issuer.client import UnreachableError, error_description
from authsrv.guard.issuer.link import link_with_secret
from authsrv.guard.log import log
from authsrv.protocol import secret

HOLD = 25.0
"""The seconds for which a retried call waits for the user to finish connecting."""
_POLL_EVERY = 0.5
_TIMEOUT = 20.0  # authsrv may have to refresh the credential first.


class NoConnectionError(Exception):
    """There is no credential to give. The message can be shown to the user.

    A tool should not catch this: the guard then asks the user to connect.
    """


class NotConnectedError(NoConnectionError):
    """Nothing has gone wrong: the user has not connected the service yet."""

    is_mcp = False


class SignedOutError(Exception):
    """authsrv has ended the caller's grant, so that they connect the service as they sign in again."""


@dataclass(frozen=True)
class Wanted:
    service: str
    scopes: Sequence[str] = ()
    refused: str = field(default="", repr=False)
    """A credential that the service has just answered with 401."""
    may_sign_out: bool = False
    """The request cannot be answered with a link, and may get a 401 in its place."""


@dataclass(frozen=True)
class Credential:
    value: str = field(repr=False)
    is_mcp: bool
    """The service is itself an MCP server."""


async def require_connection(service: str, scopes: config.Names = ()) -> str:
    """The caller's token or API key for `service`. Call it first: once they have connected, the tool runs again."""
    wanted = Wanted(service, config.strings("scopes", scopes))
    return (await get_credential(caller(), elicitation.current_state(), wanted)).value


async def get_credential(who: Caller, state: elicitation.RequestState | None, wanted: Wanted) -> Credential:
    """Return the credential. Or else note on `state` what to tell the user, and raise NoConnectionError."""
    if state is None:  # Behind a Verifier, no guard reads the reply.
        state = elicitation.Tracker().begin(who, headers={}, messages=[])
    state.failure = None
    state.link = None
    try:
        return await _credential_or_link(who, state, replace(wanted, service=wanted.service.strip().lower()))
    except NoConnectionError as error:
        state.failure = str(error)
        raise


async def _credential_or_link(who: Caller, state: elicitation.RequestState, wanted: Wanted) -> Credential:
    found = await _look_up(who, wanted)
    if found.get("signed_out"):
        raise SignedOutError
    key = f"connection_{wanted.service}"
    is_retry = state.is_retry(key, link_id=found.get("id"))
    if state.answers.get(key) == "accept" and "awaited_scopes" in found:
        wanted = replace(wanted, scopes=[*wanted.scopes, *found["awaited_scopes"]])
        found = await _look_up(who, wanted)
    if is_retry:
        # Clients retry as soon as they have opened the link, and soon give up. So the retry waits for the user.
        give_up_at = clock.ticks() + HOLD
        while "credential" not in found and not found["is_new"] and clock.ticks() < give_up_at:
            await asyncio.sleep(_POLL_EVERY)
            found = await _look_up(who, wanted)
    if "credential" in found:
        return Credential(str(found["credential"]), bool(found.get("is_mcp")))

    declined = state.answers.get(key) not in (None, "accept")
    earlier_link_ended = is_retry and found["is_new"]
    if declined or earlier_link_ended:
        raise NoConnectionError(found.get("lacking") or f"This needs {found['label']}, which you did not connect.")
    if state.can_open_links:
        state.link = elicitation.Link(key, found["id"], found["url"], found["message"])
    raise _not_connected(who, found)


def _not_connected(who: Caller, found: dict[str, Any]) -> NotConnectedError:
    need = found.get("lacking") or f"This needs {found['label']}."
    if not found.get("is_mcp"):
        return NotConnectedError(f"{need} Connect it at {account_url(who)}, and try again.")
    error = NotConnectedError(f"{need} Connect it at {found['url']} and try again.")
    error.is_mcp = True
    return error


async def _look_up(who: Caller, wanted: Wanted) -> dict[str, Any]:
    """authsrv answers with the credential, or else with a link at which the user can connect."""
    issuer = link_with_secret(who, "require_connection").client
    form = {"token": who._token, "service": wanted.service, "scope": " ".join(wanted.scopes)}
    if wanted.refused:
        form["refused"] = secret.digest(wanted.refused)
    if wanted.may_sign_out:
        form["may_sign_out"] = "yes"
    try:
        return await issuer.request("POST", "/connections", seconds=_TIMEOUT, data=form)
    except UnreachableError as error:
        if error.explained and not error.refused:
            raise NoConnectionError(f"{error_description(error.explained)}.") from None
        log.error("Cannot get a connection: %s", error)
        raise NoConnectionError("The authorization server cannot be used just now. Try again shortly.") from None
