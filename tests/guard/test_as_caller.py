"""`as_caller` and `FakeIssuer.client`, with which an author tests tools through a real client."""

import asyncio
import subprocess

import fastmcp
import mcp
import pytest
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token

from authsrv.guard import Guard, caller
from authsrv.guard.testing import FakeIssuer, as_caller
from tests.support.processes import mcp1_python
from tests.support.world import ISSUER, RESOURCE


def whoami() -> str:
    who = caller(required=False)
    return f"{who.username} {get_access_token().subject} {who.groups} {who.organization}" if who else "nobody"


def server_of(sdk):
    server = MCPServer("test") if sdk == "mcp" else fastmcp.FastMCP("test")
    server.tool()(whoami)
    server.tool(name="protected")(whoami)
    return server


async def said(client, tool="whoami"):
    return (await client.call_tool(tool, {})).content[0].text


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize("sdk", [mcp, fastmcp], ids=lambda sdk: sdk.__name__)
async def test_the_caller_is_whoever_the_innermost_block_names(sdk, mode):
    async def as_user(name):
        with as_caller(name):
            await asyncio.sleep(0)
            return (await said(client)).split()[0]

    with as_caller("alice", subject="a1", groups=["eng"], organization=7):
        async with sdk.Client(server_of(sdk.__name__), mode=mode) as client:
            assert await said(client) == "alice a1 ['eng'] 7"
            assert await asyncio.gather(as_user("bob"), as_user("carol")) == ["bob", "carol"]
            assert await said(client) == "alice a1 ['eng'] 7"
    with pytest.raises(LookupError, match="as_caller"):
        caller()
    assert caller(required=False) is None


@pytest.mark.parametrize("sdk", ["mcp", "fastmcp"])
async def test_the_issuers_client_goes_through_the_guard_in_one_test_after_another(sdk):
    server = server_of(sdk)
    inner = server.streamable_http_app() if sdk == "mcp" else server.http_app()
    app = Guard(
        inner, issuer=ISSUER, resource=RESOURCE, secret="authsrv_rs_test", public_tools=["whoami"], scopes=["base"]
    )

    for name in ("alice", "bob"):
        issuer = FakeIssuer(app)
        issuer.add_tool_rule("protected", "deny", users=["bob"])
        async with issuer.client(name) as client, issuer.client(None) as stranger:
            assert (await said(client, "protected")).startswith("alice alice" if name == "alice" else "The tool")
            assert await said(stranger) == "nobody"
            with pytest.raises(mcp.MCPError, match="401"):
                await said(stranger, "protected")
        assert not app.link.is_active_on(app.link.polling._task.get_loop())
    with pytest.raises(ZeroDivisionError):  # And not a group of exceptions.
        async with FakeIssuer(app).client():
            raise ZeroDivisionError


WITH_MCP1 = """
import asyncio
from mcp.server.fastmcp import FastMCP
from mcp.shared.memory import create_connected_server_and_client_session
from authsrv.guard import Guard, caller
from authsrv.guard.testing import FakeIssuer, as_caller

server = FastMCP("test")

@server.tool()
def whoami() -> str:
    return str(getattr(caller(required=False), "username", None))

async def say(session):
    print((await session.call_tool("whoami", {})).content[0].text)

async def main():
    with as_caller("alice"):
        async with create_connected_server_and_client_session(server) as session:
            with as_caller("bob"):
                await say(session)
            await say(session)
    app = Guard(server.streamable_http_app(), issuer="https://auth.test", resource="https://notes.test/mcp")
    async with FakeIssuer(app).client("carol") as session:
        await say(session)

asyncio.run(main())
"""


@pytest.mark.slow
def test_both_work_with_mcp_1():
    done = subprocess.run([mcp1_python(), "-c", WITH_MCP1], capture_output=True, text=True, timeout=120)

    assert done.stdout.split() == ["bob", "alice", "carol"], done.stderr
