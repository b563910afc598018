"""Reacting when a client changes what users and admins relied on: its redirects, keys or authentication methods."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv.protocol import jsontext, secret, text
from authsrv.protocol.oauth import patterns, redirects
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Grant
from authsrv.server.core.records import events

_MAX_LISTED = 8


def _comparable_redirect(uri: str) -> str:
    """Drop the port of a loopback redirect. It is ignored when redirects are matched, so it may change freely."""
    redirect = redirects.parse(uri)
    if redirect.url and redirect.kind == "loopback":
        return f"{redirect.scheme}://{redirect.url.host}{redirect.url.target}"
    return redirect.uri


def _key_label(key: dict[str, str]) -> str:
    digest = secret.digest(jsontext.dumps(key).decode())
    return f"{key.get('kid', '')} {digest[:8]}"


def _watched_fields(client: Client) -> dict[str, set[str]]:
    return {
        "redirect_uris": {_comparable_redirect(uri) for uri in client.redirect_uris},
        "auth_methods": set(client.auth_methods),
        "jwks_uri": {client.jwks_uri} if client.jwks_uri else set(),
        "keys": {_key_label(key) for key in client.keys},
    }


def _abbreviate(values: set[str]) -> list[str]:
    listed = [text.clean(value) for value in sorted(values)[:_MAX_LISTED]]
    if len(values) > _MAX_LISTED:
        listed.append(f"and {len(values) - _MAX_LISTED} more")
    return listed


@contextmanager
def watching(db: Session, client: Client, actor: str, *, may_hold: bool = True) -> Iterator[None]:
    """Wrap an update of a stored client's metadata.

    If a watched field changes, remembered consent is forgotten and the change is reported. If `may_hold` is true,
    the client may also be held for an admin's review.
    """
    before = _watched_fields(client)
    yield
    after = _watched_fields(client)
    difference = {
        name: {"removed": _abbreviate(before[name] - after[name]), "added": _abbreviate(after[name] - before[name])}
        for name in before
        if before[name] != after[name]
    }
    if not difference:
        return
    db.execute(update(Grant).where(Grant.client_id == client.id, Grant.remembered).values(remembered=False))
    if may_hold and _change_needs_review(db, client):
        client.changed = True
    # A client that still expires has never had a grant. Its changes are not reported, or anyone could fill the log.
    if client.expires_at is None:
        events.audit(db, actor, "client.change", client.id, **difference)
        summary = f"{client.id} changed its {' and '.join(difference)}."
        events.notify(db, "client.changed", summary, client_id=client.id, changes=difference)


def _change_needs_review(db: Session, client: Client) -> bool:
    book = rulebook.load(db)
    if client.kind == "registered":
        # A rule for this client was written for its old redirects, and the new ones could send codes anywhere.
        return client.id in book.rules
    matching = [rule for pattern in patterns.for_document(client.id) for rule in book.rules.get(pattern, ())]
    return book.options.review_changes and any(rule.verdict == "trust" or rule.approved for rule in matching)
