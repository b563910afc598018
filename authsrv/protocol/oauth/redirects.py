"""Validating redirect URIs, and matching them against the registered ones."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote, urlencode

from authsrv.protocol import urls
from authsrv.protocol.errors import InputError

SCHEME = re.compile(r"[a-z][a-z0-9+.-]{1,99}")
_ANY_PORT = re.compile(r"(https?://(?:localhost|127\.0\.0\.1|\[::1\])):\*(?=[/?]|$)")
# These schemes run script, read local data, or hand the code to something other than an app that asked for it.
_FORBIDDEN_SCHEMES = re.compile(
    r"about|afp|blob|chrome|chrome-search|content|data|devtools|facetime|feed|file|filesystem|firefox|ftps?|gopher"
    r"|googlechromes?|intent|jar|javascript|jscript|ldaps?|livescript|mailto|mhtml|microsoft-edge|mocha|ms-.*|nfs|res"
    r"|resource|search|search-ms|sftp|shell|smb|sms|ssh|tel|telnet|urn|vbscript|view-source|webcal|wss?|x-safari-.*"
)


@dataclass(frozen=True)
class Redirect:
    uri: str
    kind: Literal["web", "loopback", "app"]
    scheme: str
    url: urls.Url | None
    """None for an app's private-use scheme, where the part that looks like a host proves nothing."""

    @property
    def place(self) -> str:
        """The destination to show to a user: the host, or else the app's scheme."""
        return self.url.host if self.url else f"{self.scheme}:"


def parse(raw: str) -> Redirect:
    urls.check_characters(raw)
    scheme, _, rest = raw.partition(":")
    scheme = scheme.lower()
    if scheme in ("http", "https"):
        url = urls.parse(raw)
        if url.is_loopback:
            return Redirect(raw, "loopback", scheme, url)
        if scheme == "http":
            raise InputError("it uses http on a host that is not loopback")
        return Redirect(raw, "web", scheme, url)
    if not SCHEME.fullmatch(scheme) or not rest.startswith("/"):
        raise InputError("it is not an absolute URI")
    if _FORBIDDEN_SCHEMES.fullmatch(scheme):
        raise InputError(f"{scheme}: is not the scheme of an app")
    return Redirect(raw, "app", scheme, None)


def is_app_scheme(scheme: str) -> bool:
    return (
        scheme not in ("http", "https") and bool(SCHEME.fullmatch(scheme)) and not _FORBIDDEN_SCHEMES.fullmatch(scheme)
    )


def parse_registered(raw: str) -> Redirect:
    """Parse a URI that a client registers. A loopback URI may have `*` as its port, which is the same as no port."""
    if any_port := _ANY_PORT.match(raw):
        raw = any_port[1] + raw[any_port.end() :]
    return parse(raw)


def matches(registered: Redirect, sent: Redirect) -> bool:
    # RFC 8252 §7.3: a native app listens on whichever port is free. All else is compared as a string.
    if registered.kind == sent.kind == "loopback" and registered.url and sent.url:
        ours = registered.url
        theirs = sent.url
        return (ours.scheme, ours.host, ours.target) == (theirs.scheme, theirs.host, theirs.target)
    return registered.uri == sent.uri


def with_params(uri: str, params: dict[str, str]) -> str:
    separator = "&" if "?" in uri else "?"
    return uri + separator + urlencode(params, quote_via=quote)
