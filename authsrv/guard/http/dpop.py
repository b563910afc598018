"""DPoP at the guard (RFC 9449 §7)."""

import hashlib
import heapq
from functools import partial

from starlette.types import Scope

from authsrv import clock
from authsrv.guard import refusals
from authsrv.guard.context import Caller
from authsrv.guard.http.inbound import Headers
from authsrv.guard.shares import SharedCap
from authsrv.protocol import secret, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import dpop

MAX_SPENT_PROOFS = 200_000


class _SpentProofs:
    """Remembers each proof until it expires. One that was forgotten sooner could be replayed."""

    def __init__(self) -> None:
        self._ids: set[bytes] = set()
        self._by_expiry: list[tuple[float, bytes, str]] = []
        self._room = SharedCap(MAX_SPENT_PROOFS)

    def add(self, proof: dpop.Proof, caller: Caller) -> None:
        self._forget_expired()
        proof_id = hashlib.sha256(f"{proof.jkt} {proof.jti}".encode(errors="replace")).digest()[:16]
        if proof_id in self._ids:
            raise dpop.refused("its jti has been used before", 401)
        if not self._room.take(caller.subject):
            remedy = "Have the client call less often, or run more workers."
            raise refusals.share_used_up(caller, "memory of DPoP proofs", remedy)
        self._ids.add(proof_id)
        seconds_left = proof.good_until - clock.now() + 1
        heapq.heappush(self._by_expiry, (clock.ticks() + seconds_left, proof_id, caller.subject))

    def _forget_expired(self) -> None:
        now = clock.ticks()
        while self._by_expiry and self._by_expiry[0][0] < now:
            _, proof_id, subject = heapq.heappop(self._by_expiry)
            self._ids.remove(proof_id)
            self._room.give_back(subject)


class ProofChecker:
    def __init__(self, resource: str, nonce_key: bytes) -> None:
        self._resource = urls.resource_key(resource)
        self._origin = urls.parse(resource).origin
        self._nonce_mac = partial(secret.mac, nonce_key)
        self._spent = _SpentProofs()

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

    def spend(self, proof: dpop.Proof, caller: Caller, *, require_nonce: bool) -> None:
        """Refuse a replay. Call it only once the token is known to be good, so that strangers cannot fill the cache."""
        if require_nonce:
            nonces = dpop.nonces(self._nonce_mac, clock.now())
            if proof.nonce not in nonces:
                raise dpop.needs_nonce(nonces[0], 401)
        self._spent.add(proof, caller)
