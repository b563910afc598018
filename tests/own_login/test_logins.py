"""The trip to the app and back."""

import asyncio

import pytest

from authsrv.server.core.db.models import AppLogin, Grant, User
from authsrv.server.federation.own_login import logins
from tests.support import agents
from tests.support.apps import claims_of, refusal
from tests.support.console import post
from tests.support.own_login import ACME, GLOBEX, Shop, query_of
from tests.support.people import Person
from tests.support.world import RESOURCE

MARKUP = '<img src=x onerror="alert(1)">'


async def test_tokens_and_introspection_carry_the_apps_ids_and_claims(world, shop, ann, client):
    tokens = await shop.connect(ann, client, claims={"role": "member", "plan": "pro"})

    introspected = await world.introspect(tokens["access_token"], shop.resource_secret)
    for claims in (claims_of(tokens["access_token"]), introspected):
        assert (claims["external_id"], claims["org_id"], claims["username"]) == ("7", "1", "shop/ann")
        assert claims["ext"] == {"role": "owner", "plan": "pro"}


async def test_a_subject_is_all_that_an_app_must_send(shop, ann, client):
    tokens = await shop.connect(ann, client, organization=None, username=None, organizations=None)

    claims = claims_of(tokens["access_token"])
    assert (claims["external_id"], claims["username"]) == ("7", "shop/7")
    assert not claims.keys() & {"org_id", "ext"}


async def test_every_authorization_goes_to_the_app_whoever_is_signed_in(shop, root, client, url):
    await root.open("/admin")
    first = await shop.connect(root, client)
    second = await shop.connect(root, client, subject=8, username="bo")

    assert [claims_of(tokens["access_token"])["external_id"] for tokens in (first, second)] == ["7", "8"]
    assert (await root.get("/admin")).status == 200


async def test_a_login_finished_in_another_browser_spends_its_code(world, shop, ann, url):
    way_back = await shop.way_back(ann, url)

    victim = await world.person("victim").get(way_back)
    assert victim.status == 403
    assert "began in another browser" in victim.text
    assert "set-cookie" not in victim.response.headers
    assert "has been used already" in (await ann.get(way_back)).text
    assert [user.name for user in world.rows(User)] == ["alice"]
    assert "login in another browser" in str(await world.steps())


async def test_whoever_began_a_login_cannot_finish_it_without_the_code(shop, ann, url):
    login = await shop.begin(ann, url)
    early = await ann.get(f"/providers/shop/continue?login={login}")
    await shop.complete(login)

    assert early.status == 400
    for code in ("", "guess"):
        assert (await ann.get(f"/providers/shop/continue?login={login}&code={code}")).status == 400


async def test_another_spelling_of_the_host_is_explained(start):
    world = await start(issuer="http://localhost:9000")
    shop = Shop(world)
    ann = world.person("ann")
    url = shop.authorization_url(await world.register())

    page = await shop.open(ann, url.replace("localhost:9000", "127.0.0.1:9000"))

    assert "began at 127.0.0.1:9000 and has come back to localhost:9000" in page.text
    assert (await shop.open(ann, page.attribute("next", "href"))).has_form("/consent")


async def test_a_replayed_code_is_refused_and_offers_to_begin_again(shop, ann, url):
    way_back = await shop.way_back(ann, url)
    assert (await ann.get(way_back)).status == 303

    replayed = await ann.get(way_back)

    assert replayed.status == 400
    assert "has been used already" in replayed.text
    assert (await shop.open(ann, replayed.attribute("next", "href"))).has_form("/consent")


@pytest.mark.sql
async def test_complete_works_once(shop, ann, url):
    login = await shop.begin(ann, url)

    replies = await asyncio.gather(*(shop.complete(login, subject=number) for number in range(1, 6)))

    assert sorted(reply.status_code for reply in replies) == [200, 400, 400, 400, 400]
    assert sum("code" in query_of(reply.json()["redirect_to"]) for reply in replies) == 1


@pytest.mark.parametrize("completed_in_time", [False, True])
async def test_an_expired_login_offers_to_begin_again(shop, ann, url, time, completed_in_time):
    login = await shop.begin(ann, url)
    time.advance(1790 if completed_in_time else 1801)
    completed = await shop.complete(login)
    time.advance(11)

    page = await ann.get(completed.json()["redirect_to"])

    assert completed.status_code == (200 if completed_in_time else 400)
    assert "has expired" in page.text
    assert (await shop.open(ann, page.attribute("next", "href"))).has_form("/consent")


async def test_the_consent_pages_address_serves_one_browser_one_request_and_one_answer(world, shop, ann, url, time):
    address = (await ann.get(await shop.way_back(ann, url))).location
    page = await ann.get(address)
    stranger = world.person("stranger")

    await shop.begin(stranger, address)
    await shop.begin(ann, address.replace("state=xyz", "state=other"))
    own_page = await shop.open(stranger, url, subject=8)
    stolen = await stranger.decide(own_page, request=page.form("/consent")[1]["request"], organization="1")
    assert stolen.status == 400
    assert (await ann.decide(await ann.get(address), organization="1")).status == 303
    await shop.begin(ann, address)

    unanswered = (await ann.get(await shop.way_back(ann, url))).location
    time.advance(1801)
    await shop.begin(ann, unanswered)


async def test_another_providers_secret_opens_nothing(world, shop, ann, url):
    mall = Shop(world, "mall")
    login = await shop.begin(ann, url)

    for secret in (mall.secret, shop.resource_secret, "authsrv_app_"):
        assert refusal(await shop.complete(login, secret=secret)) == (401, "invalid_token")
        assert refusal(await shop.post("revoke", secret, subject=7)) == (401, "invalid_token")
    assert (await world.http.get("/providers/shop/grants?subject=7")).status_code == 401
    assert refusal(await mall.complete(login)) == (400, "invalid_request")
    way_back = (await shop.complete(login)).json()["redirect_to"]
    assert (await ann.get(way_back.replace("/shop/", "/mall/"))).status == 400
    assert (await ann.get(way_back)).status == 303


async def test_a_new_secret_stops_the_old_one_and_neither_is_stored(world, shop, ann, url, api):
    way_back = await shop.way_back(ann, url)
    page = await shop.open(ann, url)
    new = (await post(api, "providers/rotate-secret", name="shop"))["secrets"]["secret"]
    assert (await ann.get(way_back)).status == 400
    assert (await ann.decide(page, organization="1")).status in (400, 403)
    assert (await ann.get("/account")).location.endswith("/providers/shop/account")
    login = await shop.begin(ann, url)

    assert (await shop.complete(login)).status_code == 401
    completed = await shop.complete(login, secret=new)
    code = query_of(completed.json()["redirect_to"])["code"]
    assert not any(secret in world.dump() for secret in (new, shop.secret, login, code))


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"claims": {"a": "x" * 2041}}, "come to 2,049 bytes, and the limit is 2,048"),
        ({"claims": {"a": "x" * 2030}}, "with those of the organization 1"),
        ({"organizations": [{"id": n, "name": "x"} for n in range(201)]}, "200"),
        ({"organizations": [ACME, GLOBEX | {"id": 1}]}, "same id"),
        ({"organizations": [{"id": "", "name": "x"}]}, "an id is a number, or 1 to 255"),
        ({"subject": "x" * 256}, "an id is a number"),
        ({"subject": "a\r\nb"}, "an id is a number"),
        ({"subject": True}, "an id is a number"),
        ({"subject": None}, "either the user's subject"),
        ({"decline": "No."}, "either the user's subject"),
        ({"organisations": []}, "Did you mean organizations?"),
    ],
)
async def test_oversized_claims_and_other_bad_answers_are_refused_and_the_login_survives(
    shop, ann, url, members, words
):
    login = await shop.begin(ann, url)

    refused = await shop.complete(login, **members)

    assert refused.status_code == 400
    assert words in refused.json()["error_description"]
    assert (await shop.complete(login, claims={"a": "x" * 2040}, organizations=None)).status_code == 200


async def test_a_declined_user_reads_why_and_can_tell_the_client(world, shop, ann, url):
    page = await shop.open(ann, url, subject=None, decline=f"Upgrade first. {MARKUP}")

    assert page.status == 403
    assert f"Shop did not let you in. Upgrade first. {MARKUP}" in page.text
    assert (page.returned["error"], page.returned["state"]) == ("access_denied", "xyz")
    assert len(world.rows(User)) == 1


async def test_markup_in_every_name_stays_text(world, shop, ann, client, url, root, api):
    await post(api, "providers/set", name="shop", label="<img src=x>")
    organizations = [{"id": MARKUP + number, "name": MARKUP} for number in "12"]
    names = {"subject": MARKUP, "username": MARKUP, "email": MARKUP, "organizations": organizations}

    consent = await shop.open(ann, url, **names)
    single = await shop.open(ann, url, **names | {"organizations": organizations[:1]})
    await shop.connect(ann, client, f"{MARKUP}2", **names)
    [user] = [user for user in world.rows(User) if user.app]
    await root.open("/admin")
    pages = [
        consent,
        single,
        await ann.get("/account"),
        await root.get("/admin/users/show", params={"name": user.name}),
    ]
    pages += [await root.get(f"/admin/{section}") for section in ("users", "grants", "audit")]

    for page in pages:
        assert page.status == 200
        assert MARKUP in page.text, page.response.url
        assert "<img src=x" not in page.response.text
    assert f"{MARKUP}2" in consent.text  # Ids tell apart organizations of one name.
    assert [grant.organization_id for grant in world.rows(Grant)] == [f"{MARKUP}2"]


async def test_strangers_store_a_bounded_number_of_logins(world, shop, ann, url, monkeypatch):
    monkeypatch.setattr(logins, "MAX_PER_NETWORK", 3)
    login = await shop.begin(ann, url)
    stranger = Person(world.connection("203.0.113.9"), "stranger", "")

    for _ in range(6):
        await shop.begin(stranger, "/providers/shop/account")

    assert len(world.rows(AppLogin)) == 4
    assert (await shop.complete(login)).status_code == 200


async def test_a_pushed_request_goes_through_the_app(shop, ann, client, url):
    pushed = await client.post("/par", **query_of(url))
    url = f"/authorize?client_id={client.id}&request_uri={pushed.json()['request_uri']}"

    declined = await shop.open(ann, url, subject=None, decline="No.")
    answer = await ann.decide(await shop.open(ann, url), organization="2")

    assert declined.returned["error"] == "access_denied"
    assert claims_of((await client.redeem(answer.returned["code"])).json()["access_token"])["org_id"] == "2"


async def test_a_device_is_approved_through_the_app(world, shop, ann):
    terminal = world.add_client(public=True, grants=["device_code"])
    started = (await agents.start_device(terminal, resource=shop.resource)).json()

    form = await shop.open(ann, started["verification_uri"])
    typed = await ann.submit(form, "/device", user_code=started["user_code"])
    await ann.decide(await shop.open(ann, typed.location), organization="2")

    assert claims_of((await agents.poll(terminal, started)).json()["access_token"])["org_id"] == "2"


async def test_no_page_is_shown_to_a_client_that_asks_for_none(shop, ann, client):
    await shop.connect(ann, client)
    page = await ann.get(shop.authorization_url(client, prompt="none"))
    assert page.returned["error"] == "login_required"


async def test_a_strangers_host_header_is_not_shown_to_another(world, shop, ann, url):
    begun = await world.person("stranger").get(url, headers={"host": "call-555-0100.test"})
    page = await ann.get((await shop.complete(query_of(begun.location)["login"])).json()["redirect_to"])

    assert "began in another browser" in page.text
    assert "555-0100" not in page.text


async def test_an_unknown_resource_is_named_to_someone_who_cannot_sign_in_here(shop, ann, client):
    page = await ann.get(client.authorization_url(resource="https://www.shop.test/mcp"))

    assert "invalid_target" in page.text
    assert RESOURCE not in page.text
