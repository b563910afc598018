"""A yes that covers calls which are alike, for a while."""

import pytest
from sqlalchemy import update

from authsrv.server.core.db.models import User
from authsrv.server.manage.people import users
from tests.conditions.conftest import TEXT, takes
from tests.support import agents
from tests.support.approvals import Agent, decide
from tests.support.console import post
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql
PAYMENT = {"amount": 600, "to": "ann", "memo": "rent"}


@pytest.fixture
def fran(world):
    return world.add_user("fran", groups=["finance"])


@pytest.fixture
async def remembered(agent, rule, fran):
    """The id of the rule, under which fran has said yes to PAYMENT for an hour."""
    rule_id = await rule("pay", "ask", when=["amount > 500"], remember="1h", vary=["memo"], approver_groups=["finance"])
    await decide(fran, await agent.asks("pay", PAYMENT), remember="yes")
    assert await agent.runs("pay", PAYMENT)
    return rule_id


async def test_like_calls_run_and_unlike_ones_ask(agent, remembered):
    for memo in ("rent", "more rent"):
        assert await agent.runs("pay", PAYMENT | {"memo": memo})
    assert await agent.runs("pay", {"to": "ann", "amount": 600})

    for change in ({"amount": 601}, {"to": "eve"}, {"Memo": "x"}, {"extra": 1}):
        assert await agent.asks("pay", PAYMENT | change)


async def test_it_is_for_one_user_and_one_client(world, server, client, alice, remembered):
    of_another_user = await client.connect(world.add_user("bob"))
    of_another_client = await (await world.register()).connect(alice)

    for tokens in (of_another_user, of_another_client):
        assert await Agent(server, tokens["access_token"]).asks("pay", PAYMENT)


async def test_a_single_call_stays_the_default_and_the_page_says_what_may_differ(agent, rule, alice):
    await rule("pay", "ask", remember="1h", vary=["memo", "to"])
    link = await agent.asks("pay", PAYMENT)

    page = await alice.open(link)
    await decide(alice, link)

    assert page.checkboxes == {"yes": False}
    assert "like this one for 1 hour" in page.text
    assert "with any memo and to, and every other argument the same" in page.text
    assert [await agent.runs("pay", PAYMENT) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("other", [{}, {"passkey": True}])
async def test_every_rule_that_asks_must_allow_it(agent, rule, alice, other):
    await rule("pay", "ask", remember="1h", vary=["amount"])
    await rule("pay", "ask", when=["amount > 500"], **other)
    await decide(alice, await agent.asks("pay", {"amount": 5}), remember="yes")
    assert await agent.runs("pay", {"amount": 6})

    link = await agent.asks("pay", {"amount": 501})
    assert "like this one" not in (await alice.open(link)).text
    await decide(alice, link, remember="yes")
    assert [await agent.runs("pay", {"amount": 501}) for _ in range(2)] == [not other, False]


async def test_only_what_all_rules_let_vary_does_and_for_the_shortest_time(agent, rule, alice, time):
    await rule("pay", "ask", remember="10m", vary=["memo", "to"])
    await rule("p*", "ask", remember="1h", vary=["memo"])
    await decide(alice, await agent.asks("pay", PAYMENT), remember="yes")

    assert await agent.asks("pay", PAYMENT | {"to": "eve"})
    time.advance(590)
    assert await agent.runs("pay", PAYMENT | {"memo": "x"})
    time.advance(20)
    assert await agent.asks("pay", PAYMENT)


async def test_a_varied_argument_is_still_judged(agent, rule, alice):
    await rule("pay", "ask", remember="1h", vary=["amount"])
    await rule("pay", "ask", when=["amount > 500"], remember="1h", vary=["amount"])
    await rule("pay", "deny", when=["amount > 9000"])
    await decide(alice, await agent.asks("pay", {"amount": 5}), remember="yes")

    assert await agent.asks("pay", {"amount": 501})
    assert "limits its arguments" in await agent.says("pay", {"amount": 9001})


async def test_a_no_to_one_call_outlasts_a_yes_to_its_like(agent, rule, alice):
    await rule("pay", "ask", remember="1h", vary=["memo"])
    await decide(alice, await agent.asks("pay", PAYMENT | {"memo": "no"}), "deny", remember="yes")
    await decide(alice, await agent.asks("pay", PAYMENT), remember="yes")

    assert "denied" in await agent.says("pay", PAYMENT | {"memo": "no"})


@pytest.mark.parametrize("who", ["alice", "fran"])
async def test_the_caller_and_the_approver_see_it_and_can_end_it_and_nobody_else(world, agent, remembered, who):
    person = world.person(who)
    page = await person.open("/account")
    _, fields = page.form("/end-approval")
    stranger = world.add_user("sam", groups=["finance"])
    own_page = await stranger.open("/account")
    assert not own_page.has_form("/end-approval")
    csrf = next(sent["csrf"] for _, sent in own_page.forms if "csrf" in sent)
    await stranger.submit(page, "/end-approval", csrf=csrf, id=fields["id"])
    assert await agent.runs("pay", PAYMENT)

    await person.submit(page, "/end-approval")

    assert "with any memo" in page.text
    assert await agent.asks("pay", PAYMENT)


async def test_a_changed_rule_voids_it_for_good(agent, remembered, api, server):
    await post(api, "tool-rules/set", id=remembered, vary=["memo", "to"])
    await post(api, "tool-rules/set", id=remembered, vary=["memo"])
    await server.settle()

    assert await agent.asks("pay", PAYMENT)


async def test_a_changed_tool_voids_it(agent, remembered, server):
    server.offer(takes("pay", amount={"type": "number"}, to=TEXT, memo=TEXT, currency=TEXT))
    await server.listed(agent.token)
    await server.settle()

    assert await agent.asks("pay", PAYMENT)


async def test_it_ends_for_good_when_its_approver_may_no_longer_decide(world, agent, remembered):
    world.manage(users.leave, "fran", ["finance"])
    assert await agent.asks("pay", PAYMENT)

    world.manage(users.join, "fran", ["finance"])
    assert await agent.asks("pay", PAYMENT | {"memo": "other"})


async def test_revoking_the_app_ends_it(server, client, alice, remembered):
    await alice.submit(await alice.open("/account"), "/revoke")

    assert await Agent(server, (await client.connect(alice))["access_token"]).asks("pay", PAYMENT)


async def test_a_call_of_several_steps_goes_on_under_it_until_it_is_ended(server, agent, rule, alice):
    await rule("pay", "ask", remember="1h")
    agent.capabilities = {}
    await decide(alice, await agent.asks("pay", PAYMENT), remember="yes")
    server.answer = {"result": {"resultType": "input_required", "requestState": "theirs"}}
    state = (await agent.send("pay", PAYMENT))["result"]["requestState"]

    assert await agent.runs("pay", PAYMENT, requestState=state)
    await alice.submit(await alice.open("/account"), "/end-approval")
    assert not await agent.runs("pay", PAYMENT, requestState=state)


@pytest.mark.parametrize(
    "commands",
    [
        ["user disable fran", "user enable fran"],
        ["user leave fran finance", "user join fran finance"],
        ["user recover fran --revoke"],
    ],
    ids=lambda commands: commands[0],
)
async def test_a_yes_ends_with_its_approvers_right_even_if_no_call_comes_meanwhile(cli, agent, remembered, commands):
    for command in commands:
        cli(*command.split())

    assert await agent.asks("pay", PAYMENT)


async def test_a_machines_yes_outlasts_its_tokens_and_ends_when_its_grants_are_revoked(
    world, cli, agent, rule, fran, time
):
    await rule("pay", "ask", remember="7d", approver_groups=["finance"])
    robot = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])

    async def with_new_token():
        return Agent(agent.server, (await robot.post("/token", grant_type="client_credentials")).json()["access_token"])

    await decide(fran, await (await with_new_token()).asks("pay", PAYMENT), remember="yes")
    for _ in range(2):
        time.advance(4 * 3600)
        assert await (await with_new_token()).runs("pay", PAYMENT)
    time.advance(4 * 3600)
    cli("grant", "revoke", "--client", robot.id)

    assert await (await with_new_token()).asks("pay", PAYMENT)


async def test_a_no_stands_against_a_later_step_of_a_like_call(server, agent, rule, alice):
    await rule("pay", "ask", remember="1h", vary=["to"])
    agent.capabilities = {}
    await decide(alice, await agent.asks("pay", PAYMENT | {"to": "eve"}), "deny")
    await decide(alice, await agent.asks("pay", PAYMENT), remember="yes")
    server.answer = {"result": {"resultType": "input_required", "requestState": "theirs"}}
    state = (await agent.send("pay", PAYMENT))["result"]["requestState"]

    assert not await agent.runs("pay", PAYMENT | {"to": "eve"}, requestState=state)
    assert await agent.runs("pay", PAYMENT, requestState=state)


async def test_a_yes_holds_under_a_rule_that_apply_has_replaced_by_its_like(cli, agent, rule, alice, tmp_path):
    await rule("pay", "ask", remember="1h", per_day=100)
    link = await agent.asks("pay", PAYMENT)
    (tmp_path / "all.toml").write_text(cli("export").replace("per_day = 100", "per_day = 200"))
    cli("apply", tmp_path / "all.toml", "--prune")
    await agent.server.settle()

    await decide(alice, link, remember="yes")

    assert await agent.runs("pay", PAYMENT)


async def test_revoking_what_a_token_was_exchanged_from_ends_its_yes_after_it_has_expired(
    world, cli, server, rule, fran, time
):
    secret = world.add_resource(agents.FRONT, {"ask": ""}, ["ask"], exchanges={RESOURCE: ["notes:read"]})
    await rule("pay", "ask", remember="7d", approver_groups=["finance"])
    robot = world.add_client(grants=["client_credentials"], resources=[agents.FRONT], scopes=["ask"])

    async def with_new_token():
        issued = await robot.post("/token", grant_type="client_credentials", resource=agents.FRONT)
        exchanged = await agents.exchange(world, secret, issued.json()["access_token"])
        return Agent(server, exchanged.json()["access_token"])

    await decide(fran, await (await with_new_token()).asks("pay", PAYMENT), remember="yes")
    time.advance(4 * 3600)
    assert await (await with_new_token()).runs("pay", PAYMENT)
    cli("grant", "revoke", "--resource", agents.FRONT)

    assert await (await with_new_token()).asks("pay", PAYMENT)


async def test_the_approver_is_also_judged_at_each_call(world, agent, remembered):
    """A yes may be committed just after the change that would have voided it has looked for it."""
    with world.instance.database.transaction() as db:
        db.execute(update(User).where(User.name == "fran").values(disabled=True))

    assert await agent.asks("pay", PAYMENT)
