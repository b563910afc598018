"""Write docs/reference.md from the code: python -m tests.reference"""

from pathlib import Path

import typer

from authsrv import cli
from authsrv.check import report
from authsrv.server.core.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

## Settings

A setting comes from a flag of `authsrv serve`, else from its variable, else from `authsrv.toml` in the current folder
(or the file named by `--config` or `AUTHSRV_CONFIG`). In the file, leave out the prefix: `access_token_ttl = "15m"`.
A duration is seconds, or a number with `s`, `m`, `h` or `d`. Networks are CIDRs, separated by commas.

| Variable | Default | Meaning |
|---|---|---|
"""
NOTES = """
Keep a copy of the secret key (`data/secret.key` unless you set one): the database cannot be opened without it.

With `AUTHSRV_FETCH_PROXY`, authsrv still resolves and checks each name, but the proxy resolves it again. Have the
proxy refuse private addresses too.
"""
COMMANDS = """
## Commands

`authsrv COMMAND --help` explains each option. One marked `...` may be repeated. `--config` goes before the
command, and `--data-dir` anywhere.
Commands work on the database itself, beside a running server, so give them its settings.

| Command | What it does | Options |
|---|---|---|
"""
CHECKS = """
## Checks

What [`authsrv check`](troubleshooting.md#authsrv-check) tests.

| Check | Level | Source |
|---|---|---|
"""


def default(name, value):
    if isinstance(value, bool):
        return "on" if value else "off"
    return "`http://localhost:PORT`" if name == "issuer" else "" if value in (None, (), "") else f"`{value}`"


def usage(parameter):
    if parameter.param_type_name == "argument":
        return parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]"
    return parameter.opts[0] + ("..." if parameter.multiple else "")


def commands(command, *path):
    if hasattr(command, "list_commands"):
        for name in sorted(command.list_commands(None)):
            yield from commands(command.get_command(None, name), *path, name)
    else:
        arguments = [usage(one) for one in command.params if one.param_type_name == "argument"]
        options = [f"`{usage(one)}`" for one in command.params if one.param_type_name == "option"]
        yield f"| `{' '.join([*path, *arguments])}` | {' '.join(command.help.split())} | {' '.join(options)} |\n"


def page():
    rows = (
        f"| `AUTHSRV_{name.upper()}` | {default(name, field.default)} | {field.description} |\n"
        for name, field in Settings.model_fields.items()
    )
    checks = (
        f"| `{one.name}`{'' if one in report.READING else ' (`--login`)'} | {one.level} | {one.source} |\n"
        for one in report.EVERY
    )
    return "".join([INTRODUCTION, *rows, NOTES, COMMANDS, *commands(typer.main.get_command(cli.app)), CHECKS, *checks])


if __name__ == "__main__":
    PAGE.write_text(page())
