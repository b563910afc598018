"""Tool rules for the operator: adding them, trying them, and knowing whether they are enforced."""

import asyncio

import pytest

from authsrv.protocol.mcp import tool_rules
from authsrv.server.core.db.models import ToolRuleRow
from tests.support.console import do, open_form, post
from tests.support.guarded import bearer
from tests.support.tools import add_rule
from tests.support.world import DAY, RESOURCE

ADD = ("tool", "rule", "add", RESOURCE)
READ_ONLY_INTERNS = ("class:write", "--verdict", "deny", "--group", "interns")
RULE_IN_FILE = f'[[tool_rule]]\nurl = "{RESOURCE}"\npattern = "delete_*"\nverdict = "deny"\n'


async def test_a_rule_is_added_once_listed_changed_and_removed(cli):
    rule_id = cli(*ADD, " Class:Write ", "--verdict", "DENY", "--group", "Interns, temps", "--json")["id"]
    assert (
        cli(*ADD, "class:write", "--verdict", "deny", "--group", "temps", "--group", "interns", "--json")["id"]
        == rule_id
    )
    limit_id = cli(*ADD, "class:write", "--per-minute", "5", "--group", "temps", "--json")["id"]
    cli("tool", "rule", "set", limit_id, "--per-minute", "7")

    listed = {rule["id"]: rule for rule in cli("tool", "rule", "list", RESOURCE, "--json")}
    assert listed[rule_id]["groups"] == ["interns", "temps"]
    assert listed[limit_id]["per_minute"] == 7
    assert len(listed) == 2

    cli("tool", "rule", "remove", rule_id)
    assert "no tool rule" in cli.fails("tool", "rule", "remove", rule_id)
    assert cli("audit", "list", "--action", "tool-rule.remove", "--json")[0]["details"]["id"] == rule_id


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["x"], "needs a verdict"),
        (["x", "--verdict", "trust"], "must be one of allow, ask, deny"),
        (["class:writes", "--verdict", "deny"], "is not a class"),
        (["a,b", "--verdict", "deny"], "no comma"),
        ([" ", "--verdict", "deny"], "a pattern is"),
        (["x", "--per-minute", "0"], "use deny"),
        (["x", "--per-minute", "many"], "per_minute"),
        (["x", "--verdict", "deny", "--per-minute", "5"], "no call to count"),
        (["x", "--verdict", "allow", "--group", ""], "--group is empty"),
        (["x", "--verdict", "allow", "--group", " , "], "name is empty"),
        (["x", "--verdict", "allow", "--client", ""], "--client is empty"),
        (["x", "--verdict", "deny", "--client", "https://app.test/*"], "exact id"),
        (["x", "--verdict", "deny", "--group", "a", "--except-group", "a"], "both"),
    ],
)
async def test_a_mistake_in_a_rule_is_named(world, cli, arguments, said):
    assert said in cli.fails(*ADD, *arguments)
    assert world.rows(ToolRuleRow) == []


async def test_likely_slips_are_pointed_out(cli, learned, intern):
    printed = cli(*ADD, "delete_nots", "--verdict", "deny", "--group", "intern", "--client", "nobody")

    for said in ("Did you mean delete_note?", "Did you mean interns?", "No client has the id", "register again"):
        assert said in printed


async def test_a_resource_has_a_bounded_number_of_rules(cli, monkeypatch):
    monkeypatch.setattr(tool_rules, "MAX_RULES", 1)
    cli(*ADD, "a", "--verdict", "deny")

    assert "at most 1 tool rules" in cli.fails(*ADD, "b", "--verdict", "deny")


async def test_the_operator_is_told_whether_a_guard_enforces_the_rules(world, cli, root, server, token):
    async def in_console():
        pages = [await root.open(f"/admin/{path}?url={RESOURCE}") for path in ("resources/show", "tool-rules")]
        return " | ".join(page.text for page in pages)

    assert (await in_console()).count("No guard has confirmed") == 2
    printed = cli(*ADD, "a", "--verdict", "deny")
    for mend in ("No guard has confirmed", "secret=", "0.1.0", "Verifier"):
        assert mend in printed
    assert "No guard has confirmed the tool rules" in (await root.open("/admin")).text

    await server.settle()
    assert (await in_console()).count("A guard confirmed the current tool rules") == 2
    assert "A guard confirmed the earlier tool rules" in cli(*ADD, "b", "--verdict", "deny")

    await world.http.post("/activity", json={"events": []}, headers=bearer(world.resource_secret))  # As 0.1.0 does.
    assert "release 0.1.0 reported" in cli("tool", "rule", "list")
    await server.settle()
    assert "release 0.1.0 reported" in cli("tool", "rule", "list")


async def test_a_guard_without_traffic_goes_on_confirming_and_one_that_is_gone_is_missed(
    cli, api, server, time, monkeypatch
):
    async def state():
        return (await api.get("/tools/enforcement", params={"url": RESOURCE})).json()["state"]

    monkeypatch.setattr("authsrv.guard.issuer.link.IDLE_POLL_EVERY", 0.01)
    server.guard.report_startup()
    for _ in range(2):
        async with asyncio.timeout(30):
            while await state() != "confirmed":
                await asyncio.sleep(0.01)
        time.advance(3600)

    await server.guard.aclose()
    time.advance(3600)
    assert "No guard has confirmed the tool rules since" in cli(*ADD, "a", "--verdict", "deny")


async def test_a_verdict_is_explained(world, cli, api, root, learned, intern):
    rule_id = add_rule(world, "class:write", "deny", groups=["interns"])
    add_rule(world, "*", "allow", per_minute=9)

    denied = cli("tool", "test", RESOURCE, "add_note", "--user", "ivan", "--json")
    allowed = (await api.get("/tools/test", params={"url": RESOURCE, "name": "add_note", "user": "alice"})).json()

    assert denied.items() >= {"verdict": "deny", "rule_id": rule_id, "class": "write"}.items()
    assert denied["also_matched"] == ["allow * to 9 a minute"]
    assert allowed.items() >= {"verdict": "allow", "per_minute": 9}.items()
    assert "Did you mean read_note?" in cli("tool", "test", RESOURCE, "read_nots", "--user", "ivan")
    assert (await api.get("/tools/test", params={"url": RESOURCE, "name": "x", "username": "ivan"})).status_code == 400
    assert f"has the id {world.add_client().id}" in cli("tool", "test", RESOURCE, "x", "--client", "Wiki")
    page = await root.open("/admin/tool-rules?tool=add_note&user=ivan")
    assert "deny the strictest rule that matches is: deny class:write for interns" in page.text


async def test_a_dry_run_replays_the_call_log(world, cli, api, root, learned, client, token, intern, time):
    await learned.runs(intern, "add_note")
    await learned.settle()
    time.advance(8 * DAY)
    names = {"ivan": ["add_note"] * 3 + ["read_note"], "iris": ["delete_note"], "alice": ["add_note"]}
    world.add_user("iris", groups=["interns"])
    for user, tools in names.items():
        fresh = (await client.connect(world.person(user)))["access_token"]
        for name in tools:
            await learned.runs(fresh, name)
    await learned.settle()

    assert "would have refused 4 calls by 2 users in the last 7 days" in cli(*ADD, *READ_ONLY_INTERNS, "--dry-run")
    assert "would have refused 2 calls by 1 user" in cli(*ADD, "*", "--per-minute", "2", "--dry-run")
    dry_run = await post(api, "tools/default?dry_run=true", url=RESOURCE, verdict="deny")
    assert "would have refused 6 calls by 3 users" in dry_run["effect"]["notes"][0]
    assert world.rows(ToolRuleRow) == []

    rule_id = cli(*ADD, *READ_ONLY_INTERNS, "--json")["id"]
    preview = await root.submit(await open_form(root, "tool-rules/remove", id=rule_id), "remove")
    assert "would have allowed 4 calls by 2 users" in preview.text


async def test_removing_a_group_is_previewed_and_audited_as_a_widening(world, cli, root, learned, intern, time):
    add_rule(world, "class:write", "deny", groups=["interns"])
    add_rule(world, "add_note", "allow", except_groups=["interns"])
    add_rule(world, "read_note", "allow", groups=["interns"])
    time.advance(2)
    await learned.runs(intern, "add_note")
    await learned.settle()

    preview = await do(root, "groups/remove", confirm=False, at={"name": "interns"})
    cli("group", "remove", "interns")

    assert "This widens access" in preview.text
    assert "would have allowed 1 call by 1 user" in preview.text
    widened = {entry["details"]["rule"] for entry in cli("audit", "list", "--action", "tool-rule.widen", "--json")}
    assert widened == {"deny class:write for interns", "allow add_note except for interns"}


@pytest.mark.parametrize("restriction", [{"per_minute": 5}, {"per_day": 5}, {"record": ["text"]}])
async def test_a_group_that_is_allowed_only_with_a_limit_or_a_record_is_held_back(world, cli, intern, restriction):
    add_rule(world, "*", "allow", groups=["interns"], **restriction)

    assert "This widens access" in cli("group", "remove", "interns", "--dry-run")


async def test_rules_are_exported_and_applied(world, cli, tmp_path):
    add_rule(world, "class:write", "deny", groups=["interns"], clients=["app"])
    add_rule(world, "*", per_minute=60)
    cli("resource", "set", RESOURCE, "--tool-changes", "review", "--tool-default", "deny")
    exported = cli("export")
    path = tmp_path / "all.toml"
    path.write_text(exported)
    assert cli("apply", path, "--prune", "--json")["diff"] == []

    cli("resource", "remove", RESOURCE)
    cli("apply", path)
    assert cli("export") == exported

    path.write_text(f'[[resource]]\nurl = "{RESOURCE}"\ntool_changes = "review"\ntool_default = "deny"\n{RULE_IN_FILE}')
    cli("apply", path, "--prune")
    assert [row.pattern for row in world.rows(ToolRuleRow)] == ["delete_*"]


async def test_pruning_a_resource_takes_its_rules_along(world, cli, tmp_path):
    add_rule(world, "delete_*", "deny")
    path = tmp_path / "none.toml"
    path.write_text("resource = []\n")

    cli("apply", path, "--prune")

    assert world.rows(ToolRuleRow) == []
    assert cli("resource", "list", "--json") == []
