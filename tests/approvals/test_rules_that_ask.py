"""The verdict `ask` among the other rules, in the commands, and in FakeIssuer."""

import pytest
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from authsrv.guard import Guard
from authsrv.guard.testing import FakeIssuer
from tests.support.approvals import decide, link_in, text_of
from tests.support.guarded import call
from tests.support.world import ISSUER, RESOURCE


async def test_ask_beats_allow_and_deny_beats_ask(agent, rule):
    await rule("*", "allow")
    await rule("*_note")
    await rule("add_*", "deny")

    assert await agent.server.listed(agent.token) == ["read_note", "delete_note"]
    assert await agent.asks()
    assert "Your admin does not allow it" in await agent.says("add_note")


async def test_a_near_spelling_is_asked_about_under_the_real_tools_conditions(agent, alice, rule):
    await rule("class:read", approver_groups=["finance"])

    assert "Waiting for an approver" in (await alice.get(await agent.asks("READ-NOTE"))).text


async def test_under_a_default_of_deny_a_rule_that_asks_admits_only_its_own_spelling(cli, agent, rule):
    cli("tool", "default", RESOURCE, "deny")
    await rule()

    assert await agent.asks()
    assert "Your admin does not allow it" in await agent.says("Delete-Note")
    assert "Your admin does not allow it" in await agent.says("add_note")


async def test_the_default_can_be_ask(cli, agent, alice, rule):
    cli("tool", "default", RESOURCE, "ask")
    await rule("class:read", "allow")

    assert await agent.runs("read_note")
    await decide(alice, await agent.asks("add_note"))
    assert await agent.runs("add_note")


async def test_a_preview_counts_the_calls_that_a_rule_asked_about(agent, rule, alice, cli):
    rule_id = await rule()
    links = [await agent.asks(arguments={"id": number}) for number in range(3)]
    await decide(alice, links[0], "deny")
    await agent.says(arguments={"id": 0})
    await agent.server.settle()

    assert "would have allowed 4 calls by 1 user" in cli("tool", "rule", "remove", rule_id, "--dry-run")
    adding = ("tool", "rule", "add", RESOURCE, "delete_*", "--dry-run", "--verdict")
    assert "would have refused 4 calls by 1 user" in cli(*adding, "deny")
    assert "would have decided no call differently" in cli(*adding, "ask")


async def test_the_commands_add_explain_and_export_a_rule_that_asks(cli, agent, fran, tmp_path):
    assert await agent.runs()
    await agent.server.settle()
    adding = [
        "tool",
        "rule",
        "add",
        RESOURCE,
        "delete_*",
        "--verdict",
        "ask",
        "--approver-group",
        "Finance",
        "--passkey",
    ]
    assert "would have asked about 1 call by 1 user" in cli(*adding, "--dry-run")
    cli(*adding)

    tested = cli("tool", "test", RESOURCE, "delete_note", "--user", "alice", "--json")
    assert tested["verdict"] == "ask"
    assert tested["approval"] == "a member of finance, other than the caller, with a passkey"
    assert "the approvers of calls to" in cli("group", "remove", "finance", "--dry-run")
    [before] = cli("tool", "rule", "list", "--json")
    (tmp_path / "all.toml").write_text(cli("export"))
    cli("tool", "rule", "remove", before["id"])
    cli("apply", tmp_path / "all.toml")
    [after] = cli("tool", "rule", "list", "--json")
    assert (after["verdict"], after["approver_groups"], after["passkey"]) == ("ask", ["finance"], True)


@pytest.mark.parametrize("flags", [["--verdict", "allow", "--passkey"], ["--per-minute", "5", "--approver-group", "x"]])
async def test_conditions_are_refused_on_a_rule_that_does_not_ask(cli, flags):
    assert "only for a rule with the verdict ask" in cli.fails("tool", "rule", "add", RESOURCE, "*", *flags)


def test_fake_issuer_approves_and_denies():
    ran = []

    async def app(scope, receive, send):
        ran.append(1)
        result = {"resultType": "input_required", "content": [{"text": "ran"}]}
        await JSONResponse({"jsonrpc": "2.0", "id": 1, "result": result})(scope, receive, send)

    guard = Guard(app, issuer=ISSUER, resource=RESOURCE, secret="authsrv_rs_test")
    with FakeIssuer(guard) as issuer:
        issuer.add_tool_rule("delete_note", "ask")

        def send(note, user="alice", **params):
            message = call("delete_note", note=note)
            message["params"] |= params
            return TestClient(guard).post("/mcp", json=message, headers=issuer.headers(user)).json()

        with pytest.raises(LookupError, match="no such call"):
            issuer.approve()
        first = text_of(send(1))
        assert text_of(send(1)) == first
        send(2)
        assert [(one.username, one.arguments) for one in issuer.waiting] == [("alice", {"note": n}) for n in (1, 2)]
        with pytest.raises(LookupError, match="2 calls are waiting"):
            issuer.approve()
        issuer.approve(first)
        issuer.deny()

        assert "That is final" in text_of(send(2))
        assert link_in(text_of(send(1, "bob")))
        state = send(1)["result"]["requestState"]
        assert link_in(text_of(send(1))) not in (None, link_in(first))
        assert text_of(send(1, requestState=state)) == "ran"
        assert "has been used" in text_of(send(1, requestState=state))
        assert len(ran) == 2


async def test_rules_that_cannot_work_are_pointed_out(cli, root, agent, fran, rule):
    await rule("delete_*")
    await rule("delete_note", approver_groups=["finance", "audit"])
    assert "The rule" not in cli("tool", "rule", "list")
    assert "approved by" in cli("tool", "test", RESOURCE, "delete_note", "--user", "alice", "--json")["rule"]

    await rule("add_note", approver_groups=["finanse"])
    await rule("drop_*", "deny", groups=["interns"])
    for said in (cli("tool", "rule", "list"), (await root.open("/admin/tool-rules")).text):
        assert "lets nobody approve: nobody is in finanse" in said
        assert "holds for nobody: nobody is in interns" in said
        assert "matches no known tool" in said
