"""Nothing that a directory sends, or gets wrong, lets a user keep or gain access that it has taken away."""

import pytest

from tests.federation.conftest import users_by_name
from tests.support.console import do, post
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE

BOB = {"sub": "b1", "email": "bob@corp.test", "email_verified": True}
NAME = "bob@corp.test"


@pytest.fixture
def server(world):
    return ToolServer(world)


@pytest.fixture
async def bob_id(directory, corp, bob):
    user_id = await directory.add_user()
    await corp.sign_in(bob, "corp", **BOB)
    return user_id


@pytest.fixture
def runs(server, client, bob):
    async def runs_with_a_new_token(tool):
        await server.settle()
        return await server.runs((await client.connect(bob))["access_token"], tool)

    return runs_with_a_new_token


async def push_again(directory, group_id, *member_ids, **changes):
    assert (await directory.http.delete(f"/Groups/{group_id}")).status_code == 204
    return await directory.add_group("Interns", *member_ids, **changes)


async def test_a_group_with_the_same_external_id_is_the_same_group(world, directory, bob_id, runs):
    first = await directory.add_group("Trainees", bob_id, externalId="g1")
    add_rule(world, "delete_note", "deny", groups=["corp/trainees"])

    await push_again(directory, first, bob_id, externalId="g1")

    assert users_by_name(world)[NAME].groups == ["corp/trainees"]
    assert not await runs("delete_note")


@pytest.mark.parametrize("external_ids", [(None, None), ("g1", "g2")])
async def test_a_group_with_only_the_same_name_gets_the_restrictions_and_waits_for_the_rest(
    world, api, root, directory, bob_id, runs, external_ids
):
    first = await directory.add_group("Interns", bob_id, externalId=external_ids[0])
    await post(api, "tools/default", url=RESOURCE, verdict="deny")
    add_rule(world, "*_note", "allow")
    add_rule(world, "delete_note", "deny", groups=["corp/interns"])
    add_rule(world, "export", "allow", except_groups=["corp/interns"])
    add_rule(world, "pay", "ask", groups=["corp/interns"])
    add_rule(world, "timesheet", "allow", groups=["corp/interns"])
    tools = ("read_note", "delete_note", "export", "pay", "timesheet")

    second = await push_again(directory, first, bob_id, externalId=external_ids[1])
    await push_again(directory, second, bob_id, externalId=external_ids[1])

    assert [tool for tool in tools if await runs(tool)] == ["read_note"]
    assert "corp/interns-2 has the name and the restrictions of corp/interns" in (await root.open("/admin")).text
    await do(root, "groups/merge", at={"name": "corp/interns-2"})
    assert [tool for tool in tools if await runs(tool)] == ["read_note", "timesheet"]
    assert [group["name"] for group in (await api.get("/groups")).json()["items"]] == ["corp/interns"]


async def test_it_inherits_through_the_map_and_the_second_factor_until_it_is_detached(
    world, cli, directory, bob_id, runs
):
    first = await directory.add_group("Interns", bob_id)
    cli("provider", "set", "corp", "--map", "corp/interns=temps")
    add_rule(world, "delete_note", "deny", groups=["temps"])

    renamed = await push_again(directory, first, bob_id, displayName="Other")
    assert await runs("delete_note")
    await directory.patch(f"/Groups/{renamed}", {"op": "replace", "path": "displayName", "value": "interns"})
    assert not await runs("delete_note")
    cli("group", "detach", "corp/other")
    assert await runs("delete_note")

    cli("policy", "set", "second-factor-groups", "temps")
    await push_again(directory, renamed, bob_id)
    assert '"corp/interns-2"' in cli("export").partition("second_factor_groups")[2].partition("]")[0]


async def test_a_rule_for_a_group_that_an_admin_made_in_advance_holds(world, cli, directory, bob_id, runs):
    cli("group", "add", "corp/interns")
    add_rule(world, "delete_note", "deny", groups=["corp/interns"])

    await directory.add_group("Interns", bob_id)

    assert not await runs("delete_note")
