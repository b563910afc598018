"""The load tool: keep-alive connections on raw sockets, which check every reply."""

import asyncio
import base64
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from tests.support.apps import claims_of
from tests.support.world import RESOURCE

CONNECTIONS = 16
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@dataclass
class Result:
    cpu: float
    """Microseconds of server CPU, user and system, a request."""
    per_second: float
    p99: float

    def __str__(self):
        return f"{self.cpu:6.0f} µs CPU {self.per_second:7.0f}/s  p99 {self.p99:6.1f} ms"


def cpu_seconds(pids):
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(one[11]) + int(one[12]) for one in fields) / os.sysconf("SC_CLK_TCK")


def _post(credentials, **form):
    body = urlencode(form | {"resource": RESOURCE})
    basic = base64.b64encode(":".join(credentials).encode()).decode()
    head = f"POST /token HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Basic {basic}\r\nContent-Length: {len(body)}"
    return f"{head}\r\nContent-Type: application/x-www-form-urlencoded\r\n\r\n{body}".encode()


def _check_token(reply, seen):
    claims = claims_of(reply["access_token"])
    assert claims["aud"] == RESOURCE, claims
    assert claims["scope"] == "notes:read", claims
    assert claims["jti"] not in seen, claims
    seen.add(claims["jti"])


# A scenario yields each request, and is sent each reply. No two requests are alike, so no cache of replies can help.


def discovery():
    while True:
        path = f"/.well-known/openid-configuration?{os.urandom(8).hex()}"
        reply = yield f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode()
        assert reply["token_endpoint"].endswith("/token")


def client_credentials(credentials):
    seen = set()
    while True:
        scope = f"notes:read {os.urandom(8).hex()}"  # Every server here drops an unknown scope.
        _check_token((yield _post(credentials, grant_type="client_credentials", scope=scope)), seen)


def refreshes(credentials, tokens):
    """Takes the tokens in turn, and leaves the latest of each in the list."""
    seen = set()
    while True:
        for place, token in enumerate(tokens):
            reply = yield _post(credentials, grant_type="refresh_token", refresh_token=token)
            _check_token(reply, seen)
            assert reply["refresh_token"] != token
            tokens[place] = reply["refresh_token"]


async def run(ports, pids, scenarios, seconds):
    times = []
    deadline = time.monotonic() + seconds

    async def connection(port, scenario):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        request = next(scenario)
        while (start := time.monotonic()) < deadline:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_LENGTH.search(head)[1]))
            times.append(time.monotonic() - start)
            assert head.startswith(b"HTTP/1.1 200"), body
            request = scenario.send(json.loads(body))
        writer.close()

    before = cpu_seconds(pids)
    await asyncio.gather(*(connection(ports[n % len(ports)], one) for n, one in enumerate(scenarios)))
    cpu = (cpu_seconds(pids) - before) / len(times) * 1e6
    return Result(cpu, len(times) / seconds, sorted(times)[len(times) * 99 // 100] * 1000)
