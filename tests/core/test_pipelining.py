"""Token requests that share one batch, which on PostgreSQL is pipelined."""

import asyncio

import pytest
from sqlalchemy import event

from authsrv.server.core.db.models import Grant
from tests.support.apps import refusal

pytestmark = pytest.mark.sql


@pytest.fixture
async def grants(client, alice):
    """The tokens of eight grants, each refreshed once, so that every cache is warm."""
    issued = [await client.connect(alice, state=str(number)) for number in range(8)]
    return [(await client.refresh(tokens)).json() for tokens in issued]


async def test_refreshes_that_come_together_share_a_commit_and_a_bad_one_fails_alone(world, client, grants):
    commits = []
    event.listen(world.instance.database._writer, "commit", commits.append)
    forged = {"refresh_token": grants[0]["refresh_token"][:-4] + "AAAA"}

    *responses, refused = await asyncio.gather(*map(client.refresh, [*grants, forged]))

    assert [response.status_code for response in responses] == [200] * 8
    assert refusal(refused) == (400, "invalid_grant")
    assert [grant.generation for grant in world.rows(Grant)] == [2] * 8
    assert len(commits) < 5


async def test_two_uses_of_one_token_in_one_batch_are_seen_as_reuse(world, client, grants):
    world.instance.settings.refresh_grace = world.instance.settings.refresh_grace_same_address = 0

    responses = await asyncio.gather(client.refresh(grants[0]), client.refresh(grants[0]))

    assert sorted(response.status_code for response in responses) == [200, 400]
    assert sum(grant.revoked_at is not None for grant in world.rows(Grant)) == 1
