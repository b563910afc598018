"""The clients that could ask for a user's or a machine's token, whether or not any has yet.

A rule may stand for any number of clients. One example is made for each, which policy judges like all the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.oauth import grant_types, patterns
from authsrv.server.access import facts, grant_kinds
from authsrv.server.access.facts import ClientFacts, ProviderFacts
from authsrv.server.access.grant_kinds import GrantKind
from authsrv.server.clients.rulebook import PolicyRules
from authsrv.server.core.db.models import Client, Provider, Workload
from authsrv.server.core.db.statements import among

_SIGNS_USERS_IN = (grant_types.CODE,)
_EXAMPLE = "any-app.invalid"


@dataclass(frozen=True)
class Way:
    """A client, and the kind of grant that it would ask for."""

    client: ClientFacts
    kind: GrantKind
    provider: ProviderFacts | None = None


UNKNOWN_APP = Way(ClientFacts(f"https://{_EXAMPLE}/c", "document", grant_types=_SIGNS_USERS_IN), grant_kinds.CONSENT)
"""No rule names it."""
TRUSTED_APP = Way(ClientFacts("", "static", grant_types=_SIGNS_USERS_IN), grant_kinds.CONSENT)
"""Policy has nothing against it, so whatever refuses it is about the user."""


def for_users(db: Session, book: PolicyRules) -> list[Way]:
    """All but UNKNOWN_APP."""
    providers = [one for one in facts.read_all(db, Provider).values() if one.vouch_clients]
    named = {*filter(patterns.is_exact, book.rules), *(id_ for one in providers for id_ in one.vouch_clients)}
    stored = facts.read_all(db, Client, (Client.kind == "static") | among(db, Client.id, named))
    personal_id = grant_types.PERSONAL_CLIENT_ID
    ways = [Way(stored.pop(personal_id, ClientFacts(personal_id, "static")), grant_kinds.PERSONAL_TOKEN)]
    for client in (*stored.values(), *_examples(book, stored)):
        if grant_types.CODE in client.grant_types:
            ways.append(Way(client, grant_kinds.CONSENT))
        if grant_types.DEVICE in client.grant_types:
            ways.append(Way(client, grant_kinds.DEVICE))
    for provider in providers:
        ways += [Way(stored[id_], grant_kinds.ID_JAG, provider) for id_ in provider.vouch_clients if id_ in stored]
    return ways


def _examples(book: PolicyRules, stored: dict[str, ClientFacts]) -> Iterator[ClientFacts]:
    for pattern in book.rules.keys() - stored.keys():
        if pattern.startswith("https://"):
            yield ClientFacts(pattern.replace("*", _EXAMPLE), "document", grant_types=_SIGNS_USERS_IN)
        elif patterns.names_a_host(pattern):
            yield ClientFacts(f"https://{pattern.replace('*', _EXAMPLE)}/c", "document", grant_types=_SIGNS_USERS_IN)
        elif pattern == patterns.LOOPBACK:  # Apps that have registered stay, even if registration is now off.
            for host in ("127.0.0.1", "[::1]", "localhost"):
                yield ClientFacts(_EXAMPLE, "registered", (f"http://{host}/callback",), _SIGNS_USERS_IN)
        elif not patterns.is_exact(pattern):
            redirect = f"{pattern.removeprefix('scheme:')}://{_EXAMPLE}/callback"
            yield ClientFacts(_EXAMPLE, "registered", (redirect,), _SIGNS_USERS_IN)


def machines(db: Session, book: PolicyRules) -> list[Way]:
    """In the order of their clients' ids."""
    given_by_rule = {rule.pattern for rule in book.all() if grant_types.CLIENT_CREDENTIALS in rule.grants}
    documents = {pattern for pattern in given_by_rule if pattern.startswith("https://")}
    stored = facts.read_all(db, Client, (Client.kind == "static") | among(db, Client.id, documents))
    workloads = set(db.scalars(select(Workload.client_id)))
    ways = [Way(stored.get(id_) or ClientFacts(id_, "document"), grant_kinds.MACHINE) for id_ in documents]
    for client in stored.values():
        if client.id in workloads:
            ways.append(Way(client, grant_kinds.WORKLOAD))
        elif client.kind == "static" and grant_types.CLIENT_CREDENTIALS in client.grant_types:
            ways.append(Way(client, grant_kinds.MACHINE))
    return sorted(ways, key=lambda way: way.client.id)
