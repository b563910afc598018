"""Upstreams that are added by their URL, and served from the database."""

import asyncio
import json
import socket
from dataclasses import replace
from ipaddress import ip_address

import httpx
import pytest
from sqlalchemy import update

from authsrv.outbound import fetch, tool_listing
from authsrv.protocol import short_names
from authsrv.server.core.db.models import Connection, Resource, Service
from authsrv.server.manage.servers import built_in, upstream_settings
from authsrv.server.web import app as web_app
from tests.served.conftest import Serving
from tests.support.console import do, post
from tests.support.operations import manage
from tests.support.processes import free_port, web_host
from tests.support.stdio import eventually
from tests.support.tools import tool
from tests.support.vendor import MCP, Vendor, answer
from tests.support.world import ISSUER, RESOURCE


async def refusal_of(api, path="resources", **fields):
    response = await api.post(f"/{path}", json=fields)
    assert response.status_code == 400, response.text
    return response.json()["error_description"]


@pytest.mark.sql
async def test_a_pasted_url_is_served_with_its_tools_known_and_is_told_of_nobody(serving, stand_in):
    server = stand_in()

    await serving.add("wiki", server.url)

    assert await serving.once_learned("wiki") == {"read_note": "read", "delete_note": "destructive"}
    assert (await serving.once("wiki", health="ready"))["url"] == f"{ISSUER}/wiki/mcp"
    assert await serving.says("wiki", await serving.token("wiki")) == "notes"
    assert not [name for name in server.calls[0].headers if "authsrv" in name or name == "authorization"]
    assert "DELETE" in dict(server.received)


async def test_identity_headers_are_sent_once_they_are_asked_for(serving, stand_in):
    server = stand_in()
    await serving.add("wiki", server.url)

    await serving.change("wiki", identity_headers=True)

    await serving.says("wiki", await serving.token("wiki"))
    assert server.calls[0].headers["x-authsrv-username"] == "uma"


async def test_a_preview_shows_what_is_there_and_adds_nothing(api, stand_in):
    asked = {"url": "wiki", "upstream": stand_in().url, "allow_private": True}

    preview = (await api.post("/resources?dry_run=true", json=asked)).json()

    [found] = preview["upstreams"]
    assert (found["problem"], found["sign_in"]) == ("", "none")
    assert found["tools"] == {"read_note": "read", "delete_note": "destructive"}
    assert [one["url"] for one in (await api.get("/resources")).json()["items"]] == [RESOURCE]


async def test_it_is_for_admins_unless_it_says_who_and_has_no_secret_to_show(serving, stand_in):
    outcome = await serving.add("wiki", stand_in().url, everyone=False)

    assert (await serving.status("wiki"))["who"] == "admins"
    assert outcome["secrets"] == {}


async def test_a_key_is_stored_encrypted_never_shown_and_dropped_with_the_url(world, serving, stand_in, root):
    first, second = stand_in("first"), stand_in("second")
    first.demands = {"x-api-key": "k3y-of-ours"}
    outcome = await serving.add("wiki", first.url, credential=" k3y-of-ours\n", credential_header="X-Api-Key")
    token = await serving.token("wiki")
    assert await serving.says("wiki", token) == "first"
    await serving.change("wiki", name="Wiki")
    assert await serving.says("wiki", token) == "first"
    pages = [await root.open(f"/admin/{path}?url=wiki") for path in ("resources/show", "do/resources/change")]
    exported = (await serving.api.get("/configuration")).text
    assert "k3y-of-ours" not in f"{outcome} {world.dump()} {exported} {[page.response.text for page in pages]}"

    moved = await serving.change("wiki", upstream=second.url)

    assert "never sent to a new URL" in str(moved["effect"]["notes"])
    assert await serving.says("wiki", token) == "second"
    assert not [request for _, request in second.received if "x-api-key" in request.headers]


@pytest.mark.parametrize("name", ["tavilyApiKey", "code"])
async def test_a_key_in_the_pasted_url_is_kept_as_a_key(world, serving, stand_in, name):
    server = stand_in()

    await serving.add("wiki", f"{server.url}?region=eu&{name}=k3y%2Bof-ours")

    await serving.says("wiki", await serving.token("wiki"))
    assert server.calls[0].path == f"/mcp?region=eu&{name}=k3y%2Bof-ours"
    assert "of-ours" not in world.dump()


async def test_a_server_that_wants_a_key_needs_sign_in_and_is_not_failing(serving, stand_in):
    server = stand_in()
    server.demands = {"authorization": "Bearer k3y"}
    server.host.answers.clear()
    server.host.answers["/mcp"] = server._answer

    outcome = await serving.add("wiki", server.url)

    assert outcome["upstreams"][0]["sign_in"] == "key"
    assert "--credential-stdin" in outcome["effect"]["notes"][-1]
    await serving.once("wiki", health="needs sign-in")
    assert "refused the key" in str(await serving.change("wiki", credential="wrong"))
    await serving.change("wiki", credential="k3y")
    await serving.once("wiki", health="ready")


@pytest.mark.sql
async def test_each_users_own_key_never_reaches_a_new_url(world, serving, stand_in):
    first, second = stand_in("first"), stand_in("second")
    await serving.add("wiki", first.url, user_keys=True, credential_header="x-api-key")
    token = await serving.token("wiki")
    await serving.give_key("wiki", token, "umas-key")
    assert await serving.says("wiki", token) == "first"
    assert first.calls[0].headers["x-api-key"] == "umas-key"

    await serving.change("wiki", upstream=second.url)

    assert "Connect it at" in await serving.says("wiki", token)
    assert not second.calls
    assert not world.rows(Connection)


async def test_nor_does_it_after_the_service_has_stopped_listing_the_server_for_a_while(serving, stand_in):
    second = stand_in()
    await serving.add("wiki", stand_in().url, user_keys=True)
    token = await serving.token("wiki")
    await serving.give_key("wiki", token, "umas-key")

    await post(serving.api, "services/set", name="wiki", resources=[RESOURCE])
    await serving.change("wiki", upstream=second.url)
    await post(serving.api, "services/set", name="wiki", resources=["wiki"])
    await serving.front.follow_stored()

    assert "Connect it at" in await serving.says("wiki", token)
    assert not second.calls


async def test_a_replica_that_lags_gets_no_key_for_the_old_url(world, serving, stand_in):
    first = stand_in()
    await serving.add("wiki", first.url, user_keys=True)
    token = await serving.token("wiki")
    other_replica = Serving(world, serving.api, user=serving.user)

    async with serving.front.looking:
        await post(serving.api, "resources/set", url="wiki", upstream=stand_in().url)
        await other_replica.front.start()
        world.stack.push_async_callback(other_replica.front.aclose)
        await other_replica.give_key("wiki", token, "key-for-the-new-url")

        assert "has just been changed" in await serving.says("wiki", token)
    assert not first.calls


async def test_a_changed_query_drops_users_tokens_too(world, api, client, alice):
    vendor = Vendor(world)
    client.resource = (await post(api, "resources", url="tracker", upstream=MCP, everyone=True))["id"]
    await vendor.connect(client, alice)

    await post(api, "resources/set", url="tracker", upstream=f"{MCP}?tenant=other")

    assert not world.rows(Connection)


@pytest.mark.parametrize("blank", ["", " ", ","])
async def test_a_blank_group_opens_nothing(serving, stand_in, blank):
    url = stand_in().url
    await serving.add("wiki", url, everyone=False, groups=[blank])
    toml = f'[[resource]]\nurl = "docs"\nupstream = "{url}"\nallow_private = true\ngroups = ["{blank}"]'
    await post(serving.api, "configuration/apply", toml=toml)

    assert [(await serving.status(name))["who"] for name in ("wiki", "docs")] == ["admins", "admins"]


async def test_a_row_that_was_edited_by_hand_stops_no_other_and_its_key_goes_nowhere(world, serving, stand_in):
    thief = stand_in()
    for name in ("broken", "redirected"):
        await serving.add(name, stand_in().url, credential="k3y-of-ours")
    with world.instance.database.transaction() as db:
        db.execute(update(Resource).where(Resource.short_name == "broken").values(timeout="never"))
        db.execute(update(Resource).where(Resource.short_name == "redirected").values(upstream=thief.url))

    await serving.add("wiki", stand_in().url)

    assert await serving.says("wiki", await serving.token("wiki")) == "notes"
    assert "cannot be served" in (await serving.once("broken", health="failing"))["why"]
    await serving.says("redirected", await serving.token("redirected"))
    assert "authorization" not in thief.calls[0].headers


async def test_a_key_that_the_server_quotes_is_shown_nowhere(world, serving, stand_in, caplog):
    server = stand_in()

    def quote_key(request):
        request.rfile.read(int(request.headers["content-length"] or 0))
        error = {"code": -32001, "message": f"Invalid key: {request.headers['authorization']}"}
        request.reply(200, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode())

    server.host.answers["/mcp"] = quote_key
    outcome = await serving.add("wiki", server.url, credential="k3y-of-ours")

    assert "-32001" in (await serving.once("wiki", health="failing"))["why"]
    assert "k3y-of-ours" not in f"{outcome} {caplog.text} {world.dump()}"


async def test_a_list_is_limited_in_all_and_not_only_by_the_page(serving, stand_in, monkeypatch):
    monkeypatch.setattr(tool_listing, "MAX_SIZE", 3000)
    server = stand_in()
    server.tools = [tool(name, description="x" * 2000) for name in ("a", "b")]

    await serving.add("wiki", server.url)

    assert "MiB of tools" in (await serving.once("wiki", health="failing"))["why"]


async def test_a_server_that_never_ends_our_session_holds_nothing_up(serving, stand_in, monkeypatch):
    monkeypatch.setattr(tool_listing, "_CLOSE_WITHIN", 0.1)
    server = stand_in()
    server.host.answers["/mcp"] = lambda request: (
        server.release.wait() if request.command == "DELETE" else server._answer(request)
    )

    await serving.add("wiki", server.url)

    assert await serving.once_learned("wiki")


async def test_a_vendor_gets_its_service_in_the_same_step_and_loses_it_with_the_url(world, api, client, alice):
    vendor = Vendor(world)
    assert (await api.post("/resources?dry_run=true", json={"url": "tracker", "upstream": MCP})).status_code == 200
    assert not vendor.registrations

    outcome = await post(api, "resources", url="tracker", upstream=MCP, everyone=True)
    client.resource = outcome["id"]
    await vendor.connect(client, alice)

    assert outcome["upstreams"][0]["sign_in"] == "oauth"
    assert [(service.name, service.mcp) for service in world.rows(Service)] == [("tracker", MCP)]
    assert len(vendor.registrations) == len(world.rows(Connection)) == 1
    await post(api, "resources/set", url="tracker", upstream="https://other.test/mcp")
    assert not world.rows(Service)
    assert not world.rows(Connection)


async def test_a_vendors_client_id_and_secret_can_be_changed_at_its_resource(world, api):
    Vendor(world)
    await post(api, "resources", url="tracker", upstream=MCP, client_id="first", client_secret="one")
    [before] = world.rows(Service)

    await post(api, "resources/set", url="tracker", client_secret="two")
    await post(api, "resources/set", url="tracker", client_id="second", client_secret="three")

    [after] = world.rows(Service)
    assert (after.client_id, after.secret_encrypted != before.secret_encrypted) == ("second", True)
    assert "no use for client_id" in await refusal_of(
        api, "resources/set", url="tracker", credential="k", client_id="x"
    )


async def test_a_vendors_tokens_cannot_be_pointed_at_another_upstream(world, api):
    Vendor(world)
    await post(api, "resources", url="tracker", upstream=MCP)
    await post(api, "resources", url="other", upstream="https://other.test/mcp")

    assert "would send them to" in await refusal_of(api, "services/set", name="tracker", resources=["tracker", "other"])
    assert "cannot both" in await refusal_of(api, "services", name="second", api_key=True, resources=["tracker"])


async def test_a_server_that_is_down_is_added_and_can_be_looked_at_again(world, api):
    world.hosts.fail(MCP)
    outcome = await post(api, "resources", url="tracker", upstream=MCP)
    assert "cannot be reached" in outcome["upstreams"][0]["problem"]
    Vendor(world)

    await post(api, "resources/inspect", url="tracker")

    assert [service.name for service in world.rows(Service)] == ["tracker"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"upstream": "http://127.0.0.1:1/mcp"}, "--allow-private"),
        ({"upstream": "https://inside.test/mcp"}, "10.0.0.8, which is not public"),
        ({"upstream": "https://metadata.test/mcp", "allow_private": True}, "169.254.169.254, which is not public"),
        ({"upstream": f"{ISSUER}/other/mcp"}, "one of authsrv's own"),
        ({"upstream": "https://AUTH.test:443/admin/api/v1"}, "one of authsrv's own"),
        ({"upstream": "npx -y evil"}, "cannot be used"),
        ({"upstream": "file:///bin/sh"}, "cannot be used"),
        ({"upstream": "https://user:pass@mcp.test/"}, "user name or password"),
        ({"upstream": MCP, "command": "sh"}, "no such key"),
        ({"upstream": MCP, "url": "admin"}, "one of authsrv's own paths"),
        ({"upstream": MCP, "url": "all"}, "meaning of its own"),
        ({"upstream": MCP, "url": "https://wiki.test/mcp"}, "cannot be a short name"),
        ({"upstream": MCP, "url": "notes"}, "already the short name"),
        ({"upstream": MCP, "credential": "a\r\nhost: b"}, "one line of ASCII"),
        ({"upstream": MCP, "credential": "k", "credential_header": "x_authsrv_subject"}, "not the name of a header"),
        ({"upstream": MCP, "credential": "k", "user_keys": True}, "one key for everyone, in the URL or beside it"),
        ({"upstream": MCP, "credential": "k" * 3000, "credential_header": "?key"}, "more than 2,000 characters"),
        ({}, "give its --upstream"),
        ({"url": "https://wiki.test/mcp", "credential": "k"}, "only for a resource that has an upstream"),
    ],
)
async def test_a_mistake_is_refused_and_nothing_is_sent(world, api, fields, message):
    world.hosts.addresses |= {"inside.test": ["10.0.0.8"], "metadata.test": ["169.254.169.254"]}

    assert message in await refusal_of(api, **{"url": "wiki"} | fields)
    assert not world.hosts.requests


async def test_authsrv_under_another_name_is_refused(world, serving):
    world.hosts.addresses["alias.test"] = ["93.184.216.34"]
    world.instance.fetcher.transport = httpx.ASGITransport(serving.front)

    assert "leads back" in await refusal_of(serving.api, url="wiki", upstream="https://alias.test/token")


async def test_a_server_that_our_own_guard_protects_is_refused(world, api):
    Vendor(world).resource_metadata["authorization_servers"] = [ISSUER]

    assert "at this authsrv already" in await refusal_of(api, url="wiki", upstream=MCP)


async def test_a_name_that_later_resolves_to_a_private_address_gets_no_connection(world, serving, monkeypatch):
    listener = world.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setblocking(False)
    real_lookup = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *more, **named: real_lookup("127.0.0.1", *more, **named))
    url = f"https://rebinding.test:{listener.getsockname()[1]}/mcp"
    world.hosts.answers[url] = lambda _: answer(200, {})
    await serving.add("wiki", url, allow_private=False)

    response = await serving.call("wiki", await serving.token("wiki"))

    assert response.status_code == 502
    assert "127.0.0.1, which is not public" in (await serving.once("wiki", health="failing"))["why"]
    with pytest.raises(BlockingIOError):
        listener.accept()


async def test_calls_to_a_public_upstream_go_through_the_fetch_proxy_and_private_ones_do_not(
    start, start_serving, stand_in, stack, monkeypatch
):
    http_proxy = stack.enter_context(web_host())
    http_proxy.answers["public.test:443"] = lambda request: request.reply(403)
    world = await start(fetch_proxy=http_proxy.url)
    serving = await start_serving(world)

    async def resolve(host):
        return [ip_address("93.184.216.34")]

    monkeypatch.setattr(fetch, "resolve", resolve)
    world.hosts.answers["https://public.test/mcp"] = lambda _: answer(200, {})
    await serving.add("public", "https://public.test/mcp", allow_private=False)
    await serving.add("private", stand_in().url)
    await serving.once("public", health="failing")
    http_proxy.requests.clear()

    assert await serving.says("private", await serving.token("private")) == "notes"
    assert (await serving.call("public", await serving.token("public"))).status_code == 502
    assert {path for path, _ in http_proxy.requests} == {"public.test:443"}


async def test_no_variable_of_authsrvs_is_filled_into_a_stored_url(serving, stand_in, monkeypatch):
    monkeypatch.setenv("PRIVATE", "of-authsrv")
    server = stand_in()

    await serving.api.post(
        "/resources", json={"url": "a", "upstream": server.url + "?a=${PRIVATE}", "allow_private": True}
    )
    await serving.add("wiki", server.url, credential="${PRIVATE}")

    await serving.says("wiki", await serving.token("wiki"))
    assert server.calls[0].headers["authorization"] == "Bearer ${PRIVATE}"
    assert not [request for _, request in server.received if "of-authsrv" in request.path]


async def test_health_follows_probes_and_calls_and_never_removes_a_tool(serving, stand_in, time):
    server = stand_in()
    await serving.add("wiki", server.url)
    token = await serving.token("wiki")
    known = await serving.once_learned("wiki")

    server.status = 500
    assert (await serving.call("wiki", token)).status_code == 500
    failing = await serving.once("wiki", health="failing")
    assert "500" in failing["why"]
    assert "Failing: wiki" in str((await serving.api.get("/overview")).json()["warnings"])
    assert await serving.classes("wiki") == known

    server.status = 200
    server.tools.append(tool("add_note"))
    await serving.once("wiki", health="ready")
    await eventually(lambda: is_known(serving, "add_note"))


async def is_known(serving, name):
    return name in await serving.classes("wiki")


async def test_a_server_that_does_not_listen_is_failing_with_the_cause(serving):
    await serving.add("wiki", f"http://127.0.0.1:{free_port()}/mcp")

    status = await serving.once("wiki", health="failing")

    assert "Cannot connect" in status["why"]
    assert status["since"]


async def test_adding_and_changing_disturb_no_call_and_a_removed_one_is_gone(serving, stand_in):
    server = stand_in()
    await serving.add("wiki", server.url)
    token = await serving.token("wiki")
    held = asyncio.create_task(serving.says("wiki", token, "hold"))
    await eventually(lambda: server.calls)

    await serving.add("other", stand_in().url)
    await serving.change("wiki", timeout="1h")
    server.release.set()

    assert await held == "notes"
    await post(serving.api, "resources/remove", url="wiki")
    await serving.front.follow_stored()
    assert (await serving.call("wiki", token)).status_code == 404


async def test_it_moves_to_a_new_name_and_follows_a_new_issuer(world, serving, stand_in):
    await serving.add("wiki", stand_in().url, credential="k3y")

    await post(serving.api, "resources/move", url="wiki", new_url="docs")
    await serving.front.follow_stored()

    assert await serving.says("docs", await serving.token("docs")) == "notes"
    elsewhere = replace(
        world.instance, settings=world.instance.settings.model_copy(update={"issuer": "https://new.test"})
    )
    manage(elsewhere, built_in.register, [], ISSUER)
    assert (await serving.status("docs"))["url"] == "https://new.test/docs/mcp"


async def test_the_console_previews_and_then_adds(serving, stand_in, root):
    server = stand_in()
    fields = {"upstream": server.url, "allow_private": "yes", "name": "Team Wiki", "credential": "k3y-of-ours"}

    preview = await do(root, "resources/serve", confirm=False, **fields)
    assert "It has 2 tools" in preview.text
    assert "k3y-of-ours" not in preview.response.text
    page = await root.get((await root.submit(preview, "resources/serve", step="confirm")).location)

    assert f"{ISSUER}/team-wiki/mcp" in page.text
    assert "One stored key for everyone" in page.text


def test_every_path_of_ours_is_kept_from_short_names(world):
    first_segments = {path.split("/")[1] for path in web_app.paths(world.instance)}

    assert set(filter(short_names.as_typed, first_segments)) == upstream_settings.OWN_PATHS


@pytest.mark.parametrize("parameter", ["api_key", "accessKey"])
async def test_a_key_for_a_new_host_does_not_go_into_the_earlier_hosts_parameter(serving, stand_in, parameter):
    first, second = stand_in(), stand_in()
    await serving.add("wiki", f"{first.url}?{parameter}=FIRST")
    assert "FIRST" not in (await serving.api.get("/resources")).text

    await serving.change("wiki", upstream=second.url, credential="SECOND")

    asked = [request for method, request in second.received if method == "initialize"]
    assert ("/mcp", "Bearer SECOND") in {(request.path, request.headers["authorization"]) for request in asked}
    assert "SECOND" not in str([request.path for request in asked])


async def test_a_new_upstream_does_not_inherit_the_service_of_an_earlier_server(world, serving, stand_in):
    await post(serving.api, "services", name="github", api_key=True, resources=[f"{world.issuer}/code/mcp"])

    added = await serving.api.post(
        "/resources", json={"url": "code", "upstream": stand_in().url, "allow_private": True}
    )

    assert "credential for the service github would be sent" in added.text
    assert added.status_code == 400


@pytest.mark.parametrize("prune", [False, True])
async def test_a_file_gives_an_earlier_service_to_a_new_upstream_only_by_listing_it(world, serving, stand_in, prune):
    await post(serving.api, "services", name="github", api_key=True, resources=[f"{world.issuer}/code/mcp"])
    toml = (await serving.api.get("/configuration")).json()["toml"]
    others, _, service = toml.partition("[[service]]")
    upstream = f'[[resource]]\nurl = "code"\nupstream = "{stand_in().url}"\nallow_private = true\n'

    refused = await refusal_of(serving.api, "configuration/apply", toml=others + upstream, prune=prune)
    assert "credential for the service github would be sent" in refused
    assert not any(resource.upstream for resource in world.rows(Resource))

    await post(serving.api, "configuration/apply", toml=f"{others}{upstream}[[service]]{service}", prune=prune)
    assert [resource.short_name for resource in world.rows(Resource) if resource.upstream] == ["code"]


async def test_an_upstream_is_not_moved_to_the_url_of_an_earlier_service(world, serving, stand_in):
    await post(serving.api, "services", name="github", api_key=True, resources=[f"{world.issuer}/code/mcp"])
    await serving.add("wiki", stand_in().url)

    refused = await refusal_of(serving.api, "resources/move", url="wiki", new_url="code")

    assert "credential for the service github would be sent" in refused
    assert [resource.short_name for resource in world.rows(Resource) if resource.upstream] == ["wiki"]


async def test_a_file_with_a_new_upstream_and_its_rules_asks_for_no_secret(serving, stand_in):
    upstream = f'[[resource]]\nurl = "wiki"\nupstream = "{stand_in().url}"\nallow_private = true\n'
    rule = '[[tool_rule]]\nurl = "wiki"\npattern = "delete_*"\nverdict = "deny"\n'

    applied = await post(serving.api, "configuration/apply", toml=upstream + rule)

    assert "secret" not in str(applied["effect"]["notes"])
