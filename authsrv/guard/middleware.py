"""The guard as an ASGI app. It serves the metadata, and gives each request that needs a token to the pipeline."""

import sys
from collections.abc import Awaitable, Sequence
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv import tracing
from authsrv.guard.call.app_backend import AppBackend
from authsrv.guard.call.backend import Backend
from authsrv.guard.call.request import Request
from authsrv.guard.http import resource_metadata
from authsrv.guard.http.other_paths import OtherPaths
from authsrv.guard.http.resource_metadata import ResourceMetadata
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.tokens import TokenChecker
from authsrv.guard.options import Keywords, Options, require_swappable, takes_keywords_of
from authsrv.guard.pipeline import STEPS, Pipeline
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import anonymous


class BackendGuard:
    """A guard in front of any backend. The proxy has one for each upstream."""

    def __init__(self, backend: Backend, options: Options, steps: Sequence[str] = STEPS) -> None:
        self.backend = backend
        self.link = IssuerLink(options.tokens, enforces_tool_rules=True)
        self.metadata = ResourceMetadata(options.tokens.resource_url, self.link.client)
        self.pipeline = Pipeline(self.link, options, self.metadata, steps)
        self._use(options)

    @property
    def tokens(self) -> TokenChecker:
        return self.link.tokens

    @property
    def options(self) -> Options:
        return self._options

    def swap_options(self, options: Options) -> None:
        """Apply `options` to requests that arrive from now on. Open requests keep the options that they began with.

        Raises InputError, and changes nothing, if an option differs that cannot change while the guard runs.
        """
        require_swappable(self._options, options)
        self._use(options)

    def _use(self, options: Options) -> None:
        self._options = options
        self.link.public_tools = options.permissions.public_tools
        self.link.base_scope_ids = anonymous.scope_ids(options.permissions.base_scopes)

    def report_startup(self) -> None:
        """Let authsrv know, before any request comes, that this guard is here and enforces tool rules."""
        self.link.announce()

    async def aclose(self) -> None:
        """Stop the background jobs, and close the connections to authsrv. The lifespan's shutdown calls this."""
        await self.link.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send, self._options)

    def _serve(self, scope: Scope, receive: Receive, send: Send, options: Options) -> Awaitable[None]:
        if scope["type"] != "http":
            return send({"type": "websocket.close", "code": 1008})
        if self.metadata.serves(scope["path"], options):
            return self._send_metadata(scope, receive, send, options)
        if resource_metadata.is_probe(scope):
            return resource_metadata.answer_probe(scope)(scope, receive, send)
        return self.pipeline.run(Request(scope, receive, send, options, self.backend))

    async def _send_metadata(self, scope: Scope, receive: Receive, send: Send, options: Options) -> None:
        response = await self.metadata.respond(scope, options)
        await response(scope, receive, send)


class Guard(BackendGuard):
    """Lets only callers with a valid token and the right scopes reach `app`. docs/guard.md explains each option."""

    @takes_keywords_of(Keywords)
    def __init__(self, app: ASGIApp, **keywords: Any) -> None:
        self.app = app
        self._startup_error: InputError | None = None
        try:
            super().__init__(AppBackend(app), Options.parse(**keywords))
            self._other_paths = OtherPaths(self._options.tokens.resource_path)
        except InputError as error:
            # Starlette builds added middleware inside the lifespan call. uvicorn takes an exception there to mean
            # "no lifespan support" and starts anyway, so the error is kept for __call__ to fail the start-up with.
            # Only the caller's name tells `add_middleware` from a direct Guard(...): the arguments are the same, and
            # uvicorn imports the app with its event loop already running.
            if sys._getframe(1).f_code.co_name != "build_middleware_stack":
                raise
            self._startup_error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._startup_error:
            if scope["type"] == "lifespan":
                await send({"type": "lifespan.startup.failed", "message": f"Guard: {self._startup_error}"})
            raise self._startup_error
        options = self._options  # Read once, so that a swap cannot give one request a mixture.
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif options.public_paths and _path_as_sent(scope) in options.public_paths:
            await self.app(scope, receive, send)
        elif options.passes_other_paths and self._is_other_path(scope, options):
            await self.app(scope, receive, self._other_paths.watch_for_mcp(scope, self.app, send))
        else:
            await self._serve(scope, receive, send, options)

    def _is_other_path(self, scope: Scope, options: Options) -> bool:
        is_metadata = scope["type"] == "http" and self.metadata.serves(scope["path"], options)
        return not is_metadata and not self._other_paths.may_lead_to_resource(scope, self.app)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def close_at_shutdown(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                await self.aclose()
                await tracing.flush()
            await send(message)

        self.report_startup()
        await self.app(scope, receive, close_at_shutdown)


def _path_as_sent(scope: Scope) -> bytes:
    """Not decoded: a path that merely decodes to a public one is not public."""
    path: bytes = scope.get("raw_path") or scope["path"].encode()
    return path
