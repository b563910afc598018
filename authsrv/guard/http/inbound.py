"""Reading a request's headers and body so that the app cannot read them another way."""

import re
from collections import Counter
from typing import Any

from authsrv.protocol.errors import malformed
from authsrv.protocol.mcp import jsonrpc, parsing
from authsrv.protocol.mcp.jsonrpc import INVALID_REQUEST, RpcError
from authsrv.protocol.mcp.message import Message

Headers = dict[bytes, bytes]

_NEVER_REPEATED = (b"authorization", b"dpop", b"origin", b"content-type", b"content-encoding", b"last-event-id")
_UTF8_JSON = re.compile(rb'application/json\s*(;\s*charset\s*=\s*"?utf-?8"?\s*)?;?', re.IGNORECASE)
_OTHER_CHARSET = re.compile(rb'charset\s*=\s*"?+(?!utf-?8)')
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # White space, and what any Unicode encoding may start with.


def refuse_repeated_headers(sent: list[tuple[bytes, bytes]]) -> None:
    """Raise if a header that may be sent only once is repeated."""
    counts = Counter(name for name, _ in sent)
    repeated = [name for name, count in counts.items() if count > 1]
    for name in repeated:
        description = f"The {name.decode('latin-1')} header was sent more than once."
        if name.startswith(b"mcp-"):
            raise RpcError(jsonrpc.HEADER_MISMATCH, description)
        if name.startswith(_NEVER_REPEATED):
            raise malformed(description)


def lost_body_to_upgrade(headers: Headers) -> bool:
    """For a request that came with no body: whether it had one, and the HTTP server dropped it at an offer of h2c."""
    declares_a_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
    return declares_a_body and b"h2c" in headers.get(b"upgrade", b"").lower()


def parse(body: bytes, headers: Headers, must_be_rpc: bool) -> tuple[Any, list[Message]]:
    """Return the body's JSON value and the JSON-RPC messages in it, or (None, []) if the body is something else.

    Any path might lead to the MCP app. So even without `must_be_rpc`, only what cannot be JSON-RPC goes unchecked.
    """
    if not body and not must_be_rpc:
        return None, []
    if b"content-encoding" in headers and headers[b"content-encoding"].lower() != b"identity":
        raise RpcError(INVALID_REQUEST, "A compressed body cannot be checked; send it without Content-Encoding.", 415)
    content_type = headers.get(b"content-type", b"")
    is_utf8_json = content_type == b"application/json" or _UTF8_JSON.fullmatch(content_type)
    if not is_utf8_json and (must_be_rpc or _is_json_in_other_charset(content_type.lower())):
        raise RpcError(INVALID_REQUEST, "The Content-Type must be application/json, in UTF-8.", 415)
    if not must_be_rpc and not body.lstrip(_BEFORE_JSON).startswith((b"{", b"[")):
        return None, []
    value = parsing.load(body)
    if not must_be_rpc and not parsing.resembles_rpc(value):
        return None, []
    return value, parsing.messages(value, headers)


def _is_json_in_other_charset(content_type: bytes) -> bool:
    return b"json" in content_type and _OTHER_CHARSET.search(content_type) is not None
