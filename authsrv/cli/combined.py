"""The server and the proxy in one process and on one port, for `authsrv share` and `authsrv serve --proxy`."""

import asyncio
import logging
import signal
import sys
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from ipaddress import ip_address

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv.cli import serve
from authsrv.protocol import addresses, urls
from authsrv.protocol.errors import InputError
from authsrv.proxy import records
from authsrv.proxy import server as proxy_server
from authsrv.proxy.app import Proxy
from authsrv.proxy.options import BuiltIn
from authsrv.proxy.plan import Plan
from authsrv.proxy.upstream import Upstream
from authsrv.server.core import data_folder
from authsrv.server.core.db import engine
from authsrv.server.core.instance import Instance
from authsrv.server.core.settings import Settings
from authsrv.server.manage.servers import built_in as registration
from authsrv.server.resources import built_in
from authsrv.server.web import app as web_app
from authsrv.server.web import metrics, requests

log = logging.getLogger("authsrv.proxy")

_SETTINGS_THAT_APPLY = {"max_requests", "max_processes", "max_processes_per_user"}
_OPTIONS_WITHOUT_USE = ("secret_env", "connect_to", "ca_file", "mirror_metadata")
# The sign-in pages and the console are on this origin too, so a browser must never run what an upstream sends.
_INERT = [(b"x-content-type-options", b"nosniff"), (b"content-security-policy", b"sandbox; default-src 'none'")]


def fit(plan: Plan, settings: Settings) -> Plan:
    """Give the plan the server's issuer and settings. Raises InputError for what cannot hold in one process."""
    if not_used := sorted(plan.settings_in_file - _SETTINGS_THAT_APPLY):
        raise InputError(f"remove {not_used[0]} from the proxy's file: with --proxy, the server's own setting holds")
    for options in plan.upstreams:
        if not_used := [name for name in _OPTIONS_WITHOUT_USE if name in options]:
            raise InputError(f"remove {not_used[0]} from the proxy's file: with --proxy, the guard is inside authsrv")
        if urls.parse_issuer(str(options.get("issuer", settings.issuer))) != settings.issuer:
            raise InputError(f"the proxy's file names another issuer than this server, which is {settings.issuer}")
    from_server = {"workers": settings.workers, "data_dir": settings.data_dir, "access_log": settings.access_log}
    return replace(
        plan,
        settings=plan.settings.model_copy(update=from_server),
        upstreams=[{**options, "issuer": settings.issuer} for options in plan.upstreams],
    )


def check(plan: Plan, settings: Settings) -> list[Upstream]:
    """Report any mistake before the database is touched."""
    return _build_proxy(plan, settings).upstreams


def _build_proxy(plan: Plan, settings: Settings, seal_key: str = "") -> Proxy:
    key_and_url = list(filter(None, (settings.secret_key_file, settings.database_url_file)))
    inside = BuiltIn(built_in.new_secret, [settings.data_dir, *key_and_url])
    private_paths = [*plan.private_paths, *key_and_url, *engine.sqlite_files(settings)]
    return Proxy(plan.upstreams, plan.settings, seal_key, inside, private_paths)


def register(instance: Instance, upstreams: list[Upstream]) -> list[str]:
    """Return what the operator should know."""
    _refuse_clashes(instance, upstreams)
    if any(upstream.command and upstream.command.keeps_files for upstream in upstreams):
        instance.database.write_now(data_folder.claim)
    return serve.register(instance, list(map(_as_served, upstreams)))


def _as_served(upstream: Upstream) -> registration.Served:
    options = upstream.options
    permissions = options.guard.permissions
    return registration.Served(
        url=upstream.resource,
        name=options.name,
        description=options.description,
        base_scopes=permissions.base_scopes,
        all_scopes=permissions.all_scopes,
        groups=options.groups,
        everyone=options.everyone,
    )


def _refuse_clashes(instance: Instance, upstreams: Iterable[Upstream]) -> None:
    """All of a first segment that we use is ours, such as /admin, since cookies and later releases may need it."""
    base = instance.settings.issuer_url.path
    ours = {"/.well-known"}
    for path in web_app.paths(instance):
        if path.startswith(f"{base}/"):
            ours.add(f"{base}/{path.removeprefix(base).split('/')[1]}")
    for upstream in upstreams:
        is_beneath_ours = any(f"{upstream.path}/".startswith(f"{path}/") for path in ours - {f"{base}/"})
        if is_beneath_ours or upstream.path in ("", base):
            raise InputError(
                f"{upstream.resource} clashes with one of authsrv's own paths. Give that upstream another name or path"
            )


def mount(plan: Plan, instance: Instance, server: ASGIApp) -> ASGIApp:
    """Called in each worker, with the event loop running."""
    plan = replace(plan, settings=proxy_server.within_file_limit(plan.settings))
    proxy = _build_proxy(plan, instance.settings, seal_key=instance.keys.mac("proxy seal"))
    for upstream in proxy.upstreams:
        upstream.guard.link.client.call_in_process(server)
        built_in.upstreams_by_key[urls.resource_key(upstream.resource)] = _for_console(upstream)
    metrics.REGISTRY.register(records.REGISTRY)
    proxy_server.stop_on_signals(proxy)
    # Children are in sessions of their own, so the end of the terminal reaches them only if we stop in good order.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, signal.raise_signal, signal.SIGTERM)
    return Combined(instance.settings, server, proxy)


def _for_console(upstream: Upstream) -> built_in.ShownUpstream:
    command = upstream.command
    if command is None:
        return built_in.ShownUpstream(url=upstream.behind)
    return built_in.ShownUpstream(
        command=str(command),
        variables=tuple(command.env),
        is_shared=command.is_shared,
        is_confined=command.is_confined,
        shared_paths=tuple(upstream.confinement.shared if upstream.confinement else ()),
    )


class Combined:
    """An ASGI app that gives the upstreams' paths to the proxy, and all others to the server."""

    def __init__(self, settings: Settings, server: ASGIApp, proxy: Proxy) -> None:
        self._settings = settings
        self._server = server
        self._proxy = proxy
        self._has_advised = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if not self._has_advised:
            self._advise_on_reverse_proxy(Request(scope))
        if not self._is_for_proxy(scope):
            return await self._server(scope, receive, send)

        def send_inert(message: Message) -> Awaitable[None]:
            if "status" in message:
                message = {**message, "headers": [*message["headers"], *_INERT]}
            return send(message)

        await self._proxy(scope, receive, send_inert)

    def _is_for_proxy(self, scope: Scope) -> bool:
        """A client that posts its calls to the origin itself is told by the proxy where its server is."""
        if self._proxy.upstream_for(scope["path"]):
            return True
        is_misdirected_call = scope["path"] in ("/", "/mcp") and scope["method"] == "POST"
        return is_misdirected_call and self._proxy.resource_named_by_token(Request(scope)) is not None

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The proxy starts after the server and stops before it, since its guards report to the server."""

        async def receive_and_stop_proxy() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await self._proxy.aclose()
            return message

        async def start_proxy_and_send(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._proxy.start()
            await send(message)

        await self._server(scope, receive_and_stop_proxy, start_proxy_and_send)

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
