"""The CPU that the guard adds to a tools/call, beside FastMCP's JWTVerifier: python -m benchmarks.guard [--memory]"""

import asyncio
import json
import resource
import sys
import time
from collections import defaultdict

from fastmcp.server.auth import JWTVerifier
from joserfc.jwk import ECKey
from mcp.server.auth.middleware.bearer_auth import RequireAuthMiddleware

from authsrv.guard import Guard
from authsrv.guard.testing import FakeIssuer
from authsrv.protocol.mcp.tools import Viewer
from benchmarks.tool_rules import GROUPS, thousand_rules, with_conditions

ISSUER = "https://auth.test"
RESOURCE = "https://notes.test/mcp"
SCOPES = ["notes:read", "notes:write"]
CALL = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "add", "arguments": {"text": "Buy milk"}}}
BODY = json.dumps(CALL).encode()
REPLY = b'{"jsonrpc":"2.0","id":7,"result":{"content":[{"type":"text","text":"Added."}]}}'
HEADERS = [
    (b"host", b"notes.test"),
    (b"accept", b"application/json, text/event-stream"),
    (b"accept-encoding", b"gzip, deflate"),
    (b"user-agent", b"benchmark"),
    (b"content-type", b"application/json"),
    (b"content-length", b"%d" % len(BODY)),
    (b"mcp-protocol-version", b"2026-07-28"),
    (b"mcp-method", b"tools/call"),
    (b"mcp-name", b"add"),
]


async def bare(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": REPLY})


async def receive():
    return {"type": "http.request", "body": BODY}


async def send(message):
    assert message.get("status", 200) == 200, message
    assert message.get("body", REPLY) == REPLY, message


async def microseconds(app, tokens):
    """The mean CPU time of one request, over one request for each token."""
    common = {"type": "http", "method": "POST", "path": "/mcp", "raw_path": b"/mcp", "query_string": b""}
    scopes = [common | {"headers": [*HEADERS, (b"authorization", b"Bearer " + token.encode())]} for token in tokens]
    start = time.process_time()
    for scope in scopes:
        await app(scope, receive, send)
    if isinstance(app, Guard):
        await app.link.call_log.flush()  # Sending the calls is part of their cost.
    spent = time.process_time() - start
    await asyncio.sleep(0)  # Let the guard poll for revocations.
    return spent / len(tokens) * 1e6


def fastmcp(key: ECKey):
    """The layers that FastMCP puts in front of its endpoint."""
    verifier = JWTVerifier(
        public_key=key.as_pem(private=False).decode(), algorithm="ES256", issuer=ISSUER, audience=RESOURCE
    )
    app = RequireAuthMiddleware(bare, SCOPES[:1])
    for layer in reversed(verifier.get_middleware()):
        app = layer.cls(app, *layer.args, **layer.kwargs)
    return app


async def compare_cpu(guard, issuer):
    """Return True if, for a token seen before, FastMCP adds at least 8 times what the guard adds."""
    apps = {"bare": bare, "guard": guard, "FastMCP": fastmcp(issuer.key)}
    one_token = [issuer.token(scopes=SCOPES)] * 2000
    timings = defaultdict(list)
    for _ in range(15):
        new_tokens = [issuer.token(scopes=SCOPES) for _ in range(200)]
        for kind, tokens in (("seen before", one_token), ("first seen", new_tokens)):
            for name, app in apps.items():
                timings[kind, name].append(await microseconds(app, tokens))
    ratios = {}
    for kind in ("seen before", "first seen"):
        baseline = min(timings[kind, "bare"])
        ours = min(timings[kind, "guard"]) - baseline
        theirs = min(timings[kind, "FastMCP"]) - baseline
        ratios[kind] = theirs / ours
        print(f"token {kind}: guard {ours:.1f} µs, FastMCP {theirs:.1f} µs, FastMCP ÷ guard {ratios[kind]:.1f}")
    return ratios["seen before"] >= 8


def learn_add(guard):
    schema = {"type": "object", "properties": {"text": {"type": "string"}}}
    listed = [{"name": "add", "inputSchema": schema, "annotations": {"destructiveHint": False}}]
    guard.link.tool_rules.observe(listed, Viewer("alice", "test-client", None), is_first_page=True, is_last_page=True)


async def compare_with_rules(case, rules):
    """Return how many times the guard's cost FastMCP adds, with 1,000 rules and the call log."""
    options = {"scopes": SCOPES[:1], "tools": {"add": SCOPES[1:]}, "secret": "authsrv_rs_benchmark"}
    guard = Guard(bare, issuer=ISSUER, resource=RESOURCE, **options)
    with FakeIssuer(guard) as issuer:
        for rule in rules:
            issuer.add_tool_rule(**rule)
        await guard.link.tokens.revocations.catch_up()
        learn_add(guard)
        apps = {"bare": bare, "guard": guard, "FastMCP": fastmcp(issuer.key)}
        one_token = [issuer.token(scopes=SCOPES, groups=GROUPS)] * 2000
        rounds = [[await microseconds(app, one_token) for app in apps.values()] for _ in range(15)]
        assert guard.link.tool_rules.accepts_reports
        assert len(guard.link.tool_rules.judge().rulebook.rules) == 1000
        await guard.aclose()
    baseline, *totals = map(min, zip(*rounds, strict=True))
    ours, theirs = (total - baseline for total in totals)
    ratio = theirs / ours
    print(f"{case}: guard {ours:.1f} µs, FastMCP {theirs:.1f} µs, FastMCP ÷ guard {ratio:.1f}")
    return ratio


async def compare_large_argument():
    """Return how many times the cost of a 15 MiB argument grows when conditions name it."""
    body = json.dumps(CALL | {"params": {"name": "add", "arguments": {"text": "Buy milk. " * (15 * 2**20 // 10)}}})
    headers = [(name, b"%d" % len(body) if name == b"content-length" else value) for name, value in HEADERS]

    async def receive_large():
        return {"type": "http.request", "body": encoded}

    encoded = body.encode()
    guard = Guard(bare, issuer=ISSUER, resource=RESOURCE, secret="authsrv_rs_benchmark")
    milliseconds = []
    with FakeIssuer(guard) as issuer:
        headers.append((b"authorization", b"Bearer " + issuer.token().encode()))
        scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b"", "headers": headers}
        for conditions in ([], ["text like *milk*", "text under /a", "text in a,b", "text host a.test"]):
            issuer.add_tool_rule("add", per_minute=1000, when=conditions)
            await guard.link.tokens.revocations.catch_up()
            learn_add(guard)
            rounds = []
            for _ in range(15):
                start = time.process_time()
                await guard(dict(scope), receive_large, send)
                rounds.append((time.process_time() - start) * 1000)
            milliseconds.append(min(rounds))
        await guard.aclose()
    print("a 15 MiB argument: {:.1f} ms, and {:.1f} ms under four conditions".format(*milliseconds))
    return milliseconds[1] / milliseconds[0]


async def measure_memory(guard, issuer):
    """Return True if memory has stopped growing by 20,000 tokens."""
    peak_mib = {}
    for count in range(1000, 1_000_001, 1000):
        await microseconds(guard, [issuer.token(scopes=SCOPES) for _ in range(1000)])
        if count in (1000, 20_000, 100_000, 1_000_000):
            peak_mib[count] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{count:,} distinct tokens: peak memory {peak_mib[count]:.0f} MiB", flush=True)
    return peak_mib[1_000_000] < peak_mib[20_000] + 5


async def main():
    benchmark = measure_memory if "--memory" in sys.argv else compare_cpu
    guard = Guard(bare, issuer=ISSUER, resource=RESOURCE, scopes=SCOPES[:1], tools={"add": SCOPES[1:]})
    with FakeIssuer(guard) as issuer:
        met_target = await benchmark(guard, issuer)
    await guard.aclose()
    if benchmark is compare_cpu:
        rules = thousand_rules(limited=False)
        met_target &= await compare_with_rules("with 1,000 rules and the log", rules) >= 5
        met_target &= await compare_with_rules("the same, 100 with conditions", with_conditions(rules)) >= 5
        await compare_with_rules("with 1,000 rules, counted against a limit", thousand_rules())
        met_target &= await compare_large_argument() <= 1.1
    return met_target


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
