"""The portal's own DPoP key (RFC 9449). If a client's token is bound, its members' tokens are bound to this key."""

from joserfc import jws
from joserfc.jwk import ECKey

from authsrv import clock
from authsrv.protocol import jsontext, secret


class ProofKey:
    def __init__(self) -> None:
        self._key = ECKey.generate_key("P-256")
        self._header = {"typ": "dpop+jwt", "alg": "ES256", "jwk": self._key.as_dict(private=False)}
        self.thumbprint = self._key.thumbprint()
        self.nonces: dict[str, str] = {}
        """The last that each member gave, by its URL."""

    def prove(self, method: str, url: str, token: str) -> str:
        claims = {
            "jti": secret.new_id(),
            "htm": method,
            "htu": url,
            "iat": int(clock.now()),
            "ath": secret.digest(token),
        }
        if url in self.nonces:
            claims["nonce"] = self.nonces[url]
        return jws.serialize_compact(self._header, jsontext.dumps(claims), self._key)
