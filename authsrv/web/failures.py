"""Turning whatever went wrong into a refusal that can be explained."""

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
        said = {404: "There is nothing at this address.", 405: "This address does not take that HTTP method."}
        return malformed(said.get(error.status_code, error.detail), status=error.status_code)
    # An IntegrityError here is a race lost to another process, which a retry settles.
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
    said = str(error)
    return said[:1].upper() + said[1:] + ("" if said.endswith((".", "?")) else ".")


def headers(refusal: Refusal, reference: str) -> dict[str, str]:
    retry = {"retry-after": str(refusal.retry_after)} if refusal.retry_after else {}
    return {"authsrv-reference": reference} | retry
