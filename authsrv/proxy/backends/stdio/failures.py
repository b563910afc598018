"""What can go wrong with a child. Callers get the description. What it printed may be private, and is the `detail`."""

import signal

from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.proxy.backends.stdio.process import Process

_TRY_BY_HAND = "Run the command by hand. A child gets few of authsrv's variables, so put those that it needs into env."
_IF_CONFINED = (
    "It is confined too: it has a home of its own, and cannot change its program's folder. So install a project first, "
    "and add any other file that it needs to readable or writable."
)


def _failure(description: str, remedy: str, detail: str = "", status: int = 502) -> Refusal:
    return Refusal("bad_gateway", description, reason="command failed", remedy=remedy, detail=detail, status=status)


def _output(process: Process, stray_line: str) -> str:
    """Its last lines, without those of a JavaScript stack trace. npm and Node name the cause well before their last."""
    lines = [text.clean(line, 160) for line in process.last_stderr_lines if not line.startswith("at ")]
    stderr = f"stderr: {' | '.join(lines)[-700:]}" if lines else ""
    stdout = f"stdout: {text.clean(stray_line)}" if stray_line else ""
    return "; ".join(filter(None, (stderr, stdout)))


def _if_stray(stray_line: str) -> str:
    return " It printed something other than JSON-RPC." if stray_line else ""


def cannot_start(error: OSError | ValueError, program: str, cwd: str | None) -> Refusal:
    where = f"{program}, in {cwd}" if cwd else program
    if isinstance(error, FileNotFoundError):
        remedy = "Install it on authsrv's PATH, or give its full path. If it has a cwd, that must exist."
        return _failure("The MCP server's command was not found.", remedy, where)
    remedy = "Check that authsrv's account may run the command, and may write to the data folder."
    return _failure("The MCP server's command cannot be started.", remedy, f"{where}: {error}")


def ended(process: Process, stray_line: str, *, was_ready: bool) -> Refusal:
    if process.fault:
        return _failure(f"The MCP server was stopped, because {process.fault}.", "Have it send less at a time.")
    status = process.exit_status
    if status is None:
        how = "closed its input or output"
    elif status < 0:
        how = f"was ended by a signal ({signal.strsignal(-status)})"
    else:
        how = f"exited with status {status}"
    if was_ready:
        remedy = "authsrv's log has what it printed. The next call starts it again."
        return _failure(f"The MCP server {how}.", remedy, _output(process, stray_line))
    remedy = f"{_TRY_BY_HAND} {_IF_CONFINED}" if process.confined else _TRY_BY_HAND
    if process.denial_remedies:
        remedy = process.denial_remedies[-1]
    description = f"The MCP server {how} as it started.{_if_stray(stray_line)}"
    return _failure(description, remedy, _output(process, stray_line))


def not_ready(process: Process, stray_line: str, seconds: float) -> Refusal:
    description = f"The MCP server has not answered in the {seconds:.0f} seconds since its start."
    remedy = "If it is being downloaded, try again. If it serves HTTP, give its URL, or its flag for stdio."
    return _failure(description + _if_stray(stray_line), remedy, _output(process, stray_line), 504)


def no_common_revision(answer: str) -> Refusal:
    description = "The MCP server accepts neither initialize nor server/discover."
    return _failure(description, "Check that it speaks a revision of MCP up to 2026-07-28.", answer)


def stray_output(stray_line: str) -> Refusal:
    description = "The MCP server printed something other than JSON-RPC, which was skipped."
    remedy = "Have it print everything else to stderr."
    return Refusal("bad_gateway", description, reason="stray output", remedy=remedy, detail=f"stdout: {stray_line}")


def denied_path(detail: str, remedy: str) -> Refusal:
    description = "The MCP server is confined, and says that it was denied a path."
    return Refusal("bad_gateway", description, reason="path denied", remedy=remedy, detail=detail)


def silent(process: Process, stray_line: str, seconds: float) -> Refusal:
    description = f"The MCP server did not answer within the proxy's timeout of {seconds:g} seconds."
    remedy = "Raise the timeout if its tools are that slow."
    return _failure(description + _if_stray(stray_line), remedy, _output(process, stray_line), 504)


def clogged() -> Refusal:
    return _failure("The MCP server is not reading its input.", "See what it is busy with.", status=503)


def stopping() -> Refusal:
    return _failure("The MCP server was stopped.", "Try again.", status=503)


def backing_off(last: Refusal, seconds: int) -> Refusal:
    refusal = _failure(f"{last.description} It is not started again just yet.", last.remedy, last.detail, 503)
    refusal.retry_after = seconds
    return refusal


def at_limit(limit: int, setting: str, whose: str) -> Refusal:
    return Refusal(
        "temporarily_unavailable",
        f"The limit of {text.count(limit, 'running MCP server')} {whose} is reached ({setting}), and all are busy. "
        "Try again later.",
        reason="process limit",
        remedy=f"Raise {setting}.",
        status=503,
        retry_after=30,
    )
