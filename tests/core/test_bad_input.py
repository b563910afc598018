import random

import pytest

from tests.support.apps import VERIFIER, refusal

pytestmark = pytest.mark.sql

FORM = {"content-type": "application/x-www-form-urlencoded"}
ODD_VALUES = [
    "",
    " ",
    "\0",
    "é",
    "\U0001f600",
    "%",
    "%ff",
    "a" * 3000,
    "https://[",
    "https://a.test:99999/c",
    "a\r\nb: c",
    "'\"<",
]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "line 1, column 1"),
        (b'{\n"a": 1,\n}', "line 3"),
        (b"[]", "not an object"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": 1, "a": 2}', "twice"),
        (b'{"a":' + b"[" * 32 + b"]" * 32 + b"}", "deeper than 32"),
        (b"[" * 60000, "deeper than 32"),
        (b'{"a": ' + b"9" * 5000 + b"}", "too many digits"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_broken_json_is_explained(world, body, cause):
    response = await world.http.post("/register", content=body)

    assert refusal(response) == (400, "invalid_client_metadata")
    assert cause in response.json()["error_description"]


async def test_limits_are_stated_and_an_endless_body_is_not_read(world):
    async def endless():
        while True:
            yield b"a" * 1000

    for path in ("/token", "/register", "/sign-in"):
        for body in (b"a" * 65537, endless()):
            response = await world.http.post(path, content=body, headers=FORM)
            assert response.status_code == 413
            assert "64 KiB" in response.text
    assert (await world.http.get("/authorize?a=" + "a" * 8192)).status_code == 414
    assert "300 parameters" in (await world.http.post("/token", content="a=1&" * 301, headers=FORM)).text


async def test_the_wrong_kind_of_request_is_named(world):
    assert "x-www-form-urlencoded" in (await world.http.post("/token", json={})).text
    assert (await world.http.get("/token")).headers["allow"] == "POST"
    assert (await world.http.delete("/authorize")).status_code == 405
    assert refusal(await world.http.get("/.well-known/nothing")) == (404, "invalid_request")
    assert "Page not found" in (await world.http.get("/nothing", headers={"accept": "text/html"})).text


@pytest.mark.parametrize(
    ("limit", "path"), [("registrations", "/register"), ("tokens", "/token"), ("pages", "/sign-in")]
)
async def test_a_flood_gets_429_and_other_addresses_are_still_served(world, time, limit, path):
    getattr(world.instance.limits, limit).per_minute = 2

    answers = [await world.http.post(path, headers=FORM) for _ in range(3)]

    assert [answer.status_code == 429 for answer in answers] == [False, False, True]
    assert (await world.connection("203.0.113.5").post(path, headers=FORM)).status_code != 429
    time.advance(int(answers[-1].headers["retry-after"]))
    assert (await world.http.post(path, headers=FORM)).status_code != 429


async def test_no_odd_value_gives_a_server_error(start):
    world = await start(rate_limits=False)
    alice = world.person("alice")
    client = await world.register()
    rng = random.Random(1)
    tokens = await client.connect(alice)
    page = await alice.open(client.authorization_url())
    valid = {"code": "c", "code_verifier": VERIFIER, "token": tokens["access_token"], **tokens}
    authorize_params = [
        "client_id",
        "redirect_uri",
        "response_type",
        "code_challenge",
        "resource",
        "scope",
        "state",
        "prompt",
    ]
    token_params = [
        *valid,
        "client_id",
        "client_secret",
        "client_assertion",
        "grant_type",
        "resource",
        "token_type_hint",
    ]

    statuses = set()
    for odd in ODD_VALUES:
        for name in authorize_params:
            statuses.add((await alice.get(client.authorization_url(**{name: odd}))).status)
        for name in token_params:
            sent = valid | {"grant_type": rng.choice(["authorization_code", "refresh_token"]), name: odd}
            statuses.add((await client.post(rng.choice(["/token", "/revoke", "/introspect"]), **sent)).status_code)
        for name in ("request", "decision", "csrf", "scope"):
            statuses.add((await alice.submit(page, "/consent", **{"decision": "allow", name: odd})).status)
        statuses.add((await client.refresh(tokens, auth=(odd, odd), client_id=None)).status_code)
        sent = {"redirect_uris": [client.redirect_uri], "client_name": odd, "client_uri": odd, "jwks_uri": odd}
        statuses.add((await world.http.post("/register", json=sent)).status_code)
    for raw in (b"Basic \xff", b"Basic /w==", b"Basic Og==", b"Bearer", b"Basic AAA6AAA="):
        for path in ("/token", "/introspect"):
            statuses.add((await client.post(path, headers={"authorization": raw}, client_id=None)).status_code)
    for path in ("/register/%00", "/logos/%00", "/logos/%ff", "/static/..%2f..%2fpyproject.toml", "/authorize?a=%ff"):
        statuses.add((await world.http.get(path)).status_code)

    assert max(statuses) < 500
