"""The command line. A command parses, calls one function and prints. Only the command that is run gets imported."""

import atexit
import gc
import importlib
import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from authsrv.cli import shared
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.manage import kinds

__all__ = ["main"]

# Commands that belong to no managed kind. Each is the function of that name in this module of the package.
_SINGLE_COMMANDS = {
    "serve": "serve",
    "status": "status",
    "share": "share",
    "proxy": "proxy",
    "check": "check",
    "token": "token",
    "export": "configuration",
    "apply": "configuration",
    "backup": "backup",
    "restore": "backup",
}


# In the order of --help.
_PANELS = {
    "Every day": ("serve", "share", "status", "resource", "tool", "user", "group", "call"),
    "When something waits or fails": ("approval", "review", "attempt", "check", "token"),
    "Apps and their access": ("client", "policy", "grant", "workload"),
    "Evidence": ("access", "audit", "webhook"),
    "Setting up": ("provider", "service", "proxy", "export", "apply", "api-key"),
    "Upkeep": ("backup", "restore", "key", "folder", "twin"),
}
_PANEL_OF = {name: panel for panel, names in _PANELS.items() for name in names}


class _LazyGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_PANEL_OF)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _PANEL_OF:
            # Typer suggests the nearest of these keys for a mistyped command.
            self.commands = dict.fromkeys(_PANEL_OF, self)
            return None
        command = _load(cmd_name)
        command.rich_help_panel = _PANEL_OF[cmd_name]
        return command


def _load(name: str) -> Any:
    if name in kinds.MODULES:
        gc.set_threshold(50_000)  # These commands are short, and mostly import, which leaves little garbage.
        from authsrv.cli import generated

        return typer.main.get_group(generated.group(name))
    module = importlib.import_module(f"{__name__}.{_SINGLE_COMMANDS[name]}")
    single = shared.plain_typer()
    single.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(getattr(module, name))
    return typer.main.get_command(single)


app = typer.Typer(
    cls=_LazyGroup,
    help="A self-hosted OAuth 2.1 authorization server for MCP.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        from importlib.metadata import version

        print(f"authsrv {version('authsrv')}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    config: shared.ConfigOption = None,
    data_dir: Annotated[Path | None, typer.Option(help="The data folder.")] = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    context.obj = shared.GlobalFlags(config, {"data_dir": data_dir})


def _data_dir_first(arguments: list[str]) -> list[str]:
    """Move --data-dir to the front, where Typer expects it. It belongs to every command, so it may stand anywhere."""
    for start, argument in enumerate(arguments):
        if argument == "--":
            break
        if argument.partition("=")[0] == "--data-dir":
            end = start + 1 if "=" in argument else start + 2
            if end <= len(arguments):
                return arguments[start:end] + arguments[:start] + arguments[end:]
    return arguments


def main() -> None:
    atexit.register(gc.freeze)  # Python would spend a quarter of a short command's time collecting as it exits.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for argument in sys.argv:
            argument.encode()
        app(_data_dir_first(sys.argv[1:]), prog_name="authsrv")
    except UnicodeEncodeError:
        sys.exit("authsrv: an argument is not valid UTF-8")
    except (InputError, Refusal) as error:
        sys.exit(f"authsrv: {text.clean(str(error), 2000)}")
