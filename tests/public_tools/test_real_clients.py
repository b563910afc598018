"""The official clients call a public tool with no account, and sign in at a protected one."""

import sys

import pytest
from playwright.async_api import expect

from tests.support.browser import look, sign_in
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, mcp1_python, script, wait_until
from tests.support.sdk import Approver, official_client


def start(live, way):
    """Return the resource's URL."""
    live.add_user("alice", role="admin")
    if way == "share":
        live.issuer = ""
        return live.share("--public-tool", "search", live.serve_app("tests.servers.shop", SDK="mcp", BARE="1"))
    live.serve()
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    secret = live.add_resource(url)
    if way == "proxy":
        upstream = live.serve_app("tests.servers.shop", SDK="mcp", BARE="1")
        flags = ["--issuer", live.issuer, "--resource", url, "--port", str(port), "--workers", "2"]
        command = [*live.authsrv, "proxy", upstream, *flags, "--public-tool", "search"]
        live.spawn(command, port, AUTHSRV_RESOURCE_SECRET=secret)
        return url
    python = mcp1_python() if way == "mcp1" else sys.executable
    return live.serve_app("tests.servers.shop", python, port, SDK=way, SECRET="" if way == "fastmcp" else secret)


@pytest.mark.parametrize("way", ["mcp", "fastmcp", "mcp1", "proxy", "share"])
async def test_each_client_signs_in_only_at_checkout(live, http, way):
    url = start(live, way)
    alice = Person(http(), "alice", PASSWORD)

    for mode in ("legacy", "auto"):
        approver = Approver(alice)
        async with official_client(url, approver, mode=mode) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["search", "checkout"]
            assert (await client.call_tool("search", {"words": "cup"})).content[0].text == "cup for None"
            assert approver.tasks == []
            assert (await client.call_tool("checkout", {"item": "cup"})).content[0].text == "cup sold to alice"
            assert (await client.call_tool("search", {"words": "tea"})).content[0].text == "tea for alice"
            assert len(approver.tasks) == 1
    async with official_client(f"{url}?sign-in", Approver(alice)) as client:
        assert (await client.call_tool("search", {"words": "cup"})).content[0].text == "cup for alice"

    for kind in ("1", "legacy", "auto"):
        async with script("late_client.mjs", url, kind) as talk:
            assert await talk() == "cup for None"
            approved = await alice.decide(await alice.open(await talk()))
            assert await talk(approved.location) == "cup sold to alice"


async def test_the_example_scores_100_and_its_pages_say_what_is_public(live, browser):
    live.add_user("alice", role="admin")
    live.serve()
    port = free_port()
    secret = live.add_resource(f"http://localhost:{port}/mcp")
    url = live.serve_app("examples.catalogue", port=port, AUTHSRV_RESOURCE_SECRET=secret)

    outcome = live.cli("check", url, "--json")
    assert outcome["score"] == 100
    connects = {client["client"]: (client["connects"], client["why"]) for client in outcome["clients"]}
    assert connects["Python SDK 2"] == ("yes", "by registering")
    assert connects["Codex"] == ("maybe", f"it may not sign in once it has connected: give it {url}?sign-in")
    assert live.cli("check", f"{url}?sign-in", "--json")["score"] == 100

    async with official_client(url, Approver(None)) as client:
        assert "For a visitor: cup" in (await client.call_tool("search", {"words": "cup"})).content[0].text
    wait_until(lambda: live.cli("call", "list", "--json"), "the call log")
    live.cli("token", url, "--user", "alice")
    short_name = live.cli("resource", "list", "--json")[0]["short_name"]
    page = await browser.new_page()
    await page.goto(f"{live.issuer}/servers")
    await sign_in(page, "alice")
    for path, words in {
        "servers": "Some of its tools need no sign-in",
        "account": "An admin made this token for your account",
        f"admin/servers/{short_name}/access": "Anyone may call these without signing in",
        "admin/calls": "not signed in",
    }.items():
        await page.goto(f"{live.issuer}/{path}")
        await expect(page.get_by_text(words)).to_be_visible()
        await look(page, f"public-{path.rpartition('/')[2]}")
