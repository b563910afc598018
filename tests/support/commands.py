"""The command line, run in this process against a World's database."""

import io
import json
import sys

import pytest

from authsrv import cli


class Commands:
    def __init__(self, world, monkeypatch, capsys):
        self.monkeypatch = monkeypatch
        self.capsys = capsys
        for name, value in world.settings.items():
            monkeypatch.setenv(f"AUTHSRV_{name.upper()}", str(value))

    def _run(self, arguments, stdin):
        self.monkeypatch.setattr(sys, "argv", ["authsrv", *map(str, arguments)])
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, self.capsys.readouterr()

    def __call__(self, *arguments, stdin=""):
        status, printed = self._run(arguments, stdin)
        assert not status, f"{status} {printed.err}"
        return json.loads(printed.out) if "--json" in arguments else printed.out

    def attempt(self, *arguments):
        """Run a command with --json. Returns what it printed, or None if it refused its input."""
        status, printed = self._run([*arguments, "--json"], "")
        assert not status or str(status).startswith("authsrv: "), printed.err
        return None if status else json.loads(printed.out)

    def fails(self, *arguments, stdin=""):
        status, printed = self._run(arguments, stdin)
        assert status
        return f"{status} {printed.err}"
