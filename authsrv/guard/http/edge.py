"""What is checked before the steps run: the headers, the origin, the token, and the form of the body."""

import asyncio
import codecs

from starlette.responses import Response

from authsrv.guard import refusals
from authsrv.guard.call import anonymous_sessions
from authsrv.guard.call.anonymous_sessions import AnonymousSessions
from authsrv.guard.call.ownership import Seals
from authsrv.guard.call.request import ClientDisconnectedError, Request, TokenState
from authsrv.guard.http import anonymous, cors, inbound, memory
from authsrv.guard.http.dpop import ProofChecker
from authsrv.guard.issuer.client import ServerTooOldError, UnreachableError
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.tokens import VerifiedToken
from authsrv.guard.options import Options
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp import jsonrpc


class Edge:
    def __init__(self, link: IssuerLink, options: Options) -> None:
        self._link = link
        self._seals = Seals(options.seal_key, options.tokens.secret, options.tokens.resource)
        self._proofs = ProofChecker(options.tokens.resource, self._seals.key)
        self._anonymous_sessions = AnonymousSessions(link, self._seals)
        self.anonymous_gate = anonymous.AnonymousGate(link, self._anonymous_sessions)

    async def admit(self, request: Request) -> Response | None:
        """Fill in the request's caller and messages, or raise Refusal or RpcError.

        Returns a response if the guard itself should answer, as it does a CORS preflight.
        """
        _read_headers(request)
        if b"origin" in request.headers and (preflight := _check_origin(request)):
            return preflight

        if request.options.permissions.public_tools and anonymous.may_be_anonymous(request):
            return await self._admit_anonymous(request)

        # Before any look at the body, so that a client without a token always gets the 401.
        token = None
        if not request.options.require_dpop:  # The cache may hold bearer tokens from before DPoP was required.
            token = self._link.tokens.cached_bearer(request.headers.get(b"authorization", b""))
        if token is None:
            token = await self._verify_authorization(request)
        self._begin(request, token)
        await _read_body(request, request.options.max_body)
        _parse_body(request)
        sealed = request.headers.get(b"mcp-session-id")
        if sealed and sealed.endswith(anonymous_sessions.SUFFIX):
            plain = await self._anonymous_sessions.use_as(request.caller, request.token_state.owner, sealed)
            request.changed_headers[b"mcp-session-id"] = plain
            request.began_anonymously = True
        return None

    def _begin(self, request: Request, token: VerifiedToken) -> None:
        if token.guard_state is None:
            token.guard_state = TokenState(token, self._seals, self._anonymous_sessions)
        request.token = token
        request.token_state = token.guard_state
        request.caller = token.caller
        request.watched = self._link.watch(token)
        request.backend.admit(request)
        request.is_admitted = True

    async def _admit_anonymous(self, request: Request) -> Response | None:
        try:
            await self._link.tokens.catch_up()
            if self._link.tool_rules.has_rules is None:  # authsrv has never answered.
                raise UnreachableError
        except ServerTooOldError:
            raise refusals.server_too_old() from None
        except UnreachableError:
            raise refusals.unreachable() from None
        stand_in = self.anonymous_gate.enter(request)
        seconds_to_wait = self.anonymous_gate.count(request)
        max_body = anonymous.MAX_BODY if seconds_to_wait is None else anonymous.MAX_BODY_PAST_LIMIT
        try:
            self._begin(request, stand_in)
            async with asyncio.timeout(anonymous.BODY_WITHIN):
                await _read_body(request, min(request.options.max_body, max_body))
            _parse_body(request)
        except (Refusal, jsonrpc.RpcError, TimeoutError):  # Whatever else is wrong, it is not known to be public.
            raise refusals.no_token() from None
        return self.anonymous_gate.check(request, seconds_to_wait)

    async def _verify_authorization(self, request: Request) -> VerifiedToken:
        scheme, _, credentials = request.headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        unverified_token = credentials.strip()
        if scheme.lower() == "dpop":
            proof = self._proofs.verify(request.scope, request.headers, unverified_token)
            token = await self._verify_token(unverified_token, proof.jkt)
            self._proofs.spend(proof, token.caller, require_nonce=request.options.dpop_nonces)
            return token
        if scheme.lower() != "bearer":
            raise refusals.no_token()
        if request.options.require_dpop:
            raise refusals.bad_token(InputError("this server takes only tokens that are bound by DPoP"))
        return await self._verify_token(unverified_token, jkt=None)

    async def _verify_token(self, unverified_token: str, jkt: str | None) -> VerifiedToken:
        try:
            return await self._link.tokens.check(unverified_token, jkt)
        except InputError as error:
            raise refusals.bad_token(error) from None
        except ServerTooOldError:
            raise refusals.server_too_old() from None
        except UnreachableError:
            raise refusals.unreachable() from None


def _read_headers(request: Request) -> None:
    """Refuse a repeat of any header that a decision rests on: the backend might read the other copy."""
    # A copy, because uvicorn appends a chunked body's trailers to its own list, after these checks have run.
    sent = request.scope["headers"] = list(request.scope["headers"])
    request.headers = dict(sent)
    if len(request.headers) != len(sent):
        inbound.refuse_repeated_headers(sent)


def _check_origin(request: Request) -> Response | None:
    """Refuse a foreign page. Give an allowed one CORS headers, and answer its preflight."""
    origin = request.headers[b"origin"].decode("latin-1")
    if not cors.is_allowed(origin, request.options.origins, request.options.tokens.resource_url):
        raise refusals.foreign_origin(origin)
    request.send = cors.add_headers(request.send, request.headers[b"origin"])
    if request.scope["method"] == "OPTIONS" and b"access-control-request-method" in request.headers:
        return cors.preflight_response(request.headers)
    return None


async def _read_body(request: Request, limit: int) -> None:
    """Refuse a body that is larger than the limit, or than what is left of the caller's share of memory."""
    declared = request.headers.get(b"content-length", b"")
    # A body of under 1,000 bytes is as quickly read. Only 20 digits are converted, since int() raises on thousands.
    expected = int(declared[:20]) if len(declared) > 3 and declared.isdigit() else 0
    if expected > limit:
        raise refusals.body_too_large(limit)
    if expected > memory.UNCOUNTED:
        _reserve(request, 2 * expected)  # It will be held both as it was sent and parsed.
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
        if size > expected:
            _reserve(request, 2 * size)
    request.body = b"".join(parts)
    if size > memory.UNCOUNTED:
        _reserve(request, size + jsontext.memory_when_parsed(request.body))
    if not request.body and inbound.lost_body_to_upgrade(request.headers):
        raise refusals.body_lost_to_upgrade()


def _reserve(request: Request, size: int) -> None:
    request.memory = request.memory or memory.Reservation(request.caller.subject)
    # Whatever `max_body` allows can be sent while the caller holds nothing else.
    if not request.memory.try_to_resize(min(size, memory.HELD.limit // 2)):
        held = f"{memory.HELD.limit // 2**20} MiB of memory for requests and unread replies"
        raise refusals.share_used_up(request.caller, held, "Have the client send fewer large requests at once.")


def _parse_body(request: Request) -> None:
    """Refuse JSON-RPC that the backend could read differently from us, or that disagrees with the Mcp-* headers."""
    request.is_at_resource = request.scope["path"].rstrip("/") == request.options.tokens.resource_path
    must_be_rpc = request.is_at_resource and request.scope["method"] == "POST"
    value, request.messages = inbound.parse(request.body, request.headers, must_be_rpc)
    request.is_batch = type(value) is list
    for message in request.messages:
        request.methods.append(message.method)
    if request.messages and request.body[:3] == codecs.BOM_UTF8:  # pydantic's parser refuses a byte-order mark.
        request.encode_body_again()
    if b"mcp-name" in request.headers and not jsonrpc.METHODS.issuperset(request.methods):
        _check_routing_name(request)


def _check_routing_name(request: Request) -> None:
    """A custom method's Mcp-Name may mirror any parameter, but must not hide or feign a name that has scopes."""
    routed = jsonrpc.decode_header(request.headers[b"mcp-name"])
    for message in request.messages:
        if message.method in jsonrpc.METHODS:
            continue
        named = [message.params[key] for key in ("name", "uri") if key in message.params]
        if named[:1] != [routed] and any(map(request.options.permissions.lists, [routed, *named])):
            description = "The mcp-name header does not match the body."
            raise jsonrpc.RpcError(jsonrpc.HEADER_MISMATCH, description, request_id=message.id)
