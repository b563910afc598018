"""What happens to a call when its token ends under it. It must never get a 401, at which a client sends it again."""

import asyncio
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from mcp import MCPError
from starlette.responses import JSONResponse, StreamingResponse

from authsrv.guard import ExchangeError, exchange_token
from authsrv.guard.issuer import link as guard_link
from authsrv.protocol.oauth import jwt
from authsrv.server.jobs import schedule
from authsrv.server.manage.apps import clients
from authsrv.server.manage.people import users
from authsrv.server.manage.records import grants
from authsrv.server.manage.servers import resources
from tests.support import agents
from tests.support.apps import claims_of
from tests.support.guarded import bearer, call, rpc
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port
from tests.support.sdk import Approver, messages, official_client
from tests.support.world import RESOURCE, SCOPES

RESULT = {"jsonrpc": "2.0", "id": 1, "result": {}}
PAST_EXPIRY = 900 + jwt.LEEWAY + 1


class SlowTool:
    """An app that answers when it is told to. With `streams`, its reply has begun by then."""

    def __init__(self, streams=False):
        self.streams = streams
        self.begun = asyncio.Event()
        self.finish = asyncio.Event()

    async def __call__(self, scope, receive, send):
        await receive()
        if self.streams:
            response = StreamingResponse(self._events(), media_type="text/event-stream")
        else:
            await self._work()
            response = JSONResponse(RESULT)
        await response(scope, receive, send)

    async def _work(self):
        self.begun.set()
        await self.finish.wait()

    async def _events(self):
        yield b": begun\n\n"
        await self._work()
        yield f"data: {json.dumps(RESULT)}\n\n"


@pytest.fixture
def under_way(guarded, time, monkeypatch):
    """Start a call. Its `polled` waits until the guard has judged it anew, and `reply` lets it end."""
    monkeypatch.setattr(guard_link, "POLL_EVERY", 0.01)

    async def start(token, message=None, *, streams=False, **options):
        tool = SlowTool(streams)
        site = guarded(tool, **options)
        request = asyncio.create_task(site.call(token, message or call("pay")))
        await tool.begun.wait()

        async def polled():
            wanted = site.asked.count("/revocations") + 3
            async with asyncio.timeout(30):
                while site.asked.count("/revocations") < wanted and not request.done():
                    await asyncio.sleep(0.01)
            await asyncio.sleep(0.03)

        async def reply():
            await polled()
            tool.finish.set()
            response = await request
            assert response.status_code == 200
            return messages(response)

        return SimpleNamespace(site=site, polled=polled, reply=reply)

    return start


@pytest.fixture
async def token(world, client, alice):
    world.manage(users.join, "alice", ["chess", "go", "editors"])
    world.manage(resources.change, RESOURCE, scope_groups={"notes:write": ["editors"]})
    return (await client.connect(alice, scope="notes:read notes:write"))["access_token"]


def is_ended(reply, because):
    [message] = reply
    return message["id"] == 1 and because in message["error"]["message"] and "may have run" in str(message)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("cause", ["expiry", "an unrelated group"])
async def test_a_call_outlasts_a_token_that_expires_or_is_renewed(world, token, time, under_way, cause, streams):
    slow = await under_way(token, streams=streams)

    if cause == "expiry":
        time.advance(PAST_EXPIRY)
    else:
        world.manage(users.leave, "alice", ["chess"])

    assert await slow.reply() == [RESULT]
    assert (await slow.site.call(token)).status_code == 401


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("cause", ["grant", "token", "scope", "key"])
async def test_a_revocation_ends_a_call_with_an_error(world, cli, client, token, under_way, cause, streams):
    slow = await under_way(token, streams=streams)

    if cause == "grant":
        world.manage(grants.revoke, grants.Which(user="alice"))
    elif cause == "token":
        await client.post("/revoke", token=token)
    elif cause == "scope":
        world.manage(users.leave, "alice", ["editors"])
    else:
        cli("key", "revoke", jwt.parse(token).kid)

    assert is_ended(await slow.reply(), "revoked or narrowed")


async def test_a_revocation_follows_a_call_through_renewals(world, token, time, under_way):
    slow = await under_way(token)
    for group in ("chess", "go"):
        world.manage(users.leave, "alice", [group])
        await slow.polled()
    time.advance(jwt.OVERTIME - 60)

    world.manage(users.disable, "alice")

    assert is_ended(await slow.reply(), "revoked")


async def test_a_revocation_reaches_a_machines_call_long_after_its_token_expired(world, time, under_way):
    machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    slow = await under_way((await machine.post("/token", grant_type="client_credentials")).json()["access_token"])
    time.advance(PAST_EXPIRY + jwt.OVERTIME - 60)
    await slow.polled()

    world.manage(clients.disable, machine.id)
    await schedule.clean_up(world.instance, world.job_clock)

    assert is_ended(await slow.reply(), "revoked")


@pytest.mark.parametrize("cause", ["expiry", "renewal"])
async def test_a_client_can_revoke_a_token_that_only_a_call_still_uses(world, client, token, time, under_way, cause):
    slow = await under_way(token)
    if cause == "expiry":
        time.advance(PAST_EXPIRY + 60)
    else:
        world.manage(users.leave, "alice", ["chess"])

    await (await world.register()).post("/revoke", token=token)
    assert claims_of(token)["jti"] not in (await world.http.get("/revocations")).text
    await client.post("/revoke", token=token)

    assert is_ended(await slow.reply(), "revoked")


async def test_a_call_ends_an_hour_after_its_token(token, time, under_way):
    slow = await under_way(token)

    time.advance(PAST_EXPIRY + jwt.OVERTIME)

    assert is_ended(await slow.reply(), "outlasted its token by 1 hour")


async def test_an_outage_that_must_refuse_gives_no_status_that_invites_a_retry(token, time, under_way):
    slow = await under_way(token, on_outage="refuse")

    slow.site.issuer_is_down = True
    time.advance(3)

    assert is_ended(await slow.reply(), "cannot be reached")


async def test_each_request_of_a_batch_gets_the_error(world, token, under_way):
    notification = {"jsonrpc": "2.0", "method": "notifications/progress"}
    slow = await under_way(token, [call("pay"), notification, call("pay") | {"id": "b"}])

    world.manage(users.disable, "alice")

    [errors] = await slow.reply()
    assert [error["id"] for error in errors] == [1, "b"]


@pytest.mark.parametrize("cause", ["expiry", "renewal"])
async def test_a_subscription_ends_with_its_token(world, token, time, under_way, cause):
    listening = await under_way(token, rpc("subscriptions/listen"), streams=True)

    if cause == "expiry":
        time.advance(PAST_EXPIRY)
    else:
        world.manage(users.leave, "alice", ["chess"])

    assert await listening.reply() == []


async def test_a_call_outlasts_the_token_that_a_personal_one_was_exchanged_for(world, alice, time, under_way):
    slow = await under_way(await agents.personal_token(world, alice))

    time.advance(PAST_EXPIRY)

    assert await slow.reply() == [RESULT]


async def test_parallel_calls_with_one_personal_token_share_one_exchange(world, alice, guarded):
    token = await agents.personal_token(world, alice)
    site = guarded()

    answers = await asyncio.gather(*(site.call(token) for _ in range(120)))

    assert {answer.status_code for answer in answers} == {200}
    assert site.asked.count("/token") == 1


async def test_a_call_at_a_second_server_outlasts_a_renewal_too(world, client, alice, under_way):
    world.manage(users.join, "alice", ["chess"])
    secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read"]})
    first = (await client.connect(alice, resource=agents.FRONT))["access_token"]
    second = (await agents.exchange(world, secret, first)).json()["access_token"]
    slow = await under_way(second)

    world.manage(users.leave, "alice", ["chess"])

    assert await slow.reply() == [RESULT]
    assert (await slow.site.call(second)).status_code == 401


async def test_an_exchange_still_needs_a_live_token(world, client, alice, guarded, time):
    async def tool(scope, receive, send):
        await exchange_token(RESOURCE)
        time.advance(PAST_EXPIRY)
        with pytest.raises(ExchangeError):
            await exchange_token(RESOURCE)
        await JSONResponse(RESULT)(scope, receive, send)

    secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read"]})
    token = (await client.connect(alice, resource=agents.FRONT))["access_token"]
    site = guarded(tool, resource=agents.FRONT, scopes=[], secret=secret)

    assert (await site.http.post("/mcp", json=call("pay"), headers=bearer(token))).json() == RESULT


def start_slow_servers(live):
    """Return the URL of a slow tool behind the guard and behind the proxy, each with JSON replies and with streams."""
    port = free_port()
    settings = f'issuer = "{live.issuer}"\nport = {port}\nscopes = ["notes:read", "notes:write"]\n'
    urls = {}
    for replies, as_json in (("json", "1"), ("stream", "")):
        urls[f"guard-{replies}"] = live.serve_app("tests.servers.slow", JSON=as_json)
        upstream = live.serve_app("tests.servers.slow", JSON=as_json, BARE="1")
        urls[f"proxy-{replies}"] = f"http://localhost:{port}/{replies}"
        settings += f'[[upstream]]\nurl = "{upstream}"\nresource = "http://localhost:{port}/{replies}"\n'
    (live.folder / "proxy.toml").write_text(settings)
    live.spawn([*live.authsrv, "proxy", "--config", "proxy.toml"], port)
    for url in urls.values():
        live.manage(resources.add, resources.NewResource(url, SCOPES, scope_groups={"notes:write": ["editors"]}))
    return urls


async def test_the_official_client_runs_a_slow_tool_exactly_once(live, http):
    lifetime = 10
    live.serve(access_token_ttl=lifetime)
    urls = start_slow_servers(live)
    causes = {
        "expired": lambda user: None,
        "renewed": lambda user: live.manage(users.leave, user, ["chess"]),
        "narrowed": lambda user: live.manage(users.leave, user, ["editors"]),
        "revoked": lambda user: live.manage(grants.revoke, grants.Which(user=user)),
    }

    async def pay(url, mode, case):
        async with official_client(url, Approver(Person(http(), case, PASSWORD)), seconds=300, mode=mode) as client:
            try:
                return (await client.call_tool("pay", {"case": case})).content[0].text
            except MCPError as error:
                await finished.wait()  # Closing the session would stop the tool, which is the guard's job here.
                return str(error)

    finished = asyncio.Event()
    calls = {}
    for server, mode, cause in itertools.product(urls, ("legacy", "2026-07-28"), causes):
        case = f"{server}-{mode}-{cause}"
        live.add_user(case, groups=["chess", "editors"])
        calls[case] = asyncio.create_task(pay(urls[server], mode, case))
        while not (live.folder / f"{case}.runs").exists() and not calls[case].done():
            await asyncio.sleep(0.02)
        causes[cause](case)
    await asyncio.sleep(lifetime + jwt.LEEWAY + 3)
    (live.folder / "finish").touch()
    await asyncio.sleep(1)
    finished.set()

    for case, outcome in calls.items():
        may_finish = case.endswith(("expired", "renewed"))
        assert ("paid" if may_finish else "may have run") in await outcome, case
        assert Path(live.folder, f"{case}.paid").exists() == may_finish, case
        assert Path(live.folder, f"{case}.runs").read_text() == "ran\n", case
