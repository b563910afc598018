"""The HTTP connection of the server and the proxy, on raw sockets."""

import asyncio
import contextlib
import json
import socket
from urllib.parse import urlencode

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from authsrv.guard import Guard
from authsrv.guard.testing import FakeIssuer
from authsrv.serving import connection, process
from tests.support.apps import CALLBACK, VERIFIER, App
from tests.support.guarded import call
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, web_host
from tests.support.stdio import eventually
from tests.support.world import ISSUER, RESOURCE

# As OpenJDK 17's default HttpClient sends it to a plain http URL. The body follows in a packet of its own.
JAVA_HEAD = (
    b"POST %(path)s HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nContent-Length: %(length)d\r\n"
    b"Host: 127.0.0.1:%(port)d\r\nHTTP2-Settings: AAEAAEAAAAIAAAAAAAMAAAAAAAQBAAAAAAUAAEAAAAYABgAA\r\nUpgrade: h2c\r\n"
    b"User-Agent: Java-http-client/17.0.15\r\n%(more)sContent-Type: %(type)s\r\n\r\n"
)


def java_head(port, path, body, content_type="application/json", token=None):
    more = f"Authorization: Bearer {token}\r\n" if token else ""
    values = {b"path": path.encode(), b"length": len(body), b"port": port, b"type": content_type.encode()}
    return JAVA_HEAD % (values | {b"more": more.encode()})


async def exchange(port, *packets):
    """Send the packets one by one, and return the status and the body of the first response."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        for packet in packets:
            writer.write(packet)
            await asyncio.sleep(0.02)
        return await read_response(reader)
    finally:
        writer.transport.abort()


async def read_response(reader):
    async with asyncio.timeout(30):
        lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines[1:] if line)
        return int(lines[0].split()[1]), await reader.readexactly(int(headers["content-length"]))


async def echo(scope, receive, send):
    if scope["path"] == "/refuses":
        return await Response(b"", 401)(scope, receive, send)
    try:
        body = await Request(scope, receive).body()
    except ClientDisconnect:
        return
    await Response(body)(scope, receive, send)


@pytest.fixture
def serve(stack):
    async def start(app=echo, keep_alive=130, **options):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        options = process.uvicorn_options("127.0.0.1", 0, keep_alive) | options
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", **options))
        serving = asyncio.create_task(server.serve([listener]))

        async def stop():
            server.should_exit = True
            await serving

        stack.push_async_callback(stop)
        return listener.getsockname()[1]

    return start


async def test_an_offer_to_upgrade_is_ignored_however_the_bytes_arrive(serve):
    port = await serve()
    head = java_head(port, "/", b"hello")
    chunked = head.replace(b"Content-Length: 5", b"Transfer-Encoding: chunked")

    assert await exchange(port, head, b"hello") == (200, b"hello")
    assert await exchange(port, head + b"hello") == (200, b"hello")
    assert await exchange(port, head[:50], head[50:] + b"he", b"llo") == (200, b"hello")
    assert await exchange(port, chunked + b"5\r\nhello\r\n0\r\n\r\n") == (200, b"hello")
    assert (await exchange(port, b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n"))[0] == 400


async def test_the_body_after_an_offer_is_never_read_as_a_request(serve):
    port = await serve()
    hidden = b"GET /refuses HTTP/1.1\r\nHost: a\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    writer.write(java_head(port, "/", hidden) + hidden + java_head(port, "/", b"next") + b"next")

    assert await read_response(reader) == (200, hidden)
    assert await read_response(reader) == (200, b"next")
    writer.close()


async def test_under_an_authors_own_uvicorn_the_guard_names_h2c_and_the_remedy(serve, stack):
    guard = Guard(echo, issuer=ISSUER, resource=RESOURCE)
    stack.push_async_callback(guard.aclose)
    token = stack.enter_context(FakeIssuer(guard)).token()
    body = json.dumps(call("add")).encode()
    answers = {}
    for parser in ("httptools", "h11"):
        port = await serve(guard, http=parser)
        answers[parser] = await exchange(port, java_head(port, "/mcp", body, token=token) + body)

    status, explanation = answers["httptools"]
    assert status == 400
    assert b"h2c" in explanation
    assert b"--http h11" in explanation
    assert answers["h11"] == (200, body)


@pytest.mark.parametrize(
    "packets",
    [
        [b"GET / HTTP/1.1\r\nX: " + b"x" * 2**22],
        [b"GET / HTTP/1.1\r\nX: " + b"x" * 70_000 + b"\r\n\r\n"],
        [b"GET / HTTP/1.1\r\n", *[b"X: y\r\n" * 4000] * 3],
        [b"GET /" + b"x" * 70_000],
        [b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"Trailer: " + b"x" * 70_000],
    ],
    ids=["endless", "whole", "many", "url", "trailer"],
)
async def test_a_large_head_gets_431(serve, packets):
    assert (await exchange(await serve(), *packets))[0] == 431


@pytest.mark.parametrize("parser", ["httptools", connection.HttpConnection], ids=["uvicorn's", "ours"])
async def test_a_trailer_never_reaches_the_app_as_a_header(serve, stack, parser):
    async def tell_session(scope, receive, send):
        await Response(dict(scope["headers"]).get(b"mcp-session-id"))(scope, receive, send)

    guard = Guard(tell_session, issuer=ISSUER, resource=RESOURCE)
    stack.push_async_callback(guard.aclose)
    token = stack.enter_context(FakeIssuer(guard)).token()
    head = f"POST /mcp HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Type: application/json\r\n"
    head += "Transfer-Encoding: chunked\r\n\r\n"
    body = json.dumps(call("add"))
    rest = f"{len(body):x}\r\n{body}\r\n0\r\nMcp-Session-Id: someone-elses\r\n\r\n"

    status, reply = await exchange(await serve(guard, http=parser), head.encode(), *[b""] * 10, rest.encode())

    assert status in (200, 404)  # On a slow machine the trailer may arrive in time to be checked.
    assert b"someone-elses" not in reply


async def test_a_flood_of_pipelined_requests_ends_the_connection(serve):
    reader, writer = await asyncio.open_connection("127.0.0.1", await serve())

    writer.write(b"GET / HTTP/1.1\r\n\r\n" * 1000)

    with contextlib.suppress(ConnectionError):
        assert (await asyncio.wait_for(reader.read(), 30)).count(b"200 OK") <= connection.MAX_PIPELINED
    writer.close()


async def test_a_large_body_is_no_large_head(serve):
    body = b"x" * 2**20
    head = b"POST / HTTP/1.1\r\nX: %s\r\nContent-Length: %d\r\n\r\n" % (b"x" * 60_000, len(body))

    assert await exchange(await serve(), head + body) == (200, body)


@pytest.mark.parametrize("begun", [b"GET / HTTP/1.1\r\nX: ", b"POST / HTTP/1.1\r\nContent-Length: 999\r\n\r\n"])
async def test_a_request_that_drips_gets_408(serve, monkeypatch, begun):
    monkeypatch.setattr(connection, "PERIOD", 0.1)

    assert (await exchange(await serve(), begun, *[b"x"] * 10))[0] == 408


async def test_a_slow_upload_that_keeps_coming_and_a_slow_reply_have_no_limit(serve, monkeypatch):
    async def slow(scope, receive, send):
        body = await Request(scope, receive).body()
        await asyncio.sleep(1.2)
        await Response(str(len(body)))(scope, receive, send)

    monkeypatch.setattr(connection, "PERIOD", 1)
    head = b"POST / HTTP/1.1\r\nContent-Length: 7000000\r\n\r\n"

    assert await exchange(await serve(slow, keep_alive=1), head, *[b"x" * 100_000] * 70) == (200, b"7000000")


@pytest.mark.parametrize(
    "packets",
    [
        [],
        [b"\r\n"],
        [b"POST /refuses HTTP/1.1\r\nContent-Length: 2\r\n\r\n", b"xx"],
        [b"POST /refuses HTTP/1.1\r\nContent-Length: 9\r\n\r\n", b"xx"],
    ],
    ids=["nothing", "a blank line", "a body after the response", "half of one"],
)
async def test_no_connection_stays_open_for_ever(serve, monkeypatch, packets):
    monkeypatch.setattr(connection, "PERIOD", 0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", await serve(keep_alive=0.2))

    for packet in packets:
        writer.write(packet)
        await asyncio.sleep(0.05)

    assert b"200" not in (await asyncio.wait_for(reader.read(), 30))[:12]
    writer.close()


async def test_javas_requests_register_redeem_a_code_and_call_a_tool_through_the_proxy(live, http):
    def answer(request):
        request.reply(200, request.rfile.read(int(request.headers["content-length"])))

    upstream = live.enter_context(web_host())
    upstream.answers["/rpc"] = answer
    port = free_port()
    url = f"http://127.0.0.1:{port}/mcp"
    live.add_user("alice")
    live.add_resource(url)
    flags = ["--issuer", live.serve(), "--resource", url, "--port", str(port)]
    live.spawn([*live.authsrv, "proxy", f"{upstream.url}/rpc", *flags], port)

    async def post(to_port, path, body, **head):
        status, reply = await exchange(to_port, java_head(to_port, path, body.encode(), **head), body.encode())
        assert status in (200, 201), reply
        return json.loads(reply)

    metadata = {"redirect_uris": [CALLBACK], "token_endpoint_auth_method": "none"}
    client_id = (await post(live.port, "/register", json.dumps(metadata)))["client_id"]
    code = await Person(http(), "alice", PASSWORD).approve(App(http(), live.issuer, url, client_id).authorization_url())
    form = urlencode(
        {"grant_type": "authorization_code", "client_id": client_id, "code": code, "code_verifier": VERIFIER}
    )
    tokens = await post(live.port, "/token", form, content_type="application/x-www-form-urlencoded")
    assert await post(port, "/mcp", json.dumps(call("add")), token=tokens["access_token"]) == call("add")

    # Both keep a connection open past uvicorn's usual 5 seconds, as a reverse proxy's pool expects.
    connections = [await asyncio.open_connection("127.0.0.1", one) for one in (live.port, port)]
    for pause in (0, 6):
        await asyncio.sleep(pause)
        for reader, writer in connections:
            writer.write(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
            assert (await read_response(reader))[0] == 200
    for _, writer in connections:
        writer.close()


@pytest.mark.parametrize("app_gives_up", [True, False])
async def test_a_connection_whose_client_does_not_read_is_cut(stack, monkeypatch, app_gives_up):
    monkeypatch.setattr(connection, "READ_WITHIN", 3600 if app_gives_up else 1)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"x" * 2**25, "more_body": app_gives_up})

    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", **process.uvicorn_options("127.0.0.1", 0, 130)))
    serving = asyncio.create_task(server.serve([listener]))
    unread = stack.enter_context(socket.create_connection(listener.getsockname()))
    unread.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")

    await eventually(lambda: server.server_state.connections)
    await eventually(lambda: not server.server_state.connections)
    server.should_exit = True
    await serving
