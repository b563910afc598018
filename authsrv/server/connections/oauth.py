"""authsrv as the OAuth client of a service."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from authsrv.outbound import oauth_client
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.oauth_client import Registration, RemoteServer, TokenRefusal
from authsrv.protocol import jsontext, text, urls
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.code_flow import CodeFlow
from authsrv.protocol.oauth.params import Params
from authsrv.server.connections import registration
from authsrv.server.connections.discovery import Discovery
from authsrv.server.connections.presets import PRESETS
from authsrv.server.connections.registration import redirect_uri
from authsrv.server.connections.vault import Credential
from authsrv.server.core.db.models import Service
from authsrv.server.core.instance import Instance
from authsrv.server.core.redirect_state import RequestSecrets

_GOOGLE = "accounts.google.com"
# The errors by which a service says that a refresh token will never work again.
_GRANT_ENDED_ERRORS = (
    "invalid_grant",  # RFC 6749 §5.2
    "bad_refresh_token",  # GitHub
    "interaction_required",  # Microsoft
    "invalid_refresh_token",  # Slack
    "token_revoked",  # Slack
)


@dataclass(frozen=True)
class _AuthorizationServer:
    """What we need to talk to one service's authorization server."""

    remote: RemoteServer
    registration: Registration
    metadata: dict[str, Any]
    refresh_scopes: Sequence[str]
    """It issues no refresh token without them."""
    resource: dict[str, str]
    """The `resource` parameter (RFC 8707), for a service that is an MCP server. Otherwise it is empty."""


def remote_server(service: Service) -> RemoteServer:
    is_private = Discovery.of(service).is_private if service.mcp else service.allow_private
    return RemoteServer(service.label, "service", is_private)


def secret_place(service: Service) -> str:
    """Return the context that binds an encrypted client secret to its service."""
    return f"service {service.id}"


async def _discover(instance: Instance, remote: RemoteServer, issuer: str) -> dict[str, Any]:
    """Fetch the issuer's OpenID Connect metadata, or its RFC 8414 metadata if the first is missing or unusable."""
    required = ("authorization_endpoint", "token_endpoint")
    issuer_url = urls.parse(issuer)
    try:
        return await instance.oauth_client.metadata(remote, issuer, *required)
    except Refusal as refusal:
        if refusal.status == 503:  # The server is unreachable, so another path would not help.
            raise
    url = issuer_url.origin + urls.well_known(issuer_url, "oauth-authorization-server")
    return await instance.oauth_client.metadata(remote, issuer, *required, url=url)


async def _authorization_server(instance: Instance, service: Service) -> _AuthorizationServer:
    """Describe the service's authorization server. Configured endpoints take precedence over discovered ones."""
    if service.mcp:
        return _authorization_server_of_mcp(instance, service)
    remote = remote_server(service)
    discovered = {} if service.token_url else await _discover(instance, remote, service.issuer)
    endpoints = {
        "authorization_endpoint": service.authorize_url,
        "token_endpoint": service.token_url,
        "revocation_endpoint": service.revoke_url,
    }
    configured = {name: url for name, url in endpoints.items() if url}
    credentials = _given_credentials(instance, service, discovered)
    return _AuthorizationServer(
        remote, credentials, discovered | configured, PRESETS[service.preset].refresh_scopes, {}
    )


def _authorization_server_of_mcp(instance: Instance, service: Service) -> _AuthorizationServer:
    """From what is stored. `upkeep` keeps that current."""
    discovery = Discovery.of(service)
    metadata: dict[str, Any] = discovery.endpoints | {
        "issuer": discovery.issuer,
        "authorization_response_iss_parameter_supported": discovery.sends_iss,
        "token_endpoint_auth_methods_supported": discovery.auth_methods or None,
    }
    if service.client_id:
        credentials = _given_credentials(instance, service, metadata)
    elif registered := registration.read(instance, service):
        credentials = registered.credentials
    else:
        credentials = Registration(registration.document_url(instance.settings.issuer, service.name), None, False)
    resource = {"resource": discovery.resource}
    return _AuthorizationServer(remote_server(service), credentials, metadata, discovery.refresh_scopes, resource)


def _given_credentials(instance: Instance, service: Service, metadata: dict[str, Any]) -> Registration:
    client_secret = None
    if service.secret_encrypted:
        client_secret = instance.keys.decrypt(service.secret_encrypted, secret_place(service)).decode()
    credentials = Registration.at(metadata, service.client_id, client_secret)
    if service.secret_in_body or service.preset != "oauth":
        return replace(credentials, by_basic=False, in_json=PRESETS[service.preset].takes_json)
    return credentials


async def authorization_url(instance: Instance, service: Service, ticket: RequestSecrets, scopes: Sequence[str]) -> str:
    """Return the URL at the service where the user approves the connection."""
    server = await _authorization_server(instance, service)
    endpoint = server.metadata["authorization_endpoint"]
    params = service.params | server.resource
    if urls.parse(endpoint).host == _GOOGLE and "access_type=" not in endpoint:
        # Google gives a refresh token only for offline access, and only when it shows its consent page.
        params = {"access_type": "offline", "prompt": "consent"} | params
    unique_scopes = dict.fromkeys([*scopes, *server.refresh_scopes])
    if scope := PRESETS[service.preset].scope_separator.join(unique_scopes):
        params["scope"] = scope
    # OpenID Connect Core §11: a request for offline access must prompt for consent.
    # Microsoft does not need that, and would then refuse users whose admin has consented for them.
    is_microsoft = service.preset == "microsoft" or urls.parse(endpoint).host.startswith("login.microsoftonline.")
    is_offline = "offline_access" in (unique_scopes if service.mcp else scopes)
    if is_offline and "prompt=" not in endpoint and not is_microsoft:
        params.setdefault("prompt", "consent")
    return _code_flow(instance, service, server, ticket).authorization_url(endpoint, params)


def _code_flow(instance: Instance, service: Service, server: _AuthorizationServer, ticket: RequestSecrets) -> CodeFlow:
    return ticket.code_flow(server.registration.client_id, redirect_uri(instance.settings.issuer, service.name))


async def _request_token(instance: Instance, server: _AuthorizationServer, **form: str) -> Credential:
    endpoint = server.metadata["token_endpoint"]
    reply = await instance.oauth_client.token(server.remote, endpoint, server.registration, **form, **server.resource)
    access_token = oauth_client.access_token(server.remote, reply)
    refresh_token = reply.get("refresh_token")
    if not isinstance(refresh_token, str) or not refresh_token or not refresh_token.isprintable():
        # RFC 6749 §6: if the service issues no new refresh token, the one that we sent stays in use.
        refresh_token = form.get("refresh_token", "")
    return Credential(access_token, refresh_token, _parse_expires_in(reply.get("expires_in")), _parse_scope(reply))


def _parse_scope(reply: dict[str, Any]) -> list[str] | None:
    """RFC 6749 §5.1. GitHub and Slack put commas between scopes. GitHub's apps report an empty string."""
    scope = reply.get("scope")
    if not isinstance(scope, str) or not scope.strip():
        return None
    return text.clean(scope, 8000).replace(",", " ").split()


def _parse_expires_in(value: object) -> int | None:
    """Return the whole seconds in a number or a numeric string. Return None for zero and for anything else."""
    digits = str(value).partition(".")[0]
    if not digits.isascii() or not digits.isdigit() or len(digits) >= 12:
        return None
    return int(digits) or None


async def redeem(instance: Instance, service: Service, ticket: RequestSecrets, callback: Params) -> Credential:
    """Check the parameters that the service sent to our redirect URI, and exchange the code for a credential."""
    server = await _authorization_server(instance, service)
    issuer = server.metadata.get("issuer", service.issuer)
    if service.mcp:
        issuer = Discovery.of(service).issuer_to_expect(callback.get("iss"))
    if issuer:  # A service that is given by its endpoints has none.
        server.remote.check_iss(callback.get("iss"), issuer, server.metadata)
    if not callback.get("code"):
        raise Refusal(
            "access_denied",
            f"{service.label} did not connect your account. Try again, or ask your admin.",
            reason="service refused",
            remedy="Unless the user cancelled, check the scopes, and that they may use the app there.",
            detail=f"{callback.get('error')}: {callback.get('error_description') or ''}",
            status=403,
        )
    form = _code_flow(instance, service, server, ticket).token_request(callback)
    return await _request_token(instance, server, **form)


async def refresh(instance: Instance, service: Service, old: Credential) -> Credential | None:
    """Return a new credential, or None if the service says that the grant has ended. Raise any other failure."""
    server = await _authorization_server(instance, service)
    try:
        return await _request_token(instance, server, grant_type="refresh_token", refresh_token=old.refresh_token)
    except TokenRefusal as refusal:
        if _has_ended_the_grant(refusal):
            return None
        raise


def may_have_ended_the_grant(refusal: Refusal) -> bool:
    """Some services answer a dead refresh token with `invalid_request`, or with an error of their own."""
    if not isinstance(refusal, TokenRefusal) or refusal.remote_status != 400:
        return False
    return refusal.remote_error not in ("invalid_client", "unauthorized_client")  # These are about us, not the user.


def _has_ended_the_grant(refusal: TokenRefusal) -> bool:
    # Atlassian uses this error for a dead token, while to others it means that the app is set up wrongly.
    if refusal.remote_error == "unauthorized_client":
        return "refresh_token is invalid" in refusal.remote_description
    return refusal.remote_error in _GRANT_ENDED_ERRORS


async def revoke_all(instance: Instance, service: Service, credentials: Sequence[Credential | None]) -> bool:
    """Return True only if the service confirms each revocation. None stands for a credential that was not kept."""
    # A service may issue the same token again, and would refuse to revoke it twice.
    distinct = {one.refresh_token or one.value: one for one in credentials if one}
    confirmed = await asyncio.gather(*(_revoke(instance, service, one) for one in distinct.values()))
    return all(confirmed) and None not in credentials


async def _revoke(instance: Instance, service: Service, credential: Credential) -> bool:
    """Ask the service to revoke the credential (RFC 7009). Return True only if the service confirms it."""
    if service.api_key:
        return False
    try:
        server = await _authorization_server(instance, service)
        url = server.metadata.get("revocation_endpoint")
        if not isinstance(url, str):
            return False
        if service.preset == "github":
            answer = await _revoke_at_github(instance, server, url, credential)
        else:
            headers, body = server.registration.sign({"token": credential.refresh_token or credential.value})
            answer = await instance.oauth_client.ask(server.remote, url, headers, body)
    except Refusal:
        return False
    return answer.status in (200, 204) and b'"error"' not in answer.body  # Slack refuses with status 200.


async def _revoke_at_github(
    instance: Instance, server: _AuthorizationServer, url_template: str, credential: Credential
) -> FetchedReply:
    """Revoke through GitHub's own API, which takes a DELETE with Basic authentication and a JSON body."""
    url = url_template.replace("{client_id}", quote(server.registration.client_id, safe=""))
    headers, _ = replace(server.registration, by_basic=True).sign({})
    headers["content-type"] = "application/json"
    body = jsontext.dumps({"access_token": credential.value})
    return await instance.oauth_client.ask(server.remote, url, headers, body, "DELETE")
