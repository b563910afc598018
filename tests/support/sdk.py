"""Talking MCP over real sockets: by hand, and with the official client."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from authsrv.server.manage.apps import clients
from tests.support.apps import CALLBACK, App
from tests.support.guarded import bearer

ACCEPT = {"accept": "application/json, text/event-stream"}


def static_app(live, http, resource):
    client, _ = live.manage(clients.add, clients.StaticClient("Test", public=True, redirect_uris=[CALLBACK]))
    return App(http, live.issuer, resource, client.id)


def messages(response):
    """The JSON-RPC messages in a JSON body or an event stream."""
    if response.headers["content-type"].startswith("application/json"):
        return [response.json()]
    payloads = [line.removeprefix("data:") for line in response.text.splitlines() if line.startswith("data:")]
    return [json.loads(payload) for payload in payloads if payload.strip()]


class RawSession:
    """An MCP session without an SDK, for the protocol versions that have sessions."""

    def __init__(self, http, url, token, version="2025-11-25", **headers):
        self.http = http
        self.url = url
        self.token = token
        self.version = version
        self.headers = ACCEPT | headers

    async def send(self, method, params=None, id=1):
        message = {"jsonrpc": "2.0", "method": method, "params": params or {}}
        if id:
            message["id"] = id
        return await self.http.post(self.url, json=message, headers=self.headers | bearer(self.token))

    async def open(self):
        hello = {"protocolVersion": self.version, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        response = await self.send("initialize", hello)
        assert response.status_code == 200, response.text
        if "mcp-session-id" in response.headers:
            self.headers["mcp-session-id"] = response.headers["mcp-session-id"]
        if self.version != "2025-03-26":
            self.headers["mcp-protocol-version"] = self.version
        assert (await self.send("notifications/initialized", id=None)).status_code == 202
        return self

    async def call(self, tool, **arguments):
        response = await self.send("tools/call", {"name": tool, "arguments": arguments})
        assert response.status_code == 200, response.text
        return messages(response)[-1]["result"]["content"][0]["text"]


class Approver:
    """A person who allows whatever the SDK opens in the browser."""

    def __init__(self, person):
        self.person = person
        self.tasks = []
        self.ticked = []  # For each consent page, the scopes that were ticked.

    async def __call__(self, url):
        self.tasks.append(asyncio.create_task(self.allow(url)))

    async def allow(self, url):
        first = await self.person.get(url)
        page = await self.person.open(first.location or url)
        self.ticked.append([name for name, ticked in page.checkboxes.items() if ticked])
        decision = await self.person.decide(page)
        await self.person.get(decision.location)


@asynccontextmanager
async def official_client(url, approver, auth_options=None, seconds=60, event_hooks=None, verify=True, **options):
    new_http_client = partial(httpx2.AsyncClient, trust_env=False, verify=verify)
    auth = BrowserAuth("Test client", open_url=approver, http_client_factory=new_http_client, **(auth_options or {}))
    async with (
        asyncio.timeout(seconds),
        new_http_client(auth=auth, timeout=seconds, event_hooks=event_hooks) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client
        await asyncio.gather(*approver.tasks)
