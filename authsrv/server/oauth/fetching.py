"""Fetching a client's document and keys when our copies are stale.

A stranger must never choose what we fetch, so the caller first decides that this request may cause a fetch.
"""

from dataclasses import replace

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import jwt
from authsrv.server.access import revocation
from authsrv.server.access.change import changing
from authsrv.server.clients import changes, documents, lookup
from authsrv.server.core.db.database import FetchFirst
from authsrv.server.core.db.models import Client, Grant
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.oauth import client_auth
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.client_request import ClientRequest

KEY_REFETCH_INTERVAL = 10


def keys_are_stale(client: KnownClient, assertion: jwt.Unverified | None) -> bool:
    """They have expired, or they lack the assertion's key and were not fetched just now."""
    if assertion is None or client.jwks_uri is None:
        return False
    now = clock.now()
    lacks_its_key = assertion.kid not in [key.get("kid") for key in client.keys]
    return client.keys_fresh_until <= now or (lacks_its_key and client.keys_fetched_at + KEY_REFETCH_INTERVAL <= now)


def client_first(request: ClientRequest, client: KnownClient | None) -> FetchFirst:
    """Raise this to leave the transaction and fetch whatever is stale. `client` is our copy, if we have one."""
    client_id = request.credentials.unverified_client_id
    assertion = request.credentials.assertion

    async def fetch() -> None:
        request.client_was_fetched = True
        try:
            await freshen_document(request.instance, client_id)
        except Refusal as refusal:
            _require_last_good_copy(refusal, client.fetched_at if client else 0)
        try:
            await freshen_keys(request.instance, client_id, assertion)
        except Refusal as refusal:
            _require_last_good_copy(refusal, _when_its_key_was_fetched(client, assertion))

    return FetchFirst(fetch)


def _when_its_key_was_fetched(client: KnownClient | None, assertion: jwt.Unverified | None) -> float:
    """0 if we do not have the key that signed the assertion."""
    if client and assertion and assertion.kid in [None, *(key.get("kid") for key in client.keys)]:
        return client.keys_fetched_at
    return 0


def _require_last_good_copy(refusal: Refusal, fetched_at: float) -> None:
    """After a failed fetch, go on with our copy if we may. A 401 would make an outage sign the client's users out."""
    if not isinstance(refusal, documents.TransientRefusal):
        raise replace(refusal, status=401)
    if fetched_at + documents.LAST_GOOD_COPY_LASTS <= clock.now():
        raise replace(refusal, error="temporarily_unavailable", status=503, retry_after=30)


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
    with changing(db, events.SERVER):
        documents.store(db, url, downloaded)


async def freshen_keys(instance: Instance, client_id: str, assertion: jwt.Unverified | None) -> None:
    async def download() -> None:
        client = await instance.database.read(client_auth.find, client_id)
        if client and client.jwks_uri and keys_are_stale(client, assertion):
            keys, lifetime = await documents.download_keys(instance.fetcher, client.jwks_uri)
            await instance.database.write(_store_keys, client_id, client.jwks_uri, keys, lifetime)

    await instance.fetcher.once(f"keys {client_id}", download)


def _store_keys(db: Session, client_id: str, jwks_uri: str, keys: list[dict[str, str]], lifetime: float) -> None:
    client = db.get(Client, client_id)
    if client is None or client.jwks_uri != jwks_uri:
        return
    if not client.keys_fetched_at:
        client.keys = keys  # The first fetch is not a change of keys, so it is not recorded as one.
    # Rotating the keys at a fixed address is routine, so it sends nobody back to review.
    with changes.watching(db, client, events.SERVER, may_hold=False):
        client.keys = keys
    client.keys_fetched_at = clock.now()
    client.keys_fresh_until = clock.now() + lifetime
