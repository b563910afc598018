"""Agents' grants over real sockets, with clients that we did not write."""

import asyncio
import json
import re
import subprocess
from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client
from mcp.client import oauth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import expect

from authsrv.server.manage.apps import clients
from authsrv.server.manage.records import grants
from authsrv.server.manage.servers import resources
from tests.support import agents
from tests.support.apps import CALLBACK
from tests.support.browser import look, sign_in
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, script
from tests.support.sdk import RawSession, static_app
from tests.support.upstream import CLIENT_ID, Upstream


@pytest.fixture
def notes(live):
    live.add_user("alice")
    live.serve(dpop_nonces=True)
    url = live.serve_app("tests.servers.whoami", SDK="mcp", GUARD='{"dpop_nonces": true}')
    live.add_resource(url)
    return url


async def whoami(url, auth):
    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        return json.loads((await client.call_tool("whoami", {})).content[0].text)


async def test_the_official_sdk_calls_a_tool_as_a_machine_and_with_an_id_jag(live, notes):
    wanted = clients.StaticClient(
        "Agent", grants=["client_credentials", "id_jag"], resources=[notes], scopes=["notes:read"]
    )
    agent, secret = live.manage(clients.add, wanted)
    corp = Upstream(live)
    flags = ["--issuer", corp.issuer, "--client-id", CLIENT_ID, "--allow-private", "--join-everyone"]
    live.cli("provider", "add", "corp", *flags, "--vouch-client", agent.id, "--vouch-resource", notes)
    credentials = {"issuer": live.issuer, "client_id": agent.id, "client_secret": secret}

    async def id_jag(context):
        claims = {"sub": "b1", "preferred_username": "bob", "jti": "1", "client_id": context.client_id}
        return corp.sign(claims | {"aud": context.issuer, "resource": context.resource}, typ="oauth-id-jag+jwt")

    settings = oauth.ServerSettings(
        client=oauth.RegisteredClient(**credentials),
        issuer=live.issuer,
        grant=oauth.jwt_bearer(id_jag),
        scopes=["notes:read"],
    )
    app = oauth.OAuthApp("Agent", store=oauth.InMemoryOAuthStore(), server_settings={notes: settings})

    machine = await whoami(notes, oauth.ClientCredentialsAuth(notes, scopes=["notes:read"], **credentials))
    person = await whoami(notes, app.auth(notes, user_id="bob"))

    assert [(one["machine"], one["username"]) for one in (machine, person)] == [(True, None), (False, "bob")]


async def test_openid_client_does_the_device_grant_a_pushed_request_and_dpop(live, notes, browser, http):
    wanted = clients.StaticClient("Terminal", True, [CALLBACK], ["authorization_code", "device_code"])
    live.manage(resources.change, notes, personal_tokens=True)
    page = await browser.new_page()
    alice = Person(http(), "alice", PASSWORD)

    async with script("agent.mjs", live.issuer, live.manage(clients.add, wanted)[0].id, notes) as talk:
        await page.goto(f"{live.issuer}/device?user_code={(await talk()).lower()}")
        await sign_in(page, "alice")
        for button, shot in (("Continue", "device"), ("Allow", "consent-device")):
            await expect(page.get_by_role("button", name=button)).to_be_visible()
            await look(page, shot)
            await page.get_by_role("button", name=button).click()
        await expect(page.get_by_role("heading")).to_have_text("Device connected")
        said = json.loads(await talk((await alice.decide(await alice.open(await talk()))).location))

    assert ["alice" in answer for answer in said["answers"][:2]] == [True, True], said
    assert said["answers"][2:] == ["401 invalid_token"] * 2
    assert set(said["nonces"]) == {live.issuer, notes.removesuffix("/mcp")}

    await page.goto(f"{live.issuer}/account")
    await page.get_by_role("link", name="Make a token").click()
    await page.get_by_label("What it is for").fill("Nightly job")
    await look(page, "token-form")
    await page.get_by_role("button", name="Make the token").click()
    session = await RawSession(http(), notes, await page.locator(".secret").inner_text()).open()
    assert "alice" in await session.call("whoami")
    await look(page, "token-made")
    await page.get_by_role("link", name="Done").click()
    await look(page, "account-tokens")


async def test_one_server_calls_another_and_a_revocation_cuts_off_both(live, http):
    live.add_user("alice")
    live.serve()
    notes = live.serve_app("examples.notes")
    port = free_port()
    live.add_resource(notes)
    front = f"http://localhost:{port}/mcp"
    secret = live.cli("resource", "add", front, "--exchange", f"{notes}=notes:read", "--json")["secret"]
    live.serve_app("examples.briefing", port=port, SECRET=secret, NOTES=notes)
    token = (await static_app(live, http(), front).connect(Person(http(), "alice", PASSWORD)))["access_token"]

    assert f"sees alice through {front}" in await (await RawSession(http(), front, token).open()).call("briefing")
    exchanged = (await agents.exchange(SimpleNamespace(http=http(base_url=live.issuer)), secret, token, notes)).json()
    await RawSession(http(), notes, exchanged["access_token"]).open()

    live.manage(grants.revoke, grants.Which(resource=front))
    await asyncio.sleep(2)  # A guard never decides on older knowledge, however slow the machine.

    for url, held in ((front, token), (notes, exchanged["access_token"])):
        assert (await http().post(url, json={}, headers=bearer(held))).status_code == 401


async def test_the_token_command_signs_in_by_browser_or_by_device_code(live, notes, http):
    live.cli("policy", "add", "loopback", "--verdict", "allow", "--grant", "device_code")
    alice = Person(http(base_url=live.issuer), "alice", PASSWORD)

    for flags in ([], ["--device"]):
        options = {"env": live.env | {"BROWSER": "true"}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            *live.authsrv, "token", notes.removeprefix("http://"), *flags, **options
        )
        said = (await process.stderr.readline()).decode()
        if flags:
            await alice.decide(await agents.type_code(alice, said.split()[-1]))
        else:
            await alice.get((await alice.decide(await alice.open(re.search(r"http\S+", said)[0]))).location)
        printed, _ = await process.communicate()

        assert "alice" in await (await RawSession(http(), notes, printed.decode().strip()).open()).call("whoami")
