"""How long a revoked token keeps working at a guard in another process: python -m benchmarks.revocation"""

import asyncio
import random
import sys
import time

from benchmarks import causes
from benchmarks.stage import stage
from tests.support.sdk import RawSession

ROUNDS = 3
IDLE = 180


async def delay(live, http, url, name, idle=0.0):
    """From the revocation's commit to the first refusal, with the token tried again every 10 ms."""
    case = await causes.arrange(live, http, url, name)
    session = await RawSession(http(), url, case.tokens["access_token"]).open()
    await asyncio.sleep(idle)
    await causes.CAUSES[name](case)
    start = time.monotonic()
    while (status := (await session.send("ping")).status_code) == 200 and time.monotonic() - start < 10:
        await asyncio.sleep(0.01)
    assert status == 401, (name, status)
    return time.monotonic() - start


async def main():
    chance = random.Random(1)
    async with stage() as (live, http):
        live.serve(refresh_grace=0, refresh_grace_same_address=0)
        url = live.serve_app("tests.servers.whoami", SDK="mcp2")
        live.add_resource(url)
        worst = {}
        for name in causes.CAUSES:
            worst[f"busy, {name}"] = max([await delay(live, http, url, name, chance.random()) for _ in range(ROUNDS)])
        worst[f"idle for {IDLE} s, grant revoked"] = await delay(live, http, url, "grant revoked", IDLE)
    for name, seconds in worst.items():
        print(f"{name}: {seconds:.2f} s")
    return max(worst.values()) <= 2


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
