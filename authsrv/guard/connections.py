"""What a tool calls to get its caller's credential for a service."""

from dataclasses import replace
from functools import partial
from typing import Any

from authsrv.guard import config, refusals
from authsrv.guard.call import person
from authsrv.guard.call.person import ActionNeededError
from authsrv.guard.call.request import Request, being_served
from authsrv.guard.context import Caller, account_url, caller
from authsrv.guard.issuer.client import UnreachableError, error_description
from authsrv.guard.issuer.credentials import ServiceCredential, WantedCredential
from authsrv.guard.issuer.link import link_with_secret
from authsrv.guard.log import log
from authsrv.protocol.errors import InputError

HOLD = 25.0
"""The seconds for which a retried call waits for the user to finish connecting."""


class NoConnectionError(ActionNeededError):
    """There is no credential to give. The message can be shown to the user.

    A tool should not catch this: the guard then asks the user to connect.
    """


class NotConnectedError(NoConnectionError):
    """Nothing has gone wrong: the user has not connected the service yet."""

    is_mcp = False


async def require_connection(service: str, scopes: config.Names = ()) -> str:
    """The caller's token or API key for `service`. Call it first: once they have connected, the tool runs again."""
    wanted = WantedCredential(service.strip().lower(), config.strings("scopes", scopes))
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
    has_answered_a_link = request is not None and bool(request.elicitation_answers)
    kept = link_with_secret(who, "require_connection").credentials.find_kept(who, wanted)
    if kept and not has_answered_a_link:
        return kept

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
        found = await person.wait_for(request, found, _ends_of_wait, partial(_look_up, who, wanted), HOLD)
    if "credential" in found:
        return ServiceCredential.of(found)

    has_declined = users_answer not in (None, "accept")
    earlier_link_ended = is_retry and found["is_new"]
    if has_declined or earlier_link_ended:
        raise NoConnectionError(found.get("lacking") or f"This needs {found['label']}, which you did not connect.")
    error = _not_connected(who, found)
    error.link = person.Link(key, found["id"], found["url"], found["message"])
    error.ends_with = found.get("ends_with", ())
    raise error


def _ends_of_wait(found: dict[str, Any]) -> list[str] | None:
    is_being_connected = "credential" not in found and not found.get("is_new", True)
    return found.get("ends_with", []) if is_being_connected else None


def _not_connected(who: Caller, found: dict[str, Any]) -> NotConnectedError:
    need = found.get("lacking") or f"This needs {found['label']}."
    if not found.get("is_mcp"):
        return NotConnectedError(f"{need} Connect it at {account_url(who)}, and try again.")
    error = NotConnectedError(f"{need} Connect it at {found['url']} and try again.")
    error.is_mcp = True
    return error


async def _look_up(who: Caller, wanted: WantedCredential) -> dict[str, Any]:
    try:
        return await link_with_secret(who, "require_connection").credentials.ask(who, wanted)
    except UnreachableError as error:
        if error.explained and not error.refused:
            raise NoConnectionError(f"{error_description(error.explained)}.") from None
        log.error("Cannot get a connection: %s", error)
        raise NoConnectionError("The authorization server cannot be used just now. Try again shortly.") from None
