"""Middleware that lets only callers with a valid authsrv token reach an MCP server."""

from authsrv.guard.connections import NoConnectionError, require_connection
from authsrv.guard.context import Caller, caller
from authsrv.guard.issuer.client import UnreachableError
from authsrv.guard.middleware import Guard
from authsrv.guard.own_login import OwnLogin
from authsrv.guard.token_exchange import ExchangeError, exchange_token
from authsrv.guard.verifier import Verifier
from authsrv.protocol.errors import InputError

__all__ = [
    "Caller",
    "ExchangeError",
    "Guard",
    "InputError",
    "NoConnectionError",
    "OwnLogin",
    "UnreachableError",
    "Verifier",
    "caller",
    "exchange_token",
    "require_connection",
]
