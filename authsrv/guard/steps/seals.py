"""Session, event and task ids are sealed on their way out, and only their owner can bring them back in."""

from authsrv.guard.call.reply import Reply, ResponseHead
from authsrv.guard.call.request import Request
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp import jsonrpc


class SealsStep(Step):
    """`call/ownership.py` says what a seal is."""

    reads_plain_results = False

    def on_request(self, request: Request) -> None:
        """Refuse an id of another user or client. The backend gets the ids without their seals."""
        owner = request.token_state.owner
        if (session_id := request.headers.get(b"mcp-session-id")) and not request.began_anonymously:
            request.changed_headers[b"mcp-session-id"] = owner.unseal_session_id(session_id)
        if event_id := request.headers.get(b"last-event-id"):
            request.changed_headers[b"last-event-id"] = owner.unseal_event_id(event_id)
        # In JSON, any other spelling of the key "taskId" has a \u escape in it.
        if request.body.find(b"taskId") >= 0 or request.body.find(b"\\u") >= 0:
            _unseal_task_ids(request)

    def on_response(self, request: Request, head: ResponseHead) -> None:
        owner = request.token_state.owner
        if head.is_event_stream and request.anonymous_address:
            head.prevent_resuming()
        elif head.is_event_stream:
            head.rewrite_event_id = owner.seal_event_id
        if b"mcp-session-id" in head.headers:
            head.set(b"mcp-session-id", _sealed_session_id(request, head.headers[b"mcp-session-id"]))

    def on_reply(self, request: Request, reply: Reply) -> None:
        if not reply.mentions(b'"taskId'):
            return
        for message in reply.messages:
            may_be_sent = request.token_state.owner.seal_tasks(message)
            if not may_be_sent:
                reply.remove(message)


def _sealed_session_id(request: Request, plain: bytes) -> bytes:
    if request.began_anonymously and plain == request.changed_headers[b"mcp-session-id"]:
        return request.headers[b"mcp-session-id"]  # Its claim is remembered under this very id.
    if request.anonymous_address:
        sealed = request.token_state.anonymous_sessions.seal(plain)
        if request.backend.stores_sessions:
            request.token_state.anonymous_sessions.count(sealed, request.anonymous_address)
        return sealed
    return request.token_state.owner.seal_session_id(plain)


def _unseal_task_ids(request: Request) -> None:
    sealed_id = request.messages[0].params.get("taskId") if request.messages else None
    routed = jsonrpc.decode_header(request.headers.get(b"mcp-name", b""))
    header_names_the_task = bool(routed) and routed == sealed_id
    changed = [message for message in request.messages if request.token_state.owner.unseal_tasks(message)]
    if not changed:
        return
    request.encode_body_again()
    if header_names_the_task:
        request.changed_headers[b"mcp-name"] = jsonrpc.encode_header(request.messages[0].params["taskId"])
