"""Keeping clients' documents and keys fresh. The caller has already decided that this client may cause a fetch."""

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import documents, lookup
from authsrv.core import events
from authsrv.core.instance import Instance
from authsrv.core.models import Client, Grant
from authsrv.oauth import revocation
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
        await instance.database.write(documents.store, url, downloaded)

    await instance.fetcher.once(f"document {url}", download)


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
            await instance.database.write(_store_keys, client, keys, lifetime)

    await instance.fetcher.once(f"keys {client_id}", download)


def _store_keys(db: Session, client: Client, keys: list[dict[str, str]], lifetime: float) -> None:
    now = clock.now()
    unchanged = update(Client).where(Client.id == client.id, Client.jwks_uri == client.jwks_uri)
    db.execute(unchanged.values(keys=keys, keys_fetched_at=now, keys_fresh_until=now + lifetime))
