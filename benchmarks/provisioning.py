"""What SCIM costs with 10,000 users, and what it does to refreshes: python -m benchmarks.provisioning

A directory provisions a real server one request at a time, while bystanders refresh.
"""

import asyncio
import sys
import time

from sqlalchemy import text

from benchmarks import peer
from benchmarks.stage import on_each_database, stage
from tests.support import scim
from tests.support.apps import App
from tests.support.scim import Directory
from tests.support.world import RESOURCE

USERS = 10_000
TENTH = USERS // 10
MEMBERS = 5000
BATCH = 100
BYSTANDERS = 4
PAUSE_BETWEEN_REFRESHES = 0.1
MAX_REFRESH_SECONDS = 2
MAX_GROWTH = 1.25  # Runs on a shared machine differ by about this much.


class Bench:
    def __init__(self, directory, app, refresh_tokens):
        self.directory = directory
        self.app = app
        self.replies = [{"refresh_token": token} for token in refresh_tokens]
        self.user_ids = []
        self.missed = []

    async def measure(self, name, step, items):
        """Await `step(item)` for each item in turn, and return the mean time that one took."""
        waits = []
        refused = []

        async def refresh_until_done(position):
            while not working.done():
                started = time.monotonic()
                response = await self.app.refresh(self.replies[position])
                waits.append(time.monotonic() - started)
                if response.status_code == 200:
                    self.replies[position] = response.json()
                else:
                    refused.append(response.status_code)
                await asyncio.sleep(PAUSE_BETWEEN_REFRESHES)

        async def work():
            started = time.monotonic()
            for item in items:
                await step(item)
            return (time.monotonic() - started) / len(items)

        working = asyncio.create_task(work())
        await asyncio.gather(*map(refresh_until_done, range(BYSTANDERS)))
        each = await working
        print(
            f"  {name:<44} {each * 1000:8.1f} ms each   longest refresh {max(waits):5.2f} s   "
            f"{len(refused)} of {len(waits)} refused",
            flush=True,
        )
        if refused or max(waits) > MAX_REFRESH_SECONDS:
            self.missed.append(f"refreshes during: {name}")
        return each

    def compare(self, what, small, large):
        print(f"  {what} costs {large / small:.2f} times as much at ten times the size")
        if large / small > MAX_GROWTH:
            self.missed.append(what)

    async def provision(self, number):
        """Entra and Okta both look for a user before they create one."""
        assert await self.directory.find("/Users", f'userName eq "user{number}@corp.test"') == []
        self.user_ids.append(await self.directory.add_user(f"user{number}", f"id{number}", displayName="A Person"))

    async def users(self):
        first = await self.measure("look up and create the first 1,000 users", self.provision, range(TENTH))
        await self.measure("the next 8,000", self.provision, range(TENTH, USERS - TENTH))
        last = await self.measure("the last 1,000", self.provision, range(USERS - TENTH, USERS))
        self.compare("a user", first, last)
        await self.measure(
            "read a page of 100 users",
            lambda start: self.directory.read("/Users", startIndex=start, count=100),
            range(1, USERS, 100),
        )

    async def group(self):
        directory = self.directory
        group_id = await directory.add_group("Everyone")
        batches = [self.user_ids[start : start + BATCH] for start in range(0, MEMBERS, BATCH)]

        def add(ids):
            return directory.change_members(group_id, "add", *ids)

        first = await self.measure("add 100 members, up to 500", add, batches[:5])
        await self.measure("up to 4,500", add, batches[5:-5])
        last = await self.measure("up to 5,000", add, batches[-5:])
        self.compare("a member", first, last)
        assert len(await directory.member_ids(group_id)) == MEMBERS

        some = self.user_ids[:BATCH]
        await self.measure("remove one member", lambda one: directory.change_members(group_id, "remove", one), some)
        await self.measure("deactivate one user", lambda one: directory.set_active(one, False), some)
        whole = scim.group("Everyone", *self.user_ids[:MEMBERS])
        await self.measure("replace the group, with 100 changes", self.sending("PUT", f"/Groups/{group_id}"), [whole])
        another = whole | {"displayName": "Another"}
        await self.measure("create a group of 5,000 in one request", self.sending("POST", "/Groups"), [another])
        await self.measure("delete a group of 5,000", self.sending("DELETE", f"/Groups/{group_id}"), [None])

    def sending(self, method, path):
        async def send(body):
            response = await self.directory.http.request(method, path, json=body)
            assert response.is_success, response.text

        return send


async def run(name, **database):
    print(name, flush=True)
    async with stage(**database) as (live, http):
        credentials = peer.prepare(live)
        live.cli("provider", "add", "corp", "--issuer", "https://idp.test", "--client-id", "unused")
        token = live.cli("provider", "scim-token", "corp", "--json")["token"]
        issuer = live.serve(rate_limits="off")
        app = App(http(), issuer, RESOURCE, *credentials)
        bench = Bench(Directory(http(), issuer, token), app, await peer.sign_ins(live, http, credentials, BYSTANDERS))
        await bench.directory.read("/Users")  # The first request loads the SCIM libraries.
        await bench.users()
        if database:
            live.manage(lambda op: op.db.execute(text("ANALYZE")))  # As autovacuum would have done by now.
        await bench.group()
    return [f"{missed} on {name}" for missed in bench.missed]


if __name__ == "__main__":
    sys.exit(not asyncio.run(on_each_database(run, sys.argv[1:] or ["sqlite", "postgresql"])))
