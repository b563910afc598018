"""What the guard changes in a message, and what it must leave as it is."""

import pytest
from starlette.responses import JSONResponse, Response

from authsrv.protocol.mcp import jsonrpc
from tests.support.guarded import bearer, call, rpc

NUMBERS = "[12345678901234567.89,1e999,1.50,-0]"


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


def answering(result, **headers):
    return Response(f'{{"jsonrpc":"2.0","id":1,"result":{result}}}', media_type="application/json", headers=headers)


async def test_a_retry_after_an_elicitation_keeps_its_numbers(world, guarded, token):
    server = guarded(secret=world.resource_secret)
    params = f'{{"name":"pay","arguments":{{"n":{NUMBERS}}},"inputResponses":{{"authsrv_mail":{{"action":"accept"}}}}}}'
    body = f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}'

    await server.http.post("/mcp", content=body, headers=bearer(token) | {"content-type": "application/json"})

    assert server.reached[0].body.decode().endswith(f'"arguments":{{"n":{NUMBERS}}}}}}}')


async def test_a_reply_that_is_edited_keeps_its_numbers(guarded, token):
    server = guarded(answering(f'{{"task":{{"taskId":"7"}},"n":{NUMBERS}}}'))

    response = await server.call(token, rpc("tools/call", name="count", task={}))

    assert '"taskId":"7.' in response.text
    assert NUMBERS in response.text


async def test_whatever_needed_a_token_is_private(guarded, token):
    result = '{"contents":[{"uri":"notes://1","text":"public"}],"cacheScope":"public","ttlMs":5}'
    server = guarded(answering(result, **{"cache-control": "public, max-age=60"}))

    response = await server.call(token, rpc("resources/read", uri="notes://1"))

    contents = [{"uri": "notes://1", "text": "public"}]
    assert response.json()["result"] == {"contents": contents, "cacheScope": "private", "ttlMs": 5}
    assert response.headers["cache-control"] == "private, no-cache"


@pytest.mark.parametrize("lines", [["public, max-age=60", "no-transform"], ['s-maxage=60, private="set-cookie"']])
async def test_no_spelling_of_cache_control_lets_a_shared_cache_keep_a_reply(guarded, token, lines):
    app = answering("{}")
    app.raw_headers += [(b"cache-control", line.encode()) for line in lines]

    response = await guarded(app).call(token, rpc("resources/read", uri="notes://1"))

    assert response.headers["cache-control"] == "private, no-cache"


async def test_a_tool_with_a_huge_number_in_its_schema_passes(world, guarded, token):
    schema = '{"maximum":%s}' % ("9" * 5000)
    server = guarded(answering(f'{{"tools":[{{"name":"a","inputSchema":{schema}}}]}}'), secret=world.resource_secret)

    assert schema in (await server.call(token, rpc("tools/list"))).text


async def test_escaping_letters_gets_nothing_past_the_steps(guarded, token):
    body = rb'{"id":1,"result":{"\u0074ools":[{"name":"wipe"}],"t\u0061sk":{"t\u0061skId":"t"}}}'
    site = guarded(Response(body, media_type="application/json"), filter_lists=True, tools={"wipe": ["admin"]})

    result = (await site.call(token, rpc("tools/list"))).json()["result"]

    assert result["tools"] == []
    assert result["task"]["taskId"].startswith("t.")


async def test_a_tools_result_that_names_a_task_only_in_its_meta_is_sealed(guarded, token):
    results = [{"task": {"taskId": "t"}}, {"content": [], "_meta": {jsonrpc.RELATED_TASK: {"taskId": "t"}}}]

    async def app(scope, receive, send):
        await JSONResponse({"jsonrpc": "2.0", "id": 1, "result": results.pop(0)})(scope, receive, send)

    site = guarded(app)
    created, finished = [(await site.call(token, call("export"))).json()["result"] for _ in range(2)]

    assert finished["_meta"][jsonrpc.RELATED_TASK] == created["task"] != {"taskId": "t"}
