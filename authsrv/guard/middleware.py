"""The guard itself: plain ASGI, in front of every path and method."""

import asyncio
import sys
from typing import Literal

from starlette.authentication import AuthCredentials
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv.guard import config, context, elicitation, inbound, refusals, resource_metadata
from authsrv.guard.config import Names, ScopeMap
from authsrv.guard.dpop import Proofs
from authsrv.guard.inbound import Headers
from authsrv.guard.issuer import UnreachableError, log
from authsrv.guard.outbound import Reply
from authsrv.guard.ownership import Owner, Seals
from authsrv.guard.permissions import Permissions, UnlistedError
from authsrv.guard.reporter import Reporter
from authsrv.guard.tokens import Tokens, Verified
from authsrv.protocol import jsonrpc, text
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
        require_dpop: bool = False,
        dpop_nonces: bool = False,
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
            self._tools_to_find = list(config.scope_map("tools", tools))
            self.site = resource_metadata.Site(
                self.tokens,
                self._permissions.base,
                origins,
                config.flag("mirror_metadata", mirror_metadata),
                config.flag("require_dpop", require_dpop),
            )
            self._public = config.public_paths(public, self.site.path)
            self._hide = self._permissions if config.flag("filter_lists", filter_lists) else None
            self.reporter = Reporter(self.tokens.issuer)
            self._clients = elicitation.Clients() if self.tokens.issuer.secret else None
            self._seals = Seals(seal_key, self.tokens.issuer.secret, self.tokens.resource)
            self._proofs = Proofs(self.tokens.resource, self._seals.key, config.flag("dpop_nonces", dpop_nonces))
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
        try:
            headers = inbound.headers_of(scope)
            if b"origin" in headers:
                send = self.site.admit_origin(headers[b"origin"], send)
                if scope["method"] == "OPTIONS" and b"access-control-request-method" in headers:
                    return await resource_metadata.preflight(headers)(scope, receive, send)
            # The 401 comes before any look at the body.
            authorization = headers.get(b"authorization", b"")
            verified = self.tokens.recall(authorization) or await self._authenticate(scope, headers)
        except (Refusal, RpcError) as error:
            return await self._refuse(error, scope, receive, send)
        await self._serve(verified, headers, scope, receive, send)

    async def aclose(self) -> None:
        """Stop following the issuer. The lifespan's shutdown does this."""
        await self.reporter.sending.stop()
        await self.tokens.close()

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def closing(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                await self.aclose()
            await send(message)

        self.reporter.say_hello()
        await self.app(scope, receive, closing)

    async def _refuse(self, error: Refusal | RpcError, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(error, RpcError):
            return await resource_metadata.json_response(error.reply(), error.status)(scope, receive, send)
        self.reporter.refused(error)
        await self.site.refuse(scope, error)(scope, receive, send)

    async def _authenticate(self, scope: Scope, headers: Headers) -> Verified:
        scheme, _, token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        if scheme.lower() not in ("bearer", "dpop"):
            raise refusals.no_token()
        proof = self._proofs.read(scope, headers, token.strip()) if scheme.lower() == "dpop" else None
        try:
            if proof is None and self.site.requires_dpop:
                raise InputError("this server takes only tokens that are bound by DPoP")
            verified = await self.tokens.check(token.strip(), proof.jkt if proof else None)
        except InputError as error:
            raise refusals.bad_token(error) from None
        except UnreachableError:
            raise refusals.unreachable() from None
        if proof:
            self._proofs.spend(proof)
        return verified

    async def _serve(self, verified: Verified, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        """From here on, the request is cancelled as soon as its token stops counting."""
        if verified.owner is None:
            self._prepare(verified)
        reply, task, watched = Reply(send, verified, self._hide), asyncio.current_task(), self.tokens.open
        watched[task] = verified
        refusal: Refusal | RpcError | None = None
        try:
            body = await inbound.read_body(receive, headers, self._max_body)
            try:
                inner, body = self._check(verified, headers, scope, body, reply)
            except (Refusal, RpcError) as error:
                refusal = error
            else:
                await self._call_app(verified, inner, body, receive, reply)
        except inbound.TooLargeError as error:
            refusal = error
        except inbound.ClientLeftError:
            return
        except asyncio.CancelledError:
            if task is None or task in watched or task.uncancel():  # Someone else's cancellation.
                raise
            fault = self.tokens.fault(verified)
            refusal = refusals.bad_token(InputError(fault)) if fault else refusals.unreachable()
        except Exception:
            if not reply.failed:  # Else it is the reply's own, perhaps wrapped by the app's task group.
                raise
        finally:
            watched.pop(task, None)
        if refusal or reply.failed:
            if reply.start is None:
                await self._refuse(refusal or refusals.unreadable_reply(), scope, receive, send)
            elif reply.is_stream and not reply.ended:
                await send({"type": "http.response.body"})

    def _prepare(self, verified: Verified) -> None:
        """What every request under this token shares."""
        who, sdk = verified.caller, context.sdk()
        user = sdk.user_class(sdk.token(verified.token, who)) if sdk else who
        verified.owner, verified.sdk_variable = Owner(self._seals, who), sdk and sdk.variable
        verified.for_scope = {context.SCOPE_KEY: who, "user": user, "auth": AuthCredentials(who.scopes)}

    def _check(
        self, verified: Verified, headers: Headers, scope: Scope, body: bytes, reply: Reply
    ) -> tuple[Scope, bytes]:
        """Decide on the body, and return the scope and body that the app is to see."""
        at_resource = scope["path"].rstrip("/") == self.site.path
        value, messages = inbound.parse(body, headers, at_resource and scope["method"] == "POST")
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
        inner = {**scope, **verified.for_scope}
        if self._clients:
            reply.request = inner[elicitation.SCOPE_KEY] = self._clients.request(verified.caller, headers, messages)
            reply.onward = self._clients.listen(verified.caller, messages, reply.onward)
        edited = reply.request is not None and bool(reply.request.answers)
        inner["headers"], body = inbound.unseal(
            verified.owner, scope["headers"], headers, body, value, messages, edited
        )
        reply.is_rpc, reply.follow_redirect_from = bool(messages), scope["path"] if at_resource else None
        listing = self._tools_to_find and messages and messages[0].get("method") == "tools/list"
        if listing and not jsonrpc.at(messages[0], "params").get("cursor"):
            reply.on_tools = self._warn_of_missing_tools
        if verified.unreported and messages and messages[0].get("method") == "tools/call":
            verified.unreported = False
            self.reporter.tool_called(verified.caller.claims.get("gid"), messages[0]["params"]["name"])
        return inner, body

    def _warn_of_missing_tools(self, listed: list[object]) -> None:
        """A slip in tools= would otherwise leave the real tool without its scope, and nobody the wiser."""
        names, self._tools_to_find = self._tools_to_find, []
        for name in (name for name in names if name not in listed):
            hint = text.did_you_mean(name, [one for one in listed if isinstance(one, str)])
            log.warning("tools= names %r, which the server does not list.%s", name, hint)

    async def _call_app(self, verified: Verified, scope: Scope, body: bytes, receive: Receive, reply: Reply) -> None:
        unread = [{"type": "http.request", "body": body, "more_body": False}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        ours = context.current.set(verified.caller)
        asking = reply.request and elicitation.current.set(reply.request)
        theirs = verified.sdk_variable and verified.sdk_variable.set(scope["user"])
        try:
            await self.app(dict(scope), replay, reply.send)
            if other := reply.redirected_to:
                # Routers redirect /mcp to /mcp/ or back, and clients then drop the token. So it is followed here.
                reply.redirected_to = reply.follow_redirect_from = None
                unread[:] = [{"type": "http.request", "body": body, "more_body": False}]
                await self.app({**scope, "path": other, "raw_path": other.encode()}, replay, reply.send)
        finally:
            context.current.reset(ours)
            if asking:
                elicitation.current.reset(asking)
            if theirs:
                verified.sdk_variable.reset(theirs)
        if reply.start and reply.start["status"] == 421 and not self._warned_of_421:
            self._warned_of_421 = True
            log.error(_MEND_421)
