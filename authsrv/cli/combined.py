"""The server and the proxy in one process and on one port, and keeping what the proxy serves up to date."""

import asyncio
import functools
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address

from sqlalchemy.exc import SQLAlchemyError
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv import clock
from authsrv.cli import live_file
from authsrv.cli.live_file import ServedFile
from authsrv.cli.portal_issuer import InProcessIssuer
from authsrv.protocol import addresses, secret, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.portal import MemberListing
from authsrv.proxy import records
from authsrv.proxy import server as proxy_server
from authsrv.proxy.app import Lineup
from authsrv.proxy.credentials import CredentialOptions, HeaderConnection
from authsrv.proxy.options import HttpServer, StoredUpstream
from authsrv.proxy.plan import Plan, ProxySettings
from authsrv.proxy.upstream import Upstream
from authsrv.server.core.instance import Instance
from authsrv.server.resources import built_in
from authsrv.server.resources.stored import StoredRow
from authsrv.server.tools import health
from authsrv.server.web import metrics, requests

log = logging.getLogger("authsrv.proxy")

# The sign-in pages and the console are on this origin too, so a browser must never run what an upstream sends.
_INERT = [(b"x-content-type-options", b"nosniff"), (b"content-security-policy", b"sandbox; default-src 'none'")]


class Combined:
    """An ASGI app that gives the upstreams' paths to the proxy, and all others to the server."""

    def __init__(self, instance: Instance, server: ASGIApp, file: ServedFile | None) -> None:
        self._instance = instance
        self._settings = instance.settings
        self._server = server
        self._file = file
        self._plan = file.plan if file else live_file.fit(Plan(ProxySettings(), []), instance.settings)
        self._stored: list[StoredUpstream] = []
        within_limit = replace(self._plan, settings=proxy_server.within_file_limit(self._plan.settings), upstreams=[])
        self.proxy = live_file.build_proxy(within_limit, instance.settings, instance.keys.mac("proxy seal"))
        portal = self.proxy.add_portal(instance.settings.issuer, InProcessIssuer(instance))
        portal.guard.link.client.call_in_process(server)
        self._one_change_at_a_time = asyncio.Lock()
        self._file_mistake = ""
        self._report_id = secret.new_id()
        self._last_report: object = None
        self._reported_at = -math.inf
        self._has_advised = False
        _export_metrics()

    def start(self) -> list[Callable[[], Awaitable[None]]]:
        """Return the jobs that must be repeated from now on."""
        self._switch_to(self.proxy.prepare(self._plan.upstreams))
        return [self.follow_file, self.report]

    async def aclose(self) -> None:
        await self.proxy.aclose()
        with suppress(SQLAlchemyError, TimeoutError):
            async with asyncio.timeout(2):
                await self._instance.database.write(health.withdraw_report, self._report_id)

    # What is served

    async def serve_stored(self, rows: Sequence[StoredRow], members: Sequence[MemberListing] | None) -> None:
        """`members` is None if there is no portal."""
        issuer = self._settings.issuer
        async with self._one_change_at_a_time:
            self._stored = [_as_upstream(row, issuer) for row in rows if urls.covers(issuer, row.resource)]
            self._switch_to(await self._prepare(self._plan))
            self.proxy.offer_members(members)

    async def follow_file(self) -> None:
        if self._file is None or not self._file.is_due():
            return
        try:
            async with self._one_change_at_a_time:
                await self._reload(self._file)
            self._file_mistake = ""
        except InputError as error:
            self._file_mistake = text.clean(str(error), 1000)
            log.error("The file was not reloaded, and the earlier servers stay: %s", self._file_mistake)
        except SQLAlchemyError:
            self._file.ask_for_reload()
            raise

    async def _reload(self, file: ServedFile) -> None:
        plan = live_file.fit(await asyncio.to_thread(file.source.read, may_be_empty=True), self._settings)
        lineup = await self._prepare(plan)
        notes = await asyncio.to_thread(_new_notes, self.proxy.upstreams, _from_file(lineup))
        notes += await asyncio.to_thread(live_file.register, self._instance, _from_file(lineup))
        if changed := [name for name, value in plan.settings if value != getattr(file.plan.settings, name)]:
            notes.append(f"These change only at a restart: {', '.join(changed)}.")
        self._plan = plan
        self._switch_to(lineup)
        log.info("Reloaded %s: %s.", file.source.path, text.count(len(plan.upstreams), "upstream"))
        for note in notes:
            log.warning(note)

    async def _prepare(self, plan: Plan) -> Lineup:
        """Where both have a path, the file comes first. Registering it then says that this is a mistake."""
        return await asyncio.to_thread(self.proxy.prepare, [*plan.upstreams, *self._stored])

    def _switch_to(self, lineup: Lineup) -> None:
        for upstream in set(lineup.upstreams).difference(self.proxy.upstreams):
            upstream.guard.link.client.call_in_process(self._server)
        self.proxy.switch_to(lineup)
        shown = {urls.resource_key(one.resource): live_file.for_console(one) for one in _from_file(lineup)}
        built_in.upstreams_by_key = shown

    async def report(self) -> None:
        """Store how the upstreams are doing, for the console and for `authsrv status`."""
        states = self.proxy.states()
        is_new = (states, self._file_mistake) != self._last_report
        if is_new or clock.ticks() - self._reported_at > health.REPORT_EVERY:
            by_key = {urls.resource_key(url): state for url, state in states.items()}
            mistake = self._file_mistake
            await self._instance.database.write(health.store_report, self._report_id, mistake, by_key)
            self._last_report = (states, mistake)
            self._reported_at = clock.ticks()

    # Requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._has_advised:
            self._advise_on_reverse_proxy(Request(scope))
        if not self._is_for_proxy(scope):
            return await self._server(scope, receive, send)

        def send_inert(message: Message) -> Awaitable[None]:
            if "status" in message:
                message = {**message, "headers": [*message["headers"], *_INERT]}
            return send(message)

        await self.proxy(scope, receive, send_inert)

    def _is_for_proxy(self, scope: Scope) -> bool:
        """A client that posts its calls to the origin itself is told by the proxy where its server is."""
        if self.proxy.served_at(scope["path"]):
            return True
        is_misdirected_call = scope["path"] in ("/", "/mcp") and scope["method"] == "POST"
        return is_misdirected_call and self.proxy.resource_named_by_token(Request(scope)) is not None

    def _advise_on_reverse_proxy(self, request: Request) -> None:
        if request.client is None or not requests.has_proxy_header(request):
            return
        peer = addresses.unwrap(ip_address(request.client.host))
        if addresses.within(peer, self._settings.trusted_proxies):
            return
        self._has_advised = True
        advice = (
            f"Requests come through a proxy at {peer}, which authsrv does not trust, so all users share its address "
            f"and its rate limits. If that is your tunnel or TLS proxy, set AUTHSRV_TRUSTED_PROXIES={peer}."
        )
        if self._settings.issuer_url.is_loopback:
            advice += f" Clients cannot sign in at {self._settings.issuer} from elsewhere, so give the public URL too."
        log.warning(advice)


@functools.cache
def _export_metrics() -> None:
    metrics.REGISTRY.register(records.REGISTRY)


def _from_file(lineup: Lineup) -> list[Upstream]:
    return [upstream for upstream in lineup.upstreams if not isinstance(upstream.entry, StoredUpstream)]


def _as_upstream(row: StoredRow, issuer: str) -> StoredUpstream:
    connection = HeaderConnection(
        service=row.service, header=row.service_header, prefix=None, is_backends_own=True, upstream=row.url_digest
    )
    server = HttpServer(
        url=row.destination.url,
        credentials=CredentialOptions(dict(row.destination.headers), (connection,) if row.service else (), {}),
        sends_identity=row.identity_headers,
        address_rule="public or private" if row.destination.allow_private else "public",
    )
    return StoredUpstream(issuer, row.resource, server, row.timeout)


def _new_notes(before: Sequence[Upstream], after: Sequence[Upstream]) -> list[str]:
    """An entry that has not changed can have one too, since other commands limit what it may reach."""
    said = {note for upstream in before for note in upstream.notes}
    return [note for upstream in after for note in upstream.notes if note not in said]
