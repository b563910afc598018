"""Following discovery as clients do. This only gathers the servers' replies, for `check` or a service to judge."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from authsrv.outbound import late_challenge
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.late_challenge import LateProbes, Probe
from authsrv.outbound.remote import Remote
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import challenges
from authsrv.protocol.oauth.challenges import Challenge

INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "authsrv", "version": "1"}},
}
ACCEPT = late_challenge.ACCEPT
_TOKEN_SCHEMES = ("bearer", "dpop")


@dataclass
class Survey:
    """What discovery found. The fields of any step that was not reached are empty."""

    url: str
    remote: Remote
    """Sends requests to the MCP server, and to the URLs that it gives."""
    initial_reply: FetchedReply
    """The MCP server's reply to an `initialize` request with no token."""
    late: LateProbes = field(default_factory=LateProbes)
    """What else was sent, if `initialize` needed no token."""
    resource_replies: list[FetchedReply] = field(default_factory=list)
    """A reply for each URL at which we looked for the resource's metadata. If it was found, it is in the last."""
    resource_metadata: dict[str, Any] = field(default_factory=dict)
    issuer: str = ""
    """The first authorization server in the resource's metadata."""
    issuer_replies: list[FetchedReply] = field(default_factory=list)
    """A reply for each URL at which we looked for the authorization server's metadata."""
    server_metadata: dict[str, Any] = field(default_factory=dict)
    issuer_remote: Remote | None = None
    """Sends requests to the URLs that the authorization server gives."""

    @property
    def refused(self) -> Probe | None:
        """The request that got a 401 for having no token."""
        last = self.late.sent[-1] if self.late.sent else Probe(INITIALIZE, self.initial_reply)
        return last if last.reply.status == 401 else None

    async def send_again(self, message: object, headers: Mapping[str, str]) -> FetchedReply:
        """Repeat a request with other headers, in a new session if the server wants one."""
        reply = await self.remote.request("POST", self.url, headers, json=message)
        if reply.status not in (400, 404) or "mcp-session-id" not in self.initial_reply.headers:
            return reply
        initialized = await self.remote.request("POST", self.url, ACCEPT, json=INITIALIZE)
        async with late_challenge.session_of(self.remote, initialized, headers) as in_session:
            return await self.remote.request("POST", self.url, in_session, json=message)

    @property
    def connects_anonymously(self) -> bool:
        return self.initial_reply.status == 200

    @property
    def challenges(self) -> list[Challenge]:
        return challenges.parse(self.refused.reply.headers.get("www-authenticate", "")) if self.refused else []

    @property
    def challenge(self) -> dict[str, str]:
        """The parameters of the first Bearer or DPoP challenge."""
        for challenge in self.challenges:
            if challenge.scheme in _TOKEN_SCHEMES:
                return challenge.params
        return {}

    @property
    def has_challenge(self) -> bool:
        return any(challenge.scheme in _TOKEN_SCHEMES for challenge in self.challenges)

    @property
    def advertises_iss(self) -> bool:
        return self.server_metadata.get("authorization_response_iss_parameter_supported") is True

    def endpoint(self, name: str) -> str:
        """Return a URL from the authorization server's metadata, or "" if it has none by that name."""
        value = self.server_metadata.get(name)
        return value if isinstance(value, str) else ""

    def listed(self, name: str) -> list[str]:
        """Return a list of strings from the authorization server's metadata."""
        return strings(self.server_metadata.get(name))


def strings(value: object) -> list[str]:
    """Return the strings in an untrusted JSON value that should be a list of them."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, str)]


def resource_named_in(metadata: dict[str, Any]) -> str | None:
    """The `resource` of a resource's metadata. Some servers put it in a list, and some leave it out."""
    named = metadata.get("resource")
    if isinstance(named, list) and len(named) == 1:
        [named] = named
    return str(named) if named else None


def parse_target(typed: str) -> str:
    """Validate an MCP server's URL as someone typed it, and add the scheme if it is missing."""
    url = typed.strip()
    if "://" not in url:
        scheme = "http" if url.startswith(("localhost", "127.", "[::1]")) else "https"
        url = f"{scheme}://{url}"
    try:
        urls.parse(url)
    except InputError as error:
        raise InputError(f"the MCP server's URL cannot be used: {error}") from None
    return url


def resource_metadata_urls(url: str) -> list[str]:
    """Return the URLs at which clients look for a resource's metadata, in order."""
    parsed = urls.parse(url)
    with_path = parsed.origin + urls.well_known(parsed, "oauth-protected-resource")
    at_root = f"{parsed.origin}/.well-known/oauth-protected-resource"
    return list(dict.fromkeys((with_path, at_root)))


def server_metadata_urls(issuer: str) -> list[str]:
    """Return the URLs at which clients look for an authorization server's metadata, in order."""
    try:
        parsed = urls.parse(issuer)
    except InputError:
        return [issuer]
    candidates = [
        parsed.origin + urls.well_known(parsed, "oauth-authorization-server"),
        parsed.origin + urls.well_known(parsed, "openid-configuration"),
        f"{issuer.rstrip('/')}/.well-known/openid-configuration",
    ]
    return list(dict.fromkeys(candidates))


async def first_document(remote: Remote, candidates: list[str]) -> tuple[list[FetchedReply], dict[str, Any]]:
    """Try each URL until one serves a JSON object. Return every reply, and that object or else an empty one."""
    replies = []
    for url in dict.fromkeys(candidates):
        reply = await remote.request("GET", url)
        replies.append(reply)
        if reply.status == 200 and reply.json:
            return replies, reply.json
    return replies, {}


def describe_failures(replies: list[FetchedReply]) -> str:
    """Say what each URL answered when `first_document` found nothing."""
    return "; ".join(f"{reply}, not with a JSON object" if reply.status == 200 else str(reply) for reply in replies)


async def survey(remote: Remote, url: str, *, may_call_tools: bool = False) -> Survey:
    """Go from the MCP server's 401 to its metadata, and from there to the authorization server's."""
    result = await survey_resource(remote, url, may_call_tools=may_call_tools)
    if result.issuer:
        await survey_issuer(result)
    return result


async def survey_resource(remote: Remote, url: str, *, may_call_tools: bool = False) -> Survey:
    """The first half of `survey`. It sends nothing to the authorization server."""
    reply = await remote.request("POST", url, ACCEPT, json=INITIALIZE)
    result = Survey(url, remote, reply)
    if not reply.status:
        return result
    if reply.status in (200, 400, 404):  # A server that speaks only MCP 2026-07-28 has no `initialize`.
        result.late = await late_challenge.probe(remote, reply, may_call_tools=may_call_tools)

    candidates = resource_metadata_urls(url)
    if "resource_metadata" in result.challenge:
        candidates.insert(0, result.challenge["resource_metadata"])
    result.resource_replies, result.resource_metadata = await first_document(remote, candidates)

    if issuers := strings(result.resource_metadata.get("authorization_servers")):
        result.issuer = issuers[0]
    return result


async def survey_issuer(result: Survey) -> None:
    """The second half: fill in what is found at `result.issuer`."""
    metadata_remote = await result.remote.for_urls_from(result.resource_replies[-1].url)
    candidates = server_metadata_urls(result.issuer)
    result.issuer_replies, result.server_metadata = await first_document(metadata_remote, candidates)
    result.issuer_remote = await metadata_remote.for_urls_from(result.issuer)
