"""Users' folders over time: among replicas, after a server's move, and after their user."""

import asyncio
import re
import subprocess
from pathlib import Path

import pytest
from playwright.async_api import expect

from authsrv.cli import live_file
from authsrv.protocol.errors import InputError
from authsrv.server.core import root_key
from authsrv.user_folders import TRIAL_USER
from tests.support.browser import look, sign_in
from tests.support.processes import as_account
from tests.support.stdio import Obedient, install_obedient, token_of
from tests.support.world import ISSUER, World

TIME = '[[upstream]]\nname = "time"\ncommand = "uvx mcp-server-time"\n'


@pytest.fixture
def data(world):
    return world.instance.settings.data_dir


def make(folder):
    folder.mkdir(parents=True)
    (folder / "note").write_text("text")
    return folder


@pytest.mark.sql
async def test_a_replica_with_another_data_folder_is_refused_with_the_mend(world, read, stack, tmp_path):
    settings = world.instance.settings
    url = settings.database_url or f"sqlite:///{settings.sqlite_file}"
    same = {"database_url": url, "secret_key": root_key.secret_key(settings)}
    sharing = await World.start(stack, data_dir=settings.data_dir, **same)
    apart = await World.start(stack, data_dir=tmp_path / "another folder", **same)
    live_file.register(world.instance, read(TIME))

    live_file.register(sharing.instance, read(TIME))
    live_file.register(apart.instance, read(TIME + "unconfined = true"))
    with pytest.raises(InputError, match="Give every replica the same folder") as refused:
        live_file.register(apart.instance, read(TIME))
    subprocess.run(["sh", "-c", str(refused.value).partition("run: ")[2]], check=True)
    live_file.register(apart.instance, read(TIME))


async def test_a_served_resource_takes_its_folders_along_when_it_moves(world, read, cli, data):
    live_file.register(world.instance, read(TIME))
    make(data / "homes/time+mcp/alice")
    make(data / f"homes/clock+mcp/{TRIAL_USER}+7")
    move = ["resource", "move", f"{ISSUER}/time/mcp", f"{ISSUER}/clock/mcp"]

    assert f"Users' files move to {data}/homes/clock+mcp" in cli(*move, "--dry-run")
    assert (data / "homes/time+mcp/alice/note").exists()
    cli(*move)
    assert (data / "homes/clock+mcp/alice/note").exists()


async def test_a_removed_users_folders_are_named_and_can_be_deleted(world, cli, data, tmp_path):
    ids = {}
    for name in ("bob", "carol"):
        ids[name] = cli("user", "add", name, "--json")["id"]
    bobs = [make(data / path / f"{ids['bob']}{suffix}") for path, suffix in (("users/a", ""), ("homes/b", "+7"))]
    bobs_draft = make(data / "tmp/a" / ids["bob"])
    others = [make(data / "users/a" / ids["carol"]), make(data / "homes/a/+shared"), make(tmp_path / "outside")]
    (bobs[0] / "link").symlink_to(others[-1])
    bobs[1].chmod(0o500)

    assert "belong to the user bob; remove the user first" in cli.fails("folder", "remove", ids["bob"])
    assert f"give their id, {ids['bob']}" in cli.fails("folder", "remove", "bob")
    assert f"Their files stay in {bobs[0]}, {bobs[1]}." in cli("user", "remove", "bob", "--dry-run")
    command = re.search("`authsrv (folder remove .*)`", cli("user", "remove", "bob"))[1].split()
    listed = [(row["kind"], row["name"], row["paths"]) for row in cli("folder", "list", "--json")]
    assert listed == [("removed", "", list(map(str, bobs))), ("user", "carol", [str(others[0])])]
    cli(*command, "--dry-run")
    assert bobs[0].exists()
    await asyncio.to_thread(cli, *command)

    assert [folder.exists() for folder in (*bobs, bobs_draft)] == [False] * 3
    assert [(folder / "note").exists() for folder in others] == [True] * 3
    assert "no folder belongs to" in cli.fails(*command)
    assert cli("audit", "list", "--json")[0]["action"] == "folder.remove"


@pytest.mark.parametrize("owner", ["", "..", "../users", "+shared", "*"])
async def test_only_an_owners_id_deletes_anything(cli, data, owner):
    folder = make(data / "homes/a/+shared")

    assert cli.fails("folder", "remove", owner)
    assert folder.exists()


def test_folders_that_a_user_has_locked_stop_neither_a_backup_nor_their_deletion(live):
    live.add_user("alice")
    live.authsrv = [*as_account("ordinary"), *live.authsrv]
    home = Path(live.database["data_dir"], "homes/a/gone")
    make(home / "read-only").chmod(0o500)
    make(home / "locked").chmod(0)

    backup = live.run("backup", "backup")
    live.cli("folder", "remove", "gone")

    assert "and 1 file" in backup.stdout
    assert f"{home}/locked is left out: Permission denied" in backup.stderr
    assert not home.exists()


async def test_an_admin_sees_what_is_confined_and_deletes_a_leavers_files(live, http, browser):
    shared = make(live.folder / "team")
    script = install_obedient(live.folder / "app")
    (live.folder / "proxy.toml").write_text(
        f'command = "python3 {script} {shared}"\n'
        '[[upstream]]\nname = "safe"\n[[upstream]]\nname = "free"\nunconfined = true'
    )
    live.add_user("root", role="admin")
    live.add_user("bob")
    issuer = live.serve("--proxy", "proxy.toml")
    url = f"{issuer}/safe/mcp"
    home = await Obedient(http(), url, await token_of(live, http, url, "bob")).value("Path.home()")
    await Obedient(http(), url, await token_of(live, http, url, "root")).value("1")
    page = await browser.new_page()

    await page.goto(f"{issuer}/admin/resources/show?url={issuer}/free/mcp")
    await sign_in(page, "root")
    await expect(page.get_by_text("It is not confined.")).to_be_visible()
    await look(page, "resource-unconfined")
    await page.goto(f"{issuer}/admin/resources/show?url={url}")
    await expect(page.get_by_text(f"All its users can read and change {shared}.")).to_be_visible()
    await look(page, "resource-confined")

    await page.goto(f"{issuer}/admin/users/show?name=bob")
    await page.get_by_role("button", name="Remove", exact=True).click()
    await expect(page.get_by_text(f"Their files stay in {home}.")).to_be_visible()
    await look(page, "user-remove-folders")
    await page.get_by_role("button", name="Confirm").click()
    await page.goto(f"{issuer}/admin/folders")
    await look(page, "folders")
    await page.get_by_role("link", name="See who that was").click()
    await expect(page.get_by_role("row").filter(has_text="user.remove")).to_contain_text("bob")
    await page.go_back()
    await page.get_by_role("button", name="Delete", exact=True).click()
    await look(page, "folders-remove")
    await page.get_by_role("button", name="Confirm").click()

    await expect(page.get_by_role("row")).to_have_count(2)
    assert len(live.cli("folder", "list", "--json")) == 1
