"""What every step has in common."""

from collections.abc import Awaitable
from typing import ClassVar

from authsrv.guard.call.reply import Reply, ResponseHead
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.options import Options


class Step:
    """One feature on the path of a call. Override the hooks that it needs; the others cost nothing.

    A guard makes one of each step, which then serves all its requests at once. Keep what outlasts a request on the
    step, and what belongs to one request in `request.step_state[self]`.

    `on_request` runs in the order of `pipeline.STEPS`, and the other hooks in the reverse order.
    """

    needs_secret: ClassVar[bool] = False
    """If True, a guard that was not given the resource's secret leaves this step out."""
    reads_plain_results: ClassVar[bool] = True
    """If False, `on_reply` is spared the usual result of a tool, as `protocol/mcp/plain_response.py` describes it."""

    def __init__(self, link: IssuerLink) -> None:
        self.link = link
        """For reaching authsrv, and the rules."""

    @classmethod
    def is_needed(cls, options: Options) -> bool:
        """If not, the guard leaves this step out. It is asked once, when the guard is made."""
        return bool(options.tokens.secret) or not cls.needs_secret

    def on_request(self, request: Request) -> Awaitable[None] | None:
        """Called once the token is verified and the body is parsed. It may be `async def`.

        To stop the request, raise: Refusal for an HTTP error, `refusing.refusal_of(...)` for an error that the model
        reads, RpcError for a malformed request, or ActionNeededError if a person must act first.
        After editing a message, call `request.encode_body_again()`.
        """
        return None

    def on_response(self, request: Request, head: ResponseHead) -> None:
        """Called with the status and headers that the backend sends."""

    def on_reply(self, request: Request, reply: Reply) -> None:
        """Called with the backend's JSON body, or with each event of its stream. It is not called for refusals.

        Read or edit `reply.messages`. On a resumed stream they answer an earlier request, so recognise them by their
        shape and not by their id. Raise InputError if the reply must not be passed on.

        A server may write any value anywhere. In a reply of over 1 MiB, a large value such as `content` stays unparsed,
        as a `msgspec.Raw`, unless `call/reply.py` lists its key.
        """

    def on_end(self, request: Request) -> None:
        """Called last, however a request that reached the steps has ended, even if an earlier step refused it."""
