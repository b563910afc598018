"""Mistakes that operators really make, and what they are told."""

from urllib.parse import parse_qs, urlsplit

import pytest
from starlette.responses import JSONResponse

from authsrv.server.core.db import state
from tests.support.guarded import rpc
from tests.support.world import RESOURCE, World


async def test_a_backup_from_the_wrong_folder_spares_the_good_one(cli, tmp_path, monkeypatch):
    cli("backup", file := tmp_path / "backup")
    cli("backup", file)
    good = file.read_bytes()
    monkeypatch.delenv("AUTHSRV_DATABASE_URL", raising=False)

    assert f"no database at {tmp_path}/typo" in cli.fails("backup", file, "--data-dir", tmp_path / "typo")
    cli("user", "list", "--data-dir", tmp_path / "other")
    assert "another database" in cli.fails("backup", file, "--data-dir", tmp_path / "other")
    assert file.read_bytes() == good


@pytest.mark.parametrize("command", [("policy", "default", "deny"), ("backup", "x"), ("user", "list"), ("export",)])
async def test_a_command_in_the_wrong_folder_fails_and_makes_nothing(cli, tmp_path, monkeypatch, command):
    for name in ("AUTHSRV_DATABASE_URL", "AUTHSRV_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)

    assert f"no database at {elsewhere}/data/authsrv.db" in cli.fails(*command)
    assert list(elsewhere.iterdir()) == []


async def test_links_use_the_issuer_that_was_last_served(world, cli, monkeypatch):
    world.manage(lambda op: state.put(op.db, "served_as", "http://localhost:9101"))
    assert f"{world.issuer}/invitation" in cli("user", "recover", "alice")
    monkeypatch.delenv("AUTHSRV_ISSUER")
    assert "http://localhost:9101/invitation" in cli("user", "recover", "alice")


async def test_scopes_may_be_listed_with_commas(cli):
    added = cli("resource", "add", "https://b.test", "--scope", "a,b", "--default-scope", "a, b", "--json")
    assert list(added["scopes"]) == ["a", "b"]
    assert added["default_scopes"] == ["a", "b"]


async def test_a_command_says_what_may_not_be_meant(cli, tmp_path):
    said = cli("policy", "add", "app.test", "--verdict", "allow", "--group", "enginering", "--scope", "notes:raed")
    assert "no group enginering" in said
    assert "Did you mean notes:read?" in said
    assert "no longer has notes:write" in cli("resource", "set", RESOURCE, "--scope", "notes:read")
    assert "Did you mean http://localhost:8000/mcp?" in cli.fails("resource", "add", "localhost:8000/mcp")

    cli("policy", "add", "bad.test", "--verdict", "deny")
    (file := tmp_path / "authsrv.toml").write_text(cli("export").replace('"deny"', '"allow"'))
    assert "The rule deny bad.test stays beside the file's" in cli("apply", file)
    assert "give it another name" in cli.fails("--config", file, "user", "list")


async def test_the_timeline_carries_the_scopes_that_a_resource_lacks(world, client, alice):
    root = world.add_user("root", role="admin")
    await alice.open(client.authorization_url(scope="notes:read notes:raed offline_access"))
    assert [step["facts"]["detail"][-12:] for step in await world.steps() if step["name"] == "scopes"] == [
        ": notes:raed"
    ]

    refused = await alice.open(
        client.authorization_url(resource="https://new.test", scope="a offline_access b", state="2")
    )
    found = await root.open(f"/admin/attempts?q={refused.response.headers['authsrv-reference']}")
    page = await root.get(next(at["href"] for _, at in found.tags if "attempts/show" in at.get("href", "")))
    button = next(at["href"] for _, at in page.tags if "do/resources" in at.get("href", ""))
    assert parse_qs(urlsplit(button).query) == {"url": ["https://new.test"], "scopes": ["a\nb"]}


async def test_a_server_with_no_accounts_says_how_to_make_the_first(stack, new_database):
    world = await World.start(stack, **new_database())
    assert "no accounts yet" in (await world.person("").get("/admin")).text
    assert "no accounts yet" not in (await world.add_user("alice").get("/admin")).text


async def test_a_lost_resource_secret_can_be_replaced(world, cli, client, alice):
    secret = cli("resource", "rotate-secret", RESOURCE, "--json")["secret"]
    token = (await client.connect(alice))["access_token"]
    assert [(await world.introspect(token, one)).get("active") for one in (secret, world.resource_secret)] == [
        True,
        None,
    ]


async def test_the_guard_warns_once_of_a_misspelt_tool(guarded, client, alice, caplog):
    app = JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "add"}, {"name": "delete_note"}]}})
    guard = guarded(app, tools={"add": "notes:write", "delete_notes": "notes:write"})
    token = (await client.connect(alice))["access_token"]
    for _ in range(2):
        assert (await guard.call(token, rpc("tools/list"))).content == app.body
    assert caplog.messages == ["tools= names 'delete_notes', which the server does not list. Did you mean delete_note?"]
