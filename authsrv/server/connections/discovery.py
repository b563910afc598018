"""Finding the authorization server of a service that is an MCP server, as any MCP client would (RFC 9728, RFC 8414).

The first one that is found is pinned. Whoever controls the MCP server's metadata could otherwise have our credentials
and our users sent anywhere.
"""

import re
import shlex
from dataclasses import dataclass
from typing import Any

import msgspec

from authsrv.outbound import survey
from authsrv.outbound.fetch import Fetcher, FetchError
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.remote import Remote
from authsrv.outbound.survey import Survey
from authsrv.protocol import text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import scopes
from authsrv.server.core.db.models import Service

USER_AGENT = "authsrv"
_NEEDED_ENDPOINTS = ("authorization_endpoint", "token_endpoint")
_ENDPOINTS = (*_NEEDED_ENDPOINTS, "registration_endpoint", "revocation_endpoint")
_MAX_SCOPES = 100


class SetUpError(InputError):
    """The message is for the operator, since it may tell of private addresses."""


class ServiceUnreachableError(SetUpError):
    pass


@dataclass(eq=False)
class NewServerError(SetUpError):
    server: str
    """The new issuer, or the new origin of one of the pinned issuer's endpoints."""

    def __str__(self) -> str:
        return f"it now names the authorization server {self.server}, which no admin has accepted"


class Discovery(msgspec.Struct, frozen=True):
    resource: str
    """As the MCP server spells it."""
    issuer: str
    endpoints: dict[str, str]
    was_private: bool
    """The MCP server was at a private address when an admin set it up. A later lookup may not make it so."""
    is_private: bool
    """The endpoints may be at private addresses."""
    scopes: list[str]
    """Those that a client would ask for."""
    resource_scopes: list[str]
    server_scopes: list[str]
    auth_methods: list[str]
    sends_iss: bool
    takes_documents: bool
    stated_issuer: str = ""
    """What its metadata names in place of `issuer`, and an admin has accepted. It may hold `{tenantid}`."""

    @classmethod
    def of(cls, service: Service) -> "Discovery":
        return msgspec.convert(service.discovery, cls)

    def to_store(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    @property
    def origins(self) -> set[str]:
        return {urls.parse(url).origin for url in (self.issuer, *self.endpoints.values())}

    def issuer_to_expect(self, sent: str | None) -> str:
        """The `iss` that an authorization response must have (RFC 9207). A template admits any tenant."""
        pattern = re.escape(self.stated_issuer).replace(re.escape("{tenantid}"), "[0-9a-fA-F-]+")
        return sent if sent and re.fullmatch(pattern, sent) else self.issuer

    @property
    def refresh_scopes(self) -> list[str]:
        """SEP-2207: a server that lists offline_access may issue no refresh token without it."""
        return [scopes.OFFLINE_ACCESS] if scopes.OFFLINE_ACCESS in self.server_scopes else []


@dataclass(frozen=True)
class Leniency:
    """What an admin has allowed for one service."""

    allow_private: bool
    accept_issuer: str
    unsafe_assume_pkce: bool

    @classmethod
    def of(cls, service: Service) -> "Leniency":
        return cls(service.allow_private, service.accept_issuer, service.unsafe_assume_pkce)


async def discover(
    fetcher: Fetcher, url: str, leniency: Leniency, *, pinned: Discovery | None, accepting: str = ""
) -> Discovery:
    """Raises NewServerError, having sent nothing there, for a server that is neither pinned nor being accepted."""
    remote = await Remote(fetcher, leniency.allow_private, USER_AGENT).for_urls_from(url)
    found = await survey.survey_resource(remote, url)
    resource = _resource(found)
    if pinned and urls.resource_key(resource) == urls.resource_key(pinned.resource):
        resource = pinned.resource  # The users' grants are for this spelling.
    found.issuer = _choose_issuer(found, pinned, accepting)
    await survey.survey_issuer(found)
    _check_server_metadata(found, leniency)
    names_itself = _is_same_issuer(found.endpoint("issuer"), found.issuer)

    endpoints = {name: found.endpoint(name) for name in _ENDPOINTS if found.endpoint(name) or name in _NEEDED_ENDPOINTS}
    is_private = found.issuer_remote is not None and found.issuer_remote.private
    for name, endpoint in endpoints.items():
        await _require_permitted(fetcher, name, endpoint, is_private)
    resource_scopes = _usable_scopes(survey.strings(found.resource_metadata.get("scopes_supported")))
    discovery = Discovery(
        resource=resource,
        issuer=found.endpoint("issuer") if names_itself else found.issuer,
        stated_issuer="" if names_itself else found.endpoint("issuer"),
        endpoints=endpoints,
        was_private=remote.private,
        is_private=is_private,
        scopes=_usable_scopes(found.challenge.get("scope", "").split()) or resource_scopes,
        resource_scopes=resource_scopes,
        server_scopes=_usable_scopes(found.listed("scopes_supported")),
        auth_methods=[text.clean(name, 40) for name in found.listed("token_endpoint_auth_methods_supported")[:20]],
        sends_iss=found.advertises_iss,
        takes_documents=found.server_metadata.get("client_id_metadata_document_supported") is True,
    )
    if pinned and _is_same_issuer(discovery.issuer, pinned.issuer):
        _check_origins(discovery, pinned, accepting)
    return discovery


def _check_origins(discovery: Discovery, pinned: Discovery, accepting: str) -> None:
    """An issuer that moves an endpoint to another origin counts as a new server."""
    new_origins = " ".join(sorted(discovery.origins - pinned.origins))
    if new_origins == accepting:
        return
    if new_origins:
        raise NewServerError(new_origins)
    raise SetUpError(f"it does not name {text.clean(accepting)} now, so there is nothing to accept")


def _is_same_issuer(first: str, second: str) -> bool:
    return first in urls.with_and_without_slash(second)


def _resource(found: Survey) -> str:
    """RFC 9728 §7.3: with metadata for another resource, this server would be given that one's tokens."""
    if not found.resource_metadata:
        _require_no_outage([found.initial_reply, *found.resource_replies])
        if found.initial_reply.status != 401:
            raise SetUpError(
                f"{found.initial_reply}, and it has no OAuth metadata. Check the URL, whose path is often /mcp. "
                "A server that needs no sign-in needs no service, and one that takes a key needs --api-key"
            )
        return found.url
    # With none named, we ask for tokens for the URL that we call, which can be no other server's.
    named = survey.resource_named_in(found.resource_metadata) or found.url
    if not urls.covers(named, found.url):
        raise SetUpError(
            f"its metadata is for {text.clean(named)}, and not for {found.url}. If that is it, use that URL"
        )
    return named


def _choose_issuer(found: Survey, pinned: Discovery | None, accepting: str) -> str:
    if found.resource_metadata:
        named = survey.strings(found.resource_metadata.get("authorization_servers"))
    else:
        named = [urls.parse(found.url).origin]  # MCP 2025-03-26 had no metadata for a resource.
        if pinned and not _is_same_issuer(named[0], pinned.issuer):  # It had metadata, which a bot filter may hide.
            raise ServiceUnreachableError(f"its metadata is gone: {survey.describe_failures(found.resource_replies)}")
    if not named:
        raise SetUpError("its metadata names no authorization server")
    for issuer in named:
        if pinned and _is_same_issuer(issuer, pinned.issuer):
            return issuer
    try:
        urls.parse(named[0])
    except InputError as error:
        raise SetUpError(f"the authorization server that it names cannot be used: {error}") from None
    if pinned and named[0] != accepting:
        raise NewServerError(named[0])
    return named[0]


def _check_server_metadata(found: Survey, leniency: Leniency) -> None:
    if not found.server_metadata:
        _require_no_outage(found.issuer_replies)
        raise SetUpError(f"its authorization server has no metadata: {survey.describe_failures(found.issuer_replies)}")
    # RFC 8414 §3.3
    stated = text.clean(found.endpoint("issuer"), 500)
    if not stated:
        raise SetUpError(f"the metadata of {found.issuer} names no issuer")
    if (
        not _is_same_issuer(found.endpoint("issuer"), found.issuer)
        and found.endpoint("issuer") != leniency.accept_issuer
    ):
        raise SetUpError(
            f"it names the authorization server {found.issuer}, whose metadata names another issuer, {stated}. If both "
            f"are the vendor's, accept that one with --accept-issuer {shlex.quote(stated)}"
        )
    # MCP, Authorization Code Protection: a client must not go on if the metadata names no method.
    methods = found.listed("code_challenge_methods_supported")
    if not methods and not leniency.unsafe_assume_pkce:
        raise SetUpError(
            f"the metadata of {found.issuer} does not say that it checks PKCE. If you know that it does, as Entra ID "
            "does, give --unsafe-assume-pkce"
        )
    if methods and "S256" not in methods:
        raise SetUpError(f"{found.issuer} does not take PKCE with S256")


def _require_no_outage(replies: list[FetchedReply]) -> None:
    for reply in replies:
        if reply.may_pass:
            raise ServiceUnreachableError(f"{reply}. {reply.remedy}".rstrip(". "))


async def _require_permitted(fetcher: Fetcher, name: str, endpoint: str, is_private: bool) -> None:
    try:
        await fetcher.require_permitted(endpoint, private=is_private)
    except FetchError as error:
        raise SetUpError(f"its {name} is missing or cannot be used: {error.detail}") from None


def _usable_scopes(names: list[str]) -> list[str]:
    usable = [name for name in names if name.isascii() and name.isprintable() and name and " " not in name]
    return usable[:_MAX_SCOPES]
