"""What the portal adds to a call, and what a long list costs: python -m benchmarks.portal"""

import asyncio
import sys

from sqlalchemy import select

from authsrv.server.access import portal_members
from authsrv.server.core.db.models import Grant
from authsrv.server.resources import portal
from benchmarks import load
from benchmarks.served import request, served, users

MEMBERS = 20
ROUNDS = 5
SECONDS = 2
LISTS = 50
MOST_TIMES_A_DIRECT_CALL = 1.5
MOST_MS_FOR_A_LIST = 100
LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


async def portal_tokens(site, names):
    """As if each user had ticked every member."""
    refresh_tokens = site.refresh_tokens("all", names)
    with site.instance.database.transaction() as db:
        everything = {member.id: list(member.scopes) for member in portal.members(db)}
        for grant in db.scalars(select(Grant).where(Grant.resource_id == portal.find(db).id)).all():
            portal_members.choose(db, grant, everything, touched=everything)
    return [(await site.refresh(token))["access_token"] for token in refresh_tokens]


def calls(path, token, tool):
    prepared = request(path, token, tool)
    while True:
        reply = yield prepared
        assert reply["result"]["content"][0]["text"] == "Added.", reply


async def compare_calls(site, of_portal, connections):
    direct = await site.access_tokens("server0", users(connections))
    ways = {"direct": ("/server0/mcp", direct, "add"), "portal": ("/all/mcp", of_portal[:connections], "server0_add")}
    best = {}
    for _ in range(ROUNDS):
        for name, (path, tokens, tool) in ways.items():
            result = await load.run([site.port], [site.pid], [calls(path, token, tool) for token in tokens], SECONDS)
            best[name] = min(best.get(name, result.cpu), result.cpu)
    times = best["portal"] / best["direct"]
    print(f"{connections} at once: {best['portal']:.0f} µs, or {times:.2f} times a direct {best['direct']:.0f} µs")
    return times


async def time_lists(site, tokens):
    sessions = {}

    async def connect(token):
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "app", "version": "1"}}
        response = await site.send("all", token, LIST | {"method": "initialize", "params": hello})
        sessions[token] = {"mcp-session-id": response.headers["mcp-session-id"]}

    async def list_tools(token):
        assert len((await site.send("all", token, LIST, **sessions[token])).json()["result"]["tools"]) == 1000

    async def cost_of(action, chosen):
        before = load.cpu_seconds([site.pid])
        for token in chosen:
            await action(token)
        return (load.cpu_seconds([site.pid]) - before) / len(chosen) * 1000

    connecting = await cost_of(connect, tokens)
    first = await cost_of(list_tools, tokens)
    later = await cost_of(list_tools, [tokens[0]] * LISTS)
    print(f"1,000 tools from {MEMBERS} members: {first:.0f} ms of CPU for a user's first list, and then {later:.0f} ms")
    print(f"connecting to them: {connecting:.0f} ms")
    return max(first, later)


async def main():
    async with served({f"server{number}": "everyone = true" for number in range(MEMBERS)}, "/fifty") as site:
        tokens = await portal_tokens(site, users(load.CONNECTIONS))
        await asyncio.sleep(5)  # For authsrv to learn the tools.
        milliseconds = await time_lists(site, tokens)
        times = [await compare_calls(site, tokens, connections) for connections in (1, load.CONNECTIONS)]
    return max(times) <= MOST_TIMES_A_DIRECT_CALL and milliseconds <= MOST_MS_FOR_A_LIST


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
