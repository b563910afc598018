"""Keeping clients' documents and keys fresh. The caller has already decided that this client may cause a fetch."""

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import revocation
from authsrv.access.reconcile import reconcile
from authsrv.clients import changes, documents, lookup
from authsrv.core.db.models import Client, Grant
from authsrv.core.instance import Instance
from authsrv.core.records import events
from authsrv.protocol import jwt

KEY_REFETCH_INTERVAL = 10


async def freshen_document(instance: Instance, url: str) -> None:
    async def download() -> None:
        # Read here, not by the caller: a fetch that ended a moment ago may have done the work.
        known = await instance.database.read(lookup.find, url)
        if known and not documents.is_stale(known):
            return
        try:
            downloaded = await documents.download(instance.fetcher, url, known.etag if known else None)
        except documents.WrongIdRefusal:
            why = "the app's document names another client"
            await instance.database.write(revocation.revoke_grants, events.SERVER, why, Grant.client_id == url)
            raise
        await instance.database.write(_store_document, url, downloaded)

    await instance.fetcher.once(f"document {url}", download)


def _store_document(db: Session, url: str, downloaded: documents.Download) -> None:
    def judged_by() -> object:
        client = db.get(Client, url)
        return client and (client.changed, client.redirect_uris)

    before = judged_by()
    documents.store(db, url, downloaded)
    if before and before != judged_by():
        reconcile(db, events.SERVER, Grant.client_id == url)


def keys_are_due(client: Client, assertion: jwt.Unverified | None) -> bool:
    """Stale keys are fetched again, and so, now and then, are keys that lack the assertion's."""
    if assertion is None or client.jwks_uri is None:
        return False
    unknown = assertion.kid not in [key.get("kid") for key in client.keys]
    now = clock.now()
    return client.keys_fresh_until <= now or (unknown and client.keys_fetched_at + KEY_REFETCH_INTERVAL <= now)


async def freshen_keys(instance: Instance, client_id: str, assertion: jwt.Unverified | None) -> None:
    async def download() -> None:
        client = await instance.database.read(lookup.find, client_id)
        if client and client.jwks_uri and keys_are_due(client, assertion):
            keys, lifetime = await documents.download_keys(instance.fetcher, client.jwks_uri)
            await instance.database.write(_store_keys, client_id, client.jwks_uri, keys, lifetime)

    await instance.fetcher.once(f"keys {client_id}", download)


def _store_keys(db: Session, client_id: str, source: str, keys: list[dict[str, str]], lifetime: float) -> None:
    client = db.get(Client, client_id)
    if client is None or client.jwks_uri != source:
        return
    if not client.keys_fetched_at:
        client.keys = keys
    # Rotating the keys at a fixed address is routine, so it sends nobody back to review.
    with changes.watching(db, client, events.SERVER, may_hold=False):
        client.keys = keys
    client.keys_fetched_at, client.keys_fresh_until = clock.now(), clock.now() + lifetime
