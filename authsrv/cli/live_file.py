"""The file or command that `serve --proxy` or `share` serves: reading it, registering it, and noticing a change."""

from collections.abc import Iterable
from dataclasses import replace

from authsrv.cli import serve
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.proxy.app import Proxy
from authsrv.proxy.options import BuiltIn
from authsrv.proxy.plan import Plan, PlanSource
from authsrv.proxy.upstream import Upstream
from authsrv.server.core import data_folder
from authsrv.server.core.db import engine
from authsrv.server.core.instance import Instance
from authsrv.server.core.settings import Settings
from authsrv.server.manage.servers import built_in as registration
from authsrv.server.resources import built_in
from authsrv.server.web import app as web_app

_SETTINGS_THAT_APPLY = {"max_requests", "max_processes", "max_processes_per_user"}
_SETTINGS_OF_THE_SERVER = (
    "workers",
    "data_dir",
    "access_log",
    "fetch_proxy",
    "fetch_ca_file",
    "fetch_allow_networks",
    "trusted_proxies",
)
_OPTIONS_WITHOUT_USE = ("secret_env", "connect_to", "ca_file", "mirror_metadata")


class ServedFile:
    """It is read before the workers start, and each of them is handed a copy."""

    def __init__(self, source: PlanSource, settings: Settings) -> None:
        self.source = source
        self._version_read = self._version_seen = self._version()
        self._is_reload_asked_for = False
        self.plan = fit(source.read(), settings)

    def ask_for_reload(self) -> None:
        self._is_reload_asked_for = True

    def is_due(self) -> bool:
        """Call this now and then. A change counts once the file has stayed the same from one call to the next."""
        version = self._version()
        is_being_written = version != self._version_seen
        self._version_seen = version
        if self._is_reload_asked_for or (version != self._version_read and not is_being_written):
            self._is_reload_asked_for = False
            self._version_read = version
            return True
        return False

    def _version(self) -> tuple[int, ...]:
        if self.source.path is None:
            return ()
        try:
            found = self.source.path.expanduser().stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def fit(plan: Plan, settings: Settings) -> Plan:
    """Give the plan the server's issuer and settings. Raises InputError for what cannot hold in one process."""
    if not_used := sorted(plan.settings_in_file - _SETTINGS_THAT_APPLY):
        raise InputError(f"remove {not_used[0]} from the proxy's file: with --proxy, the server's own setting holds")
    for options in plan.upstreams:
        if not_used := [name for name in _OPTIONS_WITHOUT_USE if name in options]:
            raise InputError(f"remove {not_used[0]} from the proxy's file: with --proxy, the guard is inside authsrv")
        if urls.parse_issuer(str(options.get("issuer", settings.issuer))) != settings.issuer:
            raise InputError(f"the proxy's file names another issuer than this server, which is {settings.issuer}")
    from_server = {name: getattr(settings, name) for name in _SETTINGS_OF_THE_SERVER}
    return replace(
        plan,
        settings=plan.settings.model_copy(update=from_server),
        upstreams=[{**options, "issuer": settings.issuer} for options in plan.upstreams],
    )


def check(plan: Plan, settings: Settings) -> list[Upstream]:
    """Report any mistake before the database is touched."""
    return build_proxy(plan, settings).upstreams


def build_proxy(plan: Plan, settings: Settings, seal_key: str = "") -> Proxy:
    key_and_url = list(filter(None, (settings.secret_key_file, settings.database_url_file)))
    inside = BuiltIn(built_in.secret_for, [settings.data_dir, *key_and_url])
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


def for_console(upstream: Upstream) -> built_in.ShownUpstream:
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
