"""The life of one child: it is started, opened, used until it is idle or exits, and stopped."""

import asyncio
import contextvars
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from authsrv import clock
from authsrv.guard.call import reply
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import eras
from authsrv.proxy.backends.http_errors import MAY_HAVE_RUN
from authsrv.proxy.backends.stdio import calls, failures, handshake, starting
from authsrv.proxy.backends.stdio.access import AccessWatch
from authsrv.proxy.backends.stdio.calls import Broadcast, Calls
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.backends.stdio.process import Process
from authsrv.proxy.backends.stdio.revisions import ChildInfo, Sender
from authsrv.proxy.backends.stdio.stdout import StdoutReader
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.confinement.spec import Permission
from authsrv.proxy.records import log
from authsrv.single_flight import SharedTask

PING_WITHIN = 5.0
_MAX_ERROR_SIZE = 4096


@dataclass(frozen=True)
class Recipe:
    """All that a child is started from. When it changes, the child is replaced."""

    command: Command
    start_within: int
    credentials: Mapping[str, str] = field(repr=False)
    permissions: Sequence[Permission] = field(repr=False)
    """Those of all its users. They depend on the other commands too."""


class Child:
    """It is starting until it has `calls`. It ends when its process does, or when it is idle or retired and unused."""

    def __init__(
        self,
        recipe: Recipe,
        confiner: Confiner,
        first_client: Sender,
        slots: Sequence[asyncio.Semaphore],
        broadcast: Broadcast,
        on_end: Callable[["Child"], None],
    ) -> None:
        """It holds each of `slots` from before its process starts until that has gone."""
        self.recipe = recipe
        self.server: ChildInfo | None = None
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
        self.access = AccessWatch(self.retire, self._stop_at_once)
        self.hang_check = SharedTask(self._retire_if_hung)
        """Start it when a call has timed out, or when `is_silent_for` a call's timeout."""
        self._unanswered_since: float | None = None
        self._has_responded = asyncio.Event()
        # What a shared process holds or wastes is no user's.
        self._user = f"process {id(self)}" if recipe.command.is_shared else first_client.caller.subject
        self._confiner = confiner
        self._broadcast = broadcast
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self.started_at = self._used_at = self._loop.time()
        self.start_tick = clock.ticks()
        self._process = self._new_process()
        self._ids = itertools.count(1)
        self._own_answers: dict[int | None, asyncio.Future[JsonObject]] = {}
        self._open_requests = 0
        self._is_retired = False
        self._has_ended = False
        self._has_started_or_failed = asyncio.Event()
        self._changed = asyncio.Event()
        # In an empty context, so that it holds on to no request's caller.
        self.task = asyncio.create_task(self._live(first_client, slots), context=contextvars.Context())

    @property
    def takes_calls(self) -> bool:
        is_dying = self.server is not None and self._process.is_ending
        return not (self._is_retired or self._has_ended or is_dying)

    @property
    def is_needed(self) -> bool:
        return self.takes_calls or self._open_requests > 0

    @property
    def idle_since(self) -> float | None:
        """In the event loop's time. None if it is starting, busy or about to end."""
        return self._used_at if self.takes_calls and not self.is_starting and not self._open_requests else None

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

    @property
    def is_starting(self) -> bool:
        return not self._has_started_or_failed.is_set()

    async def wait_for_start(self, seconds: float) -> None:
        """Return when it has started or failed, which takes at most `start_within`, or else after `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_started_or_failed.wait()

    def opened(self) -> tuple[ChildInfo, Calls]:
        """Raises Refusal if it cannot be sent requests."""
        if self._has_ended:
            raise replace(self.failure) if self.failure else failures.stopping()
        if self.server is None or self.calls is None:
            raise failures.not_ready(self._process, self.stray_line, self._loop.time() - self.started_at)
        if self._process.is_clogged:
            raise failures.clogged()
        return self.server, self.calls

    def note_request_sent(self) -> None:
        if self._unanswered_since is None:
            self._unanswered_since = self._loop.time()

    def is_silent_for(self, seconds: float) -> bool:
        """Whether it has sent nothing since a request of that long ago, even one that its client has cancelled."""
        return self._unanswered_since is not None and self._loop.time() - self._unanswered_since > seconds

    def timeout_failure(self, seconds: float) -> Refusal:
        return failures.silent(self._process, self.stray_line, seconds)

    def retire(self) -> None:
        """It ends when its calls in flight have."""
        self._is_retired = True
        self._changed.set()

    def stop(self) -> None:
        if not self._has_ended:
            self.task.cancel()

    def _stop_at_once(self) -> None:
        """It gets no time to finish what it is doing."""
        self._process.terminate()
        self.stop()

    async def _live(self, first_client: Sender, slots: Sequence[asyncio.Semaphore]) -> None:
        held = AsyncExitStack()
        try:
            for slot in slots:
                await held.enter_async_context(slot)
            await self._start(first_client)
            await self._wait_until_unneeded()
        except Refusal as failure:
            self.failure = failure.with_traceback(None)
        finally:
            self._has_ended = True
            self._has_started_or_failed.set()
            self._has_responded.set()
            self.access.stop()
            if self.calls:
                self.calls.end_all(f"{self.failure or failures.stopping()} {MAY_HAVE_RUN}")
            self._on_end(self)
            self._log_end()
            async with held:
                await self._process.stop()

    def _log_end(self) -> None:
        if self.failure:
            explanation = f"{self.failure} {self.failure.remedy} {self.failure.detail}"
            log.error("Process %s of %s: %s", self._process.pid, self.recipe.command.argv[0], explanation.strip())
        else:
            log.info("Process %s is being stopped.", self._process.pid)

    # Starting

    def _new_process(self) -> Process:
        stdout = StdoutReader(self._user, self._on_line, self._on_skipped_line)
        return Process(self._launch, self._user, stdout, self._on_process_end, self._on_denial)

    async def _start(self, client: Sender) -> None:
        command = self.recipe.command
        try:
            async with asyncio.timeout(self.recipe.start_within), starting.alone_in_home(command, self._launch):
                server = await self._open(client, eras.LEGACY[-1], modern_first=client.is_modern)
        except TimeoutError:
            raise failures.not_ready(self._process, self.stray_line, self.recipe.start_within) from None
        except (OSError, ValueError) as error:
            raise failures.cannot_start(error, self._launch.argv[0], self._launch.cwd) from None
        if not server.is_modern:
            self._process.write_line(calls.encode(Message.notification("notifications/initialized")))
        self.server = server
        self.calls = Calls(server, self._ids, self._process.write_line, self._broadcast, is_shared=command.is_shared)
        self._has_started_or_failed.set()

    async def _open(self, client: Sender, legacy_revision: str, *, modern_first: bool) -> ChildInfo:
        confined = await asyncio.to_thread(starting.prepare, self.recipe.command, self._launch, self._confiner)
        await self._process.start(confined)
        user = "all users" if self.recipe.command.is_shared else client.caller.display_name
        log.info("Process %s of %s was started for %s.", self._process.pid, self.recipe.command.argv[0], user)
        capabilities = client.capabilities_for(modern_child=False, is_shared=self.recipe.command.is_shared)
        try:
            return await handshake.perform(self.ask, capabilities, legacy_revision, modern_first=modern_first)
        except handshake.RefusedError as error:
            if error.revision_to_try:
                legacy_revision = error.revision_to_try
            elif not self._process.is_ending:
                raise failures.no_common_revision(self._process.without_secrets(str(error))) from None
            elif not modern_first:
                raise failures.ended(self._process, self.stray_line, was_ready=False) from None
        # A new process, since some legacy servers exit at a first request that they do not accept.
        await self._process.stop()
        self._process = self._new_process()
        return await self._open(client, legacy_revision, modern_first=False)

    def ask(self, method: str, params: JsonObject) -> asyncio.Future[JsonObject]:
        """Send a request of authsrv's own. The future gets the response, or an empty object if the process ends."""
        request_id = next(self._ids)
        answer = self._own_answers[request_id] = self._loop.create_future()
        if self._process.has_ended:
            answer.set_result({})
        self._process.write_line(calls.encode(Message.request(request_id, method, params)))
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
                async with asyncio.timeout(idle_timeout - idle_for):
                    await self._changed.wait()
        raise failures.ended(self._process, self.stray_line, was_ready=True)

    async def _retire_if_hung(self) -> None:
        """Any response shows that it is alive, even an error."""
        if self.server and self.server.is_modern:  # MCP 2026-07-28 has no ping.
            ping = Message.request(next(self._ids), "server/discover", {"_meta": eras.envelope({})})
        else:
            ping = Message.request(next(self._ids), "ping", {})
        self._has_responded.clear()
        self._process.write_line(calls.encode(ping))
        try:
            async with asyncio.timeout(PING_WITHIN):
                await self._has_responded.wait()
        except TimeoutError:
            log.warning("Process %s has answered neither a call nor a ping, and is replaced.", self._process.pid)
            self.retire()

    def _on_process_end(self) -> None:
        for answer in self._own_answers.values():
            if not answer.done():
                answer.set_result({})
        self._changed.set()

    def _on_denial(self, detail: str, remedy: str) -> None:
        if self.report:
            self.report(failures.denied_path(detail, remedy))

    def _on_skipped_line(self, request_id: int | None, error: InputError) -> None:
        """Only its own call fails, since the process may be serving others."""
        description = f"The MCP server's reply cannot be passed on: {error}. {MAY_HAVE_RUN}"
        if request_id is None:
            self.stray_line = self._process.log_line("stdout", f"(a line was skipped: {error})".encode())
        else:
            self._on_message(Message.error(request_id, description))

    def _on_line(self, line: bytes) -> bool:
        """Return whether it answers a call. Raises InputError for a line that is too large to read."""
        message = _parse(line)
        if message is None:
            if line.strip():  # Many servers print a banner, and clients put up with it.
                self.stray_line = self._process.log_line("stdout", line)
            return False
        if self.calls and len(line) < _MAX_ERROR_SIZE and (error := _error_text(message)):
            self._process.look_for_denial(self._process.without_secrets(error))
        answers_a_call = message.method is None and self.calls is not None and self.calls.awaits(message)
        self._on_message(message)
        return answers_a_call

    def _on_message(self, message: Message) -> None:
        self._unanswered_since = None
        if message.method is None:
            self._has_responded.set()
        if message.method == "ping" and message.is_request:
            self._process.write_line(calls.encode(message.result_reply({})))
        elif self.calls and not self._answers_us(message):
            self.calls.receive(message)
        elif message.method is None:
            self._on_own_response(message)
        elif message.is_request:
            refusal = message.error_reply("No request is relayed before the first call.", jsonrpc.METHOD_NOT_FOUND)
            self._process.write_line(calls.encode(refusal))

    def _answers_us(self, message: Message) -> bool:
        return message.method is None and calls.as_our_id(message.id) in self._own_answers

    def _on_own_response(self, response: Message) -> None:
        """An error with the id null is taken for the answer to the oldest request that has none."""
        unanswered = {id_: answer for id_, answer in self._own_answers.items() if not answer.done()}
        has_no_id = response.fields.get("id") is None
        request_id = next(iter(unanswered), None) if has_no_id else calls.as_our_id(response.id)
        if request_id in unanswered:
            unanswered[request_id].set_result(response.fields)


def _error_text(message: Message) -> str:
    """The SDKs turn a tool's exception into its result, and print nothing."""
    if message.result.get("isError"):
        content = message.result.get("content")
        first = content[0] if isinstance(content, list) and content else None
        return str(first.get("text", "")) if isinstance(first, dict) else ""
    return str(jsonrpc.object_at(message.fields, "error").get("message", ""))


def _parse(line: bytes) -> Message | None:
    """None if the line is not a JSON-RPC message. Raises InputError if it is too large to read."""
    if not line.lstrip(b" \t\r\xef\xbb\xbf").startswith(b"{"):
        return None
    try:
        fields = reply.load(line if line.isascii() else line.decode(errors="replace").encode())
    except InputError:
        raise
    except (ValueError, RecursionError):
        return None
    if fields.get("jsonrpc") != "2.0":
        return None
    is_valid = isinstance(fields["method"], str) if "method" in fields else "result" in fields or "error" in fields
    return Message.of(fields) if is_valid else None
