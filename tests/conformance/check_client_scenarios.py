"""MCP's authorization scenarios for clients, run against authsrv as a vendor's client. Each starts a server."""

import json
import shlex
import sys

import pytest

from tests.conformance import suite
from tests.support.stdio import LEGACY, MODERN

# docs/specifications.md gives the reason for each.
FORBIDDEN_BY_US = {
    "auth/basic-cimd": {"cimd-client-id-used"},
    "auth/authorization-server-migration": {"sep-2352-reregister-on-as-change"},
}


def scenarios():
    """A scenario that both revisions require is run in the later one."""
    revision_of = {
        name: revision for revision in (LEGACY, MODERN) for name in suite.required_scenarios("client", revision)
    }
    return [(name, revision) for name, revision in revision_of.items() if name.startswith("auth/")]


@pytest.mark.parametrize(("scenario", "revision"), scenarios())
async def test_authsrv_passes_as_a_client(scenario, revision):
    command = shlex.join([sys.executable, "-m", "tests.conformance.as_client"])
    options = ["--scenario", scenario, "--spec-version", revision, "--timeout", "120000"]

    results = await suite.run("client", "--command", command, *options)

    failed = suite.failures(results[scenario])
    assert any(check["status"] == "SUCCESS" for check in results[scenario])
    assert failed.keys() == FORBIDDEN_BY_US.get(scenario, set()), json.dumps(failed, indent=2)
