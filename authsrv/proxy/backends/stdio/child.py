"""The life of one child: it is started, opened, used until it is idle or exits, and stopped."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from authsrv import clock
from authsrv.guard.http import large_replies
from authsrv.protocol import jsontext
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import Message
from authsrv.proxy.backends.stdio import calls, failures, handshake, revisions, starting
from authsrv.proxy.backends.stdio.calls import Calls
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.backends.stdio.outbox import rpc_error
from authsrv.proxy.backends.stdio.process import Process
from authsrv.proxy.backends.stdio.revisions import Client, Server
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.records import log

WAIT_FOR_START = 30
"""Then the caller is told why, before its own timeout. The process may go on starting, as when npx downloads it."""
_MAX_ERROR_SIZE = 4096
_READ_KEYS = frozenset(("result", "error", "params", "_meta", "inputRequests"))


@dataclass(frozen=True)
class Recipe:
    """All that a child is started from. When it changes, the child is replaced."""

    command: Command
    start_within: int
    credentials: Mapping[str, str] = field(repr=False)


class Child:
    """It is starting until it has `calls`. It ends when its process does, or when it is idle or retired and unused."""

    def __init__(
        self,
        recipe: Recipe,
        confiner: Confiner,
        first_client: Client,
        broadcast: Callable[[Message, int], None],
        on_end: Callable[["Child"], None],
    ) -> None:
        self.recipe = recipe
        self.server: Server | None = None
        self.calls: Calls | None = None
        self.failure: Refusal | None = None
        """Why it ended, unless we ended it."""
        self.stray_line = ""
        """The last line on its stdout that was not JSON-RPC."""
        self.cancelled_while_starting: set[tuple[object, ...]] = set()
        """The identities of clients, each with the id of a request that it no longer wants."""
        self._launch = recipe.command.launch_for(first_client.caller, recipe.credentials)
        self.report: Callable[[Refusal], None] | None = None
        """Puts a failure into the timeline of its latest caller."""
        self._confiner = confiner
        self._broadcast = broadcast
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self.started_at = self._used_at = self._loop.time()
        self.start_tick = clock.ticks()
        self._process = self._new_process()
        self._handshake_answers: dict[object, asyncio.Future[Message]] = {}
        self._open_requests = 0
        self._is_retired = False
        self._has_ended = False
        self._has_started_or_failed = asyncio.Event()
        self._changed = asyncio.Event()
        # In an empty context, so that it holds on to no request's caller.
        self.task = asyncio.create_task(self._live(first_client), context=contextvars.Context())

    @property
    def takes_calls(self) -> bool:
        is_dying = self.server is not None and self._process.is_ending
        return not (self._is_retired or self._has_ended or is_dying)

    @property
    def is_needed(self) -> bool:
        return self.takes_calls or self._open_requests > 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1
            self._used_at = self._loop.time()
            if self._is_retired:
                self._changed.set()

    async def opened(self) -> tuple[Server, Calls]:
        """Wait until it can be sent requests. Raises Refusal if it cannot."""
        if not self._has_started_or_failed.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_started_or_failed.wait(), WAIT_FOR_START)
        if self._has_ended:
            raise replace(self.failure) if self.failure else failures.stopping()
        if self.server is None or self.calls is None:
            raise failures.not_ready(self._process, self.stray_line, self._loop.time() - self.started_at)
        if self._process.is_clogged:
            raise failures.clogged()
        return self.server, self.calls

    def silent_for(self, seconds: float) -> Refusal:
        return failures.silent(self._process, self.stray_line, seconds)

    def retire(self) -> None:
        """It ends when its calls in flight have."""
        self._is_retired = True
        self._changed.set()

    def stop(self) -> None:
        if not self._has_ended:
            self.task.cancel()

    async def _live(self, first_client: Client) -> None:
        try:
            await self._start(first_client)
            await self._wait_until_unneeded()
        except Refusal as failure:
            self.failure = failure.with_traceback(None)
        finally:
            self._has_ended = True
            self._has_started_or_failed.set()
            if self.calls:
                self.calls.end_all(f"{self.failure or failures.stopping()} {failures.MAY_HAVE_RUN}")
            self._on_end(self)
            self._log_end()
            await self._process.stop()

    def _log_end(self) -> None:
        if self.failure:
            explanation = f"{self.failure} {self.failure.remedy} {self.failure.detail}"
            log.error("Process %s of %s: %s", self._process.pid, self.recipe.command.argv[0], explanation.strip())
        else:
            log.info("Process %s is being stopped.", self._process.pid)

    # Starting

    def _new_process(self) -> Process:
        return Process(self._launch, self._on_line, self._on_process_end, self._on_denial)

    async def _start(self, client: Client) -> None:
        command = self.recipe.command
        try:
            async with asyncio.timeout(self.recipe.start_within), starting.alone_in_home(command, self._launch):
                server = await self._open(client, modern_first=client.is_modern)
        except TimeoutError:
            raise failures.not_ready(self._process, self.stray_line, self.recipe.start_within) from None
        except (OSError, ValueError) as error:
            raise failures.cannot_start(error, self._launch.argv[0], self._launch.cwd) from None
        if not server.is_modern:
            self._process.write_line(calls.encode({"method": "notifications/initialized"}))
        self.server = server
        self.calls = Calls(server, self._process.write_line, self._broadcast, is_shared=self.recipe.command.is_shared)
        self._has_started_or_failed.set()

    async def _open(self, client: Client, *, modern_first: bool) -> Server:
        confined = await asyncio.to_thread(starting.prepare, self.recipe.command, self._launch, self._confiner)
        await self._process.start(confined)
        user = "all users" if self.recipe.command.is_shared else client.caller.display_name
        log.info("Process %s of %s was started for %s.", self._process.pid, self.recipe.command.argv[0], user)
        capabilities = client.capabilities_for(modern_child=False, is_shared=self.recipe.command.is_shared)
        try:
            return await handshake.perform(self._ask, capabilities, modern_first=modern_first)
        except handshake.RefusedError as error:
            if not self._process.is_ending:
                raise failures.no_common_revision(self._process.without_secrets(str(error))) from None
            if not modern_first:
                raise failures.ended(self._process, self.stray_line, was_ready=False) from None
        # Some legacy servers exit at a first request that is not `initialize`.
        await self._process.stop()
        self._process = self._new_process()
        return await self._open(client, modern_first=False)

    def _ask(self, method: str, params: Message) -> asyncio.Future[Message]:
        """The method serves as the id, since each is sent at most once to a process."""
        answer = self._handshake_answers[method] = self._loop.create_future()
        if self._process.has_ended:
            answer.set_result({})
        self._process.write_line(calls.encode({"id": method, "method": method, "params": params}))
        return answer

    # Running

    async def _wait_until_unneeded(self) -> None:
        idle_timeout = self.recipe.command.idle_timeout
        while not self._process.has_ended:
            idle_for = 0 if self._open_requests else self._loop.time() - self._used_at
            if not self._open_requests and (self._is_retired or idle_for >= idle_timeout):
                return
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), idle_timeout - idle_for)
        raise failures.ended(self._process, self.stray_line, was_ready=True)

    def _on_process_end(self) -> None:
        for answer in self._handshake_answers.values():
            if not answer.done():
                answer.set_result({})
        self._changed.set()

    def _on_denial(self, detail: str, remedy: str) -> None:
        if self.report:
            self.report(failures.denied_path(detail, remedy))

    def _on_line(self, line: bytes) -> None:
        """Raises InputError for a line that is too large to read."""
        message = _parse(line)
        if message is None:
            if line.strip():  # Many servers print a banner, and clients put up with it.
                self.stray_line = self._process.log_line("stdout", line)
        elif message.get("method") == "ping" and "id" in message:
            self._process.write_line(calls.encode({"id": jsonrpc.request_id(message), "result": {}}))
        elif self.calls:
            if len(line) < _MAX_ERROR_SIZE and (error := _error_text(message)):
                self._process.look_for_denial(self._process.without_secrets(error))
            self.calls.receive(message, len(line))
        elif "method" not in message:
            answer = self._handshake_answers.get(jsonrpc.request_id(message))
            if answer and not answer.done():
                answer.set_result(message)
        elif "id" in message:
            refusal = rpc_error("No request is relayed before the first call.", revisions.METHOD_NOT_FOUND)
            self._process.write_line(calls.encode({"id": jsonrpc.request_id(message), **refusal}))


def _error_text(message: Message) -> str:
    """The SDKs turn a tool's exception into its result, and print nothing."""
    result = jsonrpc.object_at(message, "result")
    if result.get("isError"):
        content = result.get("content")
        first = content[0] if isinstance(content, list) and content else None
        return str(first.get("text", "")) if isinstance(first, dict) else ""
    return str(jsonrpc.object_at(message, "error").get("message", ""))


def _parse(line: bytes) -> Message | None:
    """None if the line is not a JSON-RPC message."""
    if not line.lstrip(b" \t\r\xef\xbb\xbf").startswith(b"{"):
        return None
    if large_replies.needs_outline(line):
        repaired = line if line.isascii() else line.decode(errors="replace").encode()  # As for a short line.
        message = large_replies.load_outline(repaired, _READ_KEYS)
    else:
        try:
            message = jsontext.load_reply(line.decode("utf-8-sig", errors="replace"))
        except (ValueError, RecursionError):
            return None
    if message.get("jsonrpc") != "2.0":
        return None
    is_valid = isinstance(message["method"], str) if "method" in message else "result" in message or "error" in message
    return message if is_valid else None
