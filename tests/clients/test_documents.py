import asyncio
import json
import socket
import ssl

import httpx
import pytest
from joserfc.jwk import ECKey

from authsrv.server.clients import lookup
from authsrv.server.core.db.models import Client
from tests.support.apps import refusal
from tests.support.world import DAY, DOCUMENT, ISSUER, RESOURCE, document

PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR" + bytes(20)
LOGO = "https://cdn.test/logo"
KEY = ECKey.generate_key("P-256")


async def test_a_stranger_causes_no_fetch(world, alice, time):
    client = world.publish()
    await alice.get(client.authorization_url())
    assert refusal(await client.redeem("guess")) == (401, "invalid_client")
    assert world.hosts.lookups == []

    await client.connect(alice)
    time.advance(DAY)
    await client.redeem("guess")
    await client.refresh({"refresh_token": "guess"})
    assert world.hosts.count(DOCUMENT) == 1


@pytest.mark.parametrize(
    "client_id",
    [
        "http://app.test/c",
        "HTTPS://app.test/c",
        "https://app.test",
        "https://app.test/",
        "https://user@app.test/c",
        "https://app.test/c#x",
        "https://app.test/a/../c",
        "https://app.test/%2e%2e/c",
        "https://a.test\\@b.test/c",
        "https://app.test./c",
        "https://127.1/c",
        "https://app.test/" + "c" * 500,
        RESOURCE,
    ],
)
async def test_an_unusable_id_is_refused_without_a_lookup(world, alice, client_id):
    await alice.open("/account")
    page = await alice.get(world.client(client_id).authorization_url())

    assert page.status == 400
    assert "not a usable document URL" in page.text
    assert world.hosts.lookups == []


async def test_the_issuer_cannot_be_a_client(start):
    world = await start(issuer=f"{ISSUER}/tenant")

    assert (await world.http.get(world.client(world.issuer).authorization_url())).status_code == 400


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"client_id": "https://app.test:443/client.json"}, "not exactly the URL"),
        ({"client_id": None}, "not exactly the URL"),
        ({"client_name": None}, "client_name is missing"),
        ({"redirect_uris": None}, "redirect_uris"),
        ({"client_secret": "s"}, "client_secret"),
        ({"client_secret_expires_at": 0}, "client_secret"),
        ({"token_endpoint_auth_method": "client_secret_basic"}, "shared secret"),
        ({"token_endpoint_auth_methods_supported": ["none", "client_secret_jwt"]}, "shared secret"),
        ({"token_endpoint_auth_methods_supported": ["tls_client_auth"]}, "must be one of"),
        ({"token_endpoint_auth_methods_supported": ["private_key_jwt"], "token_endpoint_auth_method": "none"}, "among"),
        ({"token_endpoint_auth_method": "private_key_jwt"}, "needs an https jwks_uri"),
        ({"jwks": {"keys": [KEY.as_dict(private=True)]}}, "private"),
        ({"jwks": {"keys": [KEY.as_dict(private=False)]}, "jwks_uri": "https://app.test/k"}, "not both"),
        ({"grant_types": ["implicit"]}, "authorization_code"),
        ({"padding": "x" * 65536}, "larger than 64 KiB"),
    ],
)
async def test_an_unusable_document_is_explained_and_not_cached(world, alice, change, cause):
    client = world.publish(**change)

    page = await alice.open(client.authorization_url())

    assert page.status == 400
    assert page.location is None
    assert page.attribute("back", "href") is None
    assert cause in page.text
    assert await world.publish().connect(alice)


@pytest.mark.parametrize(
    ("content_type", "accepted"),
    [("Application/JSON; charset=utf-8", True), ("application/client+json", True), ("text/plain", False)],
)
async def test_a_document_must_be_served_as_json(world, alice, content_type, accepted):
    client = world.publish(headers={"content_type": content_type})

    assert (await alice.open(client.authorization_url())).has_form("/consent") == accepted


async def test_network_failures_look_alike_but_are_told_apart_in_the_log(world, alice, caplog):
    world.hosts.addresses |= {"barred.test": ["10.0.0.1"], "unknown.test": socket.gaierror("no such name")}
    world.hosts.fail("https://refused.test/c")
    world.hosts.fail("https://tls.test/c", ssl.SSLError("bad certificate"))

    seen = set()
    for host in ("barred", "unknown", "refused", "tls"):
        page = await alice.open(world.client(f"https://{host}.test/c").authorization_url())
        seen.add((page.status, page.response.text.replace(page.response.headers["authsrv-reference"], "")))

    assert len(seen) == 1
    for detail in ("10.0.0.1", "no such name", "refused", "bad certificate", "AUTHSRV_FETCH_ALLOW_NETWORKS"):
        assert detail in caplog.text


@pytest.mark.parametrize(
    ("headers", "lifetime"),
    [
        ({}, 900),
        ({"cache_control": "no-store"}, 60),
        ({"cache_control": "public, max-age=3000", "age": "1000"}, 2000),
        ({"cache_control": "max-age=31536000"}, DAY),
        ({"date": "Fri, 25 Dec 2026 08:00:00 GMT", "expires": "Fri, 25 Dec 2026 09:00:00 GMT"}, 3600),
        ({"expires": "0"}, 60),
    ],
)
async def test_a_document_is_cached_by_its_headers_within_bounds(world, alice, time, headers, lifetime):
    url = world.publish(headers=headers).authorization_url()

    counts = []
    for wait in (0, lifetime - 20, 21):
        time.advance(wait)
        await alice.open(url)
        counts.append(world.hosts.count(DOCUMENT))

    assert counts == [1, 1, 2]


async def test_a_stale_document_is_revalidated_by_etag(world, alice, time):
    client = world.publish(headers={"etag": '"v1"'})
    await client.connect(alice)
    world.hosts.serve(DOCUMENT, b"", 304)
    time.advance(901)

    await client.connect(alice)

    assert [request.headers.get("if-none-match") for request in world.hosts.requests] == [None, '"v1"']


@pytest.mark.sql
async def test_fifty_parallel_requests_cause_one_fetch(world, alice):
    url = world.publish().authorization_url()
    await alice.open("/account")

    pages = await asyncio.gather(*(alice.get(url) for _ in range(50)))

    assert {page.status for page in pages} == {200}
    assert world.hosts.count(DOCUMENT) == 1


async def test_a_failing_url_is_paused(world, alice, time):
    url = world.client(DOCUMENT).authorization_url()
    for _ in range(10):
        assert "status 404" in (await alice.open(url)).text
    assert world.hosts.count(DOCUMENT) == 3

    time.advance(31)
    assert await world.publish().connect(alice)


async def test_the_cache_is_bounded_and_a_users_fetches_are_rate_limited(world, alice, monkeypatch):
    monkeypatch.setitem(lookup.MAX_UNUSED, "document", 3)
    world.instance.limits.fetches.per_minute = 5

    pages = [await alice.open(world.publish(f"{DOCUMENT}?{number}").authorization_url()) for number in range(6)]

    assert [page.status for page in pages] == [200] * 5 + [429]
    assert len(world.rows(Client)) == 3


@pytest.mark.parametrize("status", [None, 403, 429, 503])
async def test_an_outage_stops_sign_ins_but_grants_go_on_for_seven_days(world, alice, time, status):
    client = world.publish()
    tokens = await client.connect(alice)
    if status:
        world.hosts.serve(DOCUMENT, b"", status)
    else:
        world.hosts.fail(DOCUMENT, httpx.ReadError("reset"))

    time.advance(6 * DAY)
    assert (await alice.open(client.authorization_url())).status == 400
    tokens = (await client.refresh(tokens)).json()
    time.advance(2 * DAY)
    assert refusal(await client.refresh(tokens)) == (503, "temporarily_unavailable")
    world.publish()
    assert (await client.refresh(tokens)).status_code == 200


async def test_a_withdrawn_document_stops_refreshes_until_it_returns(world, alice, time):
    client = world.publish()
    tokens = await client.connect(alice)
    world.hosts.serve(DOCUMENT, b"", 404)
    time.advance(901)

    assert refusal(await client.refresh(tokens)) == (401, "invalid_client")
    world.publish()
    assert (await client.refresh(tokens)).status_code == 200


async def test_a_document_that_names_another_client_ends_the_grants(world, alice, time):
    client = world.publish()
    tokens = await client.connect(alice)
    world.publish(client_id="https://other.test/client.json")
    time.advance(901)

    assert refusal(await client.refresh(tokens)) == (401, "invalid_client")
    world.publish()
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_withdrawn_redirect_stops_working(world, alice, time):
    client = world.publish()
    open_page = await alice.open(client.authorization_url())
    world.publish(redirect_uris=["https://app.test/new"])
    time.advance(901)

    assert (await alice.open(client.authorization_url())).status == 400
    assert (await alice.decide(open_page)).status == 400


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_a_pinned_document_is_never_fetched(world, alice, time, cli, tmp_path, encoding):
    saved = json.dumps(document(logo_uri=LOGO), indent=2).replace("\n", "\r\n").encode(encoding)
    (tmp_path / "client.json").write_bytes(saved)
    cli("client", "pin", DOCUMENT, "--file", tmp_path / "client.json")
    time.advance(30 * DAY)
    client = world.client(DOCUMENT)

    assert (await client.refresh(await client.connect(alice))).status_code == 200
    assert world.hosts.lookups == []


def images(page):
    return [attributes["src"] for tag, attributes in page.tags if tag == "img" and "/static/" not in attributes["src"]]


async def test_a_logo_is_served_by_us(world, alice):
    world.hosts.serve(LOGO, PNG, content_type="text/html")
    url = world.publish(logo_uri=LOGO).authorization_url()
    await alice.open(url)

    [source] = images(await alice.open(url))

    served = await world.http.get(source)
    assert source.startswith("/logos/")
    assert served.content == PNG
    assert served.headers["content-type"] == "image/png"
    assert world.hosts.count(LOGO) == 1


@pytest.mark.parametrize("image", [b"<svg onload='alert(1)'/>", PNG + bytes(256 * 1024)], ids=["svg", "huge"])
async def test_an_unusable_logo_is_left_out(world, alice, image):
    world.hosts.serve(LOGO, image, content_type="image/png")

    page = await alice.open(world.publish(logo_uri=LOGO).authorization_url())

    assert page.has_form("/consent")
    assert images(page) == []


async def test_a_logo_at_a_barred_address_is_not_dialled(world, alice):
    world.hosts.addresses["cdn.test"] = ["192.168.0.1"]

    page = await alice.open(world.publish(logo_uri=LOGO).authorization_url())

    assert page.has_form("/consent")
    assert world.hosts.count(LOGO) == 0
