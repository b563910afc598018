"""The parsers of untrusted input, tested with examples and with seeded random input."""

import json
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from authsrv.protocol import addresses, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import redirects
from authsrv.server.clients import metadata
from tests.support.world import DOCUMENT, document

PIECES = ["a.test", "B.test", "localhost", "127.0.0.1", "127.1", "[::1]", "0x7f", ":80", ":", "@", "\\", "/", "/cb"]
PIECES += ["..", "%2e", ".", "#", "?", " ", "\t", "\n", "é", "%", "*", "[", "]"]
SCHEMES = st.sampled_from(["https://", "http://", "HTTP://", "someapp://", "javascript:", "data:", "//", ""])
URLS = st.builds(
    lambda scheme, host, rest: scheme + host + "".join(rest),
    SCHEMES,
    st.sampled_from(["", *PIECES[:6]]),
    st.lists(st.sampled_from(PIECES), max_size=4),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | URLS | st.sampled_from(["none", "EC", "RSA"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["keys", "kty", "n", "x"]), inner),
    max_leaves=6,
)
BARRED_V4 = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24"""


def try_parse(parse, raw):
    try:
        return parse(raw)
    except InputError:
        return None


@pytest.mark.parametrize(
    "raw",
    [
        "https://a.test\\@b.test/",
        "https://a.test/a\\b",
        "https://u:p@a.test/",
        "https://a.test/ x",
        "https://a.test/\x7f",
        "https://a.test/#",
        "https://ä.test/",
        "https://a%2etest/",
        "https://a.test./",
        "https://a..test/",
        "https://127.1/",
        "https://0177.0.0.1/",
        "https://0x7f000001/",
        "https://2130706433/",
        "https://[::1%25lo]/",
        "https://[::ffff:127.0.0.1]/",
        "https://a.test:0/",
        "https://a.test/%2e%2E/x",
        "https://a.test/x/..%2fy",
        "https://a.test/..;/y",
        "https://a.test/%252e%252e/y",
    ],
)
def test_ambiguous_urls_are_refused(raw):
    assert try_parse(urls.parse, raw) is None


@given(URLS)
def test_a_url_that_we_accept_means_the_same_to_other_parsers(raw):
    if url := try_parse(urls.parse, raw):
        assert url.host.strip("[]") == urlsplit(raw).hostname == httpx.URL(raw).host
        assert url.port == (urlsplit(raw).port or {"http": 80, "https": 443}[url.scheme])
        assert urls.parse(url.origin + url.target).target == url.target


@given(URLS, st.integers(1, 65535), st.sampled_from(PIECES))
def test_a_redirect_matches_only_itself_but_for_a_loopback_port(raw, port, extra):
    registered = try_parse(redirects.parse, raw)
    if registered is None:
        return
    assert registered.scheme in ("https", "someapp") or registered.url.is_loopback
    assert redirects.matches(registered, registered)
    if url := registered.url:
        moved = redirects.parse(f"{url.scheme}://{url.host}:{port}{url.target}")
        assert redirects.matches(registered, moved) == (url.is_loopback or moved.uri == raw)
    longer = try_parse(redirects.parse, raw + extra)
    if longer and redirects.matches(registered, longer):
        original = urlsplit(raw)
        extended = urlsplit(longer.uri)
        assert original.hostname == extended.hostname
        assert (original.path or "/") == (extended.path or "/")
        assert original.query == extended.query


@pytest.mark.parametrize("network", [ip_network(cidr) for cidr in BARRED_V4.split()], ids=str)
def test_each_special_range_is_barred_to_its_edges_and_no_further(network):
    assert not addresses.is_public(network[0])
    assert not addresses.is_public(network[-1])
    assert addresses.is_public(network[-1] + 1)
    assert int(network[0]) == 0 or addresses.is_public(network[0] - 1)


def test_addresses_that_the_standard_library_calls_global_are_barred():
    barred = """64:ff9b::7f00:1 64:ff9b:1::1 ::127.0.0.1 ::ffff:100.64.0.1 fec0::1 fe80::1 ff02::1 :: ::1 224.0.0.1
    255.255.255.255 2002:7f00:1:: 2001::1 2001:1ff::1 2001:db8::1 2600::5efe:a00:1 2600::200:5efe:a00:1
    3fff::1 4000::"""
    public = "2606:2800::1 2001:200::1 64:ff9b::5db8:d822 223.255.255.255"

    assert [address for address in barred.split() if addresses.is_public(ip_address(address))] == []
    assert [address for address in public.split() if not addresses.is_public(ip_address(address))] == []


@given(st.ip_addresses())
def test_wrapping_an_address_changes_nothing_and_no_private_one_is_public(address):
    if isinstance(address, IPv4Address):
        for prefix in ("::ffff:", "64:ff9b::"):
            assert addresses.is_public(IPv6Address(f"{prefix}{address}")) == addresses.is_public(address)
    inner = addresses.unwrap(address)
    assert not (addresses.is_public(address) and (inner.is_private or inner.is_multicast or inner.is_link_local))


MEMBERS = """client_id client_name redirect_uris grant_types response_types token_endpoint_auth_method jwks jwks_uri
token_endpoint_auth_methods_supported logo_uri client_uri software_id"""


@given(st.dictionaries(st.sampled_from(MEMBERS.split()), JSON, max_size=3))
def test_any_document_is_either_refused_or_safe(changes):
    kept = try_parse(lambda raw: metadata.parse_document(raw, DOCUMENT), json.dumps(document() | changes).encode())
    if kept:
        assert kept.name != ""
        assert kept.name == text.clean(kept.name)
        assert all(redirects.parse(uri) for uri in kept.redirect_uris)
        assert set(kept.auth_methods) <= {"none", "private_key_jwt"}


@given(st.binary(max_size=40))
def test_random_bytes_are_never_a_document(raw):
    with pytest.raises(InputError):
        metadata.parse_document(raw, DOCUMENT)
