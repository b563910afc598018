"""The CPU that the guard adds to a tools/call, beside FastMCP's JWTVerifier: python -m benchmarks.guard [--memory]"""

import asyncio
import json
import resource
import sys
import time

from fastmcp.server.auth import JWTVerifier
from joserfc.jwk import ECKey
from mcp.server.auth.middleware.bearer_auth import RequireAuthMiddleware

from authsrv.guard import Guard
from authsrv.guard.testing import FakeIssuer

ISSUER, RESOURCE, SCOPES = "https://auth.test", "https://notes.test/mcp", ["notes:read", "notes:write"]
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


async def microseconds(app, tokens):
    scope = {"type": "http", "method": "POST", "path": "/mcp", "raw_path": b"/mcp", "query_string": b""}
    scopes = [scope | {"headers": [*HEADERS, (b"authorization", b"Bearer " + token.encode())]} for token in tokens]
    start = time.process_time()
    for one in scopes:
        await app(one, receive, send)
    spent = time.process_time() - start
    await asyncio.sleep(0)  # The guard's follower gets its turn.
    return spent / len(tokens) * 1e6


def fastmcp(key: ECKey):
    """The layers that FastMCP puts before its endpoint."""
    verifier = JWTVerifier(
        public_key=key.as_pem(private=False).decode(), algorithm="ES256", issuer=ISSUER, audience=RESOURCE
    )
    app = RequireAuthMiddleware(bare, SCOPES[:1])
    for layer in reversed(verifier.get_middleware()):
        app = layer.cls(app, *layer.args, **layer.kwargs)
    return app


async def compare(guard, issuer):
    apps = {"bare": bare, "guard": guard, "FastMCP": fastmcp(issuer.key)}
    seen, best = [issuer.token(scopes=SCOPES)] * 2000, {}
    for _ in range(15):
        for kind, tokens in (("seen before", seen), ("first seen", [issuer.token(scopes=SCOPES) for _ in range(200)])):
            for name, app in apps.items():
                best[kind, name] = min(best.get((kind, name), 1e9), await microseconds(app, tokens))
    ratios = []
    for kind in ("seen before", "first seen"):
        ours, theirs = (best[kind, name] - best[kind, "bare"] for name in ("guard", "FastMCP"))
        print(f"token {kind}: guard {ours:.1f} µs, FastMCP {theirs:.1f} µs, FastMCP ÷ guard {theirs / ours:.1f}")
        ratios.append(theirs / ours)
    return ratios[0] >= 8


async def memory(guard, issuer):
    peaks = []
    for thousand in range(1, 1001):
        await microseconds(guard, [issuer.token(scopes=SCOPES) for _ in range(1000)])
        if thousand in (1, 20, 100, 1000):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
            print(f"{thousand * 1000:,} distinct tokens: peak memory {peaks[-1]:.0f} MiB", flush=True)
    return peaks[-1] < peaks[1] + 5


async def main():
    guard = Guard(bare, issuer=ISSUER, resource=RESOURCE, scopes=SCOPES[:1], tools={"add": SCOPES[1:]})
    with FakeIssuer(guard) as issuer:
        held = await (memory if "--memory" in sys.argv else compare)(guard, issuer)
    await guard.aclose()
    return held


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
