"""What a child offers as it starts: its introduction and its lists."""

from dataclasses import dataclass, field
from typing import Any

from authsrv.outbound import tool_listing
from authsrv.protocol import jsontext
from authsrv.protocol.mcp import jsonrpc, tools
from authsrv.protocol.mcp.jsonrpc import JsonObject
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.tools import Viewer
from authsrv.proxy import eras
from authsrv.proxy.backends.stdio import revisions
from authsrv.proxy.backends.stdio.child import Child
from authsrv.proxy.backends.stdio.revisions import ChildInfo, Sender

# resources/list is left out, since that is often the user's own data.
_CAPABILITY_FOR_LIST = {"tools/list": "tools", "prompts/list": "prompts", "resources/templates/list": "resources"}


@dataclass(frozen=True)
class Offer:
    server: ChildInfo
    lists: dict[str | None, bytes]
    """The JSON of the entries, by the method."""
    tool_digests: dict[str, str] = field(compare=False)

    @property
    def size(self) -> int:
        return sum(map(len, self.lists.values())) + len(str(self.server.instructions)) + 100 * len(self.tool_digests)

    def mentions(self, text: str) -> bool:
        return text in str(self.server.instructions) or any(text.encode() in listed for listed in self.lists.values())

    def answer(self, request: Message, client: Sender, *, is_shared: bool) -> Message | None:
        """None if only a process can answer."""
        if request.method == ("server/discover" if client.is_modern else "initialize"):
            return Message.response(request.id, result=revisions.introduction(self.server, client, is_shared=is_shared))
        if request.method not in self.lists or not request.asks_for_first_page:
            return None
        result = {jsonrpc.KEY_OF_LIST[str(request.method)]: jsontext.load_reply(self.lists[request.method])}
        response = Message.response(request.id, result=result)
        return revisions.reply_for_client(response, request, client, self.server, is_shared=is_shared)


@dataclass(frozen=True)
class Preview:
    """What authsrv's own processes were offered, for a client of each era that has no capabilities."""

    for_legacy: Offer
    for_modern: Offer
    varies_by_capabilities: bool


async def read(child: Child, capabilities: JsonObject, viewer: Viewer) -> Offer:
    """`capabilities` are for a modern child. Raises ListingError or Refusal."""
    server, _ = child.opened()
    lists = {}
    for method, capability in _CAPABILITY_FOR_LIST.items():
        if capability in server.capabilities or capability == "tools":  # Some servers declare nothing.
            lists[method] = await read_list(child, method, capabilities)
    digests = {
        name: tools.sighting_of(name, entries, viewer, in_first_list=False).digest
        for name, entries in tools.by_name(lists["tools/list"]).items()
    }
    return Offer(server, {method: jsontext.encode_message(listed) for method, listed in lists.items()}, digests)


async def read_list(child: Child, method: str, capabilities: JsonObject) -> list[Any]:
    server, _ = child.opened()
    meta = {"_meta": eras.envelope(capabilities)} if server.is_modern else {}
    return await tool_listing.all_pages(lambda params: child.ask(method, params | meta), method)
