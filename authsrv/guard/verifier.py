"""The token check alone, for authors who prefer their SDK's own auth hooks to the guard."""

import math
from contextlib import suppress
from typing import Any, Literal

from starlette.authentication import AuthenticationError

from authsrv import clock
from authsrv.guard import config, context, refusals
from authsrv.guard.issuer.client import UnreachableError
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.rule_follower import VERIFIER_STOPPED
from authsrv.guard.issuer.tokens import TokenChecker
from authsrv.guard.options import Keywords, TokenOptions
from authsrv.protocol.errors import InputError
from authsrv.single_flight import SharedTask

_ANNOUNCE_EVERY = 300


class Verifier:
    """Checks signature, audience and revocation. Per-tool scopes, DPoP, seals and ending streams need a Guard.

    It never sees a call, so it refuses every token while its resource has tool rules.
    """

    def __init__(
        self,
        *,
        issuer: str,
        resource: str,
        scopes: config.Names = (),
        implies: config.ScopeMap | None = None,
        secret: str | None = None,
        introspect: bool = False,
        on_outage: Literal["continue", "refuse"] = "continue",
        connect_to: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        self.scopes = config.scope_list("scopes", scopes)
        given = Keywords(
            issuer=issuer,
            resource=resource,
            implies=implies,
            secret=secret,
            introspect=introspect,
            on_outage=on_outage,
            connect_to=connect_to,
            ca_file=ca_file,
        )
        self.link = IssuerLink(TokenOptions.from_keywords(given), enforces_tool_rules=False)
        self._announcing = SharedTask(self._announce)
        self._announced_at = -math.inf
        self._latest_token = ""

    @property
    def tokens(self) -> TokenChecker:
        return self.link.tokens

    async def verify_token(self, token: str) -> Any:
        """The SDK's AccessToken, or None. An outage raises, since None would make the client discard a good token."""
        try:
            verified = await self.tokens.check(token)
        except InputError:
            return None
        if clock.ticks() - self._announced_at > _ANNOUNCE_EVERY:
            self._announced_at = clock.ticks()
            self._latest_token = verified.encoded
            self._announcing.start()
        if (reason := self.tokens.revocations.pause_reason) is not None:
            raise AuthenticationError(refusals.paused(reason).description)
        if self.link.tool_rules.has_rules is None:
            raise UnreachableError("authsrv has not yet said whether this resource has tool rules")
        if self.link.tool_rules.has_rules:
            raise AuthenticationError(VERIFIER_STOPPED)  # Both SDKs answer 400, with this text.
        return context.load_sdk().access_token(verified.encoded, verified.caller)

    async def _announce(self) -> None:
        """Let authsrv warn before a first rule stops this server. A caller's token stands in for the secret."""
        with suppress(UnreachableError):
            await self.link.client.upload("/verifiers", b"", bearer=self._latest_token)

    def auth_settings(self) -> Any:
        """For the official SDK: `MCPServer(token_verifier=verifier, auth=verifier.auth_settings())`."""
        from mcp.server.auth.settings import AuthSettings

        return AuthSettings.model_validate(
            {
                "issuer_url": self.link.options.issuer,
                "resource_server_url": self.link.options.resource,
                "required_scopes": self.scopes,
                "validate_token_resource": True,
            }
        )

    def fastmcp_auth(self) -> Any:
        """For FastMCP: `FastMCP(auth=verifier.fastmcp_auth())`."""
        from fastmcp.server.auth import AccessToken, RemoteAuthProvider, TokenVerifier

        verify = self.verify_token

        class Adapter(TokenVerifier):
            async def verify_token(self, token: str) -> AccessToken | None:
                sdk_token = await verify(token)
                return AccessToken(**sdk_token.model_dump()) if sdk_token else None

        # The issuer as parsed by the SDK's settings, which add no trailing slash.
        issuers = [self.auth_settings().issuer_url]
        base_url = self.link.options.resource_url.origin
        return RemoteAuthProvider(Adapter(required_scopes=self.scopes), issuers, base_url)

    async def aclose(self) -> None:
        await self._announcing.stop()
        await self.link.close()
