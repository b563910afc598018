import gzip
import json
from pathlib import Path

import pytest

from authsrv.protocol.errors import InputError
from authsrv.server.core import root_key
from authsrv.server.core.db.models import User
from authsrv.server.core.settings import Settings
from authsrv.server.manage.system import backup
from tests.support import postgres
from tests.support.backups import decrypted
from tests.support.world import DAY, DOCUMENT, World

pytestmark = pytest.mark.sql


def restore(path, **settings):
    backup.restore(Settings(**settings), path, lambda *_: None)


@pytest.fixture
def key(world):
    return root_key.secret_key(world.instance.settings)


async def test_a_backup_moves_to_postgresql_and_back(world, cli, alice, key, stack, tmp_path, time):
    world.add_rule("app.test", "trust", note="Zoë's")
    world.hosts.serve("https://app.test/logo", b"GIF89a\xff\x00")
    client = world.publish(logo_uri="https://app.test/logo")
    file = tmp_path / "backup"
    tokens = await client.connect(alice)
    cli("client", "pin", DOCUMENT)
    cursor = (await world.http.get("/revocations")).json()["cursor"]
    assert "Keep the secret key too" in cli("backup", file)
    assert key.encode() not in decrypted(file, world.instance.settings)

    server = stack.enter_context(postgres.running())
    for url in (server.url, f"sqlite:///{tmp_path}/moved.db"):
        # The client goes on refreshing after the backup, and a copy of it lags one token behind.
        lagging = (await client.refresh(tokens)).json()
        tokens = (await client.refresh(lagging)).json()
        time.advance(DAY)
        settings = {"database_url": url, "data_dir": tmp_path / "moved", "secret_key": key}
        restore(file, **settings)
        moved = await World.start(stack, **settings)
        client.http = moved.http

        tokens = (await client.refresh(tokens)).json()
        assert (await client.refresh(lagging)).json()["refresh_token"] == tokens["refresh_token"]
        assert "Trusted by your admin" in (await moved.person("alice").open(client.authorization_url())).text
        assert "GIF89a\\xff\\x00" in moved.dump()
        assert (await moved.http.get("/revocations")).json()["cursor"][:8] != cursor[:8]
        backup.back_up(moved.instance, file, lambda *_: None)


def flipped(raw, position):
    return raw[:position] + bytes([raw[position] ^ 1]) + raw[position:][1:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:60], "cut short"),
        (lambda raw: raw[: raw.index(b"\n") + 1], "cut short"),
        (lambda raw: raw[:-1], "cut short"),
        (lambda raw: raw + b"\n", "damaged"),
        (lambda raw: flipped(raw, -100), "damaged"),
        (lambda raw: raw.replace(b'"has_folders":true', b'"has_folders":false'), "damaged"),
        (lambda raw: raw.replace(b"backup 2", b"backup 9"), "from a newer authsrv"),
        (lambda raw: b"SQLite format 3", "not an authsrv backup"),
        (lambda raw: b"", "not an authsrv backup"),
    ],
)
async def test_a_damaged_backup_is_refused_before_anything_is_written(cli, key, tmp_path, damage, message):
    file = tmp_path / "backup"
    cli("backup", file)
    file.write_bytes(damage(file.read_bytes()))

    with pytest.raises(InputError, match=message):
        restore(file, data_dir=tmp_path / "new", secret_key=key)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: raw[: len(raw) // 2],
        lambda raw: gzip.compress(gzip.decompress(raw).rpartition(b"\n")[0] + b"\n"),
        lambda raw: gzip.compress(gzip.decompress(raw).replace(b'"user"', b'"admin"')),
        lambda raw: gzip.compress(gzip.decompress(raw).replace(b'"rows":[', b"\xff")),
    ],
)
def test_a_damaged_backup_of_an_earlier_release_is_refused_too(tmp_path, damage):
    release = Path(__file__).parents[1] / "releases/0.2.0"
    (tmp_path / "backup").write_bytes(damage((release / "backup.gz").read_bytes()))
    key = json.loads((release / "known.json").read_text())["secret_key"]

    with pytest.raises(InputError, match="damaged or cut short"):
        restore(tmp_path / "backup", data_dir=tmp_path / "new", secret_key=key)
    assert not (tmp_path / "new").exists()


async def test_a_restore_needs_the_key_and_an_empty_database_and_a_backup_replaces_only_a_backup(world, cli, tmp_path):
    file = tmp_path / "backup"
    cli("backup", file)

    for settings, message in (({}, "is missing"), ({"secret_key": "x" * 32}, "not the one that this backup")):
        with pytest.raises(InputError, match=message):
            restore(file, data_dir=tmp_path / "new", **settings)
    assert not (tmp_path / "new").exists()
    assert "not empty" in cli.fails("restore", file)
    assert "not an authsrv backup" in cli.fails("backup", root_key.key_file(world.instance.settings))
    assert len(world.rows(User)) == 1
