import asyncio
from collections import Counter

import pytest
from sqlalchemy import delete

from authsrv.server.accounts import first_admin, passwords
from authsrv.server.core.db.models import User
from authsrv.server.core.limits import PasswordQueue
from authsrv.server.manage.people import users
from tests.support.people import PASSWORD
from tests.support.world import DAY, ISSUER, password_hash


async def is_signed_in(person):
    return not (await person.get("/account")).has_form("/sign-in")


async def guess(person, name="alice", **options):
    return await person.sign_in(await person.get("/account"), username=name, password="wrong", **options)


async def test_names_and_passwords_work_as_people_type_them(world):
    world.manage(users.add, "Zoë", password_hash("crème brûlée"))
    person = world.person("  zOE\u0308 ", "cre\u0300me bru\u0302le\u0301e")

    assert "Zoë" in (await person.open("/account")).text


async def test_an_unknown_user_gets_the_same_reply_after_the_same_work(alice, monkeypatch):
    hasher = passwords._HASHER
    verified = []
    verify = type(hasher).verify

    def counting_verify(*args):
        verified.append(args)
        return verify(*args)

    monkeypatch.setattr(type(hasher), "verify", counting_verify)

    known = await guess(alice)
    unknown = await guess(alice, "nobody")

    assert known.status == unknown.status
    assert known.text == unknown.text
    assert len(verified) == 2


@pytest.mark.sql
async def test_parallel_guesses_stay_within_the_limit_and_only_delay_the_owner(world, alice, time):
    page = await alice.get("/account")
    time.freeze()

    answers = await asyncio.gather(*(alice.sign_in(page, password="wrong") for _ in range(50)))

    assert Counter(answer.status for answer in answers) == {400: 10, 429: 40}
    assert (await alice.sign_in(page)).response.headers["retry-after"] == "4"
    assert (await world.person("alice", address="203.0.113.9").open("/account")).status == 200
    time.advance(5)
    assert (await alice.sign_in(page)).status == 303


async def test_guesses_from_many_addresses_are_counted_per_account(world, time):
    time.freeze()
    answers = [await guess(world.person("alice", address=f"203.0.113.{number}")) for number in range(31)]

    assert [answer.status for answer in answers] == [400] * 30 + [429]


async def test_guesses_at_many_accounts_are_counted_per_ipv6_network(world, monkeypatch, time):
    time.freeze()
    monkeypatch.setattr(passwords, "matches", lambda *_: False)
    answers = [await guess(world.person("", address=f"2001:db8::{number:x}"), f"user{number}") for number in range(101)]

    assert [answer.status for answer in answers] == [400] * 100 + [429]


@pytest.mark.parametrize(
    ("trusted", "forged"), [("", "{}"), ("198.51.100.0/24", "{}, 192.0.2.1"), ("198.51.100.1", "x{}")]
)
async def test_a_forged_forwarded_address_lifts_no_throttle(start, time, trusted, forged):
    time.freeze()
    person = (await start(trusted_proxies=trusted)).person("alice")

    for number in range(11):
        last_answer = await guess(person, headers={"x-forwarded-for": forged.format(f"203.0.113.{number}")})

    assert last_answer.status == 429


async def test_a_supplied_destination_is_ignored(alice):
    page = await alice.get("/?next=//b.test")

    mac_of_another_path = page.form("/sign-in")[1]["then"][0][:43]

    for then in ("//b.test", "x" * 43 + ".b.test", mac_of_another_path + "@b.test"):
        assert (await alice.sign_in(page, then=then, next="//b.test")).location == f"{ISSUER}/"
        assert (await alice.submit(await alice.open("/account"), "/sign-out", then=then)).location == f"{ISSUER}/"


@pytest.mark.parametrize("issuer", [ISSUER, "http://localhost:9000"])
async def test_cookies_are_as_strict_as_the_issuer_allows(start, issuer):
    is_https = issuer == ISSUER
    person = (await start(issuer=issuer)).person("alice")
    page = await person.get("/account")

    for cookie in (page.response.headers["set-cookie"], (await person.sign_in(page)).response.headers["set-cookie"]):
        assert "HttpOnly" in cookie
        assert "SameSite=lax" in cookie
        assert cookie.startswith("__Host-") == is_https
        assert ("Secure" in cookie) == is_https


async def test_sign_in_replaces_the_session_and_sign_out_ends_it_on_the_server(world, alice):
    first_tab = await alice.get("/account")
    second_tab = await alice.get("/account")
    await alice.sign_in(first_tab)
    planted = world.person("", cookies=dict(alice.http.cookies))

    await alice.sign_in(second_tab)
    assert not await is_signed_in(planted)

    copied = world.person("", cookies=dict(alice.http.cookies))
    assert await is_signed_in(copied)
    await alice.submit(await alice.open("/account"), "/sign-out")
    assert not await is_signed_in(copied)


async def test_sessions_end_with_time_a_new_password_or_a_disabled_account(world, alice, time):
    for end in (
        lambda: time.advance(7 * DAY + 1),
        lambda: world.manage(users.set_password, "alice", password_hash(PASSWORD)),
        lambda: world.manage(users.disable, "alice"),
    ):
        await alice.open("/account")
        end()
        assert not await is_signed_in(alice)
    assert "disabled" in (await alice.sign_in(await alice.get("/account"))).text


def setup_link(world):
    with world.instance.database.snapshot() as db:
        return f"/setup?token={first_admin.setup_token(db, world.instance)}"


@pytest.mark.sql
async def test_setup_needs_the_link_and_makes_one_admin_once(world, alice):
    link = setup_link(world)
    page = await alice.get(link)
    assert (await alice.get("/setup")).status == 403
    assert (await alice.submit(page, "/setup", token="guess", username="x", password=PASSWORD)).status == 403
    assert "8 to 1,024" in (await alice.submit(page, "/setup", username="root", password="short")).text
    assert "already a user" in (await alice.submit(page, "/setup", username="alice", password=PASSWORD)).text

    tries = (alice.submit(page, "/setup", username=f"admin{number}", password=PASSWORD) for number in range(5))
    assert Counter(answer.status for answer in await asyncio.gather(*tries)) == {303: 1, 403: 4}

    assert [user.role for user in world.rows(User)].count("admin") == 1
    world.manage(lambda op: op.db.execute(delete(User)))
    assert (await alice.get(link)).status == 403


async def test_an_admin_from_the_command_line_closes_setup(world, alice):
    link = setup_link(world)
    world.add_user("root", role="admin")

    assert (await alice.get(link)).status == 403


async def test_strangers_guesses_do_not_keep_a_user_out_on_a_familiar_network(world, time):
    time.freeze()
    await world.person("alice").open("/account")
    for number in range(31):
        await guess(world.person("alice", address=f"203.0.113.{number}"))

    assert (await world.person("alice").open("/account")).status == 200


async def test_an_offices_typos_do_not_add_up(world, time, monkeypatch):
    monkeypatch.setattr(passwords, "matches", lambda *_: False)
    person = world.person("")
    for number in range(110):
        time.advance(600)
        await guess(person, f"user{number}")

    assert [(await guess(person, name)).status for name in "ab"] == [400, 400]


@pytest.mark.sql
async def test_a_crowd_with_the_right_password_waits_its_turn(world, monkeypatch):
    monkeypatch.setattr(passwords, "matches", lambda password_hash, password: password == PASSWORD)
    names = [f"user{number}" for number in range(110)]
    for name in names:
        world.add_user(name)
    crowd = [world.person(name) for name in [*names, *["alice"] * 40]]
    pages = [await person.get("/account") for person in crowd]

    answers = await asyncio.gather(*(person.sign_in(page) for person, page in zip(crowd, pages, strict=True)))

    assert {answer.status for answer in answers} == {303}


@pytest.mark.sql
async def test_a_full_queue_says_that_it_is_load(world, monkeypatch):
    monkeypatch.setattr(PasswordQueue, "MAX_WAITING", 1)
    crowd = [world.person("alice") for _ in range(12)]
    pages = [await person.get("/account") for person in crowd]

    answers = await asyncio.gather(*(person.sign_in(page) for person, page in zip(crowd, pages, strict=True)))

    assert {answer.status for answer in answers} == {303, 503}
    assert all("signing in at once" in answer.text for answer in answers if answer.status == 503)
