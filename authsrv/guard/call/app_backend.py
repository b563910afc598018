"""The backend of a Guard that is used as middleware: the ASGI app that it wraps."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope

from authsrv.guard import context
from authsrv.guard.call import request as requests
from authsrv.guard.call.backend import Backend
from authsrv.guard.call.request import Request
from authsrv.guard.http.outbound import ResponseWriter, discard
from authsrv.guard.log import log

_ADVICE_FOR_421 = (
    "The MCP app answered 421: the SDK accepts only localhost as Host until told otherwise. The guard checks Origin "
    "and tokens, so pass transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False)."
)


class AppBackend(Backend):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._has_warned_of_421 = False

    async def send(self, request: Request, response: ResponseWriter) -> None:
        """Call the app, with the context variables set that tell a tool who is calling."""
        redirected_to = None

        def send_unless_redirected(message: Message) -> Awaitable[None]:
            nonlocal redirected_to
            if message.get("status") in (307, 308):
                redirected_to = _trailing_slash_redirect(request, message)
            return discard(message) if redirected_to else response.send(message)

        token_state = request.token_state
        caller_reset = context.current.set(token_state.caller_for_app)
        # Only `require_connection` reads this one, and that needs a guard with a secret.
        request_reset = requests.current.set(request) if request.elicitation_memory else None
        sdk_user_reset = None
        if token_state.sdk_auth_context:
            sdk_user_reset = token_state.sdk_auth_context.set(token_state.sdk_user)
        try:
            await self._app(_scope_for(request), _receive_for(request), send_unless_redirected)
            if redirected_to:
                # Starlette redirects /mcp to /mcp/ or back, and clients then drop the token. So it is followed here.
                scope = {**_scope_for(request), "path": redirected_to, "raw_path": redirected_to.encode()}
                await self._app(scope, _receive_for(request), response.send)
        finally:
            context.current.reset(caller_reset)
            if request_reset:
                requests.current.reset(request_reset)
            if sdk_user_reset:
                sdk_user_reset.var.reset(sdk_user_reset)
        if response.status == 421 and not self._has_warned_of_421:
            self._has_warned_of_421 = True
            log.error(_ADVICE_FOR_421)

    async def cancel(self, request: Request) -> None:
        for cancellation in request.cancellations():
            await self._app(_scope_for(cancellation), _receive_for(cancellation, has_client=False), discard)


def _trailing_slash_redirect(request: Request, start: Message) -> str | None:
    """The path that a redirect leads to, if it is the resource's own with the trailing slash added or removed."""
    location = dict(start.get("headers", ())).get(b"location", b"")
    path: str = request.scope["path"]
    other_path = path.removesuffix("/") if path.endswith("/") else f"{path}/"
    if request.is_at_resource and path and location.partition(b"?")[0].endswith(other_path.encode()):
        return other_path
    return None


def _scope_for(request: Request) -> Scope:
    scope = {**request.scope, **request.token_state.scope_entries, "headers": request.headers_for_backend()}
    if request.began_anonymously and request.token_state.caller_for_app:
        # The official SDK answers 404 if a session that began with no user is given one of its own class.
        scope["user"] = request.caller
    if request.elicitation_memory:
        scope[requests.SCOPE_KEY] = request
    return scope


def _receive_for(request: Request, *, has_client: bool = True) -> Receive:
    """Give the app the body that was checked, and after that whatever the server sends, such as a disconnect."""
    unread = [{"type": "http.request", "body": request.body, "more_body": False}]

    async def receive() -> Message:
        if unread:
            return unread.pop()
        if not has_client:
            await asyncio.Event().wait()
        return await request.receive()

    return receive
