"""A stand-in for someone else's OAuth server, on loopback. It checks what a real one would check."""

import base64
import functools
import hashlib
import json
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import RSAKey

from authsrv import clock
from tests.support.apps import present
from tests.support.people import PASSWORD, Person
from tests.support.processes import web_host

CLIENT_ID = "authsrv-client"
SECRET = "upstream-s3cret"
BOB = {"sub": "b1", "email": "bob@corp.test", "email_verified": True, "preferred_username": "bob"}
LOGOUT = {"events": {"http://schemas.openid.net/event/backchannel-logout": {}}, "jti": "1"}


@functools.cache
def rsa_key(kid):
    return RSAKey.generate_key(2048, {"kid": kid})


def put(world, kind, wanted):
    return world.manage(kind.put, world.instance.keys, wanted)


def stranger(world, name="", **options):
    """Unlike `world.person`, it leaves the fetcher on real sockets."""
    return Person(world.connection(**options), name, PASSWORD)


class Upstream:
    def __init__(self, stack, path="", token_path="/token"):
        self.host = stack.enter_context(web_host())
        self.key = rsa_key("upstream")
        self.issuer = self.host.url + path
        self.codes = {}
        self.userinfo = None
        self.token_requests = []
        self.metadata = {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.host.url}/authorize",
            "token_endpoint": self.host.url + token_path,
            "jwks_uri": f"{self.host.url}/keys",
            "userinfo_endpoint": f"{self.host.url}/userinfo",
        }
        self.host.answers |= {
            f"{path}/.well-known/openid-configuration": self.metadata,
            "/keys": lambda request: self.send(request, {"keys": [self.key.as_dict(private=False)]}),
            "/userinfo": lambda request: self.send(request, self.userinfo),
            token_path: self._token,
        }

    def send(self, request, body, status=200):
        request.reply(status, json.dumps(body).encode())

    def sign(self, claims, key=None, **header):
        now = int(clock.now())
        claims = present({"iss": self.issuer, "aud": CLIENT_ID, "iat": now, "exp": now + 300} | claims)
        return jwt.encode({"alg": "RS256", "kid": (key or self.key).kid} | header, claims, key or self.key)

    def approve(self, url, claims=None, key=None):
        """What the browser brings back once the user has signed in there."""
        self.asked = dict(parse_qsl(urlsplit(url).query))
        assert self.asked["client_id"] == CLIENT_ID
        assert self.asked["code_challenge_method"] == "S256"
        code = secrets.token_hex(8)
        self.codes[code] = self.asked, claims or {}, key
        return f"{self.asked['redirect_uri']}?{urlencode({'code': code, 'state': self.asked['state']})}"

    def form(self, request):
        """The form, or None if the client's secret is wrong."""
        form = dict(parse_qsl(request.rfile.read(int(request.headers["content-length"])).decode()))
        basic = base64.b64decode(request.headers.get("authorization", "Basic ")[6:]).decode()
        self.token_requests.append(form)
        return (
            form if f"{CLIENT_ID}:{SECRET}" in (basic, f"{form.get('client_id')}:{form.get('client_secret')}") else None
        )

    def _token(self, request):
        if (form := self.form(request)) is None:
            return self.send(request, {"error": "invalid_client"}, 401)
        if form.get("grant_type") == "refresh_token":
            return self.refresh(request, form)
        asked, claims, key = self.codes.pop(form["code"], ({}, {}, None))
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
        if (asked.get("code_challenge"), asked.get("redirect_uri")) != (challenge.rstrip("="), form["redirect_uri"]):
            return self.send(request, {"error": "invalid_grant"}, 400)
        self.send(request, self.issue(asked, claims, key))

    def issue(self, asked, claims, key):
        self.userinfo = {"sub": claims.get("sub")} | claims.pop("userinfo", {})
        return {"access_token": "upstream-token", "id_token": self.sign({"nonce": asked.get("nonce")} | claims, key)}

    async def set_out(self, person, page, name, action="/sign-in/provider"):
        sent = await person.submit(page, action, provider=name)
        assert sent.status == 303, sent.text
        return sent.location

    async def sign_in(self, person, name, url="/account", **claims):
        """The page that answers the browser's return."""
        return await person.get(self.approve(await self.set_out(person, await person.get(url), name), claims))

    async def link(self, person, name, **claims):
        sent = await self.set_out(person, await person.open("/account"), name, "/account/link")
        return await person.get(self.approve(sent, claims))
