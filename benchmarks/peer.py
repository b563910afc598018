"""authsrv beside node-oidc-provider and its own last release, under the same load: python -m benchmarks.peer"""

import asyncio
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field

from benchmarks import load
from benchmarks.stage import megabytes, stage
from tests.support.apps import CALLBACK, App
from tests.support.people import PASSWORD, Person
from tests.support.processes import NODE_DIR, ROOT, free_port, node
from tests.support.world import RESOURCE

ROUNDS = 5
SECONDS = 2
RELEASE = "0.2.0"
RELEASE_COMMIT = "00e9847"
# The peer's cost divided by ours must reach these, and the release's divided by ours must reach the last.
LEAST_AGAINST_PEER = {"client credentials": 0.5, "refresh": 0.4, "discovery": 1.0, "memory": 2.0}
LEAST_AGAINST_RELEASE = 0.9


@dataclass
class Contender:
    name: str
    port: int
    pid: int
    credentials: tuple[str, str]
    refresh_tokens: list[list[str]] = field(default_factory=list)
    """One list for each connection."""
    costs: dict[str, float] = field(default_factory=dict)

    def scenarios(self, name):
        if name == "refresh":
            return [load.refreshes(self.credentials, tokens) for tokens in self.refresh_tokens]
        if name == "discovery":
            return [load.discovery() for _ in range(load.CONNECTIONS)]
        return [load.client_credentials(self.credentials) for _ in range(load.CONNECTIONS)]


def prepare(live):
    """Add a user, a resource, and a client that may both refresh and act as itself. Returns its credentials."""
    live.cli("user", "add", "alice", "--password-stdin", stdin=PASSWORD)
    live.cli("resource", "add", RESOURCE, "--scope=notes:read", "--scope=notes:write", "--default-scope=notes:read")
    limits = ["--resource", RESOURCE, "--scope", "notes:read", "--redirect-uri", CALLBACK]
    added = live.cli(
        "client", "add", "Bench", "--grant=authorization_code", "--grant=client_credentials", *limits, "--json"
    )
    return added["client_id"], added["client_secret"]


async def sign_ins(live, http, credentials, count):
    """Whole flows, each in a new browser: sign-in, consent and token. Returns the refresh tokens."""
    app = App(http(), live.issuer, RESOURCE, *credentials)
    person = Person(http(), "alice", PASSWORD)
    tokens = []
    for number in range(count):
        person.http.cookies.clear()
        tokens.append((await app.connect(person, state=str(number)))["refresh_token"])
    return tokens


async def start_authsrv(name, live, http):
    credentials = prepare(live)
    started = time.monotonic()
    await http().get(f"{live.serve(rate_limits='off')}/readyz")
    starting = time.monotonic() - started
    contender = Contender(name, live.port, live.processes[live.port].pid, credentials)
    await sign_ins(live, http, credentials, 3)
    before = load.cpu_seconds([contender.pid])
    contender.refresh_tokens = [[token] for token in await sign_ins(live, http, credentials, load.CONNECTIONS)]
    per_sign_in = (load.cpu_seconds([contender.pid]) - before) / load.CONNECTIONS
    print(f"{name}: {starting:.1f} s to its first request, {per_sign_in * 1000:.0f} ms CPU for a whole sign-in")
    return contender


async def start_release(live, http):
    """The release's code from git, with today's dependencies."""
    source = live.folder / "release"
    source.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE_COMMIT], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    live.env["PYTHONPATH"] = str(source)
    return await start_authsrv(RELEASE, live, http)


def start_peer(live):
    port = free_port()
    command = [os.environ.get("PEER_NODE") or node(), NODE_DIR / "peer.mjs", str(port), str(load.CONNECTIONS)]
    return Contender("peer", port, live.spawn(command, port).pid, ("bench", "secret"))


async def measure(name, contenders, peer, http):
    """They take turns, and each keeps its best round, so that a noisy moment does not favour one of them."""
    rounds = {contender.name: [] for contender in contenders}
    for _ in range(ROUNDS):
        seeded = (await http().get(f"http://127.0.0.1:{peer.port}/seed")).json()
        peer.refresh_tokens = [[token] for token in seeded]
        for contender in contenders:
            result = await load.run([contender.port], [contender.pid], contender.scenarios(name), SECONDS)
            rounds[contender.name].append(result)
            contender.costs["memory"] = max(contender.costs.get("memory", 0), megabytes(contender.pid))
    print(name)
    for contender in contenders:
        best = min(rounds[contender.name], key=lambda result: result.cpu)
        contender.costs[name] = best.cpu
        print(f"  {contender.name:<8}{best}", flush=True)


async def main():
    async with stage() as (live, http), stage() as (live_release, _):
        ours = await start_authsrv("authsrv", live, http)
        release = await start_release(live_release, http)
        peer = start_peer(live)
        for name in ("client credentials", "refresh", "discovery"):
            await measure(name, [ours, release, peer], peer, http)
        print("memory")
        for contender in (ours, release, peer):
            print(f"  {contender.name:<8}{contender.costs['memory']:6.0f} MiB")
        print(f"authsrv's peak, while it hashed a password: {megabytes(ours.pid, 'VmHWM'):.0f} MiB")

    missed = []
    print(f"\n{'their cost divided by ours':<28}{'peer':>6}{RELEASE:>8}")
    for name, least in LEAST_AGAINST_PEER.items():
        against_peer = peer.costs[name] / ours.costs[name]
        against_release = release.costs[name] / ours.costs[name]
        print(f"{name:<28}{against_peer:6.2f}{against_release:8.2f}")
        if against_peer < least or against_release < LEAST_AGAINST_RELEASE:
            missed.append(name)
    print(f"short of the mark: {', '.join(missed)}" if missed else "every mark is met")
    return not missed


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
