"""A vendor's hosted MCP server with its own OAuth, shaped after the official SDK's. `tests/servers/vendor.py` is that.

authsrv reaches it through the World's resolver and dialer, which open no socket. The proxy reaches it on loopback.
"""

import json
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx

from authsrv.protocol import secret
from authsrv.proxy.app import Proxy
from tests.support.apps import present
from tests.support.guarded import bearer
from tests.support.processes import web_host
from tests.support.world import RESOURCE

MCP = "https://mcp.vendor.test/mcp"
LOGIN = "https://login.vendor.test"
RESOURCE_METADATA = "https://mcp.vendor.test/.well-known/oauth-protected-resource/mcp"


def answer(status, body, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"content-type": "application/json"} | {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.Response(status, headers=headers, stream=httpx.ByteStream(content))


class Vendor:
    def __init__(self, world):
        self.world = world
        self.resource_metadata = {"resource": MCP, "authorization_servers": [LOGIN], "scopes_supported": ["read"]}
        self.clients = {}
        self.registrations = []
        self.codes = {}
        self.access_tokens = {}
        self.refresh_tokens = {}
        self.token_requests = []
        self.issues_refresh_tokens = True
        self.received = []  # By the MCP server, from the proxy: the method of each message, with its headers.
        challenge = f'Bearer resource_metadata="{RESOURCE_METADATA}"'
        self.answers = world.hosts.answers
        self.answers[MCP] = lambda _: answer(401, {}, www_authenticate=challenge)
        self.answers[RESOURCE_METADATA] = lambda _: answer(200, self.resource_metadata)
        self.metadata = self.serve_login(LOGIN)

    def serve_login(self, issuer):
        """Serve an authorization server there, and return its metadata."""
        metadata = {
            "issuer": issuer,
            "authorization_endpoint": f"{issuer}/authorize",
            "token_endpoint": f"{issuer}/token",
            "registration_endpoint": f"{issuer}/register",
            "scopes_supported": ["read", "write"],
            "token_endpoint_auth_methods_supported": ["client_secret_post", "client_secret_basic"],
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
        }
        self.answers[f"{issuer}/.well-known/oauth-authorization-server"] = lambda _: answer(200, present(metadata))
        self.answers[f"{issuer}/token"] = self._token
        self.answers[f"{issuer}/register"] = self._register
        return metadata

    def requests_to(self, host):
        return [request for request in self.world.hosts.requests if request.headers["host"] == host]

    def _register(self, request):
        self.registrations.append(json.loads(request.content))
        client_id = secrets.token_hex(8)
        self.clients[client_id] = secrets.token_hex(20)
        return answer(201, self.registrations[-1] | {"client_id": client_id, "client_secret": self.clients[client_id]})

    def _token(self, request):
        form = dict(parse_qsl(request.content.decode()))
        self.token_requests.append(form)
        if self.clients.get(form.get("client_id"), "unknown") != form.get("client_secret"):
            return answer(401, {"error": "invalid_client"})
        if form["grant_type"] == "refresh_token":
            grant = self.refresh_tokens.pop(form["refresh_token"], None)
        else:
            grant = self.codes.pop((form["code"], secret.digest(form["code_verifier"]), form["redirect_uri"]), None)
        if grant is None or (grant["client_id"], grant["resource"]) != (form["client_id"], form.get("resource")):
            return answer(400, {"error": "invalid_grant"})
        tokens = {"access_token": secrets.token_hex(20), "expires_in": 3600, "scope": grant.get("scope")}
        self.access_tokens[tokens["access_token"]] = grant
        if self.issues_refresh_tokens:
            tokens["refresh_token"] = secrets.token_hex(20)
            self.refresh_tokens[tokens["refresh_token"]] = grant
        return answer(200, tokens)

    def approve(self, url, user="alice-there", **changes):
        """Act as if the user had signed in at the authorization URL, and return the callback URL."""
        self.asked = dict(parse_qsl(urlsplit(url).query))
        assert self.asked["client_id"] in self.clients
        code = secrets.token_hex(8)
        self.codes[code, self.asked["code_challenge"], self.asked["redirect_uri"]] = self.asked | {"user": user}
        sent_back = {"code": code, "state": self.asked["state"], "iss": url.partition("/authorize")[0]} | changes
        return f"{self.asked['redirect_uri']}?{urlencode(present(sent_back))}"

    async def connect(self, client, person, user="alice-there"):
        """The whole trip. Returns the client's tokens."""
        allowed = await person.decide(await person.open(client.authorization_url()))
        back = await person.get(self.approve(allowed.location, user))
        assert back.status == 303, back.text
        return (await client.redeem(back.returned["code"])).json()

    def serve_mcp(self, request):
        """The tool `write` needs that scope. Every result names the user."""
        message = json.loads(request.rfile.read(int(request.headers["content-length"])))
        self.received.append((message["method"], request.headers))
        grant = self.access_tokens.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if grant is None:
            return request.reply(401, b"{}", www_authenticate='Bearer error="invalid_token"')
        if message.get("params", {}).get("name") == "write" and "write" not in grant["scope"].split():
            return request.reply(403, b"{}", www_authenticate='Bearer error="insufficient_scope", scope="write"')
        result = {"content": [{"type": "text", "text": grant["user"]}]}
        request.reply(200, json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode())


class Proxied:
    """The proxy before the vendor, in this process."""

    def __init__(self, world, vendor, monkeypatch, **options):
        host = world.stack.enter_context(web_host())
        host.answers["/mcp"] = vendor.serve_mcp
        monkeypatch.setenv("SECRET", world.resource_secret)
        upstream = {"url": f"{host.url}/mcp", "issuer": world.issuer, "resource": RESOURCE, "secret_env": "SECRET"}
        proxy = Proxy([upstream | {"connection": {"service": "tracker"}} | options])
        proxy.guards[0].tokens.issuer.call_in_process(world.app)
        world.stack.push_async_callback(proxy.aclose)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(proxy), base_url="https://notes.test")
        self.ran = []

    async def call(self, token, message, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return await self.http.post("/mcp", json=message, headers=bearer(token) | headers)
