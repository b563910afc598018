"""What can go wrong with an HTTP upstream, and what the client and the operator are told of it."""

import errno

import aiohttp

from authsrv.guard.call.request import Request
from authsrv.protocol import certificates, credential_headers, text
from authsrv.protocol.oauth import challenges

OLD_TRANSPORT = "The proxy does not carry the old HTTP+SSE transport; the MCP server must speak Streamable HTTP."
MAY_HAVE_RUN = "The request may have run."
_GIVE_CREDENTIAL = (
    "check its URL and its key, which is credential_env in a file and --credential-stdin otherwise. If it has its own "
    'OAuth, run `authsrv service add NAME --mcp URL`, and in a file give it connection = { service = "NAME" }'
)


class UpstreamError(Exception):
    """The upstream gave no reply that can be passed on. `description` is for the client, and `detail` for the log."""

    def __init__(self, status: int, description: str, detail: object) -> None:
        self.status = status
        self.description = description
        self.detail = detail


class CredentialRefusedError(UpstreamError):
    pass


class ScopesDemandedError(UpstreamError):
    def __init__(self, scopes: list[str]) -> None:
        super().__init__(502, "The MCP server demands more scopes.", scopes)
        self.scopes = scopes


def require_usable(response: aiohttp.ClientResponse, request: Request) -> None:
    status = response.status
    # Passed on, a 401 would make the client sign in again, which cannot help.
    if status == 401:
        raise CredentialRefusedError(
            502, "The MCP server refused the proxy's credential, or wants one.", _GIVE_CREDENTIAL
        )
    if status == credential_headers.LOOP_DETECTED:
        raise UpstreamError(502, "The MCP server's URL leads back to this proxy.", "change the upstream's URL")
    if 300 <= status < 400:
        location = response.headers.get("location", "").partition("?")[0]  # The query may hold a credential.
        detail = f"make {text.clean(location)} the upstream URL"
        raise UpstreamError(502, "The MCP server answered with a redirect, which is not followed.", detail)
    # After any other request these pass: a client then starts a new session, or falls back to `initialize`.
    opens_session = request.methods == ["initialize"] and not request.is_modern
    if status in (404, 405) and opens_session and b"mcp-session-id" not in request.headers:
        description = f"The MCP server answered a POST with {status}, so its URL is wrong or it is too old. "
        raise UpstreamError(502, description + OLD_TRANSPORT, "check the upstream URL's path, which is often /mcp")


def require_enough_scopes(response: aiohttp.ClientResponse) -> None:
    """RFC 6750 §3.1"""
    if response.status != 403:
        return
    for challenge in challenges.parse(", ".join(response.headers.getall("www-authenticate", ()))):
        if challenge.params.get("error") == "insufficient_scope" and challenge.params.get("scope", "").split():
            raise ScopesDemandedError(challenge.params["scope"].split())


def timed_out(error: TimeoutError, seconds: float) -> UpstreamError:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return UpstreamError(504, "The MCP server did not accept a connection in time.", "check its address")
    description = f"The MCP server did not answer within the proxy's timeout of {seconds:g} seconds. {MAY_HAVE_RUN}"
    return UpstreamError(504, description, "raise the timeout if its tools are that slow")


def failed(error: aiohttp.ClientError) -> UpstreamError:
    """The detail never quotes the error's own text where that may hold the URL's query, and so a credential."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return UpstreamError(502, "The MCP server cannot be reached.", f"AUTHSRV_FETCH_PROXY answered {error.status}")
    if not isinstance(error, aiohttp.ClientConnectorError):
        return UpstreamError(502, f"The MCP server broke off its answer. {MAY_HAVE_RUN}", type(error).__name__)
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return UpstreamError(503, "The proxy has reached its limit of open files.", "raise `ulimit -Hn`")
    detail = certificates.remedy(error, "SSL_CERT_FILE") or str(error)
    return UpstreamError(502, "The MCP server cannot be reached.", detail)
