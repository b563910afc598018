"""The proxy: what its upstreams receive, what comes back, and its configuration file."""

import asyncio
import contextlib
import gzip
import json
import shutil
import threading
from urllib.parse import unquote

import httpx
import pytest

from authsrv.guard.testing import FakeIssuer
from authsrv.protocol.errors import InputError
from authsrv.proxy import app as proxy_app
from authsrv.proxy import plan, records
from tests.support.guarded import PING, bearer, call
from tests.support.people import PASSWORD, Person
from tests.support.processes import NODE_DIR, ROOT, free_port, node, web_host
from tests.support.sdk import Approver, official_client, static_app
from tests.support.world import ISSUER, RESOURCE


@pytest.fixture
def upstream():
    def answer(request):
        request.rfile.read(int(request.headers["content-length"] or 0))
        request.reply(200, b"{}", set_cookie="user=first", x_powered_by="secret", mcp_session_id="s")

    with web_host() as server:
        server.answers["/rpc"] = server.answers["/other"] = answer
        yield server


@pytest.fixture
def proxied(upstream, stack):
    def start(*others, **options):
        """Return an HTTP client and a FakeIssuer. Each of `others` is a further upstream's options."""
        first = {"url": f"{upstream.url}/rpc", "issuer": ISSUER, "resource": RESOURCE} | options
        proxy = proxy_app.Proxy([first, *(first | other for other in others)])
        stack.push_async_callback(proxy.aclose)
        issuer = stack.enter_context(FakeIssuer(proxy.guards[0]))
        return httpx.AsyncClient(transport=httpx.ASGITransport(proxy), base_url="https://notes.test"), issuer

    return start


async def test_the_upstream_gets_an_apps_own_ids_and_no_forged_ones(proxied, upstream):
    http, issuer = proxied()
    forged = {"x-authsrv-organization": "9", "x-authsrv-external-id": "9", "x-authsrv-ext": "{}"}

    from_app = issuer.headers("ann", external_id=7, organization="Zoë & Co", ext={"role": "owner"})
    await http.post("/mcp", json=PING, headers=from_app | forged)
    await http.post("/mcp", json=PING, headers=issuer.headers("bob") | forged)

    received = [[headers[name] and unquote(headers[name]) for name in forged] for _, headers in upstream.requests]
    assert received == [["Zoë & Co", "7", '{"role":"owner"}'], [None, None, None]]


async def test_the_upstream_sees_our_identity_headers_and_nothing_of_the_clients(proxied, upstream):
    http, issuer = proxied()
    forged = {"x-authsrv-username": "root", "x_authsrv_subject": "root", "connection": "x-authsrv-subject"}
    forged |= {"cookie": "a=b", "origin": "https://app.test", "x-forwarded-for": "10.0.0.1", "mcp-param-region": "eu"}

    reply = await http.post(
        "/mcp?url=x", json=PING, headers=issuer.headers("Zoë\r\nB", sub="u1", groups=["a", "b"]) | forged
    )
    await http.post("/mcp", json=PING, headers=issuer.headers("bob"))

    (path, first), (_, second) = upstream.requests
    received = {name.lower(): value for name, value in first.items() if name.lower() not in ("accept", "user-agent")}
    assert received == {
        "host": f"127.0.0.1:{upstream.port}",
        "content-type": "application/json",
        "content-length": str(len(reply.request.content)),
        "accept-encoding": "identity",
        "mcp-param-region": "eu",
        "x-authsrv-subject": "u1",
        "x-authsrv-username": "Zo%C3%AB%0D%0AB",
        "x-authsrv-client-id": "test-client",
        "x-authsrv-scopes": "",
        "x-authsrv-actors": "",
        "x-authsrv-groups": "a,b",
    }
    assert path == "/rpc"
    assert second["cookie"] is None
    assert {"set-cookie", "x-powered-by"}.isdisjoint(reply.headers)


async def test_nothing_but_the_resources_path_is_forwarded(proxied, upstream):
    http, issuer = proxied(tools={"write": "notes:write"})

    assert (await http.post("/mcp", json=PING)).status_code == 401
    assert (await http.post("/mcp/", json=call("write"), headers=issuer.headers())).status_code == 403
    for path in ("/other", "/mcp/%2e%2e/other", "/mcpx", "/.well-known/oauth-protected-resource/"):
        assert (await http.get(path, headers=issuer.headers())).status_code == 404
    assert upstream.requests == []


@pytest.mark.parametrize(("header", "value"), [("Authorization", "Bearer k3y"), ("X-Api-Key", "k3y")])
async def test_a_fixed_credential_comes_from_the_environment(proxied, upstream, monkeypatch, header, value):
    monkeypatch.setenv("NOTES_KEY", "k3y\n")
    http, issuer = proxied(credential_env="NOTES_KEY", credential_header=header)

    await http.post("/mcp", json=PING, headers=issuer.headers())

    assert upstream.requests[0][1][header] == value


async def test_each_upstream_has_its_own_resource(proxied, upstream):
    http, issuer = proxied({"url": f"{upstream.url}/other", "resource": "https://notes.test/wiki"})

    metadata = await http.get("/.well-known/oauth-protected-resource/wiki")
    assert metadata.json()["resource"] == "https://notes.test/wiki"
    assert (await http.post("/wiki", json=PING, headers=issuer.headers())).status_code == 401
    await http.post("/wiki", json=PING, headers=issuer.headers(aud="https://notes.test/wiki"))
    assert [path for path, _ in upstream.requests] == ["/other"]


async def test_metadata_at_the_root_is_that_of_the_resource_at_the_root_or_else_the_first(proxied):
    for second, expected in (("https://notes.test/wiki", RESOURCE), ("https://notes.test", "https://notes.test")):
        http, _ = proxied({"resource": second})

        assert (await http.get("/.well-known/oauth-protected-resource")).json()["resource"] == expected


async def test_a_failing_upstream_gives_502_or_504(proxied, upstream, caplog):
    done = threading.Event()
    upstream.answers["/slow"] = lambda _: done.wait(20)
    upstream.answers["/locked"] = lambda request: request.reply(401, www_authenticate="Basic")
    upstream.answers["/moved"] = lambda request: request.reply(307, location="/moved/")
    urls = {name: f"{upstream.url}/{name}" for name in ("slow", "locked", "moved")}
    urls["down"] = f"http://127.0.0.1:{free_port()}/"

    statuses = {}
    for name, url in urls.items():
        http, issuer = proxied(url=url, timeout=1)
        statuses[name] = (await http.get("/mcp", headers=issuer.headers())).status_code
    done.set()

    assert statuses == {"slow": 504, "locked": 502, "moved": 502, "down": 502}
    assert "make /moved/ the upstream URL" in caplog.text


async def test_an_upstream_can_be_told_nothing_of_who_calls(proxied, upstream):
    http, issuer = proxied(identity_headers=False)

    await http.post("/mcp", json=PING, headers=issuer.headers() | {"x-authsrv-username": "root"})

    assert [name for name in upstream.requests[0][1] if "authsrv" in name.lower()] == []


async def test_nothing_is_decompressed_and_no_proxy_is_taken_from_the_environment(proxied, upstream, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    packed = gzip.compress(b"0" * 10**6)
    upstream.answers["/rpc"] = lambda request: request.reply(200, packed, "text/plain", content_encoding="gzip")
    http, issuer = proxied()

    reply = await http.get("/mcp", headers=issuer.headers())

    assert reply.num_bytes_downloaded == len(packed)


async def test_a_post_is_never_sent_again_when_its_kept_connection_breaks(proxied, upstream):
    def answer_once(request):
        request.rfile.read(int(request.headers["content-length"]))
        if len(upstream.requests) == 1:
            request.reply(200, b"{}")
        else:
            request.close_connection = True

    upstream.answers["/rpc"] = answer_once
    http, issuer = proxied()

    _, broken = [await http.post("/mcp", json=call("pay"), headers=issuer.headers()) for _ in range(2)]

    assert broken.status_code == 502
    assert "may have run" in broken.text
    assert len(upstream.requests) == 2


async def test_a_resource_may_have_an_escaped_slash_in_its_path(proxied):
    http, issuer = proxied(resource="https://notes.test/a%2Fb")

    assert (await http.post("/a%2Fb", json=PING, headers=issuer.headers())).status_code == 200
    assert (await http.get("/.well-known/oauth-protected-resource/a%2Fb")).status_code == 200


@pytest.mark.parametrize("status", [404, 405])
async def test_the_old_transport_is_named_in_the_reply_and_the_log(proxied, upstream, caplog, status):
    upstream.answers["/sse"] = lambda request: request.reply(
        status, b"Cannot POST /sse", "text/html", connection="close"
    )
    http, issuer = proxied({"resource": "https://notes.test/wiki"}, url=f"{upstream.url}/sse")

    for path, expected in (("/mcp", 502), ("/messages/?session_id=1", 404)):
        records._lately_logged.clear()
        caplog.clear()
        reply = await http.post(path, json=PING | {"method": "initialize"}, headers=issuer.headers())
        assert reply.status_code == expected
        assert "HTTP+SSE" in reply.text
        assert "HTTP+SSE" in caplog.text


async def test_mcps_own_404s_pass(proxied, upstream):
    http, issuer = proxied()
    session = (await http.post("/mcp", json=PING, headers=issuer.headers())).headers["mcp-session-id"]
    upstream.answers["/rpc"] = lambda request: request.reply(404, b"{}", connection="close")

    for headers in ({"mcp-session-id": session}, {"mcp-method": "ping"}):
        assert (await http.post("/mcp", json=PING, headers=issuer.headers() | headers)).status_code == 404


async def test_a_client_that_leaves_ends_the_upstream_request(live, http, upstream):
    closed = threading.Event()

    def idle_stream(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {}\n\n")
        with contextlib.suppress(OSError):
            request.rfile.read(1)
        closed.set()

    upstream.answers["/rpc"] = idle_stream
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    live.add_user("alice")
    live.add_resource(url)
    flags = ["--issuer", live.serve(), "--resource", url, "--port", str(port), "--scope", "notes:read"]
    live.spawn([*live.authsrv, "proxy", f"{upstream.url}/rpc", *flags, "--tool", "write=notes:write"], port)
    tokens = await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD))
    headers = bearer(tokens["access_token"])
    assert (await http().post(url, json=call("write"), headers=headers)).status_code == 403

    async with http().stream("GET", url, headers=headers) as stream, contextlib.aclosing(stream.aiter_raw()) as chunks:
        assert await anext(chunks) == b"data: {}\n\n"
        assert not closed.is_set()

    assert await asyncio.to_thread(closed.wait, 30)


async def test_the_typescript_example_behind_the_proxy(live, http):
    executable = node()
    upstream_port = free_port()
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    live.add_user("alice")
    live.add_resource(url)
    shutil.copytree(ROOT / "examples/typescript", live.folder, dirs_exist_ok=True)
    (live.folder / "node_modules").symlink_to(NODE_DIR / "node_modules")
    settings = (live.folder / "proxy.toml").read_text().replace("http://localhost:9000", live.serve())
    (live.folder / "proxy.toml").write_text(replace_ports(settings, {"8000": port, "3000": upstream_port}))
    live.spawn([executable, "server.ts"], upstream_port, PORT=str(upstream_port))
    live.spawn([*live.authsrv, "proxy", "--config", "proxy.toml"], port)

    async with official_client(url, Approver(Person(http(), "alice", PASSWORD))) as client:
        assert (await client.call_tool("whoami")).content[0].text == "alice"


def replace_ports(text, ports):
    for old, new in ports.items():
        text = text.replace(f":{old}/", f":{new}/").replace(f"= {old}\n", f"= {new}\n")
    return text


VALID = f'issuer = "{ISSUER}"\n[[upstream]]\nurl = "http://127.0.0.1:1/"\nresource = "{RESOURCE}"\n'


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("", "proxy.toml is empty"),
        ("port = 8000", "at least one [[upstream]]"),
        (VALID + 'scope = ["a"]', "Did you mean scopes?"),
        (VALID + 'secret = "x"', "Did you mean secret_env?"),
        (VALID + 'credential_env = "ABSENT"', "ABSENT is empty"),
        (VALID + 'filter_lists = "no"', "true or false"),
        (VALID + "timeout = 0", "a second or more"),
        (VALID.partition("\n")[2], "issuer is missing"),
        (VALID + "workers = 2", "above the first [[upstream]]"),
        ("workers = 0\n" + VALID, "workers: "),
        (VALID + "connect_to = 1", "connect_to must be a URL"),
        (VALID.replace("http://127", "127"), "http:// or https://"),
        (VALID + VALID.partition("\n")[2], "upstream 2: its resource has the same path"),
    ],
    ids=lambda value: json.dumps(value[-20:]),
)
def test_a_mistake_in_the_file_is_named(tmp_path, toml, message):
    (tmp_path / "proxy.toml").write_text(toml)

    with pytest.raises(InputError) as raised:
        proxy_app.Proxy(plan.PlanSource(tmp_path / "proxy.toml").read().upstreams)

    assert message in str(raised.value)


async def test_an_upstreams_odd_headers_break_nothing_and_leak_nothing(stack, caplog):
    upstream = stack.enter_context(web_host())
    proxy = proxy_app.Proxy([{"url": f"{upstream.url}/mcp?key=s3cret", "issuer": ISSUER, "resource": RESOURCE}])
    stack.push_async_callback(proxy.aclose)
    issuer = stack.enter_context(FakeIssuer(proxy.guards[0]))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(proxy), base_url="https://notes.test")

    async def answered_with(status, **headers):
        def answer(request):
            request.rfile.read(int(request.headers["content-length"]))
            request.reply(status, b"{}", **headers)

        upstream.answers["/mcp"] = answer
        return await http.post("/mcp", json=PING, headers=issuer.headers())

    assert (await answered_with(200, content_type="application/json; a*")).json() == {}
    assert "mcp-odd" not in (await answered_with(200, mcp_odd="a\x01b")).headers
    assert (await answered_with(307, location="/mcp/?key=s3cret")).status_code == 502
    assert "make /mcp/ the upstream URL" in caplog.text
