"""The guard's own elicitations, which send the user to a page of authsrv. The server never sees them."""

from authsrv.guard.call import person
from authsrv.guard.call.reply import Reply, ResponseHead
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp.jsonrpc import object_at
from authsrv.protocol.mcp.message import Message


class ElicitationsStep(Step):
    needs_secret = True

    def __init__(self, link: IssuerLink) -> None:
        super().__init__(link)
        self._memory = person.ElicitationMemory()

    def on_request(self, request: Request) -> None:
        """Take the client's answers to our elicitations out of its message."""
        request.elicitation_memory = self._memory
        if len(request.messages) == 1 and "inputResponses" in request.messages[0].params:
            request.elicitation_answers = _take_answers(request.messages[0])
            if request.elicitation_answers:
                request.encode_body_again()

    def on_response(self, request: Request, head: ResponseHead) -> None:
        """A legacy client says what it can do only in `initialize`, whose response names the session."""
        if "initialize" in request.methods and len(request.messages) == 1 and head.status == 200:
            capabilities = request.messages[0].params.get("capabilities")
            self._memory.note_session(request, head.headers.get(b"mcp-session-id", b""), capabilities)

    def on_reply(self, request: Request, reply: Reply) -> None:
        """If `require_connection` has raised in a tool, put our answer in the place of the SDK's error.

        A tool that caught the exception and went on keeps its own result.
        """
        if request.action_needed is None or (call := request.sole_request) is None:
            return
        for message in reply.messages:
            is_error = "error" in message.fields or message.result.get("isError") is True
            if is_error and message.fields.get("id") == call.fields["id"]:
                [answer] = person.replies_for(request, request.action_needed)
                reply.replace(message, by=answer)
                reply.status = 200


def _take_answers(call: Message) -> dict[str, object]:
    responses = object_at(call.params, "inputResponses")
    answers: dict[str, object] = {}
    for key in list(responses):
        if key.startswith(person.INPUT_KEY_PREFIX):
            response = responses.pop(key)
            answers[key.removeprefix(person.INPUT_KEY_PREFIX)] = object_at(response).get("action")
    if answers and not responses:
        del call.params["inputResponses"]
    return answers
