"""When a client changes what users and admins relied on: its redirects, its keys or how it authenticates."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv.clients import rulebook
from authsrv.core.db.models import Client, Grant
from authsrv.core.records import events
from authsrv.protocol import jsontext, patterns, redirects, secret, text


def _relied_on(client: Client) -> dict[str, set[str]]:
    # A loopback port is never compared, so a change of one is no change.
    places = (redirects.parse(uri) for uri in client.redirect_uris)
    return {
        "redirect_uris": {
            f"{one.scheme}://{one.url.host}{one.url.target}" if one.url and one.kind == "loopback" else one.uri
            for one in places
        },
        "auth_methods": set(client.auth_methods),
        "jwks_uri": {client.jwks_uri} if client.jwks_uri else set(),
        "keys": {f"{key.get('kid', '')} {secret.digest(jsontext.dumps(key).decode())[:8]}" for key in client.keys},
    }


def _brief(values: set[str]) -> list[str]:
    return [text.clean(value) for value in sorted(values)[:8]] + [f"and {len(values) - 8} more"] * (len(values) > 8)


@contextmanager
def watching(db: Session, client: Client, actor: str, *, may_hold: bool = True) -> Iterator[None]:
    """Around any update of a known client's metadata."""
    before = _relied_on(client)
    yield
    after = _relied_on(client)
    difference = {
        name: {"removed": _brief(before[name] - after[name]), "added": _brief(after[name] - before[name])}
        for name in before
        if before[name] != after[name]
    }
    if not difference:
        return
    db.execute(update(Grant).where(Grant.client_id == client.id, Grant.remembered).values(remembered=False))
    if may_hold and _returns_to_review(db, client):
        client.changed = True
    if client.expires_at is None:  # Else it never had a grant, and a stranger could fill the log.
        events.audit(db, actor, "client.change", client.id, **difference)
        summary = f"{client.id} changed its {' and '.join(difference)}."
        events.notify(db, "client.changed", summary, client_id=client.id, changes=difference)


def _returns_to_review(db: Session, client: Client) -> bool:
    book = rulebook.load(db)
    if client.kind == "registered":
        # A rule that names it was given for the redirects that it had; it could now send codes anywhere.
        return client.id in book.rules
    matching = [rule for pattern in patterns.for_document(client.id) for rule in book.rules.get(pattern, ())]
    return book.options.review_changes and any(rule.verdict == "trust" or rule.approved for rule in matching)
