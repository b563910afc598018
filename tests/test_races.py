"""Two server processes on one database, asked the same thing at once."""

import asyncio
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from joserfc.jwk import ECKey

from authsrv.core.models import SigningKey
from tests.support.apps import CALLBACK, App
from tests.support.people import PASSWORD, Person
from tests.support.processes import free_port
from tests.support.world import RESOURCE


async def test_two_processes_agree_on_every_single_use(live, http):
    live.add_user("alice")
    live.add_resource(RESOURCE)
    issuer, other = live.serve(), free_port()
    live.serve(port=other, issuer=issuer)
    key = ECKey.generate_key("P-256", {"kid": "k"})
    keyed = {"token_endpoint_auth_method": "private_key_jwt", "jwks": {"keys": [key.as_dict(private=False)]}}
    client_id = (await http().post(f"{issuer}/register", json={"redirect_uris": [CALLBACK], **keyed})).json()[
        "client_id"
    ]
    client, alice = App(http(), issuer, RESOURCE, client_id), Person(http(), "alice", PASSWORD)
    both = [client, App(http(), f"http://localhost:{other}", RESOURCE, client_id)]

    async def twenty(request):
        answers = await asyncio.gather(*map(request, itertools.islice(itertools.cycle(both), 20)))
        return Counter(answer.status_code for answer in answers), [answer.json() for answer in answers]

    code = await alice.approve(client.authorization_url())
    assert (await twenty(lambda one: one.redeem(code, **client.assertion(key))))[0] == {200: 1, 400: 19}

    tokens = (await client.redeem(await alice.approve(client.authorization_url()), **client.assertion(key))).json()
    statuses, replies = await twenty(lambda one: one.refresh(tokens, **client.assertion(key)))
    assert (statuses, len({reply["refresh_token"] for reply in replies})) == ({200: 20}, 1)

    assertion = client.assertion(key)
    assert (await twenty(lambda one: one.refresh(tokens, **assertion)))[0] == {200: 1, 401: 19}


def test_commands_that_start_together_on_an_empty_database_make_one_key(live, new_database):
    live.env |= {f"AUTHSRV_{name.upper()}": str(value) for name, value in new_database(empty=True).items()}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: live.cli("user", "add", f"user{number}"), range(4)))

    live.database = {name: live.env[f"AUTHSRV_{name.upper()}"] for name in live.database}
    assert len(live.cli("user", "list", "--json")) == 4
    assert live.manage(lambda db, _: db.query(SigningKey).count()) == 1
