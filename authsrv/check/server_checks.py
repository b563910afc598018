"""Checks of the authorization server that need no sign-in and change nothing."""

from contextlib import suppress
from email.utils import parsedate_to_datetime

from authsrv.check.login import REDIRECT_URI
from authsrv.check.resource_checks import ORIGIN, allows_origin, is_secure
from authsrv.check.results import BlockedError, Checks, DoesNotApplyError, require, skip_unless
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.remote import Remote
from authsrv.outbound.survey import Survey, describe_failures
from authsrv.protocol import secret, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt, redirects

CHECKS = Checks()
_CODE_FLOW_ENDPOINTS = ("authorization_endpoint", "token_endpoint")
_SIGN_IN_ENDPOINTS = (*_CODE_FLOW_ENDPOINTS, "registration_endpoint")
_ALL_ENDPOINTS = (*_SIGN_IN_ENDPOINTS, "revocation_endpoint", "jwks_uri")


def _skip_without_metadata(survey: Survey, endpoint: str = "") -> Remote:
    """Skip the check unless the server has metadata, with `endpoint` in it. Return the `Remote` for its endpoints."""
    if not survey.server_metadata or survey.issuer_remote is None:
        raise BlockedError("needs the authorization server's metadata")
    if endpoint:
        skip_unless(survey.endpoint(endpoint), f"its {endpoint}")
    return survey.issuer_remote


def _origin(url: str) -> str | None:
    with suppress(InputError):
        return urls.parse(url).origin
    return None


async def send_authorization_request(survey: Survey, client_id: str, redirect_uri: str) -> FetchedReply:
    """Send an authorization request. It has no cookie and nobody signs in, so it cannot result in a grant."""
    params = {
        "response_type": "code",
        "client_id": client_id,
        "redirect_uri": redirect_uri,
        "state": "check",
        "code_challenge": secret.digest(secret.new()),
        "code_challenge_method": "S256",
    }
    url = redirects.with_params(survey.endpoint("authorization_endpoint"), params)
    remote = _skip_without_metadata(survey, "authorization_endpoint")
    return await remote.request("GET", url, {"accept": "text/html"})


@CHECKS.add(
    "MUST",
    "RFC 8414 §3",
    "Check that the MCP server names the right issuer, that it runs, and that its reverse proxy routes "
    "/.well-known/oauth-authorization-server to it.",
)
def server_metadata(survey: Survey) -> None:
    skip_unless(survey.issuer, "the issuer's URL")
    require(survey.server_metadata, describe_failures(survey.issuer_replies))


@CHECKS.add(
    "SHOULD",
    "RFC 8414 §3.1",
    "Serve the metadata at /.well-known/oauth-authorization-server, followed by the issuer's path if it has one, and "
    "have the reverse proxy route that. Every client tries it first.",
)
def server_well_known(survey: Survey) -> None:
    _skip_without_metadata(survey)
    # This path is tried first, so a second reply means that it did not work.
    require(len(survey.issuer_replies) == 1, survey.issuer_replies[0])


@CHECKS.add(
    "MUST",
    "RFC 8414 §3.3",
    "Spell the issuer alike in the MCP server and in the authorization server. The usual cause is a trailing slash "
    "that a URL type adds.",
)
def issuer_spelling(survey: Survey) -> None:
    _skip_without_metadata(survey)
    declared = survey.endpoint("issuer")
    remedy = ""
    if declared.rstrip("/") != survey.issuer.rstrip("/"):
        remedy = f"Set the MCP server's issuer to {declared}."
    detail = f"the MCP server says {survey.issuer!r}, and the authorization server says {declared!r}"
    require(declared == survey.issuer, detail, remedy)


@CHECKS.add(
    "MUST",
    "MCP, Authorization",
    "Configure each server with its public https URL (for authsrv, AUTHSRV_ISSUER and the guard's resource=). One that "
    "builds URLs from requests needs X-Forwarded-Proto and X-Forwarded-Host from its reverse proxy.",
)
def https_urls(survey: Survey) -> None:
    skip_unless(survey.resource_metadata, "the resource's metadata")
    advertised = [survey.challenge.get("resource_metadata"), survey.resource_metadata.get("resource"), survey.issuer]
    advertised += [survey.endpoint(name) for name in _ALL_ENDPOINTS]
    server_is_loopback = urls.parse(survey.url).is_loopback
    for url in advertised:
        if url:
            require(is_secure(str(url), allow_loopback=server_is_loopback), f"{url} is advertised")


@CHECKS.add(
    "MUST",
    "RFC 8414 §2",
    "Publish authorization_endpoint, token_endpoint, and code among response_types_supported.",
)
def code_flow(survey: Survey) -> None:
    _skip_without_metadata(survey)
    for name in _CODE_FLOW_ENDPOINTS:
        require(survey.endpoint(name), f"the metadata has no {name}")
    require("code" in survey.listed("response_types_supported"), "response_types_supported lacks code")


@CHECKS.add(
    "MUST",
    "OAuth 2.1 §3.2.4",
    "Have the reverse proxy route POST to the token endpoint, with no redirect, bot challenge or error page.",
)
async def token_endpoint(survey: Survey) -> None:
    remote = _skip_without_metadata(survey, "token_endpoint")
    reply = await remote.request("POST", survey.endpoint("token_endpoint"), form={})
    require(reply.status in (400, 401) and "error" in reply.json, f"an empty request got no OAuth error: {reply}")


@CHECKS.add("SHOULD", "RFC 9700 §4.4", "Serve every endpoint from the issuer's own origin.")
def same_origin(survey: Survey) -> None:
    _skip_without_metadata(survey)
    for name in _SIGN_IN_ENDPOINTS:
        if url := survey.endpoint(name):
            require(_origin(url) == _origin(survey.endpoint("issuer")), f"{url} is not on the issuer's origin")


@CHECKS.add("MUST", "MCP, Authorization", "Support PKCE, and list S256 in code_challenge_methods_supported.")
def pkce(survey: Survey) -> None:
    _skip_without_metadata(survey)
    require("S256" in survey.listed("code_challenge_methods_supported"), "S256 is not advertised")


@CHECKS.add(
    "SHOULD",
    "MCP, Authorization; SEP-991",
    "Support Client ID Metadata Documents, and set client_id_metadata_document_supported to true.",
)
def client_documents(survey: Survey) -> None:
    _skip_without_metadata(survey)
    require(survey.server_metadata.get("client_id_metadata_document_supported") is True, "they are not advertised")


@CHECKS.add(
    "SHOULD",
    "RFC 7591",
    "Turn dynamic registration on, for clients with no document. In authsrv: `authsrv policy set registration open`.",
)
def registration(survey: Survey) -> None:
    _skip_without_metadata(survey)
    require(survey.endpoint("registration_endpoint"), "the metadata has no registration_endpoint")


@CHECKS.add(
    "SHOULD",
    "RFC 8414 §2",
    "List none in token_endpoint_auth_methods_supported. Without it, several clients will not use their documents.",
)
def public_clients(survey: Survey) -> None:
    _skip_without_metadata(survey)
    require("none" in survey.listed("token_endpoint_auth_methods_supported"), "the method none is not advertised")


@CHECKS.add(
    "SHOULD",
    "RFC 9207 §3",
    "Add iss to every redirect back to a client, and set authorization_response_iss_parameter_supported to true.",
)
def iss_advertised(survey: Survey) -> None:
    _skip_without_metadata(survey)
    require(survey.advertises_iss, "it is not advertised")


@CHECKS.add(
    "SHOULD",
    "Fetch Standard, CORS",
    "For clients in a browser: send Access-Control-Allow-Origin: * with the metadata and from the token endpoint.",
)
async def server_cors(survey: Survey) -> None:
    remote = _skip_without_metadata(survey, "token_endpoint")
    metadata = await remote.request("GET", survey.issuer_replies[-1].url, ORIGIN)
    require(allows_origin(metadata), f"a page cannot read {metadata.url}")
    token = await remote.request("POST", survey.endpoint("token_endpoint"), ORIGIN, form={})
    skip_unless("error" in token.json, "the token endpoint")
    require(allows_origin(token), f"a page cannot read {token.url}")


@CHECKS.add(
    "MUST",
    "RFC 8252 §7.3",
    "Exempt the authorization and registration endpoints from the firewall's rule against loopback URLs in requests. "
    "In AWS WAF, those rules are EC2MetaDataSSRF and GenericRFI.",
)
async def loopback_redirects(survey: Survey) -> None:
    """The client is unknown, so the server refuses all three requests alike. Any difference comes from a firewall."""
    baseline = await send_authorization_request(survey, "authsrv-check", "https://client.invalid/callback")
    skip_unless(
        baseline.status and baseline.status not in (403, 404, 406, 429),
        f"an authorization endpoint that answers: {baseline}",
    )
    for uri in (REDIRECT_URI.format(":8765"), "http://localhost:8765/callback"):
        reply = await send_authorization_request(survey, "authsrv-check", uri)
        require(
            reply.status not in (0, 403, 406),
            f"{uri} gets {reply.status or 'no answer'}, and an https one {baseline.status}",
        )


@CHECKS.add("SHOULD", "RFC 7519 §4.1.4", "Run NTP on both servers, and on this machine.")
def clock_skew(survey: Survey) -> None:
    skip_unless(survey.initial_reply.status, "an answer")
    skews = {}
    for reply in (survey.initial_reply, *survey.issuer_replies[-1:]):
        with suppress(KeyError, ValueError, OverflowError):
            age = float(reply.headers.get("age", 0))  # A cached response keeps its original Date.
            skews[reply.url] = parsedate_to_datetime(reply.headers["date"]).timestamp() + age - reply.at
    if not skews:
        raise DoesNotApplyError("neither server sends a Date")
    for url, skew in skews.items():
        direction = "ahead" if skew > 0 else "behind"
        require(abs(skew) <= jwt.LEEWAY, f"the clock behind {url} is {abs(skew):.0f} s {direction}")
