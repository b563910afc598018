"""The organization belongs to the grant, and the app can end it."""

import pytest

from authsrv.server.core.db.models import Grant
from authsrv.server.manage.servers import resources, services
from tests.guard.test_guard_ownership import CarelessServer
from tests.support import agents
from tests.support.apps import claims_of, refusal
from tests.support.console import post
from tests.support.guarded import bearer, call, rpc
from tests.support.own_login import ACME, GLOBEX, Shop
from tests.support.services import link_id, submit_link
from tests.support.tools import ToolServer
from tests.support.upstream import put
from tests.support.world import DAY, RESOURCE

pytestmark = pytest.mark.sql


@pytest.fixture
async def both(shop, ann, client):
    """Ann's tokens for Acme and for Globex, with one client."""
    return [await shop.connect(ann, client, organization) for organization in "12"]


async def test_an_organization_that_was_not_offered_is_refused_and_none_is_chosen(world, shop, ann, url):
    page = await shop.open(ann, url)
    assert "organization" not in page.form("/consent")[1]

    for sent in ({}, {"organization": ""}, {"organization": "3"}):
        again = await ann.decide(page, **sent)
        assert again.status == 400
        assert "Choose one of your organizations" in again.text
    assert world.rows(Grant) == []
    assert (await ann.decide(again, organization="2")).status == 303


async def test_the_only_organization_is_shown_and_cannot_be_swapped(world, shop, ann, url):
    page = await shop.open(ann, url, organizations=[GLOBEX])

    assert "Globex" in page.text
    assert (await ann.decide(page, organization="1")).status == 400
    assert (await ann.decide(page)).status == 303
    assert [grant.organization_id for grant in world.rows(Grant)] == ["2"]


async def test_denying_needs_no_organization(shop, ann, url):
    assert (await ann.decide(await shop.open(ann, url), "deny")).returned["error"] == "access_denied"


async def test_each_grant_keeps_its_organization_through_later_sign_ins_refresh_and_exchange(
    world, shop, ann, client, both
):
    world.manage(resources.change, shop.resource, exchanges={RESOURCE: ["notes:read"]})
    await shop.connect(ann, client, "3", organizations=[{"id": 3, "name": "Initech"}], claims={"role": "new"})

    for tokens, expected in zip(both, [("7", "1", {"role": "owner"}), ("7", "2", None)], strict=True):
        refreshed = (await client.refresh(tokens)).json()["access_token"]
        exchanged = (await agents.exchange(world, shop.resource_secret, refreshed)).json()["access_token"]
        for claims in map(claims_of, (refreshed, exchanged)):
            assert (claims["external_id"], claims["org_id"], claims.get("ext")) == expected


async def test_remembered_consent_is_for_one_organization(world, shop, ann):
    world.add_rule("app.test", "trust")
    client = world.publish(redirect_uris=["https://app.test/callback"])
    url = shop.authorization_url(client)
    await client.redeem((await ann.decide(await shop.open(ann, url, organizations=[ACME]))).returned["code"])

    assert "code" in (await shop.open(ann, url, organizations=[ACME])).returned
    for organizations in ([GLOBEX], [ACME, GLOBEX], None):
        assert (await shop.open(ann, url, organizations=organizations)).has_form("/consent")


async def test_two_organizations_share_no_session_or_task(shop, guarded, both):
    guard = guarded(CarelessServer(), resource=shop.resource)
    acme, globex = (tokens["access_token"] for tokens in both)
    started = await guard.call(acme, call("slow"))
    session = started.headers["mcp-session-id"]
    get_task = rpc("tasks/get", taskId=started.json()["result"]["taskId"])

    assert (await guard.call(acme, mcp_session_id=session)).status_code == 200
    assert (await guard.call(globex, mcp_session_id=session)).status_code == 404
    assert "result" in (await guard.call(acme, get_task)).json()
    assert "error" in (await guard.call(globex, get_task)).json()


async def test_two_organizations_share_no_connection(world, shop, ann, both):
    put(world, services, services.NewService("weather", [shop.resource], api_key=True))

    async def ask(tokens):
        form = {"service": "weather", "token": tokens["access_token"]}
        return (await world.http.post("/connections", data=form, headers=bearer(shop.resource_secret))).json()

    acme_link, globex_link = [(await ask(tokens))["url"] for tokens in both]
    signed_out = world.person("ann")
    page = await shop.open(signed_out, acme_link)
    await signed_out.submit(page, link_id(acme_link), api_key="acme-key")

    assert "Acme" in page.text
    assert (await ask(both[1]))["url"] == globex_link != acme_link
    await submit_link(ann, globex_link, api_key="globex-key")
    assert [(await ask(tokens))["credential"] for tokens in both] == ["acme-key", "globex-key"]


async def test_the_organization_shows_in_the_account_page_console_and_call_log(world, shop, ann, root, api, both):
    server = ToolServer(world, resource=shop.resource, secret=shop.resource_secret)
    await server.runs(both[1]["access_token"], "read_note")
    await server.settle()
    account = await ann.get("/account")

    assert [call["organization"] for call in (await api.get("/calls")).json()["items"]] == ["2"]
    assert "in the organization 2" in (await root.open("/admin/calls")).text
    grants = await root.get("/admin/grants")
    for name in ("Acme", "Globex"):
        assert f"in {name}" in grants.text
        assert f"In {name}" in account.text
    await ann.submit(account, "/revoke", organization="1")
    assert [await shop.is_active(tokens) for tokens in both] == [False, True]


@pytest.mark.parametrize(
    ("which", "left"),
    [
        ({"subject": 7, "organization": 1}, ["ann 2", "bo 1", "mall"]),
        ({"subject": "7"}, ["bo 1", "mall"]),
        ({"organization": "1"}, ["ann 2", "mall"]),
        ({"subject": "nobody"}, ["ann 1", "ann 2", "bo 1", "mall"]),
    ],
)
async def test_revoke_ends_the_grants_that_match_and_no_other_apps(world, shop, ann, client, both, which, left):
    mall = Shop(world, "mall")
    held = {"ann 1": (shop, both[0]), "ann 2": (shop, both[1])}
    held["bo 1"] = (shop, await shop.connect(ann, client, subject=8, username="bo"))
    held["mall"] = (mall, await mall.connect(ann, client))

    replies = [(await shop.post("revoke", **which)).json() for _ in range(2)]

    assert replies == [{"grants_ended": 4 - len(left)}, {"grants_ended": 0}]
    assert [name for name, (app, tokens) in held.items() if await app.is_active(tokens)] == left
    assert [name for name, (_, tokens) in held.items() if (await client.refresh(tokens)).is_success] == left


@pytest.mark.parametrize("which", [{"subject": 7}, {"organization": 1}, {"subject": 7, "organization": 1}])
async def test_revoke_voids_completed_logins_consent_pages_and_codes(world, shop, ann, client, url, which):
    way_back = await shop.way_back(ann, url)
    address = (await ann.get(await shop.way_back(ann, url))).location
    code = await shop.code(ann, client)
    page = await shop.open(ann, url)
    bo = world.person("bo")
    bos_way_back = await shop.way_back(bo, url, subject=8, organizations=[GLOBEX])
    cy = world.person("cy")
    cys_page = await shop.open(cy, url, subject=9, organizations=[GLOBEX])

    await shop.post("revoke", **which)

    assert (await ann.get(way_back)).status == 400
    await shop.begin(ann, address)
    assert (await ann.decide(page, organization="1")).status in (400, 403)
    assert refusal(await client.redeem(code)) == (400, "invalid_grant")
    assert (await bo.get(bos_way_back)).status == (await cy.decide(cys_page)).status == 303


async def test_revoke_voids_a_consent_page_that_rests_on_no_session(shop, root, url):
    await root.open("/admin")
    page = await shop.open(root, url)
    await shop.post("revoke", subject=7)
    assert (await root.decide(page, organization="1")).status == 400


async def test_revoking_a_user_signs_them_out_and_ends_exchanged_tokens(world, shop, ann, both):
    world.manage(resources.change, shop.resource, exchanges={RESOURCE: ["notes:read"]})
    exchanged = (await agents.exchange(world, shop.resource_secret, both[0]["access_token"])).json()

    await shop.post("revoke", subject=7)

    assert not (await world.introspect(exchanged["access_token"]))["active"]
    assert "Acme" not in (await ann.get("/account")).text
    assert (await ann.get("/account")).location.endswith("/providers/shop/account")


@pytest.mark.parametrize("sent", [{}, {"subject": 7, "organisation": 1}, {"subject": 7, "organization": ""}])
async def test_a_revocation_that_is_unclear_ends_nothing(shop, both, sent):
    assert (await shop.post("revoke", **sent)).status_code == 400
    assert [await shop.is_active(tokens) for tokens in both] == [True, True]


async def test_a_null_in_a_revocation_does_not_widen_it(world, shop, both):
    sent = {"subject": None, "organization": 1}
    refused = await world.http.post("/providers/shop/revoke", json=sent, headers=bearer(shop.secret))

    assert refused.status_code == 400
    assert await shop.is_active(both[0])


async def test_the_app_lists_a_users_connected_apps_and_ends_one(world, shop, ann, client, both):
    await shop.connect(ann, client, subject=8)

    listed = (await world.http.get("/providers/shop/grants?subject=7", headers=bearer(shop.secret))).json()["grants"]

    assert [(grant["organization_name"], grant["client_id"]) for grant in listed] == [
        ("Globex", client.id),
        ("Acme", client.id),
    ]
    assert (await shop.post("revoke", grant=listed[0]["id"], organization=2)).status_code == 400
    assert (await shop.post("revoke", subject=8, grant=listed[0]["id"])).json() == {"grants_ended": 0}
    assert (await shop.post("revoke", subject=7, grant=listed[0]["id"])).json() == {"grants_ended": 1}
    assert [await shop.is_active(tokens) for tokens in both] == [True, False]


async def test_grants_have_no_maximum_age_until_one_is_set(shop, ann, client, api, time):
    tokens = await shop.connect(ann, client)
    for _ in range(2):
        time.advance(20 * DAY)
        tokens = (await client.refresh(tokens)).json()
    assert await shop.is_active(tokens)

    await post(api, "providers/set", name="shop", max_age="1d")
    assert not await shop.is_active(tokens)
    tokens = await shop.connect(ann, client)
    time.advance(DAY + 1)
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_read_only_choice_stays_ticked_for_its_organization(shop, ann, client, url):
    server = ToolServer(shop.world, resource=shop.resource, secret=shop.resource_secret)
    await server.listed((await shop.connect(ann, client, subject=8))["access_token"])
    await server.settle()
    for organization, choice in (("1", {"read_only": "yes"}), ("2", {"read_only": []})):
        answer = await ann.decide(await shop.open(ann, url), organization=organization, **choice)
        await client.redeem(answer.returned["code"])

    forms = [(await shop.open(ann, url, organizations=[one])).form("/consent")[1] for one in (ACME, GLOBEX)]
    assert ["read_only" in fields for fields in forms] == [True, False]


async def test_a_read_only_refusal_sends_an_apps_user_to_their_account_by_way_of_the_app(shop, ann, client, url):
    server = ToolServer(shop.world, resource=shop.resource, secret=shop.resource_secret)
    answer = await ann.decide(await shop.open(ann, url), organization="1", read_only="yes")
    token = (await client.redeem(answer.returned["code"])).json()["access_token"]
    account = f"{shop.world.issuer}/providers/shop/account"

    assert f"revoke the app at {account} " in await server.refusal(token, "add_note")
    assert "Connected apps" in (await shop.open(shop.world.person("ann"), account)).text


@pytest.mark.parametrize("revoked", [{"subject": 7, "organization": "1"}, {"subject": 7}, {"organization": "1"}])
async def test_a_login_that_began_before_a_revocation_cannot_give_what_was_revoked(shop, ann, client, revoked, time):
    time.freeze()
    login = await shop.begin(ann, shop.authorization_url(client))  # The app's view now reads the memberships.
    await shop.post("revoke", **revoked)

    page = await ann.get((await shop.complete(login)).json()["redirect_to"])

    assert (page.status, page.location) == (400, None)
    assert "Begin again" in page.text
    assert await shop.is_active(await shop.connect(ann, client))


@pytest.mark.parametrize("revoked", [{"subject": 8}, {"subject": 7, "organization": "3"}, {"organization": "3"}])
async def test_another_revocation_leaves_a_login_under_way(shop, ann, client, revoked):
    login = await shop.begin(ann, shop.authorization_url(client))
    await shop.post("revoke", **revoked)

    assert (await ann.get((await shop.complete(login)).json()["redirect_to"])).status == 303
