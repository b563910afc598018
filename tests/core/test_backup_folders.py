"""Users' folders in a backup."""

import os
import socket
from contextlib import suppress

import pytest

from authsrv.protocol.errors import InputError
from authsrv.server.core import data_folder, root_key
from authsrv.server.core.settings import Settings
from authsrv.server.manage.system import backup, backup_folders, backup_format
from authsrv.server.manage.system.backup_format import Record
from authsrv.user_folders import TRIAL_USER
from tests.support.world import World


@pytest.fixture
def data(world):
    return world.instance.settings.data_dir


@pytest.fixture
def file(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def restore(world, file, tmp_path):
    """Restore onto a new folder, and return its settings."""

    def run():
        settings = {"data_dir": tmp_path / "new", "secret_key": root_key.secret_key(world.instance.settings)}
        settings["database_url"] = f"sqlite:///{tmp_path}/new/authsrv.db"  # Not the one in `cli`'s environment.
        run.contents = backup.restore(Settings(**settings), file, lambda *_: None)
        return settings

    return run


def make(folder, name, content=b"text"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)
    return folder / name


def tree(data_dir):
    found = (path for kind in ("users", "homes") for path in (data_dir / kind).rglob("*"))
    return {
        path.relative_to(data_dir): (
            os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes(),
            path.is_symlink() or (path.stat().st_mode, path.stat().st_mtime_ns),
        )
        for path in found
    }


async def test_all_that_users_made_comes_back(cli, data, file, restore):
    alice = data / "users/mcp/alice"
    make(alice, "large", os.urandom(2**21 + 1))
    make(alice, "empty", b"")
    make(alice, os.fsdecode(b'Zo\xeb \n"..\\'))
    make(alice, "run.sh").chmod(0o750)
    make(alice, "read-only/file").parent.chmod(0o500)
    make(alice, ".npm/_cacache/mine")
    (alice / "nothing").mkdir()
    (alice / "link").symlink_to("large")
    make(data, "homes/mcp/bob+7/.npm/_npx/1/node_modules/server/memory.jsonl", b"bobs-memory")

    printed = cli("backup", file)
    new = restore()["data_dir"]

    assert tree(new) == tree(data)
    assert "and 7 files (2.1 MB) in 2 folders of users" in printed
    assert (restore.contents.files, restore.contents.folders) == (7, 2)
    assert file.stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in new.iterdir() if "authsrv.db" not in path.name) == ["homes", "users"]


async def test_the_folders_of_a_trial_run_are_neither_backed_up_nor_listed(cli, data, file, restore):
    for kind in ("users", "homes"):
        make(data, f"{kind}/mcp/{TRIAL_USER}+7/note")
    make(data, f"users/mcp/alice/{TRIAL_USER}+7/note")

    assert "in 1 folder of users" in cli("backup", file)
    assert [row["owner"] for row in cli("folder", "list", "--json")] == ["alice"]
    new = restore()["data_dir"]
    assert list(new.rglob("note")) == [new / f"users/mcp/alice/{TRIAL_USER}+7/note"]


async def test_download_caches_and_what_lies_behind_links_are_left_out(cli, data, file, restore, tmp_path):
    home = data / "homes/mcp/alice"
    outside = make(tmp_path, "outside/key", b"outside-secret")
    make(home, ".npm/_cacache/package", b"downloaded")
    make(data, "tmp/mcp/alice/draft", b"downloaded")
    for name, target in (("to-file", outside), ("to-folder", outside.parent), ("inside", make(home, "own"))):
        (home / name).symlink_to(target)
    os.mkfifo(home / "pipe")
    with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):  # The path may be too long for a socket.
        listener.bind(str(home / "s"))

    cli("backup", file)
    restored = restore()["data_dir"] / "homes/mcp/alice"

    assert restore.contents.size == len(b"text")
    assert sorted(path.name for path in restored.rglob("*")) == [".npm", "inside", "own", "to-file", "to-folder"]
    assert os.readlink(restored / "to-folder") == str(outside.parent)
    assert (restored / "inside").resolve() == restored / "own"


async def test_one_user_cannot_spoil_the_backup_of_the_others(world, data, file, restore):
    with make(data, "users/mcp/mallory/sparse").open("r+b") as sparse:
        sparse.seek(2**40)
        sparse.write(b"end")
    make(data, "users/mcp/mallory/" + "d/" * 300 + "deep")
    make(data, "users/mcp/mallory/" + "d/" * 60 + "near").with_name("far").symlink_to(f"{data}/{'a/' * 1960}")
    linked = make(data, "users/mcp/mallory/linked", os.urandom(2**18))
    for number in range(50):
        os.link(linked, f"{linked}{number}")
    make(data, "users/mcp/alice/note")

    contents = backup.back_up(world.instance, file, lambda *_: None)
    new = restore()["data_dir"]

    assert (new / "users/mcp/alice/note").read_text() == "text"
    with (new / "users/mcp/mallory/sparse").open("rb") as sparse:
        sparse.seek(2**40)
        assert sparse.read() == b"end"
    assert contents.size < 2**20
    assert (new / "users/mcp/mallory/linked49").read_bytes() == linked.read_bytes()
    assert (new / "users/mcp/mallory/linked").stat().st_nlink == 51
    [warning] = contents.warnings
    assert "over 200 folders deep is left out" in warning


async def test_a_file_that_changes_while_it_is_read_is_named(world, data, file):
    changing = make(data, "users/mcp/alice/log")

    contents = backup.back_up(world.instance, file, lambda _, so_far: so_far.size and os.utime(changing, (1, 1)))

    assert contents.warnings == [f"{changing} changed while it was read, so its copy may be mixed."]


ENTER_USERS = {"enter": "users", "mode": 0o700, "changed_at": 0}
END = {"end": True}
FILE = {"length": 0, "mode": 0o600, "changed_at": 0}


@pytest.mark.parametrize(
    "entries",
    [
        [{"file": "../../outside/key", **FILE}],
        [{"file": "OUTSIDE/key", **FILE}],
        [ENTER_USERS | {"enter": ".."}, {"file": "key", **FILE}],
        [{"link": "a", "to": "OUTSIDE"}, ENTER_USERS | {"enter": "a"}, {"file": "new", **FILE}],
        [{"link": "a", "to": "OUTSIDE/key"}, {"file": "a", **FILE}],
    ],
)
async def test_a_restore_writes_nothing_outside_the_data_folder(world, file, restore, tmp_path, monkeypatch, entries):
    outside = make(tmp_path, "outside/key")
    placed = [
        {
            name: value.replace("OUTSIDE", str(outside.parent)) if isinstance(value, str) else value
            for name, value in one.items()
        }
        for one in entries
    ]
    monkeypatch.setattr(backup_folders.Packer, "records", lambda _: map(Record, [ENTER_USERS, *placed]))
    backup.back_up(world.instance, file, lambda *_: None)

    try:
        restore()
        refusal = restore.contents.warnings[0]
    except InputError as error:
        refusal = str(error)

    assert "would lead out of its folder" in refusal or "users/a is left out: File exists" in refusal
    assert [path.read_text() for path in outside.parent.iterdir()] == ["text"]
    assert list((tmp_path / "new").glob("restoring-*")) == []


async def test_a_name_that_the_new_file_system_refuses_costs_only_itself(world, file, restore, monkeypatch):
    too_long = [ENTER_USERS | {"enter": "a" * 300}, {"file": "inside", **FILE}, END, END]
    entries = [ENTER_USERS, *too_long, {"file": "kept", **FILE}, END, END]
    monkeypatch.setattr(backup_folders.Packer, "records", lambda _: map(Record, entries))
    backup.back_up(world.instance, file, lambda *_: None)

    assert os.listdir(restore()["data_dir"] / "users") == ["kept"]
    assert "is left out: File name too long" in restore.contents.warnings[0]


async def test_a_restore_keeps_the_files_that_were_there(cli, data, file, restore, tmp_path):
    make(data, "users/mcp/alice/note", b"old")
    cli("backup", file)
    make(tmp_path, "new/users/mcp/alice/note", b"newer")
    (tmp_path / "new/homes").symlink_to(make(tmp_path, "outside/key").parent)

    new = restore()["data_dir"]

    [aside] = new.glob("before-restore-*")
    assert (new / "users/mcp/alice/note").read_text() == "old"
    assert (aside / "users/mcp/alice/note").read_text() == "newer"
    assert f"are now in {aside}/users" in restore.contents.warnings[0]
    assert os.listdir(tmp_path / "outside") == ["key"]


async def test_nothing_in_a_backup_can_be_read_without_the_key(world, cli, data, file):
    make(data, "users/mcp/alice/note")
    cli("backup", file)

    assert Record({"at": 0, "bytes": 4}, b"text") in backup_format.read_records(file, world.instance.keys.root)
    with pytest.raises(InputError, match="damaged"):
        next(backup_format.read_records(file, bytes(32)))


async def test_a_backup_is_refused_where_users_files_are_not(world, cli, data, file, restore, stack):
    world.instance.database.write_now(data_folder.claim)
    cli("backup", file)
    moved = await World.start(stack, **restore())
    moved.instance.database.write_now(data_folder.claim)  # It would raise in a folder that is not the right one.
    (data / "folder.id").unlink()

    assert "users' files are in another data folder" in cli.fails("backup", file)
    assert "and no folders of users" in cli("backup", file, "--database-only")
    assert "is among users' folders" in cli.fails("backup", data / "homes/backup")


async def test_long_work_shows_its_progress(live):
    live.add_user("alice")
    live.authsrv[1:] = ["-c", "from authsrv.cli import backup, main; backup._FIRST_PROGRESS_AFTER = 0; main()"]

    assert " so far" in live.run("backup", "backup").stderr
