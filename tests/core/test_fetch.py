"""The fetcher. Real sockets are opened only to loopback; every other address goes to a fake transport."""

import asyncio
import gzip
import ssl
import time
import tracemalloc
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from authsrv.outbound import fetch
from authsrv.outbound.fetch import Fetcher, FetchError
from authsrv.outbound.oauth_client import OAuthClient, RemoteServer
from authsrv.protocol.errors import Refusal
from authsrv.server.core.settings import Settings
from tests.support.processes import web_host
from tests.support.world import PUBLIC_ADDRESS, Hosts

URL = "https://app.test/doc"


def get(fetcher, url=URL):
    return fetcher.get(url, accept="application/json", limit=4096)


def with_fake_network(**settings):
    """Return a fetcher, and the fake hosts that resolve its names and record its requests."""
    fetcher = Fetcher(Settings(**settings))
    hosts = Hosts()
    fetcher.resolver = hosts.resolve
    fetcher.transport = hosts
    hosts.serve(URL, b"{}")
    return fetcher, hosts


@pytest.fixture
def host(tmp_path):
    with web_host(tmp_path, "app.test") as server:
        server.at = lambda path, name="app.test": f"https://{name}:{server.port}{path}"
        yield server


def on_loopback(host, **settings):
    """Return a fetcher that resolves every name to loopback, may connect there, and trusts the host's CA."""

    async def resolve(_):
        return [ip_address("127.0.0.1")]

    defaults = {"fetch_allow_networks": "127.0.0.1", "fetch_ca_file": host.ca_file}
    fetcher = Fetcher(Settings(**(defaults | settings)))
    fetcher.resolver = resolve
    return fetcher


@pytest.mark.parametrize("answers", [["127.0.0.1"], ["::ffff:10.0.0.1"], [PUBLIC_ADDRESS, "10.0.0.1"], ["fd00::1"]])
async def test_any_barred_answer_stops_the_dial(answers):
    fetcher, hosts = with_fake_network()
    hosts.addresses["app.test"] = answers

    with pytest.raises(FetchError, match="barred"):
        await get(fetcher)
    assert hosts.requests == []


@pytest.mark.parametrize("url", ["https://10.0.0.1/doc", "https://[::1]/doc", "http://app.test/doc", "file:///doc"])
async def test_barred_literals_and_other_schemes_are_not_dialled(url):
    fetcher, hosts = with_fake_network()

    with pytest.raises(FetchError):
        await get(fetcher, url)
    assert hosts.requests == []


async def test_only_the_listed_private_networks_are_allowed():
    fetcher, hosts = with_fake_network(fetch_allow_networks="10.1.0.0/16, fd00::/8")
    hosts.addresses |= {"app.test": ["10.1.2.3"], "other.test": ["10.2.0.1"]}

    assert (await get(fetcher)).body == b"{}"
    with pytest.raises(FetchError, match="barred"):
        await get(fetcher, "https://other.test/doc")


async def test_the_address_that_was_checked_is_the_one_dialled():
    fetcher, hosts = with_fake_network()
    answers = [PUBLIC_ADDRESS, "127.0.0.1"]

    async def rebinding(_):
        return [ip_address(answers.pop(0))]

    fetcher.resolver = rebinding
    await get(fetcher)

    [request] = hosts.requests
    assert request.url.host == PUBLIC_ADDRESS
    assert request.extensions["sni_hostname"] == "app.test"
    assert answers == ["127.0.0.1"], "the name was resolved twice"


async def test_the_next_address_is_tried_when_one_is_down():
    fetcher, hosts = with_fake_network()
    hosts.addresses["app.test"] = ["2606:2800::1", PUBLIC_ADDRESS]
    working = hosts.answers[URL]

    def only_ipv4(request):
        if request.url.host != PUBLIC_ADDRESS:
            raise httpx.ConnectError("no route")
        return working(request)

    hosts.answers[URL] = only_ipv4
    assert (await get(fetcher)).body == b"{}"


@pytest.mark.parametrize(("host_count", "most"), [(1, 8), (100, 32)])
async def test_concurrent_fetches_are_bounded(host_count, most):
    fetcher, hosts = with_fake_network()
    running = peak = 0

    async def slow(host):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        await asyncio.sleep(0.01)
        running -= 1
        return await hosts.resolve(host)

    fetcher.resolver = slow
    urls = [f"https://app{number % host_count}.test/doc" for number in range(100)]
    for url in urls:
        hosts.serve(url, b"{}")
    await asyncio.gather(*(get(fetcher, url) for url in urls))
    assert peak == most


@pytest.mark.parametrize("flood", ["one vendor", "strangers' documents"])
async def test_requests_that_hang_hold_up_no_other_host(flood):
    fetcher, hosts = with_fake_network()

    async def resolve(host):
        await asyncio.sleep(0 if host == "app.test" else 60)
        return await hosts.resolve(host)

    def hang(number):
        if flood == "one vendor":
            return fetcher.ask("https://slow.test/token", {}, private=False)
        return get(fetcher, f"https://slow{number}.test/doc")

    fetcher.resolver = resolve
    hanging = [asyncio.create_task(hang(number)) for number in range(40)]
    await asyncio.sleep(0)

    answers = await asyncio.gather(*(fetcher.ask(URL, {}, private=False) for _ in range(10)))

    assert [answer.status for answer in answers] == [200] * 10
    assert not any(task.done() for task in hanging)
    for task in hanging:
        task.cancel()
    await asyncio.wait(hanging)


async def test_a_deadline_starts_when_the_request_has_its_turn():
    fetcher, _ = with_fake_network()

    async def request(seconds, lasting):
        async with fetcher.open("GET", URL, {}, None, private=False, seconds=seconds) as response:
            await asyncio.sleep(lasting)
            return response.status_code

    ahead = [request(seconds=30, lasting=1.2) for _ in range(32)]

    assert await asyncio.gather(*ahead, request(seconds=1, lasting=0)) == [200] * 33


async def test_tls_is_verified_for_each_name_on_one_server(host):
    fetcher = on_loopback(host)
    assert (await get(fetcher, host.at("/doc"))).body == b"{}"

    with pytest.raises(FetchError, match="mismatch"):
        await get(fetcher, host.at("/doc", "other.test"))
    with pytest.raises(FetchError, match="CERTIFICATE_VERIFY_FAILED"):
        await get(on_loopback(host, fetch_ca_file=None), host.at("/doc"))


async def test_the_remedy_names_what_is_wrong_with_a_certificate(host, tmp_path):
    async def remedy(fetcher, url):
        with pytest.raises(Refusal) as raised:
            await OAuthClient(fetcher).json(RemoteServer("Corp", "identity provider", private=True), url)
        assert "certificate" not in raised.value.description
        return raised.value.remedy

    assert "AUTHSRV_FETCH_CA_FILE" in await remedy(on_loopback(host, fetch_ca_file=None), host.at("/doc"))
    assert "Hostname mismatch" in await remedy(on_loopback(host), host.at("/doc", "other.test"))

    strict = ssl.create_default_context(cadata=without_key_usage(host.authority))
    strict.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13 on.
    fetcher = on_loopback(host)
    fetcher.transport = httpx.AsyncHTTPTransport(strict)
    assert "keyUsage=keyCertSign" in await remedy(fetcher, host.at("/doc"))


def without_key_usage(authority):
    """The authority's certificate as `openssl req -x509` makes one by default."""
    original = x509.load_pem_x509_certificate(authority.cert_pem.bytes())
    copy = x509.CertificateBuilder(
        original.issuer,
        original.subject,
        original.public_key(),
        original.serial_number,
        original.not_valid_before_utc.replace(tzinfo=None),
        original.not_valid_after_utc.replace(tzinfo=None),
        [extension for extension in original.extensions if not isinstance(extension.value, x509.KeyUsage)],
    )
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    return copy.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


async def test_redirects_cookies_and_ambient_proxies_are_ignored(host, monkeypatch):
    host.answers["/moved"] = lambda request: request.reply(302, location=host.at("/target"), set_cookie="a=b")
    with web_host() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        fetcher = on_loopback(host)

        with pytest.raises(FetchError, match="redirects are not followed"):
            await get(fetcher, host.at("/moved"))
        await get(fetcher, host.at("/doc"))

    assert [(path, headers["cookie"]) for path, headers in host.requests] == [("/moved", None), ("/doc", None)]
    assert proxy.requests == []


async def test_a_configured_proxy_is_used_but_never_for_a_barred_name(host):
    with web_host() as proxy:
        proxy.answers[f"app.test:{host.port}"] = lambda request: request.reply(403)
        with pytest.raises(FetchError, match="barred"):
            await get(on_loopback(host, fetch_proxy=proxy.url, fetch_allow_networks=""), host.at("/doc"))
        with pytest.raises(FetchError, match="ProxyError"):
            await get(on_loopback(host, fetch_proxy=proxy.url), host.at("/doc"))

    assert [path for path, _ in proxy.requests] == [f"app.test:{host.port}"]
    assert host.requests == []


def streaming(chunk, pause, times):
    def answer(request):
        request.close_connection = True
        request.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        for _ in range(times):
            request.wfile.write(chunk)
            time.sleep(pause)

    return answer


async def test_one_deadline_covers_a_dripping_body_and_a_silent_resolver(host, monkeypatch):
    monkeypatch.setattr(fetch, "DEADLINE", 0.3)
    host.answers["/drip"] = streaming(b" ", 0.05, 40)
    fetcher = on_loopback(host)

    with pytest.raises(FetchError, match="no whole answer"):
        await get(fetcher, host.at("/drip"))
    fetcher.resolver = lambda _: asyncio.sleep(5)
    with pytest.raises(FetchError, match="no whole answer"):
        await get(fetcher)


async def test_an_endless_body_is_cut_off(host):
    host.answers["/endless"] = streaming(b" " * 1024, 0.01, 1000)

    with pytest.raises(FetchError, match="larger than 4 KiB"):
        await get(on_loopback(host), host.at("/endless"))


async def test_gzip_is_inflated_only_up_to_the_limit():
    fetcher, hosts = with_fake_network()
    hosts.serve(URL, gzip.compress(b"{}"), content_encoding="gzip")
    assert (await get(fetcher)).body == b"{}"
    assert hosts.requests[0].headers["accept-encoding"] == "identity"

    hosts.serve(URL, gzip.compress(bytes(4_000_000)), content_encoding="gzip")
    tracemalloc.start()
    try:
        with pytest.raises(FetchError, match="larger than 4 KiB"):
            await get(fetcher)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 2_000_000, "the body was inflated whole"
    finally:
        tracemalloc.stop()
