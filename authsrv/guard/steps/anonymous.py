"""A client without a token is offered only tools, and is given no task. `http/anonymous.py` says what it may send."""

from authsrv.guard.call import ownership
from authsrv.guard.call.reply import Reply, ResponseHead
from authsrv.guard.call.request import Request
from authsrv.guard.http.anonymous import OPENING_METHODS
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import object_at


class AnonymousStep(Step):
    reads_plain_results = False

    def on_request(self, request: Request) -> None:
        """A modern server may answer any call with a task, if the client says that it can take one."""
        if request.anonymous_address and request.messages:
            extensions = object_at(request.messages[0].meta, jsonrpc.CAPABILITIES_KEY, "extensions")
            if jsonrpc.TASKS_EXTENSION in extensions:
                del extensions[jsonrpc.TASKS_EXTENSION]
                request.encode_body_again()

    def on_response(self, request: Request, head: ResponseHead) -> None:
        """A session counts against its address until the server has really ended it."""
        if not (request.anonymous_address and request.began_anonymously and request.backend.stores_sessions):
            return
        sessions = request.token_state.anonymous_sessions
        sealed = request.headers[b"mcp-session-id"]
        if request.scope["method"] == "DELETE" and head.status < 300:
            sessions.stop_counting(sealed)
        else:
            sessions.count(sealed, request.anonymous_address)

    def on_reply(self, request: Request, reply: Reply) -> None:
        if not request.anonymous_address or (asked := request.sole_request) is None:
            return
        for message in reply.messages:
            result = message.result
            if ownership.created_task(result):
                reply.replace(message, by=asked.failure_reply("This runs as a task, which needs a sign-in."))
            if "ttlMs" in result:
                result["ttlMs"] = 0  # A client should not keep it once its user has signed in.
            if asked.method in OPENING_METHODS and "capabilities" in result:
                # Clients fetch all that is offered as they connect, and the 401 would make them sign in at once.
                result["capabilities"] = {"tools": {} if asked.is_modern else {"listChanged": True}}
