"""Clients keep refreshing while the server is killed, its database crashes and its keys rotate: `make faults`."""

import asyncio
import os
import random
from contextlib import ExitStack

import httpx
import pytest

from authsrv.server.manage.base.inputs import Nothing
from authsrv.server.manage.system import keys
from tests.support import postgres
from tests.support.apps import claims_of
from tests.support.people import PASSWORD, Person
from tests.support.processes import Live
from tests.support.sdk import static_app
from tests.support.world import RESOURCE

KILLS = int(os.environ.get("KILLS", "50"))


async def until_answered(request):
    """Send a request as a well-behaved client does, retrying only after a lost connection or a 503."""
    while True:
        try:
            if (response := await request()).status_code != 503:
                return response
        except httpx.TransportError:
            pass
        await asyncio.sleep(0.1)


def rotate_keys(live):
    def rotate_and_revoke(op):
        keys.rotate(op, Nothing())
        keys.revoke(op, next(key.kid for key in keys.every(op.db) if key.state == "signing"))

    live.manage(rotate_and_revoke)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_nobody_is_signed_out_and_no_revocation_is_undone(tmp_path, http, database):
    with ExitStack() as stack:
        server = stack.enter_context(postgres.running(durable=True)) if database == "postgresql" else None
        storage = {"data_dir": tmp_path}
        if server:
            storage["database_url"] = server.url
        live = stack.enter_context(Live(tmp_path, storage))
        live.add_user("alice")
        live.add_resource(RESOURCE)
        settings = {"rate_limits": "off", "refresh_grace_same_address": 0}
        live.serve(**settings)
        app = static_app(live, http(), RESOURCE)
        alice = Person(http(), "alice", PASSWORD)
        rng = random.Random(1)
        grants = [await app.connect(alice, state=str(number)) for number in range(20 + KILLS)]
        revoked = []
        refreshes = 0
        stopping = False

        async def keep_refreshing(tokens):
            nonlocal refreshes
            while not stopping:
                response = await until_answered(lambda tokens=tokens: app.refresh(tokens))
                assert response.status_code == 200, response.text
                tokens = response.json()
                refreshes += 1

        clients = [asyncio.create_task(keep_refreshing(tokens)) for tokens in grants[:20]]
        for kill, to_revoke in enumerate(grants[20:]):
            await asyncio.sleep(rng.uniform(0.1, 0.6))
            if server and kill % 5 == 1:
                await asyncio.to_thread(server.crash)
                assert (await app.http.get(f"{live.issuer}/readyz")).status_code == 503
                await asyncio.to_thread(server.start)
            if kill % 5 == 2:
                await asyncio.to_thread(rotate_keys, live)
            answer = await until_answered(
                lambda to_revoke=to_revoke: app.post("/revoke", token=to_revoke["refresh_token"])
            )
            assert answer.status_code == 200
            revoked.append(to_revoke)
            # Kill the server as soon as it has acknowledged the revocation.
            live.processes[live.port].kill()
            live.processes[live.port].wait()
            await asyncio.to_thread(live.serve, port=live.port, **settings)
        await asyncio.sleep(1)
        stopping = True
        await asyncio.gather(*clients)

        listed = {entry["id"] for entry in (await app.http.get(f"{live.issuer}/revocations")).json()["revoked"]}
        assert {claims_of(tokens["access_token"])["gid"] for tokens in revoked} <= listed
        assert {(await app.refresh(tokens)).json().get("error") for tokens in revoked} == {"invalid_grant"}
        assert refreshes > 20
        print(f"\n{database}: {KILLS} kills, {refreshes:,} refreshes, {len(revoked)} revocations kept")
