"""`serve --proxy` follows its file, and learns its commands' tools by itself."""

import asyncio
import json
import os
import stat
import sys

import pytest

from authsrv import clock, per_user_paths, user_folders
from authsrv.server.core import root_key
from authsrv.server.core.db.models import Resource
from authsrv.server.core.settings import Settings
from authsrv.server.manage.system import backup
from authsrv.server.resources import built_in
from tests.served.conftest import load_file
from tests.support.console import post
from tests.support.guarded import bearer
from tests.support.stdio import Obedient, Session, eventually, install_obedient, is_running, scripted


def command(**options):
    program, *args = scripted()
    return {"command": program, "args": args, "everyone": True} | options


@pytest.fixture
def write(tmp_path):
    def write_file(servers):
        (tmp_path / "new").write_text(servers if isinstance(servers, str) else json.dumps({"mcpServers": servers}))
        (tmp_path / "new").replace(tmp_path / "servers.json")

    return write_file


@pytest.fixture
def serve(world, start_serving, tmp_path):
    return lambda servers: start_serving(world, load_file(world, tmp_path, servers))


async def session_at(serving, name):
    return Session(serving.http, f"/{name}/mcp", bearer(await serving.token(name)))


async def once_it_warns(serving, words):
    async def warns():
        return words in str((await serving.api.get("/overview")).json()["warnings"])

    await eventually(warns)


async def test_a_change_keeps_calls_and_untouched_processes(serve, write):
    serving = await serve({"same": command(), "changed": command(), "removed": command()})
    sessions = {name: await session_at(serving, name) for name in ("same", "changed", "removed")}
    pids = {name: await session.pid() for name, session in sessions.items()}
    under_way = asyncio.create_task(sessions["changed"].call("slow", seconds=1))

    write({"same": command(), "changed": command(env={"NEW": "yes"}), "added": command(everyone=False)})

    assert (await serving.once("added", health="ready"))["who"] == "admins"
    assert await under_way == "done"
    assert await sessions["same"].pid() == pids["same"]
    assert (await sessions["changed"].call("describe"))["env"]["NEW"] == "yes"
    assert (await sessions["removed"].send("ping")).status_code == 404
    await eventually(lambda: not is_running(pids["removed"]) and not is_running(pids["changed"]))
    assert await serving.status("removed") == {}
    await serving.once("same", processes=1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ('{"mcpServers": {', "the JSON is broken"),
        ("", "servers.json is empty"),
        ({"other": command(), "bad": {"comand": "a"}}, "Did you mean command?"),
        ({"other": command(), "admin": command()}, "clashes with one of"),
        ({"other": command(), "wiki": command()}, "served from the database already"),
    ],
)
async def test_a_mistake_is_logged_shown_and_changes_nothing(serve, write, stand_in, caplog, mistake, words):
    serving = await serve({"time": command()})
    await serving.add("wiki", stand_in().url)
    session = await session_at(serving, "time")
    pid = await session.pid()

    write(mistake)

    await once_it_warns(serving, words)
    assert words in caplog.text
    assert await session.pid() == pid
    assert await serving.status("other") == {}
    assert await serving.says("wiki", await serving.token("wiki")) == "notes"


async def test_the_last_server_can_be_disabled_and_a_mended_file_clears_the_warning(serve, write):
    serving = await serve({"time": command()})
    session = await session_at(serving, "time")
    write("{")
    await once_it_warns(serving, "not reloaded")

    write({"time": command(disabled=True)})

    async def has_no_warning():
        return "not reloaded" not in (await serving.api.get("/overview")).text

    await eventually(has_no_warning)
    assert (await session.send("ping")).status_code == 404


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"args": scripted("modern")[1:]}])
async def test_a_commands_tools_are_learned_by_a_process_that_leaves_nothing(world, serve, options):
    serving = await serve({"time": command(**options)})

    assert await serving.once_learned("time")

    await serving.once("time", health="ready", processes=0)
    owners = {folder.name for folder in world.instance.settings.data_dir.glob("*/*/*/")}
    assert owners <= {user_folders.SHARED_OWNER}


async def test_what_a_killed_trial_run_left_is_deleted_a_day_later(world, serve):
    homes = world.instance.settings.data_dir / "homes/time+mcp"
    ages = {f"{user_folders.TRIAL_USER}+old": 25, f"{user_folders.TRIAL_USER}+recent": 23, "alice+7": 25}
    for owner, hours in ages.items():
        (homes / owner).mkdir(parents=True)
        os.utime(homes / owner, (0, clock.now() - hours * 3600))

    serving = await serve({"time": command()})
    await serving.once("time", health="ready")

    assert sorted(os.listdir(homes)) == [f"{user_folders.TRIAL_USER}+recent", "alice+7"]


async def test_tools_are_learned_though_a_trial_runs_files_cannot_be_deleted(serve, monkeypatch, caplog):
    def refuse(path):
        raise PermissionError(path)

    monkeypatch.setattr(user_folders.shutil, "rmtree", refuse)

    serving = await serve({"time": command()})

    assert await serving.once_learned("time")
    assert "a trial run's files are left" in caplog.text


async def test_a_command_that_cannot_start_is_failing_before_anyone_calls(serve):
    serving = await serve({"absent": {"command": "no-such-program"}, "exits": {"command": "false"}})

    assert "no-such-program was not found" in (await serving.once("absent", health="failing"))["why"]
    assert "exit" in (await serving.once("exits", health="failing"))["why"]


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_pause_ends_a_call_and_the_process_and_starts_none(serve, is_shared):
    serving = await serve({"time": command(shared=is_shared)})
    session = await session_at(serving, "time")
    pid = await session.pid()
    busy = asyncio.create_task(session.send("tools/call", name="slow", arguments={"seconds": 99}))
    await asyncio.sleep(0.1)

    await post(serving.api, "resources/pause", url="time", reason="It leaks")

    assert "It leaks" in (await busy).text
    await eventually(lambda: not is_running(pid))
    assert "It leaks" in str(await session.try_call("describe"))
    await serving.once("time", health="paused", why="It leaks", processes=0)
    await post(serving.api, "resources/resume", url="time")

    async def runs():
        return "paused" not in str(await session.try_call("describe"))

    await eventually(runs)


async def test_no_stored_upstream_can_take_the_path_of_a_server_in_the_file(serve, stand_in):
    url = stand_in().url
    elsewhere = {"url": url, "resource": "https://mcp.corp.test/docs/mcp"}
    serving = await serve({"wiki": {"url": url, "groups": ["hr"]}, "Old": elsewhere})
    await serving.once("wiki", health="ready")

    removed = await post(serving.api, "resources/remove", url="wiki")

    assert "with no rules and no pause" in str(removed["effect"]["notes"])
    for name, words in (("wiki", "from its file"), ("docs", "is the path of old")):
        refused = await serving.api.post("/resources", json={"url": name, "upstream": url, "allow_private": True})
        assert words in refused.json()["error_description"]


async def test_a_new_entry_with_a_like_name_takes_no_other_servers_settings(world, serve, stand_in, tmp_path):
    entry = {"url": stand_in().url}
    load_file(world, tmp_path, {"company-database-production-read": entry})

    serving = await serve({"company-database-production-write": entry})

    assert (await serving.status("company-database-product-2"))["who"] == "admins"


def obedient(script, *arguments):
    return {"command": sys.executable, "args": ["-S", str(script), *map(str, arguments)], "everyone": True}


async def obedient_at(serving, name, user):
    serving.user = user
    return Obedient(serving.http, f"/{name}/mcp", bearer(await serving.token(name)))


async def test_users_files_are_closed_to_older_processes_and_after_their_entry_is_gone(
    world, serve, write, tmp_path_factory, cli, caplog
):
    folder = tmp_path_factory.mktemp("servers")
    (folder / "diaries").mkdir()
    script = install_obedient(folder)
    other = obedient(script, "other")
    serving = await serve({"other": other})
    uma, bob = serving.user, world.add_user("bob")
    bobs = await obedient_at(serving, "other", bob)
    assert await bobs.value("1") == 1

    write({"other": other, "diary": obedient(script, folder / "diaries/{user_id}")})
    await serving.once("diary", health="ready")
    umas = await obedient_at(serving, "diary", uma)
    diary = await umas.value("file = Path(sys.argv[1], 'diary'); file.write_text('her secret'); str(file)")
    assert await bobs.run(f"open({diary!r}).read()") == {"error": "EACCES"}

    write({"other": other})
    await serving.once("other", health="ready")
    await eventually(lambda: len(serving.front._combined.proxy.upstreams) == 1)
    bobs = await obedient_at(serving, "other", bob)
    assert await bobs.run(f"open({diary!r}).read()") == {"error": "EACCES"}
    assert "where an earlier server kept each user's own files" in caplog.text

    cli("backup", folder / "backup")
    key = root_key.secret_key(world.instance.settings)
    new_host = tmp_path_factory.mktemp("restored")
    restored = Settings(data_dir=new_host / "data", database_url=f"sqlite:///{new_host}/db", secret_key=key)
    backup.restore(restored, folder / "backup", lambda *_: None)
    assert per_user_paths.recorded(restored.data_dir) == [str(folder / "diaries/{user_id}")]
    assert stat.S_IMODE(restored.data_dir.stat().st_mode) == 0o700


@pytest.mark.parametrize("unconfined", [False, True])
async def test_users_earlier_files_stay_closed_after_an_entry_that_no_user_started(
    serve, write, tmp_path_factory, unconfined
):
    folder = tmp_path_factory.mktemp("servers")
    diary = folder / "diaries" / ("a" * 24) / "diary"
    diary.parent.mkdir(parents=True)
    diary.write_text("her secret")
    script = install_obedient(folder)
    other = obedient(script, "other")
    diaries = obedient(script, folder / "diaries/{user_id}") | {"unconfined": unconfined}
    serving = await serve({"other": other, "diary": diaries})

    write({"other": other})
    await eventually(lambda: len(serving.front._combined.proxy.upstreams) == 1)

    umas = await obedient_at(serving, "other", serving.user)
    assert await umas.run(f"open({str(diary)!r}).read()") == {"error": "EACCES"}


async def test_a_server_of_the_file_is_moved_only_once_it_is_not_served_and_keeps_its_files(world, serve, write):
    serving = await serve({"memory": command()})
    await serving.once("memory", health="ready")
    move = {"url": "memory", "new_url": f"{world.issuer}/brain/mcp"}
    built_in.upstreams_by_key = {}  # As in the command line's process.
    assert "is serving it" in (await serving.api.post("/resources/move", json=move)).text
    users = world.instance.settings.data_dir / "users"
    (users / "memory+mcp/uma").mkdir(parents=True)

    write({"brain": command()})
    await serving.once("brain", health="ready", processes=0)
    await serving.front.aclose()
    built_in.upstreams_by_key = {}
    (users / "brain+mcp").mkdir(exist_ok=True)
    await post(serving.api, "resources/remove", url="brain")
    await post(serving.api, "resources/move", **move)

    assert (users / "brain+mcp/uma").is_dir()
    assert f"files stay in {users / 'brain+mcp'}" in str(await post(serving.api, "resources/remove", url="memory"))


@pytest.mark.parametrize("restriction", [{"admins_only": True}, {"groups": ["eng"]}])
async def test_an_exported_restriction_outlasts_the_first_start_with_an_entry_for_everyone(
    world, start, tmp_path, restriction
):
    load_file(world, tmp_path, {"memory": command()})
    await post(world.api(), "resources/set", url="memory", **restriction)
    exported = (await world.api().get("/configuration")).json()["toml"]
    production = await start(issuer="https://production.test")
    await post(production.api(), "configuration/apply", toml=exported)

    def who():
        [memory] = [resource for resource in production.rows(Resource) if resource.short_name == "memory"]
        return {name: getattr(memory, name) for name in ("admins_only", "groups") if getattr(memory, name)}

    for _ in range(2):
        load_file(production, tmp_path, {"memory": command()})
        assert who() == restriction
    load_file(production, tmp_path, {"memory": command(everyone=False, groups=["ops"])})
    assert who() == {"groups": ["ops"]}


async def test_an_entry_narrows_a_restriction_from_before_its_first_start(world, tmp_path):
    await post(world.api(), "resources", url=f"{world.issuer}/memory/mcp", groups=["eng", "contractors"])

    load_file(world, tmp_path, {"memory": command(everyone=False, groups=["eng"])})

    assert [resource.groups for resource in world.rows(Resource) if resource.served_path] == [["eng"]]


async def test_an_entry_that_comes_back_for_everyone_opens_its_server(world, tmp_path):
    first = {"first": command()}
    for servers in (first, first | {"memory": command(everyone=False)}, first, first | {"memory": command()}):
        load_file(world, tmp_path, servers)

    assert not any(resource.admins_only for resource in world.rows(Resource))
