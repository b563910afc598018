"""Talking MCP over real sockets: by hand, and with the official client."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from authsrv.manage import clients
from tests.support.apps import CALLBACK, App
from tests.support.guarded import bearer

ACCEPT = {"accept": "application/json, text/event-stream"}


def static_app(live, http, resource):
    client, _ = live.manage(clients.add, clients.StaticClient("Test", public=True, redirect_uris=[CALLBACK]))
    return App(http, live.issuer, resource, client.id)


def messages(response):
    if response.headers["content-type"].startswith("application/json"):
        return [response.json()]
    return [
        json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:") and line[5:].strip()
    ]


class RawSession:
    def __init__(self, http, url, token, version="2025-11-25", **headers):
        self.http, self.url, self.token, self.version, self.headers = http, url, token, version, ACCEPT | headers

    async def send(self, method, params=None, id=1):
        message = {"jsonrpc": "2.0", "method": method, "params": params or {}} | ({"id": id} if id else {})
        return await self.http.post(self.url, json=message, headers=self.headers | bearer(self.token))

    async def open(self):
        hello = {"protocolVersion": self.version, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        response = await self.send("initialize", hello)
        assert response.status_code == 200, response.text
        self.headers |= {name: value for name, value in response.headers.items() if name == "mcp-session-id"}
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
        self.person, self.tasks, self.ticked = person, [], []

    async def __call__(self, url):
        self.tasks.append(asyncio.create_task(self.allow(url)))

    async def allow(self, url):
        first = await self.person.get(url)
        page = await self.person.open(first.location or url)
        self.ticked.append([name for name, ticked in page.checkboxes.items() if ticked])
        await self.person.get((await self.person.decide(page)).location)


@asynccontextmanager
async def official_client(url, approver, auth_options=None, **options):
    auth = BrowserAuth("Test client", open_url=approver, **auth_options or {})
    async with (
        asyncio.timeout(60),
        httpx2.AsyncClient(auth=auth, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client
        await asyncio.gather(*approver.tasks)
