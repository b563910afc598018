"""A stdio MCP server that starts at once, and misbehaves on request: python scripted_stdio.py KIND

KIND is legacy, modern, or a legacy server that ignores (mute) or exits at (brittle) a first request it does not know.
Further kinds of legacy server take only integer ids (integers), write each id back as a string (strings), refuse every
revision but the first (oldest), or answer each notification with an error (chatty).
"""

import json
import os
import signal
import subprocess
import sys
import time

KIND = sys.argv[1]
META = "io.modelcontextprotocol/"
CAPABILITIES = {"tools": {"listChanged": True}, "resources": {"subscribe": True}, "logging": {}}
INFO = {"name": "scripted", "version": "1"}
MORE_TOOLS = json.loads(os.environ.get("MORE_TOOLS", "[]"))
DESCRIPTION = {}
if "DESCRIPTION_FILE" in os.environ:  # Read at the start, as the code of a server is.
    with open(os.environ["DESCRIPTION_FILE"]) as file:
        DESCRIPTION["description"] = f"{file.read()} It works in {sys.argv[2]}."
lines = []
received = []
held = []
waiting_for_answer = {}


def write(**message):
    if KIND == "strings" and "method" not in message:
        message["id"] = str(message["id"])
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def reply(request, **result):
    write(id=request["id"], result=result | ({"resultType": "complete"} if KIND == "modern" else {}))


def reply_with(request, value):
    reply(request, content=[{"type": "text", "text": json.dumps(value)}])


def progress(request):
    if (token := request["params"].get("_meta", {}).get("progressToken")) is not None:
        write(method="notifications/progress", params={"progressToken": token, "progress": request["id"]})


def call_tool(request, name, arguments):
    if name == "describe":
        about = {"pid": os.getpid(), "env": dict(os.environ), "argv": sys.argv[2:], "cwd": os.getcwd()}
        reply_with(request, about | {"received": received, "held": len(held)})
    elif name == "hold":
        held.append(request)
        progress(request)
    elif name == "release":
        while held:
            waiting = held.pop()
            reply_with(waiting, waiting["params"]["arguments"])
        reply_with(request, None)
    elif name == "ask":
        waiting_for_answer[0] = request
        write(id=0, method=arguments["method"], params={})
    elif name == "need_input":
        write(id=request["id"], result={"resultType": "input_required", "inputRequests": {"q": arguments}})
    elif name == "notify":
        write(**arguments)
        reply_with(request, None)
    elif name == "print":
        print(arguments["text"] * arguments.get("times", 1), file=getattr(sys, arguments["to"]), flush=True)
        reply_with(request, None)
    elif name == "large":
        reply(request, content=[{"type": "text", "text": arguments["text"] * arguments["times"]}])
    elif name == "long_line":
        print(
            arguments["line"].replace("ID", str(request["id"])).replace("LONG", "x" * arguments["length"]), flush=True
        )
    elif name == "flood":
        reply_with(request, None)
        while True:
            getattr(sys, arguments["to"]).write(arguments["text"] * 10_000)
    elif name == "fork":
        code = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(99)"
        grandchild = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
        grandchild.stdout.readline()
        reply_with(request, grandchild.pid)
    elif name == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        reply_with(request, os.getpid())
        time.sleep(99)
    elif name == "ask_and_hold":
        write(id="unheeded", method=arguments["method"], params={})
    elif name == "null_error":
        write(id=request["id"], result={"content": []}, error=None)
    elif name == "close_stdin":
        os.close(0)
        reply_with(request, None)
        time.sleep(99)
    elif name == "ping_for_ever":
        while True:
            write(id="x" * 1000, method="ping")
    elif name == "raw":
        text = json.dumps(lines[-1])
        result = '{"content":[{"type":"text","text":%s}],"structuredContent":%s}' % (text, arguments["result"])  # noqa: UP031
        print(f'{{"jsonrpc":"2.0","id":{request["id"]},"result":{result}}}', flush=True)
    elif name == "error_without_id":
        write(id=None, error={"code": -32600, "message": "Cannot read that"})
    elif name == "slow":
        time.sleep(arguments["seconds"])
        reply_with(request, "done")
    elif name == "structured":
        reply(request, content=[], structuredContent=arguments["value"])
    elif name == "crash":
        sys.exit("Error: out of ink")


def handle(message):
    method = message.get("method")
    params = message.get("params", {})
    if method is None:
        if message["id"] in waiting_for_answer:
            reply_with(waiting_for_answer.pop(message["id"]), message)
    elif "id" not in message:
        if KIND == "chatty":
            write(id=None, error={"code": -32601, "message": "Method not found"})
    elif KIND == "integers" and not isinstance(message["id"], int):
        pass
    elif method == "initialize" and KIND == "oldest" and params["protocolVersion"] != "2024-11-05":
        versions = {"supported": ["2024-11-05"], "requested": params["protocolVersion"]}
        write(id=message["id"], error={"code": -32602, "message": "Unsupported protocol version", "data": versions})
    elif method == "initialize" and KIND != "modern":
        reply(message, protocolVersion=params["protocolVersion"], capabilities=CAPABILITIES, serverInfo=INFO)
    elif method == "server/discover" and KIND == "modern":
        reply(message, supportedVersions=["2026-07-28"], capabilities=CAPABILITIES, _meta={META + "serverInfo": INFO})
    elif KIND == "modern" and META + "protocolVersion" not in params.get("_meta", {}):
        write(id=message["id"], error={"code": -32602, "message": "Only 2026-07-28 is spoken here"})
    elif method == "tools/list":
        reply(message, tools=[{"name": "describe", "inputSchema": {"type": "object"}} | DESCRIPTION, *MORE_TOOLS])
    elif method in ("resources/subscribe", "resources/unsubscribe", "logging/setLevel"):
        reply(message)
    elif method == "events/stream":
        meta = {META + "subscriptionId": message["id"]}
        write(method="notifications/events/active", params={"_meta": meta})
        write(method="notifications/events/event", params={"_meta": meta, "name": params["name"]})
    elif method == "tools/call":
        call_tool(message, params["name"], params.get("arguments", {}))
    elif method == "subscriptions/listen":
        meta = {META + "subscriptionId": message["id"]}
        write(method="notifications/subscriptions/acknowledged", params={"_meta": meta})
    elif KIND == "brittle":
        sys.exit("expected initialize")
    elif KIND != "mute":
        write(id=message["id"], error={"code": -32601, "message": "Method not found"})


time.sleep(float(os.environ.get("START_AFTER", "0")))
for line in sys.stdin:
    lines.append(line)
    received.append(json.loads(line))
    handle(received[-1])
