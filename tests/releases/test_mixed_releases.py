"""Guards, proxies and data of earlier releases, installed from git, with this one's."""

import asyncio
import json
import sys
import tomllib

import pytest

from tests.support.approvals import decide, link_in
from tests.support.apps import CALLBACK, App
from tests.support.console import post
from tests.support.guarded import bearer
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port, released_python, stop
from tests.support.sdk import RawSession
from tests.support.stdio import eventually
from tests.support.upstream import CLIENT_ID, SECRET, Upstream
from tests.support.world import RESOURCE

UNGUARDED_SERVER = """
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("plain")

@server.tool()
def whoami(context: Context) -> str:
    return context.request_context.request.headers["x-authsrv-username"]

app = server.streamable_http_app()
"""


def use_release(live, release):
    """Run commands and the server with that release, or with this one if it is None, on a database of their own."""
    live.env.pop("PYTHONPATH", None)  # Each Python must find its own authsrv.
    for name in [name for name in live.env if name.startswith("AUTHSRV_")]:
        del live.env[name]
    live.env["AUTHSRV_DATA_DIR"] = str(live.folder / "data")
    live.authsrv = [released_python(release) if release else sys.executable, "-m", "authsrv"]


class Site:
    """A server with a resource, its secret, and alice's tokens for it."""

    @classmethod
    async def start(cls, live, http):
        site = cls()
        site.port = free_port()
        site.url = f"http://localhost:{site.port}/mcp"
        site.secret = live.cli("resource", "add", site.url, "--scope", "notes:read", "--json")["secret"]
        live.cli("user", "add", "alice", "--group", "chess", "--password-stdin", stdin=PASSWORD)
        client_id = live.cli("client", "add", "Test", "--public", "--redirect-uri", CALLBACK, "--json")["client_id"]
        site.app = App(http(), live.serve(), site.url, client_id)
        site.tokens = await site.app.connect(Person(http(), "alice", PASSWORD))
        return site

    def serve_guard(self, live, python):
        options = json.dumps({"secret": self.secret})
        live.serve_copy("tests/servers/whoami.py", python, port=self.port, SDK="mcp", GUARD=options)


async def becomes_refused(session):
    async with asyncio.timeout(30):
        while (await session.send("ping")).status_code != 401:
            await asyncio.sleep(0.1)


async def follows_revocations(live, site, session):
    live.cli("user", "leave", "alice", "chess")
    await becomes_refused(session)
    session.token = (await site.app.refresh(site.tokens)).json()["access_token"]
    assert (await session.send("ping")).status_code == 200

    live.cli("user", "disable", "alice")
    await becomes_refused(session)
    assert "tool call" in str(live.cli("attempt", "list", "--json"))
    assert "Cannot" not in live.logs[site.port].read_text()


async def test_a_guard_of_0_1_0_follows_revocations_and_is_known_to_ignore_rules(live, http):
    use_release(live, None)
    site = await Site.start(live, http)
    site.serve_guard(live, released_python("0.1.0"))
    session = await RawSession(http(), site.url, site.tokens["access_token"]).open()

    assert "alice" in await session.call("whoami")
    await follows_revocations(live, site, session)
    assert "release 0.1.0 reported" in live.cli("tool", "rule", "add", site.url, "whoami", "--verdict", "deny")


@pytest.mark.parametrize("older", ["guard", "proxy", "server"])
async def test_rules_approvals_the_log_and_revocations_work_with_release_0_2_0(live, http, older):
    use_release(live, "0.2.0" if older == "server" else None)
    site = await Site.start(live, http)
    if older == "proxy":
        port = free_port()
        (live.folder / "plain.py").write_text(UNGUARDED_SERVER)
        live.serve_app("plain", port=port)
        proxy = [released_python("0.2.0"), "-m", "authsrv", "proxy", f"http://127.0.0.1:{port}/mcp"]
        flags = ["--issuer", live.issuer, "--resource", site.url, "--port", str(site.port)]
        live.spawn([*proxy, *flags], site.port, AUTHSRV_RESOURCE_SECRET=site.secret)
    else:
        site.serve_guard(live, released_python("0.2.0") if older == "guard" else sys.executable)
    session = await RawSession(http(), site.url, site.tokens["access_token"]).open()
    assert "whoami" in (await session.send("tools/list")).text
    assert "alice" in await session.call("whoami")

    async def reply_once(it_says):
        async with asyncio.timeout(30):
            while it_says not in (reply := await session.call("whoami")):
                await asyncio.sleep(0.1)
        return reply

    live.cli("tool", "default", site.url, "ask")
    await decide(Person(http(base_url=live.issuer), "alice", PASSWORD), link_in(await reply_once("approval")))
    assert "alice" in await session.call("whoami")
    said = live.cli("tool", "rule", "add", site.url, "whoami", "--verdict", "deny")
    await reply_once("does not allow")

    assert ("judges only tools" in said) == (older != "server")
    await follows_revocations(live, site, session)
    assert {call["outcome"] for call in live.cli("call", "list", "--json")} == {"ok", "waiting", "refused"}


async def test_a_guard_of_0_2_0_runs_no_tool_while_paused_and_is_given_each_new_kind_of_rule_safely(live, http):
    use_release(live, None)
    site = await Site.start(live, http)
    site.serve_guard(live, released_python("0.2.0"))
    session = await RawSession(http(), site.url, site.tokens["access_token"]).open()
    live.cli("tool", "rule", "add", site.url, "whoami", "--verdict", "allow")

    async def runs():
        return "jti" in await session.call("whoami")

    async def is_refused():
        return not await runs()

    async def refuses_until_undone(command, undoing):
        await eventually(runs)
        made = live.cli(*command.split(), "--json")
        await eventually(is_refused)
        assert [await runs() for _ in range(5)] == [False] * 5
        live.cli(*undoing.format(**made).split())
        await eventually(runs)

    await refuses_until_undone(f"resource pause {site.url}", f"resource resume {site.url}")
    await refuses_until_undone(f"tool rule add {site.url} tool:whoami --verdict deny", "tool rule remove {id}")
    assert "does nothing" in live.cli("tool", "rule", "add", site.url, "prompt:*", "--verdict", "deny", "--dry-run")
    await refuses_until_undone("tool rule add all who* --verdict deny", "tool rule remove {id}")
    await refuses_until_undone(
        f"tool rule add {site.url} w* --verdict deny --user alice --confirm", "tool rule remove {id}"
    )
    for restriction in ("--verdict deny --when a=b", "--verdict ask --unless a=b", "--per-day 100"):
        await refuses_until_undone(f"tool rule add {site.url} w* {restriction} --confirm", "tool rule remove {id}")
    live.cli("tool", "rule", "add", site.url, "w*", "--verdict", "allow", "--when", "a=b", "--confirm")
    live.cli("tool", "default", site.url, "deny")
    [plain] = [rule for rule in live.cli("tool", "rule", "list", "--json") if rule["pattern"] == "whoami"]
    live.cli("tool", "rule", "remove", plain["id"])
    await eventually(is_refused)


async def test_a_guard_refuses_a_server_of_0_1_0(live, http):
    use_release(live, "0.1.0")
    site = await Site.start(live, http)
    site.serve_guard(live, sys.executable)

    refused = await RawSession(http(), site.url, site.tokens["access_token"]).send("ping")

    assert refused.status_code == 503
    assert "too old" in refused.text
    assert "Upgrade authsrv" in live.logs[site.port].read_text()


RESTRICTIONS = f"""
[policy]
default = "deny"
second_factor_groups = ["finance"]

[[group]]
name = "finance"

[[resource]]
url = "{RESOURCE}"
groups = ["finance"]
default_verdict = "review"
require_dpop = true

[[rule]]
pattern = "app.test"
verdict = "allow"
groups = ["finance"]
"""


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
async def test_what_a_release_restricted_is_still_restricted(live, http, release):
    use_release(live, release)
    (live.folder / "restrictions.toml").write_text(RESTRICTIONS)
    live.cli("apply", "restrictions.toml")
    live.cli("user", "add", "alice", "--password-stdin", stdin=PASSWORD)
    client_id = live.cli("client", "add", "Test", "--public", "--redirect-uri", CALLBACK, "--json")["client_id"]
    if release == "0.2.0":
        live.cli("tool", "default", RESOURCE, "ask")
        live.cli("tool", "rule", "add", RESOURCE, "delete_*", "--verdict", "deny", "--except-group", "finance")
    before = tomllib.loads(live.cli("export"))

    use_release(live, None)
    app = App(http(), live.serve(), RESOURCE, client_id)

    assert_contains(tomllib.loads(live.cli("export")), before)
    assert [one["short_name"] for one in live.cli("resource", "list", "--json")] == ["notes"]
    refused = await Person(http(), "alice", PASSWORD).open(app.authorization_url(scope=None))
    assert (refused.status, refused.has_form("/consent")) == (403, False)
    if release == "0.2.0":
        tested = [live.cli("tool", "test", RESOURCE, name, "--user", "alice", "--json") for name in ("delete_x", "x")]
        assert [one["verdict"] for one in tested] == ["deny", "ask"]


def assert_contains(now, before):
    if isinstance(before, dict):
        for name, value in before.items():
            if value not in ("", False, "accept"):  # An export now leaves out these defaults.
                assert_contains(now[name], value)
    elif isinstance(before, list):
        for item_now, item_before in zip(now, before, strict=True):
            assert_contains(item_now, item_before)
    else:
        assert now == before


async def test_an_upgrade_finds_twins_and_lets_only_unused_invitations_be_claimed(live, http, stack):
    use_release(live, "0.1.0")
    corp = Upstream(stack)
    key = live.cli("api-key", "add", "test", "--role", "admin", "--json")["key"]
    api = http(base_url=f"{live.serve(rate_limits='off')}/admin/api/v1", headers=bearer(key))
    settings = {"issuer": corp.issuer, "client_id": CLIENT_ID, "client_secret": SECRET, "allow_private": True}
    await post(api, "providers", name="corp", join_domains=["corp.test"], **settings)

    async def come_by_provider(name):
        claims = {"sub": name, "preferred_username": name, "email": f"{name}@corp.test", "email_verified": True}
        return (await corp.sign_in(Person(http(base_url=live.issuer), "", ""), "corp", **claims)).status

    links = {}
    for name in ("unused", "opened", "reset", "twinned"):
        links[name] = (await post(api, "users", name=name, email=f"{name.title()}@corp.test"))["secrets"]["link"]
    person = Person(http(), "", "")
    await person.submit(await person.get(links["opened"]), "/invitation", without_password="yes")
    await person.submit(await person.get(links["reset"]), "/invitation", password=PASSWORD)
    live.cli("user", "add", "local", "--email", "local@corp.test")
    for name in ("opened", "reset", "local"):
        live.cli("user", "recover", name)
    await come_by_provider("twinned")

    stop(live.processes[live.port])
    use_release(live, None)
    live.serve(port=live.port, rate_limits="off")

    assert [await come_by_provider(name) for name in ("unused", "opened", "reset", "local")] == [303, 409, 409, 409]
    [twin] = live.cli("twin", "list", "--json")
    assert (twin["name"], twin["first_account"]) == ("twinned (corp)", "twinned")
    live.cli("twin", "merge", "twinned (corp)", "twinned")
    assert await come_by_provider("twinned") == 303
    assert len(live.cli("user", "list", "--json")) == 6
