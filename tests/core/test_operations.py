"""Key rotation, health probes, metrics, logs, and a locked or full database."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import event

from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt
from authsrv.server.core import root_key
from authsrv.server.core.db import engine
from authsrv.server.jobs import schedule
from authsrv.server.manage.system import api_keys
from tests.support.apps import refusal
from tests.support.guarded import bearer
from tests.support.world import DAY, RESOURCE, World


async def test_keys_rotate_on_schedule(world, cli, time):
    counts = []
    for days in (89, 2, 0):
        time.advance(days * DAY)
        await schedule.clean_up(world.instance, world.job_clock)
        counts.append(len(cli("key", "list", "--json")))

    assert counts == [1, 2, 2]


async def test_a_resource_can_ask_for_rs256(world, cli, client, alice, guarded):
    before = await client.connect(alice)
    cli("resource", "set", RESOURCE, "--algorithm", "rs256")
    world.add_resource("https://b.test")

    after = [(await client.refresh(before)).json() for _ in range(2)]
    other = await client.connect(alice, resource="https://b.test")

    algorithms = [jwt.parse(tokens["access_token"]).header["alg"] for tokens in (*after, other)]
    assert algorithms == ["RS256", "RS256", "ES256"]
    for tokens in (before, *after):
        assert (await guarded().call(tokens["access_token"])).status_code == 200


async def test_the_secret_key_is_replaced_with_nobody_signed_out(
    world, cli, client, alice, stack, tmp_path, monkeypatch
):
    tokens = await client.connect(alice)
    original_key = root_key.secret_key(world.instance.settings)

    async def works(key):
        try:
            restarted = await World.start(stack, **world.settings, secret_key=key)
        except InputError:
            return False
        return (await client.refresh(tokens, via=restarted.http)).status_code == 200

    said = cli("key", "rotate-secret")
    generated_key = root_key.secret_key(world.instance.settings)
    supplied_key = "n" * 32
    assert not await works(original_key)
    assert await works(generated_key)
    assert not await works(supplied_key)
    [kept] = world.instance.settings.data_dir.glob("secret.key.*")
    assert str(kept) in said
    assert (root_key.read(kept), kept.stat().st_mode & 0o777) == (original_key, 0o600)

    (tmp_path / "new").write_text(supplied_key)
    cli("key", "rotate-secret", "--new-key-file", tmp_path / "new")
    assert not await works(original_key)
    assert await works(generated_key)
    assert await works(supplied_key)

    monkeypatch.setenv("AUTHSRV_SECRET_KEY", supplied_key)
    cli("key", "rotate-secret", "--finish")
    assert not await works(original_key)
    assert not await works(generated_key)
    assert await works(supplied_key)
    assert not (await alice.get("/account")).has_form("/sign-in")


@pytest.mark.parametrize("trouble", ["locked", "full"])
async def test_a_database_in_trouble_gives_503_and_then_recovers(stack, tmp_path, monkeypatch, trouble):
    monkeypatch.setattr(engine, "BUSY_SECONDS", 0.05)
    world = await World.start(stack, data_dir=tmp_path)
    huge = {"redirect_uris": [f"https://app.test/{n:01900}" for n in range(8)]}
    max_pages = 2**30

    @event.listens_for(world.instance.database._writer, "checkout")
    def cap(connection, *_):
        connection.execute(f"PRAGMA max_page_count = {max_pages}")

    with closing(sqlite3.connect(tmp_path / "authsrv.db", isolation_level=None)) as other:
        if trouble == "locked":
            other.execute("BEGIN IMMEDIATE")
        else:
            max_pages = 1
        response = await world.http.post("/register", json=huge)
        assert refusal(response) == (503, "temporarily_unavailable")
        assert response.headers["retry-after"] == "5"
        assert (await world.http.get("/healthz")).status_code == 200
    max_pages = 2**30

    assert (await world.http.post("/register", json=huge)).status_code == 201
    assert (await world.http.get("/readyz")).status_code == 200


async def test_metrics_add_up_across_workers_and_logs_carry_the_request_id(live, http):
    key = live.manage(api_keys.add, api_keys.NewApiKey("prometheus"))
    issuer = live.serve("--workers", "2", access_log="on")
    client = http(headers={"connection": "close"})

    answers = await asyncio.gather(
        *(client.post(f"{issuer}/token?secret=hush", data={"client_id": str(n)}) for n in range(40))
    )
    for number in range(5):
        await client.get(f"{issuer}/made-up-{number}")

    assert (await client.get(f"{issuer}/metrics")).status_code == 401
    text = (await client.get(f"{issuer}/metrics", headers=bearer(key))).text
    assert re.search(r'authsrv_request_seconds_count\{route="/token",status="400"\} (\S+)', text)[1] == "40.0"
    assert 'authsrv_refusals_total{reason="malformed request"} 40.0' in text
    assert "made-up" not in text
    log = live.logs[live.port].read_text()
    entries = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert {answer.headers["x-request-id"] for answer in answers} <= {entry.get("request_id") for entry in entries}
    assert "hush" not in log


async def test_a_request_under_way_is_finished_at_shutdown(live, http):
    issuer = live.serve()
    shutdown_started = asyncio.Event()

    async def slow_body():
        yield b'{"redirect_uris": '
        await asyncio.sleep(0.3)
        live.processes[live.port].terminate()
        shutdown_started.set()
        await asyncio.sleep(0.3)
        yield b'["https://app.test/cb"]}'

    await http().get(f"{issuer}/readyz")
    assert (await http().post(f"{issuer}/register", content=slow_body())).status_code == 201
    assert shutdown_started.is_set()
