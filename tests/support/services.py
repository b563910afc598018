"""A stand-in for a service that rotates its refresh tokens, and a guarded tool that needs a connection."""

import secrets
import threading

from starlette.requests import Request
from starlette.responses import JSONResponse

from authsrv.guard import NoConnectionError, require_connection
from tests.support.apps import present
from tests.support.guarded import PING
from tests.support.upstream import CLIENT_ID, SECRET, Upstream

# The capabilities of a client that supports URL elicitation.
OPENS_LINKS = {"elicitation": {"url": {}}}


class Service(Upstream):
    def __init__(self, stack):
        super().__init__(stack)
        self.issued = []
        self.revoked = []
        self.failure = None  # Set it to (status, error) to make every refresh fail.
        self.expires_in = 3600
        self.scope = None  # What it reports as granted.
        self.delay = 0  # The seconds that a refresh takes.
        self.metadata["revocation_endpoint"] = f"{self.host.url}/revoke"
        self.host.answers["/revoke"] = self._revoke
        self.options = {"issuer": self.issuer, "client_id": CLIENT_ID, "client_secret": SECRET, "allow_private": True}

    def _revoke(self, request):
        self.revoked.append(self.form(request))
        self.send(request, {})

    @property
    def refreshes(self):
        return sum(form.get("grant_type") == "refresh_token" for form in self.token_requests)

    def issue(self, *_):
        self.issued.append({name: secrets.token_hex(20) for name in ("access_token", "refresh_token")})
        return self.issued[-1] | present({"expires_in": self.expires_in, "scope": self.scope})

    def refresh(self, request, form):
        threading.Event().wait(self.delay)
        if self.failure:
            status, error = self.failure
            # The description quotes the request, secrets included, as some real services do.
            return self.send(request, {"error": error, "error_description": str(form)}, status)
        if form["refresh_token"] != self.issued[-1]["refresh_token"]:
            return self.send(request, {"error": "invalid_grant"}, 400)
        self.send(request, self.issue())

    async def connect(self, person, url):
        """Open a connection link, approve at this service, and return the page that answers the callback."""
        redirect = await submit_link(person, url)
        return await person.get(self.approve(redirect.location))


async def submit_link(person, url, **fields):
    """Open a connection link and submit its form."""
    return await person.submit(await person.open(url), link_id(url), **fields)


def link_id(url):
    return url.rpartition("/")[2]


async def tool(scope, receive, send):
    """An ASGI tool that returns the credential. Like the MCP SDKs, it turns NoConnectionError into a result."""
    params = (await Request(scope, receive).json())["params"]
    result = {"seen": params}
    arguments = params.get("arguments", {})
    try:
        if arguments:
            result["credential"] = await require_connection(arguments["service"], arguments.get("scopes", ()))
    except NoConnectionError:
        result["isError"] = "optional" not in arguments
    headers = {"mcp-session-id": secrets.token_hex(4)} if "capabilities" in params else {}
    await JSONResponse({"jsonrpc": "2.0", "id": PING["id"], "result": result}, headers=headers)(scope, receive, send)
