"""The guard in front of plain ASGI apps: tokens, challenges, paths and origins."""

import asyncio
import json
import subprocess
import sys

import pytest
from fastapi import FastAPI, Request
from joserfc import jws
from joserfc.jwk import ECKey, OctKey
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from authsrv.guard import Guard, caller
from authsrv.protocol import secret
from tests.support.apps import claims_of, present, refusal
from tests.support.guarded import PING, bearer, challenge
from tests.support.world import ISSUER, RESOURCE

METADATA = "https://notes.test/.well-known/oauth-protected-resource/mcp"


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


def signed_again(world, token, typ="at+jwt", **changes):
    """The token with other claims, validly signed. A claim set to None is left out."""
    claims = present(claims_of(token) | changes)
    return world.manage(lambda op: world.instance.keys.signer(op.db).sign(typ, claims))


def with_header(token, **header):
    """The token with another JOSE header, and its old signature."""
    _, payload, signature = token.split(".")
    return ".".join([secret.encode(json.dumps(header).encode()), payload, signature])


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "DELETE", "OPTIONS"])
async def test_no_token_gets_one_challenge_whatever_the_method_or_body(guarded, method):
    guard = guarded()
    response = await guard.http.request(method, "/mcp", content=b"not json")

    assert response.status_code == 401
    assert response.headers.get_list("www-authenticate") == [
        f'Bearer resource_metadata="{METADATA}", scope="notes:read"'
    ]
    assert guard.reached == []


@pytest.mark.parametrize(
    "url", [METADATA, "/.well-known/oauth-protected-resource", "/mcp/.well-known/oauth-protected-resource"]
)
async def test_metadata_is_where_clients_look(guarded, url):
    response = await guarded().http.get(url, headers={"host": "evil.test"})

    expected = {"resource": RESOURCE, "authorization_servers": [ISSUER], "scopes_supported": ["notes:read"]}
    assert response.json().items() >= expected.items()
    assert response.headers["access-control-allow-origin"] == "*"


async def test_a_valid_token_reaches_the_app_with_its_caller(world, guarded, client):
    token = (await client.connect(world.add_user("bob", groups=["eng"])))["access_token"]
    guard = guarded()

    assert (await guard.http.post("/mcp", json=PING, headers={"authorization": f"bEARER  {token}"})).status_code == 200

    who = guard.reached[0].caller
    assert who.username == "bob"
    assert who.client_id == client.id
    assert who.scopes == ["notes:read"]
    assert who.groups == ["eng"]
    assert who.subject == who.claims["sub"] == claims_of(token)["sub"]
    with pytest.raises(LookupError, match="Guard"):
        caller()


async def test_a_token_is_accepted_only_in_a_single_authorization_header(guarded, token):
    guard = guarded()

    assert (await guard.http.post(f"/mcp?access_token={token}", json=PING)).status_code == 401
    assert (await guard.http.post("/mcp", json=PING, headers={"authorization": f"Basic {token}"})).status_code == 401
    doubled = [("authorization", f"Bearer {token}")] * 2
    assert refusal(await guard.http.post("/mcp", json=PING, headers=doubled)) == (400, "invalid_request")
    assert guard.reached == []


async def test_tokens_with_a_wrong_claim_are_refused(world, guarded, token):
    guard = guarded()
    now = claims_of(token)["iat"]
    changes = [{name: None} for name in ("iss", "aud", "exp", "sub", "client_id", "jti")]
    changes += [{"typ": "JWT"}, {"iss": f"{ISSUER}/"}, {"aud": f"{RESOURCE}2"}, {"aud": "https://notes.test"}]
    changes += [{"exp": now - 31}, {"exp": str(now + 60)}, {"nbf": now + 120}, {"padding": "x" * 8192}]

    for change in changes:
        response = await guard.call(signed_again(world, token, **change))
        assert response.status_code == 401, change
        assert challenge(response).get("error") == "invalid_token", change
    assert (await guard.call(signed_again(world, token, exp=now - 5))).status_code == 200


async def test_tokens_that_we_did_not_sign_are_refused(world, guarded, token):
    guard = guarded()
    [public] = (await world.http.get("/jwks")).json()["keys"]
    header = {"typ": "at+jwt", "kid": public["kid"]}
    payload = json.dumps(claims_of(token))
    attacker = ECKey.generate_key("P-256")
    forged = [
        with_header(token, alg="none", **header).rpartition(".")[0] + ".",
        with_header(token, alg="RS256", **header),
        with_header(token, alg="ES256", typ="at+jwt", kid=["x"]),
        jws.serialize_compact(header | {"alg": "HS256"}, payload, OctKey.import_key(json.dumps(public))),
        jws.serialize_compact(header | {"alg": "ES256", "jwk": attacker.as_dict(private=False)}, payload, attacker),
        token.replace(token.split(".")[1], secret.encode(payload.replace("alice", "admin").encode())),
        "a.b.c.d.e",
        "",
    ]

    for forgery in forged:
        assert (await guard.call(forgery)).status_code == 401, forgery
    assert "algorithm" in (await guard.call(with_header(token, alg="HS256"))).text
    assert "extension" in (await guard.call(with_header(token, alg="ES256", crit=[]))).text


async def test_a_cached_token_still_expires(guarded, token, time):
    guard = guarded()
    assert (await guard.call(token)).status_code == 200

    time.advance(931)

    assert "expired" in challenge(await guard.call(token))["error_description"]


async def test_a_missing_scope_gets_a_challenge_that_names_it(world, guarded, token):
    response = await guarded().call(signed_again(world, token, scope="notes:readx"))

    assert response.status_code == 403
    assert challenge(response).items() >= {"error": "insufficient_scope", "resource_metadata": METADATA}.items()
    assert "notes:read" in challenge(response)["scope"].split()


async def test_unknown_key_ids_cause_one_fetch_and_a_new_key_is_learned(world, guarded, client, alice, token, time):
    guard = guarded()
    made_up = [with_header(token, alg="ES256", kid=str(number)) for number in range(100)]

    at_once = await asyncio.gather(*map(guard.call, made_up[:50]))
    in_turn = [await guard.call(forgery) for forgery in made_up[50:]]
    assert {response.status_code for response in at_once + in_turn} == {401}
    assert guard.asked.count("/jwks") == 1

    time.advance(6)
    world.manage(lambda op: world.instance.keys.add_signing_key(op.db))
    signed_by_new_key = (await client.connect(alice))["access_token"]
    assert (await guard.call(signed_by_new_key)).status_code == 200
    assert (await guard.call(token)).status_code == 200


async def test_with_no_keys_the_answer_is_503_until_the_issuer_is_back(guarded, token, time):
    guard = guarded()
    guard.issuer_is_down = True

    response = await guard.call(token)
    assert response.status_code == 503
    assert "retry-after" in response.headers
    assert guard.reached == []

    guard.issuer_is_down = False
    time.advance(2)
    assert (await guard.call(token)).status_code == 200


async def test_every_path_is_protected_but_exact_public_ones(guarded):
    guard = guarded(public=["/health"])

    for path in ("//mcp", "/mcp/", "/%6dcp", "/health/../mcp", "/health/", "/%68ealth", "/healthy", "/"):
        assert (await guard.raw(path))[0]["status"] == 401, path
    assert await guard.raw("/mcp", kind="websocket") == [{"type": "websocket.close", "code": 1008}]
    assert guard.reached == []
    assert (await guard.raw("/health"))[0]["status"] == 200


@pytest.mark.parametrize(
    ("options", "allowed", "refused"),
    [
        ({}, "https://any.test http://localhost:6274 chrome-extension://abc", "http://plain.test null file://"),
        (
            {"resource": "http://localhost:8000/mcp"},
            "http://127.0.0.1:6274",
            "https://any.test http://localhost.b.test",
        ),
        ({"origins": ["HTTPS://App.test/"]}, "https://app.test", "https://any.test http://localhost:6274"),
    ],
)
async def test_origins_are_allowed_or_refused(guarded, options, allowed, refused):
    guard = guarded(**options)

    for origin in allowed.split():
        response = await guard.http.post("/mcp", headers={"origin": origin})
        assert response.status_code == 401
        assert response.headers["access-control-allow-origin"] == origin
        assert "WWW-Authenticate" in response.headers["access-control-expose-headers"]
    for origin in refused.split():
        assert (await guard.http.post("/mcp", headers={"origin": origin})).status_code == 403


async def test_a_preflight_needs_no_token(guarded):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "mcp-param-region"}
    guard = guarded()

    response = await guard.http.options("/mcp", headers={"origin": "https://app.test"} | asked)

    assert response.status_code == 204
    assert guard.reached == []
    for name in ("Authorization", "Mcp-Session-Id", "Last-Event-ID", "mcp-param-region"):
        assert name in response.headers["access-control-allow-headers"]


@pytest.mark.parametrize(("route", "asked"), [("/mcp/", "/mcp"), ("/mcp", "/mcp/")])
async def test_the_resources_path_is_never_answered_with_a_redirect(guarded, token, route, asked):
    api = FastAPI()

    @api.post(route)
    async def echo(request: Request):
        return [caller().username, await request.json()]

    assert (await guarded(api).http.post(asked, json=PING, headers=bearer(token))).json() == ["alice", PING]


async def test_it_works_as_added_middleware_and_under_a_mount(world):
    api = FastAPI()
    api.add_middleware(Guard, issuer=ISSUER, resource=RESOURCE)
    inner = Guard(PlainTextResponse(""), issuer=ISSUER, resource="https://notes.test/api/mcp")
    mounted = Starlette(routes=[Mount("/api", inner)])

    for app, path in ((api, "/mcp"), (mounted, "/api/mcp")):
        world.app = app
        http = world.connection()
        metadata = await http.get(challenge(await http.post(path))["resource_metadata"])
        assert metadata.json()["resource"] == f"https://notes.test{path}"


async def test_a_421_from_the_sdk_is_logged_with_advice(guarded, token, caplog):
    await guarded(PlainTextResponse("Invalid Host header", 421)).call(token)

    assert "transport_security=" in caplog.text


def test_importing_the_guard_loads_nothing_of_the_server():
    script = "import sys, authsrv.guard; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "joserfc" in loaded
    assert {"sqlalchemy", "sqlite3", "alembic", "fastapi", "jinja2", "authlib", "mcp"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    "path",
    [
        "/.well-known/oauth-authorization-server/mcp",
        "/.well-known/openid-configuration",
        "/mcp/.well-known/openid-configuration",
        "/.well-known/oauth-protected-resource/other",
    ],
)
async def test_a_client_that_probes_for_metadata_gets_404_and_reaches_no_app(guarded, path):
    guard = guarded()

    assert (await guard.http.get(path)).status_code == 404
    assert guard.reached == []


async def test_nested_metadata_keeps_the_challenge_beneath_the_resource(guarded):
    guard = guarded(resource="https://notes.test/team/mcp", nested_metadata=True)

    url = challenge(await guard.http.post("/team/mcp"))["resource_metadata"]

    assert url.startswith("https://notes.test/team/mcp/")
    assert (await guard.http.get(url)).json()["resource"] == "https://notes.test/team/mcp"


@pytest.mark.parametrize(
    ("resource", "origin", "status"),
    [
        (RESOURCE, "tauri://localhost", 401),
        (RESOURCE, "vscode-file://vscode-app", 401),
        (RESOURCE, "null", 403),
        (RESOURCE, "file://host", 403),
        (RESOURCE, "http://plain.test", 403),
        ("http://localhost:8000/mcp", "tauri://localhost", 403),
    ],
)
async def test_an_apps_own_origin_may_call_a_public_resource(guarded, resource, origin, status):
    assert (await guarded(resource=resource).http.post("/mcp", headers={"origin": origin})).status_code == status


async def test_a_public_path_may_be_written_as_it_is_read(guarded):
    assert (await guarded(public=["/café"]).http.get("/café")).status_code == 200
