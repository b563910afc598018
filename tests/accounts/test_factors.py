"""Passkeys, the second factor, and where an operator requires one."""

import asyncio

import pytest

from authsrv.server.core.db.models import Authenticator, Passkey
from authsrv.server.manage.people import providers, users
from tests.support.apps import claims_of, refusal
from tests.support.factors import Phone, SoftwarePasskey
from tests.support.people import PASSWORD
from tests.support.upstream import CLIENT_ID, SECRET, Upstream, put, stranger
from tests.support.world import RESOURCE


async def after_password(world, url="/account", name="alice"):
    """Give the password in a new browser. Return the person, and the page that asks for the second factor."""
    person = stranger(world, name)
    redirect = await person.open(url)
    assert "/second-factor" in redirect.location
    return person, await person.get(redirect.location)


@pytest.mark.sql
async def test_a_code_is_asked_for_after_the_password_and_works_once(world, alice, client, time):
    time.freeze()
    phone = await Phone.enrol(alice)
    person, page = await after_password(world, client.authorization_url())

    assert "has been used" in (await person.submit(page, "/second-factor", code=phone.code())).text
    assert "is wrong" in (await person.submit(page, "/second-factor", code=phone.code(2))).text
    typed = f" {phone.code(1)[:3]} {phone.code(1)[3:]}"
    assert (await person.submit(page, "/second-factor", code=typed)).status == 303
    assert claims_of((await client.connect(person, scope="openid"))["id_token"])["amr"] == ["pwd", "otp", "mfa"]

    time.advance(60)
    racers = [await after_password(world) for _ in range(4)]
    answers = await asyncio.gather(*(racer.submit(page, "/second-factor", code=phone.code()) for racer, page in racers))
    assert sorted(answer.status for answer in answers) == [303, 400, 400, 400]
    for secret in (phone.app.secret, *phone.recovery_codes):
        assert secret.replace("-", "") not in world.dump()


async def test_a_recovery_code_works_once_however_it_is_typed(world, alice):
    phone = await Phone.enrol(alice)
    first, page = await after_password(world)
    second, other_page = await after_password(world)

    assert (
        await first.submit(page, "/second-factor", code=phone.recovery_codes[0].upper().replace("-", " "))
    ).status == 303
    assert (await second.submit(other_page, "/second-factor", code=phone.recovery_codes[0])).status == 400
    assert "9 recovery codes left" in (await first.get("/account")).text
    await first.submit(await first.get("/account"), "/recovery-codes")
    assert (await second.submit(other_page, "/second-factor", code=phone.recovery_codes[1])).status == 400


@pytest.mark.sql
async def test_guesses_at_a_code_are_throttled_whatever_the_browser(world, alice, time):
    time.freeze()
    phone = await Phone.enrol(alice)
    person, page = await after_password(world)
    answers = await asyncio.gather(*(person.submit(page, "/second-factor", code="x") for _ in range(12)))
    assert sorted(answer.status for answer in answers) == [400] * 5 + [429] * 7

    person, page = await after_password(world)
    assert (await person.submit(page, "/second-factor", code=phone.code(1))).status == 429
    time.advance(5)
    assert (await person.submit(page, "/second-factor", code=phone.code(1))).status == 303


async def test_a_session_without_its_second_factor_opens_nothing_and_adds_no_factor(world, client):
    root = world.add_user("root", role="admin")
    await Phone.enrol(root)
    person, page = await after_password(world, name="root")
    form = {"csrf": page.form("/second-factor")[1]["csrf"][0], "decision": "allow", "request": "x", "all": "yes"}

    for url in ("/account", "/admin", "/account/authenticator", client.authorization_url()):
        assert "/second-factor" in (await person.get(url)).location
    for path in ("passkeys", "authenticator", "recovery-codes", "link", "remove", "password", "revoke"):
        answer = await person.http.post(f"/account/{path}", data=form)
        assert answer.status_code == 403 or "/second-factor" in answer.headers["location"], path


async def test_a_password_alone_cannot_add_a_factor_beside_a_passkey(world, alice):
    await SoftwarePasskey().register(alice)
    thief = stranger(world, "alice")
    page = await thief.open("/account")

    assert not page.has_form("/account/passkeys")
    assert "/second-factor" in (await thief.get("/account/authenticator")).location
    changed = await thief.submit(page, "/password", current_password=PASSWORD, new_password="a thief's own words")
    assert "/second-factor" in changed.location


async def test_changing_a_credential_asks_for_a_fresh_sign_in(world, alice, time):
    page = await alice.open("/account")
    time.advance(601)

    asked = await SoftwarePasskey().register(alice, page)

    assert "Confirm that it is you" in asked.text
    assert world.rows(Passkey) == []
    await alice.sign_in(asked)
    assert (await SoftwarePasskey().register(alice)).status == 303


async def test_a_passkey_signs_in_only_with_user_verification_our_origin_and_a_new_challenge(world, alice):
    key = SoftwarePasskey()
    person = stranger(world)
    await key.register(alice)
    page = await person.get("/account")

    for changes in ({"origin": "https://evil.test"}, {"host": "evil.test"}, {"verified": False}):
        assert (await key.sign_in(person, page, **changes)).status == 400
    assert (await key.sign_in(person, await stranger(world).get("/account"))).status == 403
    borrowed = key.answer(await stranger(world).get("/account"))
    for credential in (borrowed, "", "[]", '{"rawId": 1}', '{"rawId": "x", "response": null}'):
        assert (await person.submit(page, "/sign-in/passkey", credential=credential)).status == 400
    assert [(await key.sign_in(person, page)).status for _ in range(2)] == [303, 400]

    account = await person.get("/account")
    await person.submit(account, "/rename-passkey", name="<b>Desk</b>")
    assert world.rows(Passkey)[0].name == "<b>Desk</b>"
    await key.remove(person)
    assert (await key.sign_in(stranger(world))).status == 400


REQUIREMENTS = {
    "admins": [["policy", "set", "second-factor-admins", "on"]],
    "group": [["policy", "set", "second-factor-groups", "Ops, finance"]],
    "joining the group": [["policy", "set", "second-factor-groups", "new"], ["user", "join", "root", "new"]],
    "resource": [["resource", "set", RESOURCE, "--second-factor"]],
}


@pytest.mark.parametrize("commands", REQUIREMENTS.values(), ids=REQUIREMENTS)
async def test_a_required_factor_ends_weaker_grants_and_is_set_up_during_authorization(world, cli, client, commands):
    root = world.add_user("root", role="admin", groups=["ops"])
    weak = await client.connect(root)
    open_page = await root.open(client.authorization_url(state="open"))

    for command in commands:
        cli(*command)

    assert not (await world.introspect(weak["access_token"]))["active"]
    assert refusal(await client.refresh(weak)) == (400, "invalid_grant")
    assert (await root.decide(open_page)).status in (400, 403)
    person, page = await after_password(world, client.authorization_url(), "root")
    phone = await Phone.enrol(person, page.attribute("authenticator", "href"))
    consent = await person.get(phone.page.attribute("next", "href"))
    strong = (await client.redeem((await person.decide(consent)).returned["code"])).json()
    assert (await client.refresh(strong)).status_code == 200


async def test_no_one_time_link_bypasses_a_second_factor(world, cli):
    root = world.add_user("root", role="admin")
    await Phone.enrol(root)
    cli("policy", "set", "second-factor-admins", "on")
    assert "requires a passkey" in (await root.submit(await root.get("/account"), "/remove")).text

    async def follow(link, **fields):
        person = stranger(world)
        await person.submit(await person.get(link), "/invitation", **fields)
        return await person.get((await person.get("/admin")).location)

    reset = world.manage(users.reset, "root")
    assert "One more step" in (await follow(reset, password=PASSWORD)).text
    recovery = cli("user", "recover", "root", "--json")["link"]
    assert "One more step" in (await follow(recovery, without_password="1")).text
    link = cli("user", "recover", "root", "--remove-factors", "--json")["link"]
    assert "Protect your account" in (await follow(link, password=PASSWORD)).text
    assert world.rows(Authenticator) == []
    invited = (await world.api().post("/users", json={"name": "new", "role": "admin"})).json()["secrets"]["link"]
    assert "Protect your account" in (await follow(invited, password=PASSWORD)).text


@pytest.mark.parametrize(
    ("trusted", "amr", "admitted"), [(True, ["mfa"], True), (True, ["pwd"], False), (False, ["mfa"], False)]
)
async def test_a_providers_second_factor_counts_only_if_it_is_trusted(world, cli, stack, trusted, amr, admitted):
    idp = Upstream(stack)
    person = stranger(world)
    options = {"join_everyone": True, "admin_groups": ["it"], "trust_mfa": trusted, "allow_private": True}
    put(world, providers, providers.NewProvider("corp", CLIENT_ID, SECRET, issuer=idp.issuer, **options))
    cli("policy", "set", "second-factor-admins", "on")

    await idp.sign_in(person, "corp", sub="1", groups=["it"], amr=amr)

    assert (await person.get("/admin")).status == (200 if admitted else 303)


async def test_with_passwords_off_a_link_leads_to_a_passkey(start):
    world = await start(passwords=False)
    alice = stranger(world, "alice")
    key = SoftwarePasskey()
    page = await alice.get("/account")
    sent = {"csrf": page.forms[-1][1]["csrf"][0], "username": "alice", "password": PASSWORD}
    assert not page.has_form("/sign-in")
    assert (await alice.http.post("/sign-in", data=sent)).status_code == 403

    await alice.submit(await alice.get(world.manage(users.reset, "alice")), "/invitation")
    await key.register(alice)

    assert (await key.sign_in(stranger(world))).status == 303
    assert "last way to sign in" in (await key.remove(alice)).text


@pytest.mark.parametrize("password", ["password", "Password123!", "1234567890", "qwertyuiop", "aaaaaaaaaaaa"])
async def test_the_commonest_passwords_are_refused(cli, password):
    assert "anyone would guess" in cli.fails("user", "add", "bob", "--password-stdin", stdin=password)


@pytest.fixture
def corp(world, stack):
    idp = Upstream(stack)
    options = {"join_everyone": True, "admin_groups": ["it"], "trust_mfa": True, "allow_private": True}
    put(world, providers, providers.NewProvider("corp", CLIENT_ID, SECRET, issuer=idp.issuer, **options))
    return idp


async def test_a_sign_in_without_the_providers_factor_cannot_set_up_another(world, cli, corp):
    cli("policy", "set", "second-factor-admins", "on")
    await corp.sign_in(stranger(world), "corp", sub="1", groups=["it"], amr=["mfa"])

    thief = stranger(world)
    await corp.sign_in(thief, "corp", sub="1", groups=["it"], amr=["pwd"])

    assert "One more step" in (await thief.get("/second-factor")).text
    assert "/second-factor" in (await thief.get("/account/authenticator")).location


async def test_linking_that_began_before_the_account_was_secured_does_not_finish(world, corp):
    thief = stranger(world, "alice")
    sent = await corp.press_button(thief, await thief.open("/account"), "corp", "/account/link")
    await Phone.enrol(stranger(world, "alice"))

    assert (await thief.get(corp.approve(sent, {"sub": "thief", "amr": ["mfa"]}))).status == 403


async def test_a_fresh_session_cannot_add_or_remove_a_passkey_without_one(world, alice):
    own, agents = SoftwarePasskey(), SoftwarePasskey()
    before_the_first = await alice.open("/account")
    await own.register(alice)
    page = await alice.get("/account")
    bobs = SoftwarePasskey()
    await bobs.register(world.add_user("bob"))

    assert not page.has_form("/account/passkeys")
    assert (await agents.register(alice, before_the_first)).status == 400
    for credential in ("", bobs.answer(page, form=-1), own.answer(page, form=0)):
        assert (await alice.submit(page, "/account/passkeys/another", credential=credential)).status == 400
    for credential in ("", bobs.answer(page), own.answer(page, form=-1)):
        assert (await alice.submit(page, "/account/remove", credential=credential)).status == 400
    assert len(world.rows(Passkey)) == 2

    assert (await SoftwarePasskey().register(alice, await own.allow_another(alice))).status == 303
    page = await alice.get("/account")
    assert (await alice.submit(page, "/account/remove", credential=own.answer(page))).status == 303
    assert (await own.sign_in(world.person("alice"))).status == 400
