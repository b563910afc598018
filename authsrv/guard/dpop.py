"""DPoP at the guard (RFC 9449 §7)."""

import hashlib
from functools import partial

from cachetools import TTLCache
from starlette.types import Scope

from authsrv import clock
from authsrv.guard.inbound import Headers
from authsrv.protocol import dpop, secret, urls
from authsrv.protocol.errors import InputError

REMEMBERED = 100_000


class Proofs:
    def __init__(self, resource: str, key: bytes, demand_nonce: bool) -> None:
        self._resource, self._origin = urls.resource_key(resource), urls.parse(resource).origin
        self._mac, self._demand_nonce = partial(secret.mac, key), demand_nonce
        self._seen: TTLCache[bytes, bool] = TTLCache(REMEMBERED, 2 * dpop.WINDOW, clock.ticks)

    def read(self, scope: Scope, headers: Headers, token: str) -> dpop.Proof:
        # The URL is built from the configuration. The resource's own counts too, since a proxy may rewrite the path.
        here = self._origin + (scope.get("raw_path") or scope["path"].encode()).decode("latin-1").rstrip("/")
        try:
            if b"dpop" not in headers:
                raise InputError("the DPoP header is missing")
            return dpop.verify(
                headers[b"dpop"].decode("latin-1"), scope["method"], (here, self._resource), clock.now(), token
            )
        except InputError as error:
            raise dpop.refused(error, 401) from None

    def spend(self, proof: dpop.Proof) -> None:
        """Only once its token is known to be good, so that strangers cannot fill the memory."""
        if self._demand_nonce and proof.nonce not in (nonces := dpop.nonces(self._mac, clock.now())):
            raise dpop.needs_nonce(nonces[0], 401)
        name = hashlib.sha256(f"{proof.jkt} {proof.jti}".encode(errors="replace")).digest()[:16]
        if name in self._seen:
            raise dpop.refused("its jti has been used before", 401)
        self._seen[name] = True
