"""`authsrv check` at other people's servers that let a client connect without a token."""

import json
import secrets

import pytest

from tests.check.test_check import check, failed  # noqa: F401
from tests.support.deployment import Deployment
from tests.support.tools import READS, tool

OAUTH = [{"type": "oauth2", "scopes": ["read"]}]
PAY = tool("pay", securitySchemes=OAUTH, inputSchema={"type": "object", "required": ["amount"]})
MARKED = [tool("search", READS, securitySchemes=[{"type": "noauth"}]), PAY]
WITH_BALANCE = [*MARKED, tool("balance", READS, securitySchemes=OAUTH)]


class MixedServer(Deployment):
    """As the MCP Apps guide builds one: a token is looked at only in a call of a protected tool."""

    def __init__(self, stack, tools, protected, refusal=None):
        super().__init__(stack)
        self.tools = tools
        self.protected = protected
        self.refusal = refusal
        self.called = []
        self.called_with_a_token = []

    def mcp(self, request):
        if request.command != "POST":
            return super().mcp(request) if request.command == "OPTIONS" else (405, b"")
        message = json.loads(request.body)
        params = message.get("params", {})
        result = {"tools": self.tools} if message["method"] == "tools/list" else {}
        if params.get("name") in self.protected:
            answer = super().mcp(request)
            if "authorization" in request.headers:
                self.called_with_a_token.append(params["name"])
            if answer[0] == 401 and self.refusal is None:
                return answer
            result = self.refusal
        elif message["method"] == "tools/call":
            self.called.append(params)
            result = {"content": [], "isError": params["name"] not in [one["name"] for one in self.tools]}
        event = json.dumps({"jsonrpc": "2.0", "id": message.get("id"), "result": result})
        return 200, f"data: {event}\n\n".encode(), {"content_type": "text/event-stream"}


def verdicts(outcome, *names):
    connects = {expectation.client: expectation.connects for expectation in outcome.clients}
    return [connects[name] for name in names]


class ServerWithSessions(MixedServer):
    """It looks at the session before the token."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.sessions = set()

    def mcp(self, request):
        session = request.headers.get("mcp-session-id")
        if request.command == "DELETE":
            self.sessions.discard(session)
        if request.command != "POST" or session in self.sessions:
            return super().mcp(request)
        if json.loads(request.body)["method"] != "initialize":
            return 400, b"No valid session"
        self.sessions.add(session := secrets.token_hex())
        status, body, headers = super().mcp(request)
        return status, body, headers | {"mcp-session-id": session}


@pytest.mark.parametrize("kind", [MixedServer, ServerWithSessions])
@pytest.mark.parametrize("tools", [WITH_BALANCE, [tool("search", READS), tool("balance", READS)]])
async def test_a_server_that_asks_at_its_protected_tools_passes(stack, check, kind, tools):  # noqa: F811
    server = kind(stack, tools, ["pay", "balance"])

    outcome = await check(server.url, login=True)

    assert not getattr(server, "sessions", None)
    assert (outcome.score, outcome.tier) == (100, 1)
    assert verdicts(outcome, "TypeScript SDK 2", "Codex", "Claude Code") == ["yes", "maybe", "maybe"]


@pytest.mark.parametrize(
    ("tools", "protected", "refusal", "detail"),
    [
        (MARKED, [], None, "pay says that it needs a token, and ran without one"),
        (MARKED, ["pay"], {"isError": True, "_meta": {"mcp/www_authenticate": ["Bearer"]}}, "as a tool's error"),
        ([tool("search", READS)], [], None, "nothing else that was tried needs a token"),
    ],
)
async def test_one_that_never_sends_a_401_fails(stack, check, tools, protected, refusal, detail):  # noqa: F811
    server = MixedServer(stack, tools, protected, refusal)

    outcome = await check(server.url)

    assert list(failed(outcome)) == ["token-required"]
    assert detail in failed(outcome)["token-required"].detail
    assert verdicts(outcome, "TypeScript SDK 2") == ["maybe"]
    assert {"name": "pay", "arguments": {}} not in server.called


async def test_a_tool_that_may_write_is_never_sent_a_token(stack, check):  # noqa: F811
    server = MixedServer(stack, MARKED, ["pay"])

    outcome = await check(server.url, login=True)

    assert server.called_with_a_token == []
    assert not failed(outcome)
    assert verdicts(outcome, "TypeScript SDK 2") == ["yes"]


@pytest.mark.parametrize(
    ("tools", "protected", "refusal"),
    [
        (MARKED, ["pay"], {"isError": True}),  # It checks the arguments first.
        ([tool("search", READS), tool("pay")], [], None),
        ([tool("pay", securitySchemes=OAUTH)], [], None),  # It has no argument, and so would run.
    ],
)
async def test_one_that_cannot_be_tried_safely_is_neither_passed_nor_failed(stack, check, tools, protected, refusal):  # noqa: F811
    server = MixedServer(stack, tools, protected, refusal)

    outcome = await check(server.url)

    assert "pay" not in str(server.called)
    assert [result.status for result in outcome.checks if result.name == "token-required"] == ["skipped"]
    assert not outcome.fails_a_must
    assert outcome.score < 100
