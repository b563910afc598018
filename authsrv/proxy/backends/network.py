"""The connections to upstreams that have a URL: which addresses each may reach, and whether by an HTTP proxy."""

import asyncio
import errno
import socket
import ssl
from functools import cached_property, partial
from ipaddress import ip_address
from typing import Literal, NamedTuple

import aiohttp
import httpx
from cachetools import TTLCache

from authsrv import clock
from authsrv.outbound import fetch
from authsrv.outbound.fetch import FetchSettings
from authsrv.protocol import addresses, urls
from authsrv.protocol.addresses import Address
from authsrv.protocol.errors import InputError
from authsrv.single_flight import SharedTasks

CONNECT_TIMEOUT = 5
# Below the 2 seconds of gunicorn, and the 5 of uvicorn and Node. A POST on a connection that the upstream has just
# closed would fail, and is never sent again, since it may have run.
_KEEP_ALIVE = 1
_MAX_HEADER = 64 * 1024
_REMEMBER_ADDRESSES_FOR = 10

AddressRule = Literal["any", "public", "public or private"]
"""A URL from the local file may be anywhere. One from the console or the API follows the fetcher's rules."""


class Route(NamedTuple):
    rule: AddressRule
    http_proxy: str | None = None


class Network:
    def __init__(self, settings: FetchSettings) -> None:
        self.http_proxy = _parse_http_proxy(settings)
        self._settings = settings
        self._sessions: dict[AddressRule, aiohttp.ClientSession] = {}
        self._lookups: SharedTasks[list[Address]] = SharedTasks()
        self._addresses: TTLCache[str, list[Address]] = TTLCache(1000, _REMEMBER_ADDRESSES_FOR, clock.ticks)

    @cached_property
    def tls(self) -> ssl.SSLContext:
        """It trusts certifi's authorities, or else those in SSL_CERT_FILE, and also those in `fetch_ca_file`."""
        context = httpx.create_ssl_context()
        fetch.add_certificate_authorities(context, self._settings)
        return context

    async def find_route(self, url: urls.Url, rule: AddressRule) -> Route:
        """Only a public upstream is reached through the HTTP proxy."""
        if self.http_proxy is None:
            return Route(rule)
        try:
            is_public = all(map(addresses.is_public, await self._addresses_of(url)))
        except OSError:  # In some networks, only the HTTP proxy can resolve public names.
            is_public = rule == "any" and url.scheme == "https"
        return Route("any", self.http_proxy) if is_public else Route(rule)

    def session(self, rule: AddressRule) -> aiohttp.ClientSession:
        """Each rule has its own, so that no connection that was opened under one is reused under another."""
        if rule not in self._sessions:
            checking = None if rule == "any" else partial(self._checked_socket, rule)
            self._sessions[rule] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE, socket_factory=checking),
                cookie_jar=aiohttp.DummyCookieJar(),  # A real one would replay one user's cookie for the next.
                auto_decompress=False,
                trust_env=False,
                skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
                max_line_size=_MAX_HEADER,
                max_field_size=_MAX_HEADER,
            )
        return self._sessions[rule]

    def _checked_socket(self, rule: AddressRule, info: aiohttp.AddrInfoType) -> socket.socket:
        """It is given the very address that will be dialled, so no later answer from DNS can get round it."""
        family, kind, protocol, _, destination = info
        self._require_permitted(ip_address(destination[0]), rule)
        return socket.socket(family, kind, protocol)

    def _require_permitted(self, address: Address, rule: AddressRule) -> None:
        if rule != "any" and not fetch.is_permitted(address, self._settings, private=rule == "public or private"):
            raise OSError(errno.EACCES, f"it is at {address}, which is not public")

    async def knock(self, url: urls.Url, rule: AddressRule) -> None:
        """Open a connection and close it again, or raise OSError. Through an HTTP proxy, nothing is tried."""
        if (await self.find_route(url, rule)).http_proxy:
            return
        failure = OSError("it has no address")
        for address in await self._addresses_of(url):
            try:
                self._require_permitted(address, rule)
                async with asyncio.timeout(CONNECT_TIMEOUT / 2):
                    _, writer = await asyncio.open_connection(str(address), url.port)
            except OSError as error:
                failure = error
            else:
                return writer.close()
        raise failure

    async def _addresses_of(self, url: urls.Url) -> list[Address]:
        if url.address:
            return [url.address]
        found = self._addresses.get(url.host)
        if found is None:
            lookup = self._lookups.wait(url.host, partial(fetch.resolve, url.host))
            async with asyncio.timeout(CONNECT_TIMEOUT):
                found = self._addresses[url.host] = await lookup
        return found

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()


def _parse_http_proxy(settings: FetchSettings) -> str | None:
    typed = settings.fetch_proxy.get_secret_value().strip() if settings.fetch_proxy else ""
    if typed and not typed.lower().startswith(("http://", "https://")):
        raise InputError("fetch_proxy must be a URL such as http://proxy.example.com:3128")
    return typed or None
