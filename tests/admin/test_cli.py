import json
import re
import shlex

import pytest

from authsrv.server.core.db.models import BrowserSession, Client
from authsrv.server.manage import kinds
from authsrv.server.manage.catalog import ACTIONS
from tests.support.apps import CALLBACK, claims_of, refusal
from tests.support.people import PASSWORD, Person
from tests.support.world import DOCUMENT, RESOURCE, document


async def test_what_the_commands_add_works_in_the_running_server(world, cli):
    cli(
        "user",
        "add",
        "Bob",
        "--group",
        "eng, Ops",
        "--email",
        "bob@a.test",
        "--password-stdin",
        stdin=f"{PASSWORD}\r\n",
    )
    scopes = ["--scope", "a=Read = look", "--scope", "b", "--default-scope", "b"]
    resource = cli("resource", "add", " https://b.test/mcp ", *scopes, "--json")
    added = cli("client", "add", "Wiki", "--redirect-uri", CALLBACK, "--json")
    client = world.client(added["client_id"], added["client_secret"])

    tokens = await client.connect(world.person("bob"), resource=resource["url"])

    assert tokens["scope"] == "b"
    assert claims_of(tokens["access_token"])["groups"] == ["eng", "ops"]
    assert (await world.introspect(tokens["access_token"], resource["secret"]))["active"]
    assert cli("resource", "list", "--json")[0]["scopes"] == {"a": "Read = look", "b": ""}
    assert "bob@a.test" in cli("user", "list")
    assert "1 grant of 1 user" in cli("resource", "remove", "https://B.test/mcp/")
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")
    cli("client", "remove", client.id)
    assert cli("client", "list", "--json") == []


async def test_passwords_are_made_up_changed_and_disabled(world, cli):
    assert (await world.person("bob", cli("user", "add", "bob", "--json")["password"]).open("/account")).status == 200

    cli("user", "passwd", "BOB", "--password-stdin", stdin="another password\n")
    assert (await world.person("bob", "another password").open("/account")).status == 200

    cli("user", "disable", "bob")
    assert [user["disabled"] for user in cli("user", "list", "--json")] == [False, True]


async def test_a_document_is_pinned_from_a_file(world, cli, alice, tmp_path):
    (file := tmp_path / "client.json").write_text(json.dumps(document(client_name="[red]\x1b[2JApp")))

    assert "not exactly the URL" in cli.fails("client", "pin", f"{DOCUMENT}2", "--file", file)
    cli("client", "pin", DOCUMENT, "--file", file)

    assert await world.client(DOCUMENT).connect(alice)
    assert "[red][2JApp" in cli("client", "list")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("user add ' ALICE'", "already a user"),
        ("user add bob --password-stdin", "8 to 1,024"),
        ("user add bob --email nope", "not an email"),
        ("user add 'a\u202eb'", "invisible"),
        ("user disable nobody", "no user 'nobody'"),
        (f"resource add {RESOURCE}/", f"already registered, as {RESOURCE}"),
        ("resource add http://b.test", "must use https"),
        ("resource add b.test/mcp", "does not start with https://"),
        ("resource add https://b.test --scope 'a b'", "not a scope"),
        ("resource add https://b.test --scope read --default-scope raed", "Did you mean read?"),
        ("resource remove https://notes.test/mpc", f"Did you mean {RESOURCE}?"),
        ("client add x", "needs a redirect URI"),
        ("client add x --redirect-uri javascript://x", "not the scheme of an app"),
        ("client add x --grant password", "not a grant type"),
        ("client add x --public --unsafe-without-pkce", "only a client with a secret"),
        (f"client pin {DOCUMENT} --file absent.json", "cannot read absent.json"),
    ],
)
async def test_a_mistake_is_named_and_changes_nothing(world, cli, command, message):
    before = world.dump()

    assert message in cli.fails(*shlex.split(command))
    assert world.dump() == before


async def test_serve_with_workers_prints_its_issuer_and_refuses_a_busy_port(live, http):
    issuer = live.serve("--workers", "2")

    assert (await http().get(f"{issuer}/.well-known/oauth-authorization-server")).json()["issuer"] == issuer
    assert f"{issuer}/setup?token=" in live.logs[live.port].read_text()
    assert "Choose another --host or --port" in live.run("serve", "--port", str(live.port)).stderr


async def test_the_real_server_does_not_believe_loopback_about_addresses(live, http):
    live.add_user("alice")
    person = Person(http(headers={"x-forwarded-for": "203.0.113.9"}), "alice", PASSWORD)
    await person.open(f"{live.serve()}/")

    assert live.manage(lambda op: op.db.query(BrowserSession).one().address) == "127.0.0.1"


def test_every_action_of_the_console_has_a_command(cli):
    reached = {"configuration/apply", "resources/serve", "users/add-to-group"}
    assert "--dry-run" in cli("user", "join", "--help")
    assert "--prune" in cli("apply", "--help")
    assert "--upstream" in cli("resource", "add", "--help")

    for command in kinds.MODULES:
        for action in kinds.load(command).actions:
            if action.has_command:
                assert "--dry-run" in cli(*command.split(), action.command, "--help")
                reached.add(action.path)

    assert set(ACTIONS) <= reached


async def test_client_set_changes_only_what_it_is_given(world, cli, alice):
    client = world.add_client(scopes=["notes:read"])

    cli("client", "set", client.id, "--name", "Handbook")

    [stored] = world.rows(Client)
    assert stored.name == "Handbook"
    assert stored.only_scopes == ["notes:read"]
    assert (await client.connect(alice))["scope"] == "notes:read"


def test_a_mistyped_command_is_given_the_nearest(cli):
    assert "'resource'" in cli.fails("resorce", "list")


@pytest.mark.parametrize("option", [("--default", "denied"), ("--registration", "of")])
def test_a_mistyped_choice_is_refused(cli, option):
    before = cli("export")

    assert "must be one of" in cli.fails("policy", "change", *option)
    assert cli("export") == before


@pytest.mark.parametrize("command", [("policy", "add", "app.test", "--verdict", "trust"), ("client", "add", "Wiki")])
def test_an_empty_resource_does_not_mean_every_resource(cli, command):
    assert "--resource is empty" in cli.fails(*command, "--resource", "")


async def test_workers_that_are_slow_to_load_are_not_killed_for_it(live, http):
    is_worker = "'--multiprocessing-fork' in sys.orig_argv"
    (live.folder / "sitecustomize.py").write_text(f"import sys, time\nif {is_worker}: time.sleep(12)")
    live.env["PYTHONPATH"] += f":{live.folder}"

    assert (await http().get(f"{live.serve('--workers', '2')}/healthz")).status_code == 200


def test_help_cuts_no_option_short_in_a_narrow_terminal(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    assert "--no-identity-headers" in cli("resource", "set", "--help")
    assert "--max-processes-per-user" in cli("share", "--help")


def test_help_groups_every_command_with_the_daily_ones_first(cli):
    printed = cli("--help")
    listed = re.findall(r"^│ ([a-z-]+) ", printed, re.MULTILINE)

    assert {name for name in kinds.MODULES if " " not in name} <= set(listed)
    assert [name for name in listed if name[0] != "-"][:4] == ["serve", "share", "status", "resource"]
    assert printed.index("Every day") < printed.index("Upkeep")
