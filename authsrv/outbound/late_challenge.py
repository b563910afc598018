"""Looking for the 401 of a server that lets a client connect without a token, and asks for one later."""

from dataclasses import dataclass, field
from typing import Any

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

    @property
    def tool(self) -> str:
        return str(object_at(self.message, "params").get("name", ""))


@dataclass
class LateProbes:
    sent: list[Probe] = field(default_factory=list)
    """If one got a 401, it is the last."""
    protected_tools: list[str] = field(default_factory=list)
    """Those that say in `securitySchemes` that they need a token."""


async def probe(remote: Remote, initialized: FetchedReply, *, may_call_tools: bool) -> LateProbes:
    """Ask for the list, and for a tool that does not exist. With `may_call_tools`, also make harmless calls."""
    session_id = initialized.headers.get("mcp-session-id", "")
    has_session = bool(session_id) and credential_headers.is_one_ascii_line(session_id)
    headers = ACCEPT | ({"mcp-session-id": session_id} if has_session else {})
    found = LateProbes()

    async def is_refused(message: Message) -> bool:
        reply = await remote.request("POST", initialized.url, headers, json=message.fields, reads_stream=True)
        found.sent.append(Probe(message.fields, reply))
        return reply.status == 401

    if has_session:
        await remote.request(
            "POST", initialized.url, headers, json=Message.notification("notifications/initialized").fields
        )
    if not await is_refused(Message.request(2, "tools/list", {})):
        entries = found.sent[-1].reply.rpc_result.get("tools")
        listed = {name: same[0] for name, same in tools.by_name(entries if isinstance(entries, list) else []).items()}
        found.protected_tools = [name for name, tool in listed.items() if _says_it_needs_a_token(tool)]
        calls = [{"name": _NO_SUCH_TOOL, "arguments": {}}]
        if may_call_tools:
            calls += _harmless_calls(listed, found.protected_tools)[:_MAX_CALLS]
        for number, params in enumerate(calls, 3):
            if await is_refused(Message.request(number, "tools/call", params)):
                break
    if has_session:
        await remote.request("DELETE", initialized.url, headers)
    return found


def _says_it_needs_a_token(tool: JsonObject) -> bool:
    schemes = tool.get(jsonrpc.SECURITY_SCHEMES) or object_at(tool, "_meta").get(jsonrpc.SECURITY_SCHEMES)
    types = [object_at(scheme).get("type") for scheme in schemes] if isinstance(schemes, list) else []
    return "oauth2" in types and "noauth" not in types


def _harmless_calls(listed: dict[str, JsonObject], protected: list[str]) -> list[dict[str, Any]]:
    """A tool that may write is tried only if it says that it will refuse, and with arguments that no schema allows."""
    only_read = [name for name, tool in listed.items() if tools.hinted_class(tool) == "read"]
    return [{"name": name, "arguments": {} if name in only_read else "none"} for name in protected or only_read]
