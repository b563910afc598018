import pytest
from sqlalchemy import update

from authsrv import clock
from authsrv.server.core.db.models import Client, Code, Grant, PendingRequest
from authsrv.server.jobs import sweep
from tests.support.apps import claims_of, refusal
from tests.support.world import DAY, World

pytestmark = pytest.mark.sql

FORWARDED = {"x-forwarded-for": "203.0.113.7"}
ELSEWHERE = "198.51.100.99"


async def rotated(client, tokens, **changes):
    response = await client.refresh(tokens, **changes)
    assert response.status_code == 200, response.text
    return response.json()


async def test_a_retry_within_the_grace_gets_the_current_token(world, client, alice, time):
    first = await client.connect(alice)
    second = await rotated(client, first)
    third = await rotated(client, second)
    time.advance(50)

    retried = await rotated(client, first, via=world.connection(ELSEWHERE))

    assert len({first["refresh_token"], second["refresh_token"], third["refresh_token"]}) == 3
    assert retried["refresh_token"] == third["refresh_token"]


async def test_late_reuse_revokes_the_grant(world, client, alice, time):
    first = await client.connect(alice)
    second = await rotated(client, first)
    time.advance(61)

    assert refusal(await client.refresh(first, via=world.connection(ELSEWHERE))) == (400, "invalid_grant")
    assert refusal(await client.refresh(second)) == (400, "invalid_grant")
    assert await world.introspect(second["access_token"]) == {"active": False}


async def test_the_address_that_last_refreshed_has_a_longer_grace(start, time):
    world = await start(issuer="http://localhost:9000")
    client = await world.register()
    alice = world.person("alice")
    first = await client.connect(alice)
    second = await rotated(client, first)

    time.advance(3500)
    assert (await rotated(client, first))["refresh_token"] == second["refresh_token"]
    time.advance(101)
    assert refusal(await client.refresh(first)) == (400, "invalid_grant")


@pytest.mark.parametrize(
    ("trusted", "forwarded", "status"), [("", FORWARDED, 400), ("", {}, 400), ("198.51.100.1", FORWARDED, 200)]
)
async def test_behind_an_untrusted_proxy_nobody_has_the_longer_grace(start, time, trusted, forwarded, status):
    world = await start(trusted_proxies=trusted)
    client = await world.register()
    first = await client.connect(world.person("alice"))
    await rotated(client, first, headers=forwarded)
    time.advance(61)

    assert (await client.refresh(first, headers=forwarded)).status_code == status


async def test_a_token_more_than_eight_rotations_old_is_reuse(client, alice):
    chain = [await client.connect(alice)]
    for _ in range(9):
        chain.append(await rotated(client, chain[-1]))

    assert (await client.refresh(chain[1])).status_code == 200
    assert refusal(await client.refresh(chain[0])) == (400, "invalid_grant")


async def test_time_that_the_server_was_down_does_not_count(world, client, alice, time, stack):
    first = await client.connect(alice)
    second = await rotated(client, first)
    time.advance(2 * DAY)
    restarted = (await World.start(stack, **world.settings)).connection(ELSEWHERE)

    assert (await rotated(client, first, via=restarted))["refresh_token"] == second["refresh_token"]
    time.advance(61)
    assert refusal(await client.refresh(first, via=restarted)) == (400, "invalid_grant")


async def test_a_token_ahead_of_a_restored_row_moves_it_forward(world, client, alice):
    latest = await rotated(client, await rotated(client, await client.connect(alice)))
    world.manage(lambda op: op.db.execute(update(Grant).values(generation=0, rotated_at=[])))

    await rotated(client, await rotated(client, latest))

    assert world.rows(Grant)[0].generation == 4


async def test_a_forged_token_neither_works_nor_revokes(client, alice):
    first = await client.connect(alice)
    second = await rotated(client, first)
    token = second["refresh_token"]

    for forged in (token.replace(".1.", ".0."), token.replace(".1.", ".01."), token[:-43] + "A" * 43, token[:-1], "é"):
        assert refusal(await client.refresh({"refresh_token": forged})) == (400, "invalid_grant")
    assert (await client.refresh(second)).status_code == 200


async def test_a_refused_refresh_consumes_nothing(start):
    world = await start(refresh_grace=0, refresh_grace_same_address=0)
    client = await world.register()
    tokens = await client.connect(world.person("alice"))
    world.add_resource("https://b.test")

    assert refusal(await client.refresh(tokens, resource="https://b.test")) == (400, "invalid_target")
    assert refusal(await client.refresh(tokens, scope="notes:read notes:write")) == (400, "invalid_scope")
    assert (await client.refresh(tokens)).status_code == 200
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_narrower_token_leaves_the_grant_whole(client, alice):
    tokens = await client.connect(alice, scope="notes:read notes:write")

    narrow = await rotated(client, tokens, scope="notes:read offline_access unknown")

    assert claims_of(narrow["access_token"])["scope"] == "notes:read"
    assert (await rotated(client, narrow))["scope"] == "notes:read notes:write"


async def test_repeating_a_scope_that_the_user_unticked_is_no_error(client, alice):
    code = await alice.approve(client.authorization_url(scope="notes:read notes:write"), scope="notes:read")
    tokens = (await client.redeem(code)).json()

    assert (await rotated(client, tokens, scope="notes:read notes:write"))["scope"] == "notes:read"


async def test_a_second_device_does_not_sign_out_the_first(client, alice):
    laptop = await client.connect(alice)
    phone = await client.connect(alice)
    await client.post("/revoke", token=phone["refresh_token"])

    assert (await client.refresh(laptop)).status_code == 200


async def test_a_grant_ends_after_30_idle_days_and_is_swept(world, client, alice, time):
    tokens = await client.connect(alice)
    for _ in range(2):
        time.advance(29 * DAY)
        await world.instance.database.write(sweep.sweep, clock.now())
        tokens = await rotated(client, tokens)

    time.advance(31 * DAY)
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    time.advance(7 * DAY)
    await world.instance.database.write(sweep.sweep, clock.now())
    assert [len(world.rows(model)) for model in (Grant, Code, PendingRequest, Client)] == [0, 0, 0, 1]


async def test_only_an_admin_can_withhold_refresh_tokens(world, alice):
    assert "refresh_token" in await (await world.register(grant_types=["authorization_code"])).connect(alice)
    assert "refresh_token" not in await world.add_client(refresh=False).connect(alice)
