"""Short names, wherever a resource is named, and files that serve any issuer."""

import tomllib

import pytest

from authsrv.cli import live_file
from authsrv.proxy.plan import PlanSource
from authsrv.server.core.db.models import Resource, Service
from tests.served.conftest import load_file
from tests.support.apps import CALLBACK
from tests.support.console import post
from tests.support.vendor import MCP, Vendor
from tests.support.world import ISSUER, RESOURCE

pytestmark = pytest.mark.sql
STAGING = "https://staging.test"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["https://mcp.linear.app/mcp"], "linear"),
        (["https://a.test/v1/wiki/mcp"], "wiki"),
        (["https://a.test/mcp", "--name", "Ünser Team-Wiki!"], "nser-team-wiki"),
        (["https://notes.example/mcp"], "notes-2"),
        (["http://127.0.0.1:8000/mcp"], "server"),
        (["https://a.test/all"], "all-2"),
        (["https://a.test/mcp", "--short-name", " Docs "], "docs"),
    ],
)
def test_every_resource_gets_one(cli, flags, expected):
    assert cli("resource", "add", *flags, "--json")["short_name"] == expected


async def test_whatever_takes_a_url_takes_it(world, cli, api, client, alice):
    await client.connect(alice)
    cli("resource", "add", "https://front.test/mcp", "--exchange", "notes=notes:read")
    cli("client", "add", "Wiki", "--redirect-uri", CALLBACK, "--resource", " Notes ")
    cli("policy", "add", "app.test", "--verdict", "trust", "--resource", "notes")
    cli("policy", "default", "review", "--resource", "front")
    cli("service", "add", "mail", "--api-key", "--resource", "notes")
    cli("workload", "add", "ci", "--issuer", "https://ci.test", "--claim", "sub=job", "--resource", "notes")
    cli("tool", "rule", "add", "notes", "wipe", "--verdict", "deny")
    cli("group", "add", "guests", "--only", "notes")

    assert cli("export").count(RESOURCE) == 8
    assert cli("tool", "test", "notes", "wipe", "--json")["verdict"] == "deny"
    assert len((await api.get("/grants", params={"q": "notes"})).json()["items"]) == 1
    assert cli("grant", "revoke", "--resource", "notes", "--json")["grants_ended"] == 1
    assert "Did you mean notes?" in cli.fails("service", "set", "mail", "--resource", "note")
    assert "already the short name" in cli.fails("resource", "set", "front", "--short-name", "notes")


def serve_file(world, tmp_path):
    (tmp_path / "servers.toml").write_text('[[upstream]]\nname = "Files"\npath = "/code"\nurl = "http://127.0.0.1:1"')
    settings = world.instance.settings
    file = live_file.ServedFile(PlanSource(tmp_path / "servers.toml", base_url=settings.issuer), settings)
    live_file.register(world.instance, live_file.check(file.plan, settings))


async def export(api):
    return (await api.get("/configuration")).json()["toml"]


@pytest.mark.parametrize("has_started", [True, False])
async def test_one_file_serves_staging_and_production(world, start, start_serving, stand_in, tmp_path, has_started):
    production = await start_serving(world)
    serve_file(world, tmp_path)
    await production.add("wiki", stand_in().url)
    api = production.api
    await post(api, "resources/set", url="files", groups=["eng"], exchanges={"wiki": []})
    await post(api, "groups", name="guests", only=["wiki"])
    await post(api, "rules", pattern="evil.test", verdict="deny", resources=["files"])
    for resource in ("wiki", "files", "all"):
        await post(api, "tool-rules?confirm=true", url=resource, pattern=f"delete_{resource}", verdict="deny")
    toml = await export(api)
    assert ISSUER not in toml
    staging = await start_serving(await start(issuer=STAGING))
    if has_started:
        serve_file(staging.world, tmp_path)

    await post(staging.api, "configuration/apply?confirm=true", toml=toml, prune=True)
    serve_file(staging.world, tmp_path)
    await staging.front.follow_stored()

    assert sorted((await export(staging.api)).splitlines()) == sorted(toml.splitlines())
    assert [(await staging.status("files"))[key] for key in ("url", "who")] == [f"{STAGING}/code", "eng"]
    token = await staging.token("wiki")
    assert await staging.says("wiki", token) == "notes"
    assert "does not allow it" in await staging.says("wiki", token, "delete_wiki")
    assert "does not allow it" in await staging.says("wiki", token, "delete_all")
    assert (await post(staging.api, "configuration/apply", toml=toml, prune=True))["diff"] == []


async def test_settings_follow_a_files_server_by_its_path_whatever_its_short_name(world, api, start, tmp_path):
    servers = {name: {"url": "http://127.0.0.1:1"} for name in ("first", "second")}
    load_file(world, tmp_path, servers)
    await post(api, "resources/set", url="first", short_name="payroll", groups=["hr"])
    await post(api, "resources/set", url="second", short_name="first")
    await post(api, "tool-rules", url="payroll", pattern="*", verdict="deny")
    staging = await start(issuer=STAGING)
    load_file(staging, tmp_path, servers)

    await post(staging.api(), "configuration/apply", toml=await export(api))

    groups = {resource.url: resource.groups for resource in staging.rows(Resource) if resource.served_path}
    assert groups == {f"{STAGING}/first/mcp": ["hr"], f"{STAGING}/second/mcp": []}
    assert [rule["resource"] for rule in (await staging.api().get("/tool-rules")).json()["items"]] == [
        f"{STAGING}/first/mcp"
    ]


async def test_an_exported_server_never_opens_a_guarded_one_of_the_same_name(world, api, start, tmp_path):
    load_file(world, tmp_path, {"files": {"url": "http://127.0.0.1:1"}})
    staging = await start(issuer=STAGING)
    await post(staging.api(), "resources", url="https://files.corp.test/mcp", groups=["hr"])

    refused = await staging.api().post("/configuration/apply", json={"toml": await export(api)})

    assert "files is already the short name of https://files.corp.test/mcp" in refused.text


@pytest.mark.parametrize("path", ["/admin/x", "/.well-known/x", "/", "x", "/a/../admin"])
async def test_a_file_cannot_put_a_stored_upstream_at_one_of_our_paths(world, api, path):
    Vendor(world)
    entry = f'[[resource]]\nurl = "wiki"\npath = "{path}"'

    await api.post("/configuration/apply", json={"toml": entry})
    await api.post("/resources/set", json={"url": "wiki", "upstream": MCP})
    await api.post("/configuration/apply", json={"toml": f'{entry}\nupstream = "{MCP}"'})

    assert not [resource for resource in world.rows(Resource) if resource.upstream]


async def test_a_short_file_is_applied_twice_and_keeps_the_vendors_service(world, api):
    vendor = Vendor(world)
    toml = f'[[resource]]\nurl = "tracker"\nupstream = "{MCP}"'

    await post(api, "configuration/apply", toml=toml, prune=True)
    again = await post(api, "configuration/apply", toml=toml, prune=True)

    assert again["diff"] == []
    assert len(vendor.registrations) == len(world.rows(Service)) == 1
    assert tomllib.loads(await export(api))["resource"] == [{"url": "tracker", "admins_only": True, "upstream": MCP}]
    await post(api, "configuration/apply", toml="resource = []", prune=True)
    assert not world.rows(Service)


async def test_an_exported_vendor_is_registered_at_once_elsewhere(world, api, start):
    Vendor(world)
    await post(api, "resources", url="tracker", upstream=MCP)
    await post(api, "services/set", name="tracker", scopes=["write"])
    staging = await start(issuer=STAGING)
    vendor = Vendor(staging)

    await post(staging.api(), "configuration/apply", toml=await export(api))

    assert [service.scopes for service in staging.rows(Service)] == [["write"]]
    assert [one["redirect_uris"] for one in vendor.registrations] == [[f"{STAGING}/services/tracker/callback"]]


@pytest.mark.parametrize("key", ["command", "args", "env", "credential_env"])
async def test_no_file_can_name_a_command(api, key):
    toml = f'[[resource]]\nurl = "wiki"\nupstream = "{MCP}"\n{key} = "sh"'

    assert "no such key" in (await api.post("/configuration/apply", json={"toml": toml})).text
