"""Whose process is whose, what it starts with, and how it ends."""

import asyncio
import logging
import os
import shlex
import sys
from pathlib import Path

import pytest

from authsrv.guard.http import large_replies
from authsrv.proxy.backends.stdio import child, process
from tests.support.stdio import LEGACY, MODERN, eventually, is_running, scripted, value_of
from tests.support.world import ISSUER, RESOURCE


async def test_a_process_serves_one_user_client_and_organization(bridged):
    served = await bridged()
    callers = [{}, {"user": "bob"}, {"client_id": "other"}, {"organization": "7"}, {"organization": "8"}]

    pids = [await (await served.session(**caller)).pid() for caller in callers]

    assert len(set(pids)) == len(callers)
    assert await (await served.session()).pid() == pids[0]
    assert await (await served.session(version=MODERN)).pid() == pids[0]


async def test_sessions_that_begin_at_once_start_one_process(bridged):
    served = await bridged()

    sessions = await asyncio.gather(*(served.session() for _ in range(20)))

    assert len({await session.pid() for session in sessions}) == 1
    assert len(await sessions[0].received("initialize")) == 1


async def test_users_share_a_process_only_if_the_file_says_so(bridged):
    served = await bridged(shared=True)

    assert await (await served.session("alice")).pid() == await (await served.session("bob")).pid()


async def test_an_idle_process_ends_though_its_client_pings_and_listens(bridged):
    session = await (await bridged(idle_timeout=1)).session()
    pid = await session.pid()

    async def has_ended():
        assert (await session.send("ping")).json()["result"] == {}
        return not is_running(pid)

    async with session.stream():
        await eventually(has_ended)

    assert await session.pid() != pid


async def test_a_process_with_a_call_in_flight_is_not_idle(bridged):
    session = await (await bridged(idle_timeout=1)).session()

    async with session.hold(note="kept") as next_message:
        await next_message()
        await asyncio.sleep(1.3)
        await session.call("release")

        assert value_of(await next_message()) == {"note": "kept"}


async def test_past_a_cap_on_processes_that_are_all_busy_callers_get_503(bridged, stack):
    served = await bridged(settings={"max_processes": 3, "max_processes_per_user": 2})

    async def busy_session(*user, **claims):
        session = await served.session(*user, **claims)
        next_message = await stack.enter_async_context(session.hold())
        await next_message()
        return session

    first = await busy_session(client_id="one")
    await busy_session(client_id="two")
    third_of_user = await served.unopened(client_id="three").open()
    await busy_session("bob")
    fourth_in_all = await served.unopened("carol").open()

    assert third_of_user.status_code == 503
    assert "2 running MCP servers for each user" in third_of_user.json()["error"]["message"]
    assert fourth_in_all.status_code == 503
    assert "(max_processes)" in fourth_in_all.json()["error"]["message"]
    assert fourth_in_all.headers["retry-after"]
    await first.try_call("crash")
    await served.session("carol")


async def test_at_a_cap_the_longest_idle_process_of_the_users_with_the_most_gives_way(bridged):
    served = await bridged(settings={"max_processes": 3, "max_processes_per_user": 2})
    bobs = await (await served.session("bob")).pid()
    first = await (await served.session(client_id="one")).pid()
    second = await (await served.session(client_id="two")).pid()

    third = await (await served.session(client_id="three")).pid()
    await eventually(lambda: not is_running(first))
    assert is_running(bobs)

    carols = await (await served.session("carol")).pid()
    assert list(map(is_running, (bobs, second, third))) == [True, False, True]

    await served.session("dave")
    assert list(map(is_running, (bobs, third, carols))) == [False, True, True]


async def test_a_process_that_is_slow_to_end_counts_until_it_has_gone(bridged):
    served = await bridged(settings={"max_processes_per_user": 1})
    first = await served.session(client_id="one")
    pid = await first.pid()
    await first.call("hang")

    await served.session(client_id="two")

    assert not is_running(pid)


async def test_a_hung_process_is_replaced_though_its_client_never_waits_for_the_timeout(bridged, monkeypatch):
    monkeypatch.setattr(child, "PING_WITHIN", 0.3)
    session = await (await bridged(timeout=2)).session()
    pid = await session.pid()
    await session.call("hang")

    calling = asyncio.create_task(session.send("tools/call", id=7, name="describe", arguments={}))
    await asyncio.sleep(0.5)
    await session.send("notifications/cancelled", id=None, requestId=7)
    await calling
    await asyncio.sleep(2)

    assert await session.pid() != pid


async def test_a_process_ends_with_the_last_grant_that_used_it(bridged):
    served = await bridged()
    laptop = await served.session(gid="a" * 24)
    phone = await served.session(gid="b" * 24)
    pid = await laptop.pid()
    bobs = await (await served.session("bob")).pid()

    served.issuer._revoked.append("a" * 24)
    await asyncio.sleep(1.5)
    assert await phone.pid() == pid

    served.issuer._revoked.append("b" * 24)
    await eventually(lambda: not is_running(pid))
    assert is_running(bobs)


@pytest.mark.parametrize(("kind", "version"), [("legacy", LEGACY), ("modern", MODERN)])
async def test_a_process_that_misses_its_timeout_is_replaced_only_if_it_misses_a_ping_too(
    bridged, monkeypatch, kind, version
):
    session = await (await bridged(kind, timeout=2)).session(version=version)
    pid = await session.pid()

    assert "did not answer" in (await session.try_call("hold"))["error"]["message"]
    assert await session.pid() == pid

    monkeypatch.setattr(child, "PING_WITHIN", 0.3)
    assert "did not answer" in (await session.try_call("slow", seconds=99))["error"]["message"]
    assert await session.pid() != pid
    await eventually(lambda: not is_running(pid))


@pytest.mark.parametrize(
    ("to", "text"),
    [("stdout", "\n"), ("stdout", "y"), ("stdout", '{"jsonrpc":"2.0","id":1,"result":{}}\n'), ("stderr", "y\n")],
)
async def test_a_flood_of_output_is_not_read_without_pause(bridged, monkeypatch, to, text):
    monkeypatch.setattr(large_replies, "MAX_MESSAGE", 2**20)
    served = await bridged()
    session = await served.session()
    [running] = served.proxy._shared.children._not_stopped
    pipe = running._process._output_pipe({"stdout": 1, "stderr": 2}[to])

    await session.call("flood", to=to, text=text)

    await eventually(lambda: not pipe.is_reading())
    assert await (await served.session("bob")).pid()


async def test_a_crash_fails_the_calls_in_flight_and_repeats_none(bridged):
    session = await (await bridged()).session()

    async with session.hold() as next_message:
        await next_message()
        crashed = await session.try_call("crash")
        held = await next_message()

    expected = "The MCP server exited with status 1. The request may have run."
    assert crashed["error"]["message"] == expected
    assert held["error"]["message"] == expected
    assert [call["params"]["name"] for call in await session.received("tools/call")] == ["describe"]


async def test_a_process_that_keeps_failing_is_started_less_and_less_often(bridged, time):
    served = await bridged()
    time.freeze()
    session = await served.session()
    await session.try_call("crash")

    waits = []
    for _ in range(3):
        await session.try_call("crash")
        refused = await session.send("tools/list")
        assert refused.status_code == 503
        assert "exited with status 1" in refused.json()["error"]["message"]
        waits.append(int(refused.headers["retry-after"]))
        time.advance(waits[-1])

    assert waits == [1, 2, 4]
    assert await session.pid()


@pytest.mark.parametrize("cause", ["crash", "stop"])
async def test_the_whole_group_ends_with_its_leader(bridged, cause):
    served = await bridged()
    session = await served.session()
    grandchild = await session.call("fork")

    await (session.try_call("crash") if cause == "crash" else served.proxy.aclose())

    await eventually(lambda: not is_running(grandchild))


async def test_a_process_that_ignores_its_stdin_and_sigterm_is_killed(bridged):
    served = await bridged()
    pid = await (await served.session()).call("hang")

    await served.proxy.aclose()

    assert not is_running(pid)


async def test_a_child_gets_none_of_our_variables(bridged, monkeypatch):
    monkeypatch.setenv("AUTHSRV_SECRET_KEY", "k" * 40)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "ours")
    monkeypatch.setenv("TEAM_KEY", "passed {user_id}")
    served = await bridged(env={"A": "${TEAM_KEY}", "B": "key=${env:TEAM_KEY}", "JSON": '{"a": 1}', "PORT": 80})

    env = (await (await served.session()).call("describe"))["env"]

    harmless = {"HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"}
    harmless |= {"NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"}
    own = {name: value for name, value in env.items() if name not in harmless}
    assert own == {"A": "passed {user_id}", "B": "key=passed {user_id}", "JSON": '{"a": 1}', "PORT": "80"}
    assert env["PATH"] == os.environ["PATH"]


async def test_placeholders_give_each_user_and_organization_a_folder(bridged, tmp_path):
    served = await bridged(command=scripted("legacy", "{user_id}"), env={"FILE": "{user_dir}/a"}, cwd="{user_dir}")

    alone = await (await served.session()).call("describe")
    in_organization = await (await served.session(organization="7")).call("describe")

    folders = tmp_path / "data/users/mcp"
    assert alone["argv"] == ["alice"]
    assert alone["env"]["FILE"] == f"{folders}/alice/a"
    assert in_organization["cwd"] == f"{folders}/alice+7"
    assert (folders / "alice").stat().st_mode & 0o777 == 0o700


async def test_an_id_that_others_choose_is_never_a_path_or_shell_text(bridged, tmp_path):
    served = await bridged(command=scripted("legacy", "{user_id}", "{user_dir}"))
    ids = ["../..", "$(reboot)", "-rf", "acme", "Acme", "a+b"]

    sessions = [await served.session(sub=given, organization=given) for given in ids]
    arguments = [(await session.call("describe"))["argv"] for session in sessions]

    assert all(user_id.replace(".", "").isalnum() for user_id, _ in arguments)
    assert {os.path.dirname(os.path.normpath(folder)) for _, folder in arguments} == {str(tmp_path / "data/users/mcp")}
    assert len({folder.lower() for _, folder in arguments}) == len(ids)


async def test_a_child_has_its_users_credential_and_restarts_when_that_changes(bridged):
    served = await bridged(env={"TOKEN": "Bearer {connection:crm}"}, settings={"max_processes_per_user": 2})
    served.issuer.connect("bob", "crm", "bobs")
    session = await served.session()
    assert "result" in (await session.send("tools/list")).json()
    assert "This needs crm" in str(await session.try_call("describe"))

    served.issuer.connect("alice", "crm", "first")
    first = await session.call("describe")
    async with session.hold() as next_message:
        await next_message()
        served.issuer.connect("alice", "crm", "second")
        second = await session.call("describe")
        assert is_running(first["pid"])
        await session.send("notifications/cancelled", id=None, requestId=1)

    assert first["env"]["TOKEN"] == "Bearer first"
    assert second["env"]["TOKEN"] == "Bearer second"
    await eventually(lambda: not is_running(first["pid"]))


async def test_a_child_that_exits_for_want_of_a_credential_gives_the_link(bridged):
    served = await bridged(command=[sys.executable, "-c", "exit(2)"], env={"TOKEN": "{connection:crm}"})

    assert f"Connect it at {ISSUER}/account" in (await served.unopened().open()).json()["error"]["message"]


async def test_a_reloaded_file_replaces_only_the_children_whose_command_changed(bridged):
    served = await bridged()
    session = await served.session()
    pid = await session.pid()
    options = {"issuer": ISSUER, "resource": RESOURCE, "command": scripted(), "secret_env": "SECRET"}

    served.proxy.replace_upstreams([options | {"filter_lists": True}])
    assert await session.pid() == pid
    served.proxy.replace_upstreams([options | {"env": {"NEW": "yes"}}])

    assert (await session.call("describe"))["env"]["NEW"] == "yes"
    await eventually(lambda: not is_running(pid))


async def test_stderr_goes_to_our_log_bounded_and_without_secrets(bridged, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "authsrv.proxy")
    monkeypatch.setenv("TEAM_KEY", "key-of-the-team")
    served = await bridged(env={"KEY": "Bearer ${TEAM_KEY}", "TOKEN": "{connection:crm}", "AWS": "/JalrXUt/K7MD"})
    served.issuer.connect("alice", "crm", "users")
    session = await served.session()

    await session.call("print", to="stderr", text="using /JalrXUt/K7MD, key-of-the-team and users \x1b[2J")
    await session.call("print", to="stderr", text="x", times=2**20)
    await session.call("print", to="stderr", text="again\n", times=50_000)
    await eventually(lambda: "The rest are dropped" in caplog.text)

    assert "stderr: using [hidden], [hidden] and [hidden] [2J" in caplog.text
    assert sum("stderr: " in message for message in caplog.messages) == process.LOG_LINES_A_MINUTE
    assert max(map(len, caplog.messages)) < 1100


@pytest.mark.parametrize(
    ("command", "status", "told", "logged"),
    [
        (["no-such-program"], 502, "command was not found", "no-such-program"),
        ([__file__], 502, "cannot be started", "Permission denied"),
        ([sys.executable, "-c", "exit('Error: no key')"], 502, "exited with status 1 as it started", "Error: no key"),
        ([sys.executable, "-c", "print('Port 80'); input(); input()"], 504, "other than JSON-RPC", "stdout: Port 80"),
    ],
)
async def test_a_child_that_cannot_start_is_explained(bridged, caplog, command, status, told, logged):
    caplog.set_level(logging.INFO, "authsrv.proxy")

    response = await (await bridged(command=command, timeout=1 if status == 504 else 60)).unopened().open()

    assert response.status_code == status
    assert told in response.json()["error"]["message"]
    assert logged not in response.text
    assert logged in caplog.text


async def test_a_child_that_never_answers_is_ended(bridged, caplog):
    caplog.set_level(logging.INFO, "authsrv.proxy")
    served = await bridged(command=["sleep", "99"], timeout=1)

    response = await served.unopened().open()

    assert response.status_code == 504
    pid = int(caplog.text.partition("Process ")[2].split()[0])
    await eventually(lambda: not is_running(pid))


async def test_a_child_that_reads_nothing_is_sent_no_more(bridged, monkeypatch):
    monkeypatch.setattr(process, "_MAX_UNREAD", 2**19)
    served = await bridged(timeout=2)
    session = await served.session()
    await session.call("hang")
    [running] = served.proxy._shared.children._not_stopped

    unanswered = asyncio.create_task(session.try_call("describe", padding="x" * 2**20))
    await eventually(lambda: running._process.is_clogged)
    refused = await session.send("tools/list")

    assert "did not answer within the proxy's timeout" in (await unanswered)["error"]["message"]
    assert refused.status_code == 503


async def test_a_child_that_asks_without_reading_is_ended(bridged, monkeypatch):
    monkeypatch.setattr(process, "_MAX_UNREAD", 1000)
    session = await (await bridged(timeout=5)).session()

    assert "it does not read its input" in (await session.try_call("ping_for_ever"))["error"]["message"]


async def test_a_child_that_closes_its_stdin_is_replaced(bridged):
    session = await (await bridged(timeout=5)).session()
    await session.call("close_stdin")

    await session.send("tools/list")

    assert await session.pid()


async def test_a_child_inherits_no_open_file(bridged, tmp_path):
    process._keep_inherited_files_from_children.cache_clear()
    with (tmp_path / "key").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        pid = await (await (await bridged()).session()).pid()
        ours, its = ({link.resolve().name for link in Path(f"/proc/{each}/fd").iterdir()} for each in ("self", pid))

    assert "key" in ours
    assert ours.isdisjoint(its)


@pytest.mark.parametrize("how", ["notification", "leaving"])
async def test_a_call_that_is_cancelled_while_its_child_starts_never_runs(bridged, tmp_path, how):
    gate = tmp_path / "data/homes/mcp/alice/gate"
    script = f"touch gate; while [ -e gate ]; do sleep 0.02; done; exec {shlex.join(scripted())}"
    session = (await bridged(command=["sh", "-c", script])).unopened()
    calling = asyncio.create_task(session.try_call("release"))
    await eventually(gate.exists)

    if how == "leaving":
        calling.cancel()
        await asyncio.wait([calling])
        await session.send("ping")
    else:
        await session.send("notifications/cancelled", id=None, requestId=1)
    gate.unlink()
    await asyncio.wait([calling])

    assert [call["params"]["name"] for call in await session.received("tools/call")] == ["describe"]
