"""Two users of one document client, against a server that tells nobody apart."""

import itertools
import json
import subprocess

import pytest
from fastmcp import Client
from fastmcp_tasks import call_tool_task
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from authsrv.protocol import sse
from authsrv.protocol.errors import InputError
from tests.support.guarded import bearer, call, rpc
from tests.support.people import PASSWORD, Person
from tests.support.processes import ROOT, mcp1_python
from tests.support.sdk import messages, static_app

RELATED = "io.modelcontextprotocol/related-task"


class Careless:
    def __init__(self):
        self.tasks, self.seen, self.numbers = [], [], itertools.count()

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        message = await request.json()
        params = message.get("params", {})
        self.seen.append((request.headers.get("mcp-session-id"), request.headers.get("mcp-name"), params.get("taskId")))
        if message["method"] == "tools/call":
            self.tasks.append({"taskId": f"task{next(self.numbers)}"})
            result = {"task": self.tasks[-1]} if "task" in params else {"resultType": "task"} | self.tasks[-1]
        else:
            result = {"tasks": self.tasks} if message["method"] == "tasks/list" else params
        answer = {"jsonrpc": "2.0", "id": 1, "result": result}
        response = JSONResponse(answer, headers={"mcp-session-id": "session"})
        if message["method"] == "subscriptions/listen":
            notices = [{"method": "notifications/tasks", "params": task} for task in self.tasks]
            notices.append({"method": "notifications/subscriptions/acknowledged", "params": params})
            events = [f"data: {json.dumps(one)}\n\n" for one in notices]
            response = StreamingResponse(events, media_type="text/event-stream")
        await response(scope, receive, send)


@pytest.fixture
async def tokens(world, alice):
    shared, other = world.publish(), await world.register()
    pairs = {"alice": (shared, alice), "bob": (shared, world.add_user("bob")), "alice elsewhere": (other, alice)}
    found = {name: await client.connect(person) for name, (client, person) in pairs.items()}
    found["alice refreshed"] = (await shared.refresh(found["alice"])).json()
    return {name: reply["access_token"] for name, reply in found.items()}


async def start_task(site, token, message=None):
    result = (await site.call(token, message or call("work"))).json()["result"]
    return result.get("task", result)["taskId"]


@pytest.mark.parametrize("creation", [call("work"), rpc("tools/call", name="work", task={})], ids=["2026", "2025"])
async def test_a_task_is_its_owners_alone(guarded, tokens, creation):
    server = Careless()
    site = guarded(server)
    task = await start_task(site, tokens["alice"], creation)
    await start_task(site, tokens["bob"], creation)

    for name, sent in itertools.product(("bob", "alice elsewhere"), (task, "task0")):
        asks = [rpc(f"tasks/{verb}", taskId=sent) for verb in ("get", "result", "cancel", "update")]
        for message in (*asks, rpc("subscriptions/listen", notifications={"taskIds": [sent]})):
            assert (await site.call(tokens[name], message)).json()["error"]["code"] == -32602
    assert (await site.call(tokens["bob"], rpc("ping", _meta={RELATED: {"taskId": "task0"}}))).json()["error"]
    escaped = json.dumps(rpc("tasks/get", taskId="task0")).replace("taskId", "task\\u0049d")
    headers = bearer(tokens["bob"]) | {"content-type": "application/json"}
    assert (await site.http.post("/mcp", content=escaped, headers=headers)).json()["error"]["code"] == -32602
    assert len(server.seen) == 2

    owner = tokens["alice refreshed"]
    assert (await site.call(owner, rpc("tasks/get", taskId=task), mcp_name=task)).json()["result"] == {"taskId": task}
    assert server.seen[-1] == (None, "task0", "task0")
    assert (await site.call(owner, rpc("tasks/list"))).json()["result"]["tasks"] == [{"taskId": task}]
    assert (await site.call(tokens["alice elsewhere"], rpc("tasks/list"))).json()["result"]["tasks"] == []
    heard = messages(await site.call(owner, rpc("subscriptions/listen", notifications={"taskIds": [task]})))
    assert [one["params"] for one in heard] == [{"taskId": task}, {"notifications": {"taskIds": [task]}}]


async def test_a_server_that_echoes_an_id_does_not_hand_the_task_over(guarded, tokens):
    server = Careless()
    one, other = (guarded(server, seal_key="k" * 32) for _ in range(2))
    await start_task(one, tokens["alice"])

    for site in (one, other):
        assert (await site.call(tokens["bob"], rpc("echo", taskId="task0"))).json()["result"] == {"taskId": "task0"}


@pytest.mark.parametrize("shared", ["seal_key", "secret"])
async def test_the_owner_succeeds_on_either_worker_and_nobody_else_does(world, guarded, tokens, shared):
    server = Careless()
    workers = [guarded(server, **{shared: world.resource_secret}) for _ in range(2)]
    created = await workers[0].call(tokens["alice"], call("work"))
    session, task = created.headers["mcp-session-id"], created.json()["result"]["taskId"]

    for worker in workers:
        answer = await worker.call(tokens["alice refreshed"], rpc("tasks/get", taskId=task), mcp_session_id=session)
        assert (answer.json()["result"], server.seen[-1]) == ({"taskId": task}, ("session", None, "task0"))
        for name, sent in itertools.product(("bob", "alice elsewhere"), (session, "session")):
            assert (await worker.call(tokens[name], mcp_session_id=sent)).status_code == 404
        assert (await worker.call(tokens["alice"], last_event_id=session)).status_code == 404


async def test_a_seal_from_a_worker_with_another_key_is_logged_with_the_mend(guarded, tokens, caplog):
    site = guarded(Careless())
    session = (await site.call(tokens["alice"])).headers["mcp-session-id"]
    await site.call(tokens["bob"], mcp_session_id=session)
    assert "seal_key" not in caplog.text

    assert (await guarded(Careless()).call(tokens["alice"], mcp_session_id=session)).status_code == 404
    assert "same seal_key=" in caplog.text


async def two_users(live, http, module, *python):
    live.serve()
    url = live.serve_app(module, *python)
    live.add_resource(url)
    app = static_app(live, http(), url)
    for name in ("alice", "bob"):
        live.add_user(name)
    return url, *[(await app.connect(Person(http(), name, PASSWORD)))["access_token"] for name in ("alice", "bob")]


async def test_the_tasks_of_mcp_1(live, http):
    arguments = await two_users(live, http, "tests.servers.tasks_2025", mcp1_python())
    command = [mcp1_python(), "-m", "tests.servers.tasks_2025", *arguments]

    seen = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=60).stdout)

    assert seen == {
        "other": [[-32602] * 6, []],
        "result": "finished",
        "listed": True,
        "same id": True,
        "cancelled": "cancelled",
    }


async def test_the_tasks_extension_of_fastmcp(live, http):
    url, alice, bob = await two_users(live, http, "tests.servers.tasks_2026")

    async with Client(url, auth=alice) as owner, Client(url, auth=bob) as other:
        assert (await (await call_tool_task(owner, "work", {"seconds": 0})).result()).data == "alice"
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
    rewriter, edges = sse.Rewriter(lambda one: one + b"!", lambda data: data, 10_000), [0, *sorted(cuts), None]

    out = b"".join(rewriter.feed(stream[start:end]) for start, end in itertools.pairwise(edges))

    assert events(out) == events(stream.replace(b"id: 7", b"id: 7!"))


def test_an_endless_event_is_cut_off_but_an_endless_stream_is_not():
    rewriter = sse.Rewriter(bytes, lambda data: data, 1000)
    assert all(rewriter.feed(b"data: x\n\n: ping\n") for _ in range(1000))

    with pytest.raises(InputError, match="larger"):
        [rewriter.feed(b"data: x\n") for _ in range(1000)]
