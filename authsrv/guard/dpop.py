"""DPoP at the guard (RFC 9449 §7)."""

import hashlib
from functools import partial

from cachetools import TTLCache
from starlette.types import Scope

from authsrv import clock
from authsrv.guard.inbound import Headers
from authsrv.protocol import dpop, secret, urls
from authsrv.protocol.errors import InputError

MAX_SPENT_PROOFS = 100_000


class ProofChecker:
    def __init__(self, resource: str, nonce_key: bytes) -> None:
        self._resource = urls.resource_key(resource)
        self._origin = urls.parse(resource).origin
        self._nonce_mac = partial(secret.mac, nonce_key)
        self._spent: TTLCache[bytes, bool] = TTLCache(maxsize=MAX_SPENT_PROOFS, ttl=2 * dpop.WINDOW, timer=clock.ticks)

    def verify(self, scope: Scope, headers: Headers, unverified_token: str) -> dpop.Proof:
        """Check the request's proof, except for its nonce and for replay, which `spend` does."""
        if b"dpop" not in headers:
            raise dpop.refused("the DPoP header is missing", 401)
        path = scope.get("raw_path") or scope["path"].encode()
        # The origin comes from the options, never from Host. The resource's own URL is accepted too, since a reverse
        # proxy may rewrite the path.
        accepted_urls = (self._origin + path.decode("latin-1").rstrip("/"), self._resource)
        unverified_proof = headers[b"dpop"].decode("latin-1")
        try:
            return dpop.verify(unverified_proof, scope["method"], accepted_urls, clock.now(), unverified_token)
        except InputError as error:
            raise dpop.refused(error, 401) from None

    def spend(self, proof: dpop.Proof, *, require_nonce: bool) -> None:
        """Refuse a replay. Call it only once the token is known to be good, so that strangers cannot fill the cache."""
        if require_nonce:
            nonces = dpop.nonces(self._nonce_mac, clock.now())
            if proof.nonce not in nonces:
                raise dpop.needs_nonce(nonces[0], 401)
        proof_id = hashlib.sha256(f"{proof.jkt} {proof.jti}".encode(errors="replace")).digest()[:16]
        if proof_id in self._spent:
            raise dpop.refused("its jti has been used before", 401)
        self._spent[proof_id] = True
