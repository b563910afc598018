"""The only way out to the network. Strangers choose these URLs, so no private address may be reached."""

import asyncio
import socket
import ssl
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address
from typing import Any

import httpx
from cachetools import TTLCache

from authsrv import clock
from authsrv.core.settings import Settings
from authsrv.protocol import addresses, urls
from authsrv.protocol.addresses import Address
from authsrv.protocol.errors import InputError, Refusal

DEADLINE = 5.0
MAX_CONCURRENT = 32
FAILURES_BEFORE_PAUSE = 3
PAUSE = 30

Resolver = Callable[[str], Awaitable[list[Address]]]


@dataclass(eq=False)
class FetchError(Exception):
    reason: str
    detail: str
    """For the operator only: it would tell a stranger what is behind our firewall."""
    transient: bool
    public: str = "it could not be reached"


@dataclass(frozen=True)
class Fetched:
    body: bytes | None
    """Absent when the copy named by the ETag is still good."""
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes


async def resolve(host: str) -> list[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(info[4][0]) for info in found))


def _transport(settings: Settings) -> httpx.AsyncBaseTransport:
    # A bare transport has no cookie jar, follows no redirect and reads no proxy from the environment.
    context = httpx.create_ssl_context(trust_env=False)
    try:
        if settings.fetch_ca_file:
            context.load_verify_locations(settings.fetch_ca_file.expanduser())
    except OSError as error:
        raise InputError(f"fetch_ca_file: cannot load {settings.fetch_ca_file}: {error}") from None
    proxy = settings.fetch_proxy.get_secret_value().strip() if settings.fetch_proxy else None
    try:
        # The pool is keyed by address. Kept alive, one name's TLS connection would serve another name unchecked.
        return httpx.AsyncHTTPTransport(context, proxy=proxy, limits=httpx.Limits(max_keepalive_connections=0))
    except (ValueError, ImportError, httpx.InvalidURL):
        raise InputError("fetch_proxy must be a URL such as http://proxy.example.com:3128") from None


class Fetcher:
    def __init__(self, settings: Settings) -> None:
        self.resolver: Resolver = resolve
        self._settings = settings
        self._slots = asyncio.Semaphore(MAX_CONCURRENT)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._failures: TTLCache[str, tuple[int, Refusal]] = TTLCache(1000, PAUSE, clock.ticks)

    @cached_property
    def transport(self) -> httpx.AsyncBaseTransport:
        """Made when first needed, since loading the certificates is slow."""
        return _transport(self._settings)

    async def get(self, raw_url: str, *, accept: str, limit: int, etag: str | None = None) -> Fetched:
        headers = {"accept": accept} | ({"if-none-match": etag} if etag else {})
        async with self.open("GET", raw_url, headers, None, private=False) as response:
            if response.status_code == 304 and etag:
                return Fetched(None, response.headers)
            _require_ok(response.status_code)
            return Fetched(await read(response, limit), response.headers)

    async def post(self, raw_url: str, body: bytes, headers: dict[str, str], *, private: bool) -> None:
        """To a URL that an admin chose. `private` is that URL's own switch, and opens nothing to any other."""
        async with self.open("POST", raw_url, headers, body, private=private) as response:
            if not response.is_success:
                _require_ok(response.status_code)

    async def ask(
        self, raw_url: str, headers: dict[str, str], body: bytes | None = None, *, private: bool, method: str = ""
    ) -> Answer:
        """Likewise, when the answer matters whatever its status. It is a POST if there is a body."""
        async with self.open(
            method or ("GET" if body is None else "POST"), raw_url, headers, body, private=private
        ) as response:
            return Answer(response.status_code, response.headers, await read(response, 2**20))

    @asynccontextmanager
    async def open(
        self, method: str, raw_url: str, headers: dict[str, str], body: bytes | None, *, private: bool
    ) -> AsyncIterator[httpx.Response]:
        try:
            url = urls.parse(raw_url)
            if url.scheme != "https" and not private:
                raise InputError("it does not use https")
        except InputError as error:
            raise FetchError("unusable URL", str(error), transient=False, public=str(error)) from None
        headers = headers | {"host": url.authority, "accept-encoding": "identity", "user-agent": "authsrv"}
        try:
            # One deadline for everything: httpx's timeouts start again at each byte.
            async with asyncio.timeout(DEADLINE), self._slots:
                response = await self._send(method, url, await self._permitted_addresses(url, private), headers, body)
                async with aclosing(response):
                    yield response
        except TimeoutError:
            raise FetchError("unreachable", f"no whole answer within {DEADLINE:g} s", transient=True) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ssl.SSLError, UnicodeError) as error:
            raise FetchError("unreachable", f"{type(error).__name__}: {error}", transient=True) from None

    async def _permitted_addresses(self, url: urls.Url, private: bool) -> list[Address]:
        found = [url.address] if url.address else await self.resolver(url.host)
        if not found:
            raise FetchError("unreachable", f"{url.host} has no address", transient=True)
        allowed = [*self._settings.fetch_allow_networks, *(addresses.PRIVATE if private else ())]
        for address in found:
            if not addresses.is_public(address) and not addresses.within(addresses.unwrap(address), allowed):
                # Transient like any network failure, so that nothing outward tells the two apart.
                raise FetchError("barred address", f"{url.host} is at {address}, which is not public", transient=True)
        return found

    async def _send(
        self, method: str, url: urls.Url, checked: list[Address], headers: dict[str, str], body: bytes | None
    ) -> httpx.Response:
        """Dial an address that was checked: a second lookup could answer differently."""
        hosts = [str(address) for address in checked]
        name = url.host.strip("[]")
        if self._settings.fetch_proxy:
            hosts = [name]  # A tunnel verifies TLS against the host that it was opened to.

        async def dial(host: str, patience: float | None) -> httpx.Response:
            target = httpx.URL(scheme=url.scheme, host=host, port=url.port, raw_path=url.target.encode())
            extensions = {"sni_hostname": name, "timeout": {"connect": patience}}
            return await self.transport.handle_async_request(
                httpx.Request(method, target, headers=headers, content=body, extensions=extensions)
            )

        for host in hosts[:-1]:
            try:
                return await dial(host, DEADLINE / 3)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                continue
        return await dial(hosts[-1], None)

    async def once(self, key: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` once for all who ask at the same time, and pause it when it keeps being refused."""
        if key not in self._running:
            failures = self._failures.get(key)
            if failures and failures[0] >= FAILURES_BEFORE_PAUSE:
                raise failures[1].with_traceback(None)
            self._running[key] = asyncio.create_task(work())
            self._running[key].add_done_callback(lambda task: self._finished(key, task))
        await asyncio.shield(self._running[key])

    def _finished(self, key: str, task: asyncio.Task[None]) -> None:
        del self._running[key]
        earlier = self._failures.pop(key, None)
        if not task.cancelled() and isinstance(refusal := task.exception(), Refusal):
            self._failures[key] = (earlier[0] + 1 if earlier else 1, refusal)


def _require_ok(status: int) -> None:
    if status != 200:
        said = f"it answered with status {status}" + (", and redirects are not followed" if status // 100 == 3 else "")
        # Bot filters answer 403 to servers for a while, and then relent.
        raise FetchError("unreachable", said, transient=status in (403, 408, 429) or status >= 500, public=said)


async def read(response: httpx.Response, limit: int) -> bytes:
    """Count bytes before and after inflating: httpx would inflate each chunk whole."""

    def unusable(said: str) -> FetchError:
        return FetchError("unusable answer", said, transient=False, public=said)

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
