"""Sending `list_changed` on open streams, when a rule, a review or a class changes what their callers may see."""

from authsrv.guard.call.reply import ResponseHead
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.rule_changes import RulebookChange


class ListChangesStep(Step):
    needs_secret = True

    def __init__(self, link: IssuerLink) -> None:
        super().__init__(link)
        self._streaming: set[Request] = set()
        link.rule_listeners.append(self._on_rules_changed)

    def on_response(self, request: Request, head: ResponseHead) -> None:
        is_stream = head.is_event_stream and head.status == 200 and request.is_at_resource
        if is_stream and jsonrpc.LIST_METHODS.isdisjoint(request.methods):  # A list on its way has the change already.
            self._streaming.add(request)

    def on_end(self, request: Request) -> None:
        self._streaming.discard(request)

    def _on_rules_changed(self, before: Judge, after: Judge) -> None:
        if not self._streaming:
            return
        change = RulebookChange(before, after)
        for request in self._one_stream_for_each_session():
            for list_name in change.lists_changed_for(request.token_state.asker):
                notification = _notification(request, list_name)
                if notification and request.stream:
                    request.stream.put_in(notification)

    def _one_stream_for_each_session(self) -> list[Request]:
        """A legacy session is told once, on its GET if it has one. A stream without a session stands for itself."""
        chosen: dict[object, Request] = {}
        for request in self._streaming:
            session = request.headers.get(b"mcp-session-id") or request
            if session not in chosen or request.is_get:
                chosen[session] = request
        return list(chosen.values())


def _notification(request: Request, list_name: str) -> Message | None:
    """A modern client may be told only on `subscriptions/listen`, and only of the lists that it has named there."""
    method = f"notifications/{list_name}/list_changed"
    if not request.is_modern:
        return Message.notification(method)
    listen = request.sole_request
    if listen is None or listen.method != "subscriptions/listen":
        return None
    if jsonrpc.object_at(listen.params, "notifications").get(f"{list_name}ListChanged") is not True:
        return None
    return Message.notification(method, {"_meta": {jsonrpc.SUBSCRIPTION_KEY: listen.id}})
