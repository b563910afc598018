"""Real processes on loopback for a benchmark to measure."""

import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx

from tests.support import postgres
from tests.support.processes import Live


@asynccontextmanager
async def stage(**database):
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def http(**options):
            client = httpx.AsyncClient(trust_env=False, verify=False, timeout=60, **options)
            stack.push_async_callback(client.aclose)
            return client

        yield stack.enter_context(Live(folder, {"data_dir": folder / "data"} | database)), http


def megabytes(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


async def on_each_database(run, chosen):
    """`run` returns the marks that it missed. Returns True if there are none."""
    missed = []
    if "sqlite" in chosen:
        missed += await run("SQLite")
    if "postgresql" in chosen:
        with postgres.running(durable=True) as server:
            missed += await run("PostgreSQL", database_url=server.url)
    print(f"short of the mark: {', '.join(missed)}" if missed else "every mark is met")
    return not missed
