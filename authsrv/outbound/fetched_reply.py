"""What a remote server has answered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from authsrv import clock
from authsrv.protocol import jsontext, text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc, sse


@dataclass(frozen=True)
class FetchedReply:
    url: str
    status: int
    """The status is 0 if `Remote` got no answer, and `failure` then says why."""
    headers: Mapping[str, str]
    body: bytes = b""
    failure: str = ""
    remedy: str = ""
    at: float = field(default_factory=clock.now)

    @property
    def json(self) -> dict[str, Any]:
        """The body as a JSON object, or an empty one if it is anything else."""
        try:
            return jsontext.load_object(self.body)
        except InputError:
            return {}

    @property
    def rpc_result(self) -> dict[str, Any]:
        """The result of the JSON-RPC response in the body or its events, or else an empty object."""
        if not self.is_stream:
            return jsonrpc.object_at(self.json, "result")
        events: list[bytes] = []
        sse.Rewriter(bytes, events.append, len(self.body) + 1).feed(self.body)
        results = (FetchedReply(self.url, self.status, {}, data).rpc_result for data in events)
        return next(filter(None, results), {})

    @property
    def is_redirect(self) -> bool:
        return 300 <= self.status < 400

    @property
    def is_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")

    @property
    def may_pass(self) -> bool:
        """It is a failure that a later try may not have."""
        return self.status in (0, 408, 429) or self.status >= 500

    def header_values(self, name: str) -> list[str]:
        """Split a comma-separated header into its values, in lower case."""
        return [value.strip() for value in self.headers.get(name, "").lower().split(",")]

    def __str__(self) -> str:
        url = self.url.partition("?")[0]
        if self.failure:
            return text.clean(f"{url}: {self.failure}", 500)
        summary = f"{url} answered {self.status}"
        error = " ".join(str(self.json[name]) for name in ("error", "error_description") if name in self.json)
        error = str(jsonrpc.object_at(self.json, "error").get("message", error))
        if self.is_redirect:
            summary += f" to {self.headers.get('location')}"
        elif error:
            summary += f" ({error})"
        return text.clean(summary, 500)
