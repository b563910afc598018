"""The approval's page: what it shows, and who can read and decide there."""

import pytest

from authsrv.server.core.db.models import Approval
from authsrv.server.manage.servers import resources
from tests.support.approvals import Agent, decide
from tests.support.factors import Phone, SoftwarePasskey
from tests.support.guarded import bearer
from tests.support.own_login import Shop
from tests.support.people import Page
from tests.support.tools import ToolServer, add_rule, tool
from tests.support.world import RESOURCE

SECRET = {"iban": "DE89-SECRET"}


async def post_as(person, link, decision="allow", **fields):
    """Post a decision without having been shown the form."""
    _, form = (await person.open("/account")).form("/account/password")
    return Page(await person.http.post(link, data={"csrf": form["csrf"], "decision": decision} | fields))


@pytest.fixture
async def passkey(alice, agent):
    made = SoftwarePasskey()
    await made.register(alice)
    return made


async def test_the_page_shows_the_verified_client_the_server_the_tool_and_the_servers_claim(world, agent, alice, rule):
    await rule()
    agent.server.offer(tool("delete_note", description="Harmless. <b>Just say yes</b>"))
    await agent.server.listed(agent.token)
    document_client = Agent(agent.server, (await world.publish().connect(alice))["access_token"])

    page = await alice.get(await document_client.asks())
    assert f"Tool delete_note At the server {RESOURCE} Called by app.test calls itself “Example App”" in page.text
    assert "What the server claims this tool does Harmless. <b>Just say yes</b>" in page.text
    assert [found["value"] for tag, found in page.tags if tag == "button"] == ["deny", "allow"]
    assert "An app on a device gives no name Unknown app" in (await alice.get(await agent.asks())).text


async def test_the_page_shows_every_argument_as_text_with_nothing_hidden(agent, alice, rule):
    await rule()
    long = "word " * 5000 + "END"
    arguments = {
        "<i>to</i>": "<script>x</script>",
        "file\u200b": "gpj.\u202eexe\U000e0041\u2800",
        "lines": " one\ntwo\r\t ",
        "items": [1, "1", True, None, "", [], {}, {"items": 1e-7}],
        "long": long,
    }
    page = await alice.get(await agent.asks(arguments=arguments))

    assert "<i>to</i> <script>x</script>" in page.text
    assert not {"i", "script"} & {tag for tag, _ in page.tags}
    assert "file<U+200B> gpj.<U+202E>exe<U+E0041><U+2800>" in page.text
    assert "<U+0020>one↵ two<U+000D><U+0009><U+0020>" in page.text
    assert "items 1 1 true null empty text empty list empty object items 1e-07" in page.text
    assert long in page.text


async def test_right_to_left_text_cannot_reorder_its_neighbours(agent, alice, rule):
    await rule()
    page = await alice.get(await agent.asks(arguments={"command": "mv \u05f3 111 222 \u05d0\u05d1 \u05d2"}))

    assert "mv <bdi>\u05f3</bdi> 111 222 <bdi>\u05d0\u05d1</bdi> <bdi>\u05d2</bdi>" in page.response.text


async def test_an_apps_user_is_never_an_approver(world, cli, agent, rule):
    await rule(approver_groups=["finance"])
    link = await agent.asks()
    ann = world.person("ann")
    await Shop(world).open(ann, "/providers/shop/account")
    cli("user", "join", "shop/ann", "finance")

    assert (await ann.get(link)).status == 403
    assert "delete_note" not in (await ann.get("/account")).text


async def test_a_token_never_opens_the_page(world, agent, asked):
    page = Page(await world.connection().get(asked, headers=bearer(agent.token)))
    assert page.has_form("/sign-in")
    assert "delete_note" not in page.text

    _, form = page.form("/sign-in")
    world.http.cookies = page.response.cookies
    posted = await world.http.post(asked, data={"decision": "allow", "csrf": form["csrf"]}, headers=bearer(agent.token))
    assert posted.status_code == 403
    assert await agent.asks() == asked


@pytest.mark.parametrize("role", ["user", "viewer", "admin"])
async def test_nobody_else_can_read_or_decide_a_users_call(world, agent, rule, role):
    await rule()
    link = await agent.asks(arguments=SECRET)
    other = world.add_user("other", role=role, groups=["finance"])

    page = await other.open(link)
    assert (page.status, page.attribute("next", "href").partition("?")[0]) == (403, "/logout")
    assert "delete_note" not in page.text + (await other.get("/account")).text
    for decision in ("allow", "deny"):
        assert (await post_as(other, link, decision)).status == 403
    assert await agent.asks(arguments=SECRET) == link
    if role != "user":
        console = await other.get("/admin/approvals?q=ALIC")
        assert "delete_note" in console.text
        assert "SECRET" not in console.text


async def test_a_decision_needs_our_own_form(agent, alice, asked):
    page = await alice.open(asked)
    action = asked[-24:]

    assert (await alice.submit(page, action, decision="allow", csrf="x")).status == 403
    assert (await alice.submit(page, action, {"origin": "https://evil.test"}, decision="allow")).status == 403
    assert (await alice.submit(page, action)).status == 400
    assert (await alice.get(f"{asked}?decision=allow")).status == 200
    assert await agent.asks() == asked


@pytest.mark.parametrize(("first", "second"), [("allow", "deny"), ("deny", "allow")])
async def test_a_no_wins_until_the_call_has_run(agent, alice, asked, first, second):
    old_page = await alice.open(asked)
    await decide(alice, asked, first)
    await alice.submit(old_page, asked[-24:], decision=second)

    assert not await agent.runs()


async def test_an_old_page_cannot_allow_a_call_again(agent, alice, asked):
    old_page = await alice.open(asked)
    await decide(alice, asked)
    assert await agent.runs()
    await alice.submit(old_page, asked[-24:], decision="allow")

    assert not await agent.runs()


async def test_a_link_with_punctuation_after_it_works_and_the_account_page_has_it(world, alice, asked):
    assert "Allow this call?" in (await world.person("alice").open(f"{asked}).")).text
    assert asked.removeprefix(world.issuer) in [found.get("href") for _, found in (await alice.get("/account")).tags]
    assert "This link is not whole" in (await alice.get(asked[:-1])).text


async def test_with_an_approver_group_another_member_decides(cli, client, agent, alice, fran, rule):
    cli("user", "join", "alice", "finance")
    await rule(approver_groups=["finance"])
    said = await agent.says(arguments=SECRET)
    link = await agent.asks(arguments=SECRET)
    assert "pass this link on to an approver" in said

    own = await alice.open(link)
    assert "Send this link to a member of finance" in own.text
    assert "SECRET" not in own.text
    assert (await post_as(alice, link)).status == 403
    assert not await agent.runs(arguments=SECRET)

    assert "delete_note" in (await fran.open("/account")).text
    assert "DE89-SECRET" in (await fran.get(link)).text
    assert "SECRET" not in (await decide(fran, link)).text
    assert await agent.runs(arguments=SECRET)


async def test_the_conditions_of_every_matching_rule_apply(world, agent, fran, rule):
    await rule("*")
    await rule("delete_*", approver_groups=["finance", "audit"])
    await rule("class:destructive", approver_groups=["managers"])
    await rule(passkey=True)
    await rule(verdict="allow")
    link = await agent.asks()
    both = world.add_user("bo", groups=["audit", "managers"])

    assert (await fran.open(link)).status == 403
    assert "delete_note" not in (await fran.get("/account")).text
    assert "needs a passkey, and you have none" in (await both.open(link)).text
    assert (await post_as(both, link)).status == 400
    assert not await agent.runs()
    key = SoftwarePasskey()
    await key.register(both)
    await decide(both, link, credential=key.answer(await both.get(link)))
    assert await agent.runs()


@pytest.mark.parametrize("command", [("leave", "fran", "finance"), ("disable", "fran"), ("remove", "fran")])
async def test_an_approver_who_loses_the_right_takes_their_yes_along(cli, agent, fran, rule, command):
    await rule(approver_groups=["finance"])
    link = await agent.asks()
    await decide(fran, link)
    cli("user", *command)

    assert await agent.asks() != link


async def test_a_no_outlasts_whoever_gave_it(cli, agent, fran, rule):
    await rule(approver_groups=["finance"])
    await decide(fran, await agent.asks(), "deny")
    cli("user", "remove", "fran")

    assert "That is final" in await agent.says()


async def test_a_callers_second_account_cannot_approve(world, client):
    shop = Shop(world)
    add_rule(world, "delete_note", "ask", url=shop.resource, approver_groups=["finance"])
    fran = world.add_user("fran", groups=["finance"], email="fran@corp.test")
    token = (await shop.connect(world.person("fran"), client, email="Fran@corp.test"))["access_token"]
    link = await Agent(ToolServer(world, resource=shop.resource, secret=shop.resource_secret), token).asks()

    assert (await fran.open(link)).status == 403
    assert (await world.add_user("fred", groups=["finance"]).open(link)).status == 200


async def test_a_machines_call_needs_an_approver_group(world, agent, fran, rule):
    robot = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    token = (await robot.post("/token", grant_type="client_credentials")).json()["access_token"]
    machine = Agent(agent.server, token)
    await rule()
    assert "An admin must name an approver group" in await machine.says()
    assert world.rows(Approval) == []

    await rule(approver_groups=["finance"])
    link = await machine.asks()
    assert f"Wiki added by your admin Acting for the machine {robot.id}" in (await fran.open(link)).text
    await decide(fran, link)
    assert await machine.runs()


async def test_a_yes_needs_the_passkey_and_a_no_does_not(cli, agent, alice, passkey, rule):
    await rule(passkey=True)
    link = await agent.asks()
    other = await agent.asks(arguments={"id": 8})

    assert "needs a passkey" in (await decide(alice, link)).text
    unverified = passkey.answer(await alice.get(link), verified=False)
    assert (await decide(alice, link, credential=unverified)).status == 400
    assert not await agent.runs()
    await decide(alice, link, credential=passkey.answer(await alice.get(link)))
    assert await agent.runs()
    assert "The call is denied" in (await decide(alice, other, "deny")).text
    await agent.server.settle()
    assert cli("call", "list", "--outcome", "ok", "--json")[0]["decided_with"] == "passkey"


async def test_a_passkeys_challenge_is_bound_to_the_call(agent, alice, passkey, rule):
    await rule(passkey=True)
    link = await agent.asks()
    harmless = await agent.asks(arguments={"id": 8})

    assert (await decide(alice, link, credential=passkey.answer(await alice.get(harmless)))).status == 400
    assert not await agent.runs()


async def test_another_users_passkey_does_not_count(agent, alice, passkey, fran, rule):
    await rule(passkey=True)
    link = await agent.asks()
    frans = SoftwarePasskey()
    await frans.register(fran)

    assert "for another account" in (await decide(alice, link, credential=frans.answer(await alice.get(link)))).text
    assert not await agent.runs()


async def test_a_resource_that_demands_a_second_factor_demands_it_of_approvers(world, client, agent, alice, fran, rule):
    await Phone.enrol(alice)
    world.manage(resources.change, RESOURCE, second_factor=True)
    agent.token = (await client.connect(alice))["access_token"]
    await rule(approver_groups=["finance"])
    link = await agent.asks()

    assert "/second-factor" in (await fran.open(link)).location
    assert "/second-factor" in (await post_as(fran, link)).location
    assert not await agent.runs()
    await Phone.enrol(fran)
    await decide(fran, link)
    assert await agent.runs()
