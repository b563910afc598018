"""Under random settings, the access review says what real sign-ins and real calls then get."""

import os
import random

import pytest

from authsrv.server.manage.apps import policy
from authsrv.server.manage.people import groups
from authsrv.server.manage.servers import resources
from tests.support.approvals import Agent, link_in, text_of
from tests.support.apps import claims_of
from tests.support.console import post
from tests.support.tools import READS, WRITES, ToolServer, add_rule, tool
from tests.support.world import RESOURCE, SCOPES

GROUPS = ["a", "b", "c"]
USERS = ["u0", "u1", "u2", "u3"]
WITH_AMOUNT = {"type": "object", "properties": {"amount": {"type": "number"}}}
TOOLS = [tool("read_note", READS), tool("add_note", WRITES, inputSchema=WITH_AMOUNT), tool("delete_note")]
PATTERNS = ["*", "class:write", "class:read", "add_note", "add_*", "delete_note", "read_note"]
FROM_LOOSEST = ("allowed", "asked", "denied")


def some(chance, choices, most):
    return chance.sample(choices, chance.randint(0, most))


def change_who_gets_in(world, chance):
    world.add_resource("https://other.test/mcp")
    if chance.random() < 0.3:
        world.manage(groups.put, groups.NewGroup("c", only=[chance.choice([RESOURCE, "https://other.test/mcp"])]))
    who = chance.choice([{}, {}, {"groups": chance.sample(GROUPS, 2)}, {"admins_only": True}])
    scope_groups = {name: [chance.choice(GROUPS)] for name in some(chance, list(SCOPES), 2)}
    default = chance.choice(["allow", "deny", "deny", "review"])
    world.manage(resources.change, RESOURCE, scope_groups=scope_groups, default_verdict=default, **who)
    for pattern in some(chance, ["one.test", "*.two.test", "https://one.test/client.json"], 3):
        verdict = chance.choice(["allow", "allow", "deny", "review"])
        limits = {"groups": some(chance, GROUPS, 2), "scopes": some(chance, list(SCOPES), 1)}
        world.manage(policy.add, policy.NewRule(pattern, verdict, **{} if verdict == "deny" else limits))


def add_tool_rules(world, chance, clients):
    world.manage(resources.change, RESOURCE, tool_default=chance.choice(["allow", "allow", "ask", "deny"]))
    for _ in range(chance.randint(1, 5)):
        options = chance.choice(
            [
                {},
                {"groups": [chance.choice(GROUPS)]},
                {"except_groups": [chance.choice(GROUPS)]},
                {"users": [chance.choice(USERS)]},
                {"clients": [chance.choice(clients).id]},
                {chance.choice(["when", "unless"]): ["amount > 5"]},
            ]
        )
        verdict = chance.choice(["allow", "ask", "deny"])
        approvers = {"approver_groups": ["approvers"]} if verdict == "ask" else {}
        add_rule(world, chance.choice(PATTERNS), verdict, **options, **approvers)


async def token_of(person, client):
    page = await person.open(client.authorization_url(scope=" ".join(SCOPES)))
    if not page.has_form("/consent"):
        return None
    answer = await person.decide(page)
    return (await client.redeem(answer.returned["code"])).json()["access_token"]


async def real_verdict(server, token, name, amount):
    ran_before = len(server.ran)
    said = text_of(await Agent(server, token).send(name, {"amount": amount}))
    if len(server.ran) > ran_before:
        return "allowed"
    return "asked" if link_in(said) or "It needs a person's approval" in said else "denied"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))
async def test_the_review_agrees_with_real_calls(start, seed):
    chance = random.Random(seed)
    world = await start(rate_limits=False)
    api = world.api()
    server = ToolServer(world, scopes=[])
    server.offer(*TOOLS)
    await server.listed((await world.publish().connect(world.person("alice")))["access_token"])
    await server.settle()
    people = {
        name: world.add_user(name, groups=some(chance, GROUPS, 3), role=chance.choice(["user", "user", "admin"]))
        for name in USERS
    }
    # Between them, these match every rule, and the last matches none.
    documents = ["one.test/client.json", "one.test/other.json", "x.two.test/c", "three.test/c"]
    clients = [world.publish(f"https://{url}") for url in documents]
    if chance.random() < 0.3:
        clients.append(world.add_client(scopes=some(chance, list(SCOPES), 1)))
    made = await post(
        api, "clients", name="Cron", grants=["client_credentials"], resources=[RESOURCE], scopes=list(SCOPES)
    )
    machine = world.client(made["id"], made["secrets"]["client_secret"])
    change_who_gets_in(world, chance)
    add_tool_rules(world, chance, [*clients, machine])
    await server.settle()

    items = (await api.get("/access", params={"resource": RESOURCE, "refused": True})).json()["items"]

    reported = {item["name"]: item for item in items}
    tokens = {name: [await token_of(person, client) for client in clients] for name, person in people.items()}
    as_machine = await machine.post(
        "/token", grant_type="client_credentials", resource=RESOURCE, scope=" ".join(SCOPES)
    )
    tokens["Cron"] = [as_machine.json().get("access_token")]
    for name, tried in tokens.items():
        item = reported[name]
        issued = list(filter(None, tried))
        assert item["can_reach"] == bool(issued), item
        assert set(item["scopes"]) == {scope for token in issued for scope in claims_of(token)["scope"].split()}, item
        for tool_name in server.tools if issued else ():
            real = {await real_verdict(server, token, tool_name, amount) for token in issued for amount in (1, 9)}
            said = {verdict for verdict in FROM_LOOSEST if tool_name in item[f"tools_{verdict}"]}
            assert real == said or (not said and tool_name in item["tools_conditional"]), (tool_name, item)
