"""The guard inside an app that has pages of its own: other_paths="pass"."""

import itertools

import httpx
import pytest
from fastapi import FastAPI, WebSocket
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from authsrv.guard import Guard, InputError, caller
from authsrv.guard.testing import FakeIssuer
from tests.support.guarded import PING
from tests.support.world import ISSUER, RESOURCE

SPELLINGS = (
    "/mcp /mcp/ /mcp/beneath //mcp /%6dcp /%256dcp /MCP /mcp%0A /mcp%20 /mcp;a=b /mcp%2Fx /mcp%00 /mcp%3F /%5Cmcp "
    "/health/../mcp /./mcp /health/%2e%2e/mcp /health/..;/mcp"
)


def existing_app():
    app = FastAPI()

    @app.post("/login")
    def log_in(form: dict):
        return form

    @app.post("/mcp")
    def mcp():
        return caller().username

    @app.websocket("/{name}")
    async def socket(websocket: WebSocket, name: str):
        await websocket.accept()
        await websocket.send_text(name)
        await websocket.close()

    return app


def test_the_apps_own_paths_need_no_token():
    app = existing_app()
    app.add_middleware(Guard, issuer=ISSUER, resource=RESOURCE, other_paths="pass")

    with FakeIssuer(app) as issuer, TestClient(app) as http:
        assert http.post("/login", json={"method": "a/b"}, headers={"origin": "null"}).json() == {"method": "a/b"}
        assert http.post("/mcp", json=PING).status_code == 401
        assert http.post("/mcp", json=PING, headers=issuer.headers("alice")).json() == "alice"
        assert http.get("/.well-known/oauth-protected-resource/mcp").json()["resource"] == RESOURCE
        with http.websocket_connect("/chat") as socket:
            assert socket.receive_text() == "chat"
        with pytest.raises(WebSocketDisconnect), http.websocket_connect("/mcp"):
            pass


async def test_the_resources_path_is_guarded_however_it_is_spelt(guarded):
    site = guarded(other_paths="pass")

    for path in SPELLINGS.split():
        assert (await site.raw(path))[0]["status"] == 401, path
    assert site.reached == []
    for path in ("/", "/mcp-docs", "/docs/mcp", "/mcp.json"):
        assert (await site.raw(path))[0]["status"] == 200, path


@pytest.mark.parametrize("resource", ["https://notes.test/mcp", "https://notes.test/api/mcp"])
@pytest.mark.parametrize("prefix_is_known_to", ["the server", "the app", "nobody"])
async def test_a_prefix_that_a_reverse_proxy_removes_or_the_app_knows_opens_nothing(resource, prefix_is_known_to):
    app = existing_app()
    if prefix_is_known_to == "the app":
        app.root_path = "/api"
    guard = Guard(app, issuer=ISSUER, resource=resource, other_paths="pass")
    transport = httpx.ASGITransport(guard, root_path="/api" if prefix_is_known_to == "the server" else "")
    http = httpx.AsyncClient(transport=transport, base_url="https://notes.test")

    with FakeIssuer(guard):
        assert (await http.post("/mcp", json=PING)).status_code == 401
        assert (await http.post("/api/mcp", json=PING)).status_code in (401, 404)
        assert (await http.post("/login", json={})).status_code == 200


@pytest.mark.parametrize("resources", list(itertools.permutations([RESOURCE, "https://notes.test/admin/mcp"])))
def test_two_guards_share_one_app(resources):
    app = existing_app()
    for resource in resources:
        app.add_middleware(Guard, issuer=ISSUER, resource=resource, other_paths="pass")

    with FakeIssuer(app) as issuer, TestClient(app) as http:
        headers = issuer.headers("alice", aud=RESOURCE)
        assert http.post("/mcp", json=PING, headers=headers).json() == "alice"
        assert http.post("/admin/mcp", json=PING, headers=headers).status_code == 401


def test_a_resource_with_no_path_leaves_no_other_paths():
    with pytest.raises(InputError, match="needs a resource with a path"):
        Guard(existing_app(), issuer=ISSUER, resource="https://notes.test", other_paths="pass")


async def test_only_the_path_itself_is_guarded_without_its_prefix(guarded):
    site = guarded(resource="https://notes.test/mcp/v1", other_paths="pass")

    assert (await site.http.get("/v1/")).status_code == 401
    assert (await site.http.get("/v1/login")).status_code == 200


async def test_an_mcp_server_that_is_left_open_at_another_path_is_logged_once(guarded, caplog):
    site = guarded(other_paths="pass")

    await site.http.post("/login", json={})
    assert caplog.messages == []
    for _ in range(2):
        await site.http.post("/api/rpc", json=PING, headers={"mcp-protocol-version": "2025-11-25"})

    [message] = caplog.messages
    assert "/api/rpc" in message
    assert "open to all" in message
