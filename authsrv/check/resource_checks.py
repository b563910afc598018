"""Checks of the MCP server that need no sign-in and change nothing."""

from typing import NoReturn
from urllib.parse import urlencode

from authsrv.check.results import BlockedError, Checks, DoesNotApplyError, FailedError, require, skip_unless
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.late_challenge import Probe
from authsrv.outbound.survey import (
    ACCEPT,
    INITIALIZE,
    Survey,
    describe_failures,
    first_document,
    resource_metadata_urls,
    strings,
)
from authsrv.protocol import jsontext, secret, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.oauth import jwt
from authsrv.protocol.urls import covers

CHECKS = Checks()
ORIGIN = {"origin": "http://localhost:6274"}  # The MCP Inspector runs at this origin.
_TRANSPORT = "MCP, Streamable HTTP"


def is_tls_failure(reply: FetchedReply) -> bool:
    return "[SSL" in reply.failure


def is_secure(url: str, *, allow_loopback: bool) -> bool:
    """Tell whether a URL uses https. A loopback URL, whatever its scheme, passes only with `allow_loopback`."""
    try:
        parsed = urls.parse(url)
    except InputError:
        return False
    return allow_loopback if parsed.is_loopback else parsed.scheme == "https"


def allows_origin(reply: FetchedReply) -> bool:
    return reply.headers.get("access-control-allow-origin") in ("*", ORIGIN["origin"])


def _endpoint_answers(survey: Survey) -> bool:
    return 0 < survey.initial_reply.status < 500 and survey.initial_reply.status not in (404, 405)


@CHECKS.add(
    "MUST",
    _TRANSPORT,
    "Check the URL and its path, often /mcp; that the server runs; and that the reverse proxy routes POST to it.",
)
async def reachable(survey: Survey) -> None:
    skip_unless(not is_tls_failure(survey.initial_reply), "a TLS connection")
    require(_endpoint_answers(survey), survey.initial_reply)
    if survey.refused:
        # Without a token, only authsrv's proxy tells of the server behind it.
        query = urlencode({"resource": survey.resource_metadata.get("resource", survey.url)})
        readiness = await survey.remote.request("GET", f"{urls.parse(survey.url).origin}/readyz?{query}")
        require(
            readiness.json.get("upstream_listens") is not False,
            "the proxy answers, but cannot connect to its upstream",
            "Start the MCP server behind the proxy, or correct its URL. The proxy's log has the error.",
        )


@CHECKS.add(
    "MUST",
    "MCP, Authorization; OAuth 2.1 §1.5",
    "Serve https with a certificate for this name, and send its whole chain. To check a server that has a private CA, "
    "set AUTHSRV_FETCH_CA_FILE.",
)
def tls(survey: Survey) -> None:
    for reply in (survey.initial_reply, *survey.resource_replies, *survey.issuer_replies):
        require(not is_tls_failure(reply), reply, reply.remedy)
    require(is_secure(survey.url, allow_loopback=True), f"{survey.url} is plain http, off loopback")
    skip_unless(survey.initial_reply.status, "an answer")


@CHECKS.add(
    "MUST",
    _TRANSPORT,
    "Answer at this very path, with or without a trailing slash, or give clients the URL that it redirects to. Clients "
    "drop the token or the body when they are redirected.",
)
def no_redirect(survey: Survey) -> None:
    skip_unless(_endpoint_answers(survey), "an answer")
    require(not survey.initial_reply.is_redirect, survey.initial_reply)


REMEDY_FOR_421 = (
    "Let the MCP app take its public name as Host. With the Python SDK, pass transport_security= with allowed_hosts, "
    "or behind authsrv's guard, TransportSecuritySettings(enable_dns_rebinding_protection=False)."
)


@CHECKS.add("MUST", "RFC 9110 §15.5.20", REMEDY_FOR_421)
def host_accepted(survey: Survey) -> str:
    skip_unless(_endpoint_answers(survey), "an answer")
    require(survey.initial_reply.status != 421, survey.initial_reply)
    return "up to the 401; token-accepted tests the app behind it" if survey.initial_reply.status == 401 else ""


@CHECKS.add(
    "MUST",
    "MCP, Authorization",
    "Answer 401 to a request that has no token, since only that starts a sign-in. Mount authsrv's guard or its proxy. "
    "A 403 here is often a firewall's or a bot filter's. If only some tools need a token, say so in securitySchemes.",
)
async def token_required(survey: Survey) -> str:
    reply = survey.initial_reply
    skip_unless(_endpoint_answers(survey) and not reply.is_redirect and reply.status != 421, "the MCP app's answer")
    if survey.refused is None:
        require(survey.connects_anonymously, reply)
        await _judge_without_401(survey)
    elif survey.late.sent:
        return f"a client can connect without one, and is asked at {survey.refused.message['method']}"
    return ""


async def _judge_without_401(survey: Survey) -> NoReturn:
    """The server may be open to all, or may ask only at tools that could not be tried safely."""
    if _has_challenge_in_tool_error(survey):
        remedy = "Answer 401 to every client but ChatGPT. No other reads a challenge in _meta."
        raise FailedError("it sends its challenge as a tool's error", remedy)
    protected = survey.late.protected_tools
    for sent in survey.late.sent:
        has_run = sent.reply.rpc_result and not sent.reply.rpc_result.get("isError")
        require(
            not has_run or sent.tool not in protected, f"{sent.tool} says that it needs a token, and ran without one"
        )
    has_untried_tools = not {sent.tool for sent in survey.late.sent}.issuperset(survey.late.listed_tools)
    may_ask_elsewhere = protected or (has_untried_tools and survey.resource_metadata)
    if may_ask_elsewhere or (await _send_made_up_token(survey, INITIALIZE)).status == 401:
        raise BlockedError("needs a call that is safe to make: it lets clients connect, and may ask at other tools")
    raise FailedError(f"{survey.initial_reply}, and nothing else that was tried needs a token")


def _has_challenge_in_tool_error(survey: Survey) -> bool:
    return any(jsonrpc.CHALLENGE_KEY in jsonrpc.object_at(sent.reply.rpc_result, "_meta") for sent in survey.late.sent)


def _require_401(survey: Survey) -> Probe:
    if survey.refused is None:
        raise BlockedError("needs a 401")
    return survey.refused


@CHECKS.add(
    "MUST",
    "RFC 6750 §3",
    "Send WWW-Authenticate: Bearer with the 401, and let it through the reverse proxy. nginx drops it under "
    "proxy_hide_header, and Amazon's gateways rename it.",
)
def challenge(survey: Survey) -> None:
    renamed = [name for name in _require_401(survey).reply.headers if name.lower().endswith("-www-authenticate")]
    problem = f"it arrives as {renamed[0]}" if renamed else "the 401 has no Bearer challenge in WWW-Authenticate"
    require(survey.has_challenge, problem)


@CHECKS.add(
    "SHOULD",
    "RFC 9728 §5.1",
    'Put resource_metadata="URL" in the challenge, with the public URL of the protected resource metadata.',
)
def challenge_names_metadata(survey: Survey) -> None:
    skip_unless(survey.has_challenge, "a challenge")
    require("resource_metadata" in survey.challenge, "the challenge has no resource_metadata")
    skip_unless(survey.resource_metadata, "the resource's metadata")
    # The challenge's URL is tried first, so a second reply means that it did not work.
    require(len(survey.resource_replies) == 1, survey.resource_replies[0])


@CHECKS.add("SHOULD", "MCP, Authorization", "Check the token before the method: some clients begin with GET or HEAD.")
async def challenge_on_every_method(survey: Survey) -> None:
    _require_401(survey)
    if survey.connects_anonymously:
        raise DoesNotApplyError("a client can connect without a token")
    for method in ("GET", "HEAD"):
        reply = await survey.remote.request(method, survey.url, ACCEPT)
        require(reply.status == 401, f"{method} {reply}")


@CHECKS.add(
    "MUST",
    "RFC 6750 §3.1",
    "Answer 401 to a token that is not valid. From authsrv's guard or proxy, a 503 means that it cannot load the "
    "issuer's keys: its log says why. It may need connect_to or ca_file.",
)
async def made_up_token(survey: Survey) -> None:
    refused = _require_401(survey)
    skip_unless(not refused.may_write, "a refused request that would change nothing if it ran")
    reply = await _send_made_up_token(survey, refused.message)
    require(400 <= reply.status < 500, reply)


async def _send_made_up_token(survey: Survey, message: object) -> FetchedReply:
    """The token looks real, so the server needs its issuer's keys to refuse it."""
    header = {"typ": jwt.ACCESS_TOKEN_TYPE, "alg": "ES256", "kid": "made-up"}
    claims = {"iss": survey.issuer, "aud": survey.url, "sub": "authsrv check", "exp": int(survey.initial_reply.at) + 60}
    token = ".".join(secret.encode(part) for part in (jsontext.dumps(header), jsontext.dumps(claims), bytes(64)))
    return await survey.send_again(message, ACCEPT | {"authorization": f"Bearer {token}"})


@CHECKS.add(
    "MUST",
    "RFC 9728 §3",
    "Serve JSON with resource and authorization_servers at /.well-known/oauth-protected-resource/PATH, with no token "
    "needed. Have the reverse proxy route that path to the MCP server.",
)
def resource_metadata(survey: Survey) -> None:
    skip_unless(survey.initial_reply.status, "an answer")
    require(survey.resource_metadata, describe_failures(survey.resource_replies))
    require(survey.issuer, "the metadata lists no authorization_servers")


@CHECKS.add(
    "SHOULD",
    "RFC 9728 §3.1",
    "Have the reverse proxy route /.well-known/oauth-protected-resource/PATH to the MCP server too. Some clients go "
    "straight there.",
)
async def resource_well_known(survey: Survey) -> None:
    skip_unless(survey.resource_metadata, "the resource's metadata")
    replies, document = await first_document(survey.remote, resource_metadata_urls(survey.url))
    require(document, describe_failures(replies))
    require(
        document.get("resource") == survey.resource_metadata.get("resource"),
        f"{replies[-1].url} is about another resource",
    )


@CHECKS.add(
    "MUST",
    "RFC 9728 §3.3",
    "Give clients the URL that the metadata names. Or, if that is the server's address behind the reverse proxy, set "
    "its resource to the public URL.",
)
def resource_spelling(survey: Survey) -> None:
    skip_unless(survey.resource_metadata, "the resource's metadata")
    declared = survey.resource_metadata.get("resource")
    require(declared is not None, "the metadata has no resource")
    require(isinstance(declared, str), "the metadata's resource is not a string")
    require(covers(str(declared), survey.url), f"the metadata says {declared}, and the server is at {survey.url}")


@CHECKS.add("SHOULD", "RFC 9728 §3.3", "Give the MCP server's whole URL as its resource, path and all.")
def resource_exact(survey: Survey) -> None:
    declared = str(survey.resource_metadata.get("resource"))
    skip_unless(covers(declared, survey.url), "metadata for this resource")
    require(covers(survey.url, declared), f"the metadata says only {declared}")


@CHECKS.add(
    "SHOULD",
    "MCP, Authorization",
    "Take offline_access out of the challenge and the resource's scopes_supported. Clients add it themselves.",
)
def resource_scopes(survey: Survey) -> None:
    skip_unless(survey.resource_metadata, "the resource's metadata")
    listed = strings(survey.resource_metadata.get("scopes_supported")) + survey.challenge.get("scope", "").split()
    require("offline_access" not in listed, "the MCP server asks for offline_access")


@CHECKS.add(
    "SHOULD",
    "Fetch Standard, CORS",
    "For clients that run in a browser: answer OPTIONS with no token, allow the Authorization header, expose "
    "WWW-Authenticate on the 401, and let any origin read the metadata.",
)
async def resource_cors(survey: Survey) -> None:
    refused_message = _require_401(survey).message
    skip_unless(survey.resource_metadata, "the resource's metadata")
    preflight_headers = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization, content-type",
    }
    preflight = await survey.remote.request("OPTIONS", survey.url, ORIGIN | preflight_headers)
    require(200 <= preflight.status < 300 and allows_origin(preflight), f"no preflight is allowed: {preflight}")
    require(
        "authorization" in preflight.header_values("access-control-allow-headers"),
        "Authorization is not allowed by name",
    )
    refusal = await survey.send_again(refused_message, ORIGIN | ACCEPT)
    exposed = {"www-authenticate", "*"} & set(refusal.header_values("access-control-expose-headers"))
    require(allows_origin(refusal) and exposed, "a page cannot read the 401's WWW-Authenticate")
    metadata = await survey.remote.request("GET", survey.resource_replies[-1].url, ORIGIN)
    require(allows_origin(metadata), f"a page cannot read {metadata.url}")
