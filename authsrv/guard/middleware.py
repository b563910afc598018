"""The guard itself: plain ASGI, in front of every path and method."""

from collections.abc import Iterable

from starlette.authentication import AuthCredentials
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv.guard import context, site
from authsrv.guard.issuer import Issuer, UnreachableError, log
from authsrv.guard.tokens import Tokens, Verified
from authsrv.protocol import scopes as scope_names
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError, Refusal, malformed

_SINGLE = frozenset((b"authorization", b"origin"))


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        *,
        issuer: str,
        resource: str,
        scopes: Iterable[str] = (),
        origins: Iterable[str] | None = None,
        public: Iterable[str] = (),
        ca_file: str | None = None,
    ) -> None:
        issuer, resource = urls.parse_issuer(issuer), resource.strip()
        self.app = app
        self._scopes = [
            scope_names.check_name(name) for name in (scopes.split() if isinstance(scopes, str) else scopes)
        ]
        self._public = {path.encode() for path in public}
        self.site = site.Site(issuer, resource, self._scopes, origins)
        self.tokens = Tokens(Issuer(issuer, ca_file), issuer, resource)
        self._warned_of_421 = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        # As it was sent: a path that merely decodes to a public one is not public.
        if (scope.get("raw_path") or scope["path"].encode()) in self._public:
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close", "code": 1008})
        if scope["path"] in self.site.metadata_paths:
            return await self.site.metadata(scope["method"])(scope, receive, send)
        try:
            headers = _headers(scope)
            if origin := headers.get(b"origin"):
                send = self._admit_origin(origin, send)
                if scope["method"] == "OPTIONS" and b"access-control-request-method" in headers:
                    asked = headers.get(b"access-control-request-headers", b"").decode("latin-1")
                    return await site.preflight(asked)(scope, receive, send)
            verified = await self._authenticate(headers.get(b"authorization", b""))
        except Refusal as refusal:
            return await self.site.refuse(scope, refusal)(scope, receive, send)
        await self._serve(verified, scope, receive, send)

    async def aclose(self) -> None:
        """Close the connection to the issuer. The lifespan's shutdown does this."""
        await self.tokens.close()

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def closing(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                await self.aclose()
            await send(message)

        await self.app(scope, receive, closing)

    def _admit_origin(self, origin: bytes, send: Send) -> Send:
        if not self.site.allows(origin.decode("latin-1")):
            raise Refusal(
                "access_denied",
                "Pages on this origin may not call this server.",
                reason="foreign origin",
                remedy="List the origin in the guard's origins=.",
                sent=origin.decode("latin-1"),
                status=403,
            )

        async def with_cors(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": site.with_cors(message.get("headers", ()), origin)}
            await send(message)

        return with_cors

    async def _authenticate(self, authorization: bytes) -> Verified:
        scheme, _, token = authorization.decode("latin-1").partition(" ")
        if scheme.lower() != "bearer":
            raise Refusal("unauthorized", "Sign in to use this server.", reason="no token", remedy="", status=401)
        try:
            verified = await self.tokens.check(token.strip())
        except InputError as error:
            description = f"The token was refused: {error}."
            raise Refusal("invalid_token", description, reason="bad token", remedy="", status=401) from None
        except UnreachableError:
            raise Refusal(
                "temporarily_unavailable",
                "The token cannot be checked, because the authorization server is unreachable.",
                reason="issuer unreachable",
                remedy="",
                status=503,
                retry_after=2,
            ) from None
        if not verified.held.issuperset(self._scopes):
            description = f"This needs the scopes {' '.join(self._scopes)}."
            raise Refusal("insufficient_scope", description, reason="missing scope", remedy="", status=403)
        return verified

    async def _serve(self, verified: Verified, scope: Scope, receive: Receive, send: Send) -> None:
        who, sdk = verified.caller, context.sdk()
        if sdk and verified.sdk_user is None:
            verified.sdk_user = sdk.user_class(sdk.token(verified.token, who))
        scope = {**scope, context.SCOPE_KEY: who, "user": verified.sdk_user or who, "auth": AuthCredentials(who.scopes)}
        ours = context.current.set(who)
        theirs = sdk.variable.set(verified.sdk_user) if sdk else None
        try:
            await self._call_app(scope, receive, send)
        finally:
            context.current.reset(ours)
            if sdk and theirs:
                sdk.variable.reset(theirs)

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Routers redirect /mcp to /mcp/ or back, and clients then drop the token. Follow that redirect here."""
        path, redirected = scope["path"], False
        other = path[:-1] if path.endswith("/") else f"{path}/"

        async def watch(message: Message) -> None:
            nonlocal redirected
            if message["type"] == "http.response.start":
                if message["status"] == 421 and not self._warned_of_421:
                    self._warned_of_421 = True
                    log.error(_MEND_421)
                elif message["status"] in (307, 308) and path.rstrip("/") == self.site.path:
                    location = dict(message["headers"]).get(b"location", b"").partition(b"?")[0]
                    redirected = location.endswith(other.encode())
            if not redirected:
                await send(message)

        await self.app(dict(scope), receive, watch)
        if redirected:
            await self.app({**scope, "path": other, "raw_path": other.encode()}, receive, send)


_MEND_421 = (
    "The MCP app answered 421: the SDK accepts only localhost as Host until told otherwise. The guard checks Origin "
    "and tokens, so pass transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False)."
)


def _headers(scope: Scope) -> dict[bytes, bytes]:
    headers = dict(scope["headers"])
    if len(headers) != len(scope["headers"]):
        names = [name for name, _ in scope["headers"]]
        for name in _SINGLE:
            if names.count(name) > 1:
                raise malformed(f"The {name.decode()} header was sent more than once.")
    return headers
