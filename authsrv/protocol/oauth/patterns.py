"""The patterns of trust rules: from what an operator types to one spelling, and the spellings that match a client."""

import functools
import re
from typing import TYPE_CHECKING
from urllib.parse import unquote

from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import redirects

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList

LOOPBACK = "loopback"
_ISSUED_ID = re.compile(r"[0-9a-f]{24}")
_NEEDLESS_ESCAPE = re.compile(r"%(2[DE]|3[0-9]|[46][1-9A-F]|[57][0-9A]|5F|7E)", re.IGNORECASE)
# These serve whatever anyone uploads, and the Public Suffix List does not say so.
_USER_CONTENT = re.compile(
    r"(.*\.)?(githubusercontent\.com|googleusercontent\.com|storage\.googleapis\.com|jsdelivr\.net|unpkg\.com|esm\.sh"
    r"|githack\.com|dropboxusercontent\.com|ipfs\.io)|github\.com|gitlab\.com|bitbucket\.org|codeberg\.org|huggingface\.co"
)


# On some of them, the owner's name comes only after one of these.
_SHARED_FOLDER = re.compile(r"(gh|npm|ipfs|ipns|spaces|datasets)/\*")


def parse(typed: str) -> str:
    """Return the stored spelling of a pattern, or raise InputError with the nearest valid one."""
    raw = _strip_quotes(typed.strip())
    lower = raw.lower()
    if lower == LOOPBACK or _ISSUED_ID.fullmatch(lower):
        return lower
    if lower.startswith("scheme:"):
        return _parse_scheme(raw, lower.removeprefix("scheme:").strip().rstrip(":/"))
    scheme, separator, rest = raw.partition("://")
    if "," in raw.partition("/")[0]:
        raise _refuse(raw, "a rule has one pattern", "one rule for each")
    if not separator:
        scheme = "https"
        rest = raw
    authority, _, path = rest.partition("/")
    if scheme.lower() == "http":
        is_loopback = re.fullmatch(r"(localhost|127\.0\.0\.1|\[::1\])(:.*)?", authority.lower())
        raise _refuse(raw, "no client has a plain http id", LOOPBACK if is_loopback else f"https://{rest}")
    if scheme.lower() != "https":
        raise _refuse(raw, "a rule covers the whole of an app's scheme", f"scheme:{scheme.lower()}")
    try:
        if path or re.search(r":[0-9]+$", authority):
            return _parse_url(raw, authority, f"/{path or '*'}")
        return _parse_host(raw, authority)
    except _RefusedError:
        raise
    except InputError as error:
        raise _refuse(raw, str(error), None) from None


def _strip_quotes(text: str) -> str:
    """Patterns are often pasted with the quotes or angle brackets that stood around them."""
    if text[:1] + text[-1:] in ('""', "''", "``", "<>"):
        return text[1:-1].strip()
    return text


class _RefusedError(InputError):
    """An error that already names the pattern."""


def _refuse(raw: str, reason: str, nearest: str | None) -> InputError:
    return _RefusedError(f"{raw[:200]!r} cannot be a pattern: {reason}." + (f" Use {nearest}" if nearest else ""))


def _parse_scheme(raw: str, name: str) -> str:
    if name in ("http", "https") or not redirects.SCHEME.fullmatch(name):
        raise _refuse(raw, "it does not name an app's scheme", f"a host, {LOOPBACK}, or a scheme as in scheme:cursor")
    return f"scheme:{name}"


def _parse_host(raw: str, typed: str) -> str:
    if not typed.strip("*."):
        raise _refuse(
            raw, "it would match every client, which is the default's job", "`authsrv policy default VERDICT`"
        )
    name = typed.removeprefix("*.")
    if "*" in name:
        known = name.replace(".*", ".com").replace("*", "").strip(".").lower()
        raise _refuse(raw, "a * inside a name would match other owners' domains", f"{known} or *.{known}")
    if name != name.strip("."):
        nearest = ("*." if typed.startswith((".", "*")) else "") + name.strip(".").lower()
        raise _refuse(raw, "a host neither starts nor ends with a dot", nearest)
    url = urls.parse(f"https://{urls.to_ascii(name)}")
    if url.query is not None or url.authority != url.host:
        raise InputError("it is not a host")
    if name != typed:
        if url.address:
            raise _refuse(raw, "an address has no subdomains", url.host)
        return f"*.{url.host}"
    if "." not in url.host and not url.is_loopback and not url.address:
        raise _refuse(raw, "it is neither a whole host name nor a client id", f"a host such as {url.host}.com")
    return url.host


def _parse_url(raw: str, authority: str, path: str) -> str:
    if "*" in authority:
        raise _refuse(raw, "a wildcard host takes no port or path", authority.partition(":")[0].lower())
    name, colon, port = authority.partition(":")
    url = urls.parse(f"https://{urls.to_ascii(name)}{colon}{port}{path}")
    before, star, after = url.target.partition("*")
    if star and (after or not before.endswith("/") or url.query is not None):
        nearest = f"{url.origin}{url.path.partition('*')[0].rpartition('/')[0]}/*"
        raise _refuse(raw, "a * may stand only at the end, after a slash", nearest)
    # The whole of a host on the usual port is that host.
    return url.host if url.target == "/*" and url.authority == url.host else _normalize(url)


def _normalize(url: urls.Url) -> str:
    """Normalize percent-encoding (RFC 3986 §6.2.2), so that a client cannot avoid a rule by escaping a letter."""
    target = re.sub("%(?![0-9A-Fa-f]{2})", "%25", url.target)  # Or decoding could make a new escape.
    target = _NEEDLESS_ESCAPE.sub(lambda escape: unquote(escape[0]), target)
    return url.origin + re.sub("%..", lambda escape: escape[0].upper(), target)


def is_exact(pattern: str) -> bool:
    """Return True if the pattern is one client's id."""
    return bool(_ISSUED_ID.fullmatch(pattern)) or (pattern.startswith("https://") and not pattern.endswith("/*"))


def names_a_host(pattern: str) -> bool:
    return not (pattern == LOOPBACK or pattern.startswith("scheme:") or _ISSUED_ID.fullmatch(pattern))


def exactly(client_id: str) -> str:
    """The pattern for this client alone. A stranger chose the id, which may itself look like a wider pattern."""
    return for_document(client_id)[0] if "/" in client_id else client_id


def host_of(pattern: str) -> str | None:
    if pattern.startswith("https://"):
        return urls.parse(pattern).host
    if pattern == LOOPBACK or pattern.startswith("scheme:") or is_exact(pattern):
        return None
    return pattern.removeprefix("*.")


def text_in_every_match(pattern: str) -> str | None:
    """Text that the id or a redirect of every matching client contains, in some case. None if there is no such text."""
    if pattern.startswith("scheme:"):
        return pattern.removeprefix("scheme:")
    if _ISSUED_ID.fullmatch(pattern):
        return pattern
    host = host_of(pattern)
    if host is None or host.startswith("["):
        return None  # A loopback redirect and an IPv6 address each have several spellings.
    return host


def for_host(host: str) -> list[str]:
    """The patterns that match, most specific first. Looking these up costs the same however many rules there are."""
    labels = host.split(".")
    return [host, *("*." + ".".join(labels[start:]) for start in range(1, len(labels)))]


@functools.lru_cache(64)
def for_document(client_id: str) -> list[str]:
    """The patterns that match a document client, most specific first: its URL, each parent path, then its hosts."""
    url = urls.parse(client_id)
    exact = _normalize(url)
    path = exact.partition("?")[0]
    slashes = [position for position in range(len(url.origin), len(path)) if path[position] == "/"]
    prefixes = [f"{path[:position]}/*" for position in reversed(slashes)]
    return list(dict.fromkeys([exact.replace("*", "%2A"), *prefixes, *for_host(url.host)]))


def for_loose_reading(client_id: str) -> list[str]:
    """The patterns for other paths that a lenient web server would treat as this one. A deny must hold for those too.

    Such a server ignores case, empty segments and `;` parameters, or decodes escaped slashes.
    """
    url = urls.parse(client_id)
    segments = (segment.partition(";")[0] for segment in re.split("/|%2[fF]|%5[cC]", url.path))
    path = "/" + "/".join(filter(None, segments))
    readings = {path, path.lower()} - {url.target}
    return [pattern for reading in sorted(readings) for pattern in for_document(url.origin + reading)]


@functools.lru_cache(256)
def for_redirect(uri: str) -> list[str]:
    redirect = redirects.parse(uri)
    if redirect.url is None:
        return [f"scheme:{redirect.scheme}"]
    return [redirect.url.host, LOOPBACK] if redirect.kind == "loopback" else for_host(redirect.url.host)


@functools.cache
def suffixes() -> "PublicSuffixList":
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList()


def _has_suffix_below(domain: str) -> bool:
    from publicsuffixlist import PSLFILE

    with open(PSLFILE, encoding="utf-8") as listed:
        return any(line.rstrip().endswith(f".{domain}") for line in listed if not line.startswith("//"))


def require_one_owner(pattern: str) -> None:
    """A rule that lets clients in must not cover names or paths that anyone can get."""
    host = host_of(pattern)
    path = urls.parse(pattern).path if pattern.startswith("https://") else "/*"
    if host is None:
        return
    covers_whole_host = path == "/*"
    covers_shared_folder = _USER_CONTENT.fullmatch(host) and _SHARED_FOLDER.fullmatch(path[1:])
    if not covers_whole_host and not covers_shared_folder:
        return
    if pattern.startswith("*.") and (suffixes().is_public(host) or _has_suffix_below(host)):
        raise _refuse(pattern, f"anyone can get a name under {host}", f"the owner's own host, as in NAME.{host}")
    if _USER_CONTENT.fullmatch(host) or ("." in host and suffixes().is_public(host, accept_unknown=False)):
        raise _refuse(
            pattern, f"anyone can publish on {host}", f"the client's exact URL, or https://{host}{path[:-1]}OWNER/*"
        )
