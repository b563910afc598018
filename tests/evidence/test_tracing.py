"""OpenTelemetry, with the official SDK and a collector that decodes what it is sent."""

import json
import socket
import subprocess
import sys

import pytest

from authsrv import tracing
from authsrv.guard.steps.tracing import TracingStep
from tests.support.approvals import Agent, decide
from tests.support.apps import claims_of
from tests.support.collector import collector
from tests.support.guarded import bearer, call, rpc
from tests.support.people import PASSWORD, Person
from tests.support.processes import wait_until
from tests.support.sdk import RawSession, static_app
from tests.support.stdio import eventually, published
from tests.support.tools import ToolServer, add_rule
from tests.support.world import RESOURCE

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
IN_META = "00f067aa0ba902b7"
IN_HEADER = "b7ad6b7169203331"


@pytest.fixture
def set_variables(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        tracing._own_provider.cache_clear()

    yield set_all
    if provider := tracing._own_provider():
        provider.shutdown()
    tracing._own_provider.cache_clear()


@pytest.fixture
def collected(stack, set_variables):
    started = stack.enter_context(collector())
    set_variables(**started.env)
    return started


@pytest.fixture
async def world(collected, start):
    return await start()


async def sent(collected, name):
    await tracing.flush()
    return await eventually(lambda: collected.named(name))


async def test_a_refused_call_says_who_by_which_rule_and_holds_nothing_private(
    world, collected, learned, token, client
):
    rule = add_rule(world, "delete_note", "deny")
    await learned.settle()

    said = await Agent(learned, token).says(arguments={"text": "my diary"})

    [span] = await sent(collected, "tools/call delete_note")
    assert span.has_failed
    assert span.attributes == {
        "mcp.method.name": "tools/call",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "delete_note",
        "jsonrpc.request.id": "1",
        "network.protocol.name": "http",
        "network.transport": "tcp",
        "error.type": "refused",
        "user.id": claims_of(token)["sub"],
        "authsrv.client.id": client.id,
        "authsrv.resource": RESOURCE,
        "authsrv.verdict": "deny",
        "authsrv.outcome": "refused",
        "authsrv.cause": "rule",
        "authsrv.rule.id": rule,
        "authsrv.reference": said[-10:],
    }
    await learned.settle()
    assert (await world.api().get("/calls")).json()["items"][0]["trace_id"] == span.trace


@pytest.mark.parametrize("has_secret", [True, False])
@pytest.mark.parametrize(
    ("answer", "error_type"),
    [
        ({"result": {"content": [{"type": "text", "text": "the result"}]}}, None),
        ({"result": {"content": [{"type": "text", "text": "the result"}], "isError": True}}, "tool_error"),
        ({"error": {"code": -32602, "message": "the result"}}, "-32602"),
    ],
)
async def test_no_argument_result_uri_or_token_is_sent(world, collected, token, has_secret, answer, error_type):
    server = ToolServer(world, **{} if has_secret else {"secret": None})
    server.answer = answer

    await server.call(token, call("read_note", text="my diary"))
    await server.call(token, rpc("resources/read", uri="notes://my diary"))

    await sent(collected, "resources/read")
    [span] = collected.named("tools/call read_note")
    assert (span.attributes.get("error.type"), span.has_failed) == (error_type, bool(error_type))
    assert span.attributes["authsrv.verdict"] == "allow"
    for private in ("my diary", "the result", token[-20:], "code=", "state="):
        assert private.encode() not in b"".join(collected.bodies)


@pytest.mark.parametrize(("in_meta", "parent", "links"), [(True, IN_META, [IN_HEADER]), (False, IN_HEADER, [])])
async def test_the_parent_is_from_meta_or_else_the_header_and_the_server_gets_our_span(
    guarded, collected, token, in_meta, parent, links
):
    guard = guarded()
    meta = {"traceparent": f"00-{TRACE}-{IN_META}-01" if in_meta else 7, "baggage": "a=b", "progressToken": 1}
    message = rpc("tools/call", name="a", arguments={}, _meta=meta)

    await guard.call(token, message, traceparent=f"00-{TRACE}-{IN_HEADER}-01")

    [span] = await sent(collected, "tools/call a")
    [reached] = guard.reached
    ours = f"00-{TRACE}-{span.id}-01"
    assert (span.trace, span.parent, span.links) == (TRACE, parent, links)
    assert json.loads(reached.body)["params"]["_meta"] == meta | {"traceparent": ours}
    assert reached.headers["traceparent"] == ours


async def test_numbers_stay_as_written_and_an_approved_call_runs(world, collected, learned, token, alice):
    add_rule(world, "delete_note", "ask")
    await learned.settle()
    body = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"add_note","arguments":{"n":1.10e999}}}'
    await learned.http.post("/mcp", content=body, headers=bearer(token) | {"content-type": "application/json"})
    assert b'{"n":1.10e999}' in learned.bodies[-1]

    agent = Agent(learned, token)
    await decide(alice, await agent.asks())
    assert await agent.runs()

    await eventually(lambda: len(collected.named("tools/call delete_note")) == 2)
    verdicts = [
        (span.attributes["authsrv.verdict"], span.attributes["authsrv.outcome"])
        for span in collected.named("tools/call delete_note")
    ]
    assert verdicts == [("ask", "waiting"), ("ask", "ok")]


async def test_the_server_traces_its_routes_with_the_reference_of_a_refusal(collected, client):
    refused = await client.redeem("no such code")

    [span] = await sent(collected, "POST /token")
    assert span.attributes["authsrv.reference"] == refused.headers["authsrv-reference"]
    assert span.attributes["http.response.status_code"] == 400


@pytest.mark.parametrize(
    "variables",
    [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_EXPORTER_OTLP_ENDPOINT": ""}],
)
def test_while_it_is_off_a_guard_has_no_such_step(collected, set_variables, variables):
    assert TracingStep.is_needed(None)
    tracing._own_provider().shutdown()

    set_variables(**variables)

    assert not TracingStep.is_needed(None)


def test_an_exporter_that_is_not_installed_is_named(set_variables, caplog):
    set_variables(OTEL_TRACES_EXPORTER="otlp", OTEL_EXPORTER_OTLP_PROTOCOL="grpc")

    assert tracing.tracer() is None
    assert "otlp_proto_grpc is not installed" in caplog.text


def test_a_guard_imports_nothing_of_opentelemetry_while_it_is_off():
    guard = "from authsrv.guard import Guard; Guard(None, issuer='https://a.test', resource='https://b.test/mcp')"
    subprocess.run(
        [sys.executable, "-c", f"{guard}; import sys; assert 'opentelemetry' not in sys.modules"], check=True
    )


def call_with_sdk(live, collected, *arguments):
    env = live.env | collected.env | {"OTEL_SERVICE_NAME": "client"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.servers.traced", *arguments], env=env, capture_output=True, text=True
    )
    assert done.stdout == "yraid ym\n", done.stderr


def ancestry(collected, span):
    by_id = {one.id: one for one in collected.spans if one.trace == span.trace}
    chain = [span]
    while chain[-1].parent in by_id:
        chain.append(by_id[chain[-1].parent])
    return [(one.service, one.name) for one in reversed(chain)]


@pytest.mark.parametrize("mode", ["2026-07-28", "legacy"])
async def test_one_trace_runs_from_an_sdk_client_through_the_portal_to_an_sdk_server(live, http, stack, mode):
    collected = stack.enter_context(collector())
    live.env |= collected.env
    issuer = live.serve()
    upstream = live.serve_app("tests.servers.traced", OTEL_SERVICE_NAME="upstream")
    live.cli("resource", "add", "notes", "--upstream", upstream, "--allow-private", "--everyone")
    guarded = live.serve_app("tests.servers.traced", OTEL_SERVICE_NAME="guarded", GUARDED="yes")
    live.cli("resource", "add", guarded, "--short-name", "wiki", "--portal")
    live.add_user("alice")
    url = f"{issuer}/all/mcp"
    connection = http()

    async def is_served():
        return (await connection.post(url)).status_code == 401

    await eventually(is_served)
    token = (await static_app(live, connection, url).connect(Person(http(), "alice", PASSWORD)))["access_token"]

    for member, guard, server in (("notes", "authsrv", "upstream"), ("wiki", "guarded", "guarded")):
        call_with_sdk(live, collected, url, token, f"{member}_delete_note", mode)
        expected = [
            ("client", f"MCP send tools/call {member}_delete_note"),
            (guard, "tools/call delete_note"),
            (server, "tools/call delete_note"),
        ]
        wait_until(
            lambda expected=expected: expected in [ancestry(collected, span) for span in collected.spans], expected, 20
        )


async def test_calls_go_on_and_the_process_stops_while_the_collector_hangs(live, http):
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        endpoint = f"http://127.0.0.1:{never_answers.getsockname()[1]}"
        live.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
        live.env |= {"OTEL_BSP_MAX_QUEUE_SIZE": "4", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1"}
        url = live.share("--", *published("everything"))
        live.add_user("alice")
        token = (await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD)))["access_token"]
        session = await RawSession(http(), url, token).open()

        assert [await session.call("echo", message="a") for _ in range(20)] == ["Echo: a"] * 20
        never_answers.settimeout(30)
        with never_answers.accept()[0]:
            live.processes[live.port].terminate()
            live.processes[live.port].wait(60)


@pytest.mark.parametrize("state", ["a" + " " * 5000 + "b", "a\nERROR forged"])
async def test_a_client_can_neither_hide_its_call_nor_write_to_the_log(guarded, collected, token, caplog, state):
    meta = {"traceparent": f"00-{TRACE}-{IN_META}-00", "tracestate": state, "baggage": state}

    await guarded().call(token, rpc("tools/call", name="read_note", _meta=meta))

    [span] = await sent(collected, "tools/call read_note")
    assert span.trace == TRACE
    assert [record.message for record in caplog.records if record.name.startswith("opentelemetry")] == []
