"""What the checks work on: one request, and the state that the guard keeps between requests."""

from dataclasses import dataclass, field
from typing import Any

from starlette.authentication import AuthCredentials
from starlette.types import Receive, Scope, Send

from authsrv.guard import context
from authsrv.guard.call import elicitation
from authsrv.guard.call.open_calls import OpenCall
from authsrv.guard.call.ownership import Owner, Seals
from authsrv.guard.http.dpop import ProofChecker
from authsrv.guard.http.inbound import Headers
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.open_requests import OpenRequest
from authsrv.guard.issuer.tokens import VerifiedToken
from authsrv.guard.options import Options
from authsrv.protocol import jsontext
from authsrv.protocol.mcp.approvals import Continuation
from authsrv.protocol.mcp.calls import Outcome
from authsrv.protocol.mcp.jsonrpc import Message
from authsrv.protocol.mcp.tool_rules import Asker, Limiter
from authsrv.protocol.mcp.tools import Viewer


class ClientDisconnectedError(Exception):
    pass


@dataclass(frozen=True)
class GuardState:
    """Lives as long as the guard, through every swap of its options."""

    link: IssuerLink
    proofs: ProofChecker
    seals: Seals
    limiter: Limiter
    elicitations: elicitation.Tracker | None
    """None without the resource's secret, which connections and approvals need."""
    held_approvals: set[str] = field(default_factory=set)
    """The ids of those for whose decision a request is waiting."""


class TokenState:
    """What all requests with one token share. It is made at the first of them, and cached with the token."""

    def __init__(self, token: VerifiedToken, seals: Seals) -> None:
        caller = token.caller
        sdk = context.sdk_if_imported()
        self.owner = Owner(seals, caller)
        self.sdk_auth_context = sdk.auth_context if sdk else None
        user = sdk.user_class(sdk.access_token(token.encoded, caller)) if sdk else caller
        self.scope_entries = {context.SCOPE_KEY: caller, "user": user, "auth": AuthCredentials(caller.scopes)}
        self.gid = str(caller.claims.get("gid"))
        self.asker = Asker(frozenset(caller.groups), caller.client_id, bool(caller.claims.get("read_only")))
        self.viewer = Viewer(caller.subject, caller.client_id, caller.organization)
        self.tool_call_reported = False


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """One HTTP request on its way through the checks.

    A field without a default does not exist until its check has run. So a check that is listed too early fails with
    AttributeError, and lets nothing through.
    """

    scope: Scope
    receive: Receive
    send: Send
    options: Options
    """The guard's options when the request arrived. They hold until it ends."""
    changed_headers: Headers = field(default_factory=dict)
    """What the app receives in place of the client's headers of the same names."""

    # Set by read_headers.
    headers: Headers = field(init=False)
    # Set by authenticate.
    token: VerifiedToken = field(init=False)
    token_state: TokenState = field(init=False)
    # Set by watch_token.
    watched: OpenRequest | None = None
    # Set by read_body.
    body: bytes = field(init=False)
    # Set by parse_body.
    is_at_resource: bool = field(init=False)
    json: Any = field(init=False)
    messages: list[Message] = field(init=False)
    # Set by check_tool_rules.
    calls: list[OpenCall] = field(default_factory=list)
    list_methods: tuple[str, ...] = ()
    """Those of its methods that ask for a list, such as tools/list."""
    asked_call: OpenCall | None = None
    """The call that needs an approval."""
    # Set by take_elicitation_answers.
    elicitation_state: elicitation.RequestState | None = None
    # Set by check_approval.
    next_step: Continuation | None = None
    """For an approved call: the step that may follow, should the app ask the client for input."""

    @property
    def only_listens(self) -> bool:
        """Such a request has no end of its own, and a client simply opens it again with its next token."""
        for message in self.messages:
            if message.get("method") == "subscriptions/listen":
                return True
        return bool(self.scope["method"] == "GET")

    def end_calls(self, outcome: Outcome, cause: str = "") -> None:
        """Give this outcome to each call that has none yet."""
        for call in self.calls:
            call.end(outcome, cause)

    def encode_body_again(self) -> None:
        """Call this after editing `messages`. Otherwise the app receives the very bytes that were checked."""
        self.body = jsontext.encode_message(self.json)
        self.changed_headers[b"content-length"] = b"%d" % len(self.body)
