"""How a name, a URI or an id carries its member through the portal. No short name has an underscore."""

import hashlib
import re

MAX_NAME = 48
"""Clients put a prefix of their own before a name, such as `mcp__authsrv__`, and models take 64 characters."""
CONNECT_TOOL = "connect_account"
STATUS_TOOL = "why_unavailable"
OUR_TOOLS = (CONNECT_TOOL, STATUS_TOOL)
"""Each of these two stands in for the tools of a member that cannot list its own."""

_DIGEST_LENGTH = 8
_ENDS_IN_DIGEST = re.compile(rf"-[0-9a-f]{{{_DIGEST_LENGTH}}}\Z")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(//)?")
_SHORT_NAME = "[a-z0-9][a-z0-9-]*"
_WITH_MEMBER_AS_HOST = re.compile(rf"([A-Za-z][A-Za-z0-9+.-]*)://({_SHORT_NAME})(_?)/(.*)", re.DOTALL)
_WEB_SCHEMES = ("http", "https")
_WEB_SUFFIX = "#server="


def prefixed(member: str, own: str) -> str:
    """For ids, and for the names of our own tools."""
    return f"{member}_{own}"


def split(prefixed_name: str) -> tuple[str, str]:
    """The member's short name, and the rest. The first is empty if there is no prefix."""
    member, underscore, own = prefixed_name.partition("_")
    return (member, own) if underscore else ("", prefixed_name)


def name_for_client(member: str, own: str) -> str:
    """Of a tool or a prompt. One that is too long, or could be taken for one of ours, ends in a digest of itself."""
    name = prefixed(member, own)
    if len(name) <= MAX_NAME and own not in OUR_TOOLS and not may_be_shortened(name):
        return name
    digest = hashlib.sha256(own.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
    return f"{name[: MAX_NAME - _DIGEST_LENGTH - 1]}-{digest}"


def may_be_shortened(name: str) -> bool:
    return _ENDS_IN_DIGEST.search(name) is not None


def uri_for_client(member: str, own: str) -> str:
    """Also for a URI template. The scheme stays, since clients act on it.

    notes://1 becomes notes://MEMBER/1, and one with no host, such as urn:x, becomes urn://MEMBER_/urn:x.
    A client may open a web address by itself, so https://example.com/a only gains a fragment: #server=MEMBER.
    """
    found = _SCHEME.match(own)
    scheme = found[1] if found else "mcp"
    if scheme.lower() in _WEB_SCHEMES:
        return f"{own}{_WEB_SUFFIX}{member}"
    if found and found[2] and not own.startswith("/", found.end()):  # Python's mcp 1.x would drop one / of two.
        return f"{scheme}://{member}/{own[found.end() :]}"
    return f"{scheme}://{member}_/{own}"


def split_uri(uri: str) -> tuple[str, str]:
    """The reverse of `uri_for_client`. The short name is empty if the URI carries none."""
    if uri.partition(":")[0].lower() in _WEB_SCHEMES:
        own, suffix, member = uri.rpartition(_WEB_SUFFIX)
        return (member, own) if suffix else ("", uri)
    found = _WITH_MEMBER_AS_HOST.fullmatch(uri)
    if found is None:
        return "", uri
    scheme, member, is_whole, rest = found.groups()
    return member, rest if is_whole else f"{scheme}://{rest}"
