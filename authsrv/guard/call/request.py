"""One HTTP request on its way through the guard."""

import copy
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from starlette.authentication import AuthCredentials, UnauthenticatedUser
from starlette.types import Receive, Scope, Send

from authsrv.guard import context
from authsrv.guard.call import open_calls
from authsrv.guard.call.anonymous_sessions import AnonymousSessions
from authsrv.guard.call.open_calls import OpenCall
from authsrv.guard.call.ownership import Owner, Seals
from authsrv.guard.context import Caller
from authsrv.guard.http.event_stream import EventStream
from authsrv.guard.http.inbound import Headers
from authsrv.guard.http.memory import Reservation
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.open_requests import OpenRequest
from authsrv.guard.issuer.tokens import VerifiedToken
from authsrv.guard.options import Options
from authsrv.protocol.mcp import anonymous, jsonrpc
from authsrv.protocol.mcp import message as mcp_message
from authsrv.protocol.mcp.approvals import Continuation
from authsrv.protocol.mcp.calls import Outcome
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.tool_rules import Asker
from authsrv.protocol.mcp.tools import Viewer

if TYPE_CHECKING:
    from authsrv.guard.call.backend import Backend
    from authsrv.guard.call.person import ActionNeededError, ElicitationMemory
    from authsrv.guard.steps.connection import RequestCredentials

SCOPE_KEY = "authsrv.request"

current: ContextVar["Request | None"] = ContextVar("authsrv_request", default=None)
"""Set while an app serves the request, if the guard has a secret."""

FROM_PORTAL = "authsrv.from_portal"
"""A key in the ASGI scope of each request that the portal makes in this process."""


class ClientDisconnectedError(Exception):
    pass


class TokenState:
    """What all requests with one token share. It is made at the first of them, and cached with the token."""

    def __init__(self, token: VerifiedToken, seals: Seals, anonymous_sessions: AnonymousSessions) -> None:
        caller = token.caller
        sdk = context.sdk_if_imported()
        self.owner = Owner(seals, caller)
        self.anonymous_sessions = anonymous_sessions
        self.sdk_auth_context = sdk.auth_context if sdk else None
        self.gid = str(caller.claims.get("gid"))
        self.tool_call_reported = token.is_anonymous  # There is no sign-in whose timeline it would end.
        self.caller_for_app = None if token.is_anonymous else caller
        self.sdk_user = sdk.user_class(sdk.access_token(token.encoded, caller)) if sdk and self.caller_for_app else None
        user = self.sdk_user or self.caller_for_app or UnauthenticatedUser()
        auth = AuthCredentials(caller.scopes)
        self.scope_entries = {context.SCOPE_KEY: self.caller_for_app, "user": user, "auth": auth}
        if token.is_anonymous:
            self.asker = anonymous.ASKER
            self.viewer = Viewer(caller.subject, "", None)
        else:
            is_read_only = bool(caller.claims.get("read_only"))
            self.asker = Asker(
                frozenset(caller.groups), caller.client_id, is_read_only, caller.subject, caller.organization or ""
            )
            self.viewer = Viewer(caller.subject, caller.client_id, caller.organization)


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """It holds the caller, the messages, what was decided of them, the credentials and the outcome."""

    scope: Scope
    receive: Receive
    send: Send
    options: Options
    backend: "Backend"
    """The request keeps its options and its backend, even if the guard is given others before it ends."""
    changed_headers: Headers = field(default_factory=dict)
    """What the backend gets in place of the client's headers of the same names."""

    # Set by the edge, before any step runs.
    headers: Headers = field(init=False)
    token: VerifiedToken = field(init=False)
    token_state: TokenState = field(init=False)
    caller: Caller = field(init=False)
    body: bytes = field(init=False)
    is_at_resource: bool = field(init=False)
    """The path is the MCP endpoint's. A guard also stands before an app's other paths."""
    messages: list[Message] = field(default_factory=list)
    """Empty until the body has been read, for a GET, and for a body that is not JSON-RPC."""
    methods: list[str | None] = field(default_factory=list)
    """Of the messages."""
    is_batch: bool = False
    anonymous_address: str = ""
    """Set if it has no token. Its caller then has the subject `anonymous`, and this address in place of a client."""
    began_anonymously: bool = False
    """Its session did. The edge has checked that id, and taken its seal off."""
    watched: OpenRequest | None = None
    is_admitted: bool = False
    """The backend counts it as open."""
    memory: Reservation | None = None
    """For its body, unless that is small."""

    # Set by the steps.
    asked_call: OpenCall | None = None
    """The call that the rules allow only with an approval."""
    is_later_step: bool = False
    """Of an approved call, whose first step has been counted."""
    next_step: Continuation | None = None
    """For an approved call: the step that may follow, should the server ask the client for input."""
    elicitation_memory: "ElicitationMemory | None" = None
    """None if the guard has no secret. It then has no approvals or connections to send the user to."""
    elicitation_answers: Mapping[str, object] = field(default_factory=dict)
    """For each link's key, what the user did with the link that we last sent: "accept", "decline" or "cancel"."""
    credentials: "RequestCredentials | None" = None
    """The user's credentials for the connections that the backend needs, if it needs any."""

    step_state: dict[object, Any] = field(default_factory=dict)
    """What a step keeps for itself between its hooks, with the step as the key."""

    # Set from the backend on.
    has_reached_backend: bool = False
    repeats_earlier_list: bool = False
    """The backend answers from memory, with a list that may be out of date. Nothing is learned from that."""
    stream: EventStream | None = None
    """The response's body, once that has begun as an event stream."""
    action_needed: "ActionNeededError | None" = None
    """What `require_connection` raised in a tool. The SDKs catch that, and answer with an error of their own."""

    _calls: list[OpenCall] | None = None

    @property
    def link(self) -> IssuerLink:
        """The link with authsrv through which its token was verified."""
        link: IssuerLink = self.caller._checked_by
        return link

    @property
    def is_anonymous(self) -> bool:
        return bool(self.anonymous_address)

    @property
    def counted_as(self) -> str:
        """Whose calls its own count with, under a rule's limit."""
        return f"{anonymous.SUBJECT} {self.anonymous_address}" if self.anonymous_address else self.caller.subject

    @property
    def is_modern(self) -> bool:
        return jsonrpc.is_modern(self.headers)

    @property
    def is_get(self) -> bool:
        """A GET opens a session's stream, or resumes the stream of an earlier request of any method."""
        is_get: bool = self.scope["method"] == "GET"
        return is_get

    @property
    def only_listens(self) -> bool:
        """Such a request has no end of its own, and a client simply opens it again with its next token."""
        return self.scope["method"] == "GET" or not jsonrpc.LISTENING_METHODS.isdisjoint(self.methods)

    @property
    def awaiting_reply(self) -> list[Message]:
        """The messages that are JSON-RPC requests."""
        return [message for message in self.messages if message.is_request]

    @property
    def sole_request(self) -> Message | None:
        """Its message, if it has just one and that is a JSON-RPC request."""
        return self.messages[0] if len(self.messages) == 1 and self.messages[0].is_request else None

    # Its calls, and their outcomes

    @property
    def calls(self) -> list[OpenCall]:
        """One for each message that runs or reads something."""
        if self._calls is None:  # A guard that neither logs nor judges calls is spared this.
            self._calls = []
            for message in self.messages:
                if target := message.target:
                    self._calls.append(open_calls.begin(message, target, self))
        return self._calls

    def end_calls(self, outcome: Outcome, cause: str = "") -> None:
        """Give this outcome to each call that has none yet."""
        for call in self._calls or ():
            call.end(outcome, cause)

    # What the backend is sent

    def encode_body_again(self) -> None:
        """Call this after editing a message. Otherwise the backend may get the bytes that the client sent."""
        self.body = mcp_message.join([message.encode() for message in self.messages], is_batch=self.is_batch)
        self.changed_headers[b"content-length"] = b"%d" % len(self.body)

    def headers_for_backend(self) -> list[tuple[bytes, bytes]]:
        changed = self.changed_headers
        if self.messages or b"event-stream" in self.headers.get(b"accept", b""):
            changed[b"accept-encoding"] = b"identity"  # The steps must be able to read the reply.
        sent = self.scope["headers"]
        if len(sent) == len(self.headers):  # No header is repeated, so the quicker merge loses nothing.
            return list((self.headers | changed).items())
        return [(name, value) for name, value in sent if name not in changed] + list(changed.items())

    def cancellations(self) -> list["Request"]:
        """The requests that tell a server with sessions to stop this one. They have its session and its credentials."""
        if b"mcp-session-id" not in self.headers:  # Without a session, closing the connection stops the call.
            return []
        return [self._cancellation(message) for message in self.awaiting_reply]

    def _cancellation(self, message: Message) -> "Request":
        method = "notifications/cancelled"
        params = {"requestId": message.id, "reason": "The guard ended the request."}
        cancellation = copy.copy(self)
        cancellation.messages = [Message.notification(method, params)]
        cancellation.methods = [method]
        cancellation.is_batch = False
        cancellation.changed_headers = self.changed_headers | {b"mcp-method": method.encode()}
        cancellation.encode_body_again()
        return cancellation


def being_served() -> Request | None:
    """The request that the current tool is serving. None behind a Verifier, and if the guard has no secret."""
    request: Request | None = context.mcp1_scope().get(SCOPE_KEY) or current.get()
    return request
