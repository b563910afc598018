import re
import sys

from tests.support.people import Person
from tests.support.processes import ROOT, free_port, wait_until
from tests.support.sdk import Approver, official_client


async def test_the_demo_prints_all_that_a_client_needs(live, http):
    port = free_port()
    live.spawn([sys.executable, ROOT / "examples/demo.py", "--port", str(free_port()), "--mcp-port", str(port)], port)
    pattern = r"MCP client: +(\S+).*sign in as +(\S+) +with the password +(\S+)"
    url, name, password = wait_until(lambda: re.search(pattern, live.logs[port].read_text(), re.S), "the demo").groups()

    async with official_client(url, Approver(Person(http(), name, password))) as client:
        await client.call_tool("add_note", {"text": "Buy milk"})
        assert (await client.call_tool("list_notes")).content[0].text == "Buy milk"
        assert (await client.call_tool("whoami")).content[0].text == "demo"
