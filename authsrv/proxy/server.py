"""Running the proxy under uvicorn, and reading its file again at SIGHUP."""

import asyncio
import signal
import sys
from contextlib import suppress
from functools import partial

import uvicorn

from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError
from authsrv.proxy import records
from authsrv.proxy.app import STOP_WITHIN, Proxy
from authsrv.proxy.plan import PlanSource, ProxySettings
from authsrv.proxy.records import log
from authsrv.serving import logs, metrics, process

_FILES_FOR_THE_REST = 200
"""For requests that are being refused, for idle connections, and for those to authsrv."""


def run(source: PlanSource, settings: ProxySettings) -> None:
    logs.configure(settings.log_format, records.request_id.get)
    # Every worker gets the same spare key, so that a session works on any of them.
    config = uvicorn.Config(
        partial(_build, source, secret.new()),
        factory=True,
        workers=settings.workers,
        timeout_graceful_shutdown=STOP_WITHIN + 2,
        **process.uvicorn_options(settings.host, settings.port, settings.keep_alive),
    )
    if settings.workers > 1:
        with metrics.shared_by_workers():
            process.ReloadingSupervisor(config, sockets=[config.bind_socket()]).run()
        return
    server = uvicorn.Server(config)
    with suppress(KeyboardInterrupt):
        server.run()
    if not server.started:
        raise InputError("the proxy could not start; its log says why")


def _build(source: PlanSource, spare_seal_key: str) -> Proxy:
    """uvicorn calls this in each worker, with the event loop running."""
    plan = source.read()
    logs.configure(plan.settings.log_format, records.request_id.get)
    process.return_freed_memory()
    proxy = Proxy(plan.upstreams, within_file_limit(plan.settings), spare_seal_key, private_paths=plan.private_paths)
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reload, proxy, source, plan.settings)
    process.before_stopping(proxy.begin_stopping)
    process.freeze_loaded_objects()
    return proxy


def within_file_limit(settings: ProxySettings) -> ProxySettings:
    """Each open request takes two files: the client's connection, and the upstream's."""
    files = process.raise_file_limit()
    room = max(1, (files - _FILES_FOR_THE_REST) // 2)
    if room >= settings.max_requests:
        return settings
    if "max_requests" in settings.model_fields_set or room < settings.max_requests // 2:  # Else nobody will miss them.
        log.warning(
            "The limit of %s open files lowers max_requests to %s. Raise `ulimit -Hn`.", f"{files:,}", f"{room:,}"
        )
    return settings.model_copy(update={"max_requests": room})


def _reload(proxy: Proxy, source: PlanSource, started_with: ProxySettings) -> None:
    if source.path is None:
        log.warning("SIGHUP reloads the file given by --config, and there is none.")
        return
    try:
        plan = source.read(may_be_empty=True)
        proxy.replace_upstreams(plan.upstreams)
    except InputError as error:
        log.error("The file was not reloaded, and the earlier options stay: %s", error)
        return
    log.info("Reloaded %s: %s.", source.path, text.count(len(plan.upstreams), "upstream"))
    for note in (note for upstream in proxy.upstreams for note in upstream.notes):
        log.warning(note)
    changed = [name for name, value in plan.settings if value != getattr(started_with, name)]
    if changed:
        log.warning("These change only at a restart: %s.", ", ".join(changed))
