"""When there is a portal, what its consent page offers, and what the user can change at /account."""

import re

import pytest

from authsrv.server.core.db.models import Grant
from tests.portal.conftest import next_of, until_listed, url_of
from tests.support import agents
from tests.support.apps import App, claims_of, refusal
from tests.support.console import post
from tests.support.factors import Phone, SoftwarePasskey
from tests.support.guarded import PING, bearer
from tests.support.stdio import eventually
from tests.support.tools import tool
from tests.support.world import RESOURCE, SCOPES

pytestmark = pytest.mark.sql
OF_CRM = ["crm_read_note", "crm_delete_note"]
OF_WIKI = ["wiki_read_note", "wiki_delete_note"]


async def consent_page(site, person=None, **changes):
    site.app = await site.new_app()
    return await (person or site.user).open(site.app.authorization_url(**changes))


async def settings_page(site):
    return await site.user.get(f"/account/servers?client={site.app.id}")


async def save(site, page=None, **ticks):
    answer = await site.user.submit(page or await settings_page(site), "/account/servers", **ticks)
    await site.wait_two_seconds()
    return answer


async def test_it_appears_with_the_second_member_and_stays_while_it_has_grants(site, wiki):
    assert (await site.http.post("/all/mcp")).status_code == 404

    await site.add_member("crm")
    metadata = (await site.http.get("/.well-known/oauth-protected-resource/all/mcp")).json()
    session = await site.open()
    await site.do("resources/remove", url="crm")

    assert metadata["resource"] == site.portal_url
    assert await session.tools() == OF_WIKI


async def test_a_server_that_is_already_at_its_path_keeps_it(world, site):
    world.add_resource(site.portal_url, short_name="older")
    await site.add_member("wiki")
    await site.add_member("crm")

    page = await consent_page(site)

    assert page.has_form("/consent")
    assert "wiki" not in page.checkboxes


@pytest.mark.usefixtures("wiki", "crm")
class TestWithTwoMembers:
    async def test_it_has_no_settings_and_no_server_can_take_its_url(self, site):
        for path, fields in (("resources", {}), ("resources/set", {"admins_only": True}), ("resources/remove", {})):
            response = await site.api.post(f"/{path}", json={"url": site.portal_url} | fields)
            assert "is the portal" in response.text
        assert site.portal_url not in (await site.api.get("/resources")).text

    async def test_consent_lists_what_this_user_and_client_may_use(self, site):
        await site.add_member("payroll", everyone=False, groups=["finance"])
        await site.add_member("secret")
        await site.once_learned("wiki")
        await post(site.api, "tool-rules", url="wiki", pattern="delete_*", verdict="deny")
        await post(site.api, "rules", pattern="loopback", verdict="deny", resources=["secret"])

        page = await consent_page(site)

        assert page.checkboxes == {"crm": True, "wiki": True, "read_only": False}
        assert re.search("Wiki 1 tool ?The team's pages", page.text)

    async def test_only_what_is_ticked_and_allowed_can_be_used(self, site, crm):
        payroll = await site.add_member("payroll", everyone=False, groups=["finance"])

        session = await site.open(await site.connect(server=["wiki", "payroll"]))

        assert await session.tools() == OF_WIKI
        for name in ("crm", "payroll", "nothing"):
            assert f"has the tool {name}_read_note" in await session.says(f"{name}_read_note")
        assert not crm.got("tools/call")
        assert not payroll.got("tools/call")

    async def test_ticking_nothing_is_asked_about_again(self, site):
        page = await site.user.decide(await consent_page(site), server=[])

        assert page.status == 400
        assert "Tick at least one MCP server" in page.text

    async def test_a_user_with_no_member_is_told_so(self, site):
        for name, group in (("wiki", "eng"), ("crm", "sales")):
            await site.change(name, groups=[group])

        page = await consent_page(site)

        assert page.returned["error"] == "access_denied"

    async def test_its_token_opens_no_members_url_and_no_members_token_opens_it(self, site):
        of_portal = await site.connect()
        of_member = await site.token("wiki")

        assert (await site.call("wiki", of_portal)).status_code == 401
        assert (await site.call("all", of_member, "wiki_read_note")).status_code == 401
        refreshed = await site.app.refresh(site.tokens, resource=f"{site.world.issuer}/wiki/mcp")
        assert refusal(refreshed) == (400, "invalid_target")

    async def test_no_machine_gets_a_token_for_it(self, world, site):
        machine = world.add_client(grants=["client_credentials"], resources=["wiki"])

        response = await machine.post("/token", grant_type="client_credentials", resource=site.portal_url)

        assert refusal(response) == (400, "invalid_target")

    async def test_a_device_can_connect(self, world, site):
        device = App(world.http, world.issuer, site.portal_url, world.add_client(public=True, grants=["device"]).id)
        started = (await agents.start_device(device)).json()
        await site.user.decide(await agents.type_code(site.user, started["user_code"]), server=["crm"])

        session = await site.open((await agents.poll(device, started)).json()["access_token"])

        assert await session.tools() == OF_CRM

    async def test_only_tools_that_read_holds_for_all_and_for_earlier_sign_ins(self, site, wiki):
        earlier = await site.open()
        await earlier.tools()
        await site.once_learned("wiki")
        earlier_tokens = site.tokens

        session = await site.open(await site.connect(app=site.app, read_only="read_only"))
        await site.wait_two_seconds()
        renewed = await site.open((await site.app.refresh(earlier_tokens)).json()["access_token"])

        for one in (session, renewed):
            assert await one.tools() == ["crm_read_note", "wiki_read_note"]
            assert "ran" not in await one.says("wiki_delete_note")
        assert not wiki.got("tools/call")
        await site.add_member("later")
        await site.once_learned("later")
        await save(site, server=["later"])
        assert await session.tools() == ["later_read_note"]

    async def test_a_second_factor_holds_up_only_its_own_member(self, site, wiki):
        await site.change("wiki", second_factor=True)

        page = await consent_page(site)
        session = await site.open(await site.connect(server=["crm", "wiki"]))

        assert "It needs a passkey or a second factor" in page.text
        assert await session.tools() == OF_CRM
        await save(site, server=["crm", "wiki"])
        assert await session.tools() == OF_CRM

        await Phone.enrol(site.user)
        assert await (await site.open()).tools() == OF_CRM + OF_WIKI

    async def test_a_review_holds_up_only_its_own_member_which_then_appears(self, site):
        await site.change("wiki", default_verdict="review")

        page = await consent_page(site)
        session = await site.open()

        assert "An admin must review this app first" in page.text
        assert await session.tools() == OF_CRM
        assert "An admin must first approve" in await session.says("wiki_read_note")
        [review] = (await site.api.get("/reviews")).json()["items"]
        await site.do("reviews/approve", client_id=review["client_id"], version=review["version"])
        assert await session.tools() == OF_CRM + OF_WIKI

    async def test_a_later_member_is_added_only_by_the_user_who_need_not_connect_again(self, site):
        session = await site.open()
        await site.add_member("later")
        await site.wait_two_seconds()
        assert await session.tools() == OF_CRM + OF_WIKI

        async with session.listen() as next_message:
            await save(site, server=["later", "wiki"])
            await next_of(next_message, "notifications/tools/list_changed")

        assert await session.tools() == ["later_read_note", "later_delete_note", *OF_WIKI]

    async def test_an_old_page_changes_only_the_members_that_it_showed(self, site):
        session = await site.open()
        old_page = await settings_page(site)
        await site.add_member("later")
        await save(site, server=["crm", "wiki", "later"])

        await save(site, old_page, server=["wiki"])

        assert await session.tools() == ["later_read_note", "later_delete_note", *OF_WIKI]

    async def test_an_old_page_gives_back_nothing_that_was_unticked_since(self, site):
        session = await site.open()
        old_page = await settings_page(site)
        await save(site, server=["crm"])

        await save(site, old_page, server=["wiki"])

        assert await session.tools() == []

    async def test_a_page_means_the_servers_that_it_showed_whatever_their_names_are_now(self, site):
        page = await consent_page(site)
        await site.change("wiki", short_name="docs")
        payroll = await site.add_member("payroll")
        await site.change("payroll", short_name="wiki")

        answer = await site.user.decide(page, server=["wiki"])
        session = await site.open((await site.app.redeem(answer.returned["code"])).json()["access_token"])

        assert await session.tools() == ["docs_read_note", "docs_delete_note"]
        assert not payroll.got("tools/call")

    async def test_saving_changes_each_sign_in_only_by_what_the_user_changed(self, site):
        first = await site.open(await site.connect(server=["wiki"]))
        second = await site.open(await site.connect(app=site.app, server=["crm"]))

        await save(site)

        assert (await first.tools(), await second.tools()) == (OF_WIKI, OF_CRM)

    async def test_a_browser_without_a_second_factor_can_untick_a_member_that_needs_one_but_not_add_it(self, site):
        await site.change("wiki", second_factor=True)
        weak = site.world.person("uma")
        await weak.open("/account")
        passkey = SoftwarePasskey()
        await passkey.register(site.user)
        site.user = site.world.person("uma")
        await passkey.sign_in(site.user)
        strong_session = await site.open()
        site.user = weak
        await weak.open("/account")
        await site.connect(app=site.app)

        await save(site, server=["crm"])
        assert await strong_session.tools() == OF_CRM

        assert "needs a passkey or a second factor" in (await save(site, server=["crm", "wiki"])).text
        assert await strong_session.tools() == OF_CRM

    async def test_an_approved_member_can_be_revoked_before_the_client_has_used_it(self, site):
        await site.change("wiki", default_verdict="review")
        session = await site.open()
        [review] = (await site.api.get("/reviews")).json()["items"]
        await site.do("reviews/approve", client_id=review["client_id"], version=review["version"])

        await site.do("grants/revoke", resource="wiki", user="uma")

        assert await session.tools() == OF_CRM

    async def test_a_review_that_has_expired_is_asked_for_again(self, site, time):
        await site.change("wiki", default_verdict="review")
        await site.connect()
        time.advance(15 * 86400)
        assert (await site.api.get("/reviews")).json()["items"] == []

        await site.open((await site.app.refresh(site.tokens)).json()["access_token"])

        assert len((await site.api.get("/reviews")).json()["items"]) == 1

    async def test_only_tools_that_read_at_a_members_own_url_outlasts_unticking_it(self, site):
        session = await site.open()
        await site.once_learned("wiki")
        await site.user.approve(site.app.authorization_url(resource=f"{site.world.issuer}/wiki/mcp"), read_only="on")

        await save(site, server=["crm"])
        await save(site, server=["crm", "wiki"])

        assert await session.tools() == [*OF_CRM, "wiki_read_note"]
        assert (await site.user.open(site.app.authorization_url())).checkboxes["read_only"]

    async def test_nobody_else_can_see_or_change_a_users_members(self, world, site):
        session = await site.open(await site.connect(server=["wiki"]))
        [grant_id] = [grant.id for grant in world.rows(Grant) if grant.parent_id is None]
        vic = world.add_user("vic")
        await site.connect(vic, site.app)
        own_page = await vic.get(f"/account/servers?client={site.app.id}")

        assert (await vic.get(f"/account/servers?grant={grant_id}")).status == 404
        assert (await vic.submit(own_page, "/account/servers", grant=grant_id)).status == 404
        await site.wait_two_seconds()
        assert await session.tools() == OF_WIKI

    async def test_the_account_shows_the_app_once_and_revoking_it_ends_every_member(self, world, site):
        session = await site.open()
        await session.tools()

        page = await site.user.get("/account")
        await site.user.submit(page, "/revoke")
        await site.wait_two_seconds()

        assert "crm, Wiki" in page.text
        assert sum(target.endswith("/revoke") for target, _ in page.forms) == 1
        assert (await session.send("tools/list")).status_code == 401
        assert all(grant.revoked_at for grant in world.rows(Grant))

    async def test_the_servers_page_leads_with_it(self, site):
        page = await site.user.open("/servers")

        assert re.findall(r"https://auth.test/\w+/mcp", page.text)[0] == site.portal_url

    async def test_members_last_as_long_as_the_client_goes_on_refreshing(self, site, time):
        await site.connect()
        tokens = site.tokens
        for _ in range(3):
            time.advance(20 * 86400)
            tokens = (await site.app.refresh(tokens)).json()

        assert await (await site.open(tokens["access_token"])).tools() == OF_CRM + OF_WIKI

    async def test_a_call_is_logged_under_its_member_with_the_tools_own_name(self, site):
        await (await site.open()).says("wiki_read_note")

        async def logged():
            return (await site.api.get("/calls", params={"resource": "wiki"})).json()["items"]

        [call] = await eventually(logged)
        assert (call["user"], call["tool"], call["client_id"]) == ("uma", "read_note", site.app.id)

    async def test_a_member_that_needs_dpop_is_reached_only_with_a_bound_token(self, world, site, wiki):
        await site.change("wiki", require_dpop=True)
        unbound = await site.open()
        assert "bound by DPoP" in await unbound.says("wiki_read_note")

        key = agents.new_key()
        call = PING | {"method": "tools/call", "params": {"name": "wiki_read_note"}}
        late = await site.app.refresh(site.tokens, headers=agents.proof(key, f"{world.issuer}/token"))
        late_token = late.json()["access_token"]
        headers = {"authorization": f"DPoP {late_token}"} | agents.proof(key, site.portal_url, token=late_token)
        assert "bound by DPoP" in (await site.http.post("/all/mcp", json=call, headers=headers)).text

        code = await site.user.approve(site.app.authorization_url(state="bound"))
        reply = await site.app.redeem(code, headers=agents.proof(key, f"{world.issuer}/token"))
        token = reply.json()["access_token"]
        headers = {"authorization": f"DPoP {token}"} | agents.proof(key, site.portal_url, token=token)

        assert (await site.http.post("/all/mcp", json=call, headers=bearer(token))).status_code == 401
        assert "wiki ran" in (await site.http.post("/all/mcp", json=call, headers=headers)).text
        assert len(wiki.got("tools/call")) == 1


async def test_a_server_with_its_own_guard_is_a_member_only_when_asked_and_gets_a_token_of_its_own(site, wiki, crm):
    pad = await site.add_guarded("pad", SCOPES)
    session = await site.open()

    assert await session.says("pad_read_note") == "pad ran read_note"
    claims = claims_of(pad.headers_of("tools/call")[0]["authorization"].split()[1])
    assert (claims["aud"], claims["scope"], claims["client_id"]) == (pad.url, "notes:read", site.app.id)

    await site.do("resources/set", url=pad.url, portal=False)
    assert await session.tools() == OF_CRM + OF_WIKI
    await site.do("resources/set", url=pad.url, portal=True)
    assert await session.tools() == OF_CRM + OF_WIKI


async def test_a_call_that_lacks_a_scope_gets_a_link_at_which_the_user_gives_it(site, wiki):
    pad = await site.add_guarded("pad", SCOPES, guard={"tools": {"delete_note": ["notes:write"]}})
    session = await site.open()

    refused = await session.result("tools/call", name="pad_delete_note")
    link = re.search(r"https://\S+", refused["content"][0]["text"])[0]
    page = await site.user.get(link)
    await site.wait_two_seconds()

    assert refused["isError"]
    assert "not given the app: notes:read notes:write" in await session.says("pad_delete_note")
    assert not pad.got("tools/call")
    await save(site, page)
    assert await session.says("pad_delete_note") == "pad ran delete_note"


async def test_a_scope_that_the_admin_withholds_cannot_be_ticked(site, wiki):
    guard = {"tools": {"delete_note": ["notes:write"]}}
    pad = await site.add_guarded("pad", SCOPES, guard, scope_groups={"notes:write": ["editors"]})
    both = ["pad notes:read", "pad notes:write"]
    session = await site.open(await site.connect(server_scope=both))

    await save(site, server_scope=both)

    assert "needs a permission" in await session.says("pad_delete_note")
    assert not pad.got("tools/call")


async def test_a_private_address_needs_its_switch_before_the_portal_calls_it(site):
    response = await site.api.post("/resources", json={"url": url_of(site.listener), "portal": True})

    assert response.status_code == 400
    assert "allow-private" in response.text or "allow_private" in response.text


async def test_consent_warns_when_the_tools_are_more_than_some_clients_take(site, wiki):
    many = await site.add_member("many")
    many.tools = [tool(f"tool_{number}") for number in range(130)]
    await until_listed(await site.open(), [f"many_tool_{number}" for number in range(130)] + OF_WIKI)

    async def warns():
        return "take at most 128" in (await consent_page(site)).text

    await eventually(warns)


async def test_a_server_that_is_not_served_is_no_member_unasked(site, wiki, crm):
    assert RESOURCE not in (await consent_page(site)).text
    assert "notes" not in (await consent_page(site)).checkboxes
