"""What the guard decides from a request's body."""

import base64
import codecs
import gzip
import json

import pytest
from starlette.responses import JSONResponse

from tests.support.guarded import PING, bearer, call, challenge, rpc
from tests.support.world import ISSUER

WRITE = ["notes:write"]
RULES = {
    "tools": {"delete_note": WRITE, "list_notes": []},
    "prompts": {"draft": WRITE},
    "resources": {"notes://private/*": WRITE, "notes://*": [], "notes://keys": WRITE, "file:///{user}/diary": WRITE},
    "methods": {"logging/setLevel": WRITE},
}
FORBIDDEN = call("delete_note")


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


@pytest.fixture
def guard(guarded):
    return guarded(**RULES)


async def test_each_kind_of_operation_needs_its_scopes(guard, client, alice, token):
    private = "notes://private/a"
    protected_uris = [
        private,
        "NOTES://Private/a",
        "notes://%70rivate/a",
        "notes:///private//a",
        " notes://private/a",
        "notes://@private/a",
        "notes://private:/a",
        "notes://keys?x",
        "notes://keys/",
        "notes://keys#x",
        "file:///bob/diary",
        "file://localhost/bob/diary",
        "file:bob/diary",
    ]
    without_id = {key: value for key, value in FORBIDDEN.items() if key != "id"}
    need_write = [
        FORBIDDEN,
        without_id,
        [PING, FORBIDDEN],
        call("Delete-Note "),
        call("__0123456789ab_delete_note"),  # FastMCP's aliases.
        call("__0123456789ab_note"),
        rpc("prompts/get", name="draft"),
        *(rpc("resources/read", uri=uri) for uri in protected_uris),
        rpc("resources/subscribe", uri=private),
        rpc("subscriptions/listen", notifications={"resourceSubscriptions": ["notes://a", private]}),
        rpc("completion/complete", ref={"type": "ref/prompt", "name": "draft"}),
        rpc("completion/complete", ref={"type": "ref/resource", "uri": "notes://private/{id}"}),
        rpc("logging/setLevel", level="debug"),
    ]

    for message in need_write:
        response = await guard.call(token, message)
        assert response.status_code == 403, message
        assert challenge(response)["scope"] == "notes:read notes:write", message
    assert guard.reached == []

    writer = (await client.connect(alice, scope="notes:read notes:write"))["access_token"]
    for message in need_write:
        assert (await guard.call(writer, message)).status_code == 200, message


async def test_a_challenge_repeats_held_scopes_only_for_clients_that_would_lose_them(guarded, client, alice):
    guard = guarded(tools={"purge": ["notes:admin"]})
    token = (await client.connect(alice, scope="notes:read notes:write"))["access_token"]
    modern = {"mcp_protocol_version": "2026-07-28", "mcp_method": "tools/call", "mcp_name": "purge"}

    assert challenge(await guard.call(token, call("purge")))["scope"] == "notes:read notes:write notes:admin"
    assert challenge(await guard.call(token, call("purge"), **modern))["scope"] == "notes:read notes:admin"


async def test_scopes_imply_others_in_a_chain(guarded, client, alice):
    guard = guarded(tools={"a": ["c"]}, implies={"notes:write": ["notes:read", "b"], "b": ["c", "notes:write"]})
    token = (await client.connect(alice, scope="notes:write"))["access_token"]

    assert (await guard.call(token, call("a"))).status_code == 200
    assert guard.reached[0].caller.scopes == ["notes:write", "notes:read", "b", "c"]


@pytest.mark.parametrize(("unlisted", "status"), [("allow", 200), ("deny", 403)])
async def test_what_is_unlisted_is_allowed_or_denied(guarded, token, unlisted, status):
    guard = guarded(**RULES, unlisted=unlisted)

    for message in (call("other"), rpc("prompts/get", name="other"), rpc("resources/read", uri="x:y"), rpc("acme/do")):
        response = await guard.call(token, message)
        assert response.status_code == status, message
        assert "www-authenticate" not in response.headers, message
    always_allowed = [
        call("list_notes"),
        rpc("tools/list"),
        rpc("initialize"),
        rpc("resources/read", uri="notes://a"),
        {"jsonrpc": "2.0", "id": 1, "result": {}},
        {"jsonrpc": "2.0", "method": "notifications/cancelled"},
    ]
    for message in always_allowed:
        assert (await guard.call(token, message)).status_code == 200, message


async def test_with_unlisted_denied_a_template_lists_only_what_it_describes(guarded, token):
    guard = guarded(resources={"notes://{user}/public": []}, unlisted="deny")

    assert (await guard.call(token, rpc("resources/read", uri="notes://bob/public"))).status_code == 200
    for uri in ("notes://bob/diary?/public", "notes://bob/diary#/public", "notes://bob/private/public"):
        assert (await guard.call(token, rpc("resources/read", uri=uri))).status_code == 403, uri


async def test_too_many_values_are_refused_but_long_text_is_not(guard, token):
    assert "200,000 values" in (await guard.call(token, call("sum", numbers=[[]] * 200_001))).text
    assert (await guard.call(token, call("save", csv='a,"b",[c]\n' * 300_000))).status_code == 200


def raw_call(params, envelope=""):
    """A tools/call with this JSON text as its params, and `envelope` among its top-level members."""
    return f'{{"jsonrpc":"2.0","id":1,"method":"tools/call"{envelope},"params":{{{params}}}}}'.encode()


FORBIDDEN_JSON = json.dumps(FORBIDDEN)
# The body, further headers, the status, and a word that the refusal must have.
AMBIGUOUS = [
    (raw_call('"name":"delete_note","name":"list_notes"'), {}, 400, "twice"),
    (raw_call('"name":"list_notes","Name":"delete_note"'), {}, 400, "mistaken"),
    (raw_call('"name":"list_notes","name\\u0000":"delete_note"'), {}, 400, "mistaken"),
    (raw_call('"name":"list_notes"', ',"param\u017f":{"name":"delete_note"}'), {}, 400, "mistaken"),
    (raw_call('"name":"list_notes","task_id":"1"'), {}, 400, "mistaken"),
    (raw_call('"name":"delete_note\\u0000x"'), {}, 400, "NUL"),
    (raw_call('"name":["delete_note"]'), {}, 400, "must be a string"),
    (raw_call('"name":"list_notes","x":NaN'), {}, 400, "NaN"),
    (raw_call('"name":"list_notes","x":' + "[" * 101 + "]" * 101), {}, 400, "deeper"),
    (FORBIDDEN_JSON.replace("tools/call", "Tools/Call").encode(), {}, 400, "mistaken"),
    (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":["delete_note"]}', {}, 400, "object"),
    (json.dumps(rpc("resources/read", uri="notes://a/../private/b")).encode(), {}, 400, "segments"),
    (json.dumps(rpc("resources/read", uri="notes://a/%2e%2e/private/b")).encode(), {}, 400, "segments"),
    (json.dumps(rpc("resources/read", uri="notes://pri\tvate/b")).encode(), {}, 400, "control"),
    (f"{json.dumps(PING)}\n{FORBIDDEN_JSON}".encode(), {}, 400, "line 2"),
    (FORBIDDEN_JSON.encode("utf-16"), {}, 400, "UTF-8"),
    (FORBIDDEN_JSON.encode("utf-16-be"), {}, 400, "JSON"),
    (FORBIDDEN_JSON.encode(), {"content-type": "application/json; charset=utf-7"}, 415, "UTF-8"),
    (gzip.compress(FORBIDDEN_JSON.encode()), {"content-encoding": "gzip"}, 415, "compressed"),
    (FORBIDDEN_JSON.encode(), {"content-type": "Application/JSON; Charset=UTF-8"}, 403, "notes:write"),
]


@pytest.mark.parametrize("path", ["/mcp", "/elsewhere"])
async def test_an_ambiguous_body_is_refused_by_name_on_any_path(guard, token, path):
    for content, further_headers, status, cause in AMBIGUOUS:
        headers = bearer(token) | {"content-type": "application/json"} | further_headers
        response = await guard.http.post(path, content=content, headers=headers)
        assert response.status_code == status, content
        assert cause in response.text, content
    assert guard.reached == []


async def test_only_other_paths_take_what_is_not_json_rpc(guard, token):
    for content in (b"", b"[]", b'{"title": "x"}', b"a=b"):
        headers = bearer(token) | {"content-type": "application/json"}
        assert (await guard.http.post("/mcp", content=content, headers=headers)).status_code == 400
        assert (await guard.http.post("/api", content=content, headers=headers)).status_code == 200
    disguised = {"content": FORBIDDEN_JSON, "headers": bearer(token) | {"content-type": "text/plain"}}
    assert (await guard.http.post("/mcp", **disguised)).status_code == 415
    assert (await guard.http.post("/x/mcp", **disguised)).status_code == 403


async def test_the_body_limit_is_roomy_configurable_and_stops_an_endless_body(guarded, token):
    async def endless():
        while True:
            yield b" " * 100

    upload = call("upload", image="A" * 10_000_000)
    guard = guarded()
    assert (await guard.call(token, upload)).status_code == 200
    assert json.loads(guard.reached[0].body) == upload

    small = guarded(max_body=1000)
    too_large = await small.call(token, upload)
    never_ending = await small.http.post("/mcp", content=endless(), headers=bearer(token))
    for response in (too_large, never_ending):
        assert response.status_code == 413
        assert "1,000 bytes" in response.text


async def test_the_app_receives_the_bytes_that_were_checked_less_a_byte_order_mark(guard, token):
    sent = json.dumps(PING, indent=2).encode()
    headers = bearer(token) | {"content-type": "application/json"}

    await guard.http.post("/mcp", content=sent, headers=headers)
    await guard.http.post("/mcp", content=codecs.BOM_UTF8 + sent, headers=headers)

    plain, marked = guard.reached
    assert plain.body == sent
    assert json.loads(marked.body.decode()) == PING
    assert marked.headers["content-length"] == str(len(marked.body))


def base64_header(name):
    return f"=?base64?{base64.b64encode(name.encode()).decode()}?="


async def test_routing_headers_must_agree_with_the_body(guard, token):
    modern = {"mcp_protocol_version": "2026-07-28", "mcp_method": "tools/call"}
    with_meta = rpc("ping", _meta={"io.modelcontextprotocol/protocolVersion": "2026-07-28"})
    wrong = [
        {"mcp_method": "ping"},
        {"mcp_name": "other"},
        {"mcp_name": base64_header("other")},
        {"mcp_name": "=?base64?!?="},
        modern,
    ]

    answers = [await guard.call(token, call("naïve"), **headers) for headers in wrong]
    answers.append(await guard.call(token, with_meta, mcp_protocol_version="2025-11-25"))
    name_twice = [*bearer(token).items(), ("mcp-name", "a"), ("mcp-name", "a")]
    answers.append(await guard.http.post("/mcp", json=call("a"), headers=name_twice))

    for answer in answers:
        assert answer.status_code == 400
        assert answer.json()["error"]["code"] == -32020
    assert guard.reached == []
    assert (await guard.call(token, call("naïve"), **modern, mcp_name=base64_header("naïve"))).status_code == 200


async def test_lists_are_filtered_only_on_request(guarded, token):
    result = {
        "tools": [{"name": "delete_note"}, {"name": "list_notes"}],
        "prompts": [{"name": "draft"}],
        "resources": [{"uri": "notes://private/a"}, {"uri": "notes://a"}],
        "resourceTemplates": [{"uriTemplate": "notes://private/{id}"}],
        "cacheScope": "public",
    }
    app = JSONResponse({"jsonrpc": "2.0", "id": 1, "result": result})

    unfiltered = (await guarded(app, **RULES).call(token, rpc("tools/list"))).json()["result"]
    assert unfiltered == result | {"cacheScope": "private"}
    assert (await guarded(app, **RULES, filter_lists=True).call(token, rpc("tools/list"))).json()["result"] == {
        "tools": [{"name": "list_notes"}],
        "prompts": [],
        "resources": [{"uri": "notes://a"}],
        "resourceTemplates": [],
        "cacheScope": "private",
    }


async def test_the_issuers_metadata_is_mirrored_only_on_request(guarded):
    path = "/.well-known/oauth-authorization-server"

    assert (await guarded().http.get(path)).status_code == 404
    assert (await guarded(mirror_metadata=True).http.get(path)).json()["token_endpoint"] == f"{ISSUER}/token"
