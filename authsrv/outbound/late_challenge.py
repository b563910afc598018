"""Looking for the 401 of a server that lets a client connect without a token, and asks for one later."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.remote import Remote
from authsrv.protocol import credential_headers
from authsrv.protocol.mcp import jsonrpc, tools
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.protocol.mcp.message import Message

ACCEPT = {"accept": "application/json, text/event-stream"}
_NO_SUCH_TOOL = "authsrv_has_made_this_up"
_MAX_CALLS = 10


@dataclass(frozen=True)
class Probe:
    """A request that was sent with no token, and its reply."""

    message: JsonObject
    reply: FetchedReply
    may_write: bool = False
    """It calls a tool that may change something, and so must never be sent with a token."""

    @property
    def tool(self) -> str:
        return str(object_at(self.message, "params").get("name", ""))


@dataclass
class LateProbes:
    sent: list[Probe] = field(default_factory=list)
    """If one got a 401, it is the last."""
    listed_tools: list[str] = field(default_factory=list)
    protected_tools: list[str] = field(default_factory=list)
    """Those that say in `securitySchemes` that they need a token."""


@asynccontextmanager
async def session_of(
    remote: Remote, initialized: FetchedReply, headers: Mapping[str, str] = ACCEPT
) -> AsyncIterator[Mapping[str, str]]:
    """Give the headers for requests in the session that this reply has opened, if any, and then end that session."""
    session_id = initialized.headers.get("mcp-session-id", "")
    if not session_id or not credential_headers.is_one_ascii_line(session_id):
        yield headers
        return
    in_session = {"mcp-session-id": session_id}
    is_ready = Message.notification("notifications/initialized").fields
    await remote.request("POST", initialized.url, ACCEPT | in_session, json=is_ready)
    yield {**headers, **in_session}
    await remote.request("DELETE", initialized.url, {**headers, **in_session})


async def probe(remote: Remote, initialized: FetchedReply, *, may_call_tools: bool) -> LateProbes:
    """Ask for the list, and for a tool that does not exist. With `may_call_tools`, also make harmless calls."""
    found = LateProbes()
    async with session_of(remote, initialized) as headers:

        async def is_refused(message: Message, *, may_write: bool = False) -> bool:
            reply = await remote.request("POST", initialized.url, headers, json=message.fields, reads_stream=True)
            found.sent.append(Probe(message.fields, reply, may_write))
            return reply.status == 401

        if await is_refused(Message.request(2, "tools/list", {})):
            return found
        entries = found.sent[-1].reply.rpc_result.get("tools")
        listed = {name: same[0] for name, same in tools.by_name(entries if isinstance(entries, list) else []).items()}
        found.listed_tools = list(listed)
        found.protected_tools = [name for name, tool in listed.items() if _says_it_needs_a_token(tool)]
        to_try = _harmless_to_try(listed, found.protected_tools)[:_MAX_CALLS] if may_call_tools else []
        for number, name in enumerate([_NO_SUCH_TOOL, *to_try], 3):
            may_write = name in to_try and tools.hinted_class(listed[name]) != "read"
            params = {"name": name, "arguments": "none" if may_write else {}}
            if await is_refused(Message.request(number, "tools/call", params), may_write=may_write):
                break
    return found


def _says_it_needs_a_token(tool: JsonObject) -> bool:
    schemes = tool.get(jsonrpc.SECURITY_SCHEMES) or object_at(tool, "_meta").get(jsonrpc.SECURITY_SCHEMES)
    types = [object_at(scheme).get("type") for scheme in schemes] if isinstance(schemes, list) else []
    return "oauth2" in types and "noauth" not in types


def _harmless_to_try(listed: dict[str, JsonObject], protected: list[str]) -> list[str]:
    """Those that only read. Then those that say they will refuse, and could not run without their arguments."""
    only_read = [name for name in protected or listed if tools.hinted_class(listed[name]) == "read"]
    with_required_argument = [name for name in protected if object_at(listed[name], "inputSchema").get("required")]
    return list(dict.fromkeys([*only_read, *with_required_argument]))
