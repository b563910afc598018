import asyncio

import pytest

from authsrv.server.core.db.models import Grant
from authsrv.server.manage.people import users
from tests.support.world import RESOURCE

MARKUP = '<script>alert(1)</script><img src=x>"'


async def test_consent_leads_with_what_is_verified(world, alice):
    client = world.publish(client_name="Trusty", redirect_uris=["https://elsewhere.test/cb"])

    page = await alice.open(client.authorization_url())

    order = [page.text.index(words) for words in ("app.test", "Trusty", RESOURCE, "alice", "Read your notes")]
    assert order == sorted(order)
    assert "you go next to elsewhere.test" in page.text
    assert page.checkboxes == {"notes:read": True, "notes:write": False}


@pytest.mark.parametrize("redirect", ["http://localhost/cb", "someapp://host/cb"])
async def test_a_local_redirect_is_warned_of_and_always_asks(world, alice, redirect):
    client = world.add_client(redirect)
    await client.connect(alice)

    page = await alice.open(client.authorization_url())

    assert page.has_form("/consent")
    assert "Any program on this device" in page.text


async def test_an_untrusted_client_always_asks(world, alice):
    client = world.publish(redirect_uris=["https://app.test/cb"])
    await client.connect(alice)

    assert (await alice.open(client.authorization_url())).has_form("/consent")


async def test_markup_renders_as_text_and_bidi_controls_are_dropped(world, alice):
    world.add_resource("https://b.test", {"a<b>": MARKUP})
    for client in (world.publish(client_name=f"{MARKUP}\u202e"), await world.register(client_name=f"{MARKUP}\u202e")):
        page = await alice.open(client.authorization_url(resource="https://b.test", state=MARKUP))

        assert page.text.count(MARKUP) == 2
        assert not [tag for tag, attributes in page.tags if tag in ("script", "b") or attributes.get("src") == "x"]
        assert "\u202e" not in page.response.text


async def test_the_user_chooses_among_the_offered_scopes_only(client, alice):
    code = await alice.approve(client.authorization_url(), scope=["notes:write", "admin"])

    assert (await client.redeem(code)).json()["scope"] == "notes:write"


async def test_allowing_nothing_asks_again(client, alice):
    again = await alice.decide(await alice.open(client.authorization_url()), scope=[])

    assert "Tick at least one" in again.text
    assert not any(again.checkboxes.values())
    assert "code" in (await alice.decide(again, scope="notes:read")).returned


@pytest.mark.sql
async def test_loading_twice_and_clicking_twice_gives_one_grant(world, client, alice):
    first = await alice.open(client.authorization_url())
    second = await alice.open(client.authorization_url())

    answers = await asyncio.gather(alice.decide(first), alice.decide(first), alice.decide(second))
    changed_mind = await alice.decide(first, "deny")

    [code] = {answer.returned["code"] for answer in (*answers, changed_mind)}
    assert len(world.rows(Grant)) == 1
    tokens = (await client.redeem(code)).json()
    late = await alice.decide(first)
    assert late.location is None
    assert "Already connected" in late.text
    assert (await client.refresh(tokens)).status_code == 200


async def test_a_denial_cannot_be_turned_into_an_approval(client, alice):
    page = await alice.open(client.authorization_url())
    await alice.decide(page, "deny")

    assert (await alice.decide(page)).returned["error"] == "access_denied"


async def test_two_tabs_work(client, alice):
    sign_ins = [await alice.get(client.authorization_url(state=state)) for state in "ab"]
    tabs = [await alice.get((await alice.sign_in(page)).location) for page in sign_ins]

    assert [(await alice.decide(tab)).returned["state"] for tab in tabs] == ["a", "b"]


async def test_a_request_is_bound_to_its_browser_and_user(world, client, alice):
    page = await alice.open(client.authorization_url())
    request_id = page.form("/consent")[1]["request"]

    for other in (world.person("alice"), world.add_user("bob")):
        own = await other.open(client.authorization_url())
        assert (await other.decide(page)).status == 403
        assert (await other.decide(own, request=request_id)).status == 400
    assert world.rows(Grant) == []


@pytest.mark.parametrize(
    "change",
    [
        {"csrf": ""},
        {"csrf": "é" * 43},
        {"headers": {"origin": "https://evil.test"}},
        {"headers": {"origin": "null"}},
        {"headers": {"sec-fetch-site": "same-site"}},
    ],
)
async def test_forms_from_elsewhere_are_refused(world, client, alice, change):
    assert (await alice.sign_in(await alice.get("/account"), **change)).status == 403
    page = await alice.open(client.authorization_url())

    assert (await alice.decide(page, **change)).status == 403
    assert (await alice.submit(page, "/sign-out", **change)).status == 403
    assert "code" in (await alice.decide(page)).returned


async def test_an_old_request_or_a_disabled_user_gives_no_code(world, client, alice, time):
    page = await alice.open(client.authorization_url())
    time.advance(1801)
    assert "has expired" in (await alice.decide(page)).text

    page = await alice.open(client.authorization_url())
    world.manage(users.disable, "alice")
    assert (await alice.decide(page)).status == 403


async def test_switching_account_returns_to_the_request(world, client, alice):
    world.add_user("bob")
    signed_out = await alice.submit(await alice.open(client.authorization_url()), "/sign-out")
    alice.name = "bob"

    assert "bob" in (await alice.open(signed_out.location)).text


async def test_pages_cannot_be_framed_cached_or_rewritten_and_leave_a_popup_its_opener(client, alice):
    for page in (
        await alice.get("/account"),
        await alice.open(client.authorization_url()),
        await alice.get("/authorize"),
    ):
        headers = page.response.headers
        assert "frame-ancestors 'none'" in headers["content-security-policy"]
        assert "form-action" not in headers["content-security-policy"]
        assert headers["cache-control"] == "no-store, no-transform"
        assert headers["referrer-policy"] == "same-origin"
        assert "cross-origin-opener-policy" not in headers


async def test_consent_gives_the_verdict_and_its_warnings(world, alice, time):
    world.add_rule("claude.test", "trust")
    world.add_client()

    async def shown(client):
        return (await alice.open(client.authorization_url())).text

    real = await shown(
        world.publish("https://claude.test/c", client_name="Claude", redirect_uris=["https://claude.test/"])
    )
    assert "Trusted by your admin" in real
    assert not any(words in real for words in ("resembles", "first saw", "approval goes", "Any program"))

    unknown = world.publish(redirect_uris=["https://other.test/cb"])
    for words in ("Unknown app", "goes to other.test, which is not app.test", "first saw the app just now"):
        assert words in await shown(unknown)
    assert "resembles" not in await shown(unknown)
    time.advance(8 * 86400)
    assert "first saw" not in await shown(unknown)

    assert "resembles claude.test" in await shown(world.publish("https://c1aude.test/c"))
    assert "xn--laude-0ye.test" in await shown(world.publish("https://xn--laude-0ye.test/c"))
    impostor = await shown(await world.register(client_name="Cl\u0430ude"))
    assert "resembles claude.test" in impostor
    assert "(unverified)" in impostor
    assert "resembles “Wiki”" in await shown(await world.register(client_name="The wiki"))


async def test_a_step_up_marks_what_is_new_and_keeps_what_was_held(client, alice):
    assert "New" not in (await alice.open(client.authorization_url())).text
    await client.connect(alice)

    page = await alice.open(client.authorization_url(scope="notes:write"))

    assert page.checkboxes == {"notes:read": True, "notes:write": True}
    assert "notes:write New" in page.text
    assert "notes:read New" not in page.text
