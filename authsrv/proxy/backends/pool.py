"""The cap on how many requests may be open at all upstreams."""

from starlette.responses import Response

from authsrv.guard import Caller, refusals
from authsrv.guard.http.responses import json_response
from authsrv.guard.shares import SharedCap
from authsrv.proxy import records


class Pool:
    def __init__(self, max_requests: int) -> None:
        self._open_requests = SharedCap(max_requests, guaranteed=max_requests // 1000)

    def admit(self, caller: Caller) -> None:
        """Count a request as open. Raises Refusal if the caller's share is used up."""
        if not self._open_requests.take(caller.subject):
            limit = f"limit of {self._open_requests.limit:,} open calls and streams (max_requests)"
            raise refusals.share_used_up(caller, limit, "If they need more, raise that, `ulimit -Hn` or --workers.")
        records.OPEN_REQUESTS.inc()

    def release(self, caller: Caller) -> None:
        self._open_requests.give_back(caller.subject)
        records.OPEN_REQUESTS.dec()


def error_response(status: int, error: str, description: str) -> Response:
    headers = {"retry-after": "5"} if status == 503 else None
    return json_response({"error": error, "error_description": description}, status, headers)
