"""How a revocation reaches the guard. benchmarks/revocation.py measures how fast."""

import asyncio
from time import sleep

import pytest
from starlette.responses import StreamingResponse

from authsrv import clock
from authsrv.guard.issuer import link as guard_link
from authsrv.server.access import revocation
from authsrv.server.core.db import state
from authsrv.server.guard_api import revocation_feed
from authsrv.server.jobs import sweep
from authsrv.server.manage.records import grants
from benchmarks import causes
from tests.support.apps import claims_of
from tests.support.guarded import bearer
from tests.support.sdk import RawSession
from tests.support.world import DAY


async def test_every_cause_reaches_a_guard_in_another_process(live, http):
    live.serve(refresh_grace=0, refresh_grace_same_address=0)
    url = live.serve_app("tests.servers.whoami", SDK="mcp2")
    live.add_resource(url)

    for name, cause in causes.CAUSES.items():
        case = await causes.arrange(live, http, url, name)
        session = await RawSession(http(), url, case.tokens["access_token"]).open()
        await cause(case)
        async with asyncio.timeout(60):
            while (await session.send("ping")).status_code == 200:
                await asyncio.sleep(0.05)
        assert "revoked" in (await session.send("ping")).text, name

    # The last cause withdrew the signing key, and signed nobody out.
    session.token = (await case.app.refresh(case.tokens)).json()["access_token"]
    assert (await session.send("ping")).status_code == 200


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


def revoke_all(world):
    world.manage(grants.revoke, grants.Which(user="alice"))


async def test_a_busy_guard_makes_no_lookup_per_request(guarded, token):
    guard = guarded()

    assert {(await guard.call(token)).status_code for _ in range(200)} == {200}
    assert len(guard.asked) < 20


async def test_an_idle_guard_catches_up_before_it_decides(world, guarded, token, time):
    guard = guarded()
    await guard.call(token)
    revoke_all(world)
    time.advance(2)

    assert (await guard.call(token)).status_code == 401
    assert (await guarded().call(token)).status_code == 401


@pytest.mark.parametrize(("on_outage", "for_valid", "for_revoked"), [("continue", 200, 401), ("refuse", 503, 503)])
async def test_on_outage_decides_while_the_issuer_is_down(
    world, guarded, client, alice, token, time, caplog, on_outage, for_valid, for_revoked
):
    guard = guarded(on_outage=on_outage)
    revoke_all(world)
    valid = (await client.connect(alice))["access_token"]
    await guard.call(valid)
    guard.issuer_is_down = True
    time.advance(400)

    assert (await guard.call(valid)).status_code == for_valid
    assert (await guard.call(token)).status_code == for_revoked
    assert "Cannot follow revocations" in caplog.text
    guard.issuer_is_down = False
    time.advance(2)
    assert (await guard.call(valid)).status_code == 200


async def test_introspection_sees_a_revocation_at_once_and_needs_the_right_secret(world, guarded, token):
    guard = guarded(introspect=True, secret=world.resource_secret)
    assert (await guard.call(token)).status_code == 200
    assert (await guarded(introspect=True, secret=world.resource_secret + "x").call(token)).status_code == 503

    revoke_all(world)

    assert (await guard.call(token)).status_code == 401


@pytest.mark.parametrize("cause", ["revocation", "expiry"])
async def test_an_open_stream_is_ended_on_both_sides(world, guarded, token, time, monkeypatch, cause):
    monkeypatch.setattr(guard_link, "POLL_EVERY", 0.01)
    opened = asyncio.Event()
    closed = asyncio.Event()

    async def events():
        try:
            yield b"data: hello\n\n"
            opened.set()
            await asyncio.Event().wait()
        finally:
            closed.set()

    site = guarded(StreamingResponse(events(), media_type="text/event-stream"))
    request = asyncio.create_task(site.http.get("/mcp", headers=bearer(token)))
    await opened.wait()
    await asyncio.sleep(0.05)
    assert not request.done()

    if cause == "revocation":
        revoke_all(world)
    else:
        time.advance(931)

    await asyncio.wait([request], timeout=10)
    assert request.done()
    assert request.result().text == "data: hello\n\n"
    assert closed.is_set()


async def test_the_list_is_paged_names_nobody_and_forgets_expired_entries(world, client, alice, time, monkeypatch):
    monkeypatch.setattr(revocation_feed, "PAGE", 2)
    ids = {claims_of((await client.connect(alice))["access_token"])["gid"] for _ in range(3)}
    revoke_all(world)

    async def page(cursor=""):
        return (await world.http.get("/revocations", params={"cursor": cursor})).json()

    first = await page()
    last = await page(first["cursor"])
    assert first["more"] is True
    assert last["more"] is False
    assert (await page(last["cursor"]))["revoked"] == []
    assert {entry["id"] for entry in first["revoked"] + last["revoked"]} == ids
    assert set(first["revoked"][0]) == {"id", "expires_at"}
    for unknown in ("junk", "other.1", last["cursor"] + "0", last["cursor"] + "9" * 30):
        assert await page(unknown) == first
    world.manage(lambda op: state.put(op.db, revocation.EPOCH, "restored"))
    assert (await page(last["cursor"]))["revoked"] == first["revoked"]

    for wait, left in ((930, 2), (DAY, 0)):
        time.advance(wait)
        await world.instance.database.write(sweep.sweep, clock.now())
        assert len((await page())["revoked"]) == left


async def test_no_entry_is_missed_when_transactions_overlap(world):
    """The slow one starts first and commits last; a follower polls all the while."""

    def publish(name, pause):
        with world.instance.database.transaction() as db:
            revocation.publish(db, name, 2**40)
            sleep(pause)

    async def later():
        await asyncio.sleep(0.05)
        await asyncio.to_thread(publish, "quick", 0)

    writers = asyncio.gather(asyncio.to_thread(publish, "slow", 0.3), later())
    seen = set()
    cursor = ""
    done = False
    while not done:
        done = writers.done()
        page = (await world.http.get("/revocations", params={"cursor": cursor})).json()
        seen |= {entry["id"] for entry in page["revoked"]}
        cursor = page["cursor"]

    assert seen == {"slow", "quick"}


async def test_a_rotated_key_is_published_before_it_signs_and_after_it_stops(world, cli, guarded, client, alice, time):
    guard = guarded()
    tokens = await client.connect(alice)

    async def states():
        listed = cli("key", "list", "--json")
        assert len((await world.http.get("/jwks")).json()["keys"]) == len(listed)
        return [key["state"] for key in listed]

    cli("key", "rotate")
    assert await states() == ["next", "signing"]
    time.advance(890)
    before = (await client.refresh(tokens)).json()
    time.advance(20)
    after = (await client.refresh(before)).json()

    assert await states() == ["signing", "retiring"]
    assert before["access_token"].split(".")[0] != after["access_token"].split(".")[0]
    assert (await guard.call(before["access_token"])).status_code == 200
    assert (await guard.call(after["access_token"])).status_code == 200
    time.advance(2 * DAY)
    await world.instance.database.write(sweep.sweep, clock.now())
    assert await states() == ["signing"]


async def test_revoking_the_signing_key_during_a_rotation_leaves_one_key(cli):
    cli("key", "rotate")
    cli("key", "revoke", cli("key", "list", "--json")[1]["kid"])

    assert [(key["state"], key["expires_at"]) for key in cli("key", "list", "--json")] == [("signing", None)]


async def test_a_request_just_after_the_guard_went_idle_is_watched_again(guarded, token, monkeypatch):
    monkeypatch.setattr(guard_link, "POLL_EVERY", 0.01)
    monkeypatch.setattr(guard_link, "IDLE_AFTER", 0.05)
    guard = guarded()
    await guard.call(token)
    await asyncio.sleep(0.3)
    monkeypatch.setattr(guard_link, "IDLE_AFTER", 60)
    polls = len(guard.asked)

    await guard.call(token)

    for _ in range(400):
        if len(guard.asked) > polls + 2:
            break
        await asyncio.sleep(0.05)
    assert len(guard.asked) > polls + 2
