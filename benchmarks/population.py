"""Filling a database with many rows, quickly."""

import itertools
import time

from sqlalchemy import insert

from authsrv.core.db.models import Attempt, AuditEntry, Client, Grant, Group, Membership, Resource, RuleRow, User


def _insert(db, model, rows):
    rows = iter(rows)
    while batch := list(itertools.islice(rows, 10_000)):
        db.execute(insert(model.__table__), batch)


def populate(op, users, grants, audit, rules=None):
    db = op.db
    now = time.time()
    clients = max(users // 10, 1)
    resource = db.query(Resource).first()
    kind = {
        "kind": "registered",
        "redirect_uris": ["http://localhost/cb"],
        "auth_methods": ["none"],
        "grant_types": ["authorization_code", "refresh_token"],
    }
    limits = {"resources": [], "scopes": [], "groups": [], "note": "", "approved": False}

    def parties(n):
        return {"client_id": f"{n % clients:024x}", "expires_at": now + 86400 * 30}

    _insert(db, Group, ({"name": f"group{n}"} for n in range(100)))
    _insert(db, User, ({"id": f"u{n}", "name": f"user{n}", "name_key": f"user{n}"} for n in range(users)))
    _insert(db, Membership, ({"user_id": f"u{n}", "group_name": f"group{n % 2}"} for n in range(users)))
    _insert(db, Client, ({"id": f"{n:024x}", "name": f"App {n}", **kind} for n in range(clients)))
    _insert(
        db,
        RuleRow,
        ({"id": str(n), "pattern": f"h{n}.test", "verdict": "allow", **limits} for n in range(rules or users)),
    )
    granted = {
        "resource_id": resource.id,
        "scopes": ["notes:read"],
        "asked_scopes": [],
        "redirect_uri": "http://localhost/cb",
    }
    _insert(db, Grant, ({"user_id": f"u{n % users}", **parties(n), **granted} for n in range(grants)))
    tried = {"outcome": "connected", "step": "token", "resource": resource.url}
    attempts = range(min(grants // 2, 50_000))
    _insert(
        db,
        Attempt,
        ({"id": str(n), "user": f"user{n % users}", "updated_at": now - n, **parties(n), **tried} for n in attempts),
    )
    done = (
        {"actor": f"user:user{n % users}", "action": f"action{n % 9}", "target": f"t{n % 97}"} for n in range(audit)
    )
    _insert(db, AuditEntry, (entry | {"details": {"why": "a benchmark"}} for entry in done))
