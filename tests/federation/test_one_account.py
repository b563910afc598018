"""One person has one account: claiming an invitation, linking an account that is in use, and merging twins."""

import asyncio

import pytest

from authsrv.server.accounts import first_admin
from authsrv.server.accounts import users as accounts
from authsrv.server.core.db.models import Identity, User
from authsrv.server.manage.people import users
from tests.federation.conftest import users_by_name, verdict
from tests.support.apps import claims_of
from tests.support.console import do, open_form, post
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.tools import add_rule
from tests.support.upstream import BOB, LOGOUT, confirm_link, stranger
from tests.support.world import RESOURCE


async def invite(world, **changes):
    """Invite Robert, whose address is Bob's, and return his link."""
    invited = await post(world.api(), "users", **{"name": "Robert", "email": "Bob@Corp.test"} | changes)
    return invited["secrets"]["link"]


async def test_an_invitation_is_claimed_by_its_verified_address(world, corp, bob, client):
    link = await invite(world, groups=["eng"])

    await corp.sign_in(bob, "corp", **BOB)

    claims = claims_of((await client.connect(bob))["access_token"])
    assert (claims["username"], claims["groups"]) == ("Robert", ["eng"])
    assert set(users_by_name(world)) == {"alice", "Robert"}
    assert not (await stranger(world).get(link)).has_form("/invitation")


@pytest.mark.parametrize(
    ("rules", "claims", "invited"),
    [
        pytest.param({"join_domains": ["other.test"]}, {}, {}, id="outside the join domains"),
        pytest.param({"join_domains": [], "join_everyone": True}, {}, {}, id="a provider without that domain"),
        pytest.param({"join_everyone": True}, {"email_verified": False}, {}, id="unverified"),
        pytest.param({"join_everyone": True}, {"email_verified": "false"}, {}, id="unverified as a string"),
        pytest.param({}, {"email": "\u212aim@corp.test"}, {"email": "kim@corp.test"}, id="a Kelvin sign"),
        pytest.param(
            {"name": "google", "join_domains": ["corp.test", "x.test"]},
            {"hd": "x.test"},
            {},
            id="another hosted domain",
        ),
        pytest.param({}, {}, {"role": "admin"}, id="an admin"),
        pytest.param({}, {}, {"role": "viewer"}, id="a viewer"),
    ],
)
async def test_nothing_else_claims_an_invitation(world, provider, bob, rules, claims, invited):
    link = await invite(world, **invited)

    await provider(**rules).sign_in(bob, rules.get("name", "corp"), **BOB | claims)

    assert users_by_name(world)["Robert"].id not in [identity.user_id for identity in world.rows(Identity)]
    assert "Robert" not in (await bob.get("/account")).text
    assert (await stranger(world).get(link)).has_form("/invitation")


@pytest.mark.parametrize("first_use", ["link", "link without a password", "provider", "password from an admin"])
async def test_a_reset_does_not_make_a_used_account_claimable(world, provider, corp, bob, cli, first_use):
    link = await invite(world)
    robert = stranger(world)
    if first_use == "link":
        await robert.submit(await robert.get(link), "/invitation", password=robert.password)
    elif first_use == "link without a password":
        await robert.submit(await robert.get(link), "/invitation", without_password="yes")
    elif first_use == "provider":
        await provider("other").sign_in(robert, "other", **BOB)
    else:
        world.manage(users.set_password, "Robert", "a hash")

    cli("user", "reset", "Robert")

    assert (await corp.sign_in(bob, "corp", **BOB)).status == 409
    assert set(users_by_name(world)) == {"alice", "Robert"}


@pytest.mark.parametrize("invited", [True, False])
async def test_a_disabled_person_does_not_come_back_through_the_provider(world, corp, bob, invited):
    if invited:
        await invite(world)
    else:
        world.add_user("Robert", email="bob@corp.test")
    world.manage(users.disable, "Robert")

    page = await corp.sign_in(bob, "corp", **BOB)

    assert page.status == 409
    assert "disabled" not in page.text
    assert world.rows(Identity) == []


@pytest.mark.sql
async def test_two_providers_at_once_make_one_account(world, provider, corp):
    people = [stranger(world), stranger(world)]
    urls = [
        await corp.callback_url(people[0], "corp", BOB),
        await provider("other").callback_url(people[1], "other", BOB),
    ]

    pages = await asyncio.gather(*map(Person.get, people, urls))

    assert sorted(page.status for page in pages) == [303, 409]
    assert len(world.rows(User)) == 2


async def test_the_owner_of_a_used_account_signs_in_links_it_and_goes_on(world, corp, client):
    robert = world.add_user("Robert", email="bob@corp.test", role="admin")
    url = client.authorization_url()

    explained = await corp.sign_in(robert, "corp", url, **BOB)
    assert "An account here already has the address bob@corp.test" in explained.text
    assert "Robert" not in explained.response.text
    assert (await robert.get("/account")).has_form("/sign-in")

    offer = await robert.get((await robert.sign_in(explained)).location)
    assert world.rows(Identity) == []
    at_provider = await corp.press_button(robert, offer, "corp", "/account/link")
    linked = await confirm_link(robert, await robert.get(corp.approve(at_provider, dict(BOB))))

    assert linked.location == url
    assert (await robert.get(url)).has_form("/consent")
    later = stranger(world)
    await corp.sign_in(later, "corp", **BOB)
    assert "Robert" in (await later.get("/account")).text
    assert set(users_by_name(world)) == {"alice", "Robert"}


async def test_someone_who_may_not_join_does_not_learn_whether_an_address_is_in_use(world, provider):
    corp = provider(join_domains=["other.test"])
    without = await corp.sign_in(stranger(world), "corp", **BOB)
    world.add_user("Robert", email="bob@corp.test")

    with_account = await corp.sign_in(stranger(world), "corp", **BOB)

    assert without.status == with_account.status == 403
    assert without.text.partition("reference")[0] == with_account.text.partition("reference")[0]


@pytest.fixture
async def twin(world, provider, bob):
    """Bob has come through the provider, and Robert is his first account."""
    corp = provider(group_map={"Engineering": ["eng"]})
    world.add_user("Robert")
    await corp.sign_in(bob, "corp", **BOB, groups=["Engineering"])
    world.manage(lambda op: accounts.set_email(accounts.require(op.db, "Robert"), "Bob@corp.test"))
    return corp


async def test_an_admin_merges_a_twin_after_a_preview(world, twin, bob, client):
    token = (await client.connect(bob))["access_token"]
    root = world.add_user("root", role="admin")
    assert "1 account may be someone's second" in (await root.open("/admin")).text
    assert "Robert" in (await root.open("/admin/twins")).text

    preview = await do(root, "twins/merge", confirm=False, at={"name": "bob", "into": "Robert"})
    assert f"Tools know bob by its own subject, {claims_of(token)['sub']}" in preview.text
    assert (await world.introspect(token))["active"]
    await root.submit(preview, "twins/merge", step="confirm")

    assert not (await world.introspect(token))["active"]
    assert users_by_name(world)["bob"].disabled
    assert (users_by_name(world)["bob"].groups, users_by_name(world)["Robert"].groups) == ([], ["eng"])
    await twin.sign_in(bob, "corp", **BOB)
    assert claims_of((await client.connect(bob))["access_token"])["username"] == "Robert"
    assert "No twins" in (await root.open("/admin/twins")).text


async def test_a_merge_never_lets_a_leaver_return(world, twin, cli):
    cli("user", "disable", "bob")

    assert "disable Robert too" in cli.fails("twin", "merge", "bob", "Robert")


@pytest.mark.parametrize(("one", "other"), [("bob", "Robert"), ("Robert", "bob")])
async def test_disabling_one_twin_names_the_other(world, twin, one, other):
    outcome = await post(world.api(), "users/disable", name=one)

    assert f"also the address of {other}, whose access goes on" in str(outcome)


async def test_removing_a_user_whom_the_provider_admits_offers_to_disable_them(world, corp, bob):
    await corp.sign_in(bob, "corp", **BOB)
    root = world.add_user("root", role="admin")

    preview = await root.submit(await open_form(root, "users/remove", name="bob"), "users/remove")
    assert "Corp may still admit them" in preview.text
    [instead] = [attributes["formaction"] for _, attributes in preview.tags if "formaction" in attributes]
    preview.forms = [(instead, preview.form("users/remove")[1])]
    await root.submit(await root.submit(preview, "users/disable"), "users/disable", step="confirm")

    assert users_by_name(world)["bob"].disabled
    assert "may still admit" not in str(await post(world.api(), "users/remove?dry_run=true", name="alice"))


@pytest.mark.parametrize(
    ("preset", "supported", "prompt"),
    [("google", [], "select_account"), ("oidc", [], "login"), ("oidc", ["select_account"], "select_account")],
)
@pytest.mark.parametrize("leave_by", ["sign out", "switch account"])
async def test_after_signing_out_the_provider_is_asked_to_let_them_choose(
    world, provider, bob, client, leave_by, preset, supported, prompt
):
    idp = provider(preset)
    idp.metadata["prompt_values_supported"] = supported
    url = client.authorization_url(login_hint="bob@corp.test")
    await idp.sign_in(bob, preset, url, **BOB, hd="corp.test")
    assert "prompt" not in idp.last_authorization

    await bob.submit(await bob.get("/account" if leave_by == "sign out" else url), "/sign-out")
    await idp.sign_in(bob, preset, url, **BOB, hd="corp.test")

    assert idp.last_authorization["prompt"] == prompt
    assert "login_hint" not in idp.last_authorization
    assert not any("choose" in name for name in bob.http.cookies)


async def test_the_first_admin_is_asked_for_an_address_and_so_gets_no_second_account(world, corp, bob):
    token = await world.instance.database.read(first_admin.setup_token, world.instance)
    admin = stranger(world)
    page = await admin.get(f"/setup?token={token}")
    assert "email" in page.form("/setup")[1]
    await admin.submit(page, "/setup", username="root", password=PASSWORD, email="bob@corp.test")

    assert "You already have an account" in (await corp.sign_in(bob, "corp", **BOB)).text
    assert set(users_by_name(world)) == {"alice", "root"}


@pytest.mark.parametrize("claims", [BOB, BOB | {"preferred_username": "bob@corp.test"}])
async def test_a_clash_of_names_offers_to_sign_in_and_link(world, corp, claims):
    bob = world.add_user("bob")

    page = await corp.sign_in(bob, "corp", **claims)
    assert "already named bob" in page.text
    offer = await bob.get((await bob.sign_in(page)).location)
    callback = corp.approve(await corp.press_button(bob, offer, "corp", "/account/link"), dict(claims))
    await confirm_link(bob, await bob.get(callback))

    assert set(users_by_name(world)) == {"alice", "bob"}
    assert [identity.user_id for identity in world.rows(Identity)] == [users_by_name(world)["bob"].id]


async def test_a_namesake_gets_an_account_by_saying_so_and_an_admin_can_still_merge_them(world, cli, corp, bob):
    world.add_user("bob")
    page = await corp.sign_in(bob, "corp", **BOB)

    redirect = await bob.submit(page, "/sign-in/provider")
    assert (await bob.get(corp.approve(redirect.location, dict(BOB)))).status == 303

    assert [(twin["name"], twin["first_account"]) for twin in cli("twin", "list", "--json")] == [("bob (corp)", "bob")]
    cli("twin", "merge", "bob (corp)", "bob")
    assert [identity.user_id for identity in world.rows(Identity)] == [users_by_name(world)["bob"].id]


async def test_any_two_accounts_can_be_merged_and_no_restriction_is_lost(world, cli, corp, bob):
    await corp.sign_in(bob, "corp", **BOB)
    cli("user", "join", "bob", "interns", "chess")
    add_rule(world, "delete_*", "deny", groups=["interns"])

    cli("twin", "merge", "bob", "alice")

    assert users_by_name(world)["alice"].groups == ["interns"]
    assert [identity.user_id for identity in world.rows(Identity)] == [users_by_name(world)["alice"].id]
    assert "two different" in cli.fails("twin", "merge", "alice", "Alice")


async def test_a_merge_that_changes_a_rule_for_a_guard_of_0_2_0_can_be_confirmed(world, cli):
    world.add_user("bob")
    cli("tool", "rule", "add", RESOURCE, "delete_*", "--verdict", "deny", "--user", "bob")
    await world.http.post("/tools", json={"enforces": "", "sightings": []}, headers=bearer(world.resource_secret))

    assert "cannot tell users apart" in cli.fails("twin", "merge", "bob", "alice")
    cli("twin", "merge", "bob", "alice", "--confirm")

    assert users_by_name(world)["bob"].disabled


@pytest.mark.parametrize("where", [RESOURCE, "all"])
async def test_a_merge_passes_on_the_limit_and_record_of_an_allow_but_no_permission(world, cli, where):
    world.add_user("bob")
    cli("tool", "default", RESOURCE, "deny")
    cli("tool", "rule", "add", where, "pay", "--verdict", "allow", "--user", "bob", "--record", "to", "--per-day", "5")

    assert "alice comes under the tool rule" in cli("twin", "merge", "bob", "alice")

    [hers] = [rule for rule in cli("tool", "rule", "list", "--json") if "alice" in rule["users"]]
    assert (hers["verdict"], hers["record"], hers["per_day"]) == (None, ["to"], 5)
    assert verdict(cli, "alice", "pay") == "deny"


@pytest.mark.parametrize(
    ("commands", "gain"),
    [
        ([f"tool rule add {RESOURCE} pay --verdict allow --group payers --record to"], "allow pay for payers"),
        (["tool rule add all pay --verdict allow --group payers"], "allow pay for payers"),
        ([f"tool rule add {RESOURCE} pay --verdict deny --except-group payers"], "deny pay except for payers"),
        ([f"tool rule add {RESOURCE} pay --verdict ask --approver-group payers"], "the approvers of calls"),
        (
            [f"tool default {RESOURCE} deny", f"tool rule add {RESOURCE} pay --verdict ask --group payers"],
            "ask pay for payers",
        ),
        ([f"resource set {RESOURCE} --group payers"], "the resource"),
        (
            [f"group add guests --only {RESOURCE}", "user join alice guests", f"group set payers --only {RESOURCE}"],
            "its own list",
        ),
    ],
)
async def test_a_merge_asks_first_if_a_restricting_group_also_gives_access(world, cli, commands, gain):
    world.add_user("bob")
    cli("user", "join", "bob", "payers")
    add_rule(world, "delete_*", "deny", groups=["payers"])
    for command in commands:
        cli(*command.split())

    assert gain in " ".join(cli.fails("twin", "merge", "bob", "alice").split())
    assert "payers" not in users_by_name(world)["alice"].groups

    cli("twin", "merge", "bob", "alice", "--confirm")
    assert "payers" in users_by_name(world)["alice"].groups


@pytest.mark.parametrize("where", [RESOURCE, "all"])
async def test_a_merge_asks_first_if_the_twins_ask_lifts_a_default_of_deny(world, cli, where):
    world.add_user("bob")
    cli("tool", "rule", "add", where, "pay", "--verdict", "ask", "--user", "bob", "--confirm")
    assert "gives alice access" not in str(
        await post(world.api(), "twins/merge?dry_run=true", name="bob", into="alice")
    )
    cli("tool", "default", RESOURCE, "deny")

    assert "also gives alice access" in " ".join(cli.fails("twin", "merge", "bob", "alice").split())
    assert verdict(cli, "alice", "pay") == "deny"

    cli("twin", "merge", "bob", "alice", "--confirm")
    assert verdict(cli, "alice", "pay") == "ask"


async def test_a_merge_names_the_providers_groups_and_leaves_them_to_the_provider(world, cli, provider, bob):
    corp = provider(group_map={"pay": ["payers"]})
    await corp.sign_in(bob, "corp", **BOB, groups=["pay"])
    add_rule(world, "delete_*", "deny", groups=["payers"])

    assert "now go to alice: payers." in " ".join(cli("twin", "merge", "bob", "alice").split())
    assert "can still take it back" in " ".join(cli("user", "join", "alice", "payers").split())

    await corp.sign_in(stranger(world), "corp", **BOB, groups=[])
    assert users_by_name(world)["alice"].groups == []


async def test_a_merge_asks_first_if_it_makes_the_first_account_an_admin(world, cli, provider, bob):
    corp = provider(admin_groups=["it"])
    await corp.sign_in(bob, "corp", **BOB, groups=["it"])

    assert "alice becomes an admin" in " ".join(cli.fails("twin", "merge", "bob", "alice").split())
    assert users_by_name(world)["alice"].role == "user"

    cli("twin", "merge", "bob", "alice", "--confirm")
    assert users_by_name(world)["alice"].role == "admin"


async def test_a_merge_asks_first_if_the_admins_role_would_come_with_the_next_sign_in(world, cli, provider, bob):
    corp = provider(admin_groups=["it"])
    await corp.sign_in(bob, "corp", **BOB, groups=["it"])
    await world.http.post("/providers/corp/logout", data={"logout_token": corp.sign(LOGOUT | {"sub": "b1"})})
    assert users_by_name(world)["bob"].role == "user"

    assert "alice becomes an admin" in " ".join(cli.fails("twin", "merge", "bob", "alice").split())


async def test_a_merge_names_the_groups_that_would_come_with_the_next_sign_in(world, cli, provider, bob):
    corp = provider(group_map={"pay": ["payers"]})
    await corp.sign_in(bob, "corp", **BOB, groups=["pay"])
    await world.http.post("/providers/corp/logout", data={"logout_token": corp.sign(LOGOUT | {"sub": "b1"})})

    assert "now go to alice: payers." in " ".join(cli("twin", "merge", "bob", "alice").split())


async def test_a_merges_refusal_names_the_admins_role_however_much_else_it_gives(world, cli, provider, bob):
    await provider(admin_groups=["it"]).sign_in(bob, "corp", **BOB, groups=["it"])
    cli("user", "join", "bob", "support")
    add_rule(world, "delete_note", "deny", groups=["support"])
    for number in range(20):
        add_rule(world, f"read_{number}", "allow", groups=["support"])

    refusal = " ".join(cli.fails("twin", "merge", "bob", "alice").split())

    assert "alice becomes an admin" in refusal
    assert "more consequences" in refusal


@pytest.mark.parametrize("has_signed_in", [False, True])
async def test_a_merge_asks_first_if_a_provisioned_twins_next_sign_in_may_make_an_admin(
    world, cli, api, corp, directory, bob, has_signed_in
):
    await post(api, "providers/set", name="corp", admin_groups=["it"])
    await directory.add_user()
    if has_signed_in:
        await corp.sign_in(bob, "corp", sub="b1", email="bob@corp.test", email_verified=True, groups=["it"])
        await world.http.post("/providers/corp/logout", data={"logout_token": corp.sign(LOGOUT | {"sub": "b1"})})

    assert "alice may become an admin" in " ".join(cli.fails("twin", "merge", "bob@corp.test", "alice").split())


@pytest.mark.parametrize(("twin", "first"), [("bob", "alice"), ("alice", "bob")])
async def test_after_a_merge_no_provider_can_lift_what_an_admin_gave(world, cli, provider, bob, twin, first):
    corp = provider(group_map={"int": ["interns"]})
    await corp.sign_in(bob, "corp", **BOB, groups=[])
    cli("user", "join", twin, "interns")
    add_rule(world, "delete_*", "deny", groups=["interns"])
    await corp.sign_in(stranger(world), "corp", **BOB, groups=["int"])

    cli("twin", "merge", twin, first)
    await corp.sign_in(stranger(world), "corp", **BOB, groups=[])

    assert verdict(cli, first, "delete_note") == "deny"


async def test_a_merge_passes_on_a_group_that_has_inherited_its_restrictions(world, cli, directory):
    earlier = await directory.add_group("Interns", externalId="g1")
    add_rule(world, "delete_*", "deny", groups=["corp/interns"])
    await directory.http.delete(f"/Groups/{earlier}")
    await directory.add_group("Interns", externalId="g2")
    world.add_user("bob")
    cli("user", "join", "bob", "corp/interns-2")

    cli("twin", "merge", "bob", "alice")

    assert verdict(cli, "alice", "delete_note") == "deny"


async def test_linking_names_the_account_and_asks_first(world, corp, bob):
    await bob.submit(await bob.get(await invite(world)), "/invitation", without_password="yes")

    page = await corp.begin_linking(bob, "corp", sub="p1", email="private@home.test", email_verified=True)

    assert "private@home.test Will sign in here as Robert" in page.text
    assert "only an admin can unlink it" in page.text
    assert world.rows(Identity) == []
    another = await corp.press_button(bob, page, "corp", "/account/link")
    assert "prompt=" in another
    await confirm_link(bob, await bob.get(corp.approve(another, dict(BOB))))
    assert [identity.label for identity in world.rows(Identity)] == ["bob@corp.test"]


async def test_only_the_session_that_began_a_link_can_confirm_it(world, corp):
    alice, carol = stranger(world, "alice"), world.add_user("carol")
    page = await corp.begin_linking(alice, "corp", **BOB)
    carols_page = await corp.begin_linking(carol, "corp", sub="c1")

    stolen = await carol.submit(carols_page, "/account/link/confirm", state=page.form("/confirm")[1]["state"])

    assert (stolen.status, world.rows(Identity)) == (400, [])


async def test_a_wrong_password_keeps_the_explanation_and_the_other_choice(world, corp):
    bob = world.add_user("bob")
    page = await corp.sign_in(bob, "corp", **BOB)

    again = await bob.sign_in(page, password="wrong")

    assert again.status >= 400
    for words in ("An account here is already named bob", "Make a new account with", "Use another"):
        assert words in again.text
    assert "/account/link?" in (await bob.sign_in(again)).location


async def test_a_recovery_link_ends_soon_once_it_has_let_in_a_user_of_a_provider(world, api, corp, bob, time):
    await corp.sign_in(bob, "corp", **BOB)
    link = (await post(api, "users/recover", name="bob"))["secrets"]["link"]
    browser = stranger(world)
    await browser.submit(await browser.get(link), "/invitation", without_password="yes")
    assert (await stranger(world).get(link)).status == 200

    time.advance(15 * 60 + 1)

    assert (await stranger(world).get(link)).status == 403
