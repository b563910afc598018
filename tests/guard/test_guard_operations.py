"""What the guard decides from a request's body."""

import base64
import gzip
import json

import pytest
from fastapi import FastAPI
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from authsrv.guard import Guard
from authsrv.guard.testing import FakeIssuer
from authsrv.protocol.errors import InputError
from examples import with_fastapi
from tests.support.guarded import PING, bearer, call, challenge, rpc
from tests.support.world import ISSUER, RESOURCE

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
def site(guarded):
    return guarded(**RULES)


async def test_each_kind_of_operation_needs_its_scopes(site, client, alice, token):
    uris = [
        "notes://private/a",
        "NOTES://Private/a",
        "notes://%70rivate/a",
        "notes:///private//a",
        " notes://private/a",
    ]
    uris += ["notes://keys?x", "notes://keys/", "notes://keys#x", "file:///bob/diary"]
    uris += ["notes://@private/a", "notes://private:/a", "file://localhost/bob/diary", "file:bob/diary"]
    guarded = [
        FORBIDDEN,
        call("Delete-Note "),
        call("__0123456789ab_delete_note"),
        call("__0123456789ab_note"),
        rpc("prompts/get", name="draft"),
    ]
    guarded += [{key: value for key, value in FORBIDDEN.items() if key != "id"}, [PING, FORBIDDEN]]
    guarded += [rpc("resources/read", uri=uri) for uri in uris] + [
        rpc("resources/subscribe", uri=uris[0]),
        rpc("subscriptions/listen", notifications={"resourceSubscriptions": ["notes://a", uris[0]]}),
        rpc("completion/complete", ref={"type": "ref/prompt", "name": "draft"}),
        rpc("completion/complete", ref={"type": "ref/resource", "uri": "notes://private/{id}"}),
        rpc("logging/setLevel", level="debug"),
    ]

    for message in guarded:
        response = await site.call(token, message)
        assert (response.status_code, challenge(response)["scope"]) == (403, "notes:read notes:write"), message
    assert site.reached == []

    wide = (await client.connect(alice, scope="notes:read notes:write"))["access_token"]
    assert {(await site.call(wide, message)).status_code for message in guarded} == {200}


async def test_a_challenge_repeats_held_scopes_only_for_clients_that_would_lose_them(guarded, client, alice):
    site = guarded(tools={"purge": ["notes:admin"]})
    token = (await client.connect(alice, scope="notes:read notes:write"))["access_token"]
    modern = {"mcp_protocol_version": "2026-07-28", "mcp_method": "tools/call", "mcp_name": "purge"}

    assert challenge(await site.call(token, call("purge")))["scope"] == "notes:read notes:write notes:admin"
    assert challenge(await site.call(token, call("purge"), **modern))["scope"] == "notes:read notes:admin"


async def test_scopes_imply_others_in_a_chain(guarded, client, alice):
    site = guarded(tools={"a": ["c"]}, implies={"notes:write": ["notes:read", "b"], "b": ["c", "notes:write"]})
    token = (await client.connect(alice, scope="notes:write"))["access_token"]

    assert (await site.call(token, call("a"))).status_code == 200
    assert site.reached[0].caller.scopes == ["notes:write", "notes:read", "b", "c"]


@pytest.mark.parametrize(("unlisted", "status"), [("allow", 200), ("deny", 403)])
async def test_what_is_unlisted(guarded, token, unlisted, status):
    site = guarded(**RULES, unlisted=unlisted)

    for message in (call("other"), rpc("prompts/get", name="other"), rpc("resources/read", uri="x:y"), rpc("acme/do")):
        response = await site.call(token, message)
        assert (response.status_code, "www-authenticate" in response.headers) == (status, False)
    always = [call("list_notes"), rpc("tools/list"), rpc("initialize"), rpc("resources/read", uri="notes://a")]
    always += [{"jsonrpc": "2.0", "id": 1, "result": {}}, {"jsonrpc": "2.0", "method": "notifications/cancelled"}]
    assert {(await site.call(token, message)).status_code for message in always} == {200}


async def test_in_strict_mode_a_template_lists_only_what_it_describes(guarded, token):
    site = guarded(resources={"notes://{user}/public": []}, unlisted="deny")
    uris = [
        "notes://bob/public",
        "notes://bob/diary?/public",
        "notes://bob/diary#/public",
        "notes://bob/private/public",
    ]

    assert [(await site.call(token, rpc("resources/read", uri=uri))).status_code for uri in uris] == [
        200,
        403,
        403,
        403,
    ]


async def test_too_many_values_are_refused_but_long_text_is_not(site, token):
    assert "200,000 values" in (await site.call(token, call("sum", numbers=[[]] * 200_001))).text
    assert (await site.call(token, call("save", csv='a,"b",[c]\n' * 300_000))).status_code == 200


def body(params, envelope=""):
    return f'{{"jsonrpc":"2.0","id":1,"method":"tools/call"{envelope},"params":{{{params}}}}}'.encode()


PLAIN = json.dumps(FORBIDDEN)
AMBIGUOUS = [
    (body('"name":"delete_note","name":"list_notes"'), {}, 400, "twice"),
    (body('"name":"list_notes","Name":"delete_note"'), {}, 400, "mistaken"),
    (body('"name":"list_notes","name\\u0000":"delete_note"'), {}, 400, "mistaken"),
    (body('"name":"list_notes"', ',"param\u017f":{"name":"delete_note"}'), {}, 400, "mistaken"),
    (body('"name":"list_notes","task_id":"1"'), {}, 400, "mistaken"),
    (body('"name":"delete_note\\u0000x"'), {}, 400, "NUL"),
    (body('"name":["delete_note"]'), {}, 400, "must be a string"),
    (body('"name":"list_notes","x":NaN'), {}, 400, "NaN"),
    (body('"name":"list_notes","x":' + "[" * 101 + "]" * 101), {}, 400, "deeper"),
    (PLAIN.replace("tools/call", "Tools/Call").encode(), {}, 400, "mistaken"),
    (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":["delete_note"]}', {}, 400, "object"),
    (json.dumps(rpc("resources/read", uri="notes://a/../private/b")).encode(), {}, 400, "segments"),
    (json.dumps(rpc("resources/read", uri="notes://a/%2e%2e/private/b")).encode(), {}, 400, "segments"),
    (json.dumps(rpc("resources/read", uri="notes://pri\tvate/b")).encode(), {}, 400, "control"),
    (f"{json.dumps(PING)}\n{PLAIN}".encode(), {}, 400, "line 2"),
    (PLAIN.encode("utf-16"), {}, 400, "UTF-8"),
    (PLAIN.encode("utf-16-be"), {}, 400, "JSON"),
    (PLAIN.encode(), {"content-type": "application/json; charset=utf-7"}, 415, "UTF-8"),
    (gzip.compress(PLAIN.encode()), {"content-encoding": "gzip"}, 415, "compressed"),
    (PLAIN.encode(), {"content-type": "Application/JSON; Charset=UTF-8"}, 403, "notes:write"),
]


@pytest.mark.parametrize("path", ["/mcp", "/elsewhere"])
async def test_an_ambiguous_body_is_refused_by_name_on_any_path(site, token, path):
    for content, headers, status, cause in AMBIGUOUS:
        headers = bearer(token) | {"content-type": "application/json"} | headers
        response = await site.http.post(path, content=content, headers=headers)
        assert (response.status_code, cause in response.text) == (status, True), content
    assert site.reached == []


async def test_only_other_paths_take_what_is_not_json_rpc(site, token):
    for content in (b"", b"[]", b'{"title": "x"}', b"a=b"):
        headers = bearer(token) | {"content-type": "application/json"}
        assert (await site.http.post("/mcp", content=content, headers=headers)).status_code == 400
        assert (await site.http.post("/api", content=content, headers=headers)).status_code == 200
    disguised = {"content": PLAIN, "headers": bearer(token) | {"content-type": "text/plain"}}
    assert [(await site.http.post(path, **disguised)).status_code for path in ("/mcp", "/x/mcp")] == [415, 403]


async def test_the_body_limit_is_roomy_configurable_and_stops_an_endless_body(guarded, token):
    async def endless():
        while True:
            yield b" " * 100

    image, site = call("upload", image="A" * 10_000_000), guarded()
    assert (await site.call(token, image)).status_code == 200
    assert json.loads(site.reached[0].body) == image

    small = guarded(max_body=1000)
    for response in (
        await small.call(token, image),
        await small.http.post("/mcp", content=endless(), headers=bearer(token)),
    ):
        assert (response.status_code, "1,000 bytes" in response.text) == (413, True)


def encoded(name):
    return f"=?base64?{base64.b64encode(name.encode()).decode()}?="


async def test_routing_headers_must_agree_with_the_body(site, token):
    modern = {"mcp_protocol_version": "2026-07-28", "mcp_method": "tools/call"}
    with_meta = rpc("ping", _meta={"io.modelcontextprotocol/protocolVersion": "2026-07-28"})
    wrong = [
        {"mcp_method": "ping"},
        {"mcp_name": "other"},
        {"mcp_name": encoded("other")},
        {"mcp_name": "=?base64?!?="},
        modern,
    ]

    answers = [await site.call(token, call("naïve"), **headers) for headers in wrong]
    answers.append(await site.call(token, with_meta, mcp_protocol_version="2025-11-25"))
    answers.append(
        await site.http.post("/mcp", json=call("a"), headers=[*bearer(token).items(), *[("mcp-name", "a")] * 2])
    )

    assert {(answer.status_code, answer.json()["error"]["code"]) for answer in answers} == {(400, -32020)}
    assert site.reached == []
    assert (await site.call(token, call("naïve"), **modern, mcp_name=encoded("naïve"))).status_code == 200


async def test_lists_are_filtered_only_on_request(guarded, token):
    result = {
        "tools": [{"name": "delete_note"}, {"name": "list_notes"}],
        "prompts": [{"name": "draft"}],
        "resources": [{"uri": "notes://private/a"}, {"uri": "notes://a"}],
        "resourceTemplates": [{"uriTemplate": "notes://private/{id}"}],
        "cacheScope": "public",
    }
    app = JSONResponse({"jsonrpc": "2.0", "id": 1, "result": result})

    assert (await guarded(app, **RULES).call(token, rpc("tools/list"))).content == app.body
    assert (await guarded(app, **RULES, filter_lists=True).call(token, rpc("tools/list"))).json()["result"] == {
        "tools": [{"name": "list_notes"}],
        "prompts": [],
        "resources": [{"uri": "notes://a"}],
        "resourceTemplates": [],
        "cacheScope": "private",
    }


async def test_the_issuers_metadata_is_mirrored_only_on_request(guarded):
    path = "/.well-known/oauth-authorization-server"

    assert (await guarded().http.get(path)).status_code == 401
    assert (await guarded(mirror_metadata=True).http.get(path)).json()["token_endpoint"] == f"{ISSUER}/token"


@pytest.mark.parametrize(
    ("mistake", "mend"),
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
        ({"origins": ["*"]}, "not an origin"),
        ({"introspect": True}, "needs secret="),
        ({"secret": "password"}, "authsrv resource add"),
        ({"seal_key": "short"}, "openssl rand"),
        ({"max_body": "4MB"}, "number of bytes"),
    ],
)
def test_a_mistake_in_the_configuration_fails_at_once_with_the_mend(mistake, mend):
    with pytest.raises(InputError) as raised:
        Guard(None, **{"issuer": ISSUER, "resource": RESOURCE} | mistake)

    assert mend in str(raised.value)


async def test_a_mistake_in_added_middleware_fails_the_start_up():
    app, sent = FastAPI(), []
    app.add_middleware(Guard, issuer=ISSUER, resource=RESOURCE, unlisted="denny")

    async def send(message):
        sent.append(message["type"])

    with pytest.raises(InputError):
        await app({"type": "lifespan"}, None, send)
    assert sent == ["lifespan.startup.failed"]


def test_an_author_tests_with_made_up_callers():
    with FakeIssuer(with_fastapi.app) as issuer, TestClient(with_fastapi.app) as http:
        token = issuer.token("carol", scopes=["notes:read"], groups=["eng"])
        assert http.get("/me", headers=bearer(token)).json() == {"username": "carol", "groups": ["eng"]}
        assert http.get("/me", headers=issuer.headers("carol")).status_code == 403
        issuer.revoke(token)
        assert [http.get(path, headers=bearer(token)).status_code for path in ("/me", "/health")] == [401, 200]
