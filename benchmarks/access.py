"""The access review of 10,000 users at 50 servers, as CSV: python -m benchmarks.access

Every user can reach every server, so it has 500,000 rows. Bystanders refresh without pause while it streams.
"""

import asyncio
import random
import sys
import time

from authsrv.server.core.db.models import Membership, Resource, Tool
from authsrv.server.manage.servers import tool_rules
from benchmarks.changes import Bench
from benchmarks.population import populate_widely
from benchmarks.stage import megabytes, on_each_database, stage

USERS = 10_000
SERVERS = 50
TOOLS = 30
GRANTS = 100_000
MAX_SECONDS = 60
MAX_GROWTH_MIB = 100


def populate(op):
    """Each user is in three groups, so that few are alike. `peer.prepare` has added one user and one server."""
    db = op.db
    populate_widely(op, USERS - 1, 100, SERVERS - 1, GRANTS)
    chance = random.Random(1)
    for number in range(USERS - 1):
        db.add_all(Membership(user_id=f"u{number}", group_name=f"group{n}") for n in chance.sample(range(20, 100), 2))
    for number, server in enumerate(db.query(Resource).filter(Resource.url.like("https://%")).all()):
        server.short_name = f"server{number}"
        for n in range(TOOLS):
            kind = ("read", "write", "destructive")[n % 3]
            known = {"digest": str(n), "definition": "{}", "held": False, "confirmed": True, "changed_at": time.time()}
            db.add(Tool(resource_id=server.id, name=f"{kind}_thing_{n}", tool_class=kind, hinted=kind, **known))
        for pattern, verdict in (("class:write", "deny"), ("class:destructive", "ask"), ("read_thing_1*", "deny")):
            groups = [f"group{n}" for n in chance.sample(range(100), 2)]
            tool_rules.add(op, tool_rules.NewToolRule(server.url, pattern, verdict, groups=groups))


async def run(name, **database):
    print(name, flush=True)
    async with stage(**database) as (live, http):
        bench = await Bench.start(live, http, populate, is_postgres=bool(database), role="viewer")
        pid = live.processes[live.port].pid
        before = megabytes(pid)
        sizes = []

        async def export():
            lines = 0
            async with bench.api.stream("GET", "/access.csv") as response:
                async for chunk in response.aiter_bytes():
                    lines += chunk.count(b"\n")
                    sizes.append(megabytes(pid))
            return lines

        started = time.monotonic()
        # The header and the rows of the client, which is also a machine, come on top.
        await bench.measure("export the access review", export(), USERS * SERVERS + 2)
        seconds = time.monotonic() - started
        print(f"  memory grew by {max(sizes) - before:.0f} MiB")
    marks = {"time": seconds > MAX_SECONDS, "memory": max(sizes) - before > MAX_GROWTH_MIB, "refreshes": bench.missed}
    return [f"{mark} on {name}" for mark, is_missed in marks.items() if is_missed]


if __name__ == "__main__":
    sys.exit(not asyncio.run(on_each_database(run, sys.argv[1:] or ["sqlite", "postgresql"])))
