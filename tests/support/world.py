"""A server in this process, reached over ASGI. Only the clock and remote hosts are stand-ins."""

import asyncio
import functools
import json
import time
from ipaddress import ip_address

import httpx
from sqlalchemy import select

from authsrv.server.accounts import passwords
from authsrv.server.core.db.models import ApiKey, Base
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from authsrv.server.jobs.job_clock import JobClock
from authsrv.server.manage.apps import clients, policy
from authsrv.server.manage.people import users
from authsrv.server.manage.servers import resources
from authsrv.server.manage.system import api_keys
from authsrv.server.web.app import App as Server
from tests.support import operations
from tests.support.apps import CALLBACK, App, present
from tests.support.people import PASSWORD, Person

ISSUER = "https://auth.test"
RESOURCE = "https://notes.test/mcp"
SCOPES = {"notes:read": "Read your notes", "notes:write": "Change your notes"}
DOCUMENT = "https://app.test/client.json"
PUBLIC_ADDRESS = "93.184.216.34"  # Only ever data: no socket is opened to it.
DAY = 86400

password_hash = functools.cache(passwords.make_hash)


class Time:
    offset = 0
    error = 0  # How far the wall clock is ahead of the time that has really passed.
    frozen = None

    def advance(self, seconds):
        self.offset += seconds

    def freeze(self):
        self.frozen = time.time()

    def time(self):
        return (self.frozen or time.time()) + self.offset + self.error

    def monotonic(self):
        return time.monotonic() + self.offset


class Hosts(httpx.AsyncBaseTransport):
    """The internet as the fetcher sees it: a resolver and a dialer that record, and open no socket."""

    def __init__(self):
        self.answers = {}
        self.addresses = {}
        self.lookups = []
        self.requests = []

    async def resolve(self, host):
        self.lookups.append(host)
        found = self.addresses.get(host, [PUBLIC_ADDRESS])
        if isinstance(found, Exception):
            raise found
        return [ip_address(address) for address in found]

    def serve(self, url, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        self.answers[url] = lambda _: httpx.Response(status, headers=headers, stream=httpx.ByteStream(body))

    def fail(self, url, error=None):
        def raise_it(_):
            raise error or httpx.ConnectError("refused")

        self.answers[url] = raise_it

    def count(self, url):
        return sum(self._url(request) == url for request in self.requests)

    def _url(self, request):
        return f"{request.url.scheme}://{request.headers['host']}{request.url.raw_path.decode()}"

    async def handle_async_request(self, request):
        self.requests.append(request)
        await asyncio.sleep(0.001)
        url = self._url(request)
        answer = self.answers.get(url) or self.answers.get(url.partition("?")[0])
        return answer(request) if answer else httpx.Response(404, stream=httpx.ByteStream(b""))


def document(url=DOCUMENT, **changes):
    return present({"client_id": url, "client_name": "Example App", "redirect_uris": [CALLBACK]} | changes)


class World:
    @classmethod
    async def start(cls, stack, **settings):
        world = cls()
        world.stack = stack
        world.settings = {"issuer": ISSUER} | settings
        world.instance = stack.enter_context(open_instance(Settings(**world.settings)))
        world.issuer = world.instance.settings.issuer
        world.app = Server(world.instance)
        world.http = world.connection()
        await world.instance.database.write(world.instance.uptime.beat)
        world.job_clock = await world.instance.database.read(JobClock)
        return world

    @functools.cached_property
    def hosts(self):
        hosts = Hosts()
        self.instance.fetcher.resolver = hosts.resolve
        self.instance.fetcher.transport = hosts
        return hosts

    def connection(self, address="198.51.100.1", **options):
        transport = httpx.ASGITransport(self.app, client=(address, 1234))
        return httpx.AsyncClient(transport=transport, base_url=self.issuer, trust_env=False, **options)

    def person(self, name, password=PASSWORD, **options):
        _ = self.hosts
        return Person(self.connection(**options), name, password)

    def manage(self, function, *args, **kwargs):
        return operations.manage(self.instance, function, *args, **kwargs)

    def add_user(self, name, **options):
        self.manage(users.add, name, password_hash(PASSWORD), **options)
        return Person(self.connection(), name, PASSWORD)

    def add_resource(self, url, scopes=None, defaults=(), **options):
        return self.manage(resources.add, resources.NewResource(url, scopes or {}, defaults, **options))[1]

    def add_rule(self, pattern, verdict, **options):
        return self.manage(policy.add, policy.NewRule(pattern, verdict, **options)).effect

    def client(self, client_id, secret=None, redirect_uri=CALLBACK):
        return App(self.http, self.issuer, RESOURCE, client_id, secret, redirect_uri)

    def add_client(self, redirect_uri=CALLBACK, **options):
        client, secret = self.manage(clients.add, clients.StaticClient("Wiki", redirect_uris=[redirect_uri], **options))
        return self.client(client.id, secret, redirect_uri)

    async def register(self, **changes):
        sent = present({"redirect_uris": [CALLBACK], "token_endpoint_auth_method": "none"} | changes)
        response = await self.http.post("/register", json=sent)
        assert response.status_code == 201, response.text
        reply = response.json()
        client = self.client(reply["client_id"], reply.get("client_secret"), reply["redirect_uris"][0])
        client.registration = reply
        return client

    def publish(self, url=DOCUMENT, headers=None, **changes):
        published = document(url, **changes)
        self.hosts.serve(url, published, **(headers or {}))
        return self.client(url, redirect_uri=(published.get("redirect_uris") or [CALLBACK])[0])

    async def introspect(self, token, secret=None):
        headers = {"authorization": f"Bearer {secret or self.resource_secret}"}
        return (await self.http.post("/introspect", data={"token": token}, headers=headers)).json()

    def api(self, role="admin"):
        key = self.manage(api_keys.add, api_keys.NewApiKey(f"{role} {len(self.rows(ApiKey))}", role))
        http = self.connection(headers={"authorization": f"Bearer {key}"})
        http.base_url = f"{self.issuer}/admin/api/v1"
        return http

    async def steps(self):
        """Every step of every attempt in the timeline."""
        api = self.api()
        listed = (await api.get("/attempts")).json()["items"]
        return [step for one in listed for step in (await api.get(f"/attempts/{one['id']}")).json()["steps"]]

    def rows(self, model):
        with self.instance.database.snapshot() as db:
            return db.scalars(select(model)).all()

    def dump(self):
        with self.instance.database.snapshot() as db:
            return repr([db.execute(select(table)).all() for table in Base.metadata.sorted_tables])
