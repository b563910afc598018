"""Merging a group that a directory pushed again says what its members gain, and asks before it lifts a restriction."""

import pytest

from tests.federation.conftest import NAME, push_again, users_by_name, verdict
from tests.support.console import post
from tests.support.tools import add_rule
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql


@pytest.fixture
async def pushed_again(world, directory, bob_id):
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    add_rule(world, "delete_note", "deny", groups=["corp/interns"])
    return await push_again(directory, first, bob_id, externalId="g2")


def widened_by_merge(cli, *arguments):
    earlier_entries = cli("audit", "list", "--json")
    cli("group", "merge", *arguments)
    entries = cli("audit", "list", "--action", "tool-rule.widen", "--json")
    return [entry["details"]["rule"] for entry in entries if entry not in earlier_entries]


def refusal_of_merge(cli, name):
    return " ".join(cli.fails("group", "merge", name).split())


@pytest.mark.parametrize(
    ("command", "restriction"),
    [
        ("tool rule add all export --verdict deny --group {}", "deny export for corp/interns-2"),
        (f"group set {{}} --only {RESOURCE}", "their list of MCP servers"),
        ("policy set second-factor-groups {}", "a second factor"),
        ("provider set corp --map {}=temps", "deny pay for temps"),
    ],
)
@pytest.mark.parametrize("restricted", ["corp/interns", "corp/interns-2"])
async def test_a_merge_asks_first_only_if_it_ends_a_restriction_of_the_new_group(
    world, cli, directory, bob_id, command, restriction, restricted
):
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    add_rule(world, "delete_note", "deny", groups=["corp/interns"])
    add_rule(world, "pay", "deny", groups=["temps"])
    if restricted == "corp/interns":
        cli(*command.format(restricted).split())
    await push_again(directory, first, bob_id, externalId="g2")

    if restricted == "corp/interns":
        cli("group", "merge", "corp/interns-2")
    else:
        cli(*command.format(restricted).split())
        assert restriction in refusal_of_merge(cli, "corp/interns-2")
        assert "corp/interns-2" in users_by_name(world)[NAME].groups
        cli("group", "merge", "corp/interns-2", "--confirm")

    assert "corp/interns" in users_by_name(world)[NAME].groups


@pytest.mark.parametrize(
    ("command", "restriction"),
    [
        ("tool rule add all export --verdict deny --group corp/interns-2", "deny export for corp/interns-2"),
        (f"group set corp/interns-2 --only {RESOURCE}", "their list of MCP servers"),
        ("policy set second-factor-groups corp/interns-2", "a second factor"),
    ],
)
async def test_a_merge_asks_first_if_it_ends_what_was_inherited_from_another_earlier_group(
    cli, directory, bob_id, pushed_again, command, restriction
):
    cli(*command.split())
    await push_again(directory, pushed_again, bob_id, externalId="g3")

    refusal = refusal_of_merge(cli, "corp/interns-3")

    assert restriction in refusal
    assert "delete_note" not in refusal


@pytest.mark.parametrize("default", ["allow", "deny"])
@pytest.mark.parametrize("groups", [["corp/interns-2"], ["corp/interns-2", "staff"], ["corp/interns-2", "temps"]])
async def test_a_merge_asks_first_if_a_rule_for_the_new_group_excepts_the_earlier_one(
    world, cli, directory, bob_id, default, groups
):
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    cli("provider", "set", "corp", "--map", "Interns=staff", "--map", "corp/interns=temps")
    add_rule(world, "delete_note", "deny", groups=["corp/interns"])
    await push_again(directory, first, bob_id, externalId="g2")
    cli("tool", "default", RESOURCE, default)
    add_rule(world, "pay", "ask", groups=groups, except_groups=["corp/interns"])

    assert "pay for corp/interns-2" in refusal_of_merge(cli, "corp/interns-2")


async def test_a_merge_that_lifts_nothing_neither_asks_nor_warns(world, cli, directory, bob_id):
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    cli("group", "set", "corp/interns", "--only", RESOURCE)
    cli("tool", "default", RESOURCE, "deny")
    add_rule(world, "pay", "ask", except_groups=["corp/interns"])
    add_rule(world, "read_*", "allow", except_groups=["corp/interns"])
    await push_again(directory, first, bob_id, externalId="g2")
    earlier_entries = cli("audit", "list", "--json")

    printed = " ".join(cli("group", "merge", "corp/interns-2").split())

    assert "widens" not in printed
    assert "still named" not in printed
    actions = {entry["action"] for entry in cli("audit", "list", "--json") if entry not in earlier_entries}
    assert "group.merge" in actions
    assert actions.isdisjoint({"group.widen", "tool-rule.widen"})


async def test_a_merge_names_a_lost_second_factor_beside_many_rules_and_audits_both(world, cli, pushed_again):
    for number in range(12):
        add_rule(world, f"export_{number}", "deny", groups=["corp/interns-2"])
    cli("policy", "set", "second-factor-groups", "corp/interns-2")

    assert "a second factor" in refusal_of_merge(cli, "corp/interns-2")

    cli("group", "merge", "corp/interns-2", "--confirm")
    assert {"group.widen", "tool-rule.widen"} <= {entry["action"] for entry in cli("audit", "list", "--json")}


async def test_a_merge_names_and_audits_once_each_rule_that_it_lifts_and_no_other(world, cli, pushed_again):
    cli("provider", "set", "corp", "--map", "corp/interns-2=temps")
    cli("user", "join", "alice", "corp/interns-2")
    add_rule(world, "export", "deny", groups=["corp/interns-2"])
    add_rule(world, "pay", "deny", groups=["temps"])
    add_rule(world, "send", "deny", groups=["corp/interns", "corp/interns-2"])

    assert refusal_of_merge(cli, "corp/interns-2").count("deny export") == 1

    widened = widened_by_merge(cli, "corp/interns-2", "--confirm")
    assert sorted(widened) == ["deny export for corp/interns-2", "deny pay for temps"]


async def test_a_merge_asks_first_if_it_makes_the_members_admins(world, cli, api, directory, bob_id):
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    await post(api, "providers/set", name="corp", admin_groups=["corp/interns"])
    await push_again(directory, first, bob_id, externalId="g2")

    assert "become admins" in refusal_of_merge(cli, "corp/interns-2")
    assert users_by_name(world)[NAME].role == "user"

    cli("group", "merge", "corp/interns-2", "--confirm")
    assert users_by_name(world)[NAME].role == "admin"


async def test_a_merge_is_refused_while_a_map_gives_the_new_group(world, cli, api, pushed_again):
    cli("provider", "set", "corp", "--map", "Helpers=corp/interns-2")

    refused = await api.post("/groups/merge?confirm=true", json={"name": "corp/interns-2"})
    assert "first have it give corp/interns instead" in refused.text

    cli("provider", "set", "corp", "--map", "Helpers=corp/interns")
    cli("group", "merge", "corp/interns-2")
    assert users_by_name(world)[NAME].groups == ["corp/interns"]


async def test_a_merge_names_what_only_the_members_that_an_admin_added_lose(world, cli, directory, bob_id):
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    cli("provider", "set", "corp", "--map", "corp/interns=temps")
    add_rule(world, "delete_note", "deny", groups=["temps"])
    await push_again(directory, first, bob_id, externalId="g2")
    cli("user", "join", "alice", "corp/interns-2")

    refusal = refusal_of_merge(cli, "corp/interns-2")

    assert "1 member of corp/interns-2 will no longer be held to the tool rule “deny delete_note for temps" in refusal
    assert "2 members" not in refusal


@pytest.mark.parametrize("groups", [["corp/staff"], ["staff"], []])
async def test_a_merge_judges_a_member_with_all_their_groups(world, cli, directory, bob_id, pushed_again, groups):
    await directory.add_group("Staff", bob_id, externalId="s1")
    cli("user", "join", NAME, "staff")
    add_rule(world, "pay", "deny", groups=groups, except_groups=["corp/interns"])
    add_rule(world, "send", "deny", groups=["others"], except_groups=["corp/interns"])

    refusal = refusal_of_merge(cli, "corp/interns-2")

    assert "1 member of corp/interns-2 will no longer be held to the tool rule “deny pay" in refusal
    assert "send" not in refusal


async def test_a_merge_asks_first_if_it_adds_to_the_list_of_another_group(cli, pushed_again):
    cli("resource", "add", "https://wiki.test/mcp")
    cli("group", "add", "guests", "--only", "https://wiki.test/mcp")
    cli("user", "join", NAME, "guests")
    cli("group", "set", "corp/interns", "--only", RESOURCE)

    assert "their list of MCP servers" in refusal_of_merge(cli, "corp/interns-2")


async def test_a_merge_asks_first_if_another_rule_then_lets_them_past_an_ask(world, cli, pushed_again):
    cli("tool", "default", RESOURCE, "deny")
    add_rule(world, "*", "allow")
    add_rule(world, "pay", "ask", except_groups=["corp/interns"])

    assert "ask pay" in refusal_of_merge(cli, "corp/interns-2")


async def test_a_merge_asks_about_a_rule_for_some_users_only_if_one_is_a_member(cli, pushed_again):
    rule = ["--verdict", "deny", "--except-group", "corp/interns", "--confirm"]
    cli("tool", "rule", "add", RESOURCE, "pay", "--user", NAME, *rule)
    cli("tool", "rule", "add", RESOURCE, "send", "--user", "alice", *rule)

    refusal = refusal_of_merge(cli, "corp/interns-2")

    assert "deny pay" in refusal
    assert "send" not in refusal


async def test_a_merge_of_an_empty_group_asks_for_its_future_members(world, cli, directory, pushed_again):
    await directory.patch(f"/Groups/{pushed_again}", {"op": "remove", "path": "members"})
    add_rule(world, "pay", "deny", groups=["corp/interns-2"])

    assert "Members of corp/interns-2 who join or sign in later" in refusal_of_merge(cli, "corp/interns-2")


async def test_a_merge_asks_for_a_member_whose_group_comes_with_the_next_sign_in(world, cli, pushed_again):
    cli("provider", "set", "corp", "--map", "st=staff")
    add_rule(world, "pay", "deny", groups=["staff"], except_groups=["corp/interns"])

    assert "sign in later will no longer be held to the tool rule “deny pay" in refusal_of_merge(cli, "corp/interns-2")


async def test_one_long_rule_leaves_room_to_say_how_to_confirm(world, cli, pushed_again):
    others = [f"corp/department-with-a-rather-long-name-{number}" for number in range(49)]
    add_rule(world, "pay", "deny", groups=["corp/interns-2", *others])

    assert "--confirm" in refusal_of_merge(cli, "corp/interns-2")


async def test_a_merge_audits_no_rule_whose_exception_was_already_inherited(world, cli, pushed_again):
    cli("tool", "default", RESOURCE, "deny")
    add_rule(world, "pay", "ask", except_groups=["corp/interns"])
    add_rule(world, "send", "allow", per_minute=5, except_groups=["corp/interns"])
    add_rule(world, "read_*", "allow")
    add_rule(world, "s*", "allow")

    assert widened_by_merge(cli, "corp/interns-2") == []
    assert verdict(cli, NAME, "pay") == "deny"


async def test_no_rule_that_a_merge_lifts_goes_unnamed_or_uncounted(world, cli, api, pushed_again):
    for number in range(12):
        cli("resource", "add", f"https://server{number}.test/mcp")
    cli("tool", "rule", "add", "all", "export", "--verdict", "deny", "--group", "corp/interns-2", "--confirm")
    for number in range(30):
        add_rule(world, f"pay_{number}", "deny", groups=["corp/interns-2"])

    refusal = refusal_of_merge(cli, "corp/interns-2")
    notes = " ".join((await post(api, "groups/merge?dry_run=true", name="corp/interns-2"))["effect"]["notes"])

    assert f"lists these and {31 - refusal.count('no longer')} more consequences. To go ahead" in refusal
    assert notes.count("“deny export for corp/interns-2” of all MCP servers") == 1
    assert all(f"“deny pay_{number} for" in notes for number in range(30))


async def test_a_merge_names_the_groups_that_the_map_then_gives(cli, pushed_again):
    cli("provider", "set", "corp", "--map", "corp/interns=payers")

    assert "its members also join payers." in " ".join(cli("group", "merge", "corp/interns-2").split())


async def test_a_merge_audits_no_rule_that_is_as_strict_afterwards(world, cli, pushed_again):
    cli("provider", "set", "corp", "--map", "Interns=staff")
    add_rule(world, "send", "ask", except_groups=["corp/interns-2"])
    add_rule(world, "pay", "deny", groups=["corp/interns-2", "staff"])

    assert widened_by_merge(cli, "corp/interns-2") == []
    assert (verdict(cli, NAME, "send"), verdict(cli, NAME, "pay")) == ("ask", "deny")


async def test_a_merge_audits_an_inherited_rule_that_it_lifts(world, cli, directory, bob_id, pushed_again):
    add_rule(world, "export", "deny", groups=["corp/interns-2"])
    await push_again(directory, pushed_again, bob_id, externalId="g3")

    assert widened_by_merge(cli, "corp/interns-3", "--confirm") == ["deny export for corp/interns-2"]
    assert verdict(cli, NAME, "export") == "allow"


async def test_a_merge_takes_along_the_members_that_an_admin_added(world, cli, pushed_again):
    cli("user", "join", "alice", "corp/interns-2")

    assert "will join corp/interns too: alice." in refusal_of_merge(cli, "corp/interns-2")
    cli("group", "merge", "corp/interns-2", "--confirm")

    assert users_by_name(world)["alice"].groups == ["corp/interns"]
