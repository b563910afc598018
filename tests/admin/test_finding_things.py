"""Finding one's way in the console: names, search, pickers, time ranges, and who can reach what."""

import ast
import re
from datetime import UTC, datetime

import pytest

from authsrv.server.manage.base.listing import format_time
from authsrv.server.web.admin import navigation
from tests.support.apps import CALLBACK
from tests.support.console import do, open_form, post
from tests.support.world import DAY, RESOURCE

pytestmark = pytest.mark.sql


def links(page):
    return [found["href"] for tag, found in page.tags if tag == "a"]


async def test_one_search_finds_a_user_a_client_a_resource_and_a_reference(world, root, api, alice):
    await post(api, "resources/set", url=RESOURCE, name="Alice's notes")
    client = await world.register(client_name="Alice's editor")
    refused = await alice.open(client.authorization_url(redirect_uri="https://wrong.test/cb"))

    found = await root.open("/admin/search?q=+ALICE")
    reference = refused.response.headers["authsrv-reference"]
    by_reference = await root.get("/admin/search", params={"q": f"Reference: {reference} invalid_request"})

    assert {"/admin/users/show", "/admin/clients/show", "/admin/servers/notes"} <= {
        link.partition("?")[0] for link in links(found)
    }
    assert "redirect mismatch" in (await root.get(by_reference.location)).text
    assert "Alice's notes" in (await root.get(f"/admin/search?q={RESOURCE}/")).text
    assert "No user, client" in (await root.get("/admin/search?q=%25")).text


async def test_the_navigation_counts_what_is_waiting(world, root, alice, client):
    world.add_rule("loopback", "review")
    assert "waiting" not in (await root.open("/admin/users")).text

    await alice.open(client.authorization_url())

    assert "Reviews 1 waiting" in (await root.open("/admin/users")).text


async def test_a_registered_client_goes_by_its_name_and_is_found_by_it(world, root, alice):
    client = await world.register(client_name="Zed Editor")
    await client.connect(alice)

    preview = await do(root, "rules", confirm=False, pattern=client.id, verdict="allow")
    await root.submit(preview, "rules", step="confirm")

    assert "Zed Editor" in preview.text
    for path in ("rules", "grants", "attempts"):
        page = await root.open(f"/admin/{path}?q=zed editor")
        assert f"/admin/clients/show?client_id={client.id}" in links(page), path


async def test_a_resources_page_says_who_may_use_it_who_does_and_how_to_connect(world, root, api, client):
    await post(api, "resources/set", url=RESOURCE, name="Notes", description="Shared notes", groups=["eng"])
    await client.connect(world.add_user("bob", groups=["eng"]))

    page = await root.open(f"/admin/resources/show?url={RESOURCE}")

    assert page.text.startswith("Notes")
    for words in ("Shared notes", "never heard from", "bob with"):
        assert words in page.text
    assert "Userseng" in (await root.open("/admin/servers/notes/access")).text
    assert "claude mcp add" in (await root.open("/admin/servers/notes/connect")).text
    assert "bob" in (await root.open("/admin/grants?q=notes")).text


async def test_a_users_page_says_what_they_can_reach_and_why(world, root, api):
    await post(api, "resources/set", url=RESOURCE, name="Notes", scope_groups={"notes:write": ["editors"]})
    world.add_resource("https://code.test/mcp", name="Code", groups=["eng"])
    world.add_resource("https://ledger.test/mcp", name="Ledger", groups=["finance"])
    world.add_user("bob", groups=["eng"])

    text = (await root.open("/admin/users/show?name=bob")).text

    assert "Code They are in eng." in text
    assert re.search("cannot reach 1 MCP server Ledger It is only for .*finance", text)
    assert "Notes It is open to every user." in text
    assert "not notes:write, which needs editors" in text


async def test_groups_resources_and_scopes_are_picked_and_an_unlisted_value_is_kept(root, api):
    await post(api, "groups", name="eng")
    rule = await post(api, "rules", pattern="a.test", verdict="allow", groups=["gone"], scopes=["notes:read"])

    form = await open_form(root, "rules/change", id=rule["id"])

    expected = {RESOURCE: False, "notes:read": True, "notes:write": False, "eng": False, "gone": True}
    assert form.checkboxes == expected
    assert "No setting changes" in (await root.submit(form, "rules/change")).text


async def test_a_new_rule_has_no_verdict_until_one_is_chosen(root):
    refused = await do(root, "rules", pattern="a.test")

    assert refused.status == 400
    assert "“Verdict” is needed" in refused.text


@pytest.mark.parametrize(("kind", "command"), [("audit", "audit"), ("attempts", "attempt")])
async def test_events_are_filtered_by_time_everywhere(world, root, api, cli, time, kind, command):
    moments = []
    for name in ("old", "middle", "new"):
        time.advance(2 * DAY)
        await (await world.register()).connect(world.add_user(f"user-{name}"))
        moments.append(format_time(time.time()))
    await api.get("/attempts")

    ranges = [
        ({"since": "1h"}, {"new"}),
        ({"since": " 3D ", "until": "1d"}, {"middle"}),
        ({"until": moments[0][:10]}, {"old"}),
        ({"since": moments[1][:10], "until": format_time(time.time() - 60)}, {"middle"}),
    ]
    for limits, expected in ranges:
        flags = [f"--{name}={value}" for name, value in limits.items()]
        await root.open("/admin")
        shown = [
            (await api.get(f"/{kind}", params=limits)).text,
            (await root.get(f"/admin/{kind}", params=limits)).text,
            cli(command, "list", *flags),
        ]
        for text in shown:
            assert set(re.findall("user-(old|middle|new)", text)) == expected, limits
    assert "is not a time" in (await api.get(f"/{kind}?since=lately")).text
    assert "swap them" in (await api.get(f"/{kind}?since=1h&until=2d")).text
    mistyped = await root.get(f"/admin/{kind}?until=2026")
    assert "is not a time" in mistyped.text
    assert 'name="until" value="2026"' in mistyped.response.text


@pytest.mark.parametrize(
    ("scope_groups", "everywhere", "by_tool"),
    [({}, ["notes:read"], ["notes:write"]), ({"notes:read": ["readers"]}, [], ["notes:read", "notes:write"])],
)
async def test_the_guard_snippet_covers_every_scope_and_says_what_is_not_enforced(
    api, scope_groups, everywhere, by_tool
):
    await post(api, "resources/set", url=RESOURCE, default_scopes=[], scope_groups=scope_groups)

    python, proxy, *_ = (await api.get("/resources/snippets", params={"url": RESOURCE})).json()

    guard = ast.parse(python["text"]).body[-1].value
    options = {keyword.arg: ast.unparse(keyword.value) for keyword in guard.keywords}
    assert options["scopes"] == str(everywhere)
    assert list(ast.literal_eval(options["tools"]).values()) == [[name] for name in by_tool]
    assert "AUTHSRV_RESOURCE_SECRET" in options["secret"]
    assert "=notes:write" in proxy["text"]
    assert f"Not enforced until you put your tools' names in: {', '.join(by_tool)}." in python["where"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("users", {"name": "bob", "groups": ["editros"]}),
        ("users/set", {"name": "alice", "groups": ["editros"]}),
        ("resources", {"url": "https://new.test/mcp", "groups": ["editros"]}),
        ("resources/set", {"url": RESOURCE, "scope_groups": {"notes:write": ["editros"]}}),
        ("rules", {"pattern": "a.test", "verdict": "allow", "groups": ["editros"]}),
        ("policy/set", {"second_factor_groups": ["editros"]}),
        ("providers", {"name": "a", "client_id": "a", "issuer": "https://a.test", "group_map": {"A": ["editros"]}}),
    ],
)
async def test_a_mistyped_group_gets_a_warning_with_the_nearest_name(api, path, fields):
    await post(api, "groups", name="editors")

    notes = (await post(api, path, **fields))["effect"]["notes"]

    assert re.search(r"no group editros.* Did you mean editors\?", " ".join(notes))


async def test_adding_a_group_twice_keeps_its_description_and_removing_it_names_its_uses(root, api):
    await post(api, "groups", name="editors", description="They write")
    await post(api, "resources/set", url=RESOURCE, name="Notes", scope_groups={"notes:write": ["editors"]})

    again = await do(root, "groups", name="Editors")
    removal = await do(root, "groups/remove", confirm=False, at={"name": "editors"})

    assert "existed already" in again.text
    assert "They write" in again.text
    assert "still named by the scope notes:write of Notes" in removal.text


async def test_an_api_key_can_be_changed_and_replaced_and_is_marked_once_expired(world, root, api, time):
    old = (await post(api, "api-keys", name="deploy", expires="1d"))["secrets"]["key"]
    new = (await post(api, "api-keys/rotate", name="deploy"))["secrets"]["key"]

    async def status(key):
        return (await api.get("/users", headers={"authorization": f"Bearer {key}"})).status_code

    assert await status(old) == 401
    assert await status(new) == 200
    assert "expired" not in (await root.open("/admin/api-keys")).text
    time.advance(DAY + 2)
    assert "expired" in (await root.open("/admin/api-keys")).text
    await post(api, "api-keys/set", name="deploy", expires="")
    assert await status(new) == 200


async def test_an_error_in_the_console_links_to_a_page_and_not_to_a_command(root):
    await root.open("/admin")
    page = await root.get("/admin/users/show?name=nobody", headers={"accept": "text/html"})

    assert "the Users page shows them" in page.text
    assert "authsrv " not in page.text
    assert page.attribute("next", "href") == "/admin"


def test_each_page_that_stands_in_for_a_command_names_one_that_exists(cli):
    for entries in navigation.SECTIONS.values():
        for entry in entries:
            assert not entry.command or "Usage" in cli(entry.command, "--help")


async def test_the_timeline_offers_to_add_a_static_clients_redirect_and_to_enable_it(world, root, api, alice):
    wiki = world.add_client()

    async def remedy_page(url):
        reference = (await alice.open(url)).response.headers["authsrv-reference"]
        await root.open("/admin")
        return await root.get((await root.get(f"/admin/search?q={reference}")).location)

    page = await remedy_page(wiki.authorization_url(redirect_uri="https://wiki.test/cb"))
    form = await root.get(next(link for link in links(page) if "clients/change" in link))
    assert f"After: {CALLBACK}, https://wiki.test/cb" in (await root.submit(form, "clients/change")).text

    await post(api, "clients/disable", client_id=wiki.id)
    await root.submit(await remedy_page(wiki.authorization_url(state="2")), "clients/enable")
    assert await alice.approve(wiki.authorization_url(state="3"))


async def test_the_overview_does_not_count_the_refusals_that_a_check_provokes(world, api):
    async def causes_after_a_refusal(path, user_agent):
        await world.http.post(path, data={"token": "x"}, headers={"user-agent": user_agent})
        return (await api.get("/overview")).json()["causes"]

    assert await causes_after_a_refusal("/token", "authsrv-check") == {}
    assert await causes_after_a_refusal("/introspect", "some app") != {}


async def test_ending_a_machines_grant_counts_no_users(world, api):
    machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    await machine.post("/token", grant_type="client_credentials")

    assert (await post(api, "clients/disable", client_id=machine.id))["summary"].endswith("ends 1 grant.")


@pytest.mark.parametrize(("typed", "target"), [("BOB", "bob"), ("team NOTES", RESOURCE), ("Resource.Change", RESOURCE)])
async def test_the_audit_log_is_searched_by_names_as_people_type_them(api, typed, target):
    await post(api, "users", name="bob")
    await post(api, "resources/set", url=RESOURCE, name="Team notes")

    found = (await api.get("/audit", params={"q": typed})).json()["items"]

    assert {entry["target"] for entry in found} == {target}


async def test_a_users_name_finds_all_that_they_did_and_that_was_done_to_them(world, root, api, client):
    await client.connect(root)
    for name in ("one", "two"):
        await do(root, "groups", name=name)
    await post(api, "grants/revoke", user="root")
    await post(api, "users", name="rooted")

    found = (await api.get("/audit", params={"q": "Root"})).json()["items"]
    exported = (await root.get("/admin/audit.csv?q=root")).response.text

    actions = [entry["action"] for entry in found]
    assert actions == ["grant.revoke", "group.put", "group.put", "consent.allow", "user.sign_in", "user.add"]
    assert len(exported.splitlines()) == len(actions) + 1


async def test_a_name_with_a_colon_is_found_as_an_actor(world, api):
    await world.add_user("ops:kim").open("/account")

    found = (await api.get("/audit", params={"actor": "ops:kim"})).json()["items"]

    assert [entry["action"] for entry in found] == ["user.sign_in"]


@pytest.mark.parametrize(
    "search",
    [{"q": "Zoë's Editor"}, {"target": "Zoë's editor"}, {"q": "notes:read", "actor": "alice"}, {"q": "consent.al"}],
)
async def test_whatever_a_column_of_the_audit_log_shows_can_be_searched_for(world, api, alice, search):
    await (await world.register(client_name="Zoë's editor")).connect(alice)

    found = (await api.get("/audit", params=search)).json()["items"]

    assert "consent.allow" in [entry["action"] for entry in found]
    assert "user.sign_in" not in [entry["action"] for entry in found]


@pytest.mark.parametrize("written", ["%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%d %H:%M"])
async def test_a_rows_own_time_finds_it_as_since_and_as_until(api, time, written):
    time.freeze()
    time.advance(120.5 - time.time() % 60)
    await post(api, "groups", name="sought")
    moment = datetime.fromtimestamp(time.time(), UTC).strftime(written)
    time.advance(60 if written.endswith("%M") else 1)
    await post(api, "groups", name="later")

    found = (await api.get("/audit", params={"since": moment, "until": moment})).json()["items"]

    assert [entry["target"] for entry in found] == ["sought"]


async def test_a_clients_verdict_is_given_for_each_resource(world, root, api, cli, alice):
    wiki, vault = "https://wiki.test/mcp", "https://vault.test/mcp"
    for url in (wiki, vault):
        await post(api, "resources", url=url)
    await post(api, "policy/set", default="deny")
    await post(api, "rules", pattern="app.test", verdict="allow", resources=[RESOURCE, wiki])
    await post(api, "rules", pattern="app.test", verdict="deny", resources=[vault])
    client = world.publish()
    await client.connect(alice)
    refused = await alice.open(client.authorization_url(resource=vault, scope=None))
    await api.get("/attempts")

    for path in ("/admin/clients/show?client_id=", "/admin/rules?test="):
        page = await root.open(path + client.id)
        assert re.search(f"allow [^/]* For {RESOURCE}, {wiki} deny [^/]* For {vault}", page.text), page.text
    verdicts = {RESOURCE: "allow", wiki: "allow", vault: "deny"}
    assert cli("policy", "test", client.id, "--json")["by_resource"] == verdicts
    assert (await api.get("/policy/test", params={"client_id": client.id})).json()["by_resource"] == verdicts
    [attempt] = (await api.get("/attempts?outcome=refused")).json()["items"]
    [see_the_rule] = [
        link for link in links(await root.get(f"/admin/attempts/show?id={attempt['id']}")) if "test=" in link
    ]
    explained = (await root.get(see_the_rule)).text
    assert refused.status == 403
    assert re.search(f"deny [^/]* For {vault}", explained)
    assert f"For {RESOURCE}" not in explained


@pytest.mark.parametrize("spelling", ["dryrun", "dry-run", "dryRun", "DRY_RUN"])
async def test_a_misspelt_dry_run_changes_nothing(api, spelling):
    refused = await api.post(f"/groups?{spelling}=true", json={"name": "eng"})

    assert refused.status_code == 400
    assert "write dry_run" in refused.text
    assert (await api.get("/groups")).json()["items"] == []


async def test_a_pasted_page_address_as_a_deny_gets_a_warning_and_a_list_of_hosts_is_refused(api):
    pasted = await post(api, "rules", pattern="https://evil.test/login?x=1", verdict="deny")
    listed = await api.post("/rules", json={"pattern": "a.test, b.test", "verdict": "deny"})

    assert "The pattern `evil.test` covers all" in " ".join(pasted["effect"]["notes"])
    assert "one rule for each" in listed.text


async def test_dropping_a_scope_that_is_still_in_use_names_the_use(api):
    await post(api, "resources/set", url=RESOURCE, scope_groups={"notes:write": ["editors"]})

    refused = await api.post("/resources/set", json={"url": RESOURCE, "scopes": {"notes:read": ""}})

    assert "'notes:write' needs a group, but is not one of" in refused.json()["error_description"]


async def test_a_refusal_at_the_consoles_door_names_the_user(api, alice):
    assert (await alice.open("/admin")).status == 403

    refused = (await api.get("/attempts", params={"q": "not an admin"})).json()["items"]

    assert [attempt["user"] for attempt in refused] == ["alice"]


async def test_a_new_secret_says_what_it_is_for(root):
    assert "For the API key deploy" in (await do(root, "api-keys", name="deploy")).text


async def test_a_form_about_one_client_names_it(world, root):
    client = world.add_client()

    assert f"Wiki {client.id}" in (await root.open(f"/admin/do/clients/rotate-secret?client_id={client.id}")).text
