"""The checks that a request must pass to reach the app. CHECKS, at the end of the file, gives their order.

A check returns None to let the request go on. It raises Refusal or RpcError to refuse it, or returns a Response to
answer in the app's place. A check that must wait for something is `async def`.
"""

import codecs
from collections.abc import Awaitable, Callable

from starlette.responses import Response

from authsrv.guard import refusals
from authsrv.guard.call.request import ClientDisconnectedError, GuardState, Request, TokenState
from authsrv.guard.http import cors, inbound
from authsrv.guard.issuer.client import ServerTooOldError, UnreachableError
from authsrv.guard.issuer.tokens import VerifiedToken
from authsrv.guard.permissions import UnlistedError
from authsrv.guard.steps import approval as approval_check
from authsrv.guard.steps import callbacks
from authsrv.guard.steps import rules as tool_checks
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.oauth import scopes

Check = Callable[[Request, GuardState], Response | Awaitable[Response | None] | None]


def read_headers(request: Request, state: GuardState) -> None:
    """Refuse a repeat of any header that a decision rests on: the app might read the other copy."""
    # A copy, because uvicorn appends a chunked body's trailers to its own list, after these checks have run.
    sent = request.scope["headers"] = list(request.scope["headers"])
    request.headers = dict(sent)
    if len(request.headers) != len(sent):
        inbound.refuse_repeated_headers(sent)


def check_origin(request: Request, state: GuardState) -> Response | None:
    """Refuse a foreign page. Give an allowed one CORS headers, and answer its preflight, which never has a token."""
    if b"origin" not in request.headers:
        return None
    origin = request.headers[b"origin"].decode("latin-1")
    if not cors.is_allowed(origin, request.options.origins, request.options.tokens.resource_url):
        raise refusals.foreign_origin(origin)
    request.send = cors.add_headers(request.send, request.headers[b"origin"])
    if request.scope["method"] == "OPTIONS" and b"access-control-request-method" in request.headers:
        return cors.preflight_response(request.headers)
    return None


async def authenticate(request: Request, state: GuardState) -> None:
    """Require a valid access token."""
    token = None
    if not request.options.require_dpop:  # The cache may hold bearer tokens from before DPoP was required.
        token = state.link.tokens.cached_bearer(request.headers.get(b"authorization", b""))
    if token is None:
        token = await _verify_authorization(request, state)
    if token.guard_state is None:
        token.guard_state = TokenState(token, state.seals)
    request.token = token
    request.token_state = token.guard_state


async def _verify_authorization(request: Request, state: GuardState) -> VerifiedToken:
    scheme, _, credentials = request.headers.get(b"authorization", b"").decode("latin-1").partition(" ")
    unverified_token = credentials.strip()
    if scheme.lower() == "dpop":
        proof = state.proofs.verify(request.scope, request.headers, unverified_token)
        token = await _verify_token(state, unverified_token, proof.jkt)
        state.proofs.spend(proof, token.caller.subject, require_nonce=request.options.dpop_nonces)
        return token
    if scheme.lower() != "bearer":
        raise refusals.no_token()
    if request.options.require_dpop:
        raise refusals.bad_token(InputError("this server takes only tokens that are bound by DPoP"))
    return await _verify_token(state, unverified_token, jkt=None)


async def _verify_token(state: GuardState, unverified_token: str, jkt: str | None) -> VerifiedToken:
    try:
        return await state.link.tokens.check(unverified_token, jkt)
    except InputError as error:
        raise refusals.bad_token(error) from None
    except ServerTooOldError:
        raise refusals.server_too_old() from None
    except UnreachableError:
        raise refusals.unreachable() from None


def watch_token(request: Request, state: GuardState) -> None:
    """From here on, the request is cancelled if its token ends. A call that reaches the app is given more time."""
    request.watched = state.link.watch(request.token)


async def read_body(request: Request, state: GuardState) -> None:
    """Refuse a body that is larger than `max_body`."""
    limit = request.options.max_body
    declared = request.headers.get(b"content-length", b"")
    # A body of under 1,000 bytes is as quickly read. Only 20 digits are converted, since int() raises on thousands.
    if len(declared) > 3 and declared.isdigit() and int(declared[:20]) > limit:
        raise refusals.body_too_large(limit)
    parts = []
    size = 0
    while True:
        message = await request.receive()
        if message["type"] != "http.request":
            raise ClientDisconnectedError
        part = message.get("body", b"")
        size += len(part)
        if size > limit:
            raise refusals.body_too_large(limit)
        parts.append(part)
        if not message.get("more_body"):
            break
    request.body = b"".join(parts)
    if not request.body and inbound.lost_body_to_upgrade(request.headers):
        raise refusals.body_lost_to_upgrade()


def parse_body(request: Request, state: GuardState) -> None:
    """Refuse JSON-RPC that the app could read differently from us, or that disagrees with the Mcp-* headers."""
    request.is_at_resource = request.scope["path"].rstrip("/") == request.options.tokens.resource_path
    must_be_rpc = request.is_at_resource and request.scope["method"] == "POST"
    request.json, request.messages = inbound.parse(request.body, request.headers, must_be_rpc)
    if request.messages and request.body[:3] == codecs.BOM_UTF8:  # pydantic's parser refuses a byte-order mark.
        request.encode_body_again()


def check_routing_name(request: Request, state: GuardState) -> None:
    """A custom method's Mcp-Name may mirror any parameter, but must not hide or feign a name that has scopes."""
    if b"mcp-name" not in request.headers:
        return
    for message in request.messages:
        if message["method"] in jsonrpc.METHODS:
            continue
        routed = jsonrpc.decode_header(request.headers[b"mcp-name"])
        params = jsonrpc.object_at(message, "params")
        named = [params[key] for key in ("name", "uri") if key in params]
        if named[:1] != [routed] and any(map(request.options.permissions.lists, [routed, *named])):
            description = "The mcp-name header does not match the body."
            raise jsonrpc.RpcError(jsonrpc.HEADER_MISMATCH, description, request_id=jsonrpc.request_id(message))


def check_scopes(request: Request, state: GuardState) -> None:
    """Require the base scopes, and those of every message in a batch."""
    permissions = request.options.permissions
    caller = request.token.caller
    needed = list(permissions.base_scopes)
    try:
        for message in request.messages:
            needed += permissions.needed(message)
    except UnlistedError as error:
        raise refusals.unlisted(caller, str(error)) from None
    if request.token.scopes.issuperset(needed):
        return
    # Before MCP 2026-07-28, a client asks for just what the challenge names, and would lose the scopes that it holds.
    keep = [] if jsonrpc.is_stateless(request.headers) else scopes.split(caller.claims.get("scope"))
    raise refusals.missing_scope(caller, needed, keep)


def take_elicitation_answers(request: Request, state: GuardState) -> None:
    """Take the answers to the guard's own elicitations out of the message, since the app never asked for them."""
    if state.elicitations:
        request.elicitation_state = state.elicitations.begin(request.token.caller, request.headers, request.messages)
        if request.elicitation_state.answers:
            request.encode_body_again()


def unseal_ids(request: Request, state: GuardState) -> None:
    """Refuse a session, event or task id of another user or client. The app gets the ids without their seals."""
    owner = request.token_state.owner
    if session_id := request.headers.get(b"mcp-session-id"):
        request.changed_headers[b"mcp-session-id"] = owner.unseal_session_id(session_id)
    if event_id := request.headers.get(b"last-event-id"):
        request.changed_headers[b"last-event-id"] = owner.unseal_event_id(event_id)
    # In JSON, any other spelling of the key "taskId" has a \u escape in it.
    if request.body.find(b"taskId") >= 0 or request.body.find(b"\\u") >= 0:
        _unseal_task_ids(request)


def _unseal_task_ids(request: Request) -> None:
    sealed_id = jsonrpc.object_at(request.messages[0], "params").get("taskId") if request.messages else None
    routed = jsonrpc.decode_header(request.headers.get(b"mcp-name", b""))
    names_the_task = bool(routed) and routed == sealed_id
    changed = [message for message in request.messages if request.token_state.owner.unseal_tasks(message)]
    if not changed:
        return
    request.encode_body_again()
    if names_the_task:
        request.changed_headers[b"mcp-name"] = jsonrpc.encode_header(request.messages[0]["params"]["taskId"])


CHECKS: list[Check] = [
    read_headers,
    check_origin,
    authenticate,  # Before any look at the body, so that a client without a token always gets the 401.
    watch_token,
    read_body,
    parse_body,
    check_routing_name,
    tool_checks.check_tool_rules,  # Before the scopes, so that a forbidden tool never causes a step-up.
    callbacks.check_callbacks,
    check_scopes,
    take_elicitation_answers,
    unseal_ids,
    tool_checks.check_call_limits,  # Late, so that a call which another check refuses does not count.
    approval_check.check_approval,  # Last, so that no approval is asked for, or spent, on a call that is refused.
]
