"""What confinement adds to a start and to a call, and the memory of a backup: python -m benchmarks.confinement"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.stage import stage
from tests.support.stdio import Session, children_of, published, token_of

STARTS = 7
ROUNDS = 100
CALLS_A_ROUND = 30
MOST_ADDED_TO_START = 0.3
NOISE = 0.05
"""Two runs of the same call differ by up to this share."""
BACKUP_BYTES = 2 * 10**9
SMALL_FILES = 100_000
MOST_ADDED_MIB = 100


async def timed(awaitable):
    began = time.perf_counter()
    await awaitable
    return time.perf_counter() - began


async def in_turns(rounds, measure, *subjects):
    """The median for each. They take turns, so that a change in the machine's speed touches them alike."""
    results = [[await measure(subject) for subject in subjects] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def private_megabytes(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) / 1024


async def measure_server(name, entry, tool, **arguments):
    async with stage() as (live, http):
        entry = json.loads(json.dumps(entry).replace("FOLDER", str(live.folder)))
        servers = {"free": entry | {"unconfined": True}, "confined": entry}
        (live.folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        live.add_user("alice")
        urls = [f"{live.serve('--proxy', 'mcp.json')}/free/mcp", f"{live.issuer}/confined/mcp"]
        sessions = {}

        async def start(url):
            sessions[url] = Session(http(), url, await token_of(live, http, url))  # A new client gets a new process.
            return await timed(sessions[url].open())

        async def call(url):
            assert "result" in await sessions[url].try_call(tool, **arguments)
            return statistics.median(
                [await timed(sessions[url].try_call(tool, **arguments)) for _ in range(CALLS_A_ROUND)]
            )

        free_start, confined_start = await in_turns(STARTS, start, *urls)
        free_call, confined_call = await in_turns(ROUNDS, call, *urls)
        supervisor = next(filter(children_of, children_of(live.processes[live.port].pid)))
        print(
            f"{name}: a start {free_start:.2f} s unconfined, {confined_start:.2f} s confined; a call "
            f"{free_call * 1e6:,.0f} µs and {confined_call * 1e6:,.0f} µs; "
            f"its supervisor {private_megabytes(supervisor):.1f} MiB"
        )
        return confined_start - free_start <= MOST_ADDED_TO_START and confined_call <= free_call * (1 + NOISE)


def run_for_peak(live, *arguments):
    """Return the command's peak memory in MiB, and its seconds."""
    began = time.perf_counter()
    process = subprocess.Popen([*live.authsrv, *arguments], cwd=live.folder, env=live.env, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:  # The kernel's own count for a child would begin at this process's size.
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(peak, int(status.partition("VmHWM:")[2].split()[0]) if "VmHWM" in status else 0)
        time.sleep(0.01)
    assert process.returncode == 0
    return peak / 1024, time.perf_counter() - began


async def measure_backup():
    """Half of the bytes are in one file, and half in many. None can be compressed."""
    async with stage() as (live, _):
        live.add_user("alice")
        data = live.folder / "data"
        empty, _ = run_for_peak(live, "backup", "backup")
        folder = data / "users/mcp/alice"
        folder.mkdir(parents=True)
        with (folder / "large").open("wb") as large:
            for number in range(SMALL_FILES):
                content = os.urandom(BACKUP_BYTES // 2 // SMALL_FILES)
                (folder / str(number)).write_bytes(content)
                large.write(content)
        full, seconds = run_for_peak(live, "backup", "backup")
        print(f"A backup: {empty:.0f} MiB with no folders, {full:.0f} MiB and {seconds:.0f} s with 2 GB")
        live.env |= {"AUTHSRV_DATA_DIR": "moved", "AUTHSRV_SECRET_KEY_FILE": str(data / "secret.key")}
        restoring, seconds = run_for_peak(live, "restore", "backup")
        print(f"Restoring it: {restoring:.0f} MiB and {seconds:.0f} s")
        return full - empty < MOST_ADDED_MIB


async def main():
    in_own_folder = {"command": published("memory"), "env": {"MEMORY_FILE_PATH": "{user_dir}/memory.jsonl"}}
    in_data_file = {"command": published("memory"), "env": {"MEMORY_FILE_PATH": "FOLDER/memory.jsonl"}}
    time_server = {"command": str(Path(sys.executable).with_name("mcp-server-time"))}
    met = [
        await measure_server("server-everything", {"command": published("everything")}, "echo", message="hello"),
        await measure_server("mcp-server-time", time_server, "get_current_time", timezone="UTC"),
        await measure_server("server-memory, writing in {user_dir}", in_own_folder, "create_entities", entities=[]),
        await measure_server("server-memory, writing a shared file", in_data_file, "create_entities", entities=[]),
        await measure_backup(),
    ]
    print("every mark is met" if all(met) else "short of a mark")
    return all(met)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
