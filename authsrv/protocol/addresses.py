"""Deciding whether an IP address is public, and finding the address that a request came from.

We keep our own tables because `ipaddress`'s `is_global` differs between Python versions, and is true for multicast
addresses and for IPv6 addresses that embed a private IPv4 address.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_SPECIAL_V4 = [
    IPv4Network(network)
    for network in (
        "0.0.0.0/8",  # this network
        "10.0.0.0/8",  # private
        "100.64.0.0/10",  # carrier NAT
        "127.0.0.0/8",  # loopback
        "168.63.129.16/32",  # Azure's host agent
        "169.254.0.0/16",  # link-local, and most clouds' metadata
        "172.16.0.0/12",  # private
        "192.0.0.0/24",  # protocol assignments
        "192.0.2.0/24",  # documentation
        "192.31.196.0/24",  # AS112
        "192.52.193.0/24",  # AMT
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",  # private
        "192.175.48.0/24",  # AS112
        "198.18.0.0/15",  # benchmarking
        "198.51.100.0/24",  # documentation
        "203.0.113.0/24",  # documentation
        "224.0.0.0/3",  # multicast, reserved and broadcast
    )
]
_GLOBAL_V6 = IPv6Network("2000::/3")
_SPECIAL_V6 = [
    IPv6Network(network)
    for network in (
        "2001::/23",  # protocol assignments, Teredo among them
        "2001:db8::/32",  # documentation
        "2002::/16",  # 6to4
        "2620:4f:8000::/48",  # AS112
        "3ffe::/16",  # 6bone
        "3fff::/20",  # documentation
    )
]
# The networks that an admin's "private network" option allows. Link-local addresses stay barred, because clouds serve
# their instance metadata there.
PRIVATE = [
    ip_network(network)
    for network in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "127.0.0.0/8", "::1", "fc00::/7")
]
_NAT64 = IPv6Network("64:ff9b::/96")


def parse_networks(given: object) -> tuple[Network, ...]:
    """From a list, or from text with commas or spaces. Raises ValueError."""
    items = given if isinstance(given, list | tuple | set) else str(given).replace(",", " ").split()
    return tuple(ip_network(str(item).strip(), strict=False) for item in items)


def unwrap(address: Address) -> Address:
    """Return the IPv4 address embedded in an IPv4-mapped or NAT64 address. Any other address is returned unchanged."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[12:])
    return address


def is_public(address: Address) -> bool:
    address = unwrap(address)
    if isinstance(address, IPv4Address):
        return not within(address, _SPECIAL_V4)
    # RFC 5214 §6.1: an ISATAP address tunnels to the IPv4 address in its last four bytes.
    isatap = address.packed[8] & 0xFC == 0 and address.packed[9:12] == b"\x00\x5e\xfe"
    return address in _GLOBAL_V6 and not isatap and not within(address, _SPECIAL_V6)


def within(address: Address, networks: Sequence[Network]) -> bool:
    return any(address in network for network in networks)


@dataclass(frozen=True)
class Source:
    """Where a request came from."""

    address: str
    certain: bool
    """False when the address may be a proxy's, which everyone shares."""

    @property
    def network(self) -> str:
        """The key under which rate limits and quotas count this source. An IPv6 subscriber has a whole /64."""
        if ":" in self.address:
            return str(IPv6Network((self.address, 64), strict=False))
        return self.address


@functools.lru_cache(1024)
def _parse_hop(raw: str) -> Address | None:
    """Parse one X-Forwarded-For entry, ignoring any brackets, port or zone. Return None if it is not an address."""
    hop = raw.strip()
    if hop.startswith("["):
        hop = hop[1:].partition("]")[0]
    elif hop.count(":") == 1:
        hop = hop.partition(":")[0]
    try:
        return unwrap(ip_address(hop.partition("%")[0]))
    except ValueError:
        return None


def source(peer: str, forwarded_for: Sequence[str], proxied: bool, trusted: Sequence[Network]) -> Source:
    """Find the client's address: the rightmost X-Forwarded-For entry that is not a trusted proxy.

    The header is ignored unless the peer is itself a trusted proxy, since a client can put anything in it.
    `proxied` says that the request appears to have come through a proxy, trusted or not.
    """
    address = _parse_hop(peer)
    if address is None:
        return Source("unknown", certain=False)
    if not within(address, trusted):
        return Source(str(address), certain=not proxied)
    for raw in reversed(",".join(forwarded_for).split(",")):
        hop = _parse_hop(raw[:100])
        if hop is None:
            break
        address = hop
        if not within(address, trusted):
            return Source(str(address), certain=True)
    return Source(str(address), certain=False)
