"""What the lists and the link say of a call once it no longer waits, and how an approver learns of one."""

import pytest
from sqlalchemy import update

from authsrv.server.core.db.models import Approval, AuditEntry, Resource
from authsrv.server.jobs import schedule, sweep
from authsrv.server.tools import approvals
from tests.support.approvals import decide
from tests.support.tools import add_rule
from tests.support.world import DAY


@pytest.mark.sql
@pytest.mark.parametrize(
    ("decision", "outcome", "in_own_list", "at_link"),
    [
        ("deny", "denied", "denied", "The call is denied"),
        (None, "expired", "approval expired", "nobody decided it in time"),
        ("allow", "expired", "approval expired", "the app did not repeat it in time"),
    ],
)
async def test_a_call_that_is_not_retried(
    world, api, root, server, alice, asked, time, decision, outcome, in_own_list, at_link
):
    await server.settle()
    assert (await api.get("/calls")).json()["items"][0]["approval_outcome"] == "waiting"
    if decision:
        await decide(alice, asked, decision)

    time.advance(DAY)
    assert at_link in (await alice.open(asked)).text
    await schedule.expire_approvals(world.instance, world.job_clock)
    await world.instance.database.write(sweep.sweep, time.time())

    assert at_link in (await alice.open(asked)).text
    assert (await api.get("/calls")).json()["items"][0]["approval_outcome"] == outcome
    assert f"{outcome} it asked for an approval" in (await root.open("/admin/calls")).text
    assert in_own_list in (await alice.open("/account/calls")).text
    expiries = [entry.details["why"] for entry in world.rows(AuditEntry) if entry.action == "approval.expire"]
    assert expiries == ([at_link] if outcome == "expired" else [])


async def test_an_approval_that_has_expired_lets_nothing_through_while_its_row_is_kept(
    agent, alice, client, asked, time
):
    await decide(alice, asked)
    time.advance(approvals.USE_WITHIN + 1)
    agent.token = (await client.connect(alice))["access_token"]

    assert not await agent.runs()


@pytest.mark.parametrize("remember", ["", "yes"])
async def test_a_second_approvers_no_overrules_a_yes(world, agent, rule, fran, remember):
    await rule(approver_groups=["finance"], remember="1h")
    link = await agent.asks()
    other = world.add_user("fred", groups=["finance"])
    old_page = await other.open(link)
    await decide(fran, link, remember=remember)

    answer = await other.submit(old_page, link[-24:], decision="deny")

    said = (await other.get(answer.location)).text
    assert "The call is denied" in said
    assert ("calls that it let through have run" in said) == bool(remember)
    assert "denied" in await agent.says()
    assert world.rows(AuditEntry)[-1].details["overrules"] == "fran"


async def test_a_no_after_the_call_has_run_is_told_so(world, agent, rule, fran):
    await rule(approver_groups=["finance"])
    link = await agent.asks()
    other = world.add_user("fred", groups=["finance"])
    old_page = await other.open(link)
    await decide(fran, link)
    assert await agent.runs()

    answer = await other.submit(old_page, link[-24:], decision="deny")

    assert "Your no came too late" in (await other.get(answer.location)).text


async def test_only_an_approver_can_withdraw_a_yes(agent, rule, alice, fran):
    await rule(approver_groups=["finance"])
    link = await agent.asks()
    allowed = await decide(fran, link)
    assert "Deny it after all" in allowed.text
    assert "Deny it after all" not in (await alice.open(link)).text

    csrf = (await alice.open("/account")).form("/revoke")[1]["csrf"]
    forged = await alice.http.post(link, data={"csrf": csrf, "decision": "deny"})

    assert forged.status_code == 403
    assert await agent.runs()


async def test_an_approver_sees_a_count_wherever_they_land(world, agent, rule, root):
    await rule(approver_groups=["finance"])
    boss = world.add_user("boss", role="admin", groups=["finance"])
    for number in range(3):
        await agent.asks(arguments={"id": number})

    for path in ("/admin", "/admin/users", "/servers", "/account"):
        assert "3 to approve" in (await boss.open(path)).text, path
        assert "to approve" not in (await root.open(path)).text.replace("to approve it", ""), path
    assert "3 calls waiting for your approval" in (await boss.open("/admin")).text


async def test_calls_that_differ_only_at_the_end_of_one_argument_can_be_told_apart(agent, rule, alice, fran):
    await rule(approver_groups=["finance"])
    same = {"a": 1, "b": 2, "c": 3}
    for name in ("first", "second"):
        await agent.asks(arguments=same | {"path": f"/{'long/' * 40}{name}.txt"})

    listed = (await fran.open("/account")).text

    assert "long/first.txt" in listed
    assert "long/second.txt" in listed
    assert "first.txt" not in (await alice.open("/account")).text


async def test_the_list_shows_no_argument_that_the_calls_own_page_would_withhold(world, agent, rule, fran):
    await rule(approver_groups=["finance"])
    await agent.asks(arguments={"path": "secret.txt"})
    world.manage(lambda op: op.db.execute(update(Resource).values(second_factor=True)))

    listed = (await fran.open("/account")).text

    assert "delete_note" in listed
    assert "secret.txt" not in listed


async def outcomes(api, server):
    await server.settle()
    return [call["approval_outcome"] for call in (await api.get("/calls?outcome=waiting")).json()["items"]]


@pytest.mark.sql
async def test_a_waiting_call_that_runs_under_a_remembered_yes_waits_no_longer(api, server, agent, rule, alice, time):
    await rule(remember="1h", vary=["id"])
    first, second, third = [await agent.asks(arguments={"id": number}) for number in (1, 2, 3)]
    old_page = await alice.open(second)
    await decide(alice, first, remember="yes")
    assert await agent.runs(arguments={"id": 2})
    assert await agent.runs(arguments={"id": 3})

    answer = await alice.submit(old_page, second[-24:], decision="deny")

    assert "Your no came too late" in (await alice.get(answer.location)).text
    time.advance(approvals.USER_DECIDES_WITHIN + 1)
    assert "It ran under a yes that lasts" in (await alice.get(third)).text
    assert await outcomes(api, server) == ["allowed"] * 3


async def test_calls_under_a_remembered_yes_stay_allowed_when_it_ends(world, api, server, agent, rule, alice):
    await rule(remember="1h", vary=["id"])
    await decide(alice, await agent.asks(), remember="yes")
    assert await agent.runs()

    add_rule(world, "delete_note", "deny")

    assert [approval.state for approval in world.rows(Approval)] == ["void"]
    assert await outcomes(api, server) == ["allowed"]
