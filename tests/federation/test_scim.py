"""What a provider can and cannot do by SCIM."""

import asyncio
import json
from uuid import UUID

import pytest

from authsrv.server.core.db.models import AuditEntry, Delivery, Group, Identity, ScimGroup, ScimMember, ScimUser, User
from authsrv.server.core.settings import Settings
from authsrv.server.federation.scim import search
from authsrv.server.manage.people import providers, users
from authsrv.server.manage.servers import resources
from authsrv.server.manage.system import backup
from tests.federation.conftest import last_attempt, users_by_name
from tests.support import scim
from tests.support.apps import claims_of, refusal
from tests.support.console import do, post, shown_once
from tests.support.scim import Directory, error_of
from tests.support.tools import add_rule
from tests.support.upstream import BOB, CLIENT_ID, LOGOUT, SECRET, Upstream, add_twins, stranger
from tests.support.world import DAY, RESOURCE, World

pytestmark = pytest.mark.sql

OBJECT_ID = str(UUID(int=1))

NAME = "bob@corp.test"


def stored(world):
    tables = (User, Identity, Group, ScimUser, ScimGroup, ScimMember, AuditEntry)
    with world.instance.database.snapshot() as db:
        return [db.execute(model.__table__.select()).all() for model in tables]


async def test_a_token_is_stored_as_a_digest_and_ends_when_it_is_replaced_or_removed(world, corp, cli):
    first, second = [
        Directory(world.connection(), world.issuer, cli("provider", "scim-token", "corp", "--json")["token"])
        for _ in range(2)
    ]

    assert second.token not in world.dump()
    assert error_of(await first.http.get("/Users")) == (401, None)
    assert (await world.http.get("/scim/v2/Users")).headers["www-authenticate"] == "Bearer"
    await second.add_user()
    cli("provider", "remove-scim-token", "corp")
    assert error_of(await second.http.get("/Users")) == (401, None)
    assert NAME in users_by_name(world)


async def test_the_command_says_what_to_give_the_provider(world, corp, cli):
    printed = cli("provider", "scim-token", "corp")

    assert f"the URL {world.issuer}/scim/v2 and this token" in printed
    assert "send each user's sub claim as their externalId" in printed


async def test_a_provisioned_user_is_the_one_who_signs_in(world, provider, bob, client):
    corp = provider(join_domains=[])
    directory = await Directory.of(world, "corp")
    await directory.add_user(displayName="Bob Builder")

    await corp.sign_in(bob, "corp", sub="b1")

    token = (await client.connect(bob))["access_token"]
    assert claims_of(token)["sub"] == users_by_name(world)[NAME].id
    assert users_by_name(world)[NAME].display_name == "Bob Builder"
    assert (await corp.sign_in(stranger(world), "corp", sub="someone else")).status == 403
    assert {entry.actor for entry in world.rows(AuditEntry) if entry.action == "user.provision"} == {"provider:corp"}


async def test_a_wrong_external_id_is_explained_and_makes_no_twin(world, corp, directory, bob):
    user_id = await directory.add_user(external_id="mail-nickname")

    assert (await corp.sign_in(bob, "corp", **BOB)).status == 403
    assert "as their externalId" in str(await last_attempt(world))
    assert set(users_by_name(world)) == {"alice", NAME}

    await directory.patch(f"/Users/{user_id}", {"op": "replace", "path": "externalId", "value": "b1"})
    assert (await corp.sign_in(bob, "corp", **BOB)).status == 303


@pytest.mark.parametrize("used_by", ["sign-in", "promotion"])
async def test_the_external_id_is_fixed_once_the_account_is_in_use(world, corp, directory, bob, used_by):
    path = f"/Users/{await directory.add_user()}"
    if used_by == "sign-in":
        await corp.sign_in(bob, "corp", **BOB)
    else:
        await post(world.api(), "users/set", name=NAME, role="admin")

    for operation in ({"op": "replace", "value": {"externalId": "eve"}}, {"op": "remove", "path": "externalId"}):
        assert error_of(await directory.try_patch(path, operation)) == (400, "mutability")
    assert (await corp.sign_in(stranger(world), "corp", sub="eve")).status == 403


async def test_a_second_subject_with_the_same_external_id_gains_nothing(world, provider, bob):
    corp = provider(scim_claim="employee")
    await (await Directory.of(world, "corp")).add_user(external_id="17")

    assert (await corp.sign_in(bob, "corp", sub="b1", employee="17")).status == 303
    assert (await corp.sign_in(stranger(world), "corp", sub="eve", employee="17")).status == 403


async def test_another_providers_token_sees_and_gains_nothing(world, provider, corp, directory, bob):
    user_id = await directory.add_user()
    group_id = await directory.add_group("Staff", user_id)
    await corp.sign_in(stranger(world), "corp", sub="c1", email="cat@corp.test", email_verified=True)
    provider("other")
    other = await Directory.of(world, "other")
    own_group = await other.add_group("Staff")
    before = stored(world)

    assert (await other.read("/Users"))["totalResults"] == 0
    assert await other.find("/Users", f'id eq "{user_id}"') == []
    assert await other.find("/Groups", f'members.value eq "{user_id}"') == []
    for path, body in ((f"/Users/{user_id}", scim.user()), (f"/Groups/{group_id}", scim.group("Mine"))):
        answers = [
            await other.http.get(path),
            await other.http.put(path, json=body),
            await other.try_patch(path, {"op": "replace", "path": "displayName", "value": "Mine"}),
            await other.http.delete(path),
        ]
        assert [answer.status_code for answer in answers] == [404] * 4
    for clashing in (scim.user(), scim.user(userName="robert"), scim.user("cat", "c1"), scim.user(userName="ALICE")):
        assert error_of(await other.http.post("/Users", json=clashing)) == (409, "uniqueness")
    assert stored(world) == before
    await other.change_members(own_group, "add", user_id)
    assert await other.member_ids(own_group) == set()


async def test_an_account_made_by_scim_belongs_to_its_provider_alone(world, provider, corp, directory, bob):
    other = provider("other")
    await directory.add_user()
    assert (await other.sign_in(stranger(world), "other", **BOB)).status == 409

    await corp.sign_in(bob, "corp", **BOB)
    account = await bob.get("/account")
    assert not account.has_form("/account/link")
    sent = await bob.submit(await bob.get("/account/link?provider=other"), "/account/link")
    assert "Corp manages your account" in (await bob.get(other.approve(sent.location, dict(BOB)))).text


async def test_creating_a_user_adopts_the_providers_own_identity(world, corp, directory, bob, client):
    await corp.sign_in(bob, "corp", **BOB)
    token = (await client.connect(bob))["access_token"]

    user_id = await directory.add_user()

    assert set(users_by_name(world)) == {"alice", "bob"}
    assert (await world.introspect(token))["active"]
    await directory.set_active(user_id, False)
    assert not (await world.introspect(token))["active"]


@pytest.mark.parametrize(
    ("claims", "external_id", "remedy"),
    [({}, OBJECT_ID, "sign in once more"), ({"oid": OBJECT_ID}, str(UUID(int=2)), "oid claim as their externalId")],
)
async def test_a_name_neither_adopts_an_identity_nor_makes_its_twin(
    world, provider, stack, bob, claims, external_id, remedy
):
    entra = provider("entra", Upstream(stack, "/tenant/v2.0"), join_everyone=True)
    directory = await Directory.of(world, "entra")
    await entra.sign_in(bob, "entra", sub="pairwise", preferred_username="Bob@corp.test", **claims)

    assert error_of(await directory.http.post("/Users", json=scim.user("bob", external_id))) == (409, "uniqueness")
    assert remedy in str(await last_attempt(world))

    await entra.sign_in(stranger(world), "entra", sub="pairwise", oid=OBJECT_ID)
    await directory.add_user("bob", OBJECT_ID)
    assert len(world.rows(User)) == 2


async def test_entras_default_mapping_is_refused_with_the_mend(world, provider, stack):
    provider("entra", Upstream(stack, "/tenant/v2.0"))
    directory = await Directory.of(world, "entra")

    refused = await directory.http.post("/Users", json=scim.user("bob", "bobs-mail-nickname"))

    assert error_of(refused) == (400, "invalidValue")
    assert "map objectId to externalId" in refused.json()["detail"]
    assert len(world.rows(User)) == 1


async def test_a_twin_is_provisioned_only_once_it_is_merged(world, directory, cli):
    add_twins(world, "bob", "corp")
    assert "two accounts" in (await directory.http.post("/Users", json=scim.user("bob", "bob"))).text

    cli("twin", "merge", "bob (corp)", "bob")
    await directory.set_active(await directory.add_user("bob", "bob"), False)

    assert users_by_name(world)["bob"].disabled


@pytest.mark.parametrize(
    ("invited", "status"),
    [({}, 201), ({"role": "admin"}, 409), ({"role": "viewer"}, 409), ({"email": "bob@partner.test"}, 409)],
)
async def test_creating_a_user_adopts_only_an_invitation_that_could_be_claimed(world, directory, invited, status):
    invited = {"name": "Robert", "email": NAME} | invited
    await post(world.api(), "users", **invited)

    answer = await directory.http.post("/Users", json=scim.user(emails=[{"value": invited["email"]}]))

    assert answer.status_code == status
    assert set(users_by_name(world)) == {"alice", "Robert"}


async def test_a_local_account_is_adopted_once_its_owner_has_linked_it_and_is_never_deleted(world, corp, directory):
    robert = world.add_user("Robert", email=NAME)
    assert error_of(await directory.http.post("/Users", json=scim.user())) == (409, "uniqueness")

    await corp.link(robert, "corp", **BOB)
    await directory.http.delete(f"/Users/{await directory.add_user()}")

    assert users_by_name(world)["Robert"].disabled
    assert world.rows(Identity) == []


@pytest.mark.parametrize("how", ["deactivated", "deleted", "taken from the group", "group deleted"])
async def test_a_leaver_is_refused_by_the_guard(world, corp, directory, bob, client, guarded, time, how):
    user_id = await directory.add_user()
    group_id = await directory.add_group("Staff", user_id)
    world.manage(resources.change, RESOURCE, groups=["corp/staff"])
    await corp.sign_in(bob, "corp", sub="b1")
    tokens = await client.connect(bob)
    guard = guarded()
    assert (await guard.call(tokens["access_token"])).status_code == 200

    if how == "deactivated":
        await directory.set_active(user_id, False)
    elif how == "taken from the group":
        await directory.change_members(group_id, "remove", user_id)
    else:
        await directory.http.delete(f"/Users/{user_id}" if how == "deleted" else f"/Groups/{group_id}")
    time.advance(2)

    assert (await guard.call(tokens["access_token"])).status_code == 401
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_nothing_stands_in_the_way_of_a_deactivation_and_nothing_else_undoes_it(world, corp, directory, bob, cli):
    path = f"/Users/{await directory.add_user()}"

    await directory.patch(path, {"op": "replace", "value": {"userName": "alice", "active": False}})
    await directory.http.put(path, json=scim.user())
    await directory.patch(path, {"op": "remove", "path": "active"})

    assert (await corp.sign_in(bob, "corp", **BOB)).status == 403
    assert "activate them there" in cli.fails("user", "enable", NAME)


@pytest.mark.parametrize(
    "with_it", [{"userName": "f" * 32 + NAME}, {"userName": "f" * 120}, {"emails": [{"value": "left in May"}]}]
)
async def test_a_leaver_may_get_any_name_or_address_as_they_are_deactivated(world, directory, with_it):
    path = f"/Users/{await directory.add_user()}"
    account_id = users_by_name(world)[NAME].id

    await directory.patch(path, {"op": "replace", "value": {"active": False} | with_it})

    assert [user.disabled for user in world.rows(User) if user.id == account_id] == [True]


async def test_a_newcomer_can_have_the_name_that_a_leaver_has_given_up(world, corp, directory, bob):
    path = f"/Users/{await directory.add_user()}"
    await directory.patch(path, {"op": "replace", "value": {"active": False, "userName": f"0a1b{NAME}"}})

    await directory.add_user(external_id="b2")

    assert (await corp.sign_in(bob, "corp", **BOB)).status == 403
    assert (await corp.sign_in(bob, "corp", **BOB | {"sub": "b2"})).status == 303


async def test_a_deleted_user_cannot_join_anew_until_they_are_provisioned_again(world, corp, directory, bob):
    await directory.http.delete(f"/Users/{await directory.add_user()}")

    assert "no longer has access" in (await corp.sign_in(bob, "corp", **BOB)).text

    await directory.add_user()
    assert (await corp.sign_in(bob, "corp", **BOB)).status == 303


@pytest.mark.parametrize("missed_by", ["a refusal", "a restore"])
async def test_scim_does_not_keep_in_someone_whose_deactivation_was_missed(
    start, stack, new_database, tmp_path, time, missed_by
):
    world = await start(secret_key="k" * 40)
    corp = Upstream(stack)
    settings = {"issuer": corp.issuer, "client_id": CLIENT_ID, "client_secret": SECRET, "allow_private": True}
    await post(world.api(), "providers", name="corp", max_age="1d", **settings)
    directory = await Directory.of(world, "corp")
    path = f"/Users/{await directory.add_user()}"
    await corp.sign_in(bob := stranger(world), "corp", **BOB)
    client = await world.register()
    tokens = await client.connect(bob)

    if missed_by == "a refusal":
        refused = await directory.http.patch(path, content='{"Operations": [{"path": "active", "value": false')
        assert refused.status_code == 400
    else:
        backup.back_up(world.instance, tmp_path / "backup", lambda *_: None)
        fresh = new_database(empty=True) | {"secret_key": "k" * 40}
        backup.restore(Settings(**fresh), tmp_path / "backup", lambda *_: None)
        world = await World.start(stack, **fresh)
        directory = Directory(world.connection(), world.issuer, directory.token)
        client = world.client(client.id)
    tokens = (await client.refresh(tokens)).json()
    assert "access_token" in tokens
    time.advance(DAY + 1)
    await directory.read(path)

    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_an_admin_can_enable_a_deactivated_user_once_scim_is_off(world, directory, cli):
    await directory.add_user(active=False)

    cli("provider", "remove-scim-token", "corp")
    cli("user", "enable", NAME)

    assert not users_by_name(world)[NAME].disabled


async def test_a_home_address_does_not_become_the_accounts(world, directory):
    await directory.add_user(userName="bob", emails=[{"value": "ceo@partner.test", "type": "home", "primary": True}])

    assert users_by_name(world)["bob"].email is None


@pytest.mark.parametrize("rule", ["7d1c3a52-60b4-4f0e-9a41-2c8e5b7f9d10", "corp/admins"])
async def test_a_display_name_does_not_pass_for_another_groups_id(world, provider, corp, directory, rule):
    provider(idp=corp, admin_groups=[rule])
    user_id = await directory.add_user()
    real = await directory.add_group("Admins", externalId="7d1c3a52-60b4-4f0e-9a41-2c8e5b7f9d10")

    await directory.add_group(rule, user_id)
    assert users_by_name(world)[NAME].role == "user"

    await directory.change_members(real, "add", user_id)
    assert users_by_name(world)[NAME].role == "admin"


@pytest.mark.parametrize(
    "naming_it", [("resource", "set", RESOURCE, "--group"), ("provider", "set", "corp", "--admin-group")]
)
async def test_a_new_group_does_not_inherit_a_deleted_groups_access(world, directory, cli, naming_it):
    user_id = await directory.add_user()
    group_id = await directory.add_group("R&D", user_id)
    world.manage(users.join, "alice", ["corp/r-d"])
    cli(*naming_it, "corp/r-d")

    await directory.http.delete(f"/Groups/{group_id}")
    await directory.add_group("R+D", user_id)

    assert users_by_name(world)[NAME].groups == ["corp/r-d-2"]
    assert users_by_name(world)["alice"].groups == []


async def test_an_operators_slips_are_pointed_out(world, directory, cli):
    await directory.add_group("IT", await directory.add_user())
    assert f"gives the admin role to {NAME}" in cli("provider", "set", "corp", "--admin-group", "corp/it")

    preview = cli("provider", "set", "corp", "--admin-group", "corp/itt", "--dry-run")

    assert "Did you mean corp/it?" in preview
    assert f"takes the admin role from {NAME}" in preview
    assert f"did you mean {NAME}?" in cli.fails("user", "disable", "bob")


async def test_a_change_that_touches_no_member_is_accepted(world, provider, corp, directory):
    await directory.add_user()
    group_id = await directory.add_group("Empty")

    provider(idp=corp, admin_groups=["Empty"])
    await directory.change_members(group_id, "remove", "nobody")

    assert users_by_name(world)[NAME].role == "user"


async def test_a_member_who_was_removed_here_does_not_block_changes_to_the_group(world, directory, cli):
    leaver, removed = [await directory.add_user(name, name) for name in ("bob", "cat")]
    group_id = await directory.add_group("Staff", leaver, removed)
    world.manage(users.remove, "cat@corp.test")

    assert (await directory.http.put(f"/Groups/{group_id}", json=scim.group("Staff", removed))).status_code == 200

    assert users_by_name(world)[NAME].groups == []


async def test_scim_does_not_undo_an_admins_disabling(world, directory):
    user_id = await directory.add_user()
    world.manage(users.disable, NAME)

    await directory.set_active(user_id, False)
    await directory.set_active(user_id, True)

    assert users_by_name(world)[NAME].disabled


async def test_grants_outlast_the_maximum_age_only_while_scim_is_in_use(world, provider, bob, client, time):
    corp = provider(max_age="1d")
    directory = await Directory.of(world, "corp")
    await directory.add_user()
    not_provisioned = stranger(world)
    await corp.sign_in(bob, "corp", **BOB)
    await corp.sign_in(not_provisioned, "corp", sub="c1", email="cat@corp.test", email_verified=True)
    tokens = await client.connect(bob)
    others = await client.connect(not_provisioned)

    for _ in range(3):
        time.advance(DAY / 2)
        await directory.read("/Users")
    tokens = (await client.refresh(tokens)).json()
    assert "access_token" in tokens
    assert refusal(await client.refresh(others)) == (400, "invalid_grant")

    time.advance(DAY + 1)
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_grant_from_before_provisioning_outlasts_the_maximum_age_too(world, provider, bob, client, time):
    corp = provider(max_age="1d")
    await corp.sign_in(bob, "corp", **BOB)
    tokens = await client.connect(bob)
    directory = await Directory.of(world, "corp")
    await directory.add_user()

    for _ in range(3):
        time.advance(DAY / 2)
        await directory.read("/Users")
        tokens = (await client.refresh(tokens)).json()
        assert "access_token" in tokens


async def test_scim_does_not_prolong_a_group_that_only_a_sign_in_claimed(world, provider, bob, client, time):
    corp = provider(max_age="1d", group_map={"Engineering": ["eng"]})
    directory = await Directory.of(world, "corp")
    await directory.add_user()
    await corp.sign_in(bob, "corp", **BOB, groups=["Engineering"])
    tokens = await client.connect(bob)

    time.advance(DAY + 1)
    await directory.read("/Users")

    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_logout_ends_a_provisioned_users_grants_and_leaves_their_groups(world, corp, directory, bob, client):
    await directory.add_group("Staff", await directory.add_user())
    await corp.sign_in(bob, "corp", **BOB)
    tokens = await client.connect(bob)

    await world.http.post("/providers/corp/logout", data={"logout_token": corp.sign(LOGOUT | {"sub": "b1"})})

    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    assert users_by_name(world)[NAME].groups == ["corp/staff"]


async def test_a_directorys_group_reaches_local_groups_and_the_admin_role_only_by_rules(
    world, provider, corp, directory
):
    world.manage(users.join, "alice", ["eng", "corp/ops"])
    user_id = await directory.add_user(roles=[{"value": "admin"}])
    group_ids = [await directory.add_group(name, user_id) for name in ("eng", "ops", "admin")]
    assert users_by_name(world)[NAME].groups == ["corp/admin", "corp/eng", "corp/ops-2"]
    assert users_by_name(world)[NAME].role == "user"

    provider(idp=corp, group_map={"eng": ["eng"]}, admin_groups=["admin"])
    assert "eng" in users_by_name(world)[NAME].groups
    assert users_by_name(world)[NAME].role == "admin"

    await directory.patch(f"/Groups/{group_ids[0]}", {"op": "replace", "path": "displayName", "value": "Builders"})
    await directory.change_members(group_ids[2], "remove", user_id)
    assert users_by_name(world)[NAME].groups == ["corp/eng", "corp/ops-2"]
    assert users_by_name(world)[NAME].role == "user"


async def test_a_directory_takes_back_only_what_it_gave_and_audits_each_user(world, provider, corp, directory):
    provider(idp=corp, group_map={"Engineering": ["eng"]}, admin_groups=["Engineering"])
    ids = [await directory.add_user(name, name) for name in ("bob", "cat")]
    await post(world.api(), "users/set", name=NAME, groups=["eng"], role="admin")

    await directory.change_members(await directory.add_group("Engineering", *ids), "remove", *ids)

    found = users_by_name(world)
    assert (found[NAME].groups, found[NAME].role) == (["eng"], "admin")
    assert (found["cat@corp.test"].groups, found["cat@corp.test"].role) == ([], "user")
    audited = (await world.api().get("/audit?action=user.groups&target=cat@corp.test")).json()["items"]
    assert [entry["actor"] for entry in audited] == ["provider:corp"] * 2
    assert audited[0]["details"]["changes"][0]["before"] == ["corp/engineering", "eng"]


async def test_the_directory_overrules_the_groups_that_a_sign_in_claims(world, provider, corp, directory, bob):
    provider(idp=corp, group_map={"Engineering": ["eng"]})
    user_id = await directory.add_user()
    await corp.sign_in(bob, "corp", **BOB, groups=["Engineering"])
    group_id = await directory.add_group("Engineering", user_id)

    await directory.change_members(group_id, "remove", user_id)
    assert users_by_name(world)[NAME].groups == []
    await corp.sign_in(stranger(world), "corp", **BOB, groups=["Engineering"])
    assert users_by_name(world)[NAME].groups == []


async def test_any_directory_name_gets_a_safe_name_of_its_own(world, directory, cli, tmp_path):
    names = ["R&D", "R/D", "Équipe réseau", "営業\u3000部", "開発", "<script>", "x" * 256, "x" * 100, "=1+1"]
    user_id = await directory.add_user()
    for name in names:
        await directory.add_group(name, user_id)

    ours = users_by_name(world)[NAME].groups
    assert len(ours) == len(names)
    assert {"corp/r-d", "corp/r-d-2", "corp/equipe-reseau"} < set(ours)
    assert [found["displayName"] for found in (await directory.read("/Groups"))["Resources"]] == names
    cli("resource", "set", RESOURCE, *(f"--group={name}" for name in ours))
    (tmp_path / "all.toml").write_text(cli("export"))
    assert "No differences" in cli("apply", tmp_path / "all.toml", "--prune")
    assert "provisions the group" in cli.fails("group", "remove", "corp/r-d")


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/Users", b"{", 400, "JSON"),
        ("POST", "/Users", b"[" * 100_000, 400, ""),
        ("POST", "/Users", b"\xff\xfe", 400, "JSON"),
        ("POST", "/Users", {"schemas": [scim.USER]}, 400, "userName"),
        ("POST", "/Users", scim.user("new", "n1", userName="a\0b"), 400, "name"),
        ("POST", "/Users", scim.user("new", "n\0"), 400, "externalId"),
        ("POST", "/Users", scim.user("new", "n1", userName="a\ud800"), 400, ""),
        ("POST", "/Users", scim.user("new", "n1", active="perhaps"), 400, "active"),
        ("POST", "/Users", scim.user("new", "n1", emails=[{"value": "no address"}]), 400, "no address"),
        ("POST", "/Users", scim.user("new", "n1", displayName="x" * 20_000), 400, "16 KiB"),
        ("POST", "/Users", scim.user("new"), 409, "externalId b1"),
        ("POST", "/Groups", scim.group("a\nb"), 400, "displayName"),
        ("POST", "/Groups", scim.group("STAFF"), 409, "staff"),
        ("PATCH", "/Users/{user}", [{"op": "move", "path": "active"}], 400, "op"),
        ("PATCH", "/Users/{user}", [{"op": "replace", "path": "emails[", "value": 1}], 400, "path"),
        (
            "PATCH",
            "/Users/{user}",
            [{"op": "replace", "value": {"displayName": "A", "userName": "alice"}}],
            409,
            "alice",
        ),
        ("GET", "/Users?filter=userName+is+bob", None, 400, "filter"),
        ("GET", "/Users?count=many", None, 400, "count"),
        ("DELETE", "/Users", None, 405, "method"),
        ("POST", "/Bulk", {}, 501, "Bulk"),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_bad_input_names_its_cause_and_changes_nothing(world, directory, method, path, body, status, cause):
    user_id = await directory.add_user()
    path = path.format(user=user_id, group=await directory.add_group("Staff", user_id))
    if isinstance(body, list):
        body = {"schemas": [scim.PATCH], "Operations": body}
    before = stored(world)

    answer = await directory.http.request(method, path, content=json.dumps(body) if isinstance(body, dict) else body)

    assert error_of(answer)[0] == status
    assert cause in answer.json()["detail"]
    assert stored(world) == before


async def test_a_filter_that_no_index_serves_is_refused_past_a_limit(directory, monkeypatch):
    monkeypatch.setattr(search, "MAX_EVALUATED", 2)
    ids = [await directory.add_user(name, name) for name in ("ann", "ben")]
    assert await directory.find("/Users", 'userName sw "a" or userName co "zz"') == ids[:1]

    await directory.add_user()

    assert error_of(await directory.http.get("/Users", params={"filter": 'userName sw "a"'})) == (400, "tooMany")
    assert await directory.find("/Users", 'userName eq "ben@corp.test" and active eq true') == ids[1:]


async def test_concurrent_requests_make_one_user_and_lose_no_change(world, corp, directory, bob):
    callback = await corp.callback_url(bob, "corp", BOB)
    creations = [directory.http.post("/Users", json=scim.user()) for _ in range(3)]
    *answers, signed_in = await asyncio.gather(*creations, bob.get(callback))
    assert sorted(answer.status_code for answer in answers) == [201, 409, 409]
    assert signed_in.status == 303
    assert len(world.rows(User)) == 2

    [user_id] = await directory.find("/Users", 'externalId eq "b1"')
    renaming = directory.patch(f"/Users/{user_id}", {"op": "replace", "path": "displayName", "value": "Rob"})
    await asyncio.gather(directory.set_active(user_id, False), renaming)
    changed = await directory.read(f"/Users/{user_id}")
    assert (changed["active"], changed["displayName"]) == (False, "Rob")

    ids = [await directory.add_user(name, name) for name in "xyz"]
    group_id = await directory.add_group("Staff")
    await asyncio.gather(*(directory.change_members(group_id, "add", one) for one in ids))
    assert await directory.member_ids(group_id) == set(ids)


async def test_the_providers_page_shows_the_last_request_and_the_last_failure(world, corp):
    root = world.add_user("root", role="admin")
    token = shown_once(await do(root, "providers/scim-token", at={"name": "corp"}))
    directory = Directory(world.connection(), world.issuer, token)
    await directory.http.post("/Users", json=scim.user(userName="alice"))
    await directory.http.get("/Users/made-up")

    page = await root.open("/admin/providers/show?name=corp")

    assert "Last requestGET /Users/made-up" in page.text
    assert "Last failurePOST /Users" in page.text
    assert "Another account here has the user name alice" in page.text
    assert "link this provider" in page.text


async def test_removing_the_provider_ends_its_token_users_and_groups(world, directory):
    await directory.add_group("Staff", await directory.add_user())

    world.manage(providers.remove, "corp")

    assert error_of(await directory.http.get("/Users")) == (401, None)
    assert users_by_name(world)[NAME].disabled
    assert users_by_name(world)[NAME].groups == []


async def test_a_user_whom_an_admin_enabled_can_be_deactivated_again(world, cli, corp, directory):
    user_id = await directory.add_user()
    await directory.set_active(user_id, False)
    cli("provider", "remove-scim-token", "corp")
    cli("user", "enable", "bob@corp.test")

    await (await Directory.of(world, "corp")).set_active(user_id, False)
    assert users_by_name(world)["bob@corp.test"].disabled


async def test_losing_a_group_that_a_tool_rule_held_back_is_announced(world, api, corp, directory):
    await post(api, "webhooks", url="https://hooks.test/x")
    group_id = await directory.add_group("Interns", await directory.add_user())
    add_rule(world, "class:write", "deny", groups=["corp/interns"])

    preview = await post(api, "providers/remove?dry_run=true", name="corp")
    assert "This widens access" in str(preview["effect"]["notes"])
    await directory.http.delete(f"/Groups/{group_id}")
    [delivery] = world.rows(Delivery)
    assert "tool-rule.widened" in delivery.body


@pytest.mark.parametrize("count", [101, 2400])
async def test_a_patch_of_too_many_operations_is_refused_unread_and_its_deactivation_applies(directory, count):
    user_id = await directory.add_user()
    emails = [{"op": "add", "path": "emails", "value": [{"value": f"{n}@corp.test"}]} for n in range(count)]

    refused = await directory.try_patch(
        f"/Users/{user_id}", *emails, {"op": "replace", "path": "active", "value": False}
    )

    assert refused.status_code == 400
    assert "may have 100 operations" in refused.json()["detail"]
    assert (await directory.read(f"/Users/{user_id}"))["active"] is False


async def test_a_patch_may_name_many_members_one_at_a_time(directory):
    user_id = await directory.add_user()
    group_id = await directory.add_group("staff", user_id)
    removals = [{"op": "remove", "path": f'members[value eq "{one}"]'} for one in (*range(200), user_id)]

    await directory.patch(f"/Groups/{group_id}", *removals)

    assert await directory.member_ids(group_id) == set()
