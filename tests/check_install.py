"""Install authsrv as its users do, and run it. This is slow and needs a package index: `make check-install`."""

import asyncio
import json
import subprocess
import sys
import tomllib
import zipfile

import pytest

from authsrv.server.manage.people import users
from tests import lowest
from tests.support.apps import CALLBACK, App
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT
from tests.support.sdk import RawSession, static_app
from tests.support.world import RESOURCE

GUARD = ROOT / "packaging" / "guard"


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_an_installed_copy_migrates_renders_and_completes_the_flow(live, http, tmp_path, source):
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", package], check=True)
    live.authsrv = [tmp_path / "venv/bin/authsrv"]
    live.env = {name: value for name, value in live.env.items() if not name.startswith(("AUTHSRV_", "PYTHONPATH"))}

    assert live.cli("--version").startswith("authsrv 0.")
    issuer = live.serve()
    live.cli("user", "add", "alice", "--password-stdin", stdin=PASSWORD)
    live.cli("resource", "add", RESOURCE, "--scope", "notes:read")
    added = live.cli("client", "add", "Test", "--public", "--redirect-uri", CALLBACK, "--json")
    client = App(http(), issuer, RESOURCE, added["client_id"])

    tokens = await client.connect(Person(http(), "alice", PASSWORD))
    assert (await client.refresh(tokens)).status_code == 200
    assert (await http().get(f"{issuer}/static/style.css")).status_code == 200


def new_environment(folder):
    """Return its Python, and a function that installs into it and returns the names of all that it then has."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip"]

    def install(*arguments):
        subprocess.run([*pip, "install", "--quiet", *arguments], check=True)
        listed = json.loads(subprocess.run([*pip, "list", "--format=json"], check=True, capture_output=True).stdout)
        return {package["name"].lower() for package in listed} - {"pip", "setuptools"}

    return pip[0], install


async def assert_it_guards(live, http, python):
    live.add_user("alice")
    live.serve()
    url = live.serve_copy("tests/servers/plain.py", python)
    live.add_resource(url)
    tokens = await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD))
    session = RawSession(http(), url, tokens["access_token"])

    assert await session.call("whoami") == "alice"
    assert (await session.send("resources/read", {"uri": "notes://private/1"})).status_code == 403
    live.manage(users.disable, "alice")
    await asyncio.sleep(2)
    assert (await session.send("ping")).status_code == 401


async def test_the_guard_installs_alone_at_its_lowest_versions_and_serves_a_call(live, http, tmp_path):
    python, install = new_environment(tmp_path / "venv")
    (tmp_path / "lowest.txt").write_text(lowest.constraints(GUARD / "pyproject.toml"))

    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, GUARD], check=True)

    installed = install("--constraint", tmp_path / "lowest.txt", *tmp_path.glob("*.whl"))

    assert len(installed) <= 20, installed
    assert installed.isdisjoint({"authsrv", "uvicorn", "httptools", "sqlalchemy", "fastapi"})
    subprocess.run([python, "-c", "import authsrv.guard.testing"], cwd=tmp_path, check=True)
    install("uvicorn")
    await assert_it_guards(live, http, python)


async def test_the_guard_installs_from_git_beside_an_older_apps_packages(live, http, tmp_path):
    python, install = new_environment(tmp_path / "venv")
    older = ["fastapi==0.115.*", "sqlalchemy==2.0.*", "cryptography==46.*", "httpx==0.27.*", "uvicorn"]

    install(*older, f"git+file://{ROOT}#subdirectory=packaging/guard")

    await assert_it_guards(live, http, python)


def test_the_guards_wheel_builds_through_its_sdist_and_has_the_servers_version(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, GUARD], check=True)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    with zipfile.ZipFile(tmp_path / f"authsrv_guard-{version}-py3-none-any.whl") as wheel:
        parts = {name.split("/")[1] for name in wheel.namelist() if name.startswith("authsrv/")}

    assert parts == {"__init__.py", "py.typed", "clock.py", "single_flight.py", "tracing.py", "guard", "protocol"}
