"""Reaching a member that has a guard of its own, at its URL and with a token that is for it alone."""

import asyncio
import re

import aiohttp
from starlette.types import Receive, Scope, Send
from yarl import URL

from authsrv.guard.http.responses import json_response
from authsrv.protocol import urls
from authsrv.protocol.mcp.portal import MemberListing
from authsrv.proxy import records
from authsrv.proxy.backends import http_errors
from authsrv.proxy.backends.http_watch import ExchangeWatch
from authsrv.proxy.backends.network import AddressRule, Network

_READ_HEADERS = re.compile(rb"content-type|mcp-session-id|www-authenticate|dpop-nonce")


class RemoteMember:
    """An ASGI app that passes each request on. As in a direct call, only the client limits how long that may take."""

    def __init__(self, listing: MemberListing, network: Network) -> None:
        self._address = urls.parse(listing.url)
        self._url = URL(self._address.origin + self._address.target, encoded=True)
        self._rule: AddressRule = "public or private" if listing.allow_private else "public"
        self._network = network

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = (await receive())["body"]
        has_begun = False
        try:
            async with asyncio.timeout(None) as until_client_leaves:
                watch = ExchangeWatch(receive, until_client_leaves)
                try:
                    async with await self._request(scope, body) as answer:
                        watch.upstream_response = answer
                        has_begun = True
                        await _relay(answer, send)
                finally:
                    watch.stop()
        except aiohttp.ClientError as error:
            failure = http_errors.failed(error)
            records.log_now_and_then(f"The portal's request to {self._url} failed", str(failure.detail))
            if not has_begun:
                await json_response({"error_description": failure.description}, 502)(scope, receive, send)
        except TimeoutError:  # The client has left.
            return

    async def _request(self, scope: Scope, body: bytes) -> aiohttp.ClientResponse:
        route = await self._network.find_route(self._address, self._rule)
        headers = {name.decode(): value.decode(errors="replace") for name, value in scope["headers"]}
        return await self._network.session(route.rule).request(
            scope["method"],
            self._url,
            headers=headers | {"accept-encoding": "identity"},
            data=body or None,
            allow_redirects=False,
            ssl=self._network.tls if self._address.scheme == "https" else True,
            proxy=route.http_proxy,
        )


async def _relay(answer: aiohttp.ClientResponse, send: Send) -> None:
    headers = [(name.lower(), value) for name, value in answer.raw_headers if _READ_HEADERS.fullmatch(name.lower())]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    async for chunk in answer.content.iter_any():
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
