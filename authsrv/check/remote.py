"""Requests to servers that we know nothing about. The fetcher gives each a deadline and a size limit."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlencode

from authsrv import clock
from authsrv.core.outbound import fetch
from authsrv.core.outbound.fetch import Fetcher, FetchError
from authsrv.core.settings import Settings
from authsrv.protocol import addresses, jsontext, text, urls
from authsrv.protocol.addresses import Address
from authsrv.protocol.errors import InputError

MAX_BODY = 256 * 1024


@dataclass(frozen=True)
class Reply:
    url: str
    status: int
    """0 if there was no answer."""
    headers: Mapping[str, str]
    body: bytes = b""
    failure: str = ""
    at: float = field(default_factory=clock.now)

    @property
    def json(self) -> dict[str, Any]:
        """Empty unless the body is a JSON object."""
        try:
            return jsontext.load_object(self.body)
        except InputError:
            return {}

    @property
    def is_redirect(self) -> bool:
        return self.status // 100 == 3

    @property
    def is_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")

    def lists(self, header: str) -> list[str]:
        return [one.strip() for one in self.headers.get(header, "").lower().split(",")]

    def __str__(self) -> str:
        said = " ".join(str(self.json[name]) for name in ("error", "error_description") if name in self.json)
        where = f" to {self.headers.get('location')}" if self.is_redirect else f" ({said})" if said else ""
        url = self.url.partition("?")[0]
        return text.clean(f"{url}: {self.failure}" if self.failure else f"{url} answered {self.status}{where}", 500)


@dataclass(frozen=True)
class Remote:
    fetcher: Fetcher
    private: bool
    """Private addresses may be reached."""

    @classmethod
    async def at(cls, url: str, settings: Settings) -> "Remote":
        """For a URL that the person at this machine typed. Each name is resolved once, so it cannot change sides."""
        fetcher, known = Fetcher(settings), dict[str, list[Address]]()

        async def resolve_once(host: str) -> list[Address]:
            return known.get(host) or known.setdefault(host, await fetch.resolve(host))

        fetcher.resolver = resolve_once
        return await cls(fetcher, True).told_by(url)

    async def told_by(self, url: str) -> "Remote":
        """For URLs that this server names. A public server cannot steer us to a private address."""
        with suppress(OSError, InputError, UnicodeError):
            if self.private:
                parsed = urls.parse(url)
                async with asyncio.timeout(fetch.DEADLINE):
                    found = [parsed.address] if parsed.address else await self.fetcher.resolver(parsed.host)
                if found and not any(map(addresses.is_public, found)):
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
    ) -> Reply:
        """Of an event stream, it reads only the headers."""
        sent, body = {"accept": "application/json", **(headers or {})}, None
        if json is not None:
            sent["content-type"], body = "application/json", jsontext.dumps(json)
        elif form is not None:
            sent["content-type"], body = "application/x-www-form-urlencoded", urlencode(form).encode()
        try:
            async with self.fetcher.open(method, url, sent, body, private=self.private) as response:
                reply = Reply(url, response.status_code, response.headers)
                return reply if reply.is_stream else replace(reply, body=await fetch.read(response, MAX_BODY))
        except FetchError as error:
            return Reply(url, 0, {}, failure=error.detail)
