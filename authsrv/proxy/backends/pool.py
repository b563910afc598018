"""The connections to all upstreams, and the cap on how many requests may be open."""

import aiohttp
from starlette.responses import Response

from authsrv.guard.http.responses import json_response
from authsrv.proxy import records

CONNECT_TIMEOUT = 5
# Below the 2 seconds of gunicorn, and the 5 of uvicorn and Node. A POST on a connection that the upstream has just
# closed would fail, and is never sent again, since it may have run.
_KEEP_ALIVE = 1
_MAX_HEADER = 64 * 1024


class Pool:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._open_requests = 0
        self._session: aiohttp.ClientSession | None = None

    @property
    def is_full(self) -> bool:
        return self._open_requests >= self._max_requests

    def refusal(self) -> Response:
        """For a request that finds it full."""
        description = f"The proxy is at its limit of {self._max_requests:,} open calls and streams (max_requests)."
        records.log_now_and_then("The proxy is full", f"{description} Raise that, `ulimit -Hn` or --workers.")
        return error_response(503, "temporarily_unavailable", description)

    def count(self, change: int) -> None:
        """1 when a request goes to an upstream, and -1 when it has ended."""
        self._open_requests += change
        records.OPEN_REQUESTS.inc(change)

    @property
    def session(self) -> aiohttp.ClientSession:
        """It is made at first use, since it needs the running event loop."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
                cookie_jar=aiohttp.DummyCookieJar(),  # A real one would replay one user's cookie for the next.
                auto_decompress=False,
                trust_env=False,
                skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
                max_line_size=_MAX_HEADER,
                max_field_size=_MAX_HEADER,
            )
        return self._session

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def error_response(status: int, error: str, description: str) -> Response:
    headers = {"retry-after": "5"} if status == 503 else None
    return json_response({"error": error, "error_description": description}, status, headers)
