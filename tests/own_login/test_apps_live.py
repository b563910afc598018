"""The example apps and the helper, over real sockets."""

import asyncio
import re
import subprocess
import sys
import uuid
from functools import partial

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import expect

from authsrv.guard import OwnLogin, UnreachableError
from authsrv.protocol.errors import InputError
from tests.support.apps import claims_of
from tests.support.browser import look, sign_in
from tests.support.guarded import bearer
from tests.support.own_login import query_of
from tests.support.people import Person
from tests.support.processes import ROOT, free_port, stop, wait_until
from tests.support.sdk import ACCEPT, RawSession, static_app
from tests.support.stdio import eventually

ENDS_WITHIN = 2
EXAMPLES = f"{ROOT}:{ROOT / 'examples'}"


def register(live, port):
    """Do what the manual's first step says, and return the app's secret."""
    added = live.cli("provider", "add", "shop", "--app", f"http://localhost:{port}/mcp-login")
    live.cli("resource", "add", f"http://localhost:{port}/mcp", "--sign-in", "shop", "--name", "Shop orders")
    return re.search(r"authsrv_app_\S+", added)[0]


async def test_two_connectors_to_the_django_example_keep_their_organizations(live, browser, stack, http):
    port = free_port()
    secret = register(live, port)
    live.add_user("root", role="admin")
    issuer = live.serve()
    env = live.env | {"PYTHONPATH": EXAMPLES}
    made = subprocess.check_output([sys.executable, "-m", "django_shop"], cwd=live.folder, env=env, text=True)
    url = live.serve_app("django_shop.asgi", port=port, APP_SECRET=secret, PYTHONPATH=EXAMPLES)
    page = await browser.new_page()
    sent_tokens = {}

    async def connect(organization):
        async def approve(authorization_url):
            await page.goto(authorization_url)
            if not sent_tokens:
                await page.get_by_label("Username").fill("demo")
                await page.get_by_label("Password").fill(made.split()[-1])
                await page.get_by_role("button", name="Sign in").click()
            await expect(page.get_by_role("radio")).to_have_count(2)
            await expect(page.get_by_role("radio", checked=True)).to_have_count(0)
            await look(page, "consent-organizations")
            await page.get_by_label(organization).check()
            await page.get_by_role("button", name="Allow").click()

        async def note_token(request):
            if "authorization" in request.headers:
                sent_tokens[organization] = request.headers["authorization"].split()[1]

        approvals = []
        auth = BrowserAuth("Test client", open_url=lambda link: start(approvals, approve(link)))
        connection = httpx2.AsyncClient(auth=auth, trust_env=False, timeout=60, event_hooks={"request": [note_token]})
        await stack.enter_async_context(connection)

        async def orders():
            async with asyncio.timeout(60), Client(streamable_http_client(url, http_client=connection)) as client:
                listed = await client.call_tool("list_orders")
            [_] = await asyncio.gather(*approvals)
            return [part.text for part in listed.content]

        return orders

    async def start(tasks, coroutine):
        tasks.append(asyncio.create_task(coroutine))

    acme = await connect("Acme")
    globex = await connect("Globex")
    assert [await acme(), await globex()] == [["40 anvils"], ["12 globes"]]
    for _ in range(2):
        before = dict(sent_tokens)
        for token in before.values():  # Its client then refreshes.
            await http().post(f"{issuer}/revoke", data={"token": token, "client_id": claims_of(token)["client_id"]})
        await asyncio.sleep(ENDS_WITHIN)
        assert [await acme(), await globex()] == [["40 anvils"], ["12 globes"]]
        assert not set(before.values()) & set(sent_tokens.values())

    await page.goto(f"{issuer}/providers/shop/account")
    await expect(page.locator("main")).to_contain_text("In Globex")
    await look(page, "account-organizations")
    await page.goto(f"http://localhost:{port}/")
    await expect(page.get_by_role("button", name="Disconnect")).to_have_count(2)
    await page.get_by_role("button", name="Leave Acme").click()
    await expect(page.get_by_role("button", name="Disconnect")).to_have_count(1)
    await asyncio.sleep(ENDS_WITHIN)
    assert (await http().post(url, json={}, headers=ACCEPT | bearer(sent_tokens["Acme"]))).status_code == 401
    assert await globex() == ["12 globes"]

    await page.goto(f"{issuer}/providers/shop/continue?login=old")
    await look(page, "login-expired")
    console = await browser.new_page()
    await console.goto(f"{issuer}/admin")
    await sign_in(console, "root")
    for path in ("providers", "providers/show?name=shop", "users/show?name=shop/demo", "grants", "do/providers"):
        await console.goto(f"{issuer}/admin/{path}")
        await look(console, "app-" + path.partition("?")[0].replace("/", "-"))


async def test_the_fastapi_example_signs_in_and_ends_a_membership(live, http):
    port = free_port()
    secret = register(live, port)
    live.serve()
    url = live.serve_app("examples.fastapi_shop", port=port, APP_SECRET=secret)
    password = wait_until(lambda: re.search(r"password (\S+)", live.logs[port].read_text()), "the password")[1]
    demo = Person(http(follow_redirects=True), "demo", password)
    app = static_app(live, http(), url)

    consent = await demo.sign_in(await demo.get(app.authorization_url()))
    demo.http.follow_redirects = False
    answer = await demo.decide(consent, organization="globex")
    session = await RawSession(http(), url, (await app.redeem(answer.returned["code"])).json()["access_token"]).open()

    assert await session.call("list_orders") == "12 globes"
    assert await session.call("whoami") == "demo, guest of globex"
    demo.http.follow_redirects = True
    for organization in ("acme", "globex"):
        await demo.submit(await demo.get(f"http://localhost:{port}/"), "/leave", organization=organization)
    await eventually(partial(is_refused, session))
    assert "Join an organization first" in (await demo.get(app.authorization_url())).text


async def is_refused(session):
    return (await session.send("ping")).status_code == 401


@pytest.mark.parametrize("example", ["django", "fastapi"])
async def test_an_example_loses_no_revocation_and_serves_its_pages_in_an_outage(live, http, example):
    port = free_port()
    secret = register(live, port)
    live.serve()
    if example == "django":
        env = live.env | {"PYTHONPATH": EXAMPLES}
        printed = subprocess.check_output([sys.executable, "-m", "django_shop"], cwd=live.folder, env=env, text=True)
        url = live.serve_app("django_shop.asgi", port=port, APP_SECRET=secret, PYTHONPATH=EXAMPLES)
        organization, leave = "1", "/leave/1"
    else:
        url = live.serve_app("examples.fastapi_shop", port=port, APP_SECRET=secret)
        printed = live.logs[port].read_text()
        organization, leave = "acme", "/leave"
    demo = Person(http(follow_redirects=True), "demo", re.search(r"password (\S+)", printed)[1])
    app = static_app(live, http(), url)
    login = await demo.get(app.authorization_url())
    consent = await demo.submit(login, "", username=demo.name, password=demo.password)
    demo.http.follow_redirects = False
    code = (await demo.decide(consent, organization=organization)).returned["code"]
    session = await RawSession(http(), url, (await app.redeem(code)).json()["access_token"]).open()
    assert await session.call("list_orders") == "40 anvils"
    stop(live.processes[live.port])

    home = await demo.get(f"http://localhost:{port}/")
    left = await demo.submit(home, leave, organization=organization)

    assert (home.status, left.status in (302, 303)) == (200, True)
    assert (await demo.get(f"http://localhost:{port}/mcp-login?login=x")).status == 503
    assert "anvils" not in (await session.send("tools/call", {"name": "list_orders", "arguments": {}})).text
    live.serve(port=live.port)
    await eventually(partial(is_refused, session))


async def test_the_helper_takes_ids_as_apps_have_them_and_explains_failures(live, http):
    port = free_port()
    secret = register(live, port)
    issuer = live.serve()
    own_login = OwnLogin(issuer=f"{issuer}/", provider="Shop", secret=f"{secret}\n")
    app = static_app(live, http(), f"http://localhost:{port}/mcp")
    person = Person(http(), "ann", "")
    user_id = uuid.uuid4()
    login = query_of((await person.get(app.authorization_url())).location)["login"]

    with pytest.raises(InputError, match="the limit is 2,048"):
        own_login.complete(login, subject=user_id, claims={"a": "x" * 3000})
    with pytest.raises(InputError, match="an id is None"):
        own_login.complete(login, subject=None)
    with pytest.raises(InputError, match="JSON"):
        own_login.complete(login, subject=user_id, claims={"id": user_id})
    way_back = own_login.complete(login, subject=user_id, email="", organizations=[{"id": user_id, "name": "Own"}])
    await person.decide(await person.get((await person.get(way_back)).location))
    [grant] = await own_login.aconnected_apps(user_id)

    assert grant["organization"] == str(user_id)
    with pytest.raises(InputError, match="an id is None"):
        own_login.revoke(subject=user_id, organization=None)
    assert [await own_login.adisconnect(user_id, grant["id"]) for _ in range(2)] == [True, False]
    with pytest.raises(InputError, match="for a Person, pass its id"):
        own_login.revoke(subject=person)
    with pytest.raises(InputError, match="each organization is a dict"):
        own_login.complete(login, subject=1, organizations=[person])
    assert "No login was given" in (await person.get(own_login.complete(None, subject=1))).text
    with pytest.raises(InputError, match="not the secret of an app named 'shop'"):
        OwnLogin(issuer=issuer, provider="shop", secret=f"{secret}x").revoke(subject=1)
    with pytest.raises(UnreachableError):
        OwnLogin(issuer=f"http://localhost:{port}", provider="shop", secret=secret).revoke(subject=1)
