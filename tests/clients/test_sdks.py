"""Real SDK clients and servers, in processes of their own, over real sockets."""

import asyncio
import json
import subprocess
import sys

import pytest
from mcp.client.oauth import RegisteredClient, ServerSettings

from authsrv.server.core.db.models import Client
from authsrv.server.manage.apps import clients
from tests.support.apps import CALLBACK, claims_of
from tests.support.people import PASSWORD, Person
from tests.support.processes import NODE_DIR, free_port, mcp1_python, node
from tests.support.sdk import Approver, RawSession, official_client, static_app
from tests.support.world import document


def start_servers(live, **settings):
    """Start authsrv, a guarded MCP server and a TLS host with a client document. Return the last two's URLs."""
    host = live.host_documents()
    url = f"{host.url}/client.json"
    host.answers["/client.json"] = document(url, redirect_uris=["http://127.0.0.1/cimd/callback", CALLBACK])
    live.add_user("alice")
    live.serve(**settings)
    resource = live.serve_app("tests.servers.whoami", SDK="mcp2")
    live.add_resource(resource)
    return resource, url


@pytest.mark.parametrize("kind", ["document", "registered", "static"])
async def test_the_python_client_signs_in_calls_a_tool_and_refreshes(live, http, kind):
    resource, document_url = start_servers(live, access_token_ttl=2)
    options = {"client_metadata_url": document_url} if kind == "document" else {}
    if kind == "static":
        static, secret = live.manage(clients.add, clients.StaticClient("Test", redirect_uris=[CALLBACK]))
        registered = RegisteredClient(issuer=live.issuer, client_id=static.id, client_secret=secret)
        server_settings = ServerSettings(
            client=registered, redirect_uri=f"http://127.0.0.1:{free_port()}/callback", allow_fixed_redirect_uri=True
        )
        options = {"server_settings": {resource: server_settings}}
    approver = Approver(Person(http(), "alice", PASSWORD))

    async with official_client(resource, approver, options) as client:
        before = json.loads((await client.call_tool("whoami")).content[0].text)
        await asyncio.sleep(2.1)
        after = json.loads((await client.call_tool("whoami")).content[0].text)

    assert before["username"] == after["username"] == "alice"
    assert len(approver.tasks) == 1
    assert before["jti"] != after["jti"]
    assert live.manage(lambda op: [client.kind for client in op.db.query(Client)]) == [kind]
    assert "code_challenge" not in live.logs[live.port].read_text()


@pytest.mark.parametrize("kind", ["document", "registered"])
async def test_the_typescript_client_signs_in_calls_a_tool_and_refreshes(live, http, kind):
    executable = node()
    alice = Person(http(), "alice", PASSWORD)
    resource, document_url = start_servers(live)
    command = [executable, NODE_DIR / "client.mjs", resource]
    if kind == "document":
        command.append(document_url)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        answer = await alice.decide(await alice.open(process.stdout.readline().strip()))
        output, _ = process.communicate(answer.location + "\n", timeout=60)

    before, after = map(json.loads, output.splitlines())
    assert before["username"] == after["username"] == "alice"
    assert before["jti"] != after["jti"]
    assert live.manage(lambda op: [client.kind for client in op.db.query(Client)]) == [kind]


@pytest.mark.parametrize("sdk", ["mcp1", "mcp2", "fastmcp"])
async def test_caller_follows_the_token_under_a_public_name(live, http, sdk):
    python = mcp1_python() if sdk == "mcp1" else sys.executable
    port = free_port()
    resource = "https://notes.test/mcp"
    live.serve()
    live.serve_app("tests.servers.whoami", python, port, SDK=sdk, RESOURCE=resource)
    live.add_resource(resource)
    app = static_app(live, http(), resource)
    tokens = {}
    for name in ("alice", "bob"):
        live.add_user(name)
        tokens[name] = await app.connect(Person(http(), name, PASSWORD))
    url = f"http://127.0.0.1:{port}/mcp"
    first_token = tokens["alice"]["access_token"]
    session = await RawSession(http(), url, first_token, host="notes.test", origin="https://claude.test").open()
    refreshed_token = (await app.refresh(tokens["alice"])).json()["access_token"]

    for token in (first_token, refreshed_token):
        session.token = token
        claims = claims_of(token)
        seen = json.loads(await session.call("whoami"))
        assert seen == {"machine": False, "username": "alice", "jti": claims["jti"], "sdk_subject": claims["sub"]}

    session.token = tokens["bob"]["access_token"]
    assert (await session.send("tools/list")).status_code == 404
