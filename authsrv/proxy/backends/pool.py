"""The connections to all upstreams, and the cap on how many requests may be open."""

import aiohttp
from starlette.responses import Response

from authsrv.guard import Caller, refusals
from authsrv.guard.http.responses import json_response
from authsrv.guard.shares import SharedCap
from authsrv.proxy import records

CONNECT_TIMEOUT = 5
# Below the 2 seconds of gunicorn, and the 5 of uvicorn and Node. A POST on a connection that the upstream has just
# closed would fail, and is never sent again, since it may have run.
_KEEP_ALIVE = 1
_MAX_HEADER = 64 * 1024


class Pool:
    def __init__(self, max_requests: int) -> None:
        self._open_requests = SharedCap(max_requests, guaranteed=max_requests // 1000)
        self._session: aiohttp.ClientSession | None = None

    def admit(self, caller: Caller) -> None:
        """Count a request as open. Raises Refusal if the caller's share is used up."""
        if not self._open_requests.take(caller.subject):
            limit = f"limit of {self._open_requests.limit:,} open calls and streams (max_requests)"
            raise refusals.share_used_up(caller, limit, "If they need more, raise that, `ulimit -Hn` or --workers.")
        records.OPEN_REQUESTS.inc()

    def release(self, caller: Caller) -> None:
        self._open_requests.give_back(caller.subject)
        records.OPEN_REQUESTS.dec()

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
