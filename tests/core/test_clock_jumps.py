"""A clock that jumps ahead must destroy nothing."""

import pytest

from authsrv import clock
from authsrv.clock import SteadyClock
from authsrv.server.core.db.models import AuditEntry, Grant, RuleRow, SigningKey
from authsrv.server.jobs import schedule
from authsrv.server.jobs.job_clock import JobClock
from authsrv.server.manage.records import grants
from tests.support.world import DAY, World

pytestmark = pytest.mark.sql


async def run_jobs(world):
    await schedule.expire_rules(world.instance, world.job_clock)
    await schedule.clean_up(world.instance, world.job_clock)


@pytest.mark.parametrize("jump", [3600, 3 * 3600, 100 * DAY])
async def test_a_jump_that_is_set_back_has_cost_nothing(world, client, alice, guarded, time, caplog, jump):
    revoked = await client.connect(alice)
    world.manage(grants.revoke, grants.Which(user="alice"))
    kept = await client.connect(alice)
    world.add_rule("bad.test", "deny", expires="30m")

    time.error = jump
    for _ in range(3):
        time.advance(60)
        await run_jobs(world)
        await world.http.get("/revocations")
    time.error = 0

    assert (await client.refresh(kept)).status_code == 200
    assert (await guarded().call(revoked["access_token"])).status_code == 401
    assert len(world.rows(SigningKey)) == 1
    assert len(world.rows(RuleRow)) == 1
    assert caplog.text.count("The clock jumped") == 1


async def test_a_server_that_starts_under_a_wrong_clock_sweeps_nothing(world, client, alice, stack, time, caplog):
    await client.connect(alice)
    world.add_rule("bad.test", "deny", expires="10d")
    await run_jobs(world)
    time.error = 100 * DAY

    restarted = await World.start(stack, **world.settings)
    await run_jobs(restarted)

    assert len(world.rows(Grant)) == 1
    assert len(world.rows(RuleRow)) == 1
    assert "100 days past this database's last sweep" in caplog.text


async def test_a_jump_that_holds_is_accepted(world, client, alice, time):
    await client.connect(alice)
    time.error = 100 * DAY
    await run_jobs(world)

    time.advance(SteadyClock.ACCEPTED_AFTER + 1)
    await run_jobs(world)

    assert world.rows(Grant) == []
    assert len(world.rows(SigningKey)) == 2


async def test_a_revocation_during_a_jump_is_listed(world, client, alice, guarded, time):
    tokens = await client.connect(alice)
    await run_jobs(world)

    time.error = 3 * 3600
    world.manage(grants.revoke, grants.Which(user="alice"))
    time.error = 0

    assert (await guarded().call(tokens["access_token"])).status_code == 401


async def test_a_rule_still_expires_on_time_after_a_jump(world, time):
    time.error = DAY
    world.add_rule("app.test", "trust", expires="10s")

    time.advance(11)
    await run_jobs(world)

    assert world.rows(RuleRow) == []


async def test_a_server_that_runs_only_in_short_spells_keeps_up(world, time):
    for _ in range(10):
        time.advance(21 * 3600)
        world.job_clock = await world.instance.database.read(JobClock)
        time.advance(3 * 3600)
        await run_jobs(world)

    assert clock.now() - world.job_clock.now() < 4 * DAY


@pytest.mark.parametrize(("retention", "targets"), [(0, ["old", "new"]), ("365d", ["new"])])
async def test_audit_entries_are_kept_unless_a_retention_is_set(start, time, retention, targets):
    world = await start(audit_retention=retention)
    for target in ("old", "new"):
        world.manage(lambda op, target=target: op.audit("test", target))
        time.advance(300 * DAY)

    await run_jobs(world)

    assert [entry.target for entry in world.rows(AuditEntry) if entry.action == "test"] == targets
