"""One operating-system process and its group: starting it, reading its lines, and ending it."""

import asyncio
import functools
import logging
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from authsrv import clock
from authsrv.guard.http.memory import Reservation
from authsrv.protocol import text
from authsrv.proxy.backends.base import AUTHSRV_ITSELF
from authsrv.proxy.backends.stdio.command import Launch
from authsrv.proxy.backends.stdio.stdout import Pace, StdoutReader
from authsrv.proxy.confinement import denials
from authsrv.proxy.confinement.confiner import Confined
from authsrv.proxy.records import log

GRACE = 2.0
"""The seconds that a process has to exit after its stdin is closed, and again after SIGTERM."""
LOG_LINES_A_MINUTE = 100
_MAX_LOG_LINE = 1000
_MAX_UNREAD = 32 * 2**20
"""With this much waiting for its stdin, it is sent no further request. At three times as much, it is ended."""
_KEPT_STDERR_LINES = 20
_MAX_DENIALS = 200
"""Of one process. Each costs us some looks at the file system."""
_LAST_OUTPUT_WITHIN = 0.25
_LOOK_EVERY = 0.02
_STDIN = 0
_STDOUT = 1
_STDERR = 2


@functools.cache
def _keep_inherited_files_from_children() -> None:
    """uvloop, unlike `subprocess`, passes on the files that our own parent left open. Python's own are never passed."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > _STDERR:
            with suppress(OSError):  # The listing's own descriptor is closed by now.
                os.set_inheritable(descriptor, False)


class Process(asyncio.SubprocessProtocol):
    def __init__(
        self,
        launch: Launch,
        user: str,
        stdout: StdoutReader,
        on_end: Callable[[], None],
        on_denial: Callable[[str, str], None],
    ) -> None:
        """It counts towards the shares of `user`. `on_end` is called once, when no further line can come.

        `on_denial` is given the line of stderr, if any, that tells of a denied path, and the remedy.
        """
        self.pid = 0
        self.is_ending = False
        """It has exited, or closed its stdin or stdout. Its last lines may be unread."""
        self.has_ended = False
        """No further line will be read."""
        self.fault = ""
        """Why we have given it up, if we have."""
        self.last_stderr_lines: deque[str] = deque(maxlen=_KEPT_STDERR_LINES)
        self.confined: Confined | None = None
        self.denial_remedies: list[str] = []
        self._launch = launch
        self._on_denial = on_denial
        self._stdout = stdout
        self._on_end = on_end
        self._transport: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._unread_input = Reservation(user)
        self._pace = Pace.of(user)
        # Servers complain at length of the probes of a trial run. If that run fails, the server's health says why.
        self._log_level = logging.DEBUG if user == AUTHSRV_ITSELF.subject else logging.INFO
        self._stderr_line = b""
        self._minute_began_at = clock.ticks()
        self._lines_this_minute = 0
        self._denials_looked_at = 0

    async def start(self, confined: Confined | None) -> None:
        """Raises OSError or ValueError. No shell is involved, and the process leads a group of its own."""
        self.confined = confined
        launch = confined or self._launch
        _keep_inherited_files_from_children()
        await asyncio.get_running_loop().subprocess_exec(
            lambda: self, *launch.argv, env=launch.env, cwd="/" if confined else launch.cwd, start_new_session=True
        )

    @property
    def exit_status(self) -> int | None:
        """Negative for a signal, and None while the process runs."""
        return self._transport.get_returncode() if self._transport else None

    @property
    def _stdin(self) -> asyncio.WriteTransport | None:
        pipe = self._transport.get_pipe_transport(_STDIN) if self._transport else None
        return None if pipe is None or pipe.is_closing() else cast(asyncio.WriteTransport, pipe)

    @property
    def is_clogged(self) -> bool:
        stdin = self._stdin
        return stdin is not None and stdin.get_write_buffer_size() > _MAX_UNREAD

    def write_line(self, line: bytes) -> None:
        stdin = self._stdin
        if stdin is None:
            return
        if stdin.get_write_buffer_size() > 3 * _MAX_UNREAD:
            self._give_up("it does not read its input")
        else:
            stdin.write(line + b"\n")
            self._unread_input.resize_regardless(stdin.get_write_buffer_size())

    def _give_up(self, fault: str) -> None:
        self.fault = fault
        self._end()

    def log_line(self, stream: str, line: bytes) -> str:
        """Put a line of its output into our log, within the bound. Return it as it is safe to show."""
        shown = self.without_secrets(line[: 8 * _MAX_LOG_LINE].decode(errors="replace"))
        if clock.ticks() - self._minute_began_at > 60:
            self._minute_began_at = clock.ticks()
            self._lines_this_minute = 0
        self._lines_this_minute += 1
        if self._lines_this_minute <= LOG_LINES_A_MINUTE:
            log.log(self._log_level, "Process %s %s: %s", self.pid, stream, shown)
        elif self._lines_this_minute == LOG_LINES_A_MINUTE + 1 and self._log_level > logging.DEBUG:
            log.warning("Process %s prints over %s lines a minute. The rest are dropped.", self.pid, LOG_LINES_A_MINUTE)
        return shown

    def without_secrets(self, output: str) -> str:
        for secret in self._launch.secrets:
            output = output.replace(secret, "[hidden]")
        return text.clean(output, _MAX_LOG_LINE)

    # What the event loop calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self.pid = self._transport.get_pid()

    def resume_writing(self) -> None:
        self._unread_input.resize(0)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        began_at = clock.ticks()
        useless = 1.0
        if fd != _STDOUT:
            self._read_stderr(data)
        elif not self.has_ended:
            useless = self._stdout.feed(data)
        if useless:
            self._pause(fd, self._pace.pause_after(useless * (clock.ticks() - began_at)))

    def _output_pipe(self, fd: int) -> asyncio.ReadTransport | None:
        pipe = self._transport.get_pipe_transport(fd) if self._transport else None
        return None if pipe is None or pipe.is_closing() else cast(asyncio.ReadTransport, pipe)

    def _pause(self, fd: int, seconds: float) -> None:
        is_last_output = self.is_ending and not self.has_ended
        if seconds > 0 and not is_last_output and (pipe := self._output_pipe(fd)):
            pipe.pause_reading()
            asyncio.get_running_loop().call_later(seconds, self._resume, fd)

    def _resume(self, fd: int) -> None:
        if pipe := self._output_pipe(fd):
            pipe.resume_reading()

    def _read_stderr(self, data: bytes) -> None:
        *lines, rest = (self._stderr_line + data).split(b"\n")
        self._stderr_line = rest[: 8 * _MAX_LOG_LINE]
        # Of a flood, only what fits into the log is looked at, and the end, where a process says why it exits.
        room_in_log = max(0, LOG_LINES_A_MINUTE + 1 - self._lines_this_minute)
        del lines[room_in_log:-_KEPT_STDERR_LINES]
        for line in lines:
            if line.strip():
                shown = self.log_line("stderr", line)
                line_before = self.last_stderr_lines[-1] if self.last_stderr_lines else ""
                self.look_for_denial(shown, line_before, detail=f"stderr: {shown}")
                self.last_stderr_lines.append(shown)

    def look_for_denial(self, line: str, line_before: str = "", detail: str = "") -> None:
        if self.confined is None or self._denials_looked_at >= _MAX_DENIALS or not denials.tells_of_denial(line):
            return
        self._denials_looked_at += 1
        remedy = denials.remedy_for(line, line_before, self.confined)
        if remedy and remedy not in self.denial_remedies:
            self.denial_remedies.append(remedy)
            self._on_denial(detail, remedy)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != _STDERR:
            self._end_soon()

    def process_exited(self) -> None:
        self._exited.set()
        self._end_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    def _end_soon(self) -> None:
        """Its last output and its status may still be on their way. But a grandchild can hold a pipe open for ever."""
        self.is_ending = True
        self._resume(_STDOUT)
        self._resume(_STDERR)
        asyncio.get_running_loop().call_later(_LAST_OUTPUT_WITHIN, self._end)

    def _end(self) -> None:
        if self.has_ended:
            return
        self.is_ending = self.has_ended = True
        self._read_stderr(b"\n")
        if not self.fault:
            self._stdout.feed(b"\n")
        self._on_end()

    # Ending it

    def terminate(self) -> None:
        if self._transport is not None:
            self._signal_group(signal.SIGTERM)

    async def stop(self) -> None:
        """MCP, stdio, Shutdown: close its stdin, then send SIGTERM, then SIGKILL. The signals go to the whole group."""
        self.is_ending = self.has_ended = True
        self._stdout.clear()
        if self._transport is None:  # Then `pid` is 0, which would signal our own group.
            return
        try:
            if stdin := self._stdin:
                stdin.close()
            await self._wait_for_exit()
            self._signal_group(signal.SIGTERM)
            await self._wait_for_group()
        finally:
            self._signal_group(signal.SIGKILL)
            self._unread_input.resize(0)
            await self._wait_for_exit()
            await self._wait_for_group()  # The others die in their own time. A confined server is one of them.
            self._transport.close()
            self._transport = None

    async def _wait_for_exit(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                await self._exited.wait()

    async def _wait_for_group(self) -> None:
        for _ in range(int(GRACE / _LOOK_EVERY)):
            if not self._signal_group(0):
                return
            await asyncio.sleep(_LOOK_EVERY)

    def _signal_group(self, number: int) -> bool:
        """Return False if the group has no process left."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies.
            return False
        return True
