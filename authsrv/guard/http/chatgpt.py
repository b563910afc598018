"""ChatGPT does not sign in when a tool call gets 401 or 403. It does for a tool error that holds the challenge.

OpenAI's Apps SDK describes this under "Triggering authentication UI". Only the form of a refusal depends on who
is asking, so a client gains nothing by passing for ChatGPT.
"""

import re
from dataclasses import replace

from starlette.responses import Response

from authsrv.guard import refusals
from authsrv.guard.call.request import Request
from authsrv.guard.http import responses
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc, portal

# It has one document for all servers, and may have one for each. Codex's are on the same host.
_CLIENT_ID = re.compile(r"https://chatgpt\.com/oauth/(?!codex/)([\w-]+/)?client\.json(\?.*)?")
_USER_AGENT = re.compile(rb"openai-mcp/(?!.*codex)", re.IGNORECASE)


def is_caller(request: Request) -> bool:
    if request.is_anonymous:
        return _USER_AGENT.match(request.headers.get(b"user-agent", b"")[:200]) is not None
    # The portal reads a member's 403 itself, and gives the user a link.
    return _CLIENT_ID.fullmatch(request.caller.client_id) is not None and portal.HEADER not in request.headers


def challenge_as_tool_error(request: Request, refusal: Refusal, metadata_url: str) -> Response | None:
    """None if the refusal should go out as it would to any client."""
    call = request.sole_request
    if call is None or refusal.error not in (refusals.NO_TOKEN, "insufficient_scope") or not is_caller(request):
        return None
    reply = call.failure_reply(refusal.description)
    if reply.is_error:
        return None
    with_error_code = replace(refusal, error="insufficient_scope")  # It ignores a challenge that has none.
    challenge = responses.challenge(with_error_code, request.scope, request.options, metadata_url)
    reply.result["_meta"] = {jsonrpc.CHALLENGE_KEY: [challenge]}
    return responses.rpc_response([reply], is_batch=request.is_batch)
