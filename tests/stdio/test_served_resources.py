"""A served resource keeps its protection under a new host name, and a new one starts with admins only."""

from dataclasses import replace

import pytest

from authsrv.cli import live_file
from authsrv.protocol.errors import InputError
from authsrv.proxy.app import Proxy
from authsrv.server.core.db import state
from tests.support.apps import CALLBACK, refusal
from tests.support.console import do, post
from tests.support.people import PASSWORD, Person
from tests.support.processes import stop
from tests.support.sdk import static_app
from tests.support.stdio import Session, scripted
from tests.support.tools import add_rule
from tests.support.world import ISSUER, RESOURCE

pytestmark = pytest.mark.sql

OLD = "https://old.test"
FILES = f"{ISSUER}/files/mcp"


@pytest.fixture
def start_serving(world, read):
    """Register as `serve --proxy` does, and return its notes. Each keyword is an upstream's name, with its options."""

    def register(issuer=ISSUER, **upstreams):
        toml = "".join(f'[[upstream]]\nname = "{name}"\ncommand = "a"\n{more}\n' for name, more in upstreams.items())
        settings = world.instance.settings.model_copy(update={"issuer": issuer})
        return " ".join(live_file.register(replace(world.instance, settings=settings), read(toml, issuer=issuer)))

    return register


async def may_connect(client, person, url):
    return (await person.open(client.authorization_url(resource=url))).has_form("/consent")


async def test_a_new_host_name_keeps_every_setting(world, api, cli, start_serving):
    start_serving(OLD, files="")
    old = f"{OLD}/files/mcp"
    await post(api, "resources/set", url=old, groups=["eng"], tool_changes="review", name="Documents")
    await post(api, "resources/set", url=RESOURCE, exchanges={old: []})
    add_rule(world, "delete_*", "deny", url=old)
    await post(api, "rules", pattern="evil.test", verdict="deny", resources=[old])
    await post(api, "clients", name="Wiki", redirect_uris=[CALLBACK], resources=[old])
    await post(api, "services", name="mail", resources=[old], api_key=True)
    before = cli("export")

    notes = start_serving(files="")

    assert f"{old} is now {FILES}" in notes
    assert sorted(cli("export").split("\n\n")) == sorted(before.replace(OLD, ISSUER).split("\n\n"))


async def test_a_tool_that_was_denied_under_share_stays_denied_under_another_url(live, http):
    live.add_user("alice")
    live.cli("tool", "rule", "add", live.share("--", *scripted()), "describe", "--verdict", "deny")
    stop(live.processes[live.port])

    url = live.share("--", *scripted())

    tokens = await static_app(live, http(), url).connect(Person(http(), "alice", PASSWORD))
    session = Session(http(), url, {"authorization": f"Bearer {tokens['access_token']}"})
    assert "does not allow it" in str(await session.try_call("describe"))
    assert [resource["url"] for resource in live.cli("resource", "list", "--json")] == [url]


async def test_a_guarded_resource_at_the_same_path_is_never_taken_over(cli, start_serving):
    start_serving(OLD, other="")

    start_serving(notes='path = "/mcp"')

    assert {RESOURCE, f"{ISSUER}/mcp"} <= {resource["url"] for resource in cli("resource", "list", "--json")}


async def test_two_candidates_are_refused_and_named(world, cli, start_serving):
    start_serving(OLD, files="")
    world.add_resource(FILES)

    with pytest.raises(InputError, match=f"unclear which resource is meant: {OLD}/files/mcp, .* or {FILES}"):
        start_serving(files="")

    cli("resource", "remove", FILES)
    assert "with all of its settings" in start_serving(files="")


async def test_what_an_earlier_release_may_have_served_is_refused_until_it_is_moved(world, cli, start_serving):
    old = f"{OLD}/files/mcp"
    world.add_resource(old, groups=["eng"])
    world.manage(lambda op: state.put(op.db, "served_as", OLD))

    with pytest.raises(InputError, match=f"authsrv resource move {old} {FILES}"):
        start_serving(files="")
    cli("resource", "move", old, FILES)
    start_serving(files="")

    assert [one["groups"] for one in cli("resource", "list", "--json") if one["url"] == FILES] == [["eng"]]


async def test_a_guard_at_the_old_url_refuses_the_tokens_of_a_moved_resource(world, root, guarded, client, alice, time):
    token = (await client.connect(alice))["access_token"]
    server = guarded()
    assert (await server.call(token)).status_code == 200

    await do(root, "resources/move", at={"url": RESOURCE}, new_url="https://new.test/mcp")
    time.advance(2)

    assert (await server.call(token)).status_code == 401
    assert await may_connect(client, alice, "https://new.test/mcp")


async def test_a_renamed_server_is_for_admins_and_the_old_one_is_not_offered(cli, start_serving, client, alice, root):
    start_serving(filesystem="", time="")
    assert await may_connect(client, alice, f"{ISSUER}/filesystem/mcp")
    cli("resource", "set", f"{ISSUER}/filesystem/mcp", "--group", "eng")

    notes = start_serving(files="", time="")

    assert f"{FILES} is only for admins" in notes
    assert "filesystem/mcp is no longer served" in notes
    assert "only for admins" in (await alice.open(client.authorization_url(resource=FILES))).text
    assert await may_connect(client, root, FILES)
    assert await may_connect(client, alice, f"{ISSUER}/time/mcp")
    cli("user", "join", "root", "eng")
    assert "filesystem" not in (await root.open("/servers")).text
    assert "files/mcp" not in (await alice.open("/servers")).text
    start_serving(filesystem="")
    assert "filesystem" in (await root.open("/servers")).text


async def test_admins_only_keeps_machines_out_and_ends_a_demoted_admins_grant(world, cli, client, root):
    cli("resource", "set", RESOURCE, "--admins-only")
    machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    tokens = await client.connect(root)
    world.add_user("other", role="admin")

    cli("user", "set", "root", "--role", "viewer")

    assert (await machine.post("/token", grant_type="client_credentials")).status_code == 400
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_each_way_to_say_who_replaces_the_last(cli, api):
    def after(*flags):
        cli("resource", "set", RESOURCE, *flags)
        [resource] = cli("resource", "list", "--json")
        return resource["groups"], resource["admins_only"]

    assert after("--group", "eng") == (["eng"], False)
    assert after("--admins-only") == ([], True)
    assert after("--name", "Notes") == ([], True)
    assert "Leaving out admins_only" in (await api.post("/resources/change", json={"url": RESOURCE, "groups": []})).text
    assert after("--group", "ops") == (["ops"], False)
    assert after("--everyone") == ([], False)
    assert "choose one" in cli.fails("resource", "set", RESOURCE, "--everyone", "--admins-only")


async def test_an_entry_says_who_and_an_admins_later_change_holds_until_it_changes(cli, start_serving, client, alice):
    start_serving(time="")

    start_serving(files="everyone = true")
    assert await may_connect(client, alice, FILES)
    cli("resource", "set", FILES, "--admins-only")
    assert "an admin has set something else" in start_serving(files="everyone = true")
    assert not await may_connect(client, alice, FILES)
    start_serving(files='groups = ["Eng"]')
    assert not await may_connect(client, alice, FILES)
    cli("user", "join", "alice", "eng")
    assert await may_connect(client, alice, FILES)


def test_a_limit_that_could_not_hold_is_refused(read):
    upstream = {"issuer": ISSUER, "resource": RESOURCE, "url": "http://127.0.0.1:1/mcp", "groups": ["eng"]}
    with pytest.raises(InputError, match="resource set"):
        Proxy([upstream])
    with pytest.raises(InputError, match="needs the name of a group"):
        read('[[upstream]]\nname = "a"\ncommand = "a"\ngroups = [""]')
