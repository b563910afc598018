"""What stands behind the steps, and answers the requests that they let through."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from authsrv.guard.call.request import Request
from authsrv.guard.http.outbound import ResponseWriter

if TYPE_CHECKING:
    from authsrv.guard.steps.connection import RequiredConnection


class Backend(ABC):
    """An ASGI app, an HTTP upstream or a command. Only `send` must be written."""

    stores_sessions: ClassVar[bool] = True
    """If so, the sessions that strangers open are limited."""

    @abstractmethod
    async def send(self, request: Request, response: ResponseWriter) -> None:
        """Give the server the request, and write its answer to `response`, which shows it to the steps.

        The task is cancelled if the caller's token is revoked meanwhile. Raise ActionNeededError, Refusal or RpcError
        to have the guard answer instead.
        """

    def admit(self, request: Request) -> None:
        """Called once the caller is known, before the body is read. Raise Refusal if there is no room for it."""
        return

    def release(self, request: Request) -> None:
        """Called when a request that was admitted has ended."""
        return

    async def cancel(self, request: Request) -> None:
        """The guard has cancelled `send`. Tell the server to stop, if it would otherwise go on with the call."""
        return

    def start(self) -> None:
        """Called when it begins to be served, with the event loop running."""
        return

    async def close(self) -> None:
        """Called when it is served no longer. Requests that are open may still finish."""
        return

    def connections_for(self, request: Request) -> Sequence["RequiredConnection"]:
        """The services whose credentials this request needs. `send` then finds them in `request.credentials`."""
        return ()
