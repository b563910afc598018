"""What an earlier release stored opens whole in this one."""

import gzip
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pyotp
import pytest

from authsrv import clock
from authsrv.server.core.db import engine, migrate
from authsrv.server.core.db.models import Resource
from authsrv.server.core.settings import Settings
from authsrv.server.manage.system import backup
from authsrv.server.resources import stored
from tests.support.approvals import Agent
from tests.support.apps import claims_of, refusal
from tests.support.guarded import bearer
from tests.support.portal import with_member_token
from tests.support.scim import Directory
from tests.support.tools import ToolServer
from tests.support.vendor import Vendor
from tests.support.world import DAY, World

pytestmark = pytest.mark.sql

RELEASES = Path(__file__).parent


@pytest.fixture(params=["database", "backup"])
def source(request):
    return request.param


@pytest.fixture
def open_release(source, stack, tmp_path, new_database, time):
    """Returns a World on the release's data, and what is known of that data."""

    async def open_it(release, after):
        known = json.loads((release / "known.json").read_text())
        time.advance(known["made_at"] + after - clock.now())
        settings = {"secret_key": known["secret_key"], "data_dir": tmp_path}
        if source == "backup":
            settings |= new_database(empty=True)
            backup.restore(Settings(**settings), next(release.glob("*backup*")), lambda *_: None)
        else:
            (tmp_path / "authsrv.db").write_bytes(gzip.decompress((release / "authsrv.db.gz").read_bytes()))
        world = await World.start(stack, **settings)
        world.resource_secret = known["resource_secret"]
        return world, known

    return open_it


@pytest.mark.parametrize("release", sorted(RELEASES.glob("[0-9]*")), ids=lambda path: path.name)
async def test_a_releases_data_still_signs_in_and_refreshes(release, open_release):
    world, known = await open_release(release, after=DAY)
    client = world.publish()

    token = (await client.refresh(known["tokens"])).json()["access_token"]
    assert (await world.introspect(token))["groups"] == ["eng"]
    assert refusal(await client.refresh(known["revoked"])) == (400, "invalid_grant")
    assert (await world.introspect(known["personal_token"]))["active"]
    assert (await world.client(*known["machine"]).post("/token", grant_type="client_credentials")).status_code == 200
    form = {"service": "weather", "token": token}
    released = await world.http.post("/connections", data=form, headers=bearer(world.resource_secret))
    assert released.json()["credential"] == "alice's key"

    alice = world.person("alice")
    bob = world.person("bob")
    assert "Zoë's app" in (await alice.open("/admin/rules")).text
    assert "refresh_token" in await client.connect(alice, prompt="consent")
    asked = await bob.get((await bob.open("/account")).location)
    done = await bob.submit(asked, "/second-factor", code=pyotp.TOTP(known["totp"]).at(int(clock.now())))
    assert "Your account" in (await bob.get(done.location)).text


async def test_what_0_2_0_added_still_works(open_release, source):
    world, known = await open_release(RELEASES / "0.2.0", after=60)
    client = world.client(known["client_id"])

    directory = Directory(world.connection(), world.issuer, known["scim_token"])
    [group] = (await directory.read("/Groups"))["Resources"]
    assert (group["displayName"], len(group["members"])) == ("Finance", 1)

    assert claims_of((await client.refresh(known["shop"]["tokens"])).json()["access_token"])["org_id"] == "1"
    apps = await world.http.get("/providers/shop/grants?subject=7", headers=bearer(known["shop"]["secret"]))
    assert len(apps.json()["grants"]) == 1

    vendor = Vendor(world)
    vendor.clients = known["tracker"]["clients"]
    form = {"service": "tracker", "token": known["tracker"]["tokens"]["access_token"]}
    released = await world.http.post("/connections", data=form, headers=bearer(known["tracker"]["resource_secret"]))
    assert released.json()["credential"]
    client.resource = "https://tracker.test/mcp"
    assert await vendor.connect(client, world.add_user("carol"))
    assert vendor.registrations == []

    api = world.api()
    assert [call["outcome"] for call in (await api.get("/calls")).json()["items"]] == ["waiting", "ok"]
    assert len((await api.get("/tools")).json()["items"]) == 3
    link = await Agent(ToolServer(world), known["tokens"]["access_token"]).asks()
    assert (link == known["approval"]) == (source != "backup")  # A backup holds no approvals.
    assert "a member of corp/finance" in (await world.person("alice").open(link)).text


async def test_what_0_3_0_added_still_works(open_release, source):
    world, known = await open_release(RELEASES / "0.3.0", after=10)
    api = world.api()

    portal = world.client(known["portal"]["client_id"])
    portal.resource = f"{world.issuer}/all/mcp"
    refreshed = await portal.refresh(known["portal"]["tokens"])
    members = [f"{world.issuer}/{name}/mcp" for name in ("wiki", "crm")]
    assert [with_member_token(world, refreshed, url).status_code for url in members] == [200, 400]
    by_name = {row.short_name: row for row in world.rows(Resource)}
    assert stored.read_credential(world.instance, by_name["wiki"]) == "the wiki's key"
    assert (by_name["crm"].pause_reason, by_name["payments"].public_tools) == ("stocktaking", ["read_note"])
    assert [row["server"] for row in (await api.get("/access", params={"user": "gus"})).json()["items"]] == ["wiki"]
    assert [hook["events"] for hook in (await api.get("/webhooks")).json()["items"]] == [["call.*"]]
    [paid] = (await api.get("/calls", params={"tool": "pay", "outcome": "ok"})).json()["items"]
    assert paid["arguments"] == {"amount": 600}

    payments = {"resource": "https://payments.test/mcp", "secret": known["payments"]["resource_secret"], "scopes": []}
    agent = Agent(ToolServer(world, **payments), known["payments"]["tokens"]["access_token"])
    assert await agent.runs("pay", {"amount": 5})
    assert await agent.runs("pay", {"amount": 600, "memo": "more"}) == (source != "backup")
    assert "a day" in await agent.says("add_note")
    if source == "backup":
        assert (world.instance.settings.data_dir / "users/wiki/alice/note").read_text() == "Zoë's note"


async def test_the_audit_log_of_0_2_0_finds_what_was_done_to_a_user(open_release):
    world, _ = await open_release(RELEASES / "0.2.0", after=60)

    found = (await world.api().get("/audit", params={"q": "alice"})).json()["items"]

    assert {"consent.allow", "user.add", "grant.revoke"} <= {entry["action"] for entry in found}


def test_a_restore_stores_every_value_as_it_was(tmp_path):
    """This reads the files directly, since the ORM hides some differences, as that of NULL from JSON's null."""
    release = RELEASES / "0.3.0"
    key = json.loads((release / "known.json").read_text())["secret_key"]
    (tmp_path / "authsrv.db").write_bytes(gzip.decompress((release / "authsrv.db.gz").read_bytes()))
    migrate.upgrade(engine.locate(Settings(data_dir=tmp_path)))
    backup.restore(Settings(data_dir=tmp_path / "new", secret_key=key), release / "authsrv.backup", lambda *_: None)

    def contents(folder):
        with closing(sqlite3.connect(folder / "authsrv.db")) as database:
            names = {name for [name] in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            changed_on_purpose = {"approvals", "audit", "state", "sqlite_sequence", "identities"}
            return {name: set(database.execute(f"SELECT * FROM {name}")) for name in names - changed_on_purpose}

    assert contents(tmp_path / "new") == contents(tmp_path)


@pytest.mark.parametrize(("before", "release", "tables"), [("0.1.0", "0.2.0", 11), ("0.2.0", "0.3.0", 8)])
def test_a_release_has_rows_in_every_table_that_it_added(tmp_path, before, release, tables):
    def row_counts(release):
        (tmp_path / release).write_bytes(gzip.decompress((RELEASES / release / "authsrv.db.gz").read_bytes()))
        with closing(sqlite3.connect(tmp_path / release)) as database:
            names = [name for [name] in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            return {name: database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in names}

    earlier = row_counts(before)
    added = {name: rows for name, rows in row_counts(release).items() if name not in earlier}
    assert len(added) >= tables
    assert [name for name, rows in added.items() if not rows] == []


def test_an_upgrade_is_announced_once_and_a_new_database_is_not(tmp_path, caplog):
    (tmp_path / "authsrv.db").write_bytes(gzip.decompress((RELEASES / "0.1.0/authsrv.db.gz").read_bytes()))

    for data_dir in (tmp_path, tmp_path, tmp_path / "new"):
        migrate.upgrade(engine.locate(Settings(data_dir=data_dir)))

    [said] = [record.message for record in caplog.records if record.name == migrate.__name__]
    assert "Upgraded the database from schema 0001" in said


def test_the_upgrade_finds_who_made_each_api_key(tmp_path):
    file = tmp_path / "authsrv.db"
    file.write_bytes(gzip.decompress((RELEASES / "0.2.0/authsrv.db.gz").read_bytes()))
    with closing(sqlite3.connect(file)) as database, database:
        [[key_name]] = database.execute("SELECT name FROM api_keys LIMIT 1")
        made = [("user:alice", "a key that is gone"), ("api-key:a key that is gone", key_name)]
        adding = "INSERT INTO audit (at, actor, action, target, details) VALUES (0, ?, 'api_key.add', ?, '{}')"
        database.executemany(adding, made)

    migrate.upgrade(engine.locate(Settings(data_dir=tmp_path)))

    with closing(sqlite3.connect(file)) as database:
        makers = database.execute("SELECT k.name, u.name FROM api_keys k JOIN users u ON u.id = k.maker_id").fetchall()
    assert makers == [(key_name, "alice")]


def test_the_upgrade_mends_what_an_earlier_restore_wrote_for_null(tmp_path):
    file = tmp_path / "authsrv.db"
    file.write_bytes(gzip.decompress((RELEASES / "0.2.0/authsrv.db.gz").read_bytes()))
    with closing(sqlite3.connect(file)) as database, database:
        unlimited = database.execute("UPDATE clients SET only_resources = 'null' WHERE only_resources IS NULL").rowcount

    migrate.upgrade(engine.locate(Settings(data_dir=tmp_path)))

    with closing(sqlite3.connect(file)) as database:
        [[now_null]] = database.execute("SELECT count(*) FROM clients WHERE only_resources IS NULL")
    assert now_null == unlimited > 0


def test_a_dry_run_and_a_backup_do_not_upgrade_and_the_last_backup_of_a_release_is_kept(live, tmp_path):
    release = RELEASES / "0.2.0"
    data = tmp_path / "old"
    data.mkdir()
    (data / "authsrv.db").write_bytes(gzip.decompress((release / "authsrv.db.gz").read_bytes()))
    nightly = Path(shutil.copy(release / "backup.gz", tmp_path / "nightly"))
    env = {name: value for name, value in live.env.items() if not name.startswith("AUTHSRV_")}
    env |= {
        "AUTHSRV_DATA_DIR": str(data),
        "AUTHSRV_SECRET_KEY": json.loads((release / "known.json").read_text())["secret_key"],
    }

    def run(*arguments):
        return subprocess.run([*live.authsrv, *arguments], env=env, capture_output=True, text=True).stderr

    assert "would upgrade it" in run("group", "add", "staff", "--dry-run")
    assert "would upgrade it" in run("backup", nightly)
    assert migrate.stored_revision(engine.locate(Settings(data_dir=data))) == "0008"
    assert "Upgraded" in run("user", "list")
    assert "is kept as" in run("backup", nightly)
    assert (tmp_path / "nightly.schema-0008").read_bytes() == (release / "backup.gz").read_bytes()
