import asyncio
import json
import socket

import pytest
import uvicorn

from authsrv.cli import live_file
from authsrv.guard.testing import FakeIssuer
from authsrv.proxy.app import Proxy
from authsrv.proxy.backends.stdio import process
from authsrv.proxy.plan import PlanSource, ProxySettings
from authsrv.server.core.settings import Settings as ServerSettings
from authsrv.serving.process import uvicorn_options
from tests.support.stdio import LEGACY, Session, scripted
from tests.support.world import ISSUER, RESOURCE


class Bridged:
    """A proxy on a real socket, in this process, with one stdio upstream."""

    def __init__(self, proxy, issuer, http, url):
        self.proxy = proxy
        self.issuer = issuer
        self.http = http
        self.url = url

    def unopened(self, user="alice", version=LEGACY, capabilities=None, **claims):
        return Session(self.http, self.url, self.issuer.headers(user, **claims), version, capabilities)

    async def session(self, *arguments, **options):
        session = self.unopened(*arguments, **options)
        response = await session.open()
        assert "result" in response.json(), response.text
        return session


@pytest.fixture(autouse=True)
def anyio_backend(request):
    """The proxy runs on uvloop, which starts processes in its own way."""
    return "asyncio", {"use_uvloop": "bridged" in request.fixturenames}


@pytest.fixture
def bridged(stack, http, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE", 0.3)
    monkeypatch.setenv("SECRET", "authsrv_rs_test")

    async def start(kind="legacy", settings=None, **options):
        upstream = {"issuer": ISSUER, "resource": RESOURCE, "command": scripted(kind), "secret_env": "SECRET"} | options
        proxy = Proxy([upstream], ProxySettings(data_dir=tmp_path / "data", **settings or {}))
        issuer = stack.enter_context(FakeIssuer(proxy.guards[0]))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = uvicorn.Config(proxy, timeout_graceful_shutdown=1, **uvicorn_options("127.0.0.1", 0, 130))
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))

        async def stop():
            server.should_exit = True
            await serving

        stack.push_async_callback(stop)
        return Bridged(proxy, issuer, http(), f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")

    return start


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Return the upstreams of a file as `serve --proxy` reads it, in a folder that has the data folder."""
    monkeypatch.chdir(tmp_path)

    def upstreams_of(content, encoding="utf-8", **settings):
        (tmp_path / "file").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        settings = ServerSettings(**{"issuer": ISSUER} | settings)
        return live_file.check(
            live_file.fit(PlanSource(tmp_path / "file", base_url=settings.issuer).read(), settings), settings
        )

    return upstreams_of
