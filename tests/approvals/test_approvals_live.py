"""Approvals with real processes: the official client, Chromium with a virtual passkey, and several replicas."""

import asyncio
import re

import pytest
from mcp import types
from mcp.shared.exceptions import MCPError
from playwright.async_api import expect
from sqlalchemy import update

from authsrv.server.core.db.models import Approval
from tests.support.approvals import decide, link_in
from tests.support.browser import add_virtual_passkey, look, sign_in
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, stop
from tests.support.sdk import Approver, RawSession, official_client, static_app
from tests.support.tools import add_rule

OPTIONS = {
    "reason": "Old.\nSee gpj.\u202eexe ",
    "notify": ["bob@example.com", "שלום"],
    "keep": {"days": 30, "log": False},
}


def runs(live):
    return (live.folder / "runs").read_text().splitlines()


def set_up(live, **conditions):
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    secret = live.add_resource(url)
    add_rule(live, "delete_*", "ask", url=url, **conditions)
    live.add_user("alice", role="admin")
    (live.folder / "runs").touch()
    live.env["RUNS"] = str(live.folder / "runs")
    live.serve()
    return port, url, secret


@pytest.mark.parametrize("deployment", ["guard", "proxy"])
async def test_a_person_approves_with_a_passkey_and_the_call_runs_once(live, http, browser, deployment):
    port, url, secret = set_up(live, passkey=True)
    if deployment == "guard":
        live.serve_app("tests.servers.counting", port=port, SECRET=secret)
    else:
        flags = ["--issuer", live.issuer, "--resource", url, "--port", str(port)]
        upstream = live.serve_app("tests.servers.counting")
        live.spawn([*live.authsrv, "proxy", upstream, *flags], port, AUTHSRV_RESOURCE_SECRET=secret)
    page = await browser.new_page()
    await add_virtual_passkey(page)
    await page.goto(f"{live.issuer}/account")
    await sign_in(page, "alice")
    await page.get_by_role("button", name="Add a passkey").click()
    await expect(page.get_by_text("Your passkey is added")).to_be_visible()
    opened = []

    async def press(link, button="Allow with a passkey", heading="The call (is|was) allowed"):
        await page.goto(link)
        await page.get_by_role("button", name=button).click()
        await expect(page.locator("h1")).to_have_text(re.compile(heading))

    async def elicit(_, params):
        if params.mode == "url":
            opened.append(asyncio.create_task(press(params.url)))
        return types.ElicitResult(action="accept")

    def connect(mode, **options):
        return official_client(url, Approver(Person(http(), "alice", PASSWORD)), seconds=120, mode=mode, **options)

    async with connect("auto", elicitation_callback=elicit) as client:
        assert client.protocol_version == "2026-07-28"
        assert not (await client.call_tool("delete_note", {"title": "one"})).is_error
        await opened[-1]
        assert not (await client.call_tool("delete_folder", {"title": "two"})).is_error
        await opened[-1]
    async with connect("legacy", elicitation_callback=elicit) as client:
        with pytest.raises(MCPError) as raised:
            await client.call_tool("delete_note", {"title": "three"})
        await elicit(None, types.ElicitRequestURLParams.model_validate(raised.value.data["elicitations"][0]))
        assert not (await client.call_tool("delete_note", {"title": "three"})).is_error
        await opened[-1]
    assert len(opened) == 3

    for mode in ("legacy", "auto"):
        async with connect(mode) as client:
            arguments = {"title": mode, "options": OPTIONS}
            await press(link_in((await client.call_tool("delete_note", arguments)).content[0].text))
            assert not (await client.call_tool("delete_note", arguments)).is_error
            second_link = link_in((await client.call_tool("delete_note", arguments)).content[0].text)
            if (mode, deployment) == ("auto", "guard"):
                await look_at_pages(page, live.issuer, second_link)
            await press(second_link, "Deny", "The call is denied")
            assert "That is final" in (await client.call_tool("delete_note", arguments)).content[0].text
    if deployment == "guard":
        await look(page, "approval-denied")

    assert runs(live) == [f"Deleted {title}" for title in ("one", "two with its notes", "three", "legacy", "auto")]


async def look_at_pages(page, issuer, link):
    for name in ("approvals", "calls", "tool-rules"):
        await page.goto(f"{issuer}/admin/{name}")
        await look(page, f"approval-console-{name}")
    await page.goto(f"{issuer}/account")
    await look(page, "approval-account")
    await page.get_by_role("link", name="Decide").click()
    await expect(page).to_have_url(link)
    await look(page, "approval")


async def test_twenty_retries_across_two_guards_and_two_replicas_run_once(live, http):
    port, url, secret = set_up(live)
    issuer = live.issuer
    replica_ports = [live.port, free_port()]
    live.serve(port=replica_ports[1], issuer=issuer)
    live.add_user("bob")
    guard_ports = [port, free_port()]
    for guard_port, replica_port in zip(guard_ports, replica_ports, strict=True):
        env = {"RESOURCE": url, "SECRET": secret, "STATELESS": "1", "CONNECT_TO": f"http://localhost:{replica_port}"}
        live.serve_app("tests.servers.counting", port=guard_port, **env)
    alice = Person(http(), "alice", PASSWORD)
    app = static_app(live, http(), url)

    async def sessions(app, person):
        token = (await app.connect(person))["access_token"]
        return [RawSession(http(), f"http://localhost:{guard_port}/mcp", token) for guard_port in guard_ports]

    guards = await sessions(app, alice)
    strangers = await sessions(app, Person(http(), "bob", PASSWORD)) + await sessions(
        static_app(live, http(), url), alice
    )

    async def twenty(title):
        return await asyncio.gather(*(guard.call("delete_note", title=title) for guard in guards * 10))

    async def approve(title):
        [link] = set(map(link_in, await twenty(title)))
        await decide(alice, link)

    await approve("one")
    assert link_in(await guards[0].call("delete_note", title="One"))
    for stranger in strangers:
        assert link_in(await stranger.call("delete_note", title="one"))
    assert runs(live) == []
    answers = await twenty("one")
    assert answers.count("Deleted one") == 1
    assert len(set(map(link_in, answers))) == 2  # None, and the one link that the other 19 share.

    await approve("expired")
    live.manage(lambda op: op.db.execute(update(Approval).where(Approval.state == "allowed").values(expires_at=1)))
    assert all(map(link_in, await twenty("expired")))

    await approve("outage")
    for replica_port in replica_ports:
        stop(live.processes[replica_port])
    assert all("cannot be used just now" in answer for answer in await twenty("outage"))
    assert runs(live) == ["Deleted one"]
