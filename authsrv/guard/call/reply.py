"""What the backend sends back, as the steps see it: the head of the HTTP response, and each body or event."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import msgspec
from starlette.types import Message as AsgiMessage

from authsrv.guard.http import large_replies
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.plain_response import PlainResponse
from authsrv.protocol.mcp.targets import TargetKind

KIND_OF_LIST: dict[str, TargetKind] = {
    "tools": "tool",
    "prompts": "prompt",
    "resources": "resource",
    "resourceTemplates": "resource",
    "skills": "resource",
}
"""For each key under which a result has a list, what the entries are."""

_READ_KEYS = frozenset(
    (
        *("result", "error", "params", "_meta", "inputRequests", "contents"),
        *("task", "tasks", "notifications", "taskIds", jsonrpc.RELATED_TASK),
        *KIND_OF_LIST,
    )
)
"""In a large reply, only the objects and lists under these keys are parsed. Other large values stay as bytes."""

_ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")


class ResponseHead(msgspec.Struct):
    """The status and headers of the backend's response."""

    start: AsgiMessage
    headers: dict[bytes, bytes]
    """For reading. Of a header that is repeated, it has the last."""
    is_json: bool
    is_event_stream: bool
    rewrite_event_id: Callable[[bytes], bytes] = bytes
    """If the response is an event stream, each event's id is passed through this."""

    @property
    def status(self) -> int:
        status: int = self.start["status"]
        return status

    def prevent_resuming(self) -> None:
        """A client resumes only a stream whose events have ids."""
        self.rewrite_event_id = lambda _event_id: b""

    def all_values(self, name: bytes) -> bytes:
        return b",".join(value for other, value in self.start["headers"] if other == name)

    def remove(self, name: bytes) -> None:
        self.headers.pop(name, None)
        self.start = {**self.start, "headers": [header for header in self.start["headers"] if header[0] != name]}

    def set(self, name: bytes, value: bytes) -> None:
        self.remove(name)
        self.headers[name] = value
        self.start["headers"].append((name, value))


class Reply(msgspec.Struct, eq=False):
    """One JSON body, or the data of one event: a JSON-RPC message, or a batch of them.

    It is parsed when a step first reads `messages`. Edits to those reach the client. If no step changes anything,
    the client gets the very bytes that the backend sent.
    """

    raw: bytes
    plain: PlainResponse | None = None
    """Set if the backend sent the usual result of a tool, and no step has parsed it."""
    status: int | None = None
    """Set it to change the HTTP status, if that has not gone out yet."""

    _messages: list[Message] | None = None
    _members: Sequence[Any] = ()
    """The JSON values of the messages, and any others that a batch has."""
    _is_batch: bool = False
    _unedited: bytes = b""
    """The fingerprint of `_members` as `raw` has them. Empty if nothing was parsed."""

    @classmethod
    def of(cls, message: Message) -> Self:
        """For a backend that has parsed or made the message, so that it need not be parsed again."""
        reply = cls(message.encode())
        if len(reply.raw) <= large_replies.LARGE:  # Otherwise it would be in memory twice.
            reply._messages = [message]
            reply._members = [message.fields]
            reply._unedited = _fingerprint(reply.raw)
        return reply

    def mentions(self, text: bytes) -> bool:
        """A quick look at the bytes, by which a step can spare most replies from being parsed.

        It is always True if the reply escapes ASCII letters, as a server could in order to get a list past the steps.
        """
        return self.raw.find(text) >= 0 or (self.raw.find(b"\\u00") >= 0 and bool(_ESCAPED_LETTER.search(self.raw)))

    @property
    def may_have_list(self) -> bool:
        return any(map(self.mentions, (b'"tools"', b'"prompts"', b'"resource', b'"skills"')))

    @property
    def messages(self) -> list[Message]:
        """Empty if the reply is not JSON. Raises InputError if it is too large to read."""
        if self._messages is None:
            self._messages = self._parse()
        self.plain = None  # The messages may now be edited.
        return self._messages

    @property
    def is_json(self) -> bool:
        return bool(self.messages or self._unedited)

    def _parse(self) -> list[Message]:
        try:
            value = load(self.raw)
        except InputError:
            raise
        except (ValueError, RecursionError):
            return []
        self._is_batch = isinstance(value, list)
        self._members = value if self._is_batch else [value]
        self._unedited = _fingerprint(jsontext.encode_message(value))
        return [Message.of(member) for member in self._members if isinstance(member, dict)]

    def remove(self, message: Message) -> None:
        """The client is not sent it. This is safe in a loop over `messages`."""
        self._messages = [other for other in self.messages if other is not message]
        self._members = [member for member in self._members if member is not message.fields]

    def replace(self, message: Message, by: Message) -> None:
        self._messages = [by if other is message else other for other in self.messages]
        self._members = [by.fields if member is message.fields else member for member in self._members]

    def encode(self) -> bytes | None:
        """The reply with all edits so far. None if every message has been removed."""
        if not self._unedited:
            return self.raw
        if not self._members:
            return None
        encoded = jsontext.encode_message(self._members if self._is_batch else self._members[0])
        return self.raw if _fingerprint(encoded) == self._unedited else encoded


def load(raw: bytes) -> Any:
    """Parse what an MCP server wrote. Raises InputError if it is too large, and else ValueError or RecursionError."""
    if large_replies.needs_outline(raw):
        return large_replies.load_outline(raw, _READ_KEYS)
    return jsontext.load_reply(raw)


def name_of_entry(kind: TargetKind, entry: Any) -> object:
    """The name or URI of an entry in a list. The server may have written anything there."""
    if not isinstance(entry, dict):
        return None
    if kind == "resource":
        return entry.get("uri") or entry.get("uriTemplate")
    return entry.get("name")


def _fingerprint(encoded: bytes) -> bytes:
    """Equal only for equal bytes, and never large."""
    return encoded if len(encoded) <= large_replies.LARGE else hashlib.sha256(encoded).digest()
