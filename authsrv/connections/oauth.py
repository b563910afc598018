"""authsrv as the OAuth client of a service."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from authsrv.connections.presets import PRESETS
from authsrv.connections.vault import Credential
from authsrv.core.db.models import Service
from authsrv.core.instance import Instance
from authsrv.core.outbound import oauth_client
from authsrv.core.outbound.oauth_client import Registration, RemoteServer, TokenRefusal
from authsrv.core.redirect_state import Ticket
from authsrv.protocol import jsontext, redirects, urls
from authsrv.protocol.errors import Refusal
from authsrv.protocol.params import Params

# The standard's word for a grant that has ended, then GitHub's, Microsoft's and Slack's.
_ENDED = ("invalid_grant", "bad_refresh_token", "interaction_required", "invalid_refresh_token", "token_revoked")


@dataclass(frozen=True)
class _Server:
    site: RemoteServer
    us: Registration
    metadata: dict[str, Any]


def redirect_uri(issuer: str, name: str) -> str:
    """One for each service, so that no service's answer can pass for another's (RFC 9700 §4.4.2.2)."""
    return f"{issuer}/services/{name}/callback"


def site_of(service: Service) -> RemoteServer:
    return RemoteServer(service.label, "service", service.allow_private)


def secret_place(service: Service) -> str:
    return f"service {service.id}"


async def _discover(instance: Instance, site: RemoteServer, issuer: str) -> dict[str, Any]:
    needed, parsed = ("authorization_endpoint", "token_endpoint"), urls.parse(issuer)
    try:
        return await instance.oauth_client.metadata(site, issuer, *needed)
    except Refusal as refusal:
        if refusal.status == 503:
            raise
    url = parsed.origin + urls.well_known(parsed, "oauth-authorization-server")
    return await instance.oauth_client.metadata(site, issuer, *needed, url=url)


async def _server(instance: Instance, service: Service) -> _Server:
    site, stored = site_of(service), service.secret_encrypted
    metadata = {} if service.token_url else await _discover(instance, site, service.issuer)
    given = {
        "authorization_endpoint": service.authorize_url,
        "token_endpoint": service.token_url,
        "revocation_endpoint": service.revoke_url,
    }
    us = Registration.at(
        metadata, service.client_id, stored and instance.keys.decrypt(stored, secret_place(service)).decode()
    )
    if service.secret_in_body or service.preset != "oauth":
        us = replace(us, by_basic=False, in_json=PRESETS[service.preset].takes_json)
    return _Server(site, us, metadata | {name: url for name, url in given.items() if url})


async def authorization_url(instance: Instance, service: Service, ticket: Ticket, scopes: Sequence[str]) -> str:
    server, preset = await _server(instance, service), PRESETS[service.preset]
    url, scope = (
        server.metadata["authorization_endpoint"],
        preset.separator.join(dict.fromkeys([*scopes, *preset.always])),
    )
    params = {"response_type": "code", "client_id": service.client_id, "state": ticket.state} | ticket.pkce
    params |= {"redirect_uri": redirect_uri(instance.settings.issuer, service.name)} | (
        {"scope": scope} if scope else {}
    )
    if "offline_access" in scopes and "prompt=" not in url:  # OpenID Connect Core §11
        params["prompt"] = "consent"
    return redirects.with_params(url, params)


async def _get(instance: Instance, server: _Server, **form: str) -> Credential:
    reply = await instance.oauth_client.token(server.site, server.metadata["token_endpoint"], server.us, **form)
    lasts, refresh_token = str(reply.get("expires_in")).partition(".")[0], reply.get("refresh_token")
    return Credential(
        oauth_client.access_token(server.site, reply),
        refresh_token if isinstance(refresh_token, str) and refresh_token else form.get("refresh_token", ""),
        int(lasts) or None if lasts.isascii() and lasts.isdigit() and len(lasts) < 12 else None,
    )


async def redeem(instance: Instance, service: Service, ticket: Ticket, returned: Params) -> Credential:
    server, named = await _server(instance, service), returned.get("iss")
    promised = server.metadata.get("authorization_response_iss_parameter_supported") is True
    if service.issuer and named != service.issuer and (named or promised):  # RFC 9207 §2.4
        raise server.site.wrong("its answer names another issuer", sent=named or "", expected=service.issuer)
    if not returned.get("code"):
        raise Refusal(
            "access_denied",
            f"{service.label} did not connect your account. Open the link again to retry, or ask your admin.",
            reason="service refused",
            remedy="Unless the user cancelled, check the scopes, and that they may use the app there.",
            detail=f"{returned.get('error')}: {returned.get('error_description') or ''}",
            status=403,
        )
    form = {"code": returned.require("code"), "redirect_uri": redirect_uri(instance.settings.issuer, service.name)}
    return await _get(instance, server, grant_type="authorization_code", code_verifier=ticket.verifier, **form)


async def refresh(instance: Instance, service: Service, old: Credential) -> Credential | None:
    """Nothing if the service says that the connection has ended. Any other failure is raised."""
    server = await _server(instance, service)
    try:
        return await _get(instance, server, grant_type="refresh_token", refresh_token=old.refresh_token)
    except TokenRefusal as refusal:
        if refusal.upstream_error in _ENDED:
            return None
        raise


async def revoke(instance: Instance, service: Service, credential: Credential) -> bool:
    """True only if the service says that it did."""
    if service.api_key:
        return False
    try:
        server = await _server(instance, service)
        url, us = server.metadata.get("revocation_endpoint"), server.us
        if not isinstance(url, str):
            return False
        if service.preset == "github":
            headers = replace(us, by_basic=True).sign({})[0] | {"content-type": "application/json"}
            url, body = url.replace("{client_id}", quote(us.client_id, safe="")), {"access_token": credential.value}
            answer = await instance.oauth_client.ask(server.site, url, headers, jsontext.dumps(body), "DELETE")
        else:
            answer = await instance.oauth_client.ask(
                server.site, url, *us.sign({"token": credential.refresh_token or credential.value})
            )
    except Refusal:
        return False
    return answer.status in (200, 204) and b'"error"' not in answer.body  # Slack refuses with status 200.
