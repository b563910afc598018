"""The console and the API."""

import csv
import io
import re
import subprocess
import sys

import pytest
from fastapi.routing import iter_route_contexts

from authsrv.server.core.records import events
from authsrv.server.manage.apps import workloads
from authsrv.server.manage.catalog import ACTIONS, LISTINGS
from authsrv.server.manage.people import groups, providers
from authsrv.server.manage.servers import services
from authsrv.server.manage.system import api_keys, webhooks
from tests.support.apps import CALLBACK, refusal
from tests.support.console import do, shown_once
from tests.support.guarded import bearer
from tests.support.people import PASSWORD
from tests.support.site import add_folders
from tests.support.tools import ToolServer, add_rule
from tests.support.upstream import add_twins, put
from tests.support.world import DAY, DOCUMENT, RESOURCE

MARKUP = "<script>alert(1)</script><img src=x>"


def admin_routes(world):
    routes = iter_route_contexts(world.app.routes.routes)
    found = [(method, route.path) for route in routes if route.path.startswith("/admin") for method in route.methods]
    return [(method, path.replace("{id}", "x")) for method, path in found]


@pytest.mark.slow
async def test_every_admin_route_admits_only_the_roles_that_it_should(start):
    world = await start(rate_limits=False)
    alice = world.person("alice")
    viewer = world.add_user("vera", role="viewer")
    root = world.add_user("root", role="admin")
    token = (await (await world.register()).connect(alice))["access_token"]
    people = {"anonymous": world.person(""), "user": alice, "viewer": viewer, "admin": root}
    people["MCP token"] = world.person("", headers=bearer(token))
    people |= {f"{role}'s key": world.person("", headers=world.api(role).headers) for role in ("viewer", "admin")}
    csrf = {}
    for name, person in people.items():
        page = await (person.open if person.name else person.get)("/account")
        csrf[name] = page.forms[-1][1]["csrf"]
    routes = admin_routes(world)
    assert len(routes) > 3 * len(ACTIONS) + 2 * len(LISTINGS)

    for method, path in routes:
        is_api = "/api/" in path
        sent = {
            name: {"json": {"stop": 1}} if is_api else {"data": {"csrf": csrf[name], "step": "edit"}} for name in people
        }
        answers = {name: await one.http.request(method, path, **sent[name]) for name, one in people.items()}
        roles = {"admin", "viewer"} if method == "GET" else {"admin"}
        admitted = {name for name, answer in answers.items() if answer.status_code not in (401, 403)}
        assert admitted == {f"{role}'s key" if is_api else role for role in roles}, (method, path)
        assert max(answer.status_code for answer in answers.values()) < 500, (method, path)


async def test_a_console_form_from_another_site_changes_nothing(world, root):
    page = await root.open("/admin/do/groups")

    assert (await root.submit(page, "/groups", name="x", csrf="")).status == 403
    assert (await root.submit(page, "/groups", name="x", headers={"origin": "https://evil.test"})).status == 403
    assert "No groups yet" in (await root.open("/admin/groups")).text


async def test_markup_from_clients_renders_as_text_on_every_page(world, root, alice, time):
    odd = f"https://app.test/c'{'%3Cscript%3E'}"
    fields = dict.fromkeys(("client_name", "software_id", "software_version", "application_type"), MARKUP)
    published = world.publish(odd, headers={"etag": "<script>"}, **fields)
    for client in (published, await world.register(**fields)):
        await client.connect(alice)
        for name in ("redirect_uri", "resource", "scope", "client_id", "code_challenge_method"):
            await alice.open(client.authorization_url(**{name: MARKUP}))
    world.add_rule("loopback", "review", note=MARKUP)
    await alice.open(client.authorization_url(state="again"))

    seen = set()
    queue = [path for method, path in admin_routes(world) if method == "GET" and "/api/" not in path]
    shown = 0
    while queue:
        if (url := queue.pop()) not in seen and not url.endswith(".csv"):
            seen.add(url)
            page = await root.open(url)
            assert page.status < 500, url
            scripts = {found.get("src", "").partition("?")[0] for tag, found in page.tags if tag == "script"}
            assert scripts <= {"/static/copy.js"}, url
            assert not [tag for tag, found in page.tags if found.get("src") == "x"], url
            queue += [
                found["href"]
                for tag, found in page.tags
                if tag == "a" and re.match("/admin/(do/.*|.*/show)", found["href"])
            ]
            shown += MARKUP in page.text
    assert shown >= 8


async def test_the_effect_is_stated_before_anything_changes(world, root, client, alice):
    tokens = await client.connect(alice)

    preview = await do(root, "rules", confirm=False, pattern="Loopback", verdict="deny")

    assert "Adding the rule deny loopback ends 1 grant of 1 user" in preview.text
    assert "allow → deny" in preview.text
    assert (await client.refresh(tokens)).status_code == 200
    await root.submit(preview, "rules", step="confirm")
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_a_form_takes_lines_as_typed_keeps_them_after_a_mistake_and_shows_what_is_set(world, root, api):
    typed = {
        "url": "https://b.test/mcp",
        "scopes": " a = Read = look\r\n\r\nb\r\nc=d =\r\n",
        "scope_groups": "b = Eng, ops",
    }

    mistaken = await do(root, "resources", **typed, default_scopes="z")
    assert mistaken.status == 400
    assert "not one of the resource" in mistaken.text
    assert shown_once(await root.submit(mistaken, "resources", default_scopes="a")).startswith("authsrv_rs_")
    await do(root, "resources/change", at={"url": typed["url"]}, groups="staff")

    expected = {
        "scopes": {"a": "Read = look", "b": "", "c=d": ""},
        "scope_groups": {"b": ["eng", "ops"]},
        "default_scopes": ["a"],
    }
    assert (await api.get("/resources?q=b.test")).json()["items"][0].items() >= (
        expected | {"groups": ["staff"]}
    ).items()


async def test_an_invitation_works_once_and_a_reset_voids_the_password(world, root, time):
    bob = world.person("bob")
    page = await bob.get(shown_once(await do(root, "users", name="Bob", groups="eng")))
    assert "8 to 1,024" in (await bob.submit(page, "/invitation", password="short")).text
    assert (await bob.submit(page, "/invitation", password=PASSWORD)).status == 303
    assert "Groups: eng" in (await bob.get("/account")).text
    assert (await bob.submit(page, "/invitation", password="someone else's")).status == 403

    link = shown_once(await do(root, "users/reset", name="bob"))

    assert (await bob.sign_in(await bob.get("/account"))).status == 400
    assert link.partition("=")[2] not in world.dump()
    time.advance(3 * DAY + 1)
    assert (await bob.get(link)).status == 403


async def test_the_last_admin_stays(world, root, api):
    await api.post("/users", json={"name": "never accepts", "role": "admin"})
    attempts = {"remove": {}, "disable": {}, "change": {"role": "viewer"}}
    for verb, more in attempts.items():
        assert (
            "last admin" in (await api.post(f"/users/{verb}", json={"name": "root"} | more)).json()["error_description"]
        )

    await api.post("/users/change", json={"name": "alice", "role": "admin"})
    assert (await api.post("/users/remove", json={"name": "root"})).status_code == 200


async def test_clients_are_managed_and_each_change_is_audited_with_its_actor(world, api, alice):
    added = (await api.post("/clients", json={"name": "Wiki", "redirect_uris": [CALLBACK]})).json()
    client = world.client(added["id"], added["secrets"]["client_secret"])
    named = {"client_id": added["id"]}
    tokens = await client.connect(alice)

    preview = (await api.post("/clients/rotate-secret?dry_run=true", json=named)).json()
    assert preview["secrets"] == {}
    assert (await client.refresh(tokens)).status_code == 200
    new_secret = (await api.post("/clients/rotate-secret", json=named)).json()["secrets"]["client_secret"]
    assert [(await client.refresh(tokens, client_secret=one)).status_code for one in (client.secret, new_secret)] == [
        401,
        200,
    ]
    assert (await api.post("/clients/disable", json=named)).json()["effect"]["grants_ended"] == 1
    assert (await alice.open(client.authorization_url())).status == 403
    await api.post("/clients/enable", json=named)
    assert await alice.approve(client.authorization_url())

    entries = (await api.get("/audit", params={"actor": "api-key:admin 0", "target": client.id})).json()["items"]
    assert [entry["action"] for entry in entries] == ["client.enable", "client.disable", "client.secret", "client.add"]


async def test_a_document_is_fetched_again_on_request(world, api, alice):
    await world.publish().connect(alice)
    world.publish(client_name="Renamed")

    await api.post("/clients/refetch", json={"client_id": DOCUMENT})
    assert (await api.get("/clients/show", params={"client_id": DOCUMENT})).json()["name"] == "Renamed"
    world.hosts.addresses["app.test"] = ["10.0.0.1"]
    assert "10.0.0.1" in (await api.post("/clients/refetch", json={"client_id": DOCUMENT})).json()["error_description"]


async def test_removing_a_group_ends_what_rested_on_it(world, api, client):
    world.add_rule("loopback", "allow", groups=["eng"])
    tokens = await client.connect(world.add_user("bob", groups=["eng"]))

    assert (await api.post("/groups/remove", json={"name": "Eng"})).json()["effect"]["users_cut_off"] == 1
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


async def test_an_api_key_is_hashed_expires_and_can_be_removed(world, cli, time):
    keys = [cli("api-key", "add", name, "--role", "viewer", "--expires", "1d", "--json")["key"] for name in "ab"]

    async def statuses():
        return [(await world.http.get("/admin/api/v1/users", headers=bearer(key))).status_code for key in keys]

    assert await statuses() == [200, 200]
    assert keys[0] not in world.dump() + cli("api-key", "list")
    cli("api-key", "remove", "a")
    assert await statuses() == [401, 200]
    time.advance(DAY + 2)
    assert await statuses() == [401, 401]


async def test_the_api_has_one_error_shape(api):
    answers = [
        await api.post("/rules", json={"pattern": "a.test", "verdcit": "deny"}),
        await api.post("/rules", content=b"{", headers={"content-type": "application/json"}),
        await api.post("/users/enable", json={"name": "nobody"}),
        await api.get("/users?cursor=junk"),
        await api.get("/nothing"),
        await api.delete("/users"),
    ]

    assert [answer.status_code for answer in answers] == [400, 400, 404, 400, 404, 405]
    assert {tuple(answer.json()) for answer in answers} == {("error", "error_description")}
    assert "Did you mean verdict?" in answers[0].text


async def test_every_list_pages_and_searches(world, root, api, alice, cli):
    cli("key", "rotate")
    for number in range(3):
        world.add_resource(f"https://r{number}.test")
        world.add_user(f"user{number}")
        world.add_rule(f"h{number}.test", "review")
        world.manage(groups.put, groups.NewGroup(f"g{number}"))
        world.manage(api_keys.add, api_keys.NewApiKey(f"k{number}"))
        world.manage(webhooks.add, webhooks.NewWebhook(f"https://w{number}.test/x"))
        put(world, providers, providers.NewProvider(f"p{number}", "id", issuer=f"https://p{number}.test"))
        add_twins(world, f"twin{number}", f"p{number}")
        put(
            world,
            workloads,
            workloads.NewWorkload(f"w{number}", "oidc", "https://w.test", {"sub": ["job"]}, [RESOURCE]),
        )
        put(world, services, services.NewService(f"s{number}", [RESOURCE], api_key=True))
        await (await world.register()).connect(alice)
        await alice.open(world.publish(f"https://h{number}.test/c").authorization_url())
        add_rule(world, f"tool{number}", "deny")
        add_folders(world, f"removed{number}")
    add_rule(world, "*_note", "ask")
    server = ToolServer(world)
    token = (await (await world.register()).connect(alice))["access_token"]
    for name in await server.listed(token):
        await server.runs(token, name)
    await server.settle()

    for name in LISTINGS:
        whole = (await api.get(f"/{name}?limit=500")).json()["items"]
        paged = []
        cursor = ""
        while cursor is not None:
            page = (await api.get(f"/{name}", params={"limit": 1, "cursor": cursor})).json()
            paged = paged + page["items"]
            cursor = page["next_cursor"]
        assert paged == whole, name
        assert len(whole) > 1, name
        words = whole[0].get("action") or whole[0].get("tool") or next(iter(whole[0].values()))
        assert whole[0] in (await api.get(f"/{name}", params={"q": words})).json()["items"], name
        assert "Nothing matches" in (await root.open(f"/admin/{name}?q=zzzz")).text, name
        first = await root.open(f"/admin/{name}?limit=1")
        assert "First page" in (await root.open(f"/admin/{name}{first.attribute('more', 'href')}")).text, name


async def test_no_cell_of_the_audit_export_can_run_as_a_formula(world, root):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "a;=1+1", '",=1']
    for formula in formulas * 70:
        world.manage(lambda op, formula=formula: events.audit(op.db, formula, "odd", formula, name=formula))
    await root.open("/admin")

    rows = list(csv.reader(io.StringIO((await root.http.get("/admin/audit.csv?action=odd")).text)))

    assert len(rows) == 1 + 70 * len(formulas)
    assert not [cell for row in rows for cell in row if re.search(r"(^|;)\s*[=+@-]", cell)]
    assert {row[1].replace("'", "") for row in rows[1:]} == set(formulas)


async def test_commands_to_copy_are_whole_and_quoted(world, api):
    url = "https://odd.test/a;b$(c)'d&e"
    world.add_resource(url, {"$x`y`": ""})

    snippets = {one["title"]: one["text"] for one in (await api.get("/resources/snippets", params={"url": url})).json()}

    for title in ("Claude Code", "Codex", "Gemini CLI", "In any language"):
        words = subprocess.run(["sh", "-c", f"printf '%s\\n' {snippets[title]}"], capture_output=True, text=True).stdout
        assert url in words.splitlines(), title
    assert "--scope=$x`y`" in words
    compile(snippets["In Python"], "snippet", "exec")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_mismatch(live):
    live.add_user("alice")
    live.add_resource(RESOURCE)
    key = live.manage(api_keys.add, api_keys.NewApiKey("fuzz", "admin"))
    base = f"{live.serve()}/admin/api/v1"
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        sys.executable,
        "-c",
        "from schemathesis.cli import schemathesis; schemathesis()",
        "run",
        f"{base}/openapi.json",
    ]
    command += ["--header", f"Authorization: Bearer {key}", "--checks", checks, "--seed", "1", "--max-examples", "10"]
    # Those two would have the server reach for whichever host the fuzzer made up.
    command += ["--phases", "fuzzing", "--exclude-path-regex", "refetch|webhooks/test"]

    done = subprocess.run(command, cwd=live.folder, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stdout[-6000:] + live.logs[live.port].read_text()[-3000:]
