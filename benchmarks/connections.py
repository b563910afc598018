"""What a user's connection adds to a call, and what waiting costs: python -m benchmarks.connections"""

import asyncio
import math
import sys
import time

from sqlalchemy import select

from authsrv.server.connections import vault
from authsrv.server.core.db.models import Approval, Connection, Grant, Organization, Resource, Service, User
from authsrv.server.manage.people import users as manage_users
from authsrv.server.manage.servers import services
from benchmarks import load
from benchmarks.served import seconds_until, served, users
from benchmarks.stage import on_each_database

ROUNDS = 5
SECONDS = 3
MOST_TIMES_PLAIN = 1.5
BINDS_WITHIN = 2
WAITING = 300
WAIT_SECONDS = 60
MOST_OF_A_CORE = 0.1
META = "io.modelcontextprotocol/"


def connect_everyone(site):
    site.live.manage(services.put, services.NewService("crm", [site.url("vendor")], api_key=True))
    with site.instance.database.transaction() as db:
        service = db.scalar(select(Service))
        resource = db.scalar(select(Resource).where(Resource.url == site.url("vendor")))
        for user in db.scalars(select(User)).all():
            key = vault.Credential(f"key-of-{user.name}")
            connection = vault.put(db, site.instance.keys, user, service, Organization("", ""), key, [])
            vault.allow_resource(db, user, connection, resource, None)


async def compare_cpu(site, plain_tokens, vendor_tokens):
    """They take turns, and the CPU includes logging the calls. Each token's first release is measured apart."""
    cpu_before = load.cpu_seconds([site.pid])
    for token in vendor_tokens:
        assert "Added." in (await site.call("vendor", token)).text
    first = (load.cpu_seconds([site.pid]) - cpu_before) / len(vendor_tokens) * 1e3
    print(f"a token's first call with a connection {first:.1f} ms")

    async def cost(name, tokens):
        cpu_before, calls_before = load.cpu_seconds([site.pid]), site.calls_made
        await site.flat_out(name, tokens, load.CONNECTIONS, SECONDS)
        await asyncio.sleep(1.5)
        return (load.cpu_seconds([site.pid]) - cpu_before) / (site.calls_made - calls_before) * 1e6

    rounds = [(await cost("notes", plain_tokens), await cost("vendor", vendor_tokens)) for _ in range(ROUNDS)]
    plain, connected = (sum(costs) / ROUNDS for costs in zip(*rounds, strict=True))
    print(f"a plain call {plain:.0f} µs, with a connection {connected:.0f} µs: {connected / plain:.2f} times")
    return connected <= MOST_TIMES_PLAIN * plain


def remove_connection(op, name):
    op.db.delete(op.db.scalar(select(Connection).join(User).where(User.name == name)))


def revoke_grants(op, name):
    op.change.revoke("a benchmark", Grant.user_id == op.db.scalar(select(User.id).where(User.name == name)))


async def time_changes(site, tokens):
    """Each change is made by another process, five times, while the other users call without pause."""
    victims = iter(zip(users(200), tokens, strict=True))
    others = asyncio.create_task(site.flat_out("vendor", tokens[15:], load.CONNECTIONS, 30))
    delays = []
    for change in (remove_connection, manage_users.disable, revoke_grants):
        for _ in range(5):
            name, token = next(victims)

            async def is_refused(token=token):
                return "Added." not in (await site.call("vendor", token)).text

            assert not await is_refused()
            await asyncio.to_thread(site.live.manage, change, name)
            delay = await seconds_until(is_refused, 10)
            delays.append(math.inf if delay is None else delay)
        print(f"{change.__name__} binds within {max(delays[-5:]):.2f} s")
    await others
    return max(delays) <= BINDS_WITHIN


async def keep_retrying(site, token, has_begun):
    """As a client of MCP 2026-07-28 whose user has opened the link."""
    meta = {f"{META}protocolVersion": "2026-07-28", f"{META}clientCapabilities": {"elicitation": {"url": {}}}}
    params = {"name": "pay", "arguments": {}, "_meta": meta}
    headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "pay"}
    while True:
        message = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}
        answer = await site.send("notes", token, message, **headers)
        if "Added." in answer.text:
            return
        assert "needs the approval" in answer.text or "input_required" in answer.text, answer.text
        params["inputResponses"] = {"authsrv_approval": {"action": "accept"}}
        has_begun.set()


async def measure_waiting(site):
    site.live.cli("tool", "rule", "add", site.url("notes"), "pay", "--verdict", "ask")
    await asyncio.sleep(2)
    waiting = []
    for token in await site.access_tokens("notes", [f"payer{number}" for number in range(WAITING)]):
        has_begun = asyncio.Event()
        waiting.append(asyncio.create_task(keep_retrying(site, token, has_begun)))
        await has_begun.wait()
    await asyncio.sleep(2)

    before = load.cpu_seconds([site.pid])
    await asyncio.sleep(WAIT_SECONDS)
    share = (load.cpu_seconds([site.pid]) - before) / WAIT_SECONDS
    assert not any(task.done() for task in waiting)
    with site.instance.database.transaction() as db:
        for approval in db.scalars(select(Approval)).all():
            approval.state, approval.decider_id, approval.arguments_encrypted = "allowed", approval.subject, None
    began = time.monotonic()
    await asyncio.gather(*waiting)
    print(f"{WAITING} waiting approvals: {share:.1%} of a core; all ran {time.monotonic() - began:.1f} s after a yes")
    return share < MOST_OF_A_CORE


async def run(name, **database):
    print(name)
    async with served({"notes": "", "vendor": 'connection = "crm"'}, **database) as site:
        plain_tokens = await site.access_tokens("notes", users(200))
        vendor_tokens = await site.access_tokens("vendor", users(200))
        connect_everyone(site)
        met = {
            "cost": await compare_cpu(site, plain_tokens, vendor_tokens),
            "changes": await time_changes(site, vendor_tokens),
            "waiting": await measure_waiting(site),
        }
    return [f"{name}: {what}" for what, is_met in met.items() if not is_met]


if __name__ == "__main__":
    sys.exit(not asyncio.run(on_each_database(run, sys.argv[1:] or ["sqlite", "postgresql"])))
