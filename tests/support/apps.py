"""An OAuth client whose every request starts valid, so that a test changes one thing."""

import base64
import hashlib
import json
import secrets
from urllib.parse import urlencode

from joserfc import jwt

from authsrv import clock

CALLBACK = "http://127.0.0.1:4711/callback"
VERIFIER = "v" * 43
CHALLENGE = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).rstrip(b"=").decode()


def refusal(response):
    """Return the response's status and OAuth error code."""
    return response.status_code, response.json().get("error")


def claims_of(token):
    """Return a JWT's claims without verifying it."""
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))


def present(values):
    """Drop the items whose value is None, so that a test can leave out a parameter by passing None."""
    return {name: value for name, value in values.items() if value is not None}


class App:
    def __init__(self, http, issuer, resource, client_id, secret=None, redirect_uri=CALLBACK):
        self.http = http
        self.issuer = issuer
        self.resource = resource
        self.id = client_id
        self.secret = secret
        self.redirect_uri = redirect_uri

    def authorization_url(self, **changes):
        params = {
            "response_type": "code",
            "client_id": self.id,
            "redirect_uri": self.redirect_uri,
            "code_challenge": CHALLENGE,
            "code_challenge_method": "S256",
            "resource": self.resource,
            "state": "xyz",
        }
        return f"{self.issuer}/authorize?{urlencode(present(params | changes), doseq=True)}"

    async def post(self, path, *, auth=None, headers=None, via=None, **params):
        """Post a form with the client's credentials. `via` is another HTTP client to send it with."""
        data = present({"client_id": self.id, "client_secret": self.secret} | params)
        return await (via or self.http).post(self.issuer + path, data=data, auth=auth, headers=headers)

    async def redeem(self, code, /, **changes):
        params = {"grant_type": "authorization_code", "code": code, "code_verifier": VERIFIER}
        return await self.post("/token", **params | {"redirect_uri": self.redirect_uri} | changes)

    async def refresh(self, tokens, **changes):
        params = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
        return await self.post("/token", **params | changes)

    async def connect(self, person, **changes):
        """Run the whole authorization code flow, and return the token response."""
        response = await self.redeem(await person.approve(self.authorization_url(**changes)))
        assert response.status_code == 200, response.text
        return response.json()

    def assertion(self, key, header=None, **changes):
        """Return the form fields that authenticate this client by `private_key_jwt`."""
        claims = {"iss": self.id, "sub": self.id, "aud": self.issuer, "jti": secrets.token_hex(8)}
        claims = present(claims | {"exp": int(clock.now()) + 60} | changes)
        header = {"alg": "RS256" if key.key_type == "RSA" else "ES256", "kid": key.kid} | (header or {})
        return {
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": jwt.encode(header, claims, key),
        }
