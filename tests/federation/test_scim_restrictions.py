"""Nothing that a directory sends, or gets wrong, lets a user keep or gain access that it has taken away."""

import pytest

from tests.federation.conftest import NAME, push_again, users_by_name
from tests.support import scim
from tests.support.apps import claims_of
from tests.support.console import do, post
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql


@pytest.fixture
def server(world):
    return ToolServer(world)


@pytest.fixture
def runs(server, client, bob):
    async def runs_with_a_new_token(tool):
        await server.settle()
        return await server.runs((await client.connect(bob))["access_token"], tool)

    return runs_with_a_new_token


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


def remove(user_id):
    return {"op": "remove", "path": f'members[value eq "{user_id}"]'}


@pytest.mark.parametrize("whole_list", [False, True])
async def test_an_unknown_member_stops_no_other_change_and_shows_on_the_providers_page(root, directory, whole_list):
    ann, cy = await directory.add_user("ann", "a1"), await directory.add_user("cy", "c1")
    group_id = await directory.add_group("Finance", ann)

    if whole_list:  # As Okta sends it.
        response = await directory.http.put(f"/Groups/{group_id}", json=scim.group("Finance", cy, "nobody"))
        assert response.status_code == 200
    else:
        adding = {"op": "add", "path": "members", "value": scim.members(cy, "nobody", "z\0")}
        await directory.patch(f"/Groups/{group_id}", remove(ann), adding)

    assert await directory.member_ids(group_id) == {cy}
    assert "had no user here, such as 'nobody'" in (await root.open("/admin/providers/show?name=corp")).text


@pytest.mark.parametrize(
    "fault",
    [
        {"op": "replace", "path": "displayName", "value": "Taken"},
        {"op": "replace", "path": "displayName", "value": ""},
        {"op": "explode", "path": "members"},
        {"op": "remove", "path": "members[value eq"},
        {"op": "add", "path": "members", "value": [7]},
        "nonsense",
    ],
)
async def test_changes_to_members_are_applied_whatever_else_is_wrong(directory, fault):
    ann, cy = await directory.add_user("ann", "a1"), await directory.add_user("cy", "c1")
    await directory.add_group("Taken")
    group_id = await directory.add_group("Finance", ann)
    adding = {"op": "Add", "path": "members", "value": scim.members(cy)}

    response = await directory.try_patch(f"/Groups/{group_id}", fault, remove(ann), adding)

    assert response.status_code in (400, 409)
    assert await directory.member_ids(group_id) == {cy}
    assert (await directory.http.put(f"/Groups/{group_id}", json=scim.group("Taken"))).status_code == 409
    assert await directory.member_ids(group_id) == set()


@pytest.mark.parametrize("how", ["put", "patch", "patch without a path", "patch with a bad path"])
async def test_a_deactivation_is_applied_whatever_else_is_wrong(world, root, directory, bob_id, client, bob, how):
    tokens = await client.connect(bob)
    path = f"/Users/{bob_id}"
    deactivate = {"op": "Replace", "path": "active", "value": "False"}

    if how == "put":
        response = await directory.http.put(path, json=scim.user(external_id="other", active=False))
    elif how == "patch":
        response = await directory.try_patch(
            path, deactivate, {"op": "replace", "path": "externalId", "value": "other"}
        )
    elif how == "patch without a path":
        response = await directory.try_patch(path, {"op": "replace", "value": {"active": False, "externalId": "other"}})
    else:
        response = await directory.try_patch(path, {"op": "replace", "path": "emails[", "value": "x"}, deactivate)

    assert response.status_code == 400
    assert (await client.refresh(tokens)).status_code == 400
    assert (await directory.read(path)).items() >= {"active": False, "externalId": "b1"}.items()
    assert "was applied all the same" in (await root.open("/admin/providers/show?name=corp")).text


async def test_a_refused_request_activates_nobody(world, directory, bob_id):
    await directory.set_active(bob_id, False)

    await directory.try_patch(f"/Users/{bob_id}", {"op": "replace", "value": {"active": True, "externalId": "other"}})

    assert users_by_name(world)[NAME].disabled


async def test_nobody_escapes_a_rule_by_having_many_groups(world, api, server, directory, bob_id, client, bob, runs):
    many = [f"a{number}" for number in range(50)]
    await post(api, "users/set", name=NAME, groups=many)
    ann = await directory.add_user("ann", "a1")
    group_id = await directory.add_group("Zz", ann)

    await directory.patch(
        f"/Groups/{group_id}", remove(ann), {"op": "add", "path": "members", "value": scim.members(bob_id)}
    )
    assert await directory.member_ids(group_id) == {bob_id}
    earlier = (await client.connect(bob))["access_token"]
    assert (len(claims_of(earlier)["groups"]), claims_of(earlier)["groups_truncated"]) == (50, True)
    add_rule(world, "delete_note", "deny", groups=["corp/zz"])

    assert not await runs("delete_note")
    assert (await server.call(earlier)).status_code == 401
    add_rule(world, "add_note", "deny", groups=many)
    assert "more groups than" in (await bob.open(client.authorization_url())).text


async def test_one_bad_operation_stops_none_of_many_removals(directory):
    ids = [await directory.add_user(f"user{number}", f"e{number}") for number in range(25)]
    group_id = await directory.add_group("Finance", *ids)

    await directory.try_patch(f"/Groups/{group_id}", {"op": "remove", "path": "members[value eq"}, *map(remove, ids))

    assert not await directory.member_ids(group_id)


async def test_a_group_that_is_mapped_by_its_id_stays_restricted_through_a_merge(world, api, directory, bob_id, runs):
    await post(api, "providers/set", name="corp", group_map={"g1": ["temps"]})
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    add_rule(world, "delete_note", "deny", groups=["temps"])

    await push_again(directory, first, bob_id, externalId="g2")
    assert not await runs("delete_note")

    refused = await api.post("/groups/merge", json={"name": "corp/interns-2"})
    assert "first map corp/interns instead" in refused.text
    await post(api, "providers/set", name="corp", group_map={"corp/interns": ["temps"]})
    await post(api, "groups/merge", name="corp/interns-2")
    assert not await runs("delete_note")


@pytest.mark.parametrize("third_id", ["g2", "g3"])
async def test_what_a_group_has_inherited_outlasts_its_own_deletion(world, directory, bob_id, runs, third_id):
    first = await directory.add_group("Interns", bob_id, externalId="g1")
    add_rule(world, "delete_note", "deny", groups=["corp/interns"])
    second = await push_again(directory, first, bob_id, externalId="g2")
    await directory.patch(f"/Groups/{second}", {"op": "replace", "path": "displayName", "value": "Trainees"})

    await push_again(directory, second, bob_id, externalId=third_id, displayName="Trainees")

    assert not await runs("delete_note")
    assert await runs("read_note")
