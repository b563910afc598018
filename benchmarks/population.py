"""Filling a database with many rows, quickly."""

import itertools
import random
import time

from sqlalchemy import insert

from authsrv.server.core.db.models import Attempt, AuditEntry, Client, Grant, Group, Membership, Resource, RuleRow, User

REDIRECT = "http://localhost/cb"
CODE_FLOW = {
    "redirect_uris": [REDIRECT],
    "auth_methods": ["none"],
    "grant_types": ["authorization_code", "refresh_token"],
}


def _insert(db, model, rows, **in_every_row):
    rows = iter(rows)
    while batch := [row | in_every_row for row in itertools.islice(rows, 10_000)]:
        db.execute(insert(model.__table__), batch)


def _add_users(db, count, groups):
    _insert(db, Group, ({"name": f"group{n}"} for n in range(100)))
    _insert(db, User, ({"id": f"u{n}", "name": f"user{n}", "name_key": f"user{n}"} for n in range(count)))
    _insert(db, Membership, ({"user_id": f"u{n}", "group_name": f"group{n % groups}"} for n in range(count)))


def _add_grants(db, parties, scopes):
    """Each grant has an unexpired access token."""
    now = time.time()
    times = {"expires_at": now + 30 * 86400, "tokens_expire_at": now + 900}
    _insert(db, Grant, parties, scopes=scopes, asked_scopes=[], redirect_uri=REDIRECT, **times)


def populate(op, users, grants, audit, rules=None):
    """Registered clients, a tenth as many as the users, all using the one resource that exists."""
    db = op.db
    now = time.time()
    resource = db.query(Resource).first()
    client_ids = [f"{n:024x}" for n in range(max(users // 10, 1))]

    def client_of(n):
        return client_ids[n % len(client_ids)]

    _add_users(db, users, groups=2)
    clients = ({"id": client_id, "name": f"App {n}"} for n, client_id in enumerate(client_ids))
    _insert(db, Client, clients, kind="registered", **CODE_FLOW)
    patterns = ({"id": str(n), "pattern": f"h{n}.test"} for n in range(rules or users))
    _insert(db, RuleRow, patterns, verdict="allow", resources=[], scopes=[], groups=[], note="", approved=False)
    parties = (
        {"user_id": f"u{n % users}", "client_id": client_of(n), "resource_id": resource.id} for n in range(grants)
    )
    _add_grants(db, parties, ["notes:read"])
    attempts = (
        {"id": str(n), "user": f"user{n % users}", "client_id": client_of(n), "updated_at": now - n}
        for n in range(min(grants // 2, 50_000))
    )
    _insert(
        db, Attempt, attempts, outcome="connected", step="token", resource=resource.url, expires_at=now + 30 * 86400
    )
    entries = (
        {"actor": f"user:user{n % users}", "action": f"action{n % 9}", "target": f"t{n % 97}", "at": now - audit + n}
        for n in range(audit)
    )
    _insert(db, AuditEntry, entries, details={"why": "a benchmark"})


def populate_widely(op, users, clients, resources, grants):
    """Each grant has a random user, client and resource, so almost no two grants are the same case.

    The clients are documents at appN.example.com, and the resources are at mcpN.example.org.
    """
    db = op.db
    chance = random.Random(1)
    client_ids = [f"https://app{n}.example.com/client.json" for n in range(clients)]
    urls = [f"https://mcp{n}.example.org/mcp" for n in range(resources)]

    _add_users(db, users, groups=20)
    named = ({"id": client_id, "name": f"App {n}"} for n, client_id in enumerate(client_ids))
    _insert(db, Client, named, kind="document", pinned=True, **CODE_FLOW)
    servers = (
        {"id": f"r{n}", "url": url, "key": url, "short_name": f"mcp{n}", "secret_digest": str(n)}
        for n, url in enumerate(urls)
    )
    _insert(db, Resource, servers, scopes={"read": "", "write": ""}, default_scopes=[])
    parties = (
        {
            "user_id": f"u{chance.randrange(users)}",
            "client_id": chance.choice(client_ids),
            "resource_id": f"r{chance.randrange(resources)}",
        }
        for _ in range(grants)
    )
    _add_grants(db, parties, ["read", "write"])
