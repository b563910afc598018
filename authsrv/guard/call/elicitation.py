"""Sending the user to a page of authsrv, to connect a service or approve a call, by URL elicitation (SEP-1036).

MCP's SDKs turn whatever a tool raises into an error of their own. So `require_connection` notes the failure on the
request's state before it raises, and the guard puts the elicitation in that error's place.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import msgspec
from cachetools import LRUCache, TTLCache
from starlette.types import Message as AsgiMessage
from starlette.types import Send

from authsrv import clock
from authsrv.guard import context
from authsrv.guard.context import Caller
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import Message, object_at

SCOPE_KEY = "authsrv.request"
_METHODS_THAT_CAN_ELICIT = ("tools/call", "prompts/get", "resources/read")
_URL_ELICITATION_REQUIRED = -32042
_INPUT_KEY_PREFIX = "authsrv_"

current: ContextVar["RequestState | None"] = ContextVar("authsrv_request", default=None)


@dataclass(frozen=True)
class Link:
    """A page of authsrv for the user to open."""

    key: str
    """What the client's answer comes back under."""
    id: str
    url: str
    message: str


class RequestState(msgspec.Struct):
    """What the guard and `require_connection` tell each other about one request."""

    tracker: "Tracker"
    caller: Caller
    headers: dict[bytes, bytes]
    messages: list[Message]
    answers: dict[str, object]
    """For each link's key, what the user did with our last elicitation: "accept", "decline" or "cancel"."""
    failure: str | None = None
    """Why there is no credential, in words for the user."""
    link: Link | None = None

    @property
    def stateless(self) -> bool:
        """True from MCP 2026-07-28 on."""
        return jsonrpc.is_stateless(self.headers)

    @property
    def can_open_links(self) -> bool:
        call = _only_message(self.messages)
        if call.get("method") not in _METHODS_THAT_CAN_ELICIT:
            return False
        if self.stateless:
            return _opens_links(object_at(call, "params", "_meta", jsonrpc.CAPABILITIES_KEY))
        return self.tracker.session_opens_links.get(_session_key(self.caller, self.headers), False)

    def is_retry(self, key: str, link_id: object) -> bool:
        """Whether the client is repeating a call after it was sent a link."""
        if self.stateless:
            return self.answers.get(key) == "accept"
        return self.can_open_links and link_id in self.tracker.sent_links

    def replace_error(self, reply: Message) -> bool:
        """If `reply` is the SDK's error for our failure, put our own answer in its place and return True.

        A tool that caught the exception and went on keeps its own result.
        """
        call = _only_message(self.messages)
        answers_the_call = "id" in call and reply.get("id") == call["id"]
        is_error = "error" in reply or object_at(reply, "result").get("isError") is True
        if self.failure is None or not answers_the_call or not is_error:
            return False
        answer = self.elicit(self.link, self.failure) if self.link else self._plain_error(call.get("method"))
        reply.clear()
        reply.update({"jsonrpc": "2.0", "id": call["id"], **answer})
        return True

    def elicit(self, link: Link, error_message: str) -> Message:
        """The `result` or `error` member of a reply that asks the client to open the link."""
        params = {"mode": "url", "url": link.url, "message": link.message}
        if self.stateless:
            # With no requestState: MCP's SDKs refuse one that they did not make, and we need none.
            requests = {_INPUT_KEY_PREFIX + link.key: {"method": "elicitation/create", "params": params}}
            return {"result": {"resultType": "input_required", "inputRequests": requests}}
        self.tracker.sent_links[link.id] = True
        data = {"elicitations": [params | {"elicitationId": link.id}]}
        return {"error": {"code": _URL_ELICITATION_REQUIRED, "message": error_message, "data": data}}

    def _plain_error(self, method: object) -> Message:
        if method != "tools/call":
            return {"error": {"code": jsonrpc.INTERNAL_ERROR, "message": self.failure}}
        return {"result": jsonrpc.tool_error(str(self.failure), stateless=self.stateless)}


def current_state() -> RequestState | None:
    state: RequestState | None = context.mcp1_scope().get(SCOPE_KEY) or current.get()
    return state


class Tracker:
    """Remembers which sessions can open links, and which links were sent. Clients from 2026-07-28 on need neither."""

    def __init__(self) -> None:
        self.session_opens_links: LRUCache[tuple[str, str, bytes], bool] = LRUCache(maxsize=50_000)
        self.sent_links: TTLCache[str, bool] = TTLCache(maxsize=10_000, ttl=120, timer=clock.ticks)

    def note_capabilities(self, caller: Caller, messages: list[Message], send: Send) -> Send:
        """A client with a session says what it can do only in `initialize`. Wrap `send` to learn that session's id."""
        opens_links = _opens_links(object_at(_only_message(messages), "params", "capabilities"))

        async def note_and_send(message: AsgiMessage) -> None:
            if message.get("status") == 200:
                self.session_opens_links[_session_key(caller, dict(message["headers"]))] = opens_links
            await send(message)

        return note_and_send

    def begin(self, caller: Caller, headers: dict[bytes, bytes], messages: list[Message]) -> RequestState:
        """Make a request's state. This removes the answers to our elicitations from its message."""
        call = _only_message(messages)
        params = call.get("params")
        has_responses = isinstance(params, dict) and "inputResponses" in params
        return RequestState(self, caller, headers, messages, _take_answers(call) if has_responses else {})


def _only_message(messages: list[Message]) -> Message:
    """The request's one message. A batch is never answered with an elicitation, and counts as having none."""
    return messages[0] if len(messages) == 1 else {}


def _session_key(caller: Caller, headers: dict[bytes, bytes]) -> tuple[str, str, bytes]:
    return caller.subject, caller.client_id, headers.get(b"mcp-session-id", b"")


def _opens_links(capabilities: Any) -> bool:
    return isinstance(object_at(capabilities, "elicitation").get("url"), dict)


def _take_answers(call: Message) -> dict[str, object]:
    responses = object_at(call, "params", "inputResponses")
    answers: dict[str, object] = {}
    for key in list(responses):
        if key.startswith(_INPUT_KEY_PREFIX):
            response = responses.pop(key)
            answers[key.removeprefix(_INPUT_KEY_PREFIX)] = object_at(response).get("action")
    if answers and not responses:
        del call["params"]["inputResponses"]
    return answers
