"""Running MCP's conformance suite, and reading its results."""

import asyncio
import json
import re
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import NODE_DIR, node

_RESULTS_FOLDER = re.compile(r"(?:server-)?(.+)-\d{4}-\d\d-\d\dT")


def command(*arguments):
    return [node(), NODE_DIR / "node_modules" / ".bin" / "conformance", *arguments]


def required_scenarios(mode, revision):
    """Those that an implementation of this revision must pass."""
    listing = NODE_DIR / f"node_modules/@modelcontextprotocol/conformance/requirements/{revision}.yaml"
    section = re.split(r"^(?=\w+:)", listing.read_text().partition(f"\n{mode}:")[2], flags=re.MULTILINE)[0]
    return re.findall(r"^ +- (\S+)", section, re.MULTILINE)


async def run(*arguments):
    """Return, for each scenario that was run, its checks."""
    with tempfile.TemporaryDirectory() as folder:
        suite = await asyncio.create_subprocess_exec(
            *command(*arguments, "--output-dir", folder), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output, _ = await suite.communicate()
        reports = list(Path(folder).rglob("checks.json"))
        assert reports, output.decode()
        for printed in Path(folder).rglob("std*.txt"):  # Of a client under test.
            print(printed.read_text())
        return {
            _RESULTS_FOLDER.match(str(report.relative_to(folder)))[1]: json.loads(report.read_text())
            for report in reports
        }


def failures(checks):
    """A warning is a SHOULD that is not met, and counts too."""
    return {
        check["id"]: check.get("errorMessage") or check["description"]
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    }
