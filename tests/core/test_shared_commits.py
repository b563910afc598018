import asyncio

import pytest
from sqlalchemy import insert

from authsrv.protocol.errors import malformed
from authsrv.server.core.db.models import Group, Membership

pytestmark = pytest.mark.sql


def add_group(db, name):
    db.execute(insert(Group).values(name=name))
    return name


def crash(db):
    add_group(db, "failed")
    raise ZeroDivisionError


def refuse(db):
    add_group(db, "failed")
    db.add(Group(name="pending"))
    raise malformed("No.")


def break_a_constraint_at_flush(db):
    add_group(db, "failed")
    db.add(Membership(user_id="nobody", group_name="failed"))


@pytest.mark.parametrize("failing", [crash, refuse, break_a_constraint_at_flush])
async def test_a_job_that_fails_in_a_shared_commit_fails_alone_and_leaves_nothing(world, failing):
    database = world.instance.database
    names = [f"group {number}" for number in range(100)]
    jobs = [database.write_together(add_group, name) for name in names]
    jobs.insert(30, database.write_together(failing))

    results = await asyncio.gather(*jobs, return_exceptions=True)

    assert isinstance(results.pop(30), Exception)
    assert results == names
    assert sorted(group.name for group in world.rows(Group)) == sorted(names)
