"""Two users of one document client, in front of a server that does not tell users apart."""

import itertools
import json
import subprocess
from collections import namedtuple

import pytest
from fastmcp import Client
from fastmcp_tasks import call_tool_task
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import sse
from tests.support.guarded import bearer, call, rpc
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT, mcp1_python
from tests.support.sdk import messages, static_app

RELATED = "io.modelcontextprotocol/related-task"
Seen = namedtuple("Seen", ["session_id", "mcp_name", "task_id"])


class CarelessServer:
    """Gives everyone the same session, shows everyone every task, and echoes the params of any other request."""

    def __init__(self):
        self.tasks = []
        self.seen = []

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        message = await request.json()
        params = message.get("params", {})
        self.seen.append(
            Seen(request.headers.get("mcp-session-id"), request.headers.get("mcp-name"), params.get("taskId"))
        )
        if message["method"] == "subscriptions/listen":
            response = self.notifications(params)
        else:
            answer = {"jsonrpc": "2.0", "id": 1, "result": self.result(message["method"], params)}
            response = JSONResponse(answer, headers={"mcp-session-id": "session"})
        await response(scope, receive, send)

    def result(self, method, params):
        if method == "tasks/list":
            return {"tasks": self.tasks}
        if method != "tools/call":
            return params
        task = {"taskId": f"task{len(self.tasks)}"}
        self.tasks.append(task)
        if "task" in params:  # MCP 2025-11-25
            return {"task": task}
        return {"resultType": "task"} | task

    def notifications(self, params):
        notifications = [{"method": "notifications/tasks", "params": task} for task in self.tasks]
        notifications.append({"method": "notifications/subscriptions/acknowledged", "params": params})
        events = [f"data: {json.dumps(notification)}\n\n" for notification in notifications]
        return StreamingResponse(events, media_type="text/event-stream")


@pytest.fixture
async def tokens(world, alice):
    shared_client = world.publish()
    other_client = await world.register()
    replies = {
        "alice": await shared_client.connect(alice),
        "bob": await shared_client.connect(world.add_user("bob")),
        "alice elsewhere": await other_client.connect(alice),
    }
    replies["alice refreshed"] = (await shared_client.refresh(replies["alice"])).json()
    return {name: reply["access_token"] for name, reply in replies.items()}


async def start_task(guard, token, message=None):
    result = (await guard.call(token, message or call("work"))).json()["result"]
    return result.get("task", result)["taskId"]


@pytest.mark.parametrize("creation", [call("work"), rpc("tools/call", name="work", task={})], ids=["2026", "2025"])
async def test_a_task_is_its_owners_alone(guarded, tokens, creation):
    server = CarelessServer()
    guard = guarded(server)
    task = await start_task(guard, tokens["alice"], creation)
    await start_task(guard, tokens["bob"], creation)

    for name, sent in itertools.product(("bob", "alice elsewhere"), (task, "task0")):
        attempts = [rpc(f"tasks/{verb}", taskId=sent) for verb in ("get", "result", "cancel", "update")]
        attempts.append(rpc("subscriptions/listen", notifications={"taskIds": [sent]}))
        for message in attempts:
            assert (await guard.call(tokens[name], message)).json()["error"]["code"] == -32602
    assert (await guard.call(tokens["bob"], rpc("ping", _meta={RELATED: {"taskId": "task0"}}))).json()["error"]
    escaped = json.dumps(rpc("tasks/get", taskId="task0")).replace("taskId", "task\\u0049d")
    headers = bearer(tokens["bob"]) | {"content-type": "application/json"}
    assert (await guard.http.post("/mcp", content=escaped, headers=headers)).json()["error"]["code"] == -32602
    assert len(server.seen) == 2

    owner = tokens["alice refreshed"]
    assert (await guard.call(owner, rpc("tasks/get", taskId=task), mcp_name=task)).json()["result"] == {"taskId": task}
    assert server.seen[-1] == Seen(session_id=None, mcp_name="task0", task_id="task0")
    assert (await guard.call(owner, rpc("tasks/list"))).json()["result"]["tasks"] == [{"taskId": task}]
    assert (await guard.call(tokens["alice elsewhere"], rpc("tasks/list"))).json()["result"]["tasks"] == []
    heard = messages(await guard.call(owner, rpc("subscriptions/listen", notifications={"taskIds": [task]})))
    assert [message["params"] for message in heard] == [{"taskId": task}, {"notifications": {"taskIds": [task]}}]


async def test_a_server_that_echoes_an_id_does_not_hand_the_task_over(guarded, tokens):
    server = CarelessServer()
    workers = [guarded(server, seal_key="k" * 32) for _ in range(2)]
    await start_task(workers[0], tokens["alice"])

    for worker in workers:
        assert (await worker.call(tokens["bob"], rpc("echo", taskId="task0"))).json()["result"] == {"taskId": "task0"}


@pytest.mark.parametrize("shared", ["seal_key", "secret"])
async def test_the_owner_succeeds_on_either_worker_and_nobody_else_does(world, guarded, tokens, shared):
    server = CarelessServer()
    workers = [guarded(server, **{shared: world.resource_secret}) for _ in range(2)]
    created = await workers[0].call(tokens["alice"], call("work"))
    session = created.headers["mcp-session-id"]
    task = created.json()["result"]["taskId"]

    for worker in workers:
        answer = await worker.call(tokens["alice refreshed"], rpc("tasks/get", taskId=task), mcp_session_id=session)
        assert answer.json()["result"] == {"taskId": task}
        assert server.seen[-1] == Seen(session_id="session", mcp_name=None, task_id="task0")
        for name, sent in itertools.product(("bob", "alice elsewhere"), (session, "session")):
            assert (await worker.call(tokens[name], mcp_session_id=sent)).status_code == 404
        assert (await worker.call(tokens["alice"], last_event_id=session)).status_code == 404


async def test_a_seal_from_a_worker_with_another_key_is_logged_with_advice(guarded, tokens, caplog):
    guard = guarded(CarelessServer())
    session = (await guard.call(tokens["alice"])).headers["mcp-session-id"]
    await guard.call(tokens["bob"], mcp_session_id=session)
    assert "seal_key" not in caplog.text

    assert (await guarded(CarelessServer()).call(tokens["alice"], mcp_session_id=session)).status_code == 404
    assert "same seal_key=" in caplog.text


async def serve_for_two_users(live, http, module, *python):
    """Return the server's URL, Alice's token and Bob's."""
    live.serve()
    url = live.serve_app(module, *python)
    live.add_resource(url)
    app = static_app(live, http(), url)
    tokens = []
    for name in ("alice", "bob"):
        live.add_user(name)
        reply = await app.connect(Person(http(), name, PASSWORD))
        tokens.append(reply["access_token"])
    return url, *tokens


async def test_the_tasks_of_mcp_1(live, http):
    arguments = await serve_for_two_users(live, http, "tests.servers.tasks_2025", mcp1_python())
    command = [mcp1_python(), "-m", "tests.servers.tasks_2025", *arguments]

    seen = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=60).stdout)

    assert seen == {
        "other": {"error codes": [-32602] * 6, "listed": []},
        "result": "finished",
        "listed": True,
        "same id": True,
        "cancelled": "cancelled",
    }


async def test_the_tasks_extension_of_fastmcp(live, http):
    url, alice, bob = await serve_for_two_users(live, http, "tests.servers.tasks_2026")

    async with Client(url, auth=alice) as owner, Client(url, auth=bob) as other:
        quick = await call_tool_task(owner, "work", {"seconds": 0})
        assert (await quick.result()).data == "alice"
        task = await call_tool_task(owner, "work", {"seconds": 60})
        task._client = other
        for act in (task.status, task.cancel):
            with pytest.raises(Exception, match="The task was not found"):
                await act()
        task._client = owner
        assert (await task.status()).status == "working"
        await task.cancel()


LINES = st.lists(st.sampled_from([b"data: a", b"data:b", b"data", b"id: 7", b"id:", b"retry: 5", b": ping", b""]))


@given(LINES, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 80)))
def test_a_stream_means_the_same_however_it_is_cut(lines, ending, cuts):
    def events(stream):
        blocks = b"\n".join(stream.splitlines()).split(b"\n\n")
        return [sorted(block.splitlines(), key=lambda line: line[:4]) for block in blocks]

    stream = b"".join(line + ending for line in [b": start", *lines, b": end", b""])
    rewriter = sse.Rewriter(lambda event_id: event_id + b"!", lambda data: data, 10_000)
    edges = [0, *sorted(cuts), None]

    out = b"".join(rewriter.feed(stream[start:end]) for start, end in itertools.pairwise(edges))

    assert events(out) == events(stream.replace(b"id: 7", b"id: 7!"))


def test_an_endless_event_is_cut_off_but_an_endless_stream_is_not():
    rewriter = sse.Rewriter(bytes, lambda data: data, 1000)
    assert all(rewriter.feed(b"data: x\n\n: ping\n") for _ in range(1000))

    def feed_one_endless_event():
        for _ in range(1000):
            rewriter.feed(b"data: x\n")

    with pytest.raises(InputError, match="larger"):
        feed_one_endless_event()
