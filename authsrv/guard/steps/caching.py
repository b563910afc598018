"""A reply that needed a token is kept out of shared caches, which would give it to other callers."""

import re

from authsrv.guard.call.reply import Reply, ResponseHead
from authsrv.guard.call.request import Request
from authsrv.guard.steps.base import Step

# RFC 9111 §3.5: only these let a shared cache keep the response to a request that had a token.
_LETS_SHARED_CACHES_STORE = re.compile(
    rb"^(?!.*(?:no-store|private(?!\s*=))).*(?:public|s-maxage|must-revalidate)", re.IGNORECASE
)


class CachingStep(Step):
    reads_plain_results = False

    def on_response(self, request: Request, head: ResponseHead) -> None:
        if b"cache-control" in head.headers and _LETS_SHARED_CACHES_STORE.search(head.all_values(b"cache-control")):
            head.set(b"cache-control", b"private, no-cache")

    def on_reply(self, request: Request, reply: Reply) -> None:
        if not reply.mentions(b'"public"'):
            return
        for message in reply.messages:
            if message.result.get("cacheScope") == "public":
                message.result["cacheScope"] = "private"
