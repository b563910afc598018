"""A stdio MCP server that runs whatever Python it is sent, as a server with a shell tool would. It needs no package."""

import errno
import json
import sys

PRELUDE = """
import ctypes, fcntl, os, pathlib, resource, shutil, signal, socket, sqlite3, subprocess, sys
from pathlib import Path

def c(function, *arguments):
    result = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), function)
    return result
"""


def run(code):
    """The value of its last statement, or the name of the error that it raises."""
    names = {}
    exec(PRELUDE, names)
    statements, _, last = code.rpartition("; ")
    try:
        exec(statements, names)
        return {"value": eval(last, names)}
    except OSError as error:
        return {"error": errno.errorcode.get(error.errno, repr(error))}
    except Exception as error:
        return {"error": repr(error)}


def main():
    for request in map(json.loads, sys.stdin):
        if request["method"] == "initialize":
            info = {"name": "obedient", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
        elif request["method"] == "tools/call":
            outcome = json.dumps(run(request["params"]["arguments"]["code"]), default=str)
            result = {"content": [{"type": "text", "text": outcome}]}
        else:
            result = {"tools": []}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


if __name__ == "__main__":
    main()
