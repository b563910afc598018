"""The cost of a refresh as grants grow, and on PostgreSQL with one and two replicas: python -m benchmarks.scale"""

import asyncio
import random
import sys

from authsrv.server.core.db.models import Grant
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from authsrv.server.oauth.token.tokens import refresh_token
from benchmarks import load, peer
from benchmarks.population import populate
from benchmarks.stage import megabytes, stage
from tests.support import postgres
from tests.support.processes import free_port

MOST_TIMES_SQLITE = 2.5


def spread_tokens(live, client_id, users):
    """Hand the grants of 400 random users to the benchmark's client, so that refreshes land all over the table."""
    chosen = [f"u{number}" for number in random.Random(1).sample(range(users), 400)]
    with open_instance(Settings(**live.database)) as instance, instance.database.transaction() as db:
        grants = db.query(Grant).filter(Grant.user_id.in_(chosen)).all()
        for grant in grants:
            grant.client_id = client_id
        tokens = [refresh_token(instance, grant.id, grant.salt, 0) for grant in grants]
    return [tokens[start :: load.CONNECTIONS] for start in range(load.CONNECTIONS)]


async def measure(name, grants, replicas=1, **database):
    async with stage(**database) as (live, _):
        credentials = peer.prepare(live)
        live.manage(populate, grants // 10, grants, 0, rules=10)
        chains = spread_tokens(live, credentials[0], grants // 10)
        ports = [free_port() for _ in range(replicas)]
        for port in ports:
            live.serve(port=port, issuer="https://auth.test", rate_limits="off")
        pids = [live.processes[port].pid for port in ports]
        rounds = [
            await load.run(ports, pids, [load.refreshes(credentials, one) for one in chains], 3) for _ in range(3)
        ]
        best = min(rounds, key=lambda result: result.cpu)
        memory = max(megabytes(pid, "VmHWM") for pid in pids)
        print(f"{name:<28} {best}  {memory:.0f} MiB", flush=True)
        return best.cpu, memory


async def main():
    small = await measure("SQLite, 100,000 grants", 100_000)
    large = await measure("SQLite, 1,000,000 grants", 1_000_000)
    on_postgres = []
    for replicas in (1, 2):
        with postgres.running(durable=True) as server:
            name = f"PostgreSQL, {replicas} replica(s)"
            on_postgres.append(await measure(name, 100_000, replicas, database_url=server.url))
    times_sqlite = on_postgres[0][0] / small[0]
    print(f"ten times the grants: {large[0] / small[0]:.2f} times the CPU, {large[1] - small[1]:+.0f} MiB")
    print(f"PostgreSQL: {times_sqlite:.2f} times the CPU of SQLite")
    return large[0] <= 1.3 * small[0] and large[1] < small[1] + 10 and times_sqlite <= MOST_TIMES_SQLITE


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
