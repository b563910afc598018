"""Every grant type through every withdrawal. A new grant type fails here until it has a row."""

from types import SimpleNamespace

import pytest

from authsrv.protocol.oauth import grant_types
from authsrv.server.access import grant_kinds
from authsrv.server.manage.apps import clients
from authsrv.server.manage.people import users
from authsrv.server.manage.servers import resources
from authsrv.server.oauth.grant_types.registry import GRANT_TYPES
from tests.support import agents
from tests.support.apps import claims_of
from tests.support.portal import open_portal, with_member_token
from tests.support.upstream import stranger
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql

# Each sets the grant up, and returns a function that asks for another token, which would work but for the withdrawal.


async def code(world, alice):
    client = await world.register()
    codes = [await alice.approve(client.authorization_url(state=str(number))) for number in range(2)]
    return lambda: client.redeem(codes.pop())


async def refresh(world, alice):
    client = await world.register()
    tokens = await client.connect(alice)
    return lambda: client.refresh(tokens)


async def machine(world, alice):
    client = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    return lambda: client.post("/token", grant_type="client_credentials", resource=RESOURCE)


async def device(world, alice):
    client = world.add_client(public=True, grants=["device"])
    started = [(await agents.start_device(client)).json() for _ in range(2)]
    for one in started:
        await alice.decide(await agents.type_code(alice, one["user_code"]))
    return lambda: agents.poll(client, started.pop())


async def id_jag(world, alice):
    corp = agents.Enterprise(world, world.add_client(grants=["id-jag"]))
    await corp.link(alice, "corp", sub="a1")
    return corp.ask


async def bound_id_jag(world, alice):
    corp = agents.Enterprise(world, world.add_client(public=True, grants=["id-jag"]))
    key = agents.new_key()
    await corp.link(alice, "corp", sub="a1")
    assertion = corp.id_jag(cnf={"jkt": key.thumbprint()})
    return lambda: corp.ask(
        assertion, grant_type=grant_types.JWT_DPOP, headers=agents.proof(key, f"{world.issuer}/token")
    )


async def workload(world, alice):
    return agents.Platform(world).ask


async def exchange(world, alice):
    secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read"]})
    tokens = await (await world.register()).connect(alice, resource=agents.FRONT)
    return lambda: agents.exchange(world, secret, tokens["access_token"])


async def personal(world, alice):
    form = {"grant_type": grant_types.PERSONAL, "token": await agents.personal_token(world, alice)}
    return lambda: world.http.post("/token", data=form)


async def portal_member(world, alice):
    world.add_resource(agents.FRONT)
    client = await world.register()
    tokens = await client.connect(alice, resource=open_portal(world, RESOURCE, agents.FRONT))

    async def ask():
        return with_member_token(world, await client.refresh(tokens), RESOURCE)

    return ask


async def command_line(world, alice):
    async def ask():
        return agents.command_line_token(world, "alice")

    return ask


ROWS = [
    SimpleNamespace(
        grant_type=grant_type,
        kind=kind,
        set_up=set_up,
        has_user=kind not in (grant_kinds.MACHINE, grant_kinds.WORKLOAD),
    )
    for grant_type, kind, set_up in [
        (grant_types.CODE, grant_kinds.CONSENT, code),
        (grant_types.REFRESH, grant_kinds.CONSENT, refresh),
        (grant_types.CLIENT_CREDENTIALS, grant_kinds.MACHINE, machine),
        (grant_types.DEVICE, grant_kinds.DEVICE, device),
        (grant_types.JWT_BEARER, grant_kinds.ID_JAG, id_jag),
        (grant_types.JWT_DPOP, grant_kinds.ID_JAG, bound_id_jag),
        (grant_types.JWT_BEARER, grant_kinds.WORKLOAD, workload),
        (grant_types.EXCHANGE, grant_kinds.EXCHANGE, exchange),
        (grant_types.PERSONAL, grant_kinds.PERSONAL_TOKEN, personal),
        (grant_types.REFRESH, grant_kinds.PORTAL_MEMBER, portal_member),
        (None, grant_kinds.COMMAND_LINE, command_line),
    ]
]
OF_A_USER = ("user disabled", "group removed")
WITHDRAWALS = {
    "nothing": lambda world, client_id: None,
    "user disabled": lambda world, client_id: world.manage(users.disable, "alice"),
    "group removed": lambda world, client_id: world.manage(users.leave, "alice", ["eng"]),
    "client denied": lambda world, client_id: world.add_rule(client_id, "deny"),
    "client disabled": lambda world, client_id: world.manage(clients.disable, client_id),
    "resource removed": lambda world, client_id: world.manage(resources.remove, RESOURCE),
}


def test_no_grant_type_is_left_out():
    assert {row.grant_type for row in ROWS if row.grant_type} == {
        grant_type.GRANT_TYPE for grant_type in GRANT_TYPES
    } | {grant_types.JWT_DPOP}
    assert {row.kind for row in ROWS} == set(grant_kinds.BY_NAME.values())


@pytest.mark.parametrize("withdrawal", WITHDRAWALS)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.set_up.__name__)
async def test_a_withdrawal_ends_the_token_and_refuses_the_next(world, time, row, withdrawal):
    world.manage(users.join, "alice", ["eng"])
    world.manage(resources.change, RESOURCE, groups=["eng"])
    ask = await row.set_up(world, stranger(world, "alice"))
    first = await ask()
    assert first.status_code == 200, first.text
    claims = claims_of(first.json()["access_token"])

    WITHDRAWALS[withdrawal](world, claims["client_id"])
    time.advance(1)

    applies = withdrawal != "nothing" and (row.has_user or withdrawal not in OF_A_USER)
    listed = [entry["id"] for entry in (await world.http.get("/revocations")).json()["revoked"]]
    assert (claims["gid"] in listed) == applies
    assert (await ask()).status_code == (400 if applies else 200)
