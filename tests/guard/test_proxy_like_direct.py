"""An HTTP server works through the proxy as it does for a client that reaches it directly."""

import asyncio
import json
import threading
import tomllib

import httpx
import pytest
import uvicorn
from packaging.requirements import Requirement
from packaging.version import Version

from authsrv.guard.issuer import link
from authsrv.guard.testing import FakeIssuer
from authsrv.proxy.app import Proxy
from tests.support.guarded import PING, bearer, call, rpc
from tests.support.processes import ROOT, web_host
from tests.support.sdk import messages
from tests.support.stdio import eventually
from tests.support.world import ISSUER, RESOURCE

WIKI = "https://notes.test/wiki"


@pytest.fixture
def upstream():
    with web_host() as server:
        yield server


@pytest.fixture
def options(upstream, monkeypatch):
    monkeypatch.setenv("SECRET", "authsrv_rs_test")
    return {"url": upstream.url, "issuer": ISSUER, "resource": RESOURCE, "secret_env": "SECRET"}


@pytest.fixture
def proxied(stack):
    def start(*upstreams):
        proxy = Proxy(upstreams)
        issuer = stack.enter_context(FakeIssuer(proxy.guards[0]))
        stack.push_async_callback(proxy.aclose)
        return proxy, issuer, httpx.AsyncClient(transport=httpx.ASGITransport(proxy), base_url="https://notes.test")

    return start


def body_of(request):
    return json.loads(request.rfile.read(int(request.headers["content-length"])))


async def test_a_revoked_call_is_cancelled_with_the_credential_that_it_had(proxied, options, upstream, monkeypatch):
    monkeypatch.setattr(link, "POLL_EVERY", 0.01)
    received = []
    cancelled = threading.Event()

    def answer(request):
        message = body_of(request)
        received.append((message["method"], request.headers["authorization"], request.headers["mcp-session-id"]))
        if message["method"] == "tools/call":
            cancelled.wait(10)
        elif message["method"] == "notifications/cancelled":
            cancelled.set()
        request.reply(200, b"{}", mcp_session_id="s")

    upstream.answers["/"] = answer
    _, issuer, http = proxied(options | {"connection": "crm"})
    issuer.connect("alice", "crm", "hers")
    token = issuer.token()
    session = (await http.post("/mcp", json=PING, headers=bearer(token))).headers["mcp-session-id"]
    headers = bearer(token) | {"mcp-session-id": session}
    slow_call = asyncio.create_task(http.post("/mcp", json=call("export"), headers=headers))
    await eventually(lambda: len(received) == 2)

    issuer.connect("alice", "crm", "")  # authsrv releases nothing for a revoked token.
    issuer.revoke(token)

    assert "revoked" in (await slow_call).json()["error"]["message"]
    assert received[2:] == [("notifications/cancelled", "Bearer hers", "s")]


async def test_an_upstream_that_a_reload_adds_reports_to_authsrv_before_any_request(proxied, options, monkeypatch):
    proxy, issuer, _ = proxied(options)
    asked = []
    respond = issuer._respond
    issuer._install(httpx.MockTransport(lambda request: asked.append(request.url) or respond(request)))

    proxy.replace_upstreams([options, options | {"resource": WIKI}])

    await eventually(lambda: [url for url in asked if url.path == "/tools" and url.params["resource"] == WIKI])


@pytest.mark.parametrize("status", [404, 405])
async def test_a_plain_refusal_of_a_request_without_a_session_passes(proxied, options, upstream, status):
    upstream.answers["/"] = lambda request: request.reply(
        status, b"Invalid session ID", "text/plain", connection="close"
    )
    _, issuer, http = proxied(options)
    modern = {"mcp-protocol-version": "2026-07-28", "mcp-method": "server/discover"}

    response = await http.post("/mcp", json=rpc("server/discover"), headers=issuer.headers() | modern)

    assert (response.status_code, response.text) == (status, "Invalid session ID")


@pytest.mark.parametrize("content_type", ["text/event-stream", "application/json"])
async def test_a_bad_chunk_size_ends_the_response_with_an_error(proxied, options, upstream, content_type):
    ended = threading.Event()

    def answer(request):
        body_of(request)
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked\r\n\r\n"
        request.wfile.write(head.encode() + b"7\r\nid: 1\n\n\r\n")
        ended.wait(0.2)
        request.wfile.write(b"not a size\r\n")
        ended.wait(10)

    upstream.answers["/"] = answer
    _, issuer, http = proxied(options)

    response = await asyncio.wait_for(http.post("/mcp", json=call("export"), headers=issuer.headers()), 8)
    ended.set()

    assert "broke off its answer. The request may have run" in response.text


@pytest.mark.parametrize(("sent", "told"), [(b":\n", "may have run"), (b'data: {"id":1,"result":"done"}\n\n', "done")])
async def test_a_stream_that_breaks_and_cannot_be_resumed_has_one_answer(proxied, options, upstream, sent, told):
    def answer(request):
        body_of(request)
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: 99\r\n\r\n" + sent)
        request.close_connection = True

    upstream.answers["/"] = answer
    _, issuer, http = proxied(options)

    [reply] = messages(await http.post("/mcp", json=call("export"), headers=issuer.headers()))

    assert reply["id"] == 1
    assert told in str(reply)


async def test_a_call_to_the_root_is_told_of_its_tokens_own_server_and_no_other(proxied, options):
    _, issuer, http = proxied(options, options | {"resource": WIKI})

    with_token = await http.post("/", json=PING, headers=issuer.headers(aud=WIKI))

    assert with_token.status_code == 404
    assert WIKI in with_token.text
    assert RESOURCE not in with_token.text
    for headers in ({}, bearer("nonsense"), issuer.headers(aud="https://elsewhere.test"), issuer.headers(aud=[{}, 1])):
        without = await http.post("/", json=PING, headers=headers)
        assert (without.status_code, "https" in without.text) == (404, False)


def test_no_uvicorn_is_installed_that_the_connection_class_has_not_been_tried_with():
    """serving/connection.py overrides private methods of uvicorn's, which any minor release may change."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [allowed] = [found.specifier for found in map(Requirement, declared) if found.name == "uvicorn"]
    installed = Version(uvicorn.__version__)

    assert installed in allowed
    assert f"{installed.major}.{installed.minor + 1}" not in allowed
