"""Keep a database and a backup of this release, for later ones to open: python -m tests.releases"""

import asyncio
import gzip
import json
import sqlite3
import tempfile
from contextlib import AsyncExitStack, closing
from importlib.metadata import version
from pathlib import Path

from authsrv import clock
from authsrv.server.manage.servers import services
from authsrv.server.manage.system import backup
from tests.support import agents
from tests.support.approvals import Agent
from tests.support.console import post
from tests.support.factors import Phone
from tests.support.guarded import bearer
from tests.support.own_login import Shop
from tests.support.scim import Directory
from tests.support.tools import ToolServer, add_rule
from tests.support.upstream import put
from tests.support.vendor import MCP, Vendor
from tests.support.world import RESOURCE, SCOPES, World

KEY = "a secret key that guards nothing but test data"
TRACKER = "https://tracker.test/mcp"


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
        await world.steps()

        folder.mkdir()
        backup.back_up(world.instance, folder / "backup.gz", lambda *_: None)
        with closing(sqlite3.connect(data / "authsrv.db")) as database:
            database.execute("VACUUM INTO ?", [str(data / "copy")])
        (folder / "authsrv.db.gz").write_bytes(gzip.compress((data / "copy").read_bytes()))
        (folder / "known.json").write_text(json.dumps(known, indent=2) + "\n")


asyncio.run(main(Path(__file__).parent / version("authsrv")))
