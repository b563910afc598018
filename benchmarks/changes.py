"""What an admin's change costs with 100,000 grants, and what it does to refreshes: python -m benchmarks.changes

A real server gets each change through the admin API, while bystanders refresh without pause.
"""

import asyncio
import sys
import time

from sqlalchemy import text

from authsrv.server.manage.system import api_keys
from benchmarks import peer
from benchmarks.population import populate_widely
from benchmarks.stage import on_each_database, stage
from tests.support.apps import App
from tests.support.world import RESOURCE

USERS = 10_000
CLIENTS = 1000
RESOURCES = 1000
GRANTS = 100_000
BYSTANDERS = 4
MAX_REFRESH_SECONDS = 1
MAX_REVOKING_SECONDS = 5
EVERY_CLIENT = "*.example.com"
ONE_RESOURCE = "https://mcp1.example.org/mcp"


class Bench:
    def __init__(self, api, app, refresh_tokens):
        self.api = api
        self.app = app
        self.replies = [{"refresh_token": token} for token in refresh_tokens]
        self.missed = []

    @classmethod
    async def start(cls, live, http, populate, *, is_postgres, role="admin"):
        """Fill the database, start the server, and sign the bystanders in. `role` is that of the API key."""
        credentials = peer.prepare(live)
        live.manage(populate)
        if is_postgres:
            live.manage(lambda op: op.db.execute(text("ANALYZE")))  # As autovacuum would have done by now.
        key = live.manage(api_keys.add, api_keys.NewApiKey("bench", role))
        issuer = live.serve(rate_limits="off")
        api = http(base_url=f"{issuer}/admin/api/v1", headers={"authorization": f"Bearer {key}"})
        app = App(http(), issuer, RESOURCE, *credentials)
        return cls(api, app, await peer.sign_ins(live, http, credentials, BYSTANDERS))

    async def post(self, path, **body):
        response = await self.api.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()["effect"]["grants_ended"]

    async def let_expire(self, pattern):
        await self.post("/rules", pattern=pattern, verdict="allow", expires="2s")
        while (await self.api.get("/rules")).json()["items"]:
            await asyncio.sleep(0.1)
        return 0

    async def measure(self, name, change, ends, *, may_hold_up=False):
        waits = []
        refused = []

        async def refresh_until_done(position):
            while not changing.done():
                started = time.monotonic()
                response = await self.app.refresh(self.replies[position])
                waits.append(time.monotonic() - started)
                if response.status_code == 200:
                    self.replies[position] = response.json()
                else:
                    refused.append(response.status_code)

        async def timed():
            await asyncio.sleep(0.2)
            started = time.monotonic()
            ended = await change
            return ended, time.monotonic() - started

        changing = asyncio.create_task(timed())
        await asyncio.gather(*map(refresh_until_done, range(BYSTANDERS)))
        ended, seconds = await changing
        assert ended == ends, ended
        print(
            f"  {name:<46} {seconds:5.2f} s   longest refresh {max(waits):5.2f} s   "
            f"{len(refused)} of {len(waits)} refused"
        )
        too_slow = seconds > MAX_REVOKING_SECONDS if may_hold_up else max(waits) > MAX_REFRESH_SECONDS
        if too_slow or refused:
            self.missed.append(name)


async def run(name, **database):
    print(name, flush=True)
    async with stage(**database) as (live, http):
        bench = await Bench.start(
            live, http, lambda op: populate_widely(op, USERS, CLIENTS, RESOURCES, GRANTS), is_postgres=bool(database)
        )
        await bench.post("/rules?dry_run=true", pattern="warm-up.test", verdict="deny")

        preview = "/rules?dry_run=true"
        await bench.measure(
            "preview a rule that matches nobody", bench.post(preview, pattern="nobody.test", verdict="deny"), 0
        )
        await bench.measure(
            "preview a rule that ends every grant", bench.post(preview, pattern=EVERY_CLIENT, verdict="deny"), GRANTS
        )
        await bench.measure(
            "preview a rule that narrows every grant",
            bench.post(preview, pattern=EVERY_CLIENT, verdict="allow", scopes=["read"]),
            0,
        )
        await bench.measure(
            "preview a default of deny", bench.post("/policy/change?dry_run=true", default="deny"), GRANTS
        )
        await bench.measure("let a rule that matches nobody expire", bench.let_expire("nobody.test"), 0)
        await bench.measure("let a rule that matches every client expire", bench.let_expire(EVERY_CLIENT), 0)
        await bench.measure(
            "add a scope",
            bench.post("/resources/change", url=ONE_RESOURCE, scopes={"read": "", "write": "", "new": ""}),
            0,
        )
        await bench.measure("trust every client by default", bench.post("/policy/change", default="trust"), 0)
        await bench.measure(
            "trust every client by a rule", bench.post("/rules", pattern=EVERY_CLIENT, verdict="trust"), 0
        )
        await bench.measure(
            "revoke every grant by a deny",
            bench.post("/rules", pattern=EVERY_CLIENT, verdict="deny"),
            GRANTS,
            may_hold_up=True,
        )
    return [f"{missed} on {name}" for missed in bench.missed]


if __name__ == "__main__":
    sys.exit(not asyncio.run(on_each_database(run, sys.argv[1:] or ["sqlite", "postgresql"])))
