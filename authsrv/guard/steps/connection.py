"""Fetching the user's credentials for the services that the backend needs."""

import re
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field

from authsrv.guard import connections
from authsrv.guard.call.request import Request
from authsrv.guard.connections import NotConnectedError
from authsrv.guard.issuer.credentials import ServiceCredential, WantedCredential
from authsrv.guard.steps.base import Step

# None of these can be answered with an elicitation, and a client must get through them to make a call that can.
_SET_UP_METHOD = re.compile(
    "initialize|server/discover|ping|logging/setLevel|notifications/.*|(tools|prompts|resources|resources/templates)/list"
)
# A client sends these by itself, and shows a person no error in reply. A 401 makes it sign in again.
_OPENING_METHODS = frozenset(("initialize", "server/discover", "tools/list"))


@dataclass(frozen=True)
class RequiredConnection:
    service: str
    scopes: tuple[str, ...] = ()
    is_backends_own: bool = False
    """The backend itself demands the credential, and does not merely use it in some tool."""
    upstream: str = ""
    """The digest of a stored upstream's URL. authsrv releases nothing for a URL that has since been changed."""


@dataclass(repr=False)
class RequestCredentials:
    found: dict[RequiredConnection, ServiceCredential] = field(default_factory=dict)
    missing: NotConnectedError | None = None
    """About a service that the user has not connected, for the backend to raise if it cannot do without."""


class ConnectionStep(Step):
    needs_secret = True

    def on_request(self, request: Request) -> Awaitable[None] | None:
        if request.backend.connections_for(request):
            return fetch_credentials(request)
        return None


async def fetch_credentials(request: Request, *, refused: str = "", more_scopes: Sequence[str] = ()) -> None:
    """Set `request.credentials`. Raises NoConnectionError if the request cannot go on without one that is lacking.

    A backend calls this again when its server has refused the token `refused`, or has demanded `more_scopes`.
    """
    credentials = RequestCredentials()
    for required in request.backend.connections_for(request):
        service = required.service.strip().lower()
        wanted = WantedCredential(service, required.scopes)
        if required.is_backends_own:
            may_sign_out = bool(request.methods) and _OPENING_METHODS.issuperset(request.methods)
            wanted = WantedCredential(
                service, [*required.scopes, *more_scopes], refused, may_sign_out, required.upstream
            )
        try:
            credentials.found[required] = await connections.get_credential(request.caller, request, wanted)
        except NotConnectedError as error:
            would_be_refused = error.is_mcp and required.is_backends_own
            if would_be_refused or not _only_sets_up(request):
                raise
            credentials.missing = error
    request.credentials = credentials


def _only_sets_up(request: Request) -> bool:
    return all(method is None or _SET_UP_METHOD.fullmatch(method) for method in request.methods)
