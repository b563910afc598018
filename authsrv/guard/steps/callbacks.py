"""Subscriptions with a callback (SEP-3415). The server posts their events to the client's URL, past the guard."""

from authsrv import clock
from authsrv.guard.call import refusing
from authsrv.guard.call.request import Request
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.message import Message

METHOD = "events/subscribe"
_FOLDED_METHOD = jsonrpc.fold(METHOD)
LIFETIME = "ttlMs"
"""The guard sets it anew at each try, so an approval cannot be bound to it."""
_NOT_ALLOWED = (
    "Its events would go to a callback, where no revocation could stop them. Use events/poll or events/stream, "
    f"or ask the server's operator to name {METHOD} in the guard's methods=."
)


class CallbacksStep(Step):
    def on_request(self, request: Request) -> None:
        """Refuse such a subscription, unless `methods` names it. Then let it last no longer than the token."""
        for message in request.messages:
            method = message.method
            if method is None or method in jsonrpc.METHODS or jsonrpc.fold(method) != _FOLDED_METHOD:
                continue
            if not request.options.permissions.names_method(method):
                call = next(call for call in request.calls if call.message is message)
                raise refusing.refusal_of(request, {message: call.refuse("refused", "callback", _NOT_ALLOWED)})
            _shorten(message, seconds_left=request.caller.claims["exp"] - clock.now())
            request.encode_body_again()


def _shorten(message: Message, seconds_left: float) -> None:
    """The client renews it with its next token, as it does whenever a server grants less than was asked."""
    sent = message.params
    params = {name: value for name, value in sent.items() if jsonrpc.fold(name) != jsonrpc.fold(LIFETIME)}
    longest = max(int(seconds_left * 1000), 1)
    wanted = sent.get(LIFETIME)
    params[LIFETIME] = wanted if type(wanted) is int and 0 < wanted < longest else longest
    message.set_params(params)
