"""How authsrv identifies itself to an MCP server's authorization server, when an admin has given no client id.

It does so by a Client ID Metadata Document (SEP-991), or else by dynamic registration (RFC 7591).
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import parse_qs

from authsrv.outbound.fetch import FetchError
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.oauth_client import Registration
from authsrv.outbound.remote import Remote
from authsrv.protocol import secret, text
from authsrv.protocol.oauth import grant_types, redirects
from authsrv.server.connections.discovery import USER_AGENT, Discovery, ServiceUnreachableError, SetUpError
from authsrv.server.connections.leases import REGISTERING
from authsrv.server.core.db.models import Service
from authsrv.server.core.instance import Instance
from authsrv.server.core.settings import Settings

# In our order of preference. With no secret there is none to expire, as the TypeScript SDK's do after 30 days.
_AUTH_METHODS = ("none", "client_secret_post", "client_secret_basic")
_ERRORS_ABOUT_THE_CLIENT = ("invalid_client", "unauthorized_client", "invalid_redirect_uri")


@dataclass(frozen=True)
class Registered:
    client_id: str
    redirect_uri: str
    auth_method: str
    client_secret: str | None = field(repr=False)

    @property
    def credentials(self) -> Registration:
        return Registration(self.client_id, self.client_secret, by_basic=self.auth_method == "client_secret_basic")


def redirect_uri(issuer: str, name: str) -> str:
    """Return the service's redirect URI. Each has its own, to prevent mix-up attacks (RFC 9700 §4.4.2.2)."""
    return f"{issuer}/services/{name}/callback"


def document_url(issuer: str, name: str) -> str:
    return f"{issuer}/services/{name}/client.json"


def _client_metadata(settings: Settings, name: str) -> dict[str, Any]:
    return {
        "client_name": settings.brand_name or f"authsrv at {settings.issuer_url.authority}",
        "redirect_uris": [redirect_uri(settings.issuer, name)],
        "grant_types": [grant_types.CODE, grant_types.REFRESH],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    }


def document(settings: Settings, name: str) -> dict[str, Any]:
    identity = {"client_id": document_url(settings.issuer, name), "client_uri": settings.issuer}
    return identity | _client_metadata(settings, name) | {"token_endpoint_auth_methods_supported": ["none"]}


async def can_use_document(instance: Instance, discovery: Discovery) -> bool:
    """The server must be able to fetch it. One on a private network is taken to share that network with us."""
    if not discovery.takes_documents or instance.settings.issuer_url.scheme != "https":
        return False
    if discovery.is_private or "registration_endpoint" not in discovery.endpoints:
        return True
    try:
        await instance.fetcher.require_permitted(instance.settings.issuer, private=False)
    except FetchError:
        return False
    return True


def _place(service: Service) -> str:
    return f"registration {service.id}"


def read(instance: Instance, service: Service) -> Registered | None:
    if service.registration_encrypted is None:
        return None
    return Registered(**json.loads(instance.keys.decrypt(service.registration_encrypted, _place(service))))


def store(instance: Instance, service: Service, registered: Registered | None) -> None:
    service.registration_encrypted = None
    REGISTERING.release(service)
    if registered:
        service.registration_encrypted = instance.keys.encrypt(json.dumps(asdict(registered)).encode(), _place(service))


def how_to_get_listed(issuer: str, name: str) -> str:
    return (
        f"Ask its vendor to allow the redirect URI {redirect_uri(issuer, name)}; or register an app there with that "
        "URI, and give its --client-id and --secret-stdin"
    )


async def register(instance: Instance, name: str, discovery: Discovery, scopes: Sequence[str]) -> Registered:
    """`scopes` are those that every connection asks for. Raises SetUpError."""
    advice = how_to_get_listed(instance.settings.issuer, name)
    endpoint = discovery.endpoints.get("registration_endpoint")
    if endpoint is None:
        why = "has no dynamic registration"
        if discovery.takes_documents:
            why += ", and could fetch our client metadata document only from an https issuer"
        raise SetUpError(f"{discovery.issuer} admits only clients that it has listed: it {why}. {advice}")

    # RFC 8414 §2: a server that lists no method takes Basic.
    method = next((name for name in _AUTH_METHODS if name in discovery.auth_methods), "client_secret_basic")
    metadata = _client_metadata(instance.settings, name) | {"token_endpoint_auth_method": method}
    # SEP-837: a server that follows OpenID Connect refuses a loopback redirect to a web client.
    metadata["application_type"] = "native" if instance.settings.issuer_url.is_loopback else "web"
    remote = Remote(instance.fetcher, discovery.is_private, USER_AGENT)
    needed = [*scopes, *discovery.refresh_scopes]
    # Some servers let a client ask only for the scopes that it registered, and a tool may come to need any of them.
    widest = [*needed, *(discovery.server_scopes or discovery.resource_scopes)]
    reply = await remote.request("POST", endpoint, json=metadata | _scope_member(widest))
    if reply.status == 400 and b"scope" in reply.body.lower() and set(widest) != set(needed):
        reply = await remote.request("POST", endpoint, json=metadata | _scope_member(needed))

    if reply.may_pass:
        raise ServiceUnreachableError(f"the registration failed: {reply}")
    if reply.status not in (200, 201):
        raise SetUpError(f"{reply}, so it seems to admit only clients that it has listed. {advice}")
    return _parse_registration(reply, metadata)


def _scope_member(scopes: Sequence[str]) -> dict[str, str]:
    return {"scope": " ".join(dict.fromkeys(scopes))} if scopes else {}


def _parse_registration(reply: FetchedReply, sent: dict[str, Any]) -> Registered:
    """RFC 7591 §3.2.1: the server may change what we asked for."""
    client_id = reply.json.get("client_id")
    client_secret = reply.json.get("client_secret") or None
    method = reply.json.get("token_endpoint_auth_method") or sent["token_endpoint_auth_method"]
    if not client_id or not all(isinstance(one, str) and one.isprintable() for one in (client_id, client_secret or "")):
        raise SetUpError(f"{reply}, without a usable client id")
    if method not in _AUTH_METHODS:
        raise SetUpError(f"it wants clients to authenticate by {text.clean(str(method), 40)}, which authsrv cannot")
    return Registered(client_id, sent["redirect_uris"][0], method, client_secret)


async def why_turned_away(instance: Instance, name: str, discovery: Discovery, client_id: str) -> str | None:
    """Some servers register any client, and refuse it only at their authorization endpoint. So knock there once."""
    params = {
        "response_type": "code",
        "client_id": client_id,
        "redirect_uri": redirect_uri(instance.settings.issuer, name),
        "state": secret.new(),
        "code_challenge": secret.new(),
        "code_challenge_method": "S256",
        "resource": discovery.resource,
    }
    url = redirects.with_params(discovery.endpoints["authorization_endpoint"], params)
    remote = Remote(instance.fetcher, discovery.is_private, USER_AGENT)
    reply = await remote.request("GET", url, {"accept": "application/json, text/html"})
    errors = parse_qs(reply.headers.get("location", "").partition("?")[2]).get("error", [])
    if errors and errors[0] in _ERRORS_ABOUT_THE_CLIENT:
        return f"{discovery.endpoints['authorization_endpoint']} answered {errors[0]}"
    is_about_us = b"redirect" in reply.body.lower() or b"client" in reply.body.lower()
    return str(reply) if reply.status in (400, 401) and is_about_us else None
