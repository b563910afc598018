"""The path of one request: the edge, each step, the backend, and back."""

import asyncio
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from authsrv.guard import refusals
from authsrv.guard.call import person
from authsrv.guard.call.person import ActionNeededError
from authsrv.guard.call.refusing import CallRefusal, in_json_rpc
from authsrv.guard.call.request import FROM_PORTAL, ClientDisconnectedError, Request
from authsrv.guard.http import chatgpt, responses
from authsrv.guard.http.edge import Edge
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.guard.http.resource_metadata import ResourceMetadata
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.log import log
from authsrv.guard.options import Options
from authsrv.guard.steps.base import Step
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp.jsonrpc import RpcError
from authsrv.protocol.mcp.message import Message

# Each is `module:Class`, in steps/. A request goes down this list, and what the backend answers comes back up.
STEPS = [
    "tracing:TracingStep",  # First, so that its span covers every other step.
    "call_log:CallLogStep",  # Early, so that it logs refused calls too, and sees the reply as the client will.
    "pause:PauseStep",
    "security_schemes:SecuritySchemesStep",  # Before every step that hides tools, so that it sees only those left.
    "rules:RulesStep",  # Before the scopes, so that a forbidden tool never causes a step-up.
    "callbacks:CallbacksStep",
    "scopes:ScopesStep",
    "elicitations:ElicitationsStep",
    "seals:SealsStep",
    "anonymous:AnonymousStep",
    "caching:CachingStep",
    "limits:LimitsStep",  # Late, so that a call which another step refuses does not count.
    "approval:ApprovalStep",  # After every check, so that no approval is asked for, or spent, on a refused call.
    "connection:ConnectionStep",  # After the approval, so that no credential is released for a call that waits.
    "limits:CountingStep",  # After every step that can refuse, so that other processes count only calls that run.
    "timeline:TimelineStep",
    "list_changes:ListChangesStep",
    "tool_lists:ToolListsStep",  # Last, so that it sees a list before any entry is hidden.
]

_CANCEL_WITHIN = 5


class Pipeline:
    """One guard's steps, and the loop that runs them."""

    def __init__(self, link: IssuerLink, options: Options, metadata: ResourceMetadata, names: Sequence[str]) -> None:
        self.on_refusal: Callable[[Refusal], None] | None = None
        """For the proxy, which counts and logs them."""
        self._link = link
        self._metadata = metadata
        self._edge = Edge(link, options)
        classes: list[type[Step]] = [pkgutil.resolve_name(f"authsrv.guard.steps.{name}") for name in names]
        steps = [step(link) for step in classes if step.is_needed(options)]
        self._on_request = _hooks(steps, "on_request")
        self._on_response = _hooks(steps[::-1], "on_response")
        self._on_reply = _hooks(steps[::-1], "on_reply")
        self._on_plain_reply = _hooks([step for step in steps[::-1] if step.reads_plain_results], "on_reply")
        self._on_end = _hooks(steps[::-1], "on_end")

    async def run(self, request: Request) -> None:
        response = ResponseWriter(request, self._on_response, self._on_reply, self._on_plain_reply)
        has_reached_steps = False
        try:
            if own_answer := await self._edge.admit(request):
                await own_answer(request.scope, request.receive, request.send)
                return
            has_reached_steps = True
            for on_request in self._on_request:
                if (waiting := on_request(request)) is not None:
                    await waiting
            request.has_reached_backend = True
            if request.watched:
                request.watched.may_finish = not request.only_listens
            await request.backend.send(request, response)
            if response.failed:  # The backend has swallowed the exception.
                raise refusals.unreadable_reply()
        except (Exception, asyncio.CancelledError) as error:
            self._link.open_requests.discard(request.watched)  # Nothing may cancel the answer.
            if not await self._answer_for(error, request, response):
                raise
        finally:
            self._link.open_requests.discard(request.watched)
            response.release()
            if request.memory:
                request.memory.resize(0)
            if request.is_admitted:
                request.backend.release(request)
            if request.anonymous_address:
                self._edge.anonymous_gate.leave(request)
            if response.status and response.status >= 400:
                request.end_calls("error")
            if has_reached_steps:
                for on_end in self._on_end:
                    on_end(request)

    async def _answer_for(self, error: BaseException, request: Request, response: ResponseWriter) -> bool:
        """Tell the client what has cut its request short. Return False if the error is not the guard's to handle."""
        if isinstance(error, asyncio.CancelledError):
            return await self._answer_if_ended_by_guard(request, response)
        if response.failed:  # `error` may be anything, since an app's task group wraps what `send` raises.
            request.end_calls("error")
            await self._refuse(request, response, refusals.unreadable_reply())
        elif isinstance(error, ActionNeededError):
            await self._ask_person(request, response, error)
        elif isinstance(error, Refusal):
            request.end_calls("refused", error.reason)
            await self._refuse(request, response, error)
        elif isinstance(error, RpcError) and response.status is None:
            request.end_calls("refused", "malformed request")
            answer = responses.rpc_response([Message.for_exception(error)], error.status)
            await answer(request.scope, request.receive, request.send)
        elif not isinstance(error, ClientDisconnectedError):
            request.end_calls("error")
            return False
        return True

    async def _answer_if_ended_by_guard(self, request: Request, response: ResponseWriter) -> bool:
        watched = request.watched
        # The request goes on to answer only if nobody but the guard has cancelled it.
        if watched is None or watched.ended_because is None or watched.task.uncancel() > 0:
            # The portal's guard ends a call by cancelling this same task, and cannot tell the member's backend.
            if request.has_reached_backend and FROM_PORTAL in request.scope:
                await _cancel_at_backend(request)
            return False
        if request.has_reached_backend:
            await _cancel_at_backend(request)  # First, since a client that does not read can delay the error.
            await response.end_with_error(refusals.ended_early(watched.ended_because))
        elif (reason := self._link.tokens.revocations.pause_reason) is not None:
            request.end_calls("refused", "paused")
            await self._refuse(request, response, in_json_rpc(request, refusals.paused(reason)))
        elif request.is_anonymous:
            await self._refuse(request, response, refusals.no_token())
        elif problem := self._link.tokens.why_invalid(request.token):
            await self._refuse(request, response, refusals.bad_token(InputError(problem)))
        else:
            await self._refuse(request, response, refusals.unreachable())
        return True

    async def _ask_person(self, request: Request, response: ResponseWriter, needed: ActionNeededError) -> None:
        if replies := person.replies_for(request, needed):
            await response.finish(replies)
        else:
            request.end_calls("error")
            await response.end_with_error(str(needed))

    async def _refuse(self, request: Request, response: ResponseWriter, refusal: Refusal) -> None:
        self._link.reporter.report_refusal(refusal)
        if self.on_refusal:
            self.on_refusal(refusal)
        if response.status is not None:  # The head has gone out.
            await response.end_with_error(refusal.description)
            return
        if isinstance(refusal, CallRefusal):
            answer = responses.refused_in_json_rpc(refusal.replies, refusal.description, is_batch=request.is_batch)
        else:
            metadata_url = self._metadata.url(request.scope, request.options)
            for_chatgpt = chatgpt.challenge_as_tool_error(request, refusal, metadata_url)
            answer = for_chatgpt or responses.refusal_response(refusal, request.scope, request.options, metadata_url)
        await answer(request.scope, request.receive, request.send)


def _hooks(steps: list[Step], name: str) -> list[Any]:
    """The methods of this name, of those steps that override it."""
    return [getattr(step, name) for step in steps if getattr(type(step), name) is not getattr(Step, name)]


async def _cancel_at_backend(request: Request) -> None:
    try:
        async with asyncio.timeout(_CANCEL_WITHIN):
            await request.backend.cancel(request)
    except Exception as error:
        log.warning("The MCP server was not told to stop a call that the guard ended: %r", error)
