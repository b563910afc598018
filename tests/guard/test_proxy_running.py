"""The proxy as a process: workers, limits, health, metrics, logs and SIGHUP."""

import asyncio
import contextlib
import json
import re
import signal
import threading
from types import SimpleNamespace

import pytest

from tests.support.guarded import PING, bearer, call
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, wait_until, web_host
from tests.support.sdk import static_app


@pytest.fixture
def upstream():
    """It answers a POST at once. A GET gets one event, and another when `go_on` is set."""

    def answer(request):
        if request.command == "POST":
            request.rfile.read(int(request.headers["content-length"]))
            return request.reply(200, b"{}", mcp_session_id="s")
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
        server.go_on.wait(120)
        request.wfile.write(b"data: 2\n\n")
        request.close_connection = True

    with web_host() as server:
        server.go_on = threading.Event()
        server.answers["/rpc"] = answer
        yield server
        server.go_on.set()


@pytest.fixture
async def site(live, http, upstream):
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    live.add_user("alice")
    live.add_resource(url)
    live.serve()
    tokens = await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD))
    file = live.folder / "proxy.toml"
    file.write_text(f'issuer = "{live.issuer}"\n[[upstream]]\nurl = "{upstream.url}/rpc"\nresource = "{url}"\n')

    def start(*flags, before=(), **env):
        return live.spawn([*before, *live.authsrv, "proxy", "--config", file, "--port", str(port), *flags], port, **env)

    def log():
        return live.logs[port].read_text()

    # Each request has a new connection, and so may reach any worker.
    client = http(base_url=f"http://localhost:{port}", headers=bearer(tokens["access_token"]) | {"connection": "close"})
    return SimpleNamespace(url=url, port=port, file=file, start=start, log=log, http=client)


@pytest.mark.parametrize("workers", [1, 2])
async def test_sighup_reloads_the_file_and_keeps_streams_and_sessions(site, upstream, workers):
    proxy = site.start("--workers", str(workers))
    pids = set()
    while len(pids) < workers:
        reply = await site.http.post("/mcp", json=call("write"))
        pids.add(reply.headers["x-request-id"].partition("-")[0])
    session = {"mcp-session-id": reply.headers["mcp-session-id"]}

    async def reload(text, logged):
        already = site.log().count(logged)
        site.file.write_text(text)
        proxy.send_signal(signal.SIGHUP)
        await asyncio.to_thread(wait_until, lambda: site.log().count(logged) == already + workers, logged)

    async with site.http.stream("GET", "/mcp") as stream, contextlib.aclosing(stream.aiter_raw()) as chunks:
        assert await anext(chunks) == b"data: 1\n\n"
        good = site.file.read_text() + 'tools.write = ["notes:write"]\n'
        await reload(good, "Reloaded")
        await reload(good + "scope = 1", "Did you mean scopes?")
        await reload(good + 'on_outage = "refuse"', "Reloaded")  # This option takes a new guard.

        for _ in range(10):
            assert (await site.http.post("/mcp", json=call("write"))).status_code == 403
            assert (await site.http.post("/mcp", json=PING, headers=session)).status_code == 200
        upstream.go_on.set()
        assert await anext(chunks) == b"data: 2\n\n"


async def test_it_has_health_metrics_and_json_logs(site, upstream, live):
    site.start("--workers", "2", AUTHSRV_METRICS_TOKEN="for-the-scraper", AUTHSRV_ACCESS_LOG="on")

    answers = [await site.http.post("/mcp?secret=hush", json=PING) for _ in range(10)]
    await site.http.post("/mcp", json=PING, headers=bearer("junk"))

    assert (await site.http.get("/healthz")).json() == {"status": "ok"}
    assert (await site.http.get("/readyz")).status_code == 200
    assert (await site.http.get("/metrics")).status_code == 401
    text = (await site.http.get("/metrics", headers=bearer("for-the-scraper"))).text
    assert f'authsrv_proxy_request_seconds_count{{resource="{site.url}",status="200"}} 10.0' in text
    assert re.search(r'authsrv_proxy_refusals_total\{reason="bad token".*\} 1.0', text)
    entries = [json.loads(line) for line in site.log().splitlines() if line.startswith("{")]
    assert {answer.headers["x-request-id"] for answer in answers} <= {entry.get("request_id") for entry in entries}
    assert "hush" not in site.log()


@pytest.mark.parametrize(("fault", "failed"), [("", []), ("keys", ["made-up-token"]), ("upstream", ["reachable"])])
async def test_check_without_login_sees_what_it_can_and_says_that_no_call_was_tried(
    site, upstream, live, fault, failed
):
    nowhere = f"http://127.0.0.1:{free_port()}"
    if fault == "keys":
        site.file.write_text(site.file.read_text() + f'connect_to = "{nowhere}"')
    elif fault == "upstream":
        site.file.write_text(site.file.read_text().replace(upstream.url, nowhere))
    site.start()

    printed = live.run("check", site.url).stdout

    assert re.findall(r"^FAIL +MUST +(\S+)", printed, re.MULTILINE) == failed
    assert ("Score 100, tier 1." in printed) == (not failed)
    assert "no call was tried" in printed
    assert (" yes " in printed) == (not failed)
    assert (await site.http.get("/readyz")).status_code == (503 if fault else 200)


async def open_streams(site, stack, count):
    """Return the status of each of that many streams, which stay open."""
    request = f"GET /mcp HTTP/1.1\r\nHost: a\r\nAuthorization: {site.http.headers['authorization']}\r\n\r\n".encode()
    statuses = []
    for _ in range(count):
        reader, writer = await asyncio.open_connection("127.0.0.1", site.port)
        stack.callback(writer.close)
        writer.write(request)
        statuses.append(int((await reader.readline()).split()[1]))
    return statuses


async def test_the_limit_on_open_files_is_raised_and_past_a_users_share_the_refusal_names_it(site, stack):
    site.start(before=["sh", "-c", 'ulimit -Sn 64; ulimit -Hn 320; exec "$@"', "sh"])

    assert await open_streams(site, stack, 32) == [200] * 30 + [429] * 2
    assert "limit of 60 open calls and streams (max_requests)" in (await site.http.post("/mcp", json=PING)).text
    assert "lowers max_requests to 60" in site.log()

    await stack.aclose()
    async with asyncio.timeout(30):
        while (await site.http.post("/mcp", json=PING)).status_code != 200:
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("workers", [1, 2])
async def test_when_it_is_stopped_every_open_request_gets_an_answer(site, upstream, workers):
    proxy = site.start("--workers", str(workers))

    async with site.http.stream("GET", "/mcp") as stream:
        upstream.answers["/rpc"] = lambda request: upstream.go_on.wait(120)
        slow = asyncio.create_task(site.http.post("/mcp", json=call("pay")))
        await asyncio.to_thread(wait_until, lambda: len(upstream.requests) == 2, "the call")
        proxy.terminate()

        assert await stream.aread() == b"data: 1\n\n"
        assert "stopping. It may have run" in (await slow).json()["error"]["message"]
    await asyncio.to_thread(proxy.wait, 30)
    assert "Traceback" not in site.log()
