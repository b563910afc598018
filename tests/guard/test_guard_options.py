"""The guard's options: mistakes in them, and swapping them while it runs."""

import asyncio
import dataclasses
import inspect
import json

import pytest
from fastapi import FastAPI
from starlette.responses import JSONResponse, StreamingResponse

from authsrv.guard import Guard
from authsrv.guard.issuer import link
from authsrv.guard.options import Options
from authsrv.protocol.errors import InputError
from authsrv.server.manage.records import grants
from tests.support.guarded import PING, bearer, call, challenge, rpc
from tests.support.world import ISSUER, RESOURCE

WRITE = ["notes:write"]
TOOL_LIST = {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "delete_note"}]}}


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


def options(**changes):
    """The options that the `guarded` fixture starts with, and these changes."""
    return Options.parse(**{"issuer": ISSUER, "resource": RESOURCE, "scopes": ["notes:read"]} | changes)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ({"issuer": "auth.test"}, "https://"),
        ({"resource": "http://notes.test/mcp"}, "must use https"),
        ({"scopes": ["notes read"]}, "no space"),
        ({"scopes": ["offline_access"]}, "refresh tokens without it"),
        ({"tools": ["delete_note"]}, "must map names to scopes"),
        ({"tools": {"delete_*": WRITE}}, "list each one"),
        ({"tools": {"a": None}}, "list of strings"),
        ({"resources": {"private": WRITE}}, "URI pattern"),
        ({"methods": {"tool/call": WRITE}}, "Did you mean tools/call?"),
        ({"unlisted": "denny"}, "Did you mean deny?"),
        ({"public": ["/mcp/"]}, "open to all"),
        ({"public": ["/p/{id}"]}, "one exact path"),
        ({"public": ["/%6dcp"]}, "the MCP endpoint itself"),
        ({"origins": ["*"]}, "not an origin"),
        ({"introspect": True}, "needs secret="),
        ({"secret": "password"}, "authsrv resource add"),
        ({"seal_key": "short"}, "openssl rand"),
        ({"max_body": "4MB"}, "number of bytes"),
    ],
)
def test_a_mistake_in_the_configuration_fails_at_once_with_advice(mistake, advice):
    with pytest.raises(InputError) as raised:
        Guard(None, **{"issuer": ISSUER, "resource": RESOURCE} | mistake)

    assert advice in str(raised.value)


async def test_a_mistake_in_added_middleware_fails_the_start_up():
    sent = []
    app = FastAPI()
    app.add_middleware(Guard, issuer=ISSUER, resource=RESOURCE, unlisted="denny")

    async def send(message):
        sent.append(message["type"])

    with pytest.raises(InputError):
        await app({"type": "lifespan"}, None, send)
    assert sent == ["lifespan.startup.failed"]


def test_options_take_the_guards_keywords_with_the_same_defaults():
    def defaults(function):
        parameters = inspect.signature(function).parameters
        return {name: parameter.default for name, parameter in parameters.items() if name != "app"}

    assert defaults(Options.parse) == defaults(Guard)


def test_options_are_frozen_and_print_no_secret():
    parsed = options(secret="authsrv_rs_hidden", seal_key="hidden" * 4)

    with pytest.raises(dataclasses.FrozenInstanceError):
        parsed.max_body = 1
    assert "hidden" not in repr(parsed)


async def test_a_swap_applies_to_the_next_request_even_with_a_cached_token(guarded, token):
    running = guarded()
    assert (await running.call(token, call("delete_note"))).status_code == 200

    running.guard.swap_options(options(tools={"delete_note": WRITE}))
    assert (await running.call(token, call("delete_note"))).status_code == 403

    running.guard.swap_options(options())
    assert (await running.call(token, call("delete_note"))).status_code == 200


async def test_a_swap_changes_metadata_challenges_paths_origins_and_the_body_limit(guarded, token):
    running = guarded(public=["/old"])
    http = running.http

    running.guard.swap_options(
        options(scopes=WRITE, public=["/new"], origins=["https://app.test"], max_body=10, mirror_metadata=True)
    )

    assert (await http.get("/.well-known/oauth-protected-resource")).json()["scopes_supported"] == WRITE
    assert (await http.get("/.well-known/oauth-authorization-server")).status_code == 200
    assert challenge(await http.get("/old"))["scope"] == "notes:write"
    assert (await http.get("/new")).status_code == 200
    assert (await running.call(token, origin="https://other.test")).status_code == 403
    assert (await running.call(token)).status_code == 413


async def test_requiring_dpop_refuses_a_bearer_token_that_is_already_cached(guarded, token):
    running = guarded()
    assert (await running.call(token)).status_code == 200

    running.guard.swap_options(options(require_dpop=True))

    response = await running.call(token)
    assert response.status_code == 401
    assert response.headers["www-authenticate"].startswith("DPoP ")


async def test_a_request_keeps_the_options_that_it_arrived_under(guarded, token):
    running = guarded(JSONResponse(TOOL_LIST))
    batch = [rpc("tools/list"), call("delete_note")]

    async def body_that_arrives_after_a_swap():
        running.guard.swap_options(options(tools={"delete_note": WRITE}, filter_lists=True))
        yield json.dumps(batch).encode()

    headers = bearer(token) | {"content-type": "application/json"}
    response = await running.http.post("/mcp", content=body_that_arrives_after_a_swap(), headers=headers)

    assert response.json() == TOOL_LIST
    assert (await running.call(token, batch)).status_code == 403
    assert (await running.call(token, rpc("tools/list"))).json()["result"]["tools"] == []


@pytest.mark.parametrize("ending", ["the app ends it", "its token is revoked"])
async def test_an_open_stream_survives_a_swap_and_is_still_watched(world, guarded, token, monkeypatch, ending):
    monkeypatch.setattr(link, "POLL_EVERY", 0.01)
    opened = asyncio.Event()
    finish = asyncio.Event()

    async def events():
        yield b"data: first\n\n"
        opened.set()
        await finish.wait()
        yield b"data: second\n\n"

    running = guarded(StreamingResponse(events(), media_type="text/event-stream"))
    stream = asyncio.create_task(running.call(token))
    await opened.wait()

    running.guard.swap_options(options(scopes=WRITE))
    assert (await running.call(token)).status_code == 403
    await asyncio.sleep(0.05)
    assert not stream.done()

    if ending == "the app ends it":
        finish.set()
        assert (await asyncio.wait_for(stream, 10)).text == "data: first\n\ndata: second\n\n"
    else:
        world.manage(grants.revoke, grants.Which(user="alice"))
        assert "may have run" in (await asyncio.wait_for(stream, 10)).text


async def test_sessions_and_caches_survive_a_swap(guarded, token):
    running = guarded(JSONResponse(PING, headers={"mcp-session-id": "plain"}))  # With a random seal key.
    session = (await running.call(token)).headers["mcp-session-id"]

    running.guard.swap_options(options(unlisted="deny"))
    running.issuer_is_down = True

    assert (await running.call(token, mcp_session_id=session)).status_code == 200
    assert (await running.call(token, mcp_session_id="plain")).status_code == 404
    assert running.asked.count("/jwks") == 1


async def test_tool_names_from_a_swap_are_compared_with_the_servers_list(guarded, token, caplog):
    running = guarded(JSONResponse(TOOL_LIST), tools={"delete_note": WRITE})
    await running.call(token, rpc("tools/list"))

    running.guard.swap_options(options(tools={"delete_nose": WRITE}))
    await running.call(token, rpc("tools/list"))
    await running.call(token, rpc("tools/list"))

    assert caplog.text.count("Did you mean delete_note?") == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("issuer", "https://other.test"),
        ("resource", "https://notes.test/other"),
        ("secret", "authsrv_rs_other"),
        ("seal_key", "k" * 32),
        ("implies", {"notes:read": WRITE}),
        ("introspect", True),
        ("on_outage", "refuse"),
        ("connect_to", "http://127.0.0.1:9000"),
        ("ca_file", "ca.pem"),
    ],
)
async def test_a_swap_that_changes_a_fixed_option_is_refused_whole(world, guarded, token, name, value):
    running = guarded(secret=world.resource_secret)
    changes = {"secret": world.resource_secret, "scopes": WRITE, name: value}

    with pytest.raises(InputError, match=f"^{name}.* cannot change while the guard runs") as raised:
        running.guard.swap_options(options(**changes))

    assert "authsrv_rs_" not in str(raised.value)
    assert (await running.call(token)).status_code == 200


async def test_a_swap_with_a_mistake_leaves_the_old_options(guarded, token):
    running = guarded(tools={"delete_note": WRITE})

    with pytest.raises(InputError, match="Did you mean deny"):
        running.guard.swap_options(options(unlisted="denny"))

    assert (await running.call(token, call("delete_note"))).status_code == 403
    assert (await running.call(token)).status_code == 200
