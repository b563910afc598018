"""A stand-in for an identity provider or a service, on loopback. It checks what a real OAuth server would check."""

import base64
import functools
import hashlib
import json
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import RSAKey

from authsrv import clock
from authsrv.server.federation import identities, providers
from authsrv.server.manage.people import users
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
    """Add or replace something through the `put` function of the `authsrv.manage` module `kind`."""
    return world.manage(kind.put, wanted)


def add_twins(world, first, provider_name):
    """Add a user, and the second account that was made when they came through a provider."""

    def add(op):
        email = f"{first}@corp.test"
        users.add(op, first, None, email=email)
        twin = users.add(op, f"{first} ({provider_name})", None, email=email)
        identities.add(op.db, op.actor, providers.require(op.db, provider_name), twin, first, email).joined = True

    world.manage(add)


def stranger(world, name="", **options):
    """Return a person at a new browser. Unlike `world.person`, this leaves the fetcher on real sockets."""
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
        """Return a JWT from this issuer. A claim whose value is None is left out."""
        now = int(clock.now())
        claims = present({"iss": self.issuer, "aud": CLIENT_ID, "iat": now, "exp": now + 300} | claims)
        return jwt.encode({"alg": "RS256", "kid": (key or self.key).kid} | header, claims, key or self.key)

    def approve(self, url, claims=None, key=None):
        """Act as if the user had signed in at the authorization URL, and return the callback URL with its code."""
        self.last_authorization = dict(parse_qsl(urlsplit(url).query))
        assert self.last_authorization["client_id"] == CLIENT_ID
        assert self.last_authorization["code_challenge_method"] == "S256"
        code = secrets.token_hex(8)
        self.codes[code] = self.last_authorization, claims or {}, key
        query = urlencode({"code": code, "state": self.last_authorization["state"]})
        return f"{self.last_authorization['redirect_uri']}?{query}"

    def form(self, request):
        """Record and return the request's form. Return None if the client's id or secret is wrong."""
        form = dict(parse_qsl(request.rfile.read(int(request.headers["content-length"])).decode()))
        basic = base64.b64decode(request.headers.get("authorization", "Basic ")[6:]).decode()
        self.token_requests.append(form)
        in_body = f"{form.get('client_id')}:{form.get('client_secret')}"
        if f"{CLIENT_ID}:{SECRET}" in (basic, in_body):
            return form
        return None

    def _token(self, request):
        if (form := self.form(request)) is None:
            return self.send(request, {"error": "invalid_client"}, 401)
        if form.get("grant_type") == "refresh_token":
            return self.refresh(request, form)
        authorization, claims, key = self.codes.pop(form["code"], ({}, {}, None))
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
        if (
            authorization.get("code_challenge") != challenge.rstrip("=")
            or authorization.get("redirect_uri") != form["redirect_uri"]
        ):
            return self.send(request, {"error": "invalid_grant"}, 400)
        self.send(request, self.issue(authorization, claims, key))

    def issue(self, authorization, claims, key):
        """Return a token response. Claims under "userinfo" go to the userinfo endpoint, not into the ID token."""
        self.userinfo = {"sub": claims.get("sub")} | claims.pop("userinfo", {})
        usual = {"nonce": authorization.get("nonce"), "auth_time": int(clock.now())}
        return {"access_token": "upstream-token", "id_token": self.sign(usual | claims, key)}

    async def press_button(self, person, page, name, action="/sign-in/provider"):
        """Press the named provider's button on the page, and return the authorization URL that it redirects to."""
        redirect = await person.submit(page, action, provider=name)
        assert redirect.status == 303, redirect.text
        return redirect.location

    async def callback_url(self, person, name, claims, key=None, url="/account"):
        """Start signing in from `url`, and return the callback URL without visiting it."""
        authorization_url = await self.press_button(person, await person.get(url), name)
        return self.approve(authorization_url, dict(claims), key)

    async def sign_in(self, person, name, url="/account", **claims):
        """Sign in through this provider, and return the page that answers the callback."""
        return await person.get(await self.callback_url(person, name, claims, url=url))

    async def begin_linking(self, person, name, **claims):
        """Return the page that asks whether to link the account."""
        authorization_url = await self.press_button(person, await person.open("/account"), name, "/account/link")
        return await person.get(self.approve(authorization_url, claims))

    async def link(self, person, name, **claims):
        return await confirm_link(person, await self.begin_linking(person, name, **claims))


async def confirm_link(person, page):
    return await person.submit(page, "/account/link/confirm") if page.has_form("/account/link/confirm") else page
