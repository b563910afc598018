"""A new client's first list of 2,000 tools, under 2,000 rules and under none: python -m benchmarks.first_list"""

import asyncio
import sys

from sqlalchemy import select

from authsrv.server.core.db.models import Resource, ToolRuleRow
from authsrv.server.tools import rulebooks
from benchmarks import load
from benchmarks.served import TOOLS, served

CLIENTS = 5
MOST_MORE = 0.3
LIST = {"jsonrpc": "2.0", "id": 7, "method": "tools/list"}


def add_rules(op, url):
    """Each denies one tool, by its name or by a glob. Every other one is for a group that the caller is not in."""
    resource = op.db.scalar(select(Resource).where(Resource.url == url))
    for n in range(len(TOOLS)):
        pattern = (f"area{n}_list", f"area{n}_*", f"*ea{n}_list", f"*ea{n}_*", f"a?ea{n}_l*")[n % 5]
        whom = {"groups": ["others"] if n % 2 else [], "except_groups": [], "clients": []}
        op.db.add(ToolRuleRow(resource_id=resource.id, pattern=pattern, verdict="deny", **whom))
    rulebooks.mark_changed(op.db, resource)


async def cpu_of(site, name, message):
    """For a client that has not been seen before. Returns the seconds, and the reply."""
    [token] = await site.access_tokens(name, ["alice"], site.add_client())
    before = load.cpu_seconds([site.pid])
    reply = (await site.send(name, token, message)).json()
    return load.cpu_seconds([site.pid]) - before, reply


async def main():
    async with served({"open": "", "ruled": ""}, "/many") as site:
        for name in ("open", "ruled"):
            await cpu_of(site, name, LIST)
        await asyncio.sleep(15)  # Until authsrv has learned the tools.
        site.live.manage(add_rules, site.url("ruled"))
        await asyncio.sleep(3)
        worst = {}
        for name, listed in (("open", len(TOOLS)), ("ruled", len(TOOLS) // 2)):
            results = [await cpu_of(site, name, LIST) for _ in range(CLIENTS)]
            assert all(len(reply["result"]["tools"]) == listed for _, reply in results)
            worst[name] = max(seconds for seconds, _ in results)
            print(f"{name}: {', '.join(f'{seconds:.2f}' for seconds, _ in results)} s")
        batches = []
        for label, name in (("8,000", "x" * 8000), ("200", "x" * 200), ("an alias's 200", "0123456789ab_" + "x" * 187)):
            calls = [
                LIST | {"id": n, "method": "tools/call", "params": {"name": f"{name[:-2]}{n}"}} for n in range(100)
            ]
            batches.append((await cpu_of(site, "ruled", calls))[0])
            print(f"a batch of 100 names of {label} characters: {batches[-1]:.2f} s")
    print(f"the rules add at most {worst['ruled'] - worst['open']:.2f} s")
    return worst["ruled"] - worst["open"] <= MOST_MORE and max(batches) <= MOST_MORE


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
