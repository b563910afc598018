"""The console's forms and previews say what an operator needs, in the console's own words."""

import html
import re

import pytest

from authsrv.server.core.db.models import Client, Provider, Webhook
from tests.support.apps import CALLBACK
from tests.support.console import do, open_form, post
from tests.support.tools import add_rule
from tests.support.world import RESOURCE


def links(page):
    return [attributes["href"] for tag, attributes in page.tags if tag == "a"]


def bold_lines(page):
    return [html.unescape(line) for line in re.findall('class="effect"><strong>(.*?)<', page.response.text)]


@pytest.mark.parametrize(
    ("path", "fields", "model"),
    [
        ("clients", {"name": "Wiki", "redirect_uris": CALLBACK}, Client),
        ("webhooks", {"url": "https://hooks.test/a"}, Webhook),
    ],
)
async def test_adding_the_same_thing_again_asks_first(world, root, path, fields, model):
    assert "Copy this now" in (await do(root, path, confirm=False, **fields)).text

    asked = await do(root, path, confirm=False, **fields)

    assert "already" in asked.text
    assert len(world.rows(model)) == 1
    assert "Copy this now" in (await root.submit(asked, path, step="confirm")).text
    assert len(world.rows(model)) == 2


@pytest.mark.parametrize(
    ("path", "fields", "said"),
    [
        ("tool-rules", {"per_minute": "ten"}, "“Calls a minute, for each user”: write a whole number"),
        ("tool-rules", {}, "needs a verdict (“Verdict”), a limit (“Calls a minute, for each user” or"),
        ("webhooks", {"url": "http://10.0.0.1/a"}, "a private network for it (“It is on a private network”)"),
    ],
)
async def test_an_error_names_the_fields_label(root, path, fields, said):
    page = await do(root, path, **{"url": RESOURCE, "pattern": "*"} | fields)

    assert page.status == 400
    assert said in page.text
    assert not re.search(r"--\w|Per_minute", page.text)


async def test_a_folded_field_that_an_error_names_is_shown(root):
    def is_folded(page):
        return 'id="remember"' in page.response.text.partition("More settings")[2]

    assert is_folded(await open_form(root, "tool-rules"))
    page = await do(root, "tool-rules", url=RESOURCE, pattern="*", verdict="ask", vary="id")

    assert "add “A yes may last”" in page.text
    assert not is_folded(page)


async def test_an_empty_group_offers_to_add_members(root, api):
    await post(api, "groups", name="eng")
    empty = await root.open("/admin/users?group=eng")
    assert "Nobody is in eng yet." in empty.text
    assert "/admin/do/users/add-to-group?group=eng" in links(empty)

    await do(root, "users/add-to-group", at={"group": "eng"}, names=["alice", "root"])

    assert [user["name"] for user in (await api.get("/users?group=eng")).json()["items"]] == ["alice", "root"]


async def test_removing_a_resource_names_what_names_it(world, root):
    world.add_rule("app.test", "deny", resources=[RESOURCE])
    world.add_client(resources=[RESOURCE])
    add_rule(world, "delete_*", "deny")

    preview = await do(root, "resources/remove", confirm=False, at={"url": RESOURCE})

    assert "removes its 1 tool rule: deny delete_*" in preview.text
    assert "still named by the rule deny app.test, the client Wiki" in preview.text


@pytest.mark.parametrize(("path", "fields"), [("users/change", {"role": "user"}), ("users/disable", {})])
async def test_an_admin_who_shuts_themselves_out_is_told_that_it_is_saved(world, root, path, fields):
    world.add_user("other", role="admin")

    page = await do(root, path, at={"name": "root"}, **fields)

    assert (page.status, "Your change is saved" in page.text) == (200, True)


async def test_the_refusals_of_a_check_are_marked_and_kept_apart(world, root):
    for user_agent in ("authsrv-check", "curl"):
        await world.http.post("/token", data={"grant_type": "password"}, headers={"user-agent": user_agent})

    attempts = (await world.api().get("/attempts")).json()["items"]

    assert sorted(attempt["is_check"] for attempt in attempts) == [False, True]
    assert (await root.open("/admin/attempts")).text.count("A check tried this") == 1


@pytest.mark.parametrize("name", ["cn = a", 'a = "b" = c', "a =", '"q"', "cn=a,ou=b"])
async def test_a_group_map_with_an_equals_sign_in_a_name_is_saved_as_it_is(world, root, api, name):
    group_map = {name: ["eng"]}
    await post(api, "providers", name="corp", client_id="id", issuer="https://idp.test", group_map=group_map)

    await do(root, "providers/change", at={"name": "corp"}, label="Edited")

    assert [(provider.label, provider.group_map) for provider in world.rows(Provider)] == [("Edited", group_map)]


async def test_a_line_that_can_be_split_in_two_ways_is_refused(root):
    page = await do(root, "providers", name="corp", client_id="id", issuer="https://idp.test", group_map="a = b = c")

    assert "put the name in quotes" in page.text


async def test_a_preview_leads_with_the_number_that_matters(root, learned, token):
    await learned.runs(token, "delete_note")
    await learned.settle()

    preview = await do(root, "tool-rules", confirm=False, url=RESOURCE, pattern="delete_note", verdict="deny")
    removal = await do(root, "users/remove", confirm=False, at={"name": "alice"})

    assert bold_lines(preview) == [f"At {RESOURCE}, this would have refused 1 call by 1 user in the last 7 days."]
    assert "ends 1 grant of 1 user" in bold_lines(removal)[0]


async def timeline_of(root, reference):
    await root.open("/admin")
    return await root.get(f"/admin/attempts/show?id={reference}")


async def test_scopes_that_a_rule_withholds_lead_to_that_rule(world, root, api, alice):
    rule = await post(api, "rules", pattern="app.test", verdict="allow", scopes=["wiki:read"])
    refused = await alice.open(world.publish().authorization_url(scope="notes:write"))

    page = await timeline_of(root, refused.response.headers["authsrv-reference"])

    assert "the rule allow app.test gives at most wiki:read" in page.text
    assert f"/admin/do/rules/change?id={rule['id']}" in links(page)
    assert "See what they can reach" not in page.text


async def test_a_resource_that_a_client_may_not_use_gives_the_app_a_reference_and_the_admin_a_button(
    world, root, alice
):
    world.add_resource("https://other.test/mcp")
    client = world.add_client(resources=["https://other.test/mcp"])
    returned = (await alice.open(client.authorization_url())).returned

    page = await timeline_of(root, returned["error_description"].rpartition("Reference: ")[2])
    form = await root.get(next(link for link in links(page) if "clients/change" in link))
    await root.submit(await root.submit(form, "clients/change"), "clients/change", step="confirm")

    assert await client.connect(alice)
