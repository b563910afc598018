"""Guards and servers of different releases work together."""

import asyncio
import sys

import pytest

from tests.support.apps import CALLBACK, App
from tests.support.console import post
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, released_python, stop
from tests.support.sdk import RawSession
from tests.support.upstream import CLIENT_ID, SECRET, Upstream


@pytest.mark.parametrize("older", ["guard", "server"])
async def test_calls_reports_and_revocations_work_with_release_0_1_0(live, http, older):
    del live.env["PYTHONPATH"]  # Each Python must find its own authsrv.
    server_python = released_python() if older == "server" else sys.executable
    guard_python = released_python() if older == "guard" else sys.executable
    live.authsrv = [server_python, "-m", "authsrv"]
    for name in [name for name in live.env if name.startswith("AUTHSRV_")]:
        del live.env[name]  # The test's own database is of this release.
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    secret = live.cli("resource", "add", url, "--scope", "notes:read", "--json")["secret"]
    live.cli("user", "add", "alice", "--group", "chess", "--password-stdin", stdin=PASSWORD)
    client_id = live.cli("client", "add", "Test", "--public", "--redirect-uri", CALLBACK, "--json")["client_id"]
    app = App(http(), live.serve(), url, client_id)
    live.serve_copy("tests/servers/whoami.py", guard_python, port=port, SDK="mcp", GUARD=f'{{"secret": "{secret}"}}')
    tokens = await app.connect(Person(http(), "alice", PASSWORD))
    session = await RawSession(http(), url, tokens["access_token"]).open()

    async def becomes_refused():
        async with asyncio.timeout(30):
            while (await session.send("ping")).status_code != 401:
                await asyncio.sleep(0.1)

    assert "alice" in await session.call("whoami")
    live.cli("user", "leave", "alice", "chess")
    await becomes_refused()
    session.token = (await app.refresh(tokens)).json()["access_token"]
    assert "alice" in await session.call("whoami")
    if older == "guard":  # It ignores tool rules, and the operator is told so.
        assert "release 0.1.0 reported" in live.cli("tool", "rule", "add", url, "whoami", "--verdict", "deny")
    live.cli("user", "disable", "alice")
    await becomes_refused()
    assert "Called a tool" in live.cli("attempt", "list")
    assert "Cannot" not in live.logs[port].read_text()


async def test_an_upgrade_finds_twins_and_lets_only_unused_invitations_be_claimed(live, http, stack):
    del live.env["PYTHONPATH"]
    for name in [name for name in live.env if name.startswith("AUTHSRV_")]:
        del live.env[name]
    live.authsrv = [released_python(), "-m", "authsrv"]
    corp = Upstream(stack)
    key = live.cli("api-key", "add", "test", "--role", "admin", "--json")["key"]
    api = http(base_url=f"{live.serve(rate_limits='off')}/admin/api/v1", headers=bearer(key))
    settings = {"issuer": corp.issuer, "client_id": CLIENT_ID, "client_secret": SECRET, "allow_private": True}
    await post(api, "providers", name="corp", join_domains=["corp.test"], **settings)

    async def come_by_provider(name):
        claims = {"sub": name, "preferred_username": name, "email": f"{name}@corp.test", "email_verified": True}
        return (await corp.sign_in(Person(http(base_url=live.issuer), "", ""), "corp", **claims)).status

    links = {}
    for name in ("unused", "opened", "reset", "twinned"):
        links[name] = (await post(api, "users", name=name, email=f"{name.title()}@corp.test"))["secrets"]["link"]
    person = Person(http(), "", "")
    await person.submit(await person.get(links["opened"]), "/invitation", without_password="yes")
    await person.submit(await person.get(links["reset"]), "/invitation", password=PASSWORD)
    live.cli("user", "add", "local", "--email", "local@corp.test")
    for name in ("opened", "reset", "local"):
        live.cli("user", "recover", name)
    await come_by_provider("twinned")

    stop(live.processes[live.port])
    live.authsrv = [sys.executable, "-m", "authsrv"]
    live.serve(port=live.port, rate_limits="off")

    assert [await come_by_provider(name) for name in ("unused", "opened", "reset", "local")] == [303, 409, 409, 409]
    [twin] = live.cli("twin", "list", "--json")
    assert (twin["name"], twin["first_account"]) == ("twinned (corp)", "twinned")
    live.cli("twin", "merge", "twinned (corp)", "twinned")
    assert await come_by_provider("twinned") == 303
    assert len(live.cli("user", "list", "--json")) == 6
