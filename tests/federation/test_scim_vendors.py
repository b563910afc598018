"""SCIM as real directories speak it. The requests follow the steps that Microsoft and Okta publish."""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.federation.conftest import users_by_name
from tests.support.apps import claims_of
from tests.support.scim import ENTERPRISE, GROUP, USER, Directory, error_of, group, user
from tests.support.upstream import BOB, Upstream

OBJECT_ID = "7d1c3a52-60b4-4f0e-9a41-2c8e5b7f9d10"
MADE_UP = "c0f1d2e3-1111-4222-8333-944455566677"


def test_an_outside_checker_finds_no_fault(live):
    live.cli("provider", "add", "corp", "--issuer", "https://idp.test", "--client-id", "x")
    token = live.cli("provider", "scim-token", "corp", "--json")["token"]
    command = [Path(sys.executable).with_name("scim2"), "--url", f"{live.serve()}/scim/v2", "test", "--verbose"]
    env = live.env | {"SCIM_CLI_HEADERS": f"Authorization: Bearer {token}", "NO_PROXY": "localhost"}

    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)

    verdicts = [
        line.split()[0] for line in done.stdout.splitlines() if line[:1].isupper() and line.split()[0].isupper()
    ]
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(verdicts) == {"SUCCESS"}, done.stdout
    assert len(verdicts) > 40


def entra_user():
    return {
        "schemas": [USER, ENTERPRISE],
        "externalId": OBJECT_ID,
        "userName": "Dana.Ito@corp.test",
        "active": True,
        "emails": [{"primary": True, "type": "work", "value": "dana@corp.test"}],
        "meta": {"resourceType": "User"},
        "name": {"formatted": "Dana Ito", "familyName": "Ito", "givenName": "Dana"},
        "roles": [],
        "addresses": [{"type": "work", "primary": False, "postalCode": "zip-4711"}],
        ENTERPRISE: {"department": "Research"},
    }


async def test_entra_provisions_changes_and_removes_a_user(world, provider, stack, bob, client):
    entra = provider("entra", Upstream(stack, "/tenant/v2.0"), join_domains=[])
    scim = await Directory.of(world, "entra")
    assert await scim.find("/Users", f'userName eq "{MADE_UP}"', aadOptscim062020="") == []
    assert error_of(await scim.http.get(f"/Users/{MADE_UP}")) == (404, None)

    created = await scim.http.post("/Users", json=entra_user())
    user_id = created.json()["id"]
    path = f"/Users/{user_id}"
    assert created.status_code == 201
    assert created.headers["location"] == f"{world.issuer}/scim/v2{path}"
    assert (await scim.read(path))["userName"] == "Dana.Ito@corp.test"
    assert error_of(await scim.http.post("/Users", json=entra_user())) == (409, "uniqueness")
    for matching in (
        'userName eq "dana.ito@CORP.test"',
        f'externalId eq "{OBJECT_ID}"',
        'emails[type eq "work"].value eq "dana@corp.test"',
        'emails[type eq "work" and value eq "Dana@corp.test"]',
    ):
        assert await scim.find("/Users", matching) == [user_id], matching

    await entra.sign_in(bob, "entra", sub="pairwise", oid=OBJECT_ID)
    token = (await client.connect(bob))["access_token"]
    assert claims_of(token)["username"] == "Dana.Ito@corp.test"

    await scim.patch(
        path,
        {"op": "Replace", "path": 'emails[type eq "work"].value', "value": "dana.lee@corp.test"},
        {"op": "Add", "path": 'emails[type eq "home"].value', "value": "dana@home.test"},
        {"op": "Replace", "path": "name.familyName", "value": "Lee"},
        {"op": "Add", "path": 'phoneNumbers[type eq "mobile"].value', "value": "555-0100"},
        {"op": "Add", "path": f"{ENTERPRISE}:manager", "value": MADE_UP},
        {"op": "Remove", "path": "title"},
        {"op": "Remove", "path": f"{ENTERPRISE}:manager"},
    )
    assert await scim.find("/Users", f'id eq "{user_id}" and manager eq "{MADE_UP}"', attributes="id") == []
    without_path = {"displayName": "Dana Lee", "name.givenName": "Dee", f"{ENTERPRISE}:employeeNumber": "7"}
    await scim.patch(path, {"op": "replace", "value": without_path})
    changed = await scim.patch(path, {"op": "Replace", "path": "userName", "value": "Dana.Lee@corp.test"})
    dana = users_by_name(world)["Dana.Lee@corp.test"]
    assert changed.json()["name"] == {"formatted": "Dana Ito", "familyName": "Lee", "givenName": "Dee"}
    assert (dana.id, dana.email, dana.display_name) == (claims_of(token)["sub"], "dana.lee@corp.test", "Dana Lee")
    assert "zip-4711" not in world.dump()
    assert (await world.introspect(token))["active"]

    disabled = await scim.patch(path, {"op": "Replace", "path": "active", "value": "False"})
    assert disabled.json()["active"] is False
    assert not (await world.introspect(token))["active"]
    assert await scim.find("/Users", 'userName eq "Dana.Lee@corp.test"') == [user_id]
    await scim.patch(path, {"op": "Replace", "path": "active", "value": "True"})
    assert (await entra.sign_in(bob, "entra", sub="pairwise", oid=OBJECT_ID)).status == 303

    assert (await scim.http.delete(path)).status_code == 204
    assert error_of(await scim.http.get(path)) == (404, None)
    assert set(users_by_name(world)) == {"alice"}


async def test_entra_provisions_changes_and_removes_a_group(world, directory):
    scim = directory
    first, second = [await scim.add_user(name, name) for name in ("ann", "ben")]
    assert await scim.find("/Groups", f'displayName eq "{MADE_UP}"', excludedAttributes="members") == []
    schemas = [GROUP, "http://schemas.microsoft.com/2006/11/ResourceManagement/ADSCIM/2.0/Group"]
    sent = {"schemas": schemas, "externalId": OBJECT_ID, "displayName": "R&D", "meta": {"resourceType": "Group"}}

    group_id = await scim.create("/Groups", sent)
    path = f"/Groups/{group_id}"
    both = [{"$ref": None, "value": first}, {"$ref": None, "value": second}]
    for _ in range(2):
        assert (await scim.patch(path, {"op": "Add", "path": "members", "value": both})).status_code == 204
    await scim.patch(path, {"op": "Replace", "path": "displayName", "value": "Research"})

    assert "members" not in await scim.read(path, excludedAttributes="members")
    assert await scim.find("/Groups", 'displayName eq "research"', excludedAttributes="members") == [group_id]
    assert await scim.find("/Groups", f'id eq "{group_id}" and members[value eq "{first}"]') == [group_id]
    assert users_by_name(world)["ann@corp.test"].groups == ["corp/r-d"]

    await scim.patch(path, {"op": "Remove", "path": "members", "value": both[:1]})
    assert await scim.member_ids(group_id) == {second}
    assert await scim.find("/Groups", f'id eq "{group_id}" and members[value eq "{first}"]') == []
    await scim.patch(path, {"op": "remove", "path": f'members[value eq "{second}"]'})
    assert await scim.member_ids(group_id) == set()
    assert (await scim.http.delete(path)).status_code == 204
    assert (await world.api().get("/groups")).json()["items"] == []


def okta_user(number):
    return {
        "schemas": [USER],
        "userName": f"user{number}@okta.local",
        "name": {"givenName": "Sam", "familyName": f"Number {number}"},
        "emails": [{"primary": True, "value": f"user{number}@okta.local", "type": "work"}],
        "displayName": f"Sam Number {number}",
        "locale": "en-US",
        "externalId": f"00u{number}",
        "groups": [],
        "password": "synced-p4ssword",
        "active": True,
    }


async def test_okta_provisions_imports_and_deactivates_users(world, provider, bob, client):
    okta = provider("okta", join_domains=[])
    scim = await Directory.of(world, "okta")
    nobody = await scim.read("/Users", filter='userName eq "user0@okta.local"', startIndex=1, count=100)
    assert (nobody["totalResults"], nobody["startIndex"], nobody["Resources"]) == (0, 1, [])

    ids = [await scim.create("/Users", okta_user(number)) for number in range(5)]
    pages = [await scim.read("/Users", startIndex=start, count=2) for start in (1, 3, 5, 7)]
    assert [found["id"] for page in pages for found in page["Resources"]] == ids
    assert [(page["totalResults"], page["itemsPerPage"]) for page in pages] == [(5, 2), (5, 2), (5, 1), (5, 0)]
    assert await scim.find("/Users", 'userName eq "USER0@OKTA.LOCAL"') == ids[:1]
    assert "synced-p4ssword" not in world.dump() + str(pages)

    await okta.sign_in(bob, "okta", sub="00u0")
    token = (await client.connect(bob))["access_token"]
    path = f"/Users/{ids[0]}"
    replacement = await scim.read(path) | {"displayName": "Sam Other", "groups": []}
    del replacement["externalId"]
    assert (await scim.http.put(path, json=replacement)).json()["externalId"] == "00u0"
    assert users_by_name(world)["user0@okta.local"].display_name == "Sam Other"
    await scim.patch(path, {"op": "replace", "value": {"password": "an0ther"}})

    assert (await scim.patch(path, {"op": "replace", "value": {"active": False}})).json()["active"] is False
    assert not (await world.introspect(token))["active"]
    await scim.http.put(path, json=replacement | {"active": True})
    assert not users_by_name(world)["user0@okta.local"].disabled
    await scim.http.put(path, json=replacement | {"active": False})
    assert users_by_name(world)["user0@okta.local"].disabled


async def test_okta_pushes_a_group(world, directory):
    scim = directory
    ids = [await scim.create("/Users", okta_user(number)) for number in range(3)]
    entries = [{"value": user_id, "display": "someone@okta.local"} for user_id in ids]
    assert await scim.find("/Groups", 'displayName eq "Sales"', startIndex=1, count=100) == []

    group_id = await scim.create("/Groups", {"schemas": [GROUP], "displayName": "Sales", "members": []})
    path = f"/Groups/{group_id}"
    await scim.patch(path, {"op": "replace", "value": {"id": group_id, "displayName": "Sales EU"}})
    await scim.patch(path, {"op": "add", "path": "members", "value": entries[:2]})
    await scim.patch(
        path,
        {"op": "remove", "path": f'members[value eq "{ids[0]}"]'},
        {"op": "add", "path": "members", "value": entries[2:]},
    )
    assert await scim.member_ids(group_id) == set(ids[1:])
    await scim.patch(path, {"op": "replace", "path": "members", "value": entries[:1]})
    assert await scim.member_ids(group_id) == set(ids[:1])
    await scim.http.put(path, json={"schemas": [GROUP], "id": group_id, "displayName": "EU", "members": entries[1:2]})

    [listed] = (await scim.read("/Groups", startIndex=1, count=100))["Resources"]
    assert listed["displayName"] == "EU"
    assert [name for name, user in users_by_name(world).items() if user.groups == ["corp/sales"]] == [
        "user1@okta.local"
    ]
    assert (await scim.http.delete(path)).status_code == 204
    assert users_by_name(world)["user1@okta.local"].groups == []


async def test_what_is_no_address_among_the_secondary_ones_is_dropped(world, directory):
    emails = [{"value": "X500:/o=Corp/ou=Exchange/cn=bob", "type": "work"}, {"value": "bob@corp.test", "type": "other"}]

    await directory.add_user(emails=emails)

    assert users_by_name(world)["bob@corp.test"].email == "bob@corp.test"


async def test_an_empty_group_has_an_empty_list_of_members(directory):
    created = (await directory.http.post("/Groups", json=group("Empty"))).json()
    read = await directory.read(f"/Groups/{created['id']}")
    [listed] = (await directory.read("/Groups"))["Resources"]

    assert [one.get("members") for one in (created, read, listed)] == [[], [], []]
    for query in ({"excludedAttributes": "members"}, {"attributes": "displayName"}):
        assert "members" not in await directory.read(f"/Groups/{created['id']}", **query)


async def test_a_newcomer_with_a_leavers_name_gets_in_by_the_remedy_that_is_given(world, corp, directory, cli, bob):
    await directory.set_active(await directory.add_user(external_id="earlier"), False)
    newcomer = user(external_id=BOB["sub"])
    assert (await directory.http.post("/Users", json=newcomer)).status_code == 409
    [remedy] = [step["facts"]["remedy"] for step in await world.steps() if step["reason"]]

    cli(*shlex.split(remedy.split("`")[1])[1:])

    await directory.create("/Users", newcomer)
    assert (await corp.sign_in(bob, "corp", **BOB)).status == 303
