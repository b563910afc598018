import gc
import os
import signal
import sys
from contextlib import AsyncExitStack

import httpx
import pytest
from hypothesis import HealthCheck, settings

from authsrv import clock
from tests.support import databases
from tests.support.browser import launch
from tests.support.commands import Commands
from tests.support.guarded import Guarded
from tests.support.people import PASSWORD
from tests.support.processes import Live
from tests.support.world import RESOURCE, SCOPES, Time, World

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
for name in [name for name in os.environ if name.startswith(("AUTHSRV_", "OTEL_"))]:
    del os.environ[name]


def only_loopback(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in (None, "localhost", "127.0.0.1", "::1"):
        pytest.fail(f"a test tried to reach {host}")


sys.addaudithook(only_loopback)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup, the servers that tests start would ignore it too.
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "live" in item.fixturenames and not item.get_closest_marker("essential"):
            item.add_marker("slow")
        if "browser" in item.fixturenames:
            item.add_marker("chromium")


def pytest_collection_finish():
    """With its default settings, the garbage collector takes a quarter of a test run."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FORBID_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipping is not allowed here: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def anyio_backend():
    return "asyncio"


@pytest.fixture
def time(monkeypatch):
    stand_in = Time()
    monkeypatch.setattr(clock, "time", stand_in)
    return stand_in


@pytest.fixture(scope="session")
def new_database(tmp_path_factory):
    with databases.factory(tmp_path_factory) as make:
        yield make


@pytest.fixture
async def stack():
    async with AsyncExitStack() as opened:
        yield opened


@pytest.fixture
def start(stack, time, new_database):
    """Start a server in this process, with the user alice and one resource."""

    async def start_with(**overrides):
        world = await World.start(stack, **new_database(), **overrides)
        world.add_user("alice")
        world.resource_secret = world.add_resource(RESOURCE, SCOPES, ["notes:read"])
        return world

    return start_with


@pytest.fixture
async def world(start):
    return await start()


@pytest.fixture
def alice(world):
    return world.person("alice", PASSWORD)


@pytest.fixture
def root(world):
    return world.add_user("root", role="admin")


@pytest.fixture
def api(world):
    return world.api()


@pytest.fixture
async def client(world):
    return await world.register()


@pytest.fixture
def cli(world, monkeypatch, capsys):
    return Commands(world, monkeypatch, capsys)


@pytest.fixture
def guarded(world):
    return lambda app=None, **options: Guarded(world, app, **options)


@pytest.fixture
async def http():
    """Makes HTTP clients for real sockets, each with its own cookies."""
    async with AsyncExitStack() as opened:

        def connect(**options):
            made = httpx.AsyncClient(trust_env=False, verify=False, timeout=60, **options)
            opened.push_async_callback(made.aclose)
            return made

        yield connect


@pytest.fixture
async def browser():
    async with launch() as launched:
        yield launched


@pytest.fixture
def live(tmp_path, new_database):
    """Real processes on real sockets."""
    with Live(tmp_path, new_database()) as processes:
        yield processes
        processes.print_ended()
