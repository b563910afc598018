"""The guard itself: plain ASGI middleware in front of every path and method. What it checks is in checks.py."""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv.guard import context, refusals
from authsrv.guard.call import elicitation
from authsrv.guard.call.ownership import Seals
from authsrv.guard.call.request import ClientDisconnectedError, GuardState, Request
from authsrv.guard.connections import SignedOutError
from authsrv.guard.http import resource_metadata, responses
from authsrv.guard.http.dpop import ProofChecker
from authsrv.guard.http.edge import CHECKS
from authsrv.guard.http.other_paths import OtherPaths
from authsrv.guard.http.outbound import Reply
from authsrv.guard.http.resource_metadata import ResourceMetadata
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.tokens import TokenChecker
from authsrv.guard.log import log
from authsrv.guard.options import Keywords, Options, require_swappable, takes_keywords_of
from authsrv.guard.steps.rules import ToolRefusal
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import RpcError
from authsrv.protocol.mcp.tool_rules import Limiter

_CANCEL_WITHIN = 5
_ADVICE_FOR_421 = (
    "The MCP app answered 421: the SDK accepts only localhost as Host until told otherwise. The guard checks Origin "
    "and tokens, so pass transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False)."
)


class Guard:
    """Lets only callers with a valid token and the right scopes reach `app`. docs/guard.md explains each option."""

    @takes_keywords_of(Keywords)
    def __init__(self, app: ASGIApp, **keywords: Any) -> None:
        self.app = app
        self._startup_error: InputError | None = None
        try:
            self._set_up(Options.parse(**keywords))
        except InputError as error:
            # Starlette builds added middleware inside the lifespan call. uvicorn takes an exception there to mean
            # "no lifespan support" and starts anyway, so the error is kept for __call__ to fail the start-up with.
            # Only the calling function tells this case from Guard(...): the arguments are the same, and uvicorn
            # imports the app with its event loop already running.
            if sys._getframe(1).f_code.co_name != "build_middleware_stack":
                raise
            self._startup_error = error

    def _set_up(self, options: Options) -> None:
        self._options = options
        self.link = IssuerLink(options.tokens, enforces_tool_rules=True)
        self.reporter = self.link.reporter
        self.metadata = ResourceMetadata(options.tokens.resource_url, self.tokens.issuer)
        seals = Seals(options.seal_key, options.tokens.secret, options.tokens.resource)
        self._state = GuardState(
            link=self.link,
            proofs=ProofChecker(options.tokens.resource, seals.key),
            seals=seals,
            limiter=Limiter(),
            elicitations=elicitation.Tracker() if options.tokens.secret else None,
        )
        self._other_paths = OtherPaths(options.tokens.resource_path)
        self.on_refusal: Callable[[Refusal], None] | None = None
        """For the proxy, which counts and logs them."""
        self._tool_names_compared: tuple[str, ...] = ()
        self._warned_of_421 = False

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
        self._options = options

    def report_startup(self) -> None:
        """Let authsrv know, before any request comes, that this guard is here and enforces tool rules."""
        self.link.announce()

    async def aclose(self) -> None:
        """Stop the background jobs, and close the connections to authsrv. The lifespan's shutdown calls this."""
        await self.link.close()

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
        elif scope["type"] == "http" and self.metadata.serves(scope["path"], options):
            response = await self.metadata.respond(scope, options)
            await response(scope, receive, send)
        elif options.passes_other_paths and not self._other_paths.may_lead_to_resource(scope, self.app):
            await self.app(scope, receive, self._other_paths.watch_for_mcp(scope, self.app, send))
        elif scope["type"] != "http":
            await send({"type": "websocket.close", "code": 1008})
        elif resource_metadata.is_probe(scope):
            await resource_metadata.answer_probe(scope)(scope, receive, send)
        else:
            await self._serve(Request(scope, receive, send, options))

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def close_at_shutdown(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                await self.aclose()
            await send(message)

        self.report_startup()
        await self.app(scope, receive, close_at_shutdown)

    async def _serve(self, request: Request) -> None:
        """Run the checks, and then the app. If either is cut short, send the guard's own response."""
        reply = None
        response = None
        try:
            response = await self._run_checks(request)
            if response is None:
                reply = self._make_reply(request)
                await self._call_app(request, reply)
        except ClientDisconnectedError:
            return
        except SignedOutError:  # Only the proxy raises it, and only for a request that runs nothing.
            response = self._refuse(request, refusals.bad_token(InputError("a service must be connected again")))
        except asyncio.CancelledError:
            watched = request.watched
            # The request goes on to answer only if nobody but the guard has cancelled it.
            if watched is None or watched.ended_because is None or watched.task.uncancel() > 0:
                raise
            if reply:
                await self._cancel_in_session(request)  # First, since a client that does not read can delay the error.
                await reply.end_with_error(refusals.ended_early(watched.ended_because))
                return
            response = self._refuse(request, self._why_cancelled(request))
        except Exception:
            request.end_calls("error")
            # A reply that cannot be passed on raises inside the app, whose task group may wrap the error.
            if reply is None or not reply.failed:
                raise
        finally:
            if request.watched:
                self.link.open_requests.discard(request.watched)
            if reply:
                reply.release()
            if self.link.tool_rules.is_reported_to:
                for call in request.calls:
                    self.link.call_log.add(call.finish())

        if response is None and reply and reply.failed:
            response = self._refuse(request, refusals.unreadable_reply())
        if response is None:
            return
        if reply is None or reply.status is None:
            await response(request.scope, request.receive, request.send)
        else:  # The status has gone out.
            await reply.end_with_error(refusals.unreadable_reply().description)

    async def _cancel_in_session(self, request: Request) -> None:
        """A server with sessions goes on with a call whose connection has closed, until it is told to stop."""
        if b"mcp-session-id" not in request.headers:
            return

        async def discard(message: Message) -> None:
            pass

        request.changed_headers[b"mcp-method"] = b"notifications/cancelled"
        for request_id in jsonrpc.request_ids(request.messages):
            params = {"requestId": request_id, "reason": "The guard ended the request."}
            request.json = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
            request.encode_body_again()
            try:
                async with asyncio.timeout(_CANCEL_WITHIN):
                    await self.app(_scope_for_app(request), _receive_for_app(request, has_client=False), discard)
            except Exception as error:
                log.warning("The MCP app was not told to stop a call that the guard ended: %r", error)

    async def _run_checks(self, request: Request) -> Response | None:
        """Return None if the request passed every check, or else the response that it gets."""
        state = self._state
        try:
            for check in CHECKS:
                outcome = check(request, state)
                if outcome is None:
                    continue
                # A plain check has returned its response, and an async one has yet to run.
                response = outcome if isinstance(outcome, Response) else await outcome
                if response is not None:
                    return response
        except RpcError as error:
            request.end_calls("refused", "malformed request")
            return responses.json_response(error.reply(), error.status)
        except Refusal as refusal:
            request.end_calls("refused", refusal.reason)
            return self._refuse(request, refusal)
        return None

    def _refuse(self, request: Request, refusal: Refusal) -> Response:
        self.reporter.report_refusal(refusal)
        if self.on_refusal:
            self.on_refusal(refusal)
        if isinstance(refusal, ToolRefusal):
            return refusal.response
        return responses.refusal_response(
            refusal, request.scope, request.options, self.metadata.url(request.scope, request.options)
        )

    def _why_cancelled(self, request: Request) -> Refusal:
        problem = self.tokens.why_invalid(request.token)
        if problem:
            return refusals.bad_token(InputError(problem))
        return refusals.unreachable()

    def _make_reply(self, request: Request) -> Reply:
        send = request.send
        method = request.messages[0].get("method") if request.messages else None
        if method == "initialize" and self._state.elicitations:
            send = self._state.elicitations.note_capabilities(request.token.caller, request.messages, send)
        reply = Reply(request, send, self.link.tool_rules)
        if method == "tools/list":
            tool_names = request.options.permissions.tool_names
            is_first_page = not jsonrpc.object_at(request.messages[0], "params").get("cursor")
            if is_first_page and tool_names != self._tool_names_compared:
                reply.editor.on_tool_list = partial(self._warn_of_unknown_tools, tool_names)
        return reply

    def _warn_of_unknown_tools(self, configured: tuple[str, ...], listed: list[object]) -> None:
        """A misspelt name in tools= would otherwise leave the real tool without its scope, unnoticed."""
        if configured == self._tool_names_compared:
            return
        self._tool_names_compared = configured
        listed_names = [name for name in listed if isinstance(name, str)]
        for name in configured:
            if name not in listed_names:
                hint = text.did_you_mean(name, listed_names)
                log.warning("tools= names %r, which the server does not list.%s", name, hint)

    def _report_first_tool_call(self, request: Request) -> None:
        if request.messages and request.messages[0].get("method") == "tools/call":
            request.token_state.tool_call_reported = True
            tool = request.messages[0]["params"]["name"]
            self.reporter.report_tool_call(request.token.caller.claims.get("gid"), tool)

    async def _call_app(self, request: Request, reply: Reply) -> None:
        """Call the app, with the context variables set that tell a tool who is calling."""
        token_state = request.token_state
        if not token_state.tool_call_reported:
            self._report_first_tool_call(request)
        if request.watched:
            request.watched.may_finish = not request.only_listens

        previous_caller = context.current.set(request.token.caller)
        previous_elicitation_state = None
        if request.elicitation_state:
            previous_elicitation_state = elicitation.current.set(request.elicitation_state)
        previous_sdk_user = None
        if token_state.sdk_auth_context:
            previous_sdk_user = token_state.sdk_auth_context.set(token_state.scope_entries["user"])
        try:
            await self.app(_scope_for_app(request), _receive_for_app(request), reply.send)
            if reply.redirected_to:
                # Starlette redirects /mcp to /mcp/ or back, and clients then drop the token. So it is followed here.
                path = reply.follow_redirect()
                scope = {**_scope_for_app(request), "path": path, "raw_path": path.encode()}
                await self.app(scope, _receive_for_app(request), reply.send)
        finally:
            context.current.reset(previous_caller)
            if previous_elicitation_state:
                elicitation.current.reset(previous_elicitation_state)
            if previous_sdk_user:
                previous_sdk_user.var.reset(previous_sdk_user)

        if reply.status and reply.status >= 400:
            request.end_calls("error")
        if reply.status == 421 and not self._warned_of_421:
            self._warned_of_421 = True
            log.error(_ADVICE_FOR_421)


def _path_as_sent(scope: Scope) -> bytes:
    """Not decoded: a path that merely decodes to a public one is not public."""
    path: bytes = scope.get("raw_path") or scope["path"].encode()
    return path


def _scope_for_app(request: Request) -> Scope:
    changed = request.changed_headers
    if request.messages or b"event-stream" in request.headers.get(b"accept", b""):
        changed[b"accept-encoding"] = b"identity"  # The reply must be readable, for its ids to be sealed.
    sent = request.scope["headers"]
    if len(sent) == len(request.headers):  # No header is repeated, so the quicker merge loses nothing.
        headers = list((request.headers | changed).items())
    else:
        headers = [(name, value) for name, value in sent if name not in changed] + list(changed.items())
    scope = {**request.scope, **request.token_state.scope_entries, "headers": headers}
    if request.elicitation_state:
        scope[elicitation.SCOPE_KEY] = request.elicitation_state
    return scope


def _receive_for_app(request: Request, *, has_client: bool = True) -> Receive:
    """Give the app the body that was checked, and after that whatever the server sends, such as a disconnect."""
    unread = [{"type": "http.request", "body": request.body, "more_body": False}]

    async def receive() -> Message:
        if unread:
            return unread.pop()
        if not has_client:
            await asyncio.Event().wait()
        return await request.receive()

    return receive
