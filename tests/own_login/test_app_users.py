"""An app's users reach only the app's resources, and nobody else does."""

import pytest

from authsrv.server.core.db.models import User
from authsrv.server.manage.servers import resources
from tests.support import agents
from tests.support.apps import claims_of, refusal
from tests.support.console import post
from tests.support.guarded import bearer
from tests.support.own_login import Shop
from tests.support.world import RESOURCE


@pytest.fixture
async def tokens(shop, ann, client):
    return await shop.connect(ann, client, email="carol@corp.test")


async def test_an_apps_user_neither_reaches_nor_sees_our_other_servers(world, shop, ann, client, alice, tokens):
    mall = Shop(world, "mall")

    assert (await ann.get(client.authorization_url())).has_form("/sign-in")
    assert (await ann.get(client.authorization_url(resource=None, scope="openid"))).has_form("/sign-in")
    await mall.begin(ann, mall.authorization_url(client))
    theirs = (await ann.get("/servers")).text
    ours = (await alice.open("/servers")).text
    assert [url in theirs for url in (shop.resource, RESOURCE, mall.resource)] == [True, False, False]
    assert [url in ours for url in (shop.resource, RESOURCE, mall.resource)] == [False, True, False]
    assert (await ann.get("/admin")).status == 403


async def test_changing_a_resources_sign_in_ends_the_grants_that_it_no_longer_admits(
    world, shop, client, alice, api, tokens
):
    ours = await client.connect(alice)

    await post(api, "resources/set", url=shop.resource, sign_in="")
    await post(api, "resources/set", url=RESOURCE, sign_in="shop")

    assert not await shop.is_active(tokens)
    assert not (await world.introspect(ours["access_token"]))["active"]
    for ended in (tokens, ours):
        assert refusal(await client.refresh(ended)) == (400, "invalid_grant")


async def test_exchange_takes_an_apps_user_only_where_it_is_listed_and_ours_never_to_an_app(
    world, shop, client, alice, tokens
):
    mall = Shop(world, "mall")
    ours = await client.connect(alice)
    assert (await agents.exchange(world, shop.resource_secret, tokens["access_token"])).status_code == 400
    world.manage(resources.change, shop.resource, exchanges={RESOURCE: ["notes:read"], mall.resource: ["notes:read"]})
    world.manage(resources.change, RESOURCE, exchanges={shop.resource: ["notes:read"]}, pass_email=True)

    listed = await agents.exchange(world, shop.resource_secret, tokens["access_token"])
    to_another_app = await agents.exchange(world, shop.resource_secret, tokens["access_token"], mall.resource)
    ours_to_the_app = await agents.exchange(world, world.resource_secret, ours["access_token"], shop.resource)

    assert "email" not in claims_of(listed.json()["access_token"])
    assert to_another_app.status_code == ours_to_the_app.status_code == 400


@pytest.mark.parametrize(
    ("action", "fields"), [("users/change", {"role": "admin"}), ("users/reset", {}), ("users/recover", {})]
)
async def test_an_apps_user_gets_no_role_and_no_way_in_of_ours(api, tokens, action, fields):
    refused = await api.post(f"/{action}", json={"name": "shop/ann"} | fields)

    assert refused.status_code == 400
    assert "is a user of the app shop" in refused.text


async def test_an_apps_user_can_add_no_credential_at_the_account_page(world, ann, tokens):
    account = await ann.get("/account")
    csrf = account.form("/revoke")[1]["csrf"]
    sent = {"csrf": csrf, "new_password": "a long enough password"}

    refused = await ann.http.post("/account/password", data=sent, headers={"origin": world.issuer})

    assert "Password" not in account.text
    assert refused.status_code == 403
    assert "can have no other way in" in refused.text
    assert not any(user.has_password for user in world.rows(User) if user.app)


async def test_an_apps_names_and_addresses_claim_no_invitation_and_make_no_twin(world, shop, ann, client, api):
    await post(api, "users", name="carol", email="carol@corp.test")
    carol = await shop.connect(ann, client, username="carol", email="carol@corp.test")
    namesake = await shop.connect(ann, client, subject=8, username="carol", email="dan@corp.test")
    await post(api, "users", name="dan", email="dan@corp.test")

    users = {user.name: user for user in world.rows(User)}
    assert users["carol"].claimable
    assert (
        claims_of(carol["access_token"])["sub"] == users["shop/carol"].id != claims_of(namesake["access_token"])["sub"]
    )
    assert [user.email_key for user in users.values() if user.app] == [None, None]


async def test_an_apps_user_gets_no_id_token_and_still_connects(world, shop, ann, client):
    without_scopes = "https://shop.test/plain"
    world.add_resource(without_scopes, sign_in="shop")

    for resource in (shop.resource, without_scopes):
        page = await shop.open(ann, client.authorization_url(resource=resource, scope="openid email"))
        tokens = (await client.redeem((await ann.decide(page, organization="1")).returned["code"])).json()

        assert "id_token" not in tokens
        assert (await world.http.get("/userinfo", headers=bearer(tokens["access_token"]))).status_code in (401, 403)


async def test_an_exchanged_token_names_the_app_and_goes_no_further(world, shop, tokens):
    world.add_resource(agents.FRONT)
    world.manage(resources.change, shop.resource, exchanges={RESOURCE: ["notes:read"]})
    world.manage(resources.change, RESOURCE, exchanges={agents.FRONT: []})

    first = (await agents.exchange(world, shop.resource_secret, tokens["access_token"])).json()["access_token"]

    assert claims_of(first)["app"] == "shop"
    assert (await agents.exchange(world, world.resource_secret, first, agents.FRONT)).status_code == 400


async def test_a_name_that_grows_when_normalized_still_signs_in(shop, ann, client):
    assert await shop.is_active(await shop.connect(ann, client, username="\u095b" * 60))


async def test_a_disabled_user_is_kept_out(shop, ann, url, api, tokens):
    await post(api, "users/disable", name="shop/ann")

    assert not await shop.is_active(tokens)
    assert "disabled" in (await shop.open(ann, url)).text


async def test_our_sign_in_page_does_not_offer_the_app(shop, ann):
    assert "Shop" not in (await ann.get("/sign-in")).text
