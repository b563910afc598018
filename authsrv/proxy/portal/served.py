"""The portal as it is served: its guard, and the way to each member's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from starlette.types import Receive, Scope, Send

from authsrv.guard.middleware import BackendGuard
from authsrv.guard.options import DEFAULT_MAX_BODY, Options
from authsrv.protocol import urls
from authsrv.protocol.mcp.portal import PATH, MemberListing
from authsrv.proxy import records
from authsrv.proxy.portal.backend import PortalBackend
from authsrv.proxy.portal.issuer import PortalIssuer
from authsrv.proxy.portal.member_client import SharedState
from authsrv.proxy.portal.remote import RemoteMember
from authsrv.proxy.portal.rosters import Rosters, Route
from authsrv.proxy.upstream import SharedParts, Upstream


class Portal:
    def __init__(self, issuer_url: str, issuer: PortalIssuer, parts: SharedParts) -> None:
        self.resource = issuer_url + PATH
        options = Options.parse(issuer=issuer_url, resource=self.resource, seal_key=parts.context.spare_seal_key)
        self.path = options.tokens.resource_path
        self._rosters = Rosters(issuer)
        self._network = parts.network
        # Its guard checks the token and has no steps. Those of each member's guard do all the rest.
        self.guard = BackendGuard(PortalBackend(SharedState(issuer, self._rosters, parts.pool)), options, steps=())
        self.guard.pipeline.on_refusal = partial(records.note_refusal, self.resource)

    def offer(self, listings: Sequence[MemberListing], upstreams: Sequence[Upstream]) -> None:
        """Call this when either has changed."""
        served = {urls.resource_key(upstream.resource): upstream for upstream in upstreams}
        earlier = self._rosters.routes
        routes = {}
        for listing in listings:
            upstream = served.get(urls.resource_key(listing.url))
            route = earlier.get(listing.resource_id)
            if route is None or (route.listing, route.upstream) != (listing, upstream):
                route = self._route_to(listing, upstream)
            routes[listing.resource_id] = route
        if routes != earlier:
            self._rosters.routes = routes
        largest_body = max((upstream.options.guard.max_body for upstream in upstreams), default=0)
        self.guard.swap_options(replace(self.guard.options, max_body=max(largest_body, DEFAULT_MAX_BODY)))

    def _route_to(self, listing: MemberListing, upstream: Upstream | None) -> Route:
        path = unquote(urls.parse(listing.url).path)
        if upstream is None:
            return Route(listing, path, None if listing.is_served else RemoteMember(listing, self._network), None)
        upstream.backend.join_portal()

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await upstream.guard(scope, receive, send)

        return Route(listing, path, app, upstream)
