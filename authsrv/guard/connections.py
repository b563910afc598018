"""What a tool calls to get its caller's credential for a service."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from authsrv.guard import config, refusals
from authsrv.guard.call import person
from authsrv.guard.call.person import ActionNeededError
from authsrv.guard.call.request import Request, being_served
from authsrv.guard.context import Caller, account_url, caller
from authsrv.guard.issuer.client import UnreachableError, error_description
from authsrv.guard.issuer.link import link_with_secret
from authsrv.guard.log import log
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError

HOLD = 25.0
"""The seconds for which a retried call waits for the user to finish connecting."""
_TIMEOUT = 20.0  # authsrv may have to refresh the credential first.


class NoConnectionError(ActionNeededError):
    """There is no credential to give. The message can be shown to the user.

    A tool should not catch this: the guard then asks the user to connect.
    """


class NotConnectedError(NoConnectionError):
    """Nothing has gone wrong: the user has not connected the service yet."""

    is_mcp = False


@dataclass(frozen=True)
class WantedCredential:
    service: str
    scopes: Sequence[str] = ()
    refused: str = field(default="", repr=False)
    """A credential that the service has just answered with 401."""
    may_sign_out: bool = False
    """The request cannot be answered with a link, and may get a 401 in its place."""


@dataclass(frozen=True)
class ServiceCredential:
    value: str = field(repr=False)
    is_mcp: bool
    """The service is itself an MCP server."""


async def require_connection(service: str, scopes: config.Names = ()) -> str:
    """The caller's token or API key for `service`. Call it first: once they have connected, the tool runs again."""
    wanted = WantedCredential(service, config.strings("scopes", scopes))
    request = being_served()
    if request:
        request.action_needed = None
    try:
        return (await get_credential(caller(), request, wanted)).value
    except NoConnectionError as error:
        if request:
            request.action_needed = error
        raise


async def get_credential(who: Caller, request: Request | None, wanted: WantedCredential) -> ServiceCredential:
    """Raises NoConnectionError, with a link if the user can connect. Behind a Verifier, there is no `request`."""
    wanted = replace(wanted, service=wanted.service.strip().lower())
    found = await _look_up(who, wanted)
    if found.get("signed_out"):  # authsrv has ended the grant, so that the user connects as they sign in again.
        raise refusals.bad_token(InputError("a service must be connected again"))
    key = f"connection_{wanted.service}"
    users_answer = request.elicitation_answers.get(key) if request else None
    is_retry = request is not None and person.is_retry(request, key, link_id=found.get("id"))
    if users_answer == "accept" and "awaited_scopes" in found:
        wanted = replace(wanted, scopes=[*wanted.scopes, *found["awaited_scopes"]])
        found = await _look_up(who, wanted)
    if request and is_retry:
        found = await person.wait_for(request, found, _is_being_connected, partial(_look_up, who, wanted), HOLD)
    if "credential" in found:
        return ServiceCredential(str(found["credential"]), bool(found.get("is_mcp")))

    has_declined = users_answer not in (None, "accept")
    earlier_link_ended = is_retry and found["is_new"]
    if has_declined or earlier_link_ended:
        raise NoConnectionError(found.get("lacking") or f"This needs {found['label']}, which you did not connect.")
    error = _not_connected(who, found)
    error.link = person.Link(key, found["id"], found["url"], found["message"])
    raise error


def _is_being_connected(found: dict[str, Any]) -> bool:
    return "credential" not in found and not found["is_new"]


def _not_connected(who: Caller, found: dict[str, Any]) -> NotConnectedError:
    need = found.get("lacking") or f"This needs {found['label']}."
    if not found.get("is_mcp"):
        return NotConnectedError(f"{need} Connect it at {account_url(who)}, and try again.")
    error = NotConnectedError(f"{need} Connect it at {found['url']} and try again.")
    error.is_mcp = True
    return error


async def _look_up(who: Caller, wanted: WantedCredential) -> dict[str, Any]:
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
