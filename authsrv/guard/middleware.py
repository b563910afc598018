"""The guard itself: plain ASGI, in front of every path and method."""

import asyncio
import sys
from typing import Literal

from starlette.authentication import AuthCredentials
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv.guard import config, context, inbound, refusals, site
from authsrv.guard.config import Names, ScopeMap
from authsrv.guard.issuer import UnreachableError, log
from authsrv.guard.outbound import Reply
from authsrv.guard.ownership import Owner, Seals
from authsrv.guard.permissions import Permissions, UnlistedError
from authsrv.guard.tokens import Tokens, Verified
from authsrv.protocol import jsonrpc
from authsrv.protocol import scopes as scope_names
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.jsonrpc import RpcError

_MEND_421 = (
    "The MCP app answered 421: the SDK accepts only localhost as Host until told otherwise. The guard checks Origin "
    "and tokens, so pass transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False)."
)


class Guard:
    """Lets only callers with a valid token and the right scopes reach `app`. docs/guard.md explains each option."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        issuer: str,
        resource: str,
        scopes: Names = (),
        tools: ScopeMap | None = None,
        prompts: ScopeMap | None = None,
        resources: ScopeMap | None = None,
        methods: ScopeMap | None = None,
        implies: ScopeMap | None = None,
        unlisted: Literal["allow", "deny"] = "allow",
        filter_lists: bool = False,
        origins: Names | None = None,
        public: Names = (),
        max_body: int = 16 * 2**20,
        secret: str | None = None,
        seal_key: str | bytes | None = None,
        introspect: bool = False,
        on_outage: Literal["continue", "refuse"] = "continue",
        mirror_metadata: bool = False,
        connect_to: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        self.app = app
        self._mistake: InputError | None = None
        self._warned_of_421 = False
        try:
            self.tokens = Tokens(
                issuer=issuer,
                resource=resource,
                implies=implies,
                secret=secret,
                introspect=introspect,
                on_outage=on_outage,
                connect_to=connect_to,
                ca_file=ca_file,
            )
            self._permissions = Permissions(scopes, tools, prompts, resources, methods, unlisted)
            self.site = site.Site(
                self.tokens, self._permissions.base, origins, config.flag("mirror_metadata", mirror_metadata)
            )
            self._public = config.public_paths(public, self.site.path)
            self._hide = self._permissions if config.flag("filter_lists", filter_lists) else None
            self._seals = Seals(seal_key, self.tokens.issuer.secret, self.tokens.resource)
            if type(max_body) is not int or max_body < 1:
                raise InputError("max_body must be a number of bytes, such as 16 * 2**20")
            self._max_body = max_body
        except InputError as error:
            # With add_middleware we are built during the lifespan, where servers take an exception to mean that the app
            # has no lifespan, and carry on. Failing the start-up properly is what stops them.
            if sys._getframe(1).f_code.co_name != "build_middleware_stack":
                raise
            self._mistake = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._mistake:
            if scope["type"] == "lifespan":
                await send({"type": "lifespan.startup.failed", "message": f"Guard: {self._mistake}"})
            raise self._mistake
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        # As it was sent: a path that merely decodes to a public one is not public.
        if self._public and (scope.get("raw_path") or scope["path"].encode()) in self._public:
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close", "code": 1008})
        if scope["path"] in self.site.metadata_paths:
            return await (await self.site.metadata(scope))(scope, receive, send)
        await self._guard(scope, receive, send)

    async def aclose(self) -> None:
        """Stop following the issuer. The lifespan's shutdown does this."""
        await self.tokens.close()

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def closing(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                await self.aclose()
            await send(message)

        await self.app(scope, receive, closing)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = inbound.headers_of(scope)
            if origin := headers.get(b"origin"):
                send = self.site.admit_origin(origin, send)
                if scope["method"] == "OPTIONS" and b"access-control-request-method" in headers:
                    return await site.preflight(headers)(scope, receive, send)
            # The 401 comes before any look at the body.
            verified = await self._authenticate(headers.get(b"authorization", b""))
            body = await inbound.read_body(receive, headers, self._max_body)
            is_endpoint = scope["method"] == "POST" and scope["path"].rstrip("/") == self.site.path
            value, messages = inbound.parse(body, headers, is_endpoint=is_endpoint)
            self._authorize(verified, headers, messages)
            owner = verified.owner = verified.owner or Owner(self._seals, verified.caller)
            replaced, body = inbound.unseal(owner, headers, body, value, messages)
        except Refusal as refusal:
            return await self.site.refuse(scope, refusal)(scope, receive, send)
        except RpcError as error:
            return await site.json_response(error.reply(), error.status)(scope, receive, send)
        except inbound.ClientLeftError:
            return
        inner = dict(scope)
        if replaced:
            inner["headers"] = [
                *(header for header in scope["headers"] if header[0] not in replaced),
                *replaced.items(),
            ]
        reply = Reply(send, owner, bool(messages), self._hide, verified.held)
        if cut_short := await self._serve(verified, inner, body, receive, reply):
            if reply.start is None:
                await self.site.refuse(scope, cut_short)(scope, receive, send)
            elif reply.is_stream and not reply.ended:
                await send({"type": "http.response.body"})

    async def _authenticate(self, authorization: bytes) -> Verified:
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() != b"bearer":
            raise refusals.no_token()
        try:
            return await self.tokens.check(token.strip().decode("latin-1"))
        except InputError as error:
            raise refusals.bad_token(error) from None
        except UnreachableError:
            raise refusals.unreachable() from None

    def _authorize(self, verified: Verified, headers: inbound.Headers, messages: list[jsonrpc.Message]) -> None:
        # Again, because the body may have taken any time to arrive.
        if fault := self.tokens.fault(verified):
            raise refusals.bad_token(InputError(fault))
        needed = self._permissions.base
        try:
            for message in messages:
                needed = needed + self._permissions.needed(message)
        except UnlistedError as error:
            raise refusals.unlisted(verified.caller, str(error)) from None
        if not verified.held.issuperset(needed):
            # Before 2026-07-28 a client asks for just what the challenge names, and would lose what it holds.
            held = [] if jsonrpc.is_stateless(headers) else scope_names.split(verified.caller.claims.get("scope"))
            raise refusals.missing_scope(verified.caller, needed, held)

    async def _serve(
        self, verified: Verified, scope: Scope, body: bytes, receive: Receive, reply: Reply
    ) -> Refusal | None:
        """Run the app as the caller. Returns the reason if that was cut short."""
        who, sdk = verified.caller, context.sdk()
        if sdk and verified.sdk_user is None:
            verified.sdk_user = sdk.user_class(sdk.token(verified.token, who))
        scope[context.SCOPE_KEY], scope["user"], scope["auth"] = (
            who,
            verified.sdk_user or who,
            AuthCredentials(who.scopes),
        )
        ours = context.current.set(who)
        theirs = sdk.variable.set(verified.sdk_user) if sdk else None
        watched = asyncio.timeout(None)
        try:
            async with watched:
                self.tokens.open[watched] = verified
                self.tokens.keep_watching()
                await self._call_app(scope, body, receive, reply)
        except TimeoutError:
            if not watched.expired():
                raise
        except Exception:
            if not reply.failed:  # Else it is our own, perhaps wrapped by the app's task group.
                raise
        finally:
            self.tokens.open.pop(watched, None)
            context.current.reset(ours)
            if sdk and theirs:
                sdk.variable.reset(theirs)
        if watched.expired():
            fault = self.tokens.fault(verified)
            return refusals.bad_token(InputError(fault)) if fault else refusals.unreachable()
        return refusals.unreadable_reply() if reply.failed else None

    async def _call_app(self, scope: Scope, body: bytes, receive: Receive, reply: Reply) -> None:
        """Routers redirect /mcp to /mcp/ or back, and clients then drop the token. Follow that redirect here."""
        path, pristine = scope["path"], dict(scope)
        if path.rstrip("/") == self.site.path:
            reply.swallow_redirect_to = path[:-1] if path.endswith("/") else f"{path}/"
        await self.app(scope, _replaying(body, receive), reply)
        if reply.swallowing:
            other, reply.swallow_redirect_to, reply.swallowing = reply.swallow_redirect_to, "", False
            await self.app(pristine | {"path": other, "raw_path": other.encode()}, _replaying(body, receive), reply)
        if reply.start and reply.start["status"] == 421 and not self._warned_of_421:
            self._warned_of_421 = True
            log.error(_MEND_421)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
