"""The list at /revocations under many guards, long lists and an issuer that hangs."""

import asyncio
import threading

import httpx
import pytest

from authsrv import clock
from authsrv.guard.issuer import client as issuer
from authsrv.guard.issuer import revocations
from authsrv.server.access import revocation
from authsrv.server.guard_api import revocation_feed
from authsrv.server.manage.records import grants
from authsrv.server.manage.servers import resources
from tests.support.apps import claims_of
from tests.support.guarded import bearer
from tests.support.processes import web_host
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql

WIKI = "https://wiki.test/mcp"


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


def publish(world, count, resource=RESOURCE):
    with world.instance.database.transaction() as db:
        for number in range(count):
            revocation.publish(db, f"{number:024x}", clock.now() + 900, resource)


async def read_list(world, **query):
    ids = []
    page = {"cursor": "", "more": True}
    while page["more"]:
        page = (await world.http.get("/revocations", params=query | {"cursor": page["cursor"]})).json()
        ids += [entry["id"] for entry in page["revoked"]]
    return ids


async def test_a_guard_gets_its_own_resources_entries_and_those_for_all(world, client, alice, token):
    world.add_resource(WIKI)
    at_wiki = (await client.connect(alice, resource=WIKI))["access_token"]
    publish(world, 1, resource=None)
    world.manage(resources.remove, WIKI)
    world.manage(grants.revoke, grants.Which(user="alice"))
    for_all = "0" * 24

    assert await read_list(world, resource="https://NOTES.test/mcp/") == [for_all, claims_of(token)["gid"]]
    assert await read_list(world, resource=WIKI) == [for_all, claims_of(at_wiki)["gid"]]
    assert await read_list(world, resource="https://unknown.test") == [for_all]
    assert len(await read_list(world)) == 3
    assert (await world.http.get("/revocations?resource=junk")).status_code == 400


async def test_a_list_longer_than_one_read_is_served_whole_and_compressed(world, monkeypatch):
    monkeypatch.setattr(revocation_feed, "PAGE", 100)
    monkeypatch.setattr(revocation_feed, "ROWS_PER_READ", 130)
    publish(world, 150, WIKI)
    publish(world, 300)

    assert await read_list(world, resource=RESOURCE) == [f"{number:024x}" for number in range(300)]
    assert (await world.http.get("/revocations")).headers["content-encoding"] == "gzip"
    assert "content-encoding" not in (await world.http.get("/revocations", headers={"accept-encoding": ""})).headers


async def test_many_polls_share_one_read_and_none_misses_an_earlier_commit(world, monkeypatch):
    reads = []
    read_news = revocation_feed.RevocationFeed._read_news

    def counted(feed, db):
        reads.append(1)
        return read_news(feed, db)

    monkeypatch.setattr(revocation_feed.RevocationFeed, "_read_news", counted)
    assert await read_list(world) == []
    publish(world, 1)

    assert await asyncio.gather(*(read_list(world) for _ in range(100))) == [["0" * 24]] * 100
    assert len(reads) < 10


class Slow(httpx.AsyncBaseTransport):
    """The guard's way to its issuer, on which a body drips in, or no answer comes at all."""

    def __init__(self, site):
        self.site = site
        self.hangs = False
        self.hung = []
        self.seconds_a_piece = 0
        site.guard.tokens.issuer.transport = self

    async def handle_async_request(self, request):
        if self.hangs:
            self.hung.append(request.url.path)
            await asyncio.Event().wait()
        response = await self.site.handle_async_request(request)
        body = b"".join([part async for part in response.aiter_raw()])
        return httpx.Response(response.status_code, headers=response.headers, content=self._drip(body))

    async def _drip(self, body):
        for start in range(0, len(body), 100):
            await asyncio.sleep(self.seconds_a_piece)
            yield body[start : start + 100]


async def test_a_long_list_is_not_taken_for_an_outage(world, guarded, token, time, monkeypatch):
    site = guarded()
    assert (await site.call(token)).status_code == 200
    publish(world, 60)
    world.manage(grants.revoke, grants.Which(user="alice"))
    monkeypatch.setattr(issuer, "TIMEOUT", 1)
    Slow(site).seconds_a_piece = 0.04  # About 1.5 seconds in all.
    time.advance(2)

    monkeypatch.setattr(revocations, "LONGEST_WAIT", 0.1)
    assert (await site.call(token)).status_code == 503
    monkeypatch.setattr(revocations, "LONGEST_WAIT", 60)
    assert (await site.call(token)).status_code == 401


async def test_after_an_outage_no_request_passes_while_the_backlog_is_read(world, guarded, token, time, monkeypatch):
    monkeypatch.setattr(revocation_feed, "PAGE", 5)
    site = guarded()
    await site.call(token)
    site.issuer_is_down = True
    time.advance(2)
    await site.call(token)
    publish(world, 50)
    world.manage(grants.revoke, grants.Which(user="alice"))
    Slow(site).seconds_a_piece = 0.01
    site.issuer_is_down = False
    time.advance(2)

    site.guard.tokens.revocations.poll.start()
    while not site.guard.tokens.revocations.revoked:
        await asyncio.sleep(0.01)

    assert (await site.call(token)).status_code == 401


@pytest.mark.parametrize(("on_outage", "status"), [("continue", 200), ("refuse", 503)])
async def test_only_the_first_requests_wait_for_an_issuer_that_hangs(
    world, guarded, token, time, monkeypatch, on_outage, status
):
    site = guarded(introspect=True, secret=world.resource_secret, on_outage=on_outage)
    assert (await site.call(token)).status_code == 200
    monkeypatch.setattr(issuer, "TIMEOUT", 0.05)
    transport = Slow(site)
    transport.hangs = True
    time.advance(2)

    assert {(await site.call(token)).status_code for _ in range(20)} == {status}
    assert (await site.call("authsrv_pat_new")).status_code == 503
    assert {"/introspect", "/token"}.isdisjoint(transport.hung)

    monkeypatch.undo()
    transport.hangs = False
    await site.guard.tokens.revocations.poll.wait()
    await site.guard.tokens.revocations.poll.wait()
    introspected = site.asked.count("/introspect")
    assert (await site.call(token)).status_code == 200
    assert site.asked.count("/introspect") == introspected + 1


async def test_slow_requests_to_the_issuer_do_not_hold_up_the_poll(stack, monkeypatch):
    monkeypatch.setattr(issuer, "_LIMITS", httpx.Limits(max_connections=2))
    host = stack.enter_context(web_host())
    release = threading.Event()
    stack.callback(release.set)
    host.answers["/connections"] = lambda request: release.wait(60) and request.reply(200, b"{}")
    client = issuer.Issuer(host.url, None, None, RESOURCE)
    stack.push_async_callback(client.close)

    waiting = [asyncio.create_task(client.request("GET", "/connections", seconds=60)) for _ in range(3)]
    while len(host.requests) < 2:
        await asyncio.sleep(0.01)

    assert await client.download("/revocations") == b"{}"
    release.set()
    await asyncio.gather(*waiting)


async def test_a_guards_own_clock_jumping_ahead_makes_it_forget_nothing(world, guarded, token, time):
    site = guarded()
    world.manage(grants.revoke, grants.Which(user="alice"))
    assert (await site.call(token)).status_code == 401

    time.error = 86400
    time.advance(70)
    await site.call(token)
    time.error = 0

    assert (await site.call(token)).status_code == 401


async def test_a_report_keeps_the_events_that_this_release_knows(world):
    events = [{"reason": "from a later release"}, {"reason": "foreign origin", "sent": "https://a.test", "new": 1}]

    answer = await world.http.post("/activity", json={"events": events}, headers=bearer(world.resource_secret))

    assert answer.status_code == 200
    assert [step["reason"] for step in await world.steps()] == ["foreign origin"]
