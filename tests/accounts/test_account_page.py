from tests.support.apps import refusal
from tests.support.people import PASSWORD
from tests.support.world import RESOURCE


async def test_a_user_sees_and_revokes_only_their_own_apps(world, client, alice):
    bob = world.add_user("bob")
    other = world.publish(client_name="<b>Other</b>")
    grants = [(app, await app.connect(person)) for person, app in ((alice, client), (alice, other), (bob, client))]

    async def still_working():
        return [(await app.refresh(tokens)).status_code == 200 for app, tokens in grants]

    page = await alice.open("/account")
    for words in ("app.test", "<b>Other</b>", RESOURCE, "Read your notes", "First used just now, last used just now"):
        assert words in page.text
    assert "app.test" not in (await bob.open("/account")).text

    await alice.submit(page, "/account/revoke", client=client.id)
    assert await still_working() == [False, True, True]
    await alice.submit(page, "/account/revoke", all="yes")
    assert await still_working() == [False, False, True]


async def test_a_user_ends_only_their_own_sessions(world, alice):
    phone = world.person("alice")
    bob = world.add_user("bob")
    await phone.open("/account")
    page = await alice.open("/account")
    bobs_page = await bob.open("/account")

    await bob.submit(page, "/account/end-session", csrf=bobs_page.form("/account/password")[1]["csrf"])
    assert not (await phone.get("/account")).has_form("/sign-in")
    await alice.submit(page, "/account/end-session")
    assert (await phone.get("/account")).has_form("/sign-in")


async def test_changing_the_password_needs_the_old_one_and_ends_other_sessions(world, alice):
    phone = world.person("alice")
    await phone.open("/account")
    page = await alice.open("/account")

    async def change(current, new):
        return await alice.submit(page, "/account/password", current_password=current, new_password=new)

    assert "not your current password" in (await change("wrong", "a new password")).text
    assert "8 to 1,024" in (await change(PASSWORD, "short")).text
    assert "password is changed" in (await alice.get((await change(PASSWORD, "a new password")).location)).text
    assert (await phone.sign_in(await phone.get("/account"))).status == 400
    assert (await world.person("alice", "a new password").open("/account")).status == 200


async def test_nobody_signed_out_or_holding_a_token_can_act(world, client, alice):
    tokens = await client.connect(alice)
    page = await alice.open("/account")
    stranger = world.person("", headers={"authorization": f"Bearer {tokens['access_token']}"})
    own_csrf = (await stranger.get("/account")).form("/sign-in")[1]["csrf"]

    assert (await stranger.submit(page, "/account/revoke", csrf=own_csrf)).status == 403
    assert refusal(await client.refresh(tokens)) == (200, None)
