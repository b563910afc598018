"""Turning any exception into a refusal that can be shown and logged."""

import logging

from sqlalchemy.exc import IntegrityError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from authsrv.protocol.errors import InputError, NotFoundError, Refusal, malformed

log = logging.getLogger(__name__)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return malformed(sentence(error), status=404 if isinstance(error, NotFoundError) else 400)
    if isinstance(error, HTTPException):
        descriptions = {404: "There is nothing at this address.", 405: "This address does not take that HTTP method."}
        return malformed(descriptions.get(error.status_code, error.detail), status=error.status_code)
    # An IntegrityError here means that we lost a race with another process, so a retry should work.
    if isinstance(error, OperationalError | InterfaceError | PoolTimeoutError | IntegrityError):
        return Refusal(
            "temporarily_unavailable",
            "The server cannot use its database just now. Try again shortly.",
            reason="database unavailable",
            remedy="Check that the database is running and has disk space.",
            detail=str(getattr(error, "orig", error)).partition("\n")[0],
            status=503,
            retry_after=5,
        )
    log.error("A request failed unexpectedly.", exc_info=error)
    return Refusal(
        "server_error",
        "The server failed unexpectedly.",
        reason="server fault",
        remedy="This is a bug. Report it with the traceback from the log.",
        status=500,
    )


def sentence(error: Exception) -> str:
    """Return the error's message with a capital letter and a full stop."""
    message = str(error)
    if not message.endswith((".", "?")):
        message += "."
    return message[0].upper() + message[1:]


def headers(refusal: Refusal, reference: str) -> dict[str, str]:
    """Return the response headers for a refusal. An admin can look `reference` up in the console."""
    result = {"authsrv-reference": reference}
    if refusal.retry_after:
        result["retry-after"] = str(refusal.retry_after)
    return result
