"""Memory and database size under a flood from strangers, while a client keeps refreshing: python -m benchmarks.flood"""

import asyncio
import itertools
import sqlite3
import sys
from collections import Counter
from contextlib import closing

from benchmarks import peer
from benchmarks.stage import megabytes, stage
from tests.support.apps import CALLBACK, App
from tests.support.people import Person
from tests.support.world import RESOURCE

PHASE = 11_000  # Registrations in each of two phases: the first fills the quota, and the second must add nothing.


async def main():
    async with stage() as (live, http):
        credentials = peer.prepare(live)
        numbers = itertools.count()
        statuses = Counter()
        issuer = live.serve(trusted_proxies="127.0.0.1")
        [token] = await peer.sign_ins(live, http, credentials, 1)
        app = App(http(), issuer, RESOURCE, *credentials)
        tokens = {"refresh_token": token}
        refreshes = 0
        sizes = []

        async def stranger(until):
            person = Person(http(), "alice", "wrong password")
            page = await person.get(f"{issuer}/account")
            while (number := next(numbers)) < until:
                headers = {"x-forwarded-for": f"198.51.100.{number % 200}"}  # Only a label: all traffic is loopback.
                answers = [
                    await person.http.post(f"{issuer}/register", json={"redirect_uris": [CALLBACK]}, headers=headers)
                ]
                if number % 4 == 0:
                    answers.append(await person.http.get(app.authorization_url(state=str(number)), headers=headers))
                if number % 16 == 0:
                    answers.append((await person.sign_in(page, headers=headers)).response)
                statuses.update(answer.status_code for answer in answers)

        for phase in (1, 2):
            flood = asyncio.gather(*(stranger(phase * PHASE) for _ in range(8)))
            while not flood.done():
                response = await app.refresh(tokens)
                assert response.status_code == 200, response.text
                tokens = response.json()
                refreshes = refreshes + 1
                await asyncio.sleep(0.2)
            await flood
            with closing(sqlite3.connect(live.database["data_dir"] / "authsrv.db")) as db:
                on_disk = db.execute("PRAGMA page_count").fetchone()[0] * 4096 / 2**20
            sizes.append((megabytes(live.processes[live.port].pid, "VmHWM"), on_disk))
            print(
                f"after {statuses.total():,} requests: {sizes[-1][0]:.0f} MiB of memory, {on_disk:.1f} MiB of database",
                flush=True,
            )
        print(f"{refreshes:,} refreshes, none refused; the flood got {dict(statuses)}")
    return sizes[1][0] < sizes[0][0] + 10 and sizes[1][1] < 1.2 * sizes[0][1] and max(statuses) < 500


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
