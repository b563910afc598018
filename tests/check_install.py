"""Install authsrv as its users do, and run it. This is slow and needs a package index: `make check-install`."""

import subprocess
import sys

import pytest

from tests.support.apps import CALLBACK, App
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT
from tests.support.world import RESOURCE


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

    issuer = live.serve()
    live.cli("user", "add", "alice", "--password-stdin", stdin=PASSWORD)
    live.cli("resource", "add", RESOURCE, "--scope", "notes:read")
    added = live.cli("client", "add", "Test", "--public", "--redirect-uri", CALLBACK, "--json")
    client = App(http(), issuer, RESOURCE, added["client_id"])

    tokens = await client.connect(Person(http(), "alice", PASSWORD))
    assert (await client.refresh(tokens)).status_code == 200
    assert (await http().get(f"{issuer}/static/style.css")).status_code == 200
