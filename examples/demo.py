"""Start authsrv and the notes server with a throwaway user, and say how to connect: `make demo`."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

INSTRUCTIONS = """
Paste this URL into your MCP client:  {resource}

  Claude Code   claude mcp add --transport http notes {resource}
  Codex         codex mcp add notes --url {resource}
  Inspector     npx @modelcontextprotocol/inspector

When the browser opens, sign in as  demo  with the password  {password}

Ctrl-C stops both servers and deletes the demo's data.
"""


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run(port: int, mcp_port: int, cleanup: ExitStack) -> None:
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    resource = f"http://localhost:{mcp_port}/mcp"
    env = {name: value for name, value in os.environ.items() if not name.startswith("AUTHSRV_")}
    env |= {"ISSUER": f"http://localhost:{port}", "RESOURCE": resource, "AUTHSRV_DATA_DIR": folder}

    def authsrv(*arguments: str) -> dict[str, str]:
        command = [sys.executable, "-m", "authsrv", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, cwd=folder, env=env, stdin=subprocess.DEVNULL))

    def start(port: int, *arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", *arguments, "--port", str(port)]
        process = cleanup.enter_context(subprocess.Popen(command, cwd=folder, env=env))
        cleanup.callback(process.terminate)
        while not is_listening(port):
            if process.poll() is not None:
                sys.exit(process.returncode)
            time.sleep(0.1)
        return process

    password = authsrv("user", "add", "demo", "--admin")["password"]
    authsrv("resource", "add", resource, "--scope", "notes:read=Read your notes", "--scope", "notes:write=Add notes")
    server = start(port, "authsrv", "serve")
    start(mcp_port, "uvicorn", "notes:app", "--app-dir", str(Path(__file__).resolve().parent), "--log-level", "warning")
    print(INSTRUCTIONS.format(resource=resource, password=password), flush=True)
    server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9000)
    parser.add_argument("--mcp-port", type=int, default=8000)
    options = parser.parse_args()
    busy = [port for port in (options.port, options.mcp_port) if is_listening(port)]
    if busy:
        sys.exit(f"Port {busy[0]} is in use. Choose others: make demo ARGS='--port 9001 --mcp-port 8001'")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        run(options.port, options.mcp_port, stack)
