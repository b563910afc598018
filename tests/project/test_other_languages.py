"""The manual's page for servers in other languages, as it is written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.guarded import PING, bearer, call
from tests.support.people import PASSWORD, Person
from tests.support.processes import NODE_DIR, ROOT, free_port, node
from tests.support.sdk import ACCEPT, Approver, official_client

PAGE = (ROOT / "docs/other-languages.md").read_text()


@pytest.fixture
def start_example(live):
    shutil.copytree(ROOT / "examples/typescript", live.folder, dirs_exist_ok=True)
    (live.folder / "node_modules").symlink_to(NODE_DIR / "node_modules")
    return lambda name, port, **env: live.spawn([node(), name], port, PORT=str(port), **env)


def test_the_page_quotes_the_example():
    assert re.search(r"```ts\n(.*?)```", PAGE, re.S)[1] in (ROOT / "examples/typescript/server.ts").read_text()


async def test_ci_calls_a_tool_as_a_named_user_with_two_commands(live, start_example, http):
    port = free_port()
    start_example("server.ts", port)
    url = live.share(
        "--public-tool",
        "whoami",
        *shlex.split(re.search(r"`share` with `(.*?)`", PAGE)[1]),
        f"http://127.0.0.1:{port}/mcp",
    )
    set_up, two_commands = re.findall(r"```sh\n(.*?)```", PAGE.partition("## Test it in CI")[2], re.S)[:2]
    path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(node()).parent), os.environ["PATH"]])

    script = (set_up + two_commands).replace("http://localhost:9000", live.issuer)
    env = live.env | {"PATH": path, "HOME": str(live.folder), "npm_config_offline": "true"}
    options = {"cwd": live.folder, "env": env, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(["bash", "-e", "-c", script], **options, timeout=120)

    assert '"text": "alice"' in done.stdout, done.stdout + done.stderr
    assert len(two_commands.splitlines()) == 2
    async with official_client(url, Approver(None)) as client:
        assert (await client.call_tool("whoami")).content[0].text == "nobody"
    for scopes, status in (("notes:read", 403), ("notes:read notes:write", 200)):
        token = live.cli("token", url, "--user", "alice", "--scope", scopes).strip()
        assert (
            await http().post(url, json=call("add_note", text="Tea"), headers=ACCEPT | bearer(token))
        ).status_code == status
    rebound = await http().post(f"http://127.0.0.1:{port}/mcp", json=PING, headers={"host": "page.test"})
    assert rebound.status_code == 403


async def test_the_server_that_introspects_signs_a_client_in_and_sees_a_revocation(live, start_example, http):
    port = free_port()
    url = f"http://localhost:{port}/mcp"
    for name in ("alice", "bob"):
        live.add_user(name)
    secret = live.add_resource(url)
    start_example("introspecting.ts", port, ISSUER=live.serve(), RESOURCE=url, AUTHSRV_RESOURCE_SECRET=secret)

    for name, expected in (("alice", "alice's note"), ("bob", "bob's note")):
        async with official_client(url, Approver(Person(http(), name, PASSWORD))) as client:
            await client.call_tool("add_note", {"text": f"{name}'s note"})
            assert (await client.call_tool("list_notes")).content[0].text == expected

    headers = ACCEPT | bearer(live.cli("token", url, "--user", "alice").strip())
    assert (await http().post(url, json=PING, headers=headers)).status_code == 200
    live.cli("user", "disable", "alice")
    assert (await http().post(url, json=PING, headers=headers)).status_code == 401
