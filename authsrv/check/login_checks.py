"""Checks that sign in. They run in order, since each uses the tokens that earlier ones obtained."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from authsrv import clock
from authsrv.check.login import Login, Say, is_safe_token
from authsrv.check.resource_checks import REMEDY_FOR_421
from authsrv.check.results import BlockedError, Checks, DoesNotApplyError, FailedError, require, skip_unless
from authsrv.check.server_checks import send_authorization_request
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.survey import ACCEPT, INITIALIZE, Survey
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types, jwt
from authsrv.protocol.urls import covers

CHECKS = Checks()
REVOCATION_TIMEOUT = 5.0
START_TIMEOUT = 40.0
"""A proxy may have to start the server first. Ours explains a start that fails after 30 seconds at most."""


@dataclass
class LoginContext:
    """What the checks in this module share: the client, its tokens, and what has worked so far."""

    survey: Survey
    client_id: str
    scopes: Sequence[str]
    say: Say
    login: Login | None = None
    tokens: dict[str, Any] = field(default_factory=dict)
    first_refresh_token: str | None = None
    refreshed: bool = False
    accepted: bool = False
    revoked_at: float | None = None
    sessions: list[str] = field(default_factory=list)

    @property
    def signed_in(self) -> Login:
        if self.login is None or not self.tokens:
            raise BlockedError("needs a sign-in")
        return self.login

    def headers(self, token: str = "") -> dict[str, str]:
        return ACCEPT | {"authorization": f"Bearer {token or self.tokens['access_token']}"}

    async def initialize(self, token: str = "") -> FetchedReply:
        """Send MCP's `initialize` request, and remember any session that it opens."""
        remote = self.survey.remote
        reply = await remote.request(
            "POST", self.survey.url, self.headers(token), json=INITIALIZE, seconds=START_TIMEOUT
        )
        session_id = reply.headers.get("mcp-session-id", "")
        if is_safe_token(session_id):
            self.sessions.append(session_id)
        return reply

    async def try_token(self, token: str = "") -> FetchedReply:
        """Send a request that needs a token. Some servers do not look at one in `initialize`."""
        if not self.survey.connects_anonymously:
            return await self.initialize(token)
        if self.survey.refused is None or self.survey.refused.may_write:
            raise BlockedError("needs a request that is refused without a token, and changes nothing with one")
        return await self.survey.send_again(self.survey.refused.message, self.headers(token))

    async def refresh(self) -> FetchedReply:
        reply = await self.signed_in.post(
            "token_endpoint",
            grant_type=grant_types.REFRESH,
            refresh_token=str(self.tokens["refresh_token"]),
            resource=self.signed_in.resource,
        )
        if reply.status == 200 and is_safe_token(reply.json.get("access_token")):
            self.tokens |= reply.json
        return reply

    async def end_sessions(self) -> None:
        while self.sessions:
            headers = self.headers() | {"mcp-session-id": self.sessions.pop()}
            await self.survey.remote.request("DELETE", self.survey.url, headers)

    async def revoke(self) -> list[FetchedReply]:
        """End the MCP sessions, then revoke each token. Return the revocation endpoint's replies."""
        await self.end_sessions()
        replies = []
        for kind in ("refresh_token", "access_token"):
            if kind in self.tokens:
                token = str(self.tokens[kind])
                replies.append(await self.signed_in.post("revocation_endpoint", token=token, token_type_hint=kind))
        return replies

    async def clean_up(self) -> list[str]:
        """Remove the sessions, tokens and client that the checks created. Return a note for each that may remain."""
        notes = []
        if self.tokens:
            if self.survey.endpoint("revocation_endpoint"):
                await self.revoke()
            else:
                await self.end_sessions()
            if not self.revoked_at:
                notes.append("The tokens of this sign-in may live until they expire.")
        if self.login and not await self.login.unregister():
            client_id = self.login.client_id
            notes.append(f"The server offers no way to remove the client {client_id}, which was registered.")
        return notes


@CHECKS.add(
    "MUST",
    "OAuth 2.1 §4.1",
    "Fix what the detail names. With authsrv, `authsrv attempt list` shows the step that was refused, and its remedy.",
)
async def sign_in(context: LoginContext) -> None:
    try:
        context.login = Login.at(context.survey, context.client_id)
    except InputError:
        raise BlockedError("needs metadata for this resource and issuer") from None
    skip_unless(context.client_id or context.survey.endpoint("registration_endpoint"), "registration, or --client-id")
    try:
        # The next check reports a missing iss. These tokens go only to the server that is being checked.
        context.tokens = await context.login.by_browser(
            "authsrv check", context.scopes, context.say, offline=True, unsafe_without_iss=True
        )
    except InputError as error:
        raise FailedError(str(error)) from None
    context.first_refresh_token = context.tokens.get("refresh_token")


@CHECKS.add(
    "MUST", "RFC 9207 §2", "Add iss to the redirect back, as the metadata promises. Clients refuse one without it."
)
def iss_returned(context: LoginContext) -> None:
    response = context.signed_in.authorization_response
    if not context.survey.advertises_iss:
        raise DoesNotApplyError("it is not advertised")
    require(response and response.get("iss"), "the redirect had no iss")


@CHECKS.add("MUST", "OAuth 2.1 §4.1.2.1", "Show an error page for a redirect_uri that the client has not registered.")
async def foreign_redirect(context: LoginContext) -> None:
    reply = await send_authorization_request(
        context.survey, context.signed_in.client_id, "https://client.invalid/callback"
    )
    skip_unless(reply.status, "an answer")
    require(not reply.headers.get("location", "").startswith("https://client.invalid"), "it redirects to any URI")


@CHECKS.add(
    "MUST",
    "RFC 8707 §2; MCP, Authorization",
    "Have the authorization server put the request's resource in the token's aud, and the MCP server insist on it.",
)
def audience(context: LoginContext) -> None:
    resource = context.signed_in.resource
    try:
        claims = jwt.parse(context.tokens["access_token"]).unverified_claims
    except InputError:
        raise DoesNotApplyError("the token is opaque") from None
    require(claims.get("aud"), "the token has no aud")
    audiences = jwt.audiences(claims)
    names_resource = any(isinstance(aud, str) and covers(aud, resource) and covers(resource, aud) for aud in audiences)
    require(names_resource, f"aud is {audiences}, not {resource}")


_REMEDIES_BY_STATUS = {
    401: "Have the reverse proxy pass Authorization on, and spell the issuer and the resource alike in both servers.",
    403: "Give the resource, at the authorization server, every scope that the MCP server demands.",
    404: "The token passed, but nothing is behind it. Check the app's path, or that of the proxy's upstream URL.",
    421: REMEDY_FOR_421,
    502: "Check that the proxy's upstream runs, that its URL is right, and that it speaks Streamable HTTP.",
}
_REMEDY_FOR_COMMAND = "With authsrv, `authsrv attempt list` and then `attempt show ID` give what a command printed."


@CHECKS.add("MUST", "MCP, Authorization", "The MCP app, or the proxy's upstream, is down or failing. See its log.")
async def token_accepted(context: LoginContext) -> None:
    skip_unless(context.tokens, "a sign-in")
    reply = await context.initialize()
    if reply.status == 200 and context.survey.connects_anonymously:
        with_token = await context.try_token()
        reply = with_token if with_token.status == 401 else reply
    context.accepted = reply.status == 200
    is_from_bridge = reply.status > 501 and "jsonrpc" in reply.json
    require(
        context.accepted, reply, _REMEDY_FOR_COMMAND if is_from_bridge else _REMEDIES_BY_STATUS.get(reply.status, "")
    )


@CHECKS.add("MUST", "RFC 9068 §4", "Verify every token's signature, or introspect it, and answer 401 if that fails.")
async def forged_token(context: LoginContext) -> None:
    skip_unless(context.accepted, "a token that is accepted")
    token = context.tokens["access_token"]
    altered_end = "".join("B" if char == "A" else "A" for char in token[-8:])
    reply = await context.try_token(token[:-8] + altered_end)
    require(reply.status == 401, f"with an altered token, {reply}")


@CHECKS.add(
    "SHOULD",
    "MCP, Streamable HTTP",
    "Turn off buffering and compression for the MCP path. In nginx: proxy_buffering off. Or have the server send "
    "X-Accel-Buffering: no.",
)
async def streams(context: LoginContext) -> None:
    """A new event stream sends no body yet, so behind a buffering proxy even its headers do not arrive."""
    skip_unless(context.accepted, "a token that is accepted")
    headers = context.headers() | {"mcp-protocol-version": "2025-11-25"}
    if context.sessions:
        headers["mcp-session-id"] = context.sessions[0]
    reply = await context.survey.remote.request("GET", context.survey.url, headers)
    require(reply.status, f"an event stream did not start: {reply}")
    if not reply.is_stream:
        raise DoesNotApplyError(f"the server opens no stream: GET {reply}")


@CHECKS.add("SHOULD", "SEP-2207", "Issue refresh tokens, and accept them. Else users sign in whenever a token expires.")
async def refresh(context: LoginContext) -> None:
    skip_unless(context.tokens, "a sign-in")
    require(context.first_refresh_token, "no refresh token was issued")
    reply = await context.refresh()
    context.refreshed = reply.status == 200 and "access_token" in reply.json
    require(context.refreshed, reply)


@CHECKS.add("MUST", "OAuth 2.1 §4.3.1", "Give a public client a new refresh token at each refresh.")
def rotation(context: LoginContext) -> None:
    skip_unless(context.refreshed, "a refresh")
    if context.signed_in.registration.get("client_secret"):
        raise DoesNotApplyError("the client was given a secret")
    require(context.tokens["refresh_token"] != context.first_refresh_token, "the refresh token stays the same")


@CHECKS.add("SHOULD", "RFC 7009 §2", "Publish a revocation_endpoint that public clients can use, and honour it.")
async def revocation(context: LoginContext) -> None:
    skip_unless(context.tokens, "a sign-in")
    require(context.survey.endpoint("revocation_endpoint"), "the metadata has no revocation_endpoint")
    began_at = clock.ticks()
    replies = await context.revoke()
    require(replies[0].status == 200, replies[0])
    if context.refreshed:
        reply = await context.refresh()
        require(reply.status != 200, "a revoked refresh token still works")
    context.revoked_at = began_at


@CHECKS.add(
    "SHOULD",
    "RFC 7009 §2.1",
    "Have the MCP server learn of revocations: by introspection, or with authsrv's guard. Else shorten tokens' life.",
)
async def revocation_delay(context: LoginContext) -> str:
    if not context.accepted or context.revoked_at is None:
        raise BlockedError("needs a token that is accepted, and then revoked")
    while (await context.try_token()).status != 401:
        waited = clock.ticks() - context.revoked_at
        require(waited < REVOCATION_TIMEOUT, f"a revoked token was not refused within {waited:.0f} s")
        await asyncio.sleep(0.25)
    return f"refused after {clock.ticks() - context.revoked_at:.1f} s"
