"""The client that has sent one request to the portal."""

from dataclasses import dataclass, field
from typing import Self

from authsrv.guard.call.request import Request
from authsrv.protocol import jsontext, secret
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, RpcError, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import eras

_CAPABILITIES = ("sampling", "elicitation", "roots", "tasks", "extensions")
_PASSED_HEADERS = (b"origin", b"user-agent", b"traceparent", b"tracestate")
_MAX_CAPABILITIES = 16_384
_NO_MESSAGE = Message.of({})


@dataclass(slots=True)
class PortalClient:
    request: Request
    version: str
    session: str
    """Without its seal. It is empty for a modern client, and for a legacy one that sends no session id."""
    capabilities: JsonObject
    """Do not change them: they are cached."""
    _digest: str = field(init=False)

    def __post_init__(self) -> None:
        encoded = jsontext.encode_message(self.capabilities)
        if len(encoded) > _MAX_CAPABILITIES:  # Each member would be sent a copy.
            raise RpcError(jsonrpc.INVALID_PARAMS, f"A client's capabilities may take {_MAX_CAPABILITIES:,} bytes.")
        self._digest = secret.digest(encoded.decode()) if self.capabilities else ""

    @classmethod
    def of(cls, request: Request) -> Self:
        """Raises RpcError for a revision that we do not know, or for the session of another user or client."""
        first = request.messages[0] if request.messages else _NO_MESSAGE
        version = eras.version_of(request, first)
        if version == eras.MODERN:
            return cls(request, version, "", _known(object_at(first.meta, jsonrpc.CAPABILITIES_KEY)))
        session = ""
        if eras.opens_session(first):
            session = eras.new_session(_known(object_at(first.params, "capabilities")))
        elif sealed := request.headers.get(b"mcp-session-id"):
            session = request.token_state.owner.unseal_session_id(sealed).decode("latin-1")
        return cls(request, version, session, eras.capabilities_in(session))

    @property
    def is_modern(self) -> bool:
        return self.version == eras.MODERN

    @property
    def user(self) -> str:
        return self.request.caller.subject

    @property
    def profile(self) -> tuple[object, ...]:
        """What a member introduces and lists can depend on. All of a client's sessions have the same."""
        caller = self.request.caller
        return caller.subject, caller.client_id, self.request.token_state.asker.read_only, self.version, self._digest

    @property
    def key(self) -> tuple[object, ...]:
        """All requests with one key share their sessions at members."""
        return (self.user, self.request.caller.client_id, self.session) if self.session else self.profile

    @property
    def stored_key(self) -> str:
        return secret.digest(repr(self.key))

    def capabilities_for(self, *, modern_member: bool) -> JsonObject:
        return self.capabilities if modern_member == self.is_modern else eras.for_other_era(self.capabilities)

    def headers_for_members(self) -> dict[bytes, bytes]:
        """A member judges the origin as it would in a direct call."""
        sent = self.request.headers
        return {name: sent[name] for name in _PASSED_HEADERS if name in sent}


def _known(capabilities: JsonObject) -> JsonObject:
    return {name: capabilities[name] for name in _CAPABILITIES if isinstance(capabilities.get(name), dict)}
