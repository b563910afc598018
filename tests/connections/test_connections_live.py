"""Connections with the official client, Chromium, a real OAuth provider and several replicas."""

import asyncio
import json
import time

import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from playwright.async_api import expect

from authsrv.server.connections import vault
from authsrv.server.core.db.models import Connection
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from authsrv.server.manage.servers import services
from tests.support.backups import decrypted
from tests.support.browser import look, sign_in, sign_in_at_provider
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, mcp1_python
from tests.support.sdk import static_app
from tests.support.services import Service
from tests.support.upstream import CLIENT_ID, SECRET

REVISIONS = {"2025-11-25": "legacy", "2026-07-28": "auto"}
KEY = "sk-0123456789abcdef"


async def call_and_connect(url, token, revision, tool, connect):
    """Call the tool, and run `connect` on the link that it elicits. Return its answer and every byte received."""
    received = []
    opened = []

    async def elicit(_, params):
        opened.append(asyncio.create_task(connect(params.url)))
        return types.ElicitResult(action="accept")

    class Tap(httpx2.AsyncByteStream):
        def __init__(self, response):
            self.stream = response.stream
            response.stream = self
            received.append(repr(response.headers.raw).encode())

        async def __aiter__(self):
            async for chunk in self.stream:
                received.append(chunk)
                yield chunk

        async def aclose(self):
            await self.stream.aclose()

    async def tap(response):
        Tap(response)

    async with (
        asyncio.timeout(90),
        httpx2.AsyncClient(headers=bearer(token), trust_env=False, timeout=60, event_hooks={"response": [tap]}) as http,
        Client(
            streamable_http_client(url, http_client=http), mode=REVISIONS[revision], elicitation_callback=elicit
        ) as client,
    ):
        assert client.protocol_version == revision
        if revision == "2025-11-25":
            with pytest.raises(MCPError) as raised:
                await client.call_tool(tool, {})
            assert raised.value.code == -32042
            await elicit(None, types.ElicitRequestURLParams.model_validate(raised.value.data["elicitations"][0]))
        result = await client.call_tool(tool, {})
        await asyncio.gather(*opened)
    assert opened
    assert not result.is_error, result
    return result.content[0].text, b"".join(received)


async def new_user(live, http, resource, name, **options):
    live.add_user(name, **options)
    person = Person(http(), name, PASSWORD)
    return person, (await static_app(live, http(), resource).connect(person))["access_token"]


def new_resource(live):
    port = free_port()
    return port, f"http://localhost:{port}/mcp", live.add_resource(f"http://localhost:{port}/mcp")


def assert_kept_secret(live, traffic):
    """Assert that no stored credential is in the traffic, a backup, an export or a log. Return the credentials."""
    with open_instance(Settings(**live.database)) as instance, instance.database.snapshot() as db:
        stored = [vault.read(instance.keys, connection) for connection in db.query(Connection)]
    live.cli("backup", "backup.gz")
    written = [decrypted(live.folder / "backup.gz", Settings(**live.database)), traffic, live.cli("export").encode()]
    written += [log.read_bytes() for log in live.logs.values()]
    assert stored
    secrets = [credential.value for credential in stored]
    secrets += [credential.refresh_token for credential in stored if credential.refresh_token]
    for secret in secrets:
        assert not any(secret.encode() in output for output in written)
    return stored


async def test_the_example_reads_each_users_profile_at_a_real_provider(live, http, browser):
    issuer = live.serve(access_log="on")
    port, url, secret = new_resource(live)
    provider = live.real_provider(f"{issuer}/services/github/callback")
    traffic = b""
    flags = ["--issuer", provider, "--client-id", CLIENT_ID, "--secret-stdin", "--allow-private", "--resource", url]
    live.cli("service", "add", "github", *flags, "--scope", "openid profile", "--preset", "oauth", stdin=SECRET)
    live.serve_app("examples.github_profile", port=port, SECRET=secret, PROFILE_URL=f"{provider}/me")

    for revision, name in zip(REVISIONS, ("alice", "bob"), strict=True):
        page = await browser.new_page()
        _, token = await new_user(live, http, url, name, role="admin")

        async def connect(link, page=page, name=name):
            await page.goto(link)
            await sign_in(page, name)
            if name == "alice":
                await look(page, "connect-service")
            await page.get_by_role("button", name="Connect").click()
            await sign_in_at_provider(page, f"{name}-there")
            await expect(page.get_by_role("heading", name="GitHub is connected")).to_be_visible()

        profile, received = await call_and_connect(url, token, revision, "my_profile", connect)
        assert json.loads(profile)["sub"] == f"{name}-there"
        traffic += received
    stored = assert_kept_secret(live, traffic)

    await look(page, "service-connected")
    for path, name in (
        ("admin/services", "services"),
        ("admin/do/services", "form-service"),
        ("account", "account-connections"),
    ):
        await page.goto(f"{issuer}/{path}")
        await look(page, name)
    await page.get_by_role("button", name="Remove GitHub").click()
    await expect(page.get_by_text("revoked at the service")).to_be_visible()
    statuses = [
        (await http().get(f"{provider}/me", headers=bearer(credential.value))).status_code for credential in stored
    ]
    assert sorted(statuses) == [200, 401]


@pytest.mark.parametrize("sdk", ["mcp", "fastmcp", "mcp1", "proxy"])
async def test_a_user_pastes_an_api_key(live, http, browser, sdk):
    issuer = live.serve()
    port, url, secret = new_resource(live)
    traffic = b""
    live.cli("service", "add", "weather", "--api-key", "--resource", url, "--instructions", "It is under Settings.")
    if sdk == "proxy":
        (live.folder / "proxy.toml").write_text(
            f'port = {port}\n[[upstream]]\nurl = "{live.serve_app("tests.servers.one_key")}"\nissuer = "{issuer}"\n'
            f'resource = "{url}"\nsecret_env = "SECRET"\nconnection = {{ service = "weather", header = "X-API-Key" }}'
        )
        live.spawn([*live.authsrv, "proxy", "--config", "proxy.toml"], port, SECRET=secret)
    else:
        python = {"python": mcp1_python()} if sdk == "mcp1" else {}
        live.serve_app("tests.servers.whoami", port=port, SDK=sdk, GUARD=json.dumps({"secret": secret}), **python)

    revisions = ["2025-11-25"] if sdk == "mcp1" else REVISIONS
    for revision, name in zip(revisions, ("alice", "bob"), strict=False):
        page = await browser.new_page()
        _, token = await new_user(live, http, url, name)

        async def connect(link, page=page, name=name):
            await page.goto(link)
            await sign_in(page, name)
            if sdk == "mcp" and name == "alice":
                await look(page, "connect-api-key")
            await page.get_by_label("API key").fill(KEY + name)
            await page.keyboard.press("Enter")
            await expect(page.get_by_role("heading", name="Weather is connected")).to_be_visible()

        length, received = await call_and_connect(url, token, revision, "key_length", connect)
        assert int(length) == len(KEY + name)
        traffic += received
    assert_kept_secret(live, traffic)


@pytest.mark.sql
async def test_twenty_calls_across_two_replicas_refresh_once(live, http, stack):
    issuer = live.serve()
    other_port = free_port()
    _, url, secret = new_resource(live)
    crm = Service(stack)
    live.serve(port=other_port, issuer=issuer)
    live.manage(services.put, services.NewService("crm", [url], **crm.options))
    alice, token = await new_user(live, http, url, "alice")

    async def ask(replica):
        form = {"service": "crm", "token": token}
        return (await http().post(f"{replica}/connections", data=form, headers=bearer(secret))).json()

    crm.expires_in = 1
    await crm.connect(alice, (await ask(issuer))["url"])
    crm.expires_in = 3600
    crm.delay = 0.5
    time.sleep(1)

    answers = await asyncio.gather(*map(ask, [issuer, f"http://localhost:{other_port}"] * 10))
    assert [answer["credential"] for answer in answers] == [crm.issued[1]["access_token"]] * 20
    assert crm.refreshes == 1
