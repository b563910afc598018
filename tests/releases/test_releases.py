"""What an earlier release stored opens whole in this one."""

import gzip
import json
from pathlib import Path

import pyotp
import pytest

from authsrv import clock
from authsrv.core.settings import Settings
from authsrv.manage import backup
from tests.support.apps import refusal
from tests.support.guarded import bearer
from tests.support.world import DAY, World


@pytest.mark.parametrize("source", ["authsrv.db.gz", "backup.gz"])
@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
async def test_a_releases_data_still_signs_in_and_refreshes(release, source, stack, tmp_path, new_database, time):
    known = json.loads((release / "known.json").read_text())
    time.advance(known["made_at"] + DAY - clock.now())
    settings = {"secret_key": known["secret_key"], "data_dir": tmp_path}
    if source == "backup.gz":
        settings |= new_database(empty=True)
        backup.restore(Settings(**settings), release / source, lambda *_: None)
    else:
        (tmp_path / "authsrv.db").write_bytes(gzip.decompress((release / source).read_bytes()))
    world = await World.start(stack, **settings)
    world.resource_secret = known["resource_secret"]
    client = world.publish()

    token = (await client.refresh(known["tokens"])).json()["access_token"]
    assert (await world.introspect(token))["groups"] == ["eng"]
    assert refusal(await client.refresh(known["revoked"])) == (400, "invalid_grant")
    assert (await world.introspect(known["personal_token"]))["active"]
    assert (await world.client(*known["machine"]).post("/token", grant_type="client_credentials")).status_code == 200
    form = {"service": "weather", "token": token}
    released = await world.http.post("/connections", data=form, headers=bearer(world.resource_secret))
    assert released.json() == {"credential": "alice's key"}

    alice = world.person("alice")
    bob = world.person("bob")
    assert "Zoë's app" in (await alice.open("/admin/rules")).text
    assert "refresh_token" in await client.connect(alice, prompt="consent")
    asked = await bob.get((await bob.open("/account")).location)
    done = await bob.submit(asked, "/second-factor", code=pyotp.TOTP(known["totp"]).at(int(clock.now())))
    assert "Your account" in (await bob.get(done.location)).text
