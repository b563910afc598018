"""Which requests get in without a token, where the options name public tools. Any other gets the usual 401."""

import math
from urllib.parse import parse_qs

from starlette.responses import Response

from authsrv import clock
from authsrv.guard import refusals
from authsrv.guard.call import ownership
from authsrv.guard.call.anonymous_sessions import AnonymousSessions
from authsrv.guard.call.request import Request
from authsrv.guard.context import Caller
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.tokens import VerifiedToken
from authsrv.guard.log import log
from authsrv.guard.permissions import with_implied
from authsrv.guard.shares import SharedCap
from authsrv.protocol import addresses
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import anonymous
from authsrv.protocol.mcp.limits import Limiter
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.tool_rules import ToolRule

MAX_BODY = 64 * 1024
MAX_BODY_PAST_LIMIT = 4096
"""Enough to choose between 401 and 429, and too little to keep the process busy."""
BODY_WITHIN = 10
MAX_OPEN = 500
"""Requests, of all addresses together."""

OPENING_METHODS = ("initialize", "server/discover")
_OTHER_METHODS = ("ping", "tools/list")
_ABOUT_THE_SESSION = (None, "notifications/cancelled", "notifications/progress", "notifications/roots/list_changed")
"""None stands for the client's response to a request of the server's."""
_PROXY_HEADERS = (b"x-forwarded-for", b"forwarded", b"x-real-ip")
_NOT_OPEN = (
    "No tool is public, since authsrv does not say that every user may use %s. Register it with `authsrv resource "
    "add`. It must not be limited to admins or groups, or need a second factor. authsrv must be 0.3.0 or later."
)
_UNTRUSTED_PROXY = (
    "Requests without a token come through a proxy at %s, so all their senders share one address and its limits. "
    "If that is your reverse proxy, name it in trusted_proxies (for `share` or `proxy`, AUTHSRV_TRUSTED_PROXIES)."
)


def may_be_anonymous(request: Request) -> bool:
    """By the head of the request alone. Whoever sends a token, in any way, is judged by it."""
    scope = request.scope
    if b"authorization" in request.headers or scope["path"].rstrip("/") != request.options.tokens.resource_path:
        return False
    query = parse_qs(scope.get("query_string", b"").decode("latin-1"), keep_blank_values=True)
    if anonymous.SIGN_IN_QUERY in query or "access_token" in query:
        return False
    return scope["method"] in ("GET", "POST", "DELETE") and b"last-event-id" not in request.headers


class AnonymousGate:
    def __init__(self, link: IssuerLink, sessions: AnonymousSessions) -> None:
        self._link = link
        self._sessions = sessions
        self._open_by_address = SharedCap(MAX_OPEN)
        self._requests_by_address = Limiter()
        self._logged: set[str] = set()

    def _log_once(self, message: str, detail: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning(message, detail)

    def enter(self, request: Request) -> VerifiedToken:
        """Count the request as open until `leave`, and return what stands in for its token."""
        options = request.options
        if not self._link.admits_anonymous:
            self._log_once(_NOT_OPEN, options.tokens.resource)
            raise refusals.no_token()
        address = self._address_of(request)
        if not self._open_by_address.take(address):
            raise refusals.no_token()
        request.anonymous_address = address
        caller = Caller(anonymous.SUBJECT, None, address, [], [], {"iss": options.tokens.issuer}, "", self._link)
        # Lists are filtered as for a user who has only the scopes that every user needs.
        scopes = frozenset(with_implied(options.permissions.base_scopes, options.tokens.implies))
        return VerifiedToken("", caller, scopes, kid=None, revocation_ids=(), valid_until=math.inf)

    def leave(self, request: Request) -> None:
        self._open_by_address.give_back(request.anonymous_address)

    def _address_of(self, request: Request) -> str:
        peer, _ = request.scope.get("client") or ("", 0)
        sent = [value.decode("latin-1") for name, value in request.scope["headers"] if name == b"x-forwarded-for"]
        is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
        source = addresses.source(peer, sent, is_proxied, request.options.trusted_proxies)
        if is_proxied and not source.certain and peer not in ",".join(sent):  # uvicorn may have trusted it already.
            self._log_once(_UNTRUSTED_PROXY, source.address)
        return source.network

    def count(self, request: Request) -> float | None:
        """Count it, whatever its body holds. Past the address's limit, return the seconds to wait."""
        limit = ToolRule("", "*", per_minute=request.options.anonymous_per_minute)
        reached = self._requests_by_address.take(request.anonymous_address, [limit], clock.ticks())
        return reached[1] if reached else None

    def check(self, request: Request, seconds_to_wait: float | None) -> Response | None:
        """Raise unless the backend may have this request. Return a response if the guard itself should answer."""
        address = request.anonymous_address
        message = request.messages[0] if request.messages else None
        if not _is_public(request, message):
            raise refusal_of(request)
        if sealed := request.headers.get(b"mcp-session-id"):
            request.changed_headers[b"mcp-session-id"] = self._sessions.use_anonymously(sealed)
            request.began_anonymously = True
        # Clients open a stream, and cancel calls, by themselves. A 401 would send their user to sign in for nothing.
        if request.is_get:
            return Response(None, 405, {"allow": "POST, DELETE"})
        method = message.method if message else None
        if method in _ABOUT_THE_SESSION and not sealed:
            return Response(None, 202)
        # Past a limit, a client that connects is asked to sign in, so that a neighbour's flood cannot keep it out.
        is_limited = seconds_to_wait is not None and method in OPENING_METHODS
        if is_limited or not (sealed or self._sessions.has_room(address)):  # mcp 1.x opens a session for any method.
            raise refusals.no_token("Too many callers at your address have not signed in. Sign in to go on.")
        if seconds_to_wait is not None:
            raise refusals.too_many_anonymous_requests(address, request.options.anonymous_per_minute, seconds_to_wait)
        return None


def _is_public(request: Request, message: Message | None) -> bool:
    has_session = bool(request.headers.get(b"mcp-session-id"))
    if request.scope["method"] != "POST":
        # A GET that comes before `initialize` looks for the challenge. One that comes after it names the revision.
        has_connected = has_session or (request.is_get and b"mcp-protocol-version" in request.headers)
        return has_connected and not request.body
    if message is None or request.is_batch or "task" in message.params or ownership.related_task(message):
        return False
    if not message.is_request:
        return message.method in ("notifications/initialized", *_ABOUT_THE_SESSION)
    permissions = request.options.permissions
    if message.method == "tools/call":
        return message.params["name"] in permissions.public_tools and not request.backend.connections_for(request)
    return message.method in (*OPENING_METHODS, *_OTHER_METHODS) and not permissions.needed(message)


def refusal_of(request: Request) -> Refusal:
    """The 401. For a tool it names that tool's scopes too, since some clients cannot ask for more later."""
    call = request.sole_request
    if call is None or call.method != "tools/call":
        return refusals.no_token()
    permissions = request.options.permissions
    scopes = [*permissions.base_scopes, *permissions.scopes_for_tool(call.params["name"])]
    return refusals.no_token("Sign in to use this tool.", scopes)
