"""Finding out what is at a stored upstream's URL: whether it answers, how it signs in, and which tools it has."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from authsrv.outbound import survey, tool_listing
from authsrv.outbound.fetch import Fetcher, FetchError
from authsrv.outbound.remote import Remote
from authsrv.outbound.tool_listing import ListingError, OpenResponse
from authsrv.protocol import credential_headers, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import tools
from authsrv.protocol.mcp.tools import ToolClass
from authsrv.server.connections import discovery
from authsrv.server.core.instance import Instance
from authsrv.server.manage.base.effects import UpstreamFindings
from authsrv.server.resources.stored import Destination

_AT_A_TIME = 16
_LIST_WITHIN = 15


async def inspect_all(instance: Instance, destinations: Sequence[Destination]) -> list[UpstreamFindings]:
    """Raises InputError for one that must not be served."""
    slots = asyncio.Semaphore(_AT_A_TIME)

    async def in_turn(destination: Destination) -> UpstreamFindings:
        async with slots:
            return await _inspect(instance, destination)

    return await asyncio.gather(*map(in_turn, destinations))


async def _inspect(instance: Instance, destination: Destination) -> UpstreamFindings:
    shown = destination.url.partition("?")[0]
    remote = await _remote_for(instance, destination)
    try:
        await remote.fetcher.require_permitted(destination.url, private=destination.allow_private)
    except FetchError as error:
        if error.reason == "barred address":
            advice = "" if destination.allow_private else ". If it is yours, allow a private network (--allow-private)"
            raise InputError(f"{shown} cannot be served: {error.detail}{advice}") from None
        return UpstreamFindings(shown, problem=f"It cannot be reached: {error.detail}.")

    classes = None
    try:
        async with asyncio.timeout(_LIST_WITHIN):
            classes = _classes(await tool_listing.over_http(partial(_exchange, remote.fetcher, destination)))
    except TimeoutError:
        return UpstreamFindings(shown, problem=f"It did not list its tools within {_LIST_WITHIN} seconds.")
    except ListingError as error:
        if error.status == credential_headers.LOOP_DETECTED:
            raise InputError(f"{shown} leads back to this authsrv; give the URL of the MCP server behind it") from None
        if not error.wants_sign_in:
            return UpstreamFindings(shown, problem=f"It {error}.")

    issuers = await _authorization_servers(remote, shown, was_refused=classes is None)
    if any(instance.settings.issuer in urls.with_and_without_slash(issuer) for issuer in issuers):
        raise InputError(f"{shown} signs its users in at this authsrv already, so it needs no upstream")
    if issuers:
        return UpstreamFindings(shown, sign_in="oauth", tools=classes)
    return UpstreamFindings(shown, sign_in="key" if classes is None else "none", tools=classes)


async def _remote_for(instance: Instance, destination: Destination) -> Remote:
    """Like the proxy's calls, the requests to a server on a private network go round `fetch_proxy`."""
    remote = Remote(instance.fetcher, destination.allow_private, discovery.USER_AGENT)
    if instance.settings.fetch_proxy and (await remote.for_urls_from(destination.url)).private:
        direct = Fetcher(instance.settings.model_copy(update={"fetch_proxy": None}))
        return Remote(direct, destination.allow_private, discovery.USER_AGENT)
    return remote


@asynccontextmanager
async def _exchange(
    fetcher: Fetcher, destination: Destination, method: str, headers: dict[str, str], body: bytes | None
) -> AsyncIterator[OpenResponse]:
    all_headers = headers | dict(destination.headers)
    try:
        async with fetcher.open(method, destination.url, all_headers, body, private=destination.allow_private) as reply:
            yield OpenResponse(reply.status_code, reply.headers, reply.aiter_raw())
    except FetchError as error:
        raise ListingError(f"cannot be reached: {error.remedy.rstrip('.') or error.detail}") from None


def _classes(listed: list[Any]) -> dict[str, ToolClass]:
    return {
        name: max(map(tools.hinted_class, same), key=tools.CLASSES.index)
        for name, same in tools.by_name(listed).items()
    }


async def _authorization_servers(remote: Remote, url: str, *, was_refused: bool) -> list[str]:
    """Some servers list their tools to anyone, and have an OAuth all the same."""
    remote = await remote.for_urls_from(url)
    if was_refused:
        metadata = (await survey.survey_resource(remote, url)).resource_metadata
    else:
        _, metadata = await survey.first_document(remote, survey.resource_metadata_urls(url))
    if metadata:
        is_about_it = was_refused or urls.covers(survey.resource_named_in(metadata) or url, url)
        return survey.strings(metadata.get("authorization_servers")) if is_about_it else []
    if not was_refused:
        return []
    origin = urls.parse(url).origin  # MCP 2025-03-26 had no metadata for a resource.
    _, metadata = await survey.first_document(remote, survey.server_metadata_urls(origin))
    return [origin] if "authorization_endpoint" in metadata else []
