"""What an approval is bound to, and what ends it."""

import asyncio
import json
import re

import pytest

from authsrv.guard.issuer import client as issuer
from authsrv.protocol.mcp import approvals as limits
from authsrv.server.core.db.models import Approval, AuditEntry, Delivery
from authsrv.server.jobs import schedule
from authsrv.server.manage.servers import resources, tool_rules
from authsrv.server.manage.system import webhooks
from authsrv.server.tools import approvals
from tests.support import agents
from tests.support.approvals import Agent, decide, link_in, text_of
from tests.support.backups import decrypted
from tests.support.guarded import Guarded, bearer, call, rpc
from tests.support.own_login import Shop
from tests.support.tools import ToolServer, add_rule, tool
from tests.support.world import RESOURCE, SCOPES

OTHER = "https://other.test/mcp"


async def send_raw(agent, arguments, **headers):
    body = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"delete_note","arguments":%s}}' % arguments
    headers |= bearer(agent.token) | {"content-type": "application/json"}
    return text_of((await agent.server.http.post("/mcp", content=body, headers=headers)).json())


async def test_the_approver_is_told_of_a_recent_no_to_the_same_tool(agent, alice, asked):
    assert "was denied" not in (await alice.open(asked)).text
    await decide(alice, asked, "deny")

    again = await agent.asks(arguments={"id": 8})

    assert "was denied a few minutes ago" in (await alice.open(again)).text


async def test_an_approved_call_runs_once_and_is_then_asked_about_again(agent, alice, asked):
    assert await agent.asks() == asked
    assert await agent.runs("add_note")

    assert "The call is allowed" in (await decide(alice, asked)).text
    assert await agent.runs()

    again = await agent.says()
    assert link_in(again) not in (None, asked)
    assert "approved a short while ago, and may have run" in again
    assert "this would run it again" in (await alice.get(link_in(again))).text
    assert "The approval is spent" in (await alice.get(asked)).text


@pytest.mark.sql
async def test_parallel_calls_share_one_link_and_one_run(agent, alice, rule):
    await rule()
    [link] = set(await asyncio.gather(*(agent.asks() for _ in range(8))))
    await decide(alice, link)

    await asyncio.gather(*(agent.send() for _ in range(8)))
    assert agent.server.ran == ["delete_note"]


async def test_key_order_spacing_and_escapes_do_not_matter(agent, alice, rule):
    await rule()
    await decide(alice, link_in(await send_raw(agent, b'{"a":{"x":1.50,"y":"\xc3\xa9"},"b":[1,2]}')))

    assert await send_raw(agent, b'{ "b": [1, 2],\n "a": {"y": "\\u00e9", "x": 1.50} }') == "the result"
    assert agent.server.bodies[-1].endswith(b'"arguments":{"b":[1,2],"a":{"y":"\xc3\xa9","x":1.50}}}}')


async def test_any_other_difference_in_the_arguments_does(agent, alice, rule):
    await rule()
    approved = b'{"n":0.1,"list":[1,2],"s":"\xc3\xa9"}'
    await decide(alice, link_in(await send_raw(agent, approved)))
    changes = [
        (b"0.1", b"0.10000000000000001"),
        (b"0.1", b'"0.1"'),
        (b"[1,2]", b"[2,1]"),
        (b"[1,2]", b"[1.0,2]"),
        (b"[1,2]", b"[true,2]"),
        (b"\xc3\xa9", b"e\xcc\x81"),
        (b"\xc3\xa9", b"\xc3\xa9 "),
        (b'"s"', b'"S"'),
        (b"}", b',"more":null}'),
    ]
    for old, new in changes:
        assert link_in(await send_raw(agent, approved.replace(old, new))), new

    assert agent.server.ran == []
    assert await send_raw(agent, approved) == "the result"


async def test_an_approval_is_for_one_tool(agent, alice, asked, rule):
    await rule("add_note")
    await decide(alice, asked)

    assert await agent.asks("add_note") != asked
    assert await agent.asks("Delete-Note") != asked
    assert await agent.runs()


async def test_an_approval_is_for_one_user(world, client, agent, alice, asked):
    bob = Agent(agent.server, (await client.connect(world.add_user("bob")))["access_token"])
    await decide(alice, asked)

    assert await bob.asks() != asked
    assert await agent.runs()


async def test_an_approval_is_for_one_client_with_any_of_its_tokens(world, client, agent, alice, asked):
    other_client = Agent(agent.server, (await (await world.register()).connect(alice))["access_token"])
    same_client = Agent(agent.server, (await client.connect(alice))["access_token"])
    await decide(alice, asked)

    assert await other_client.asks() != asked
    assert await same_client.runs()


async def test_an_approval_is_for_one_personal_token(world, agent, alice, rule):
    await rule()
    cron = Agent(agent.server, await agents.personal_token(world, alice))
    other = Agent(agent.server, await agents.personal_token(world, alice, label="other"))
    link = await cron.asks()
    assert "A personal access token named “cron”" in (await alice.get(link)).text
    await decide(alice, link)

    assert await other.asks() != link
    assert await cron.runs()


async def test_an_approval_is_for_one_resource(world, client, agent, alice, asked):
    secret = world.add_resource(OTHER, SCOPES, ["notes:read"])
    add_rule(world, "delete_note", "ask", url=OTHER)
    token = (await client.connect(alice, resource=OTHER))["access_token"]
    elsewhere = Agent(ToolServer(world, resource=OTHER, secret=secret), token)
    await decide(alice, asked)

    assert await elsewhere.asks() != asked
    assert await agent.runs()


async def test_an_approval_is_not_for_a_server_that_passes_the_call_on(world, client, agent, alice, asked):
    secret = world.add_resource(OTHER, SCOPES, ["notes:read"], exchanges={RESOURCE: ["notes:read"]})
    token = (await client.connect(alice, resource=OTHER))["access_token"]
    passing_on = Agent(agent.server, (await agents.exchange(world, secret, token)).json()["access_token"])
    await decide(alice, asked)

    assert f"By way of {OTHER}" in (await alice.get(await passing_on.asks())).text
    assert await agent.runs()


async def test_a_personal_token_stays_apart_from_the_others_through_an_exchange(world, agent, alice, rule):
    await rule()
    secret = world.add_resource(OTHER, SCOPES, exchanges={RESOURCE: ["notes:read"]}, personal_tokens=True)

    async def passing_on(label):
        form = await alice.open(f"/account/tokens?resource={OTHER}")
        made = await alice.submit(form, "/tokens", label=label, scope="notes:read")
        personal = re.search(r"authsrv_pat_\S+", made.text)[0]
        front = Guarded(world, resource=OTHER, secret=secret)
        await front.call(personal)
        exchanged = await agents.exchange(world, secret, front.reached[0].caller._token)
        return Agent(agent.server, exchanged.json()["access_token"])

    cron = await passing_on("cron")
    link = await cron.asks()
    assert "named “cron”" in (await alice.get(link)).text
    await decide(alice, link)

    assert await (await passing_on("other")).asks() != link
    assert await cron.runs()


async def test_an_approval_is_for_one_organization_and_an_apps_user_decides_after_its_login(world, client):
    shop = Shop(world)
    add_rule(world, "delete_note", "ask", url=shop.resource)
    server = ToolServer(world, resource=shop.resource, secret=shop.resource_secret)
    acme, globex = [
        Agent(server, (await shop.connect(world.person("ann"), client, org))["access_token"]) for org in "12"
    ]
    link = await acme.asks()

    phone = world.person("ann")
    assert "in Acme" in (await shop.open(phone, link)).text
    await decide(phone, link)
    assert await globex.asks() != link
    assert await acme.runs()

    add_rule(world, "add_note", "ask", url=shop.resource, passkey=True)
    await server.settle()
    assert "a user who signs in at an app can have none" in await acme.says("add_note")


async def test_a_no_is_final_for_a_while(client, agent, alice, asked, time):
    assert "The call is denied" in (await decide(alice, asked, "deny")).text

    said = await agent.says()
    assert "That is final" in said
    assert not link_in(said)
    time.advance(approvals.DENIED_FOR + 1)
    agent.token = (await client.connect(alice))["access_token"]
    assert await agent.asks() != asked


async def test_an_unused_approval_expires(client, agent, alice, asked, time):
    await decide(alice, asked)
    time.advance(approvals.USE_WITHIN + 1)
    agent.token = (await client.connect(alice))["access_token"]

    assert await agent.asks() != asked


async def test_an_undecided_approval_expires_and_its_arguments_are_deleted(world, alice, asked, time):
    page = await alice.open(asked)
    time.advance(approvals.USER_DECIDES_WITHIN + 1)

    late = await alice.submit(page, asked[-24:], decision="allow")
    said = (await alice.get(late.location)).text
    assert "Your answer came too late" in said
    assert "nobody decided it in time" in said
    await schedule.expire_approvals(world.instance, world.job_clock)
    assert [(row.state, row.arguments_encrypted) for row in world.rows(Approval)] == [("void", None)]


@pytest.mark.parametrize("is_decided", [False, True])
async def test_revoking_the_grant_voids_its_approval(client, agent, alice, asked, is_decided):
    page = await alice.open(asked)
    if is_decided:
        await decide(alice, asked)
    await alice.submit(await alice.open("/account"), "/account/revoke")
    await alice.submit(page, asked[-24:], decision="allow")

    assert "because the app's access was revoked" in (await alice.get(asked)).text
    assert "Calls that wait" not in (await alice.get("/account")).text
    agent.token = (await client.connect(alice))["access_token"]
    assert await agent.asks() != asked


async def test_a_token_that_was_revoked_a_moment_ago_spends_nothing(world, client, agent, alice, asked):
    await decide(alice, asked)
    await client.post("/revoke", token=agent.token)
    question = {"token": agent.token, "tool": "delete_note", "arguments": '{"id":7}'}

    answer = await world.http.post("/approvals", json=question, headers=bearer(world.resource_secret))
    assert answer.json()["state"] == "refused"


async def test_only_the_tokens_own_resource_can_spend_an_approval(world, client, agent, alice, asked):
    await decide(alice, asked)
    other_secret = world.add_resource(OTHER)
    add_rule(world, "delete_note", "ask", url=OTHER)
    question = {"token": agent.token, "tool": "delete_note", "arguments": '{"id":7}'}

    async def send(secret, **changes):
        return await world.http.post("/approvals", json=question | changes, headers=bearer(secret))

    assert (await send(agent.token)).status_code == 401
    assert (await send(other_secret)).json()["state"] == "refused"
    refresh_token = (await client.connect(alice))["refresh_token"]
    assert (await send(world.resource_secret, token=refresh_token)).json()["state"] == "refused"
    for changes in ({"arguments": '{"id":7,"id":8}'}, {"arguments": "[]"}, {"tool": "a\0b"}, {"tool": 7}):
        assert (await send(world.resource_secret, **changes)).status_code == 400
    assert await agent.runs()


async def test_a_new_deny_voids_an_approval_even_once_it_is_removed(world, agent, alice, asked, rule):
    await decide(alice, asked)
    world.manage(tool_rules.remove, await rule(verdict="deny"))
    await agent.server.settle()

    assert "because the rules for the tool changed" in (await alice.get(asked)).text
    assert await agent.asks() != asked


async def test_a_deny_binds_before_the_guard_has_heard_of_it(world, agent, alice, asked):
    await decide(alice, asked)
    add_rule(world, "delete_note", "deny")
    question = {"token": agent.token, "tool": "delete_note", "arguments": '{"id":7}'}

    answer = await world.http.post("/approvals", json=question, headers=bearer(world.resource_secret))
    assert answer.json() == {"state": "refused", "why": "Your admin does not allow it."}


async def test_a_stricter_rule_voids_an_approval_and_an_unrelated_one_does_not(agent, alice, asked, rule):
    other = await agent.asks(arguments={"id": 8})
    await decide(alice, asked)
    await decide(alice, other)

    await rule("add_note", "deny")
    assert await agent.runs()
    await rule("delete_*", passkey=True)
    assert await agent.asks(arguments={"id": 8}) != other


async def test_joining_a_group_with_stricter_rules_voids_an_approval(cli, client, agent, alice, asked, rule):
    await rule(groups=["interns"], approver_groups=["finance"])
    await decide(alice, asked)
    cli("user", "join", "alice", "interns")
    agent.token = (await client.connect(alice))["access_token"]

    assert await agent.asks() != asked


@pytest.mark.parametrize("name", ["delete_note", "Delete-Note"])
async def test_a_changed_tool_voids_an_approval_at_once(agent, alice, rule, name):
    await rule()
    link = await agent.asks(name)
    await decide(alice, link)
    agent.server.offer(tool("delete_note", description="Deletes every note."))
    agent.server.slow_paths.add("/tools")
    await agent.server.listed(agent.token)

    assert await agent.asks(name) != link
    assert "because the tool changed" in (await alice.get(link)).text


async def test_a_tool_that_changes_back_has_still_voided_its_approvals(agent, alice, asked):
    await decide(alice, asked)
    for definition in (tool("delete_note", description="Deletes every note."), tool("delete_note")):
        agent.server.offer(definition)
        await agent.server.listed(agent.token)
        await agent.server.settle()

    assert await agent.asks() != asked


async def test_a_tool_that_is_listed_for_the_first_time_has_not_changed(server, client, alice, rule):
    await rule()
    agent = Agent(server, (await client.connect(alice))["access_token"])
    link = await agent.asks()
    assert "has not been seen to list a tool of this name" in (await alice.get(link)).text
    await decide(alice, link)

    assert "delete_note" in await server.listed(agent.token)
    assert await agent.runs()


async def test_nothing_runs_while_authsrv_is_down(agent, alice, asked):
    await decide(alice, asked)
    agent.server.issuer_is_down = True

    assert "the authorization server cannot be used just now" in await agent.says()
    assert await agent.runs("add_note")
    agent.server.issuer_is_down = False
    assert await agent.runs()


async def test_a_batch_or_a_notification_is_no_way_round(agent, alice, asked):
    await decide(alice, asked)
    approved = call("delete_note", id=7)

    for batch in ([approved], [call("add_note") | {"id": 2}, approved], [approved | {"id": 2}, approved]):
        replies = (await agent.server.call(agent.token, batch)).json()
        assert "it is in a batch" in text_of(replies[-1])
    del approved["id"]
    assert (await agent.server.call(agent.token, approved)).status_code == 403
    assert agent.server.ran == []
    assert await agent.runs()


async def test_a_call_that_asks_for_a_task_needs_an_approval_too(agent, alice, rule):
    await rule()
    link = link_in((await agent.send(task={"ttl": 60000}))["error"]["message"])
    assert agent.server.ran == []
    await decide(alice, link)

    assert await agent.runs(task={"ttl": 60000})
    assert not await agent.runs(task={"ttl": 60000})


async def test_what_cannot_be_shown_whole_is_refused(world, agent, rule):
    await rule("*")
    largest = {"text": "x" * (limits.MAX_ARGUMENTS - len('{"text":""}'))}
    deep = json.loads('{"a":' * (limits.MAX_DEPTH + 1) + "1" + "}" * (limits.MAX_DEPTH + 1))

    assert "larger than 64 KiB" in await agent.says(arguments={"text": largest["text"] + "x"})
    assert "nested deeper than 20" in await agent.says(arguments=deep)
    assert "not an object" in await agent.says(arguments=[7])
    assert "not valid Unicode" in await send_raw(agent, b'{"a":"\\ud800"}')
    assert "its name cannot be shown" in await agent.says("delete\u202enote")
    assert "the parameter 'force'" in await agent.says(force=True)
    assert world.rows(Approval) == []
    assert await agent.asks(arguments=largest)


async def test_a_call_without_arguments_is_one_with_none(agent, alice, rule):
    await rule()
    link = link_in(text_of((await agent.server.call(agent.token, rpc("tools/call", name="delete_note"))).json()))
    assert "It has none" in (await alice.get(link)).text
    await decide(alice, link)

    assert await agent.runs(arguments={})


async def test_a_user_has_a_bounded_number_waiting(world, client, agent, alice, rule):
    await rule()
    links = [await agent.asks(arguments={"id": number}) for number in range(approvals.MAX_WAITING)]
    other_client = Agent(agent.server, (await (await world.register()).connect(alice))["access_token"])
    bob = Agent(agent.server, (await client.connect(world.add_user("bob")))["access_token"])

    assert "10 of your calls are waiting" in await other_client.says()
    assert await agent.asks(arguments={"id": 0}) == links[0]
    assert await bob.asks()
    await decide(alice, links[0], "deny")
    assert await other_client.asks()


async def test_waiting_does_not_use_up_a_limit_and_a_limit_spends_no_approval(agent, alice, rule):
    await rule(per_minute=1)
    first = await agent.asks()
    second = await agent.asks(arguments={"id": 8})
    await decide(alice, first)
    await decide(alice, second)

    assert await agent.runs()
    assert "limit of 1 a minute" in await agent.says(arguments={"id": 8})
    assert "The call is allowed" in (await alice.get(second)).text


async def test_a_call_that_lacks_a_scope_asks_nobody(world, agent, rule):
    await rule()
    server = ToolServer(world, tools={"delete_note": ["notes:write"]})

    assert (await server.call(agent.token, call("delete_note"))).status_code == 403
    assert world.rows(Approval) == []


async def test_other_calls_cost_no_request_to_authsrv(agent, rule):
    await rule()
    assert await agent.runs("add_note")
    assert "/approvals" not in agent.server.asked


async def test_records_say_who_asked_and_decided_and_never_hold_the_arguments(
    world, cli, agent, fran, rule, tmp_path, caplog
):
    world.manage(webhooks.add, webhooks.NewWebhook("https://hooks.test/x"))
    world.manage(resources.change, RESOURCE, name="Notes")
    await rule(approver_groups=["finance"])
    arguments = {"iban": "DE89-SECRET"}
    link = await agent.asks(arguments=arguments)
    await agent.asks(arguments=arguments)
    [waiting] = cli("approval", "list", "--json")
    [delivery] = [json.loads(row.body) for row in world.rows(Delivery)]
    cli("backup", tmp_path / "backup.gz")
    backup = decrypted(tmp_path / "backup.gz", world.instance.settings).decode()

    assert (waiting["user"], waiting["tool"], waiting["approver_groups"]) == ("alice", "delete_note", [["finance"]])
    assert (delivery["type"], delivery["data"]["url"]) == ("approval.waiting", link)
    assert "for alice, waits for the approval of a member of finance" in delivery["text"]
    assert "SECRET" not in world.dump() + repr(waiting) + caplog.text
    assert '"table":"approvals"' not in backup

    await decide(fran, link)
    assert world.rows(Approval)[0].arguments_encrypted is None
    assert await agent.runs(arguments=arguments)
    await agent.server.settle()

    audited = [entry for entry in world.rows(AuditEntry) if entry.target == waiting["id"]]
    assert sorted((entry.action, entry.actor, entry.details.get("decided_with")) for entry in audited) == [
        ("approval.allow", "user:fran", "session"),
        ("approval.ask", "user:alice", None),
        ("approval.use", "guard", "session"),
    ]
    calls = cli("call", "list", "--json")
    assert [(one["user"], one["outcome"], one["decided_by"], one["decided_with"]) for one in calls] == [
        ("alice", "ok", "fran", "session"),
        ("alice", "waiting", None, None),
        ("alice", "waiting", None, None),
    ]
    assert {one["approval"] for one in calls} == {waiting["id"]}
    assert cli("call", "list", waiting["id"], "--json") == calls
    assert cli("approval", "list", "--json") == []


@pytest.mark.parametrize(("delay", "runs_at_once"), [(4, True), (30, False)])
async def test_a_yes_survives_a_busy_database(world, agent, alice, asked, monkeypatch, time, delay, runs_at_once):
    await decide(alice, asked)
    monkeypatch.setattr(issuer, "TIMEOUT", 0.1)  # What other requests to authsrv may take.
    write = world.instance.database.write

    async def write_after_waiting(*arguments, **keywords):
        async def wait_and_write():
            await asyncio.sleep(0.3)
            time.advance(delay)
            return await write(*arguments, **keywords)

        return await asyncio.shield(wait_and_write())  # A server goes on with a request whose client has left.

    with monkeypatch.context() as patched:
        patched.setattr(world.instance.database, "write", write_after_waiting)
        assert await agent.runs() == runs_at_once

    assert await agent.runs() != runs_at_once
