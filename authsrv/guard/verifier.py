"""The token check alone, for authors who prefer their SDK's own auth hooks to the guard."""

from typing import Any, Literal

from authsrv.guard import config, context
from authsrv.guard.options import TokenOptions
from authsrv.guard.tokens import TokenChecker
from authsrv.protocol.errors import InputError


class Verifier:
    """Checks signature, audience and revocation. Per-tool scopes, DPoP, seals and ending streams need a Guard."""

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
        options = TokenOptions.parse(
            issuer=issuer,
            resource=resource,
            implies=implies,
            secret=secret,
            introspect=introspect,
            on_outage=on_outage,
            connect_to=connect_to,
            ca_file=ca_file,
        )
        self.tokens = TokenChecker(options)

    async def verify_token(self, token: str) -> Any:
        """The SDK's AccessToken, or None. An outage raises, since None would make the client discard a good token."""
        try:
            verified = await self.tokens.check(token)
        except InputError:
            return None
        return context.load_sdk().access_token(verified.encoded, verified.caller)

    def auth_settings(self) -> Any:
        """For the official SDK: `MCPServer(token_verifier=verifier, auth=verifier.auth_settings())`."""
        from mcp.server.auth.settings import AuthSettings

        return AuthSettings.model_validate(
            {
                "issuer_url": self.tokens.options.issuer,
                "resource_server_url": self.tokens.options.resource,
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
        base_url = self.tokens.options.resource_url.origin
        return RemoteAuthProvider(Adapter(required_scopes=self.scopes), issuers, base_url)

    async def aclose(self) -> None:
        await self.tokens.close()
