"""Keep a database and a backup of this release, for later ones to open: python -m tests.releases"""

import asyncio
import gzip
import json
import sqlite3
import tempfile
from contextlib import AsyncExitStack, closing
from importlib.metadata import version
from pathlib import Path

import httpx

from authsrv import clock
from authsrv.server.core.db.models import MinuteCount, ProxyReport
from authsrv.server.manage.servers import services
from authsrv.server.manage.system import backup
from tests.conditions.conftest import TEXT, takes
from tests.portal.conftest import Site
from tests.support import agents
from tests.support.approvals import Agent, decide
from tests.support.console import post
from tests.support.factors import Phone
from tests.support.guarded import bearer
from tests.support.own_login import Shop
from tests.support.scim import Directory
from tests.support.stdio import eventually
from tests.support.tools import ToolServer, add_rule
from tests.support.upstream import put
from tests.support.vendor import MCP, Vendor
from tests.support.world import RESOURCE, SCOPES, World

KEY = "a secret key that guards nothing but test data"
TRACKER = "https://tracker.test/mcp"
PAYMENTS = "https://payments.test/mcp"
HOOK = "https://hooks.test/a"


async def use_what_0_2_0_added(world, known, alice):
    world.resource_secret = known["resource_secret"]
    api = world.api()
    await post(api, "providers", name="corp", client_id="id", client_secret="s3cret", issuer="https://idp.test")
    directory = await Directory.of(world, "corp")
    await directory.add_group("Finance", await directory.add_user("fran", "f1"))
    await directory.http.delete(f"/Users/{await directory.add_user('gone', 'g1')}")
    known["scim_token"] = directory.token

    client = await world.register()
    known["client_id"] = client.id
    shop = Shop(world)
    known["shop"] = {"secret": shop.secret, "tokens": await shop.connect(world.person("ann"), client)}

    await shop.begin(world.person("ann"), shop.authorization_url(client, state="unfinished"))

    known["tracker"] = {"resource_secret": world.add_resource(TRACKER)}
    vendor = Vendor(world)
    await post(api, "services", name="tracker", mcp=MCP, resources=[TRACKER])
    client.resource = TRACKER
    known["tracker"] |= {"tokens": await vendor.connect(client, alice), "clients": vendor.clients}
    known["tracker"]["refresh_tokens"] = vendor.refresh_tokens

    add_rule(world, "delete_note", "ask", approver_groups=["corp/finance"], passkey=True)
    server = ToolServer(world)
    agent = Agent(server, known["tokens"]["access_token"])
    await server.listed(agent.token)
    await agent.runs("read_note")
    known["approval"] = await agent.asks()
    await server.settle()


async def use_what_0_3_0_added(world, known, alice, data):
    api = world.api()
    world.hosts.serve(HOOK, b"", 204)
    await post(api, "webhooks", url=HOOK, events=["call.*"])
    shop_url = "/providers/shop/revoke"
    await world.http.post(shop_url, json={"subject": 8}, headers=bearer(known["shop"]["secret"]))

    site = await Site(world, await world.stack.enter_async_context(httpx.AsyncClient()), user=alice).start()
    await site.add_member("wiki", credential="the wiki's key")
    await site.add_member("crm")
    assert await (await site.open(await site.connect(server=["wiki"]))).says("wiki_read_note") == "wiki ran read_note"
    known["portal"] = {"client_id": site.app.id, "tokens": site.tokens}
    await post(api, "resources/pause", url="crm", reason="stocktaking")
    await post(api, "groups", name="guests", only=["wiki"])
    world.add_user("gus", groups=["guests"])
    (data / "users/wiki/alice").mkdir(parents=True)
    (data / "users/wiki/alice/note").write_text("Zoë's note")

    secret = world.add_resource(PAYMENTS)
    server = ToolServer(world, resource=PAYMENTS, secret=secret, scopes=[], public_tools=["read_note"])
    server.offer(takes("pay", amount={"type": "number"}, memo=TEXT))
    terms = {"when": ["amount > 500"], "remember": "1h", "vary": ["memo"], "record": ["amount"]}
    add_rule(world, "pay", "ask", PAYMENTS, **terms)
    add_rule(world, "add_note", url=PAYMENTS, per_minute=5, per_day=1)
    add_rule(world, "delete_note", "deny", PAYMENTS, users=["gus"])
    client = world.client(known["client_id"])
    client.resource = PAYMENTS
    known["payments"] = {"resource_secret": secret, "tokens": await client.connect(alice)}
    agent = Agent(server, known["payments"]["tokens"]["access_token"])
    await server.listed(agent.token)
    await server.settle()
    await decide(alice, await agent.asks("pay", {"amount": 600, "memo": "rent"}), remember="yes")
    assert await agent.runs("pay", {"amount": 600, "memo": "rent"})
    assert [await agent.runs("add_note"), await agent.runs("add_note")] == [True, False]
    await server.settle()
    await eventually(lambda: world.rows(MinuteCount) and world.rows(ProxyReport))


async def main(folder):
    async with AsyncExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        world = await World.start(stack, data_dir=data, secret_key=KEY)
        alice = world.add_user("alice", groups=["eng"], role="admin")
        client = world.publish()
        known = {"made_at": clock.now(), "secret_key": KEY, "resource_secret": world.add_resource(RESOURCE, SCOPES)}
        world.add_rule("app.test", "trust", note="Zoë's app")
        machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
        known |= {"machine": [machine.id, machine.secret], "tokens": await client.connect(alice)}
        known["revoked"] = await client.connect(alice, state="again", prompt="consent")
        await client.post("/revoke", token=known["revoked"]["refresh_token"])
        known["personal_token"] = await agents.personal_token(world, alice, scope="notes:read")
        put(world, services, services.NewService("weather", [RESOURCE], api_key=True))
        form = {"service": "weather", "token": known["tokens"]["access_token"]}
        url = (await world.http.post("/connections", data=form, headers=bearer(known["resource_secret"]))).json()["url"]
        await alice.submit(await alice.open(url), url[-24:], api_key="alice's key")
        known["totp"] = (await Phone.enrol(world.add_user("bob"))).app.secret
        await use_what_0_2_0_added(world, known, alice)
        await use_what_0_3_0_added(world, known, alice, data)
        await world.steps()

        folder.mkdir()
        backup.back_up(world.instance, folder / "authsrv.backup", lambda *_: None)
        with closing(sqlite3.connect(data / "authsrv.db")) as database:
            database.execute("VACUUM INTO ?", [str(data / "copy")])
        (folder / "authsrv.db.gz").write_bytes(gzip.compress((data / "copy").read_bytes()))
        (folder / "known.json").write_text(json.dumps(known, indent=2) + "\n")


asyncio.run(main(Path(__file__).parent / version("authsrv")))
