"""Migrations, the data folder and the secret key."""

import stat

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from authsrv.protocol.errors import InputError
from authsrv.server.core.db.models import Base
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from tests.support.world import World

pytestmark = pytest.mark.sql


def reopen(**settings):
    with open_instance(Settings(**settings)):
        pass


async def test_migrations_make_exactly_the_models(world):
    with world.instance.database.snapshot() as db:
        assert compare_metadata(MigrationContext.configure(db.connection()), Base.metadata) == []


def test_the_data_folder_is_private(tmp_path):
    folder = tmp_path / "new 100%" / "data"
    with open_instance(Settings(data_dir=folder)):
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}

    assert modes.keys() >= {"authsrv.db", "secret.key"}
    assert set(modes.values()) == {0o600}


async def test_tokens_outlive_a_restart(world, client, alice, stack):
    tokens = await client.connect(alice)
    restarted = await World.start(stack, **world.settings)

    assert (await client.refresh(tokens, via=restarted.http)).status_code == 200
    assert (await restarted.introspect(tokens["access_token"], world.resource_secret))["active"]


async def test_a_wrong_or_missing_secret_key_stops_the_start(world):
    key_file = world.instance.settings.data_dir / "secret.key"
    with pytest.raises(InputError, match="not the one"):
        reopen(**world.settings, secret_key="x" * 32)

    moved = key_file.rename(key_file.with_name("elsewhere"))
    with pytest.raises(InputError, match="is missing"):
        reopen(**world.settings)
    assert not key_file.exists()
    reopen(**world.settings, secret_key_file=moved)


async def test_a_database_from_a_newer_release_is_refused(world):
    world.manage(lambda op: op.db.execute(text("UPDATE alembic_version SET version_num = '9999'")))

    with pytest.raises(InputError, match="newer authsrv"):
        reopen(**world.settings)
