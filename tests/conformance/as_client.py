"""authsrv as the client of a vendor's MCP server. The conformance suite runs this with that server's URL.

It starts `authsrv serve --proxy`, adds the service, and plays a user who connects, calls a tool and follows any link.
"""

import asyncio
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import httpx

from tests.support.people import PASSWORD, Person
from tests.support.processes import Live, free_port
from tests.support.sdk import static_app
from tests.support.services import submit_link
from tests.support.stdio import Session

TRIES = 3


def add_service(live, vendor_url, resource):
    """Return False if authsrv refuses the vendor, as some scenarios expect."""
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT") or "{}")
    flags = ["--mcp", vendor_url, "--resource", resource, "--allow-private"]
    if "client_id" in context:
        flags += ["--client-id", context["client_id"], "--secret-stdin"]
    added = live.run("service", "add", "vendor", *flags, stdin=context.get("client_secret", ""))
    print(added.stdout, added.stderr)
    return added.returncode == 0


async def come_back(person, sent_to_vendor):
    """The suite's authorization server approves at once. Return authsrv's page after it."""
    if not sent_to_vendor.location:
        return sent_to_vendor
    approved = await person.get(sent_to_vendor.location)
    return await person.get(approved.location)


async def use(live, http, resource):
    alice = Person(http, "alice", PASSWORD)
    client = static_app(live, http, resource)
    back = await come_back(alice, await alice.decide(await alice.open(client.authorization_url())))
    if back.status != 303:
        print(back.text)
        return
    token = (await client.redeem(back.returned["code"])).json()["access_token"]
    session = Session(
        http, resource, {"authorization": f"Bearer {token}"}, os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"]
    )
    await session.open()
    for method, params in (("tools/list", {}), ("tools/call", {"name": "test-tool", "arguments": {}})):
        for _ in range(TRIES):
            response = await session.send(method, **params)
            print(method, response.status_code, response.text)
            link = re.search(rf"{live.issuer}/connect/\w+", response.text)
            if link is None:
                break
            await come_back(alice, await submit_link(alice, link[0]))


async def main(vendor_url):
    with tempfile.TemporaryDirectory() as folder, Live(Path(folder), {"data_dir": f"{folder}/data"}) as live:
        upstream = {"url": vendor_url, "connection": {"service": "vendor"}}
        (live.folder / "servers.json").write_text(json.dumps({"mcpServers": {"vendor": upstream}}))
        live.authsrv = [sys.executable, "-m", "tests.conformance.without_probes"]
        live.add_user("alice")
        resource = f"{live.serve('--proxy', 'servers.json', port=free_port())}/vendor/mcp"
        if add_service(live, vendor_url, resource):
            async with httpx.AsyncClient(timeout=30, trust_env=False) as http:
                await use(live, http, resource)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
