"""A client's request to the token, revocation or introspection endpoint."""

from dataclasses import dataclass
from typing import Literal

from authsrv.clients.credentials import Credentials
from authsrv.core.instance import Instance
from authsrv.protocol.addresses import Source
from authsrv.protocol.params import Params


@dataclass(frozen=True)
class Call:
    instance: Instance
    endpoint: Literal["token", "revoke", "introspect"]
    params: Params
    authorization: str | None
    credentials: Credentials
    source: Source
