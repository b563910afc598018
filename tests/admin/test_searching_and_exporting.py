"""What people really type into a search, and taking its result away as CSV."""

import unicodedata

import pytest

from authsrv.server.web.admin import exports
from tests.support.approvals import Agent
from tests.support.console import post, read_csv
from tests.support.tools import add_rule

pytestmark = pytest.mark.sql


async def found(api, kind, **search):
    response = await api.get(f"/{kind}", params=search)
    assert response.status_code == 200, response.text
    return response.json()["items"]


@pytest.mark.parametrize("name", ["Émile Zola", "Иван", "Οδυσσευς", "a[1]?+.b"])
async def test_a_name_in_any_script_is_found_in_any_case(world, api, name):
    await post(api, "users", name="u1", display_name=name)
    await post(api, "groups", name="g1", description=name)
    await post(api, "resources", url="https://r1.test/mcp", name=name)
    await post(api, "clients", name=name, redirect_uris=["https://app.test/cb"])

    for typed in (name, name.lower(), name.upper(), unicodedata.normalize("NFD", name)):
        for kind in ("users", "groups", "resources", "clients"):
            assert len(await found(api, kind, q=typed)) == 1, (kind, typed)
        assert await found(api, "audit", q=typed), typed
    assert await found(api, "users", q=name[::-1]) == []


async def test_a_reference_is_found_with_whatever_stood_around_it(world, api, root, alice, client, learned, token):
    refused = await alice.open(client.authorization_url(redirect_uri="https://wrong.test/cb"))
    add_rule(world, "delete_note", "deny")
    await learned.settle()
    of_call = (await learned.refusal(token, "delete_note"))[-10:]
    await learned.settle()
    await root.open("/admin")

    for kind, reference in (("attempts", refused.response.headers["authsrv-reference"]), ("calls", of_call)):
        for typed in (f"({reference})", f"[{reference}]", f'"{reference}".', f"Reference:{reference.upper()}"):
            assert len(await found(api, kind, q=typed)) == 1, typed
            assert f"/admin/{kind}" in (await root.get("/admin/search", params={"q": typed})).location


async def test_a_glob_finds_tools_and_their_calls(api, learned, token):
    for name in ("get_a", "get_b", "getaway", "forget_it"):
        await learned.runs(token, name)
    await learned.settle()

    for search in ({"tool": "get_*"}, {"q": "get_*"}, {"tool": "get_*", "user": "alice"}):
        assert {call["tool"] for call in await found(api, "calls", **search)} == {"get_a", "get_b"}
    assert [tool["name"] for tool in await found(api, "tools", q="read_*")] == ["read_note"]


async def test_times_are_taken_as_the_page_shows_them(api, time):
    time.advance(86400 - time.time() % 86400 + 600)
    await post(api, "groups", name="eng")
    [entry] = await found(api, "audit", since="today")
    shown = entry["at"].replace("T", " ").replace("Z", " UTC")

    for search in ({"since": shown}, {"since": "5 minutes ago", "until": "Now"}, {"since": " Today", "until": shown}):
        assert await found(api, "audit", **search) == [entry], search
    assert entry not in await found(api, "audit", since="yesterday", until="yesterday")
    await post(api, "rules", pattern="a.test", verdict="deny", expires="2099-01-01 12:00:00 UTC")


async def test_the_export_has_every_page_of_the_search_and_a_viewer_gets_no_arguments(
    world, root, learned, token, monkeypatch
):
    monkeypatch.setattr(exports, "MAX_PAGE", 2)
    add_rule(world, "*", record=["id"])
    await learned.settle()
    for name in ("=1+1", "read_note", "read_note", "read_note"):
        await Agent(learned, token).send(name, {"id": "é"})
    await learned.settle()
    viewer = world.add_user("vera", role="viewer")
    await viewer.open("/admin")
    assert "/admin/calls.csv?tool=read_note" in (await root.open("/admin/calls?tool=read_note")).response.text

    rows = read_csv(await root.http.get("/admin/calls.csv"))

    assert [row["tool"] for row in rows] == ["read_note"] * 3 + ["'=1+1"]
    assert rows[0]["arguments"] == '{"id":"é"}'
    assert len(read_csv(await root.http.get("/admin/calls.csv?tool=read_note"))) == 3
    assert {row["arguments"] for row in read_csv(await viewer.http.get("/admin/calls.csv"))} == {""}
    assert {row["arguments"] for row in read_csv(await world.api("viewer").get("/calls.csv"))} == {""}


@pytest.mark.parametrize("name", ["audit", "calls"])
async def test_an_export_takes_yesterday_and_explains_what_it_cannot_read(root, name):
    await root.open("/admin")

    assert (await root.get(f"/admin/{name}.csv?since=yesterday")).status == 200
    refused = await root.get(f"/admin/{name}.csv?since=lately")
    assert (refused.status, "'lately' is not a time" in refused.text) == (400, True)


@pytest.mark.sql
@pytest.mark.parametrize("name", ["Jose\u0301", "\u095bara", "\ufa19\u7530"])
async def test_a_name_that_is_not_normalized_finds_itself(world, api, name):
    world.add_user("zed", display_name=name)

    assert [user["name"] for user in (await api.get("/users", params={"q": name})).json()["items"]] == ["zed"]
