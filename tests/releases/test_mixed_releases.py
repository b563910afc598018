"""Guards and servers of different releases work together."""

import asyncio
import sys

import pytest

from tests.support.apps import CALLBACK, App
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, released_python
from tests.support.sdk import RawSession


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
    live.cli("user", "disable", "alice")
    await becomes_refused()
    assert "Called a tool" in live.cli("attempt", "list")
    assert "Cannot" not in live.logs[port].read_text()
