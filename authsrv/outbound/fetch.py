"""The server's only HTTP client, with protection against server-side request forgery.

Anyone can choose the URL of a client's document, keys or logo. So a request may go to a private address only if the
operator has allowed that network, or an admin has allowed private addresses for that one URL.
"""

import asyncio
import socket
import ssl
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import httpx
from cachetools import TTLCache
from pydantic import SecretStr

from authsrv import clock
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.protocol import addresses, certificates, urls
from authsrv.protocol.addresses import Address, Network
from authsrv.protocol.errors import InputError, Refusal
from authsrv.single_flight import SharedTasks

DEADLINE = 5.0
SPENDING_DEADLINE = 120.0
"""For a request that spends a code or a refresh token, whose answer cannot be asked for again."""
CHECK_USER_AGENT = "authsrv-check"
"""`authsrv check` sends this, and the server leaves the refusals that it provokes out of its charts."""
MAX_PER_HOST = 32
"""Requests at once to one host that an admin configured."""
MAX_UNTRUSTED = 32
MAX_UNTRUSTED_PER_HOST = 8
"""Requests at once to URLs that anyone may have chosen. They are counted apart, so they never hold up the others."""
FAILURES_BEFORE_PAUSE = 3
PAUSE = 30

Resolver = Callable[[str], Awaitable[list[Address]]]


class FetchSettings(Protocol):
    """The operator's settings for all outbound requests."""

    @property
    def fetch_allow_networks(self) -> tuple[Network, ...]: ...
    @property
    def fetch_ca_file(self) -> Path | None: ...
    @property
    def fetch_proxy(self) -> SecretStr | None: ...


@dataclass(eq=False)
class FetchError(Exception):
    reason: str
    detail: str
    """This is for the operator only, since it could reveal what is behind the firewall."""
    transient: bool
    public: str = "it could not be reached"
    """This may be shown to whoever caused the request."""
    remedy: str = ""
    """For the operator, if the cause is known better than `reason` tells."""


async def resolve(host: str) -> list[Address]:
    infos = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(info[4][0]) for info in infos))


def is_permitted(address: Address, settings: FetchSettings, *, private: bool) -> bool:
    allowed = [*settings.fetch_allow_networks, *(addresses.PRIVATE if private else ())]
    return addresses.is_public(address) or addresses.within(addresses.unwrap(address), allowed)


def add_certificate_authorities(context: ssl.SSLContext, settings: FetchSettings) -> None:
    try:
        if settings.fetch_ca_file:
            context.load_verify_locations(settings.fetch_ca_file.expanduser())
    except OSError as error:
        raise InputError(f"fetch_ca_file: cannot load {settings.fetch_ca_file}: {error}") from None


def _transport(settings: FetchSettings) -> httpx.AsyncBaseTransport:
    # A bare transport has no cookie jar, follows no redirect and reads no proxy from the environment.
    context = httpx.create_ssl_context(trust_env=False)
    add_certificate_authorities(context, settings)
    proxy = settings.fetch_proxy.get_secret_value().strip() if settings.fetch_proxy else None
    try:
        # We connect by IP address, so the pool is keyed by address. With keep-alive, a TLS connection that was
        # verified for one host name could be reused for another.
        return httpx.AsyncHTTPTransport(context, proxy=proxy, limits=httpx.Limits(max_keepalive_connections=0))
    except (ValueError, ImportError, httpx.InvalidURL):
        raise InputError("fetch_proxy must be a URL such as http://proxy.example.com:3128") from None


@dataclass(frozen=True)
class _Failures:
    """The consecutive refusals of one piece of work."""

    count: int
    last: Refusal


class _Slots:
    """Bounds the requests that are under way, to each host and in all. One that hangs holds up only its own host."""

    def __init__(self, per_host: int, total: int | None = None) -> None:
        self._per_host = per_host
        self._total = asyncio.Semaphore(total) if total else nullcontext()
        self._by_host: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def take(self, host: str) -> AsyncIterator[None]:
        of_host = self._by_host.setdefault(host, asyncio.Semaphore(self._per_host))
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(DEADLINE):
                    await held.enter_async_context(of_host)
                    await held.enter_async_context(self._total)
            except TimeoutError:
                detail = f"too many requests are waiting for an answer, so this one to {host} was not sent"
                raise FetchError("unreachable", detail, transient=True) from None
            yield


class Fetcher:
    def __init__(self, settings: FetchSettings) -> None:
        self.resolver: Resolver = resolve
        self._settings = settings
        self._configured_slots = _Slots(MAX_PER_HOST)
        self._untrusted_slots = _Slots(MAX_UNTRUSTED_PER_HOST, MAX_UNTRUSTED)
        self._running: SharedTasks[None] = SharedTasks()
        self._failures: TTLCache[str, _Failures] = TTLCache(1000, PAUSE, clock.ticks)

    @cached_property
    def transport(self) -> httpx.AsyncBaseTransport:
        """The transport is created on first use, since loading the certificates is slow."""
        return _transport(self._settings)

    async def get(self, raw_url: str, *, accept: str, limit: int, etag: str | None = None) -> FetchedReply:
        """Download at most `limit` bytes from an untrusted URL. Given an `etag`, the status may be 304."""
        headers = {"accept": accept}
        if etag:
            headers["if-none-match"] = etag
        async with self.open("GET", raw_url, headers, None, private=False, untrusted=True) as response:
            if response.status_code == 304 and etag:
                return FetchedReply(raw_url, 304, response.headers)
            _require_ok(response.status_code)
            return FetchedReply(raw_url, 200, response.headers, await read(response, limit))

    async def post(
        self, raw_url: str, body: bytes, headers: dict[str, str], *, private: bool, seconds: float
    ) -> FetchedReply:
        """Post to a URL that an admin configured, and return the answer without its body."""
        async with self.open("POST", raw_url, headers, body, private=private, seconds=seconds) as response:
            return FetchedReply(raw_url, response.status_code, response.headers)

    async def ask(
        self,
        raw_url: str,
        headers: dict[str, str],
        body: bytes | None = None,
        *,
        private: bool,
        method: str = "",
        seconds: float | None = None,
    ) -> FetchedReply:
        """Send a request to a URL that an admin configured, and return the answer whatever its status."""
        if not method:
            method = "GET" if body is None else "POST"
        async with self.open(method, raw_url, headers, body, private=private, seconds=seconds) as response:
            return FetchedReply(raw_url, response.status_code, response.headers, await read(response, 2**20))

    @asynccontextmanager
    async def open(
        self,
        method: str,
        raw_url: str,
        headers: dict[str, str],
        body: bytes | None,
        *,
        private: bool,
        seconds: float | None = None,
        untrusted: bool = False,
    ) -> AsyncIterator[httpx.Response]:
        """Send a request, and yield the response with its body unread. Redirects are not followed.

        `private` allows private addresses and plain http, for this request only. `seconds` replaces the usual deadline
        for the answer, but not for finding the host and connecting to it.
        """
        url = _parse(raw_url, private)
        headers = {"user-agent": "authsrv"} | headers | {"host": url.authority, "accept-encoding": "identity"}
        deadline = seconds or DEADLINE
        slots = self._untrusted_slots if untrusted else self._configured_slots
        try:
            # One deadline covers the whole exchange, because httpx's timeouts restart at each byte received.
            async with slots.take(url.authority), asyncio.timeout(deadline):
                async with asyncio.timeout(DEADLINE):
                    permitted = await self._permitted_addresses(url, private)
                response = await self._send(method, url, permitted, headers, body)
                async with aclosing(response):
                    yield response
        except TimeoutError:
            raise FetchError("unreachable", f"no whole answer within {deadline:g} s", transient=True) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ssl.SSLError, UnicodeError) as error:
            remedy = certificates.remedy(error, "AUTHSRV_FETCH_CA_FILE")
            raise FetchError("unreachable", f"{type(error).__name__}: {error}", transient=True, remedy=remedy) from None

    async def require_permitted(self, raw_url: str, *, private: bool) -> None:
        """Raise FetchError if a request to this URL would be refused. Nothing is sent to it."""
        url = _parse(raw_url, private)
        try:
            async with asyncio.timeout(DEADLINE):
                await self._permitted_addresses(url, private)
        except (OSError, UnicodeError):
            raise FetchError("unreachable", f"{url.host} has no address", transient=True) from None

    async def _permitted_addresses(self, url: urls.Url, private: bool) -> list[Address]:
        """Resolve the URL's host and return its addresses. Refuse if any one of them is barred."""
        resolved = [url.address] if url.address else await self.resolver(url.host)
        if not resolved:
            raise FetchError("unreachable", f"{url.host} has no address", transient=True)
        for address in resolved:
            if not is_permitted(address, self._settings, private=private):
                # This is marked transient so that an outsider cannot tell it from a network failure.
                raise FetchError("barred address", f"{url.host} is at {address}, which is not public", transient=True)
        return resolved

    async def _send(
        self, method: str, url: urls.Url, checked: list[Address], headers: dict[str, str], body: bytes | None
    ) -> httpx.Response:
        """Try each checked address in turn. Resolving the name again would allow DNS rebinding."""
        hosts = [str(address) for address in checked]
        name = url.host.strip("[]")
        if self._settings.fetch_proxy:
            hosts = [name]  # Through a proxy, httpx verifies the certificate against the host in the CONNECT request.

        async def send_to(host: str, connect_timeout: float) -> httpx.Response:
            target = httpx.URL(scheme=url.scheme, host=host, port=url.port, raw_path=url.target.encode())
            extensions = {"sni_hostname": name, "timeout": {"connect": connect_timeout}}
            return await self.transport.handle_async_request(
                httpx.Request(method, target, headers=headers, content=body, extensions=extensions)
            )

        for host in hosts[:-1]:
            try:
                return await send_to(host, DEADLINE / 3)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await send_to(hosts[-1], DEADLINE)

    async def once(self, key: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work`, or wait for it if it is already running under the same key.

        After FAILURES_BEFORE_PAUSE refusals in a row, the last refusal is raised for PAUSE seconds without a new try.
        """
        if key not in self._running:
            failures = self._failures.get(key)
            if failures and failures.count >= FAILURES_BEFORE_PAUSE:
                raise failures.last.with_traceback(None)
        await self._running.wait(key, partial(self._count_failures, key, work))

    async def _count_failures(self, key: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        earlier = self._failures.pop(key, None)
        try:
            await work()
        except Refusal as error:
            count = earlier.count + 1 if earlier else 1
            self._failures[key] = _Failures(count, error)
            raise


def _parse(raw_url: str, private: bool) -> urls.Url:
    try:
        url = urls.parse(raw_url)
        if url.scheme != "https" and not private:
            raise InputError("it does not use https")
    except InputError as error:
        raise FetchError("unusable URL", str(error), transient=False, public=str(error)) from None
    return url


def _require_ok(status: int) -> None:
    if status != 200:
        message = f"it answered with status {status}"
        if 300 <= status < 400:
            message += ", and redirects are not followed"
        # 403 counts as transient because bot filters block servers for a while, and then let them through again.
        transient = status in (403, 408, 429) or status >= 500
        raise FetchError("unreachable", message, transient=transient, public=message)


async def read(response: httpx.Response, limit: int) -> bytes:
    """Read a body of at most `limit` bytes, counted both before and after decompression.

    httpx would decompress each chunk whole, however large the result, so we decompress here.
    """

    def unusable(message: str) -> FetchError:
        return FetchError("unusable answer", message, transient=False, public=message)

    body = b""
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > limit:
            raise unusable(f"it is larger than {limit // 1024} KiB")
    encoding = response.headers.get("content-encoding", "identity").strip().lower()
    if encoding in ("gzip", "deflate"):
        try:
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
        except zlib.error:
            raise unusable("its compressed body is damaged") from None
    elif encoding != "identity":
        raise unusable("it is compressed in a way that was not asked for")
    if len(body) > limit:
        raise unusable(f"it is larger than {limit // 1024} KiB")
    return body
