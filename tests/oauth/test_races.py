"""Two server processes on one database, asked the same thing at once."""

import asyncio
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from joserfc.jwk import ECKey

from authsrv.server.core.db.models import SigningKey
from tests.support.apps import CALLBACK, App
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port
from tests.support.sdk import RawSession, static_app
from tests.support.world import RESOURCE

pytestmark = pytest.mark.sql


async def test_two_processes_agree_on_every_single_use(live, http):
    live.add_user("alice")
    live.add_resource(RESOURCE)
    issuer = live.serve()
    other_port = free_port()
    live.serve(port=other_port, issuer=issuer)
    key = ECKey.generate_key("P-256", {"kid": "k"})
    key_metadata = {"token_endpoint_auth_method": "private_key_jwt", "jwks": {"keys": [key.as_dict(private=False)]}}
    registration = await http().post(f"{issuer}/register", json={"redirect_uris": [CALLBACK], **key_metadata})
    client_id = registration.json()["client_id"]
    client = App(http(), issuer, RESOURCE, client_id)
    alice = Person(http(), "alice", PASSWORD)
    both = [client, App(http(), f"http://localhost:{other_port}", RESOURCE, client_id)]

    async def send_twenty(request):
        """Send the request 20 times at once, half to each process. Return the count of each status, and the bodies."""
        answers = await asyncio.gather(*map(request, itertools.islice(itertools.cycle(both), 20)))
        return Counter(answer.status_code for answer in answers), [answer.json() for answer in answers]

    code = await alice.approve(client.authorization_url())
    statuses, _ = await send_twenty(lambda app: app.redeem(code, **client.assertion(key)))
    assert statuses == {200: 1, 400: 19}

    tokens = (await client.redeem(await alice.approve(client.authorization_url()), **client.assertion(key))).json()
    statuses, replies = await send_twenty(lambda app: app.refresh(tokens, **client.assertion(key)))
    assert statuses == {200: 20}
    assert len({reply["refresh_token"] for reply in replies}) == 1

    assertion = client.assertion(key)
    statuses, _ = await send_twenty(lambda app: app.refresh(tokens, **assertion))
    assert statuses == {200: 1, 401: 19}


def test_commands_that_start_together_on_an_empty_database_make_one_key(live, new_database):
    live.env |= {f"AUTHSRV_{name.upper()}": str(value) for name, value in new_database(empty=True).items()}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: live.cli("user", "add", f"user{number}"), range(4)))

    live.database = {name: live.env[f"AUTHSRV_{name.upper()}"] for name in live.database}
    assert len(live.cli("user", "list", "--json")) == 4
    assert live.manage(lambda op: op.db.query(SigningKey).count()) == 1


async def test_a_flow_can_change_replica_at_every_step(live, http):
    live.add_user("alice")
    issuer = live.serve()
    ports = [live.port, free_port()]
    live.serve(port=ports[1], issuer=issuer)
    url = live.serve_app("tests.servers.whoami", SDK="mcp2")  # It follows the first replica.
    live.add_resource(url)
    turns = itertools.cycle(ports)
    used_ports = []

    async def use_next_replica(request):
        request.url = request.url.copy_with(port=next(turns))
        used_ports.append(request.url.port)

    hooks = {"event_hooks": {"request": [use_next_replica]}}
    alice = Person(http(**hooks), "alice", PASSWORD)
    client = static_app(live, http(**hooks), url)
    submit = alice.submit
    alice.submit = lambda *args, **fields: submit(*args, headers={"origin": issuer}, **fields)
    tokens = await client.connect(alice)
    session = await RawSession(http(), url, tokens["access_token"]).open()
    assert used_ports == (ports * 3)[:5]

    await client.post("/revoke", token=tokens["refresh_token"])
    await asyncio.sleep(2)

    assert used_ports[-1] == ports[1]
    assert (await session.send("ping")).status_code == 401
