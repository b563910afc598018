"""The cost of each list page at full size, against a hundredth of it: python -m benchmarks.console"""

import asyncio
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from authsrv.server.manage.catalog import LISTINGS
from benchmarks.population import populate
from tests.support.world import RESOURCE, SCOPES, World

SEARCHES = ["users?q=user", "users?group=group1", f"grants?q={RESOURCE}", "grants?q=user7", "clients?q=App"]
SEARCHES += ["audit?q=action3", "audit?q=user7", "audit?target=t5", "attempts?q=user7", "attempts?outcome=connected"]
SEARCHES += ["audit?since=1h", "audit?since=2h&until=1h", "audit?action=action3&until=1h", "attempts?until=2m"]
SEARCHES += ["grants?q=App 7", "rules?q=h1", "search?q=user", "search?q=nothing"]
DETAILS = [f"resources/show?url={RESOURCE}", "users/show?name=user7"]


async def console(stack, scale):
    world = await World.start(
        stack, data_dir=Path(stack.enter_context(tempfile.TemporaryDirectory())), rate_limits=False
    )
    world.add_resource(RESOURCE, SCOPES)
    world.manage(populate, 100 * scale, 1000 * scale, 10_000 * scale)
    root = world.add_user("root", role="admin")
    await root.open("/admin")
    return root


async def milliseconds(root, path):
    start = time.process_time()
    assert (await root.http.get(path)).status_code == 200
    return (time.process_time() - start) * 1000


async def main():
    async with AsyncExitStack() as stack:
        sizes = [await console(stack, 1), await console(stack, 100)]
        ratios = []
        for page in ("", *LISTINGS, *SEARCHES, *DETAILS):
            paths = {page: [f"/admin/{page}"] * 2}
            following = [(await root.get(f"/admin/{page}")).attribute("more", "href") for root in sizes]
            if all(following) and page in LISTINGS:
                paths[f"{page}, second page"] = [f"/admin/{page}{one}" for one in following]
            for name, pair in paths.items():
                rounds = [[await milliseconds(*one) for one in zip(sizes, pair, strict=True)] for _ in range(15)]
                small, large = map(min, zip(*rounds, strict=True))
                ratios.append(large / small)
                print(f"/admin/{name:<36} {small:5.1f} ms {large:5.1f} ms {ratios[-1]:4.1f} times", flush=True)
    return max(ratios) <= 3


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
