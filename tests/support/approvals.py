"""A client that calls a tool which needs an approval, and the person who decides."""

import re

from tests.support.guarded import rpc
from tests.support.sdk import messages

STATELESS = "2026-07-28"
OPENS_LINKS = {"elicitation": {"url": {}}}


def link_in(text):
    found = re.search(r"^https?://\S+/approvals/[0-9a-f]{24}$", text, re.MULTILINE)
    return found and found[0]


def text_of(reply):
    return reply["error"]["message"] if "error" in reply else reply["result"]["content"][0]["text"]


async def decide(person, link, decision="allow", **fields):
    page = await person.open(link)
    answer = await person.submit(page, link.rpartition("/")[2], decision=decision, **fields)
    return await person.get(answer.location) if answer.location else answer


class Agent:
    """Calls a ToolServer with one token. With `capabilities`, it speaks MCP 2026-07-28."""

    def __init__(self, server, token, capabilities=None):
        self.server = server
        self.token = token
        self.capabilities = capabilities

    async def send(self, tool="delete_note", arguments=None, **params):
        headers = {}
        if self.capabilities is not None:
            params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": STATELESS,
                "io.modelcontextprotocol/clientCapabilities": self.capabilities,
            }
            headers = {"mcp_protocol_version": STATELESS, "mcp_method": "tools/call", "mcp_name": tool}
        message = rpc("tools/call", name=tool, arguments={"id": 7} if arguments is None else arguments, **params)
        response = await self.server.call(self.token, message, **headers)
        assert response.status_code == 200, response.text
        return messages(response)[-1]

    async def says(self, *args, **params):
        """The text of the reply to a call that must not run."""
        ran_before = len(self.server.ran)
        reply = await self.send(*args, **params)
        assert len(self.server.ran) == ran_before
        return text_of(reply)

    async def asks(self, *args, **params):
        """The link in the reply to a call that must not run."""
        said = await self.says(*args, **params)
        assert link_in(said), said
        return link_in(said)

    async def runs(self, *args, **params):
        ran_before = len(self.server.ran)
        await self.send(*args, **params)
        return len(self.server.ran) > ran_before
