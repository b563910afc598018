"""Refusing a call in JSON-RPC, so that the model is told why. There is no challenge, as no other token would help."""

from dataclasses import dataclass

from authsrv.guard.call.request import Request
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.message import Message

_BATCH_NOT_RUN = "This request was not run, because a call in its batch was refused. Send it again by itself."


@dataclass(eq=False, kw_only=True)
class CallRefusal(Refusal):
    replies: list[Message]


def refusal_of(request: Request, errors: dict[Message, str]) -> CallRefusal:
    """For a step to raise. `errors` has the text from `OpenCall.refuse` for each message that is refused."""
    request.end_calls("refused", "batch")
    replies = []
    for message in request.awaiting_reply:
        if message in errors:
            replies.append(message.failure_reply(errors[message], jsonrpc.INVALID_PARAMS))
        else:
            replies.append(message.error_reply(_BATCH_NOT_RUN, jsonrpc.INVALID_REQUEST))
    description = next(iter(errors.values()))
    remedy = "`authsrv tool test` explains it."
    return CallRefusal("access_denied", description, reason="tool refused", remedy=remedy, replies=replies)


def in_json_rpc(request: Request, refusal: Refusal) -> Refusal:
    """The same refusal as a reply to each JSON-RPC request. Clients show those, and hide the body of an HTTP error."""
    if not request.awaiting_reply:
        return refusal
    replies = [message.failure_reply(refusal.description) for message in request.awaiting_reply]
    return CallRefusal(**vars(refusal), replies=replies)
