"""Recognising the usual result of a tool, without parsing its content."""

from typing import Literal

import msgspec

from authsrv.protocol.mcp import jsonrpc

_ABSENT = msgspec.Raw()


class _PlainMeta(msgspec.Struct, gc=False):
    related_task: None = msgspec.field(default=None, name=jsonrpc.RELATED_TASK)


class _PlainResult(msgspec.Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    content: msgspec.Raw = _ABSENT
    structured_content: msgspec.Raw = _ABSENT
    is_error: bool | None = None
    result_type: Literal["complete"] = "complete"
    meta: _PlainMeta | None = msgspec.field(default=None, name="_meta")


class PlainResponse(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The usual result of a tool. It has no list, no task, no caching hint and no request for input."""

    id: str | int
    result: _PlainResult
    jsonrpc: str = ""


_PLAIN_RESPONSE = msgspec.json.Decoder(PlainResponse)


def as_plain_response(raw: bytes) -> PlainResponse | None:
    """None for any other reply, and for one that is not strict JSON."""
    try:
        return _PLAIN_RESPONSE.decode(raw)
    except (ValueError, RecursionError):
        return None
