"""Under random users, clients, policy, rules and changes, the portal lists and allows just what direct calls do.

PORTAL_SEEDS=100 runs it with more seeds.
"""

import json
import os
import random
from collections import Counter

import pytest

from authsrv.server.manage.apps import clients
from tests.portal.conftest import ERAS, PortalSession, url_of
from tests.support.approvals import link_in
from tests.support.guarded import bearer
from tests.support.stdio import LEGACY, MODERN, eventually
from tests.support.tools import READS, WRITES, tool
from tests.support.world import DOCUMENT, SCOPES, document

STEPS = 12
USERS = ("ann", "ben", "cy")
GROUPS = ("eng", "ops", "temps")
MEMBERS = ("crm", "pad", "wiki")
TOOLS = [tool("read_note", READS), tool("add_note", WRITES), tool("delete_note")]


@pytest.fixture
async def world(start):
    return await start(rate_limits=False)


def random_change(chance, client_ids):
    member = chance.choice(MEMBERS)
    user = chance.choice(USERS)
    group = chance.choice(GROUPS)
    client = chance.choice(client_ids)
    for_whom = chance.choice(
        ["", f"--group {group}", f"--except-group {group}", f"--user {user}", f"--client {client}"]
    )
    tools = chance.choice(["*", "delete_*", "read_note", "class:write", "class:destructive"])
    limit = chance.choice(["", f"--resource {member}", f"--group {group}", "--scope notes:read"])
    choices = [
        f"tool rule add {chance.choice([member, 'all'])} {tools} --verdict {chance.choice(['deny', 'ask'])} {for_whom}",
        f"tool rule add {member} {tools} --verdict {chance.choice(['allow', 'deny'])} {for_whom}",
        f"resource set {member} --tool-default {chance.choice(['allow', 'deny'])}",
        f"resource set {member} {chance.choice([f'--group {group}', '--admins-only', '--everyone', '--everyone'])}",
        f"resource set {member} {chance.choice(['--second-factor', '--no-second-factor', '--no-second-factor'])}",
        f"resource set pad --scope-group notes:write={group}",
        f"user {chance.choice(['join', 'leave'])} {user} {group}",
        f"user {chance.choice(['disable', 'enable', 'enable'])} {user}",
        f"group set {group} {chance.choice([f'--only {member}', '--only='])}",
        f"policy add {chance.choice([client, 'loopback'])} --verdict {chance.choice(['allow', 'deny'])} {limit}",
        f"policy default {chance.choice(['deny', 'trust', 'inherit'])} --resource {member}",
        f"client set {client_ids[0]} {chance.choice([f'--resource {member}', '--resource=', '--scope notes:read'])}",
    ]
    return chance.choice(choices)


class Connection:
    """One user's app at one URL. It refreshes when it gets 401, as clients do."""

    def __init__(self, site, app, url, era):
        self.site = site
        self.app = app
        self.resource = url
        self.url = url.replace(site.world.issuer, url_of(site.listener, ""))
        self.era = era
        self.tokens = None
        self.session = None

    async def connect(self, person, **ticks):
        page = await person.get(self.app.authorization_url(resource=self.resource, prompt="consent"))
        if page.has_form("/sign-in") and (page := await person.sign_in(page)).location:
            page = await person.get(page.location)
        if page.has_form("/consent") and (answer := await person.decide(page, **ticks)).location:
            self.tokens = (await self.app.redeem(answer.returned["code"])).json()
            self.session = PortalSession(self.site.socket_http, self.url, {}, self.era)
            self.session.headers |= bearer(self.tokens["access_token"])
            assert (await self.session.open()).status_code == 200
        return self

    async def result(self, method, **params):
        """Empty if it is refused."""
        if self.session is None:
            return {}
        response = await self.session.send(method, **params)
        if response.status_code == 401:
            self.tokens = (await self.app.refresh(self.tokens)).json()
            if "access_token" not in self.tokens:
                self.session = None
                return {}
            self.session.headers |= bearer(self.tokens["access_token"])
            response = await self.session.send(method, **params)
        assert response.status_code in (200, 403), response.text
        return response.json().get("result", {})

    async def tools(self):
        page = await self.result("tools/list")
        rest = await self.result("tools/list", cursor=page["nextCursor"]) if "nextCursor" in page else {}
        return page.get("tools", []) + rest.get("tools", [])

    async def verdict(self, member, name):
        calls_before = len(member.got("tools/call"))
        result = await self.result("tools/call", name=name, arguments={})
        if len(member.got("tools/call")) > calls_before:
            return "runs"
        return "asks" if result and link_in(result["content"][0]["text"]) else "refused"


async def connect_both_ways(site, members, person, app, chance):
    """Returns the connection to the portal, and the direct one to each member."""
    read_only = {"read_only": "read_only"} if chance.random() < 0.25 else {"read_only": []}
    scopes = chance.choice([["notes:read"], list(SCOPES)])
    portal = Connection(site, app, site.portal_url, chance.choice(ERAS))
    await portal.connect(person, server_scope=[f"pad {name}" for name in scopes], **read_only)
    direct = {}
    for name, member in members.items():
        url = member.url if name == "pad" else f"{site.world.issuer}/{name}/mcp"
        direct[name] = await Connection(site, app, url, member.era).connect(person, scope=scopes, **read_only)
    return portal, direct


async def compare(members, portal, direct, history):
    """Returns the verdict on each call."""
    listed = []
    verdicts = {}
    for name in MEMBERS:
        listed += [one | {"name": f"{name}_{one['name']}"} for one in await direct[name].tools()]
        for one in TOOLS:
            verdicts[name, one["name"]] = await direct[name].verdict(members[name], one["name"])
    assert await portal.tools() == listed, history
    assert {(name, own): await portal.verdict(members[name], f"{name}_{own}") for name, own in verdicts} == verdicts, (
        history
    )
    return verdicts


async def arrange(world, site, chance):
    members = {
        "crm": await site.add_member("crm", MODERN),
        "pad": await site.add_guarded("pad", SCOPES, {"tools": {"delete_note": ["notes:write"]}}),
        "wiki": await site.add_member("wiki", LEGACY),
    }
    for member in members.values():
        member.tools = TOOLS
    world.manage(clients.pin, clients.Pin(DOCUMENT, json.dumps(document())))
    apps = [world.add_client(), await world.register(), world.client(DOCUMENT)]
    people = [world.add_user(name, groups=chance.sample(GROUPS, chance.randrange(1, 3))) for name in USERS]
    for name, member in members.items():
        url = member.url if name == "pad" else f"{world.issuer}/{name}/mcp"
        await (await Connection(site, apps[0], url, member.era).connect(site.user)).tools()

        async def knows_all(name=name):
            return len(await site.classes(name)) == len(TOOLS)

        await eventually(knows_all)
    await site.wait_two_seconds()
    return members, people, apps


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("PORTAL_SEEDS", "2"))))
async def test_the_portals_list_and_verdicts_are_those_of_direct_calls(world, site, cli, seed):
    chance = random.Random(seed)
    members, people, apps = await arrange(world, site, chance)
    pairs = list(zip(people, chance.sample(apps, len(apps)), strict=True))
    connected = [await connect_both_ways(site, members, *pair, chance) for pair in pairs]
    history = []
    seen = Counter()

    while len(history) < STEPS:
        change = random_change(chance, [app.id for app in apps])
        if cli.attempt(*change.split()) is None:
            continue
        history.append(change)
        await site.wait_two_seconds()
        for connections in connected:
            seen.update((await compare(members, *connections, history)).values())

        number = chance.randrange(len(pairs))
        history[-1] += f"; {USERS[number]} connects again"
        connected[number] = await connect_both_ways(site, members, *pairs[number], chance)
        await site.wait_two_seconds()
        seen.update((await compare(members, *connected[number], history)).values())

    assert seen["runs"]
    assert seen["refused"]
