"""What a change costs, counted in judgements and statements. `benchmarks.changes` measures it in time."""

import asyncio
import threading

import pytest
from sqlalchemy import Engine, event

from authsrv.server.access import entitlement, reconcile
from authsrv.server.core.db.models import AuditEntry, Grant, Revocation
from authsrv.server.jobs import schedule
from benchmarks.population import populate
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql

GRANTS = 1200
CLIENTS = 10


@pytest.fixture
def judged(world, monkeypatch):
    """Fills the database, and returns the list of all that entitlement is then asked about."""
    world.manage(populate, users=10 * CLIENTS, grants=GRANTS, audit=0, rules=1)
    asked = []
    judge = entitlement.judge
    monkeypatch.setattr(entitlement, "judge", lambda facts: asked.append(facts) or judge(facts))
    return asked


@pytest.mark.parametrize(
    "command",
    [
        f"resource set {RESOURCE} --scope notes:read --scope notes:write --scope notes:admin",
        f"resource set {RESOURCE} --personal-tokens",
        "policy default trust",
        "policy add loopback --verdict allow",
        "policy add nobody.test --verdict deny",
        "policy set registration off",
    ],
)
def test_a_change_that_takes_nothing_away_judges_no_grant(cli, judged, command):
    assert "ends no grant" in cli(*command.split())
    assert judged == []


async def test_the_expiry_of_a_rule_that_changed_nothing_judges_no_grant(world, judged, time):
    world.add_rule("loopback", "allow", expires="5s")
    time.advance(6)

    await schedule.expire_rules(world.instance, world.job_clock)

    assert "rule.expire" in [entry.action for entry in world.rows(AuditEntry)]
    assert judged == []


def test_a_rule_for_one_client_judges_only_its_grants(cli, judged):
    client_id = f"{3:024x}"

    assert (
        cli("policy", "add", client_id, "--verdict", "allow", "--group", "x", "--json")["grants_ended"]
        == GRANTS // CLIENTS
    )
    assert {facts.client.id for facts in judged} == {client_id}


def test_a_deny_ends_its_grants_without_judging_each(world, judged):
    assert world.add_rule("loopback", "deny").grants_ended == GRANTS
    assert {grant.revoked_why for grant in world.rows(Grant)} == {"denied by rule"}
    assert judged == []


def test_revoking_many_grants_takes_few_judgements_few_statements_and_one_audit_entry(world, judged):
    statements = []

    def count(connection, cursor, statement, *_):
        statements.append(statement)

    event.listen(Engine, "before_cursor_execute", count)
    try:
        effect = world.add_rule("loopback", "allow", groups=["nobody"])
    finally:
        event.remove(Engine, "before_cursor_execute", count)

    assert effect.grants_ended == GRANTS
    assert all(grant.revoked_at for grant in world.rows(Grant))
    assert {entry.revoked_id for entry in world.rows(Revocation)} == {grant.public_id for grant in world.rows(Grant)}
    assert len(judged) == CLIENTS  # All the users of one client are in the same group.
    assert len(statements) < 50
    [entry] = [entry for entry in world.rows(AuditEntry) if entry.action == "grant.revoke"]
    assert entry.details == {"ended": GRANTS, "narrowed": 0, "users": 100, "why": {"user outside the group": GRANTS}}


async def test_a_refresh_is_served_while_a_preview_judges(world, client, alice, monkeypatch):
    tokens = await client.connect(alice)
    api = world.api()
    judging = threading.Event()
    refreshed = threading.Event()
    plan = reconcile.plan

    def plan_slowly(db, diff):
        judging.set()
        assert refreshed.wait(30)
        return plan(db, diff)

    monkeypatch.setattr(reconcile, "plan", plan_slowly)
    preview = asyncio.create_task(api.post("/rules?dry_run=true", json={"pattern": client.id, "verdict": "deny"}))
    await asyncio.to_thread(judging.wait, 30)

    assert (await client.refresh(tokens)).status_code == 200
    refreshed.set()
    assert (await preview).json()["effect"]["grants_ended"] == 1
