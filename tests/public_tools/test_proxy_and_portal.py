"""Public tools of a served server, and what the portal makes of them."""

import pytest

from authsrv.guard.call import anonymous_sessions
from authsrv.protocol.errors import InputError
from authsrv.proxy.app import Proxy
from authsrv.proxy.plan import ProxySettings
from tests.portal.conftest import (  # noqa: F401
    ERAS,
    Member,
    PortalSession,
    new_listener,
    serve_on,
    start_site,
    url_of,
)
from tests.public_tools.test_chatgpt import CHATGPT
from tests.support.apps import App
from tests.support.guarded import call
from tests.support.stdio import scripted
from tests.support.world import ISSUER, RESOURCE

URL = {"url": "http://127.0.0.1:1/mcp"}


@pytest.mark.parametrize(
    ("entry", "settings", "message"),
    [
        ({"command": "true", "unconfined": True}, {}, "need a command that is shared"),
        (URL | {"secret_env": "SECRET", "connection": "github"}, {}, "needs each user's own connection"),
        (URL | {"secret_env": "SECRET", "tool_connections": {"search": "jira"}}, {}, "search cannot be public"),
        (URL, {"workers": 2}, "need the resource's secret"),
    ],
)
def test_a_public_tool_that_could_not_work_is_refused_at_the_start(monkeypatch, entry, settings, message):
    monkeypatch.setenv("SECRET", "authsrv_rs_test")
    with pytest.raises(InputError, match=message):
        Proxy([{"issuer": ISSUER, "resource": RESOURCE, "public_tools": ["search"]} | entry], ProxySettings(**settings))


@pytest.fixture
async def site(start_site, world):  # noqa: F811
    wiki = Member("wiki")
    listener = new_listener(world.stack)
    serve_on(world.stack, listener, wiki)
    of_wiki = {"url": url_of(listener), "public_tools": ["read_note"], "tools": {"delete_note": ["wiki:write"]}}
    of_command = {"command": scripted(), "shared": True, "public_tools": ["describe"]}
    started = await start_site({"wiki": of_wiki | {"scopes": ["wiki:read"]}, "command": of_command})
    started.wiki = wiki
    return started


def stranger_at(site, name, era="2025-11-25", **headers):
    return PortalSession(site.socket_http, url_of(site.listener, f"/{name}/mcp"), headers, era)


async def test_an_upstream_is_told_of_no_caller_whatever_a_stranger_sends(site):
    session = stranger_at(site, "wiki", **{"x-authsrv-subject": "alice"})
    await session.open()

    assert await session.says("read_note") == "wiki ran read_note"
    [headers] = site.wiki.headers_of("tools/call")
    assert [name for name in headers if name.startswith("x-authsrv")] == []


@pytest.mark.parametrize("era", ERAS)
async def test_strangers_use_the_shared_process_in_sessions_of_their_own(site, era):
    first, second = stranger_at(site, "command", era), stranger_at(site, "command", era)
    for session in (first, second):
        await session.open()

    assert await first.pid() == await second.pid()
    assert (first.headers != second.headers) == (era == "2025-11-25")
    assert (await first.send("tools/call", name="hold", arguments={})).status_code == 401


async def test_a_commands_sessions_hold_nothing_and_so_are_not_limited(site, monkeypatch):
    monkeypatch.setattr(anonymous_sessions, "MAX_UNCLAIMED", 2)

    opened = [await stranger_at(site, "command", "2025-11-25").open() for _ in range(5)]

    assert [response.status_code for response in opened] == [200] * 5


async def test_the_portal_has_no_public_tools_and_gives_chatgpt_its_usual_link(site, world):
    for name in ("wiki_read_note", "read_note"):
        assert (await stranger_at(site, "all").post(call(name))).status_code == 401
    world.publish(CHATGPT)
    session = await site.open(await site.connect(app=App(world.http, world.issuer, site.portal_url, CHATGPT)))

    assert "securitySchemes" not in str(await session.result("tools/list"))
    refusal = await session.result("tools/call", name="wiki_delete_note", arguments={})
    assert "/account/servers" in refusal["content"][0]["text"]
    assert "www_authenticate" not in str(refusal)
