"""Where one way of getting a token could be used to get round, or crowd out, another."""

import asyncio
import threading

import httpx
import pytest
from joserfc.jwk import ECKey

from authsrv import clock
from authsrv.guard.issuer import token_client
from authsrv.protocol.oauth import grant_types
from authsrv.server.core.db.models import Client, PushedRequest, User
from authsrv.server.manage.apps import clients
from authsrv.server.manage.people import providers
from authsrv.server.manage.servers import resources
from authsrv.server.oauth.authorize import pushed_requests
from authsrv.server.oauth.grant_types import shared_grant
from tests.support import agents
from tests.support.apps import CALLBACK, CHALLENGE, refusal
from tests.support.upstream import BOB, LOGOUT, put, stranger
from tests.support.world import DAY, DOCUMENT, RESOURCE


@pytest.fixture
def corp(world):
    return lambda **options: agents.Enterprise(world, world.add_client(grants=["id_jag"]), **options)


@pytest.mark.parametrize(
    ("limit", "scope"),
    [
        ({}, "notes:read notes:write"),
        ({"scope_groups": {"notes:write": ["hr"]}}, "notes:read"),
        ({"groups": ["hr"]}, None),
        ({"second_factor": True}, None),
    ],
)
async def test_an_exchange_gives_a_machine_nothing_that_is_kept_for_some_users(world, limit, scope):
    world.manage(resources.change, RESOURCE, **limit)
    secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read", "notes:write"]})
    machine = world.add_client(grants=["client_credentials"], resources=[agents.FRONT])
    token = (await machine.post("/token", grant_type="client_credentials")).json()["access_token"]

    answer = await agents.exchange(world, secret, token)
    assert answer.status_code == (200 if scope else 400)
    assert answer.json().get("scope") == scope


async def test_a_token_of_a_client_that_needs_dpop_can_be_exchanged(world, alice):
    secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: ["notes:read"]})
    client = world.add_client(require_dpop=True)
    proof = agents.proof(agents.new_key(), f"{world.issuer}/token")
    issued = await client.redeem(await alice.approve(client.authorization_url(resource=agents.FRONT)), headers=proof)

    assert (await agents.exchange(world, secret, issued.json()["access_token"])).json()["token_type"] == "Bearer"


@pytest.mark.parametrize(
    ("claims", "params"), [({}, {"client_secret": "wrong"}), ({"cnf": {"jkt": "x"}}, {}), ({"resource": DOCUMENT}, {})]
)
async def test_an_id_jag_changes_nothing_until_its_request_has_proved_itself(world, corp, claims, params):
    provider = corp(join_domains=["corp.test"])

    assert (await provider.ask(provider.id_jag(**BOB, **claims), **params)).is_client_error
    assert [user.name for user in world.rows(User)] == ["alice"]


async def test_an_id_jag_from_before_a_logout_stays_dead(world, corp, time):
    provider = corp(join_domains=["corp.test"])
    now = int(clock.now())
    old, skewed = (provider.id_jag(**BOB, iat=now + ahead, exp=now + 3000) for ahead in (0, 10))
    assert (await provider.ask(old)).status_code == 200
    await world.http.post("/providers/corp/logout", data={"logout_token": provider.sign(LOGOUT | {"sub": "b1"})})
    time.advance(600)

    assert refusal(await provider.ask(skewed)) == (400, "invalid_grant")
    assert (await provider.ask(provider.id_jag(**BOB))).status_code == 200
    assert refusal(await provider.ask(old)) == (400, "invalid_grant")


async def test_the_id_jag_that_was_issued_last_decides(world, corp, time):
    provider = corp(join_groups=["staff"])
    member = provider.id_jag(**BOB, groups=["staff"])
    time.advance(60)
    removed = provider.id_jag(**BOB, groups=["other"])
    time.advance(5)

    assert [(await provider.ask(one)).status_code for one in (member, removed, member)] == [200, 400, 400]


async def test_a_shorter_maximum_age_ends_a_personal_token_that_rests_on_it(world, corp, time):
    provider = corp(max_age="90d")
    person = stranger(world)
    await provider.link(stranger(world, "alice"), "corp", sub="a1")
    await provider.sign_in(person, "corp", sub="a1")
    form = {"grant_type": grant_types.PERSONAL, "token": await agents.personal_token(world, person)}
    time.advance(DAY)
    assert (await world.http.post("/token", data=form)).status_code == 200

    provider.configure(max_age="1h")
    assert refusal(await world.http.post("/token", data=form)) == (400, "invalid_grant")


async def test_a_flood_of_pushes_does_not_push_out_a_quiet_networks_request(world, monkeypatch):
    monkeypatch.setattr(pushed_requests, "MAX_STORED", 10)
    device = world.add_client(public=True, grants=["device"])
    started = (await agents.start_device(device)).json()
    form = {"client_id": DOCUMENT, "response_type": "code", "redirect_uri": CALLBACK, "resource": RESOURCE}
    form |= {"code_challenge": CHALLENGE, "code_challenge_method": "S256"}
    for number in range(20):
        http = world.connection(f"203.0.{number % 4}.1")
        uri = (await http.post("/par", data=form)).json()["request_uri"]
        await http.get("/authorize", params={"client_id": DOCUMENT, "request_uri": uri})

    assert len(world.rows(PushedRequest)) == 10
    assert refusal(await agents.poll(device, started)) == (400, "authorization_pending")


async def test_a_flood_of_made_up_personal_tokens_spares_a_known_one(world, alice, guarded, time, monkeypatch):
    monkeypatch.setattr(token_client, "MAX_REFUSED_A_MINUTE", 5)
    guard = guarded()
    token = await agents.personal_token(world, alice)
    assert (await guard.call(token)).status_code == 200
    time.advance(1000)

    assert [(await guard.call(f"authsrv_pat_{n}")).status_code for n in range(7)] == [401] * 5 + [503] * 2
    assert (await guard.call(token)).status_code == 200
    assert guard.asked.count("/token") == 7


async def test_a_denied_machines_document_is_not_fetched(world):
    client = world.publish()
    world.add_rule(DOCUMENT, "trust", grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    world.add_rule(DOCUMENT, "deny")

    answer = await client.post("/token", grant_type="client_credentials", resource=RESOURCE)
    assert refusal(answer) == (400, "unauthorized_client")
    assert world.hosts.lookups == []


@pytest.mark.sql
async def test_a_machine_can_be_disabled_while_it_gets_its_first_token(world, monkeypatch):
    machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])
    under_way = threading.Event()
    hold_off = shared_grant.hold_off_revocations

    def slowly(db):
        hold_off(db)
        if not under_way.is_set():
            under_way.set()
            threading.Event().wait(0.3)  # Lets the admin take their locks.

    monkeypatch.setattr(shared_grant, "hold_off_revocations", slowly)
    disabling = asyncio.to_thread(lambda: under_way.wait(30) and world.manage(clients.disable, machine.id))
    answer, _ = await asyncio.gather(
        machine.post("/token", grant_type="client_credentials", resource=RESOURCE), disabling
    )

    assert [client.disabled for client in world.rows(Client)] == [True]
    assert answer.status_code in (200, 400), answer.text  # Either may win, but neither may fail.
    assert await world.introspect(answer.json().get("access_token", "none")) == {"active": False}


async def test_a_replayed_id_jag_from_a_fast_clock_restores_nothing(world, corp, time):
    provider = corp(join_domains=["corp.test"], admin_groups=["it"])
    now = int(clock.now())
    admin, demoted = (
        provider.id_jag(**BOB, groups=groups, iat=now + 20 + n) for n, groups in enumerate((["it"], ["x"]))
    )
    for assertion in (admin, demoted, admin):
        await provider.ask(assertion)
    assert {user.role for user in world.rows(User)} == {"user"}


async def test_of_equal_networks_the_oldest_push_goes(world, monkeypatch, time):
    monkeypatch.setattr(pushed_requests, "MAX_STORED", 3)
    device = world.add_client(public=True, grants=["device"])
    for first in (11, 12, 13, 99, 14):
        time.advance(1)
        await world.connection(f"{first}.0.0.1").post("/device_authorization", data={"client_id": device.id})
    assert sorted(push.network[:2] for push in world.rows(PushedRequest)) == ["13", "14", "99"]


async def test_a_thief_cannot_hide_behind_a_dpop_key(world, client, alice, time):
    owned = await client.connect(alice)
    key = agents.new_key()
    elsewhere = world.connection("198.51.100.77")

    def steal(tokens):
        return client.refresh(tokens, headers=agents.proof(key, f"{world.issuer}/token"), via=elsewhere)

    stolen = (await steal(owned)).json()
    time.advance(7200)
    assert refusal(await client.refresh(owned)) == refusal(await steal(stolen)) == (400, "invalid_grant")


async def test_a_redirect_on_a_good_host_does_not_earn_the_device_grant(world):
    world.add_rule("good.test", "allow", grants=["device_code"])
    client = await world.register(
        redirect_uris=["https://good.test/cb"], grant_types=[grant_types.CODE, grant_types.DEVICE]
    )
    assert refusal(await agents.start_device(client)) == (400, "unauthorized_client")


async def test_a_client_with_a_secret_cannot_push_with_any_assertion(world):
    client = await world.register(token_endpoint_auth_method="client_secret_post", jwks_uri="https://app.test/jwks")
    client.secret = None
    form = {"response_type": "code", "code_challenge": CHALLENGE, "code_challenge_method": "S256"}
    assert (await client.post("/par", **form, **client.assertion(keyed("x")))).status_code == 401


def keyed(kid):
    return ECKey.generate_key("P-256", {"kid": kid})


@pytest.mark.parametrize("path", ["/introspect", "/revoke"])
async def test_a_key_taken_out_of_a_document_stops_working_everywhere(world, alice, time, path):
    def publish(key):
        return world.publish(token_endpoint_auth_method="private_key_jwt", jwks={"keys": [key.as_dict(private=False)]})

    client = publish(old := keyed("old"))
    tokens = (await client.redeem(await alice.approve(client.authorization_url()), **client.assertion(old))).json()
    publish(keyed("new"))
    time.advance(2 * DAY)
    assert (await client.post(path, token=tokens["refresh_token"], **client.assertion(old))).status_code == 401


async def test_a_device_needs_an_assertion_addressed_to_the_issuer(world, alice):
    key = keyed("k")
    proof = {"token_endpoint_auth_method": "private_key_jwt", "jwks": {"keys": [key.as_dict(private=False)]}}
    client = await world.register(grant_types=[grant_types.CODE, grant_types.DEVICE], **proof)
    world.add_rule(client.id, "trust")
    started = (await agents.start_device(client, **client.assertion(key))).json()
    await alice.decide(await agents.type_code(alice, started["user_code"]))
    form = {"grant_type": grant_types.DEVICE, "device_code": started["device_code"]}
    answers = [
        await client.post("/token", **form, **client.assertion(key, aud=world.issuer + end)) for end in ("/token", "")
    ]
    assert [answer.status_code for answer in answers] == [401, 200]


async def test_a_trusted_issuer_is_no_client_id(world, alice):
    put(world, providers, providers.NewProvider("corp", "id", issuer=DOCUMENT))
    assert "an issuer that it trusts" in (await alice.open(world.publish().authorization_url())).text


@pytest.mark.parametrize("message", [{"result": {}}, {"method": "resources/subscribe", "params": {"uri": "a://b"}}])
async def test_no_message_carries_a_routing_header_for_another(client, alice, guarded, message):
    token = (await client.connect(alice))["access_token"]
    answer = await guarded().call(token, {"jsonrpc": "2.0", "id": 1} | message, mcp_name="delete_note")
    assert answer.json()["error"]["code"] == -32020


async def test_an_id_jag_names_the_resource_even_when_its_clients_document_must_be_fetched(world):
    world.add_resource(agents.FRONT)
    provider = agents.Enterprise(world, world.publish(), join_domains=["corp.test"])
    world.hosts.addresses["app.test"] = OSError("no such host")
    world.instance.fetcher.transport = httpx.AsyncHTTPTransport()  # For the provider, which is on loopback.

    assert refusal(await provider.ask(provider.id_jag(**BOB))) == (503, "temporarily_unavailable")
    assert world.hosts.lookups == ["app.test"]
