"""One strict URL parser. It refuses whatever a browser and an HTTP library might read differently."""

import functools
import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import unquote

import idna

from authsrv.protocol.errors import InputError

MAX_LENGTH = 2000
MAX_CLIENT_ID_LENGTH = 512
_DEFAULT_PORTS = {"http": 80, "https": 443}
_UNSAFE = re.compile(r"""[^\x21-\x7e]|[\\#"<>]""")
_URL = re.compile(r"(https?)://([^/?]*)([^?]*)(?:\?(.*))?", re.IGNORECASE)
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")
_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str
    """The host is in lower case, and an IPv6 address keeps its brackets."""
    port: int
    path: str
    query: str | None

    @property
    def authority(self) -> str:
        return self.host if self.port == _DEFAULT_PORTS[self.scheme] else f"{self.host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def target(self) -> str:
        """The path and query, as they appear in an HTTP request line."""
        path = self.path or "/"
        return path if self.query is None else f"{path}?{self.query}"

    @property
    def href(self) -> str:
        return self.origin + self.target

    @property
    def address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, if it is one."""
        try:
            return ipaddress.ip_address(self.host.strip("[]"))
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "[::1]") or (self.host.startswith("127.") and self.address is not None)


def check_characters(raw: str) -> None:
    if len(raw) > MAX_LENGTH:
        raise InputError(f"it is longer than {MAX_LENGTH} characters")
    if found := _UNSAFE.search(raw):
        raise InputError("it has a fragment (#)" if found[0] == "#" else f"it holds the character {found[0]!a}")


@functools.lru_cache(256)
def parse(raw: str) -> Url:
    """Parse an absolute http or https URL. Error messages are worded to follow "The URL cannot be used: "."""
    check_characters(raw)
    match = _URL.fullmatch(raw)
    if not match:
        raise InputError("it does not start with https://")
    scheme, authority, path, query = match.groups()
    scheme = scheme.lower()
    if "@" in authority:
        raise InputError("it holds a user name or password")
    parts = _AUTHORITY.fullmatch(authority)
    if not parts or not 0 < int(parts[2] or 1) < 65536:
        raise InputError("its port is not a number from 1 to 65535")
    if has_dot_segment(path):
        raise InputError("its path has a . or .. segment")
    return Url(scheme, parse_host(parts[1]), int(parts[2] or _DEFAULT_PORTS[scheme]), path, query)


def has_dot_segment(path: str) -> bool:
    # Some servers decode twice, split on backslashes or drop ";parameters" before they resolve the dots.
    segments = re.split(r"[/\\]", unquote(unquote(path)))
    return any(segment.partition(";")[0] in (".", "..") for segment in segments)


def parse_host(raw: str) -> str:
    """Return a host in canonical form. Other spellings are refused, so that none can be used to evade a rule."""
    host = raw.lower()
    if host.startswith("[") and host.endswith("]") and "%" not in host:
        try:
            address = ipaddress.IPv6Address(host[1:-1])
        except ValueError:
            raise InputError("its host is not an IPv6 address") from None
        if address.ipv4_mapped:
            raise InputError(f"its host is an IPv4 address in disguise; write {address.ipv4_mapped}")
        return f"[{address.compressed}]"
    if host.endswith("."):
        raise InputError("its host ends with a dot")
    labels = host.split(".")
    if len(host) > 253 or not all(_LABEL.fullmatch(label) for label in labels):
        raise InputError("its host is not a valid name")
    # Browsers and resolvers read 127.1, 0x7f000001 and 0177.0.0.1 as addresses.
    if _NUMBER.fullmatch(labels[-1]):
        try:
            ipaddress.IPv4Address(host)
        except ValueError:
            raise InputError("its host is a number but not a plain IPv4 address") from None
    return host


def to_ascii(name: str) -> str:
    """Convert an international host name to A-labels, by IDNA 2008.

    Python's own codec follows IDNA 2003, which would turn faß.de into fass.de, a name with a different owner.
    """
    try:
        return name if name.isascii() else idna.encode(name, uts46=True).decode()
    except idna.IDNAError as error:
        raise InputError(f"its host is not a valid international name ({error})") from None


def parse_server(raw: str, what: str) -> Url:
    """Parse a server's URL, which must use https unless it is on loopback. `what` names it in the error message."""
    try:
        url = parse(raw)
        if url.scheme != "https" and not url.is_loopback:
            raise InputError("it must use https, unless its host is localhost or a loopback address")
    except InputError as error:
        local = raw.startswith(("localhost", "127.", "[::1]"))
        hint = f". Did you mean http://{raw[:200]}?" if local else ""
        raise InputError(f"{raw[:200]!r} cannot be {what}: {error}{hint}") from None
    return url


def parse_issuer(typed: str) -> str:
    """Return an issuer in canonical form, since clients compare it byte for byte."""
    url = parse_server(typed.strip(), "an issuer")
    if url.query is not None or not re.fullmatch(r"(/[\w.~-]+)*/?", url.path):
        raise InputError(f"{typed!r} cannot be an issuer: it may have a path of plain words, but no query")
    return url.origin + url.path.rstrip("/")


def parse_document_id(raw: str) -> Url:
    """Validate a client id that is the URL of a metadata document. The id itself is never normalised."""
    if len(raw) > MAX_CLIENT_ID_LENGTH:
        raise InputError(f"it is longer than {MAX_CLIENT_ID_LENGTH} characters")
    url = parse(raw)
    if not raw.startswith("https://"):
        raise InputError("it does not start with https://")
    if url.path in ("", "/"):
        raise InputError("it has no path")
    return url


def resource_key(raw: str) -> str:
    """Normalise a resource URL for comparison, ignoring host case, a default port, a final slash and the query."""
    url = parse(raw)
    return url.origin + url.path.rstrip("/")


def covers(resource: str, url: str) -> bool:
    """Tell whether `resource` is `url`, or a parent of it on the same origin. Clients accept either."""
    try:
        return f"{resource_key(url)}/".startswith(f"{resource_key(resource)}/")
    except InputError:
        return False


def well_known(url: Url, name: str) -> str:
    """Return the path of a URL's well-known document, which ends with the URL's own path (RFC 8414 and 9728, §3.1)."""
    return f"/.well-known/{name}{url.path.rstrip('/')}"


def with_and_without_slash(issuer: str) -> tuple[str, str]:
    """The two spellings of an issuer that have the same discovery document."""
    return issuer.rstrip("/"), f"{issuer.rstrip('/')}/"
