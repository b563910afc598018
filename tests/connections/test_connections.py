import asyncio
import json
import threading
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from sqlalchemy import delete
from sqlalchemy.exc import OperationalError

from authsrv.guard import Guard, connections
from authsrv.guard.testing import FakeIssuer
from authsrv.outbound import fetch
from authsrv.protocol.errors import InputError
from authsrv.proxy.app import Proxy
from authsrv.server.access import revocation
from authsrv.server.connections import granted_scopes, vault
from authsrv.server.connections.leases import REFRESHING
from authsrv.server.connections.presets import PRESETS
from authsrv.server.core.db import state
from authsrv.server.core.db.models import AuditEntry, Connection, ConnectionLink
from authsrv.server.jobs import schedule
from authsrv.server.manage.people import users
from authsrv.server.manage.servers import services
from authsrv.server.manage.system import configuration
from tests.support import agents
from tests.support.guarded import bearer, call, rpc
from tests.support.processes import web_host
from tests.support.services import OPENS_LINKS, Service, link_id, submit_link, tool
from tests.support.stdio import eventually
from tests.support.upstream import CLIENT_ID, SECRET, put, stranger
from tests.support.world import ISSUER, RESOURCE

KEY = "sk-0123456789abcdef"
# The headers of a tools/call under the 2026-07-28 revision of MCP.
HEADERS_2026 = {"mcp_protocol_version": "2026-07-28", "mcp_method": "tools/call", "mcp_name": "t"}


@pytest.fixture
def alice(world):
    return stranger(world, "alice")


@pytest.fixture
async def token(client, alice):
    return (await client.connect(alice))["access_token"]


@pytest.fixture
def crm(world):
    service = Service(world.stack)
    service.wanted = services.NewService("crm", [RESOURCE], scopes=["read"], **service.options)
    put(world, services, service.wanted)
    put(world, services, services.NewService("weather", [RESOURCE], api_key=True, instructions="See <b>Settings</b>."))
    return service


@pytest.fixture
def ask(world, token, crm):
    """Post to /connections as a guard would. The result has a `credential`, or the `url` of a connection link."""

    async def post(service="crm", secret=None, **form):
        form = {"service": service, "token": token} | form
        answer = await world.http.post("/connections", data=form, headers=bearer(secret or world.resource_secret))
        return answer.json() | {"status": answer.status_code}

    return post


@pytest.fixture
async def connected(ask, crm, alice):
    assert "Crm is connected" in (await crm.connect(alice, (await ask())["url"])).text


@pytest.fixture
def guard(world, guarded):
    return guarded(tool, secret=world.resource_secret)


async def paste(person, url, key=KEY, **fields):
    return await submit_link(person, url, api_key=key, **fields)


def call_2026(capabilities=OPENS_LINKS, answer=None, **arguments):
    """Return a tools/call that needs the weather service. `answer` is the user's response to the elicitation."""
    message = call("t", service="weather", **arguments)
    message["params"]["_meta"] = {"io.modelcontextprotocol/clientCapabilities": capabilities}
    if answer:
        message["params"]["inputResponses"] = {"authsrv_connection_weather": {"action": answer}}
    return message


async def test_a_link_works_once_and_says_who_asks(ask, alice, world):
    url = (await ask("weather"))["url"]
    assert (await ask("Weather "))["url"] == url
    assert (await stranger(world).get(url)).has_form("/sign-in")
    page = await alice.open(url)
    assert all(words in page.text for words in (RESOURCE, "Connect Weather", "See <b>Settings</b>."))
    assert "one line of plain ASCII" in (await paste(alice, url, "a\nb")).text

    assert "Weather is connected" in (await paste(alice, url, f" {KEY}\r\n")).text
    assert (await alice.submit(page, link_id(url), api_key="other")).status == 400
    assert (await ask("weather"))["credential"] == (await ask("weather"))["credential"] == KEY
    released = [entry for entry in world.rows(AuditEntry) if entry.action == "connection.release"]
    assert [(entry.actor, entry.details["user"]) for entry in released] == [(f"resource:{RESOURCE}", "alice")]


async def test_a_link_opens_with_the_punctuation_that_a_chat_left_on_it(ask, alice):
    url = (await ask("weather"))["url"]

    page = await alice.get(f"{url}).")
    assert page.status == 200
    assert page.form(link_id(url))


async def test_a_link_expires(ask, alice, time):
    url = (await ask("weather"))["url"]
    time.advance(901)
    assert "has expired" in (await alice.open(url)).text


async def test_someone_elses_link_is_refused(ask, world, crm, alice):
    bob = world.add_user("bob")
    url = (await ask("weather"))["url"]
    page = await bob.open(url)
    assert page.status == 403
    assert "alice" not in page.text

    account = await bob.open("/account")
    form = {"csrf": account.form("/password")[1]["csrf"], "api_key": KEY}
    assert (await bob.http.post(url, data=form)).status_code == 403
    assert world.rows(Connection) == []
    assert "another user's connection link" in [step["reason"] for step in await world.steps()]
    assert "Weather is connected" in (await paste(alice, url)).text


async def test_the_callback_is_bound_to_the_browser_and_its_user(ask, world, crm, alice):
    url = (await ask())["url"]
    bob = world.add_user("bob")
    other_browser = stranger(world, "alice")
    callback = crm.approve((await submit_link(alice, url)).location)
    for person in (bob, other_browser):
        await person.open("/account")
        assert (await person.get(callback)).status == 400
    assert (await alice.get(callback.replace("/crm/", "/weather/"))).status == 400

    await alice.submit(await alice.get("/account"), "/sign-out")
    alice.name = "bob"
    await alice.open("/account")
    assert (await alice.get(callback)).status == 403
    assert world.rows(Connection) == []
    assert crm.token_requests == []


@pytest.mark.parametrize(("change", "status"), [("&iss=https://evil.test", 502), ("x&error=access_denied", 400)])
async def test_a_wrong_callback_stores_nothing(ask, world, crm, alice, change, status):
    url = (await ask())["url"]
    callback = crm.approve((await submit_link(alice, url)).location)
    assert (await alice.get(callback + change)).status == status
    assert world.rows(Connection) == []


async def test_a_release_needs_the_resource_its_token_and_the_users_approval(connected, ask, world, client, alice, crm):
    front_secret = world.add_resource(agents.FRONT)
    issued = await client.connect(alice, resource=agents.FRONT)
    front_token = issued["access_token"]
    machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    machine_token = (await machine.post("/token", grant_type="client_credentials")).json()["access_token"]
    assert (await ask())["credential"] == crm.issued[0]["access_token"]
    assert (await ask(secret="authsrv_rs_wrong"))["status"] == 401
    assert "may not use a service named crm" in (await ask(secret=front_secret, token=front_token))["error_description"]

    put(world, services, replace(crm.wanted, resources=[RESOURCE, agents.FRONT]))
    for refused in (
        ask(secret=front_secret),
        ask(token=front_token),
        ask(token="junk"),
        ask(token=machine_token),
        ask(secret=front_secret, token=issued["refresh_token"]),
    ):
        assert (await refused)["status"] == 403
    url = (await ask(secret=front_secret, token=front_token))["url"]
    page = await alice.open(url)
    assert RESOURCE in page.text.partition("Also used by")[2]
    await alice.submit(page, link_id(url))
    assert (await ask(secret=front_secret, token=front_token))["credential"] == crm.issued[0]["access_token"]


@pytest.mark.parametrize("how", ["disabled", "revoked", "expired"])
async def test_releases_stop_with_the_token(connected, ask, world, client, token, time, how):
    if how == "disabled":
        world.manage(users.disable, "alice")
    elif how == "revoked":
        await client.post("/revoke", token=token)
    else:
        time.advance(901)
    assert (await ask())["status"] == 403


async def test_a_credential_cannot_be_moved_to_another_user(connected, ask, world, client):
    bob = world.add_user("bob")
    bobs_token = (await client.connect(bob))["access_token"]
    await paste(bob, (await ask("weather", token=bobs_token))["url"])
    with world.instance.database.transaction() as db:
        first, second = db.query(Connection).order_by(Connection.created_at)
        second.credential_encrypted = first.credential_encrypted
    assert "credential" not in await ask("weather", token=bobs_token)


async def test_more_scopes_start_a_new_elicitation_and_keep_the_old_ones(connected, ask, crm, alice):
    await crm.connect(alice, (await ask(scope="write"))["url"])
    await crm.connect(alice, (await ask(scope="admin"))["url"])
    assert crm.last_authorization["scope"] == "read write admin"
    assert (await ask(scope="write read"))["credential"] == crm.issued[-1]["access_token"]


@pytest.fixture
async def short_lived(ask, crm, alice):
    crm.expires_in = 400
    await crm.connect(alice, (await ask())["url"])


@pytest.mark.sql
async def test_a_token_is_refreshed_once_before_it_expires(short_lived, ask, crm, time):
    time.advance(300)
    answers = await asyncio.gather(*(ask() for _ in range(10)))
    assert {answer["credential"] for answer in answers} == {crm.issued[1]["access_token"]}
    assert crm.refreshes == 1


@pytest.fixture
def slow_answer(crm, monkeypatch):
    """The service rotates the refresh token at once, and answers only when the returned event is set."""
    answer_now = threading.Event()

    def refresh(request, form):
        if form["refresh_token"] != crm.issued[-1]["refresh_token"]:
            return crm.send(request, {"error": "invalid_grant"}, 400)
        issued = crm.issue()
        answer_now.wait(30)
        crm.send(request, issued)

    crm.refresh = refresh
    monkeypatch.setattr(fetch, "DEADLINE", 1)
    monkeypatch.setattr("authsrv.server.guard_api.connection_refresh.MAX_WAIT_FOR_REFRESH", 0.2)
    return answer_now


async def test_a_refresh_that_is_answered_late_keeps_the_connection(short_lived, slow_answer, ask, crm, time):
    time.advance(300)
    meanwhile = [await ask(), await ask()]
    await asyncio.sleep(fetch.DEADLINE + 0.2)
    slow_answer.set()
    time.advance(110)
    while (late := await ask())["status"] == 503:
        await asyncio.sleep(0.05)

    assert [answer["credential"] for answer in meanwhile] == [crm.issued[0]["access_token"]] * 2
    assert late.get("credential") == crm.issued[1]["access_token"]
    assert crm.refreshes == 1


async def test_a_server_that_stops_stores_the_refresh_that_is_under_way(
    short_lived, slow_answer, ask, crm, time, world
):
    async with schedule.running(world.instance):
        time.advance(300)
        await ask()
        asyncio.get_running_loop().call_later(0.3, slow_answer.set)

    [connection] = world.rows(Connection)
    assert vault.read(world.instance.keys, connection).refresh_token == crm.issued[1]["refresh_token"]


async def test_a_refresh_whose_process_was_killed_is_not_blamed_on_the_service(
    short_lived, ask, crm, time, world, monkeypatch
):
    monkeypatch.setattr("authsrv.server.guard_api.connection_refresh.MAX_WAIT_FOR_REFRESH", 0.2)
    time.advance(400)
    with world.instance.database.transaction() as db:
        REFRESHING.take(db.query(Connection).one())

    refused = await ask()
    time.advance(REFRESHING.seconds)

    assert refused["status"] == 503
    assert "Another process of the authorization server began to renew" in refused["error_description"]
    assert (await ask())["credential"] == crm.issued[1]["access_token"]


async def credential_at(guard, token, service="crm"):
    return (await guard.call(token, call("t", service=service))).json().get("result", {}).get("credential")


async def catch_up(guard):
    guard.guard.tokens.revocations.mark_outdated()
    await guard.guard.tokens.revocations.catch_up()


async def test_a_guard_keeps_a_credential_until_it_is_due(short_lived, guard, token, crm, time, world):
    first = await asyncio.gather(*(credential_at(guard, token) for _ in range(20)))
    time.advance(200)
    assert {*first, await credential_at(guard, token)} == {crm.issued[0]["access_token"]}
    assert guard.asked.count("/connections") == 1

    time.advance(100)

    assert await credential_at(guard, token) == crm.issued[1]["access_token"]
    assert [entry.action for entry in world.rows(AuditEntry)].count("connection.release") == 1


@pytest.mark.sql
@pytest.mark.parametrize(
    "change",
    [
        "connection removed",
        "service removed",
        "resource no longer named",
        "secret replaced",
        "restored",
        "client id changed",
    ],
)
async def test_a_kept_credential_ends_with_the_next_poll(connected, guard, token, crm, alice, world, cli, change):
    assert await credential_at(guard, token)

    if change == "connection removed":
        await remove_connection(alice)
    elif change == "service removed":
        world.manage(services.remove, "crm")
    elif change == "resource no longer named":
        world.add_resource("https://other.test/mcp")
        put(world, services, replace(crm.wanted, resources=["https://other.test/mcp"]))
    elif change == "secret replaced":
        cli("resource", "rotate-secret", RESOURCE)
    elif change == "restored":
        with world.instance.database.transaction() as db:  # What a backup from before the connection leaves.
            db.execute(delete(Connection))
            state.put(db, revocation.EPOCH, "another")
    else:
        put(world, services, replace(crm.wanted, client_id="another"))
    await catch_up(guard)

    assert await credential_at(guard, token) is None


async def test_a_dry_run_ends_no_kept_credential(connected, guard, token, cli):
    cli("service", "remove", "crm", "--dry-run")
    await catch_up(guard)

    assert await credential_at(guard, token) == await credential_at(guard, token) is not None
    assert guard.asked.count("/connections") == 1


async def test_a_kept_credential_is_replaced_when_the_user_connects_again(connected, guard, token, ask, crm, alice):
    await credential_at(guard, token)

    await crm.connect(alice, (await ask(scope="write"))["url"])
    await catch_up(guard)

    assert await credential_at(guard, token) == crm.issued[1]["access_token"]


async def test_a_task_that_outlives_its_token_gets_no_kept_credential(connected, guard, token, world):
    await credential_at(guard, token)
    who = (await guard.guard.tokens.check(token)).caller

    world.manage(users.disable, "alice")
    await catch_up(guard)

    with pytest.raises(connections.NoConnectionError):
        await connections.get_credential(who, None, connections.WantedCredential("crm"))


async def remove_connection(person):
    removed = await person.submit(await person.get("/account"), "/connections/remove")
    return (await person.get(removed.location)).text


async def test_removing_a_connection_revokes_the_grants_that_it_replaced(short_lived, ask, crm, alice, time):
    await crm.connect(alice, (await ask(scope="write"))["url"])
    time.advance(300)
    await ask()
    assert crm.revoked == []  # At some services that would end the new grant too.

    assert "revoked at the service" in await remove_connection(alice)

    first, _, refreshed = (issued["refresh_token"] for issued in crm.issued)
    assert {form["token"] for form in crm.revoked} == {first, refreshed}


async def test_a_removal_claims_no_revocation_that_was_not_confirmed(connected, ask, crm, alice):
    await crm.connect(alice, (await ask(scope="write"))["url"])

    def revoke_only_the_newest(request):
        is_newest = crm.form(request)["token"] == crm.issued[-1]["refresh_token"]
        crm.send(request, {}, 200 if is_newest else 503)

    crm.host.answers["/revoke"] = revoke_only_the_newest

    assert "remove it there too" in await remove_connection(alice)


async def test_a_removal_claims_no_revocation_of_grants_that_were_not_kept(connected, ask, crm, alice, monkeypatch):
    monkeypatch.setattr(vault, "MAX_REPLACED", 1)
    for scope in ("write", "admin"):
        await crm.connect(alice, (await ask(scope=scope))["url"])

    assert "remove it there too" in await remove_connection(alice)
    assert len(crm.revoked) == 2


@pytest.mark.parametrize("failure", [(503, "busy"), (401, "invalid_client")])
async def test_an_outage_keeps_the_connection(short_lived, ask, crm, time, world, guard, token, failure, caplog):
    crm.failure = failure
    time.advance(300)
    assert (await ask())["credential"] == crm.issued[0]["access_token"]
    time.advance(200)
    result = (await guard.call(token, call("t", service="crm"))).json()["result"]
    assert result["isError"] is True
    assert result["content"][0]["text"][:4] == "Crm "
    assert (await ask())["status"] == 503
    assert crm.refreshes == 2

    crm.failure = None
    time.advance(6)
    assert (await ask())["credential"] == crm.issued[1]["access_token"]
    written = f"{await world.steps()} {world.dump()} {caplog.text}"
    assert [secret for issued in crm.issued for secret in issued.values() if secret in written] == []


@pytest.mark.parametrize("failure", [(400, "invalid_grant"), (403, "invalid_grant"), (200, "bad_refresh_token")])
async def test_a_grant_that_ended_at_the_service_starts_a_new_elicitation(short_lived, ask, crm, time, world, failure):
    crm.failure = failure
    time.advance(500)
    assert "url" in await ask()
    assert world.rows(Connection) == []


async def test_a_user_connects_and_removes_at_their_account_page(ask, crm, alice, world):
    begun = await alice.submit(await alice.open("/account"), "/account/connections")
    await crm.connect(alice, begun.location)
    assert "credential" in await ask()
    page = await alice.get("/account")
    bob = world.add_user("bob")
    stolen = page.form("/connections/remove")[1] | {"csrf": (await bob.open("/account")).form("/password")[1]["csrf"]}
    assert (await bob.http.post("/account/connections/remove", data=stolen)).status_code == 404

    removed = await alice.get((await alice.submit(page, "/connections/remove")).location)
    assert "revoked at the service" in removed.text
    assert crm.revoked == [{"token": crm.issued[0]["refresh_token"]}]
    assert "url" in await ask()


async def test_new_endpoints_get_neither_the_secret_nor_the_old_tokens(connected, crm, world, cli):
    assert "forgets the credentials of 1 user" in cli(
        "service", "set", "crm", "--token-url", "https://x.test/t", "--authorize-url", "https://x.test/a"
    )
    assert world.rows(Connection) == []
    assert [service.secret_encrypted for service in world.rows(services.Service)] == [None] * 2


async def test_services_are_exported_without_secrets_and_applied(connected, crm, world, cli, tmp_path):
    cli("service", "add", "microsoft", "--client-id", "x", "--tenant", "Corp.test", "--resource", RESOURCE)
    exported = cli("export")
    assert SECRET not in exported
    assert "/corp.test/oauth2/v2.0/token" in exported
    outcome = world.manage(configuration.apply, configuration.parse(exported.encode(), "file"))
    assert outcome.changes == []
    assert len(world.rows(Connection)) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": True, "resources": []}, "name the resources"),
        ({}, "API key; or give its MCP URL, a preset"),
        ({"preset": "github"}, "client id"),
        ({"api_key": True, "client_id": "x"}, "has no endpoints"),
        ({"issuer": "http://10.0.0.1", "client_id": "x"}, "public https"),
        ({"preset": "github", "client_id": "x", "tenant": "t"}, "only with the microsoft"),
    ],
)
async def test_a_bad_service_is_refused(world, options, cause):
    with pytest.raises(InputError, match=cause):
        put(world, services, services.NewService("crm", **{"resources": [RESOURCE]} | options))


@pytest.mark.parametrize(
    ("preset", "asked", "revoked_by"),
    [
        ("github", {"scope": "a b"}, f"DELETE api.github.com/applications/{CLIENT_ID}/token"),
        ("google", {"access_type": "offline", "prompt": "consent"}, "POST oauth2.googleapis.com/revoke"),
        ("microsoft", {"scope": "a b offline_access"}, None),
        ("slack", {"scope": "a,b"}, "POST slack.com/api/auth.revoke"),
        ("atlassian", {"audience": "api.atlassian.com", "scope": "a b offline_access"}, None),
    ],
)
async def test_each_preset_sends_what_its_service_expects(world, ask, alice, preset, asked, revoked_by):
    put(
        world,
        services,
        services.NewService(preset, [RESOURCE], client_id=CLIENT_ID, client_secret=SECRET, scopes=["a,b"]),
    )
    world.hosts.serve(PRESETS[preset].token_url.format(tenant="common"), {"access_token": "t0ken"})
    url = (await ask(preset))["url"]
    sent = dict(parse_qsl(urlsplit((await submit_link(alice, url)).location).query))
    assert sent.items() >= asked.items()

    await alice.get(f"{sent['redirect_uri']}?code=c&state={sent['state']}")
    body = world.hosts.requests[0].content.decode()
    token_request = json.loads(body) if preset == "atlassian" else dict(parse_qsl(body))
    assert token_request["client_secret"] == SECRET
    assert (await ask(preset))["credential"] == "t0ken"
    removed = await alice.submit(await alice.get("/account"), "/connections/remove")
    revocations = [
        f"{request.method} {request.headers['host']}{request.url.path}" for request in world.hosts.requests[1:]
    ]
    assert revocations == ([revoked_by] if revoked_by else [])
    assert "remove it there too" in (await alice.get(removed.location)).text  # The stand-in answers 404.


async def test_a_retry_is_held_while_the_user_connects(guard, token, crm, alice, monkeypatch):
    asked = (await guard.call(token, call_2026(), **HEADERS_2026)).json()["result"]
    [request] = asked["inputRequests"].values()
    assert asked.keys() == {"resultType", "inputRequests"}
    assert request["params"]["mode"] == "url"
    with monkeypatch.context() as patch:
        patch.setattr(connections, "HOLD", 0.01)
        assert (await guard.call(token, call_2026(answer="accept"), **HEADERS_2026)).json()["result"] == asked

    retry = asyncio.create_task(guard.call(token, call_2026(answer="accept"), **HEADERS_2026))
    await eventually(lambda: guard.guard.link.poll_listeners)
    await paste(alice, request["params"]["url"])
    result = (await retry).json()["result"]
    assert result["credential"] == KEY
    assert "inputResponses" not in result["seen"]


@pytest.mark.parametrize("answer", ["decline", "cancel", "accept"])
async def test_a_user_who_says_no_is_not_asked_again(guard, token, ask, alice, answer):
    url = (await ask("weather"))["url"]
    if answer == "accept":
        assert "not connected" in (await paste(alice, url, decision="deny")).text
    result = (await guard.call(token, call_2026(answer=answer), **HEADERS_2026)).json()["result"]
    assert result["content"][0]["text"] == "This needs Weather, which you did not connect."


@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {}}, {"elicitation": {"form": {}}}, None])
async def test_a_client_that_cannot_open_links_gets_none(guard, token, crm, alice, capabilities):
    sessions = [
        (await guard.call(token, rpc("initialize", capabilities=declared))).headers["mcp-session-id"]
        for declared in (OPENS_LINKS, capabilities)
    ]
    able, unable = [
        await guard.call(token, call("t", service="weather"), mcp_session_id=session) for session in sessions
    ]
    error = able.json()["error"]
    assert error["code"] == -32042
    assert error["data"]["elicitations"][0].keys() == {"mode", "url", "message", "elicitationId"}
    for answer in (unable, await guard.call(token, call_2026(capabilities), **HEADERS_2026)):
        assert answer.json()["result"]["isError"] is True
        assert f"{ISSUER}/account" in answer.text
        assert "/connect/" not in answer.text
    assert "A tool needs this" in (await alice.get("/account")).text


async def test_a_tool_that_can_do_without_keeps_its_own_result(guard, token, crm):
    assert "seen" in (await guard.call(token, call_2026(optional=True), **HEADERS_2026)).json()["result"]


async def test_a_resource_cannot_pile_up_links(ask, world):
    for number in range(25):
        await ask(scope=f"s{number}")
    assert len(world.rows(ConnectionLink)) == 20


async def test_an_author_can_test_a_tool_with_no_server():
    app = Guard(tool, issuer=ISSUER, resource=RESOURCE, secret="authsrv_rs_test")
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="https://notes.test")
    with FakeIssuer(app) as issuer:
        issuer.connect("alice", "crm", KEY)
        answers = [
            await http.post("/mcp", json=call("t", service="crm"), headers=issuer.headers(name))
            for name in ("alice", "bob")
        ]
    await app.aclose()
    assert [answer.json()["result"].get("credential") for answer in answers] == [KEY, None]


async def test_the_proxy_gives_each_tool_only_its_own_connection(stack, monkeypatch):
    def answer(request):
        request.rfile.read(int(request.headers["content-length"]))
        request.reply(401 if request.headers["authorization"] in (None, "Bearer stale") else 200, b"{}")

    monkeypatch.setenv("SECRET", "authsrv_rs_test")
    upstream = stack.enter_context(web_host())
    upstream.answers["/"] = answer
    needs = {
        "connection": "crm",
        "tool_connections": {"forecast": {"service": "weather", "header": "X-Key", "prefix": "Key"}},
    }
    proxy = Proxy([{"url": upstream.url, "issuer": ISSUER, "resource": RESOURCE, "secret_env": "SECRET"} | needs])
    stack.push_async_callback(proxy.aclose)
    issuer = stack.enter_context(FakeIssuer(proxy.guards[0]))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(proxy), base_url="https://notes.test")
    for connection in (("alice", "crm", "a1"), ("alice", "weather", "a2"), ("bob", "crm", "stale")):
        issuer.connect(*connection)

    async def send(user, message):
        return (await http.post("/mcp", json=message, headers=issuer.headers(user) | {"x-key": "forged"})).text

    assert [await send("alice", call(name)) for name in ("forecast", "other")] == ["{}", "{}"]
    assert "This needs weather" in await send("bob", call("forecast"))
    assert "cannot share a batch" in await send("alice", [call("other"), call("forecast")])
    assert "This needs crm" in await send("carol", rpc("resources/subscribe", uri="a://b"))
    assert [(sent["authorization"], sent["x-key"]) for _, sent in upstream.requests] == [
        ("Bearer a1", "Key a2"),
        ("Bearer a1", None),
    ]
    assert "refused your credential" in await send("bob", call("other"))
    assert "This needs crm" in await send("carol", rpc("initialize"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"connection": "crm"}, "secret_env"),
        ({"connection": {"servce": "crm"}}, "Did you mean service"),
        ({"connection": {"service": "crm", "header": "X-Authsrv-Subject"}}, "carry a credential"),
        ({"tool_connections": ["crm"]}, "must map tools"),
    ],
)
def test_a_bad_connection_stops_the_proxy(options, cause):
    with pytest.raises(InputError, match=cause):
        Proxy([{"url": "http://localhost:1", "issuer": ISSUER, "resource": RESOURCE} | options])


async def test_a_2025_call_is_held_only_once_its_client_has_the_link(guard, token, ask, alice, monkeypatch):
    monkeypatch.setattr(connections, "HOLD", 3600)
    session = (await guard.call(token, rpc("initialize", capabilities=OPENS_LINKS))).headers["mcp-session-id"]
    await ask("weather")

    async def call_tool():
        return (await guard.call(token, call("t", service="weather"), mcp_session_id=session)).json()

    [elicitation] = (await asyncio.wait_for(call_tool(), 30))["error"]["data"]["elicitations"]
    retry = asyncio.create_task(call_tool())
    await eventually(lambda: guard.guard.link.poll_listeners)
    await paste(alice, elicitation["url"])

    assert (await retry)["result"]["credential"] == KEY


async def test_a_link_lasts_until_the_callback(ask, crm, alice, time):
    url = (await ask(scope="offline_access"))["url"]
    time.advance(880)
    callback = crm.approve((await submit_link(alice, url)).location)
    time.advance(300)
    assert (await alice.get(callback)).status == 200
    assert crm.last_authorization["prompt"] == "consent"


async def test_a_token_with_no_stated_expiry_is_refreshed_periodically(ask, crm, alice, client, time):
    crm.expires_in = None
    await crm.connect(alice, (await ask())["url"])
    time.advance(901)
    answer = await ask(token=(await client.connect(alice))["access_token"])
    assert answer["credential"] == crm.issued[1]["access_token"]


async def test_a_refreshed_token_outlasts_a_busy_database(short_lived, ask, crm, time, monkeypatch):
    store = vault.store
    failures = [OperationalError("", {}, Exception("database is locked"))]

    def store_after_one_failure(*arguments):
        if failures:
            raise failures.pop()
        store(*arguments)

    monkeypatch.setattr(vault, "store", store_after_one_failure)
    time.advance(500)
    assert (await ask())["credential"] == crm.issued[1]["access_token"]
    assert crm.refreshes == 1


@pytest.mark.parametrize(("description", "asks_again"), [("refresh_token is invalid", True), ("no such app", False)])
async def test_atlassians_way_of_ending_a_grant_asks_the_user_again(
    connected, crm, ask, client, alice, time, description, asks_again
):
    ending = {"error": "unauthorized_client", "error_description": description}
    crm.refresh = lambda request, form: crm.send(request, ending, 403)
    time.advance(3601)
    token = (await client.connect(alice))["access_token"]

    assert ("url" in await ask(token=token)) == asks_again


async def test_the_scopes_that_were_granted_are_kept_and_a_tool_that_needs_more_is_told(
    world, crm, ask, alice, guard, token
):
    crm.scope = "read,profile"

    page = await crm.connect(alice, (await ask(scope="write"))["url"])

    assert "Crm did not grant write" in page.text
    assert world.rows(Connection)[0].scopes == ["read", "profile"]
    assert "credential" in await ask(scope="read")
    told = await guard.call(token, call("t", service="crm", scopes=["write"]))
    assert "Crm has not granted write, which this tool needs" in told.text


@pytest.mark.parametrize(
    ("asked", "reported"),
    [
        (["email", "openid"], ["https://www.googleapis.com/auth/userinfo.email"]),
        (["offline_access", "https://graph.microsoft.com/Mail.Read"], ["mail.read"]),
        (["repo", "public_repo", "read:org", "admin:org"], ["repo", "admin:org"]),
    ],
)
def test_a_scope_that_is_reported_under_another_name_counts_as_granted(asked, reported):
    assert granted_scopes.of(asked, reported) == asked


@pytest.mark.parametrize(("preset", "prompt"), [("microsoft", None), ("", "consent")])
async def test_offline_access_prompts_for_consent_except_at_microsoft(world, crm, ask, alice, preset, prompt):
    put(world, services, replace(crm.wanted, preset=preset, scopes=["offline_access"]))

    await crm.connect(alice, (await ask())["url"])

    assert crm.last_authorization.get("prompt") == prompt
