"""The MCP project's conformance suite, run against a real server."""

import re
import subprocess

from tests.conformance import suite as conformance
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port
from tests.support.sdk import static_app
from tests.support.world import RESOURCE


async def test_the_conformance_suite_reports_no_failure(live, http):
    command = conformance.command("authorization")
    live.add_user("alice")
    live.add_resource(RESOURCE)
    issuer = live.serve()
    alice = Person(http(), "alice", PASSWORD)
    client = static_app(live, None, RESOURCE)
    command += ["--url", issuer, "--client-id", client.id, "--resource", RESOURCE, "-p", str(free_port())]

    report = ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=live.folder
    ) as suite:
        for line in suite.stdout:
            report += line
            if url := re.search(rf"{issuer}/authorize\?\S+", line):
                approved = await alice.decide(await alice.open(url[0]))
                await alice.get(approved.location)

    print(report)
    assert suite.returncode == 0
    assert re.search(r"Total: [1-9]\d* passed, 0 failed", report)
