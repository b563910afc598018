"""Requests to an MCP server and the servers that it names, none of which is trusted.

The fetcher gives each a deadline and a size limit.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlencode

from authsrv.outbound import fetch
from authsrv.outbound.fetch import Fetcher, FetchError, FetchSettings
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.protocol import addresses, jsontext, urls
from authsrv.protocol.addresses import Address
from authsrv.protocol.errors import InputError

MAX_BODY = 256 * 1024


@dataclass(frozen=True)
class Remote:
    """Sends requests, and reports a failure as a `FetchedReply` instead of raising it."""

    fetcher: Fetcher
    private: bool
    """Whether requests may go to private addresses."""
    user_agent: str = fetch.CHECK_USER_AGENT

    @classmethod
    async def at(cls, url: str, settings: FetchSettings) -> "Remote":
        """Return a `Remote` for a URL that was typed on this machine, and which may therefore be private.

        Each host name is resolved only once, so that DNS rebinding cannot switch it between public and private.
        """
        resolved: dict[str, list[Address]] = {}

        async def resolve_once(host: str) -> list[Address]:
            # Of two concurrent lookups, `setdefault` keeps the first answer for both.
            return resolved.get(host) or resolved.setdefault(host, await fetch.resolve(host))

        fetcher = Fetcher(settings)
        fetcher.resolver = resolve_once
        return await cls(fetcher, private=True).for_urls_from(url)

    async def for_urls_from(self, url: str) -> "Remote":
        """Return the `Remote` with which to follow URLs that the server at `url` gives us.

        Private addresses stay allowed only if that server is itself private. A public one cannot steer us to them.
        """
        with suppress(OSError, InputError, UnicodeError):
            if self.private:
                parsed = urls.parse(url)
                async with asyncio.timeout(fetch.DEADLINE):
                    host_addresses = [parsed.address] if parsed.address else await self.fetcher.resolver(parsed.host)
                if host_addresses and not any(map(addresses.is_public, host_addresses)):
                    return self
        return replace(self, private=False)

    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        *,
        json: object = None,
        form: Mapping[str, str] | None = None,
        seconds: float | None = None,
        reads_stream: bool = False,
    ) -> FetchedReply:
        """Send a request and return the reply. Of an event stream only the headers are read, unless `reads_stream`."""
        request_headers = {"accept": "application/json", "user-agent": self.user_agent, **(headers or {})}
        body = None
        if json is not None:
            request_headers["content-type"] = "application/json"
            body = jsontext.dumps(json)
        elif form is not None:
            request_headers["content-type"] = "application/x-www-form-urlencoded"
            body = urlencode(form).encode()
        try:
            async with self.fetcher.open(
                method, url, request_headers, body, private=self.private, seconds=seconds
            ) as response:
                reply = FetchedReply(url, response.status_code, response.headers)
                if reply.is_stream and not reads_stream:
                    return reply
                return replace(reply, body=await fetch.read(response, MAX_BODY))
        except FetchError as error:
            return FetchedReply(url, 0, {}, failure=error.detail, remedy=error.remedy)
