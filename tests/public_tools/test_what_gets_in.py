"""What a request without a token can and cannot reach."""

import asyncio
import json

import pytest

from authsrv.guard import Guard, InputError, context
from authsrv.guard.call import anonymous_sessions
from authsrv.guard.http import anonymous
from authsrv.guard.options import Options
from authsrv.protocol.mcp import jsonrpc
from tests.public_tools.conftest import Shop
from tests.support.guarded import PING, call, challenge, rpc
from tests.support.sdk import messages
from tests.support.stdio import MODERN, Session, eventually
from tests.support.tools import ToolServer
from tests.support.world import ISSUER, RESOURCE

SEARCH = call("search")
READ = [{"type": "oauth2", "scopes": ["notes:read"]}]


async def test_a_stranger_lists_the_tools_and_calls_the_public_one_as_nobody(shop):
    assert await shop.outcome("search") == "ran"
    assert shop.scopes_seen[-1][context.SCOPE_KEY] is None
    assert not shop.scopes_seen[-1]["user"].is_authenticated
    assert await shop.schemes() == {
        "read_note": READ,
        "add_note": [{"type": "oauth2", "scopes": ["notes:read", "notes:write"]}],
        "delete_note": READ,
        "search": [{"type": "noauth"}, *READ],
    }


async def test_a_protected_tool_gets_the_challenge_with_all_the_scopes_that_it_needs(shop):
    response = await shop.anonymous(call("add_note"))

    assert response.status_code == 401
    assert challenge(response) == {
        "resource_metadata": "https://notes.test/.well-known/oauth-protected-resource/mcp",
        "scope": "notes:read notes:write",
    }


async def test_nothing_is_public_unless_it_is_named(world, token):
    server = ToolServer(world)

    for message in (PING, rpc("initialize"), rpc("tools/list"), call("read_note")):
        assert (await server.http.post("/mcp", json=message)).status_code == 401
    assert "securitySchemes" not in (await server.call(token, rpc("tools/list"))).text


NEAR_SPELLINGS = ["Search", "search ", " search", "se-arch", "search\u200b", "\u017fearch", "0123456789ab_search", ""]
OTHER_METHODS = jsonrpc.METHODS - {"initialize", "server/discover", "ping", "tools/list", "tools/call"}
ANY_TARGET = {"name": "search", "uri": "search", "taskId": "1", "ref": {"type": "ref/prompt", "name": "search"}}


async def test_no_other_message_reaches_the_server(shop):
    refused = [
        *(call(name) for name in NEAR_SPELLINGS),
        *(rpc(method, **ANY_TARGET) for method in (*OTHER_METHODS, "Tools/Call", "tools/list ", "events/stream", "x")),
        rpc("notifications/initialized"),  # With an id, it is a request.
        [SEARCH, call("read_note")],
        [SEARCH],
        [],
        {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "read_note"}},
        {"jsonrpc": "2.0", "method": "notifications/other"},
        rpc("tools/call", name="search", task={}),
        rpc("tools/call", name="search", _meta={jsonrpc.RELATED_TASK: {"taskId": "1"}}),
        rpc("tools/call", name="search", Name="read_note"),
        rpc("tools/call", name=["search"]),
        SEARCH | {"Method": "resources/read"},
        call("search", q="x" * anonymous.MAX_BODY),
    ]
    for message in refused:
        assert (await shop.anonymous(message)).status_code == 401, str(message)[:200]
    repeated_key = json.dumps(SEARCH).replace('"name"', '"name": "read_note", "name"')
    for body in (repeated_key, "", "{"):
        response = await shop.http.post("/mcp", content=body, headers={"content-type": "application/json"})
        assert response.status_code == 401
    assert shop.bodies == []


@pytest.mark.parametrize(
    "options",
    [
        {"mcp_name": "read_note"},
        {"mcp_method": "resources/read"},
        {"last_event_id": "1"},
        {"mcp_session_id": "a-session-of-the-servers-own"},
        {"content_encoding": "gzip"},
        {"authorization": "Bearer forged"},
        {"authorization": "Bearer"},
        {"authorization": ""},
        {"authorization": "Basic YTpi"},
        {"path": "/mcp?access_token=forged"},
        {"path": "/mcp?sign-in"},
        {"path": "/mcp?a=b&sign-in="},
        {"path": "/mcp/other"},
        {"path": "/"},
    ],
    ids=str,
)
async def test_a_public_call_gets_401_with_this_header_or_at_this_url(shop, options):
    assert (await shop.anonymous(SEARCH, **options)).status_code == 401
    assert shop.bodies == []


async def test_an_expired_token_never_passes_as_anonymous_and_a_good_one_works_at_both_urls(shop, token, time):
    headers = {"authorization": f"Bearer {token}"}
    for path in ("/mcp", "/mcp?sign-in"):
        assert (await shop.anonymous(SEARCH, path=path, **headers)).status_code == 200
        assert shop.scopes_seen[-1][context.SCOPE_KEY].username == "alice"
    time.advance(1000)

    assert challenge(await shop.anonymous(SEARCH, **headers))["error"] == "invalid_token"


async def test_what_clients_send_by_themselves_causes_no_sign_in_and_reaches_nothing(shop):
    in_session = {"mcp-session-id": await shop.open_session()}
    shop.bodies.clear()
    cancelled = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}

    assert (await shop.http.get("/mcp", headers=in_session)).status_code == 405
    assert (await shop.http.get("/mcp", headers={"mcp-protocol-version": "2025-11-25"})).status_code == 405
    assert (await shop.anonymous(cancelled)).status_code == 202  # With no session, the call may be another's.
    assert (await shop.anonymous({"jsonrpc": "2.0", "id": 1, "result": {}})).status_code == 202
    for method, headers in [("GET", {}), ("HEAD", {}), ("DELETE", {}), ("GET", in_session | {"last-event-id": "1"})]:
        assert (await shop.http.request(method, "/mcp", headers=headers)).status_code == 401
    assert shop.bodies == []
    await shop.anonymous(cancelled, **in_session)
    assert len(shop.bodies) == 1


async def test_a_stranger_is_offered_only_tools_and_gets_no_event_id_and_no_task(shop):
    shop.results["initialize"] = {"capabilities": {"tools": {}, "prompts": {}, "resources": {}, "tasks": {}}}
    shop.streams = True
    opened = await shop.anonymous(rpc("initialize"))
    assert list(messages(opened)[0]["result"]["capabilities"]) == ["tools"]
    assert opened.text.startswith("id: \n")

    shop.answer = {"result": {"resultType": "task", "taskId": "the-task"}}
    session = Session(shop.http, "/mcp", {}, MODERN, {"extensions": {jsonrpc.TASKS_EXTENSION: {}, "other": {}}})
    answer = await session.try_call("search")
    assert json.loads(shop.bodies[-1])["params"]["_meta"][jsonrpc.CAPABILITIES_KEY] == {"extensions": {"other": {}}}
    assert answer["result"]["isError"]
    assert "the-task" not in str(answer)


async def test_the_list_hides_what_scopes_would_hide_from_some_user(world):
    shop = Shop(world, filter_lists=True, unlisted="deny", tools={"add_note": ["notes:write"], "read_note": []})

    assert list(await shop.schemes()) == ["read_note", "search"]
    assert await shop.outcome("search") == "ran"
    assert (await Shop(world, methods={"tools/list": ["notes:write"]}).anonymous(rpc("tools/list"))).status_code == 401


async def test_each_address_has_its_limit_and_a_flood_keeps_nobody_from_signing_in(world, token, time):
    shop = Shop(world, anonymous_per_minute=3)
    assert [await shop.outcome() for _ in range(4)] == ["ran", "ran", "ran", 429]
    assert 0 < int((await shop.anonymous(SEARCH)).headers["retry-after"]) <= 60

    assert await shop.outcome("read_note") == 401
    assert (await shop.anonymous(rpc("initialize"))).status_code == 401
    assert (await shop.anonymous(SEARCH, authorization=f"Bearer {token}")).status_code == 200
    assert await shop.outcome(address="203.0.113.2") == "ran"
    assert [await shop.outcome(address=f"2001:db8::{host}") for host in range(4)] == ["ran", "ran", "ran", 429]
    time.advance(61)
    assert await shop.outcome() == "ran"


async def test_refused_requests_count_and_no_long_body_is_read_past_the_limit(world):
    shop = Shop(world, anonymous_per_minute=2)
    assert [await shop.outcome("add_note"), await shop.outcome("add_note"), await shop.outcome()] == [401, 401, 429]

    async def unread():
        raise AssertionError("it was read")
        yield

    long = await shop.at("203.0.113.1").post("/mcp", content=unread(), headers={"content-length": "5000"})
    assert long.status_code == 401


async def test_the_limit_holds_by_default(shop):
    assert [await shop.outcome(address="203.0.113.9") for _ in range(121)] == ["ran"] * 120 + [429]


@pytest.mark.parametrize(("trusted", "second"), [([], 429), (["203.0.113.0/24"], 200)])
async def test_only_a_trusted_proxy_says_where_a_request_is_from(world, caplog, trusted, second):
    shop = Shop(world, anonymous_per_minute=1, trusted_proxies=trusted)

    statuses = [(await shop.anonymous(SEARCH, x_forwarded_for=f"198.51.100.{host}")).status_code for host in (1, 2, 2)]

    assert statuses == [200, second, 429]
    assert ("name it in trusted_proxies" in caplog.text) == (not trusted)


async def test_strangers_cannot_take_every_session_or_open_request(world, monkeypatch, time):
    monkeypatch.setattr(anonymous_sessions, "MAX_UNCLAIMED", 4)
    monkeypatch.setattr(anonymous, "MAX_OPEN", 4)
    shop = Shop(world)
    first, _ = await shop.open_session(), await shop.open_session()
    assert (await shop.anonymous(rpc("initialize"))).status_code == 401
    assert (await shop.anonymous(rpc("ping"))).status_code == 401
    assert await shop.open_session(address="203.0.113.2")
    shop.refuses_delete = True
    await shop.http.delete("/mcp", headers={"mcp-session-id": first})
    assert (await shop.anonymous(rpc("initialize"))).status_code == 401
    shop.refuses_delete = False
    await shop.http.delete("/mcp", headers={"mcp-session-id": first})
    assert await shop.open_session()
    time.advance(1801)
    assert await shop.open_session()

    shop.is_awake.clear()
    reached = len(shop.scopes_seen)
    held = [asyncio.create_task(shop.anonymous(SEARCH)) for _ in range(2)]
    await eventually(lambda: len(shop.scopes_seen) == reached + 2)
    assert await shop.outcome() == 401
    shop.is_awake.set()
    await asyncio.gather(*held)
    assert await shop.outcome() == "ran"


async def test_a_body_that_never_comes_does_not_stay_open(shop, monkeypatch):
    monkeypatch.setattr(anonymous, "BODY_WITHIN", 0.05)

    async def slowly():
        yield b"{"
        await asyncio.Event().wait()

    assert (await shop.http.post("/mcp", content=slowly())).status_code == 401


async def test_public_tools_can_be_swapped_in_and_out(shop, world):
    fixed = {"issuer": world.issuer, "resource": RESOURCE, "secret": world.resource_secret}

    shop.guard.swap_options(Options.parse(**fixed, public_tools="read_note, delete_note"))
    assert [await shop.outcome(name) for name in ("search", "read_note", "delete_note")] == [401, "ran", "ran"]
    shop.guard.swap_options(Options.parse(**fixed))
    assert await shop.outcome("read_note") == 401


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"public_tools": ["get_*"]}, "no patterns"),
        ({"public_tools": [""]}, "not a tool's name"),
        ({"public_tools": {"search": []}}, "list of strings"),
        ({"public_tools": True}, "list of strings"),
        ({"public_tools": ["search"], "tools": {"Search": ["a"]}}, "cannot be public and also need a"),
        ({"public_tools": ["search"], "methods": {"tools/call": ["a"]}}, "cannot be public and also need a"),
        ({"public": ["search"]}, "use public_tools"),
        ({"anonymous_per_minute": 0}, "from 1 to"),
        ({"trusted_proxies": ["proxy.test"]}, "addresses and networks"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Guard(None, issuer=ISSUER, resource=RESOURCE, **options)


async def test_a_misspelt_public_tool_is_logged(world, caplog):
    await Shop(world, public_tools=["serach"]).schemes()

    assert "public_tools= names 'serach', which the server does not list. Did you mean search?" in caplog.text
