"""Logos, which we fetch and serve ourselves, so that a client can neither track users nor swap the image."""

import re

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from authsrv import clock
from authsrv.outbound.fetch import FetchError
from authsrv.protocol import secret
from authsrv.server.core.db.models import Client, Logo
from authsrv.server.core.db.statements import dialect_insert
from authsrv.server.core.instance import Instance

MAX_BYTES = 256 * 1024
LIFETIME = 86400
RETRY_AFTER = 3600
# The format is recognised by its first bytes, whatever the Content-Type says. SVG is left out, as it can hold script.
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBPVP8", re.DOTALL),
}


def _logo_uri(client: Client | None) -> str | None:
    """Return the URL of the client's logo, if we may fetch it.

    A registered client's logo would prove nothing, and nothing is ever fetched for a pinned document.
    """
    if client is None or client.kind != "document" or client.pinned:
        return None
    return client.details.get("logo_uri")


def _uri_to_fetch(db: Session, client_id: str) -> str | None:
    """Return the URL of the client's logo, unless the stored copy is still fresh."""
    source = _logo_uri(db.get(Client, client_id))
    logo = db.get(Logo, client_id)
    if logo and logo.source == source and logo.fresh_until > clock.now():
        return None
    return source


async def freshen(instance: Instance, client_id: str) -> None:
    """Fetch the client's logo if it is missing or stale. A failure is no error: the logo is just not shown."""

    async def download() -> None:
        source = await instance.database.read(_uri_to_fetch, client_id)
        if source is None:
            return
        try:
            fetched = await instance.fetcher.get(source, accept=", ".join(_SIGNATURES), limit=MAX_BYTES)
            image = fetched.body
        except FetchError:
            image = b""
        await instance.database.write(_store, client_id, source, image)

    await instance.fetcher.once(f"logo {client_id}", download)


def _store(db: Session, client_id: str, source: str, image: bytes) -> None:
    """Store an image. One that is unusable is stored empty, so that it is not fetched again for a while."""
    media_type = next((name for name, signature in _SIGNATURES.items() if signature.match(image)), None)
    values = {
        "id": secret.new_id(),
        "source": source,
        "media_type": media_type,
        "image": image if media_type else b"",
        "fresh_until": clock.now() + (LIFETIME if media_type else RETRY_AFTER),
    }
    if db.get(Client, client_id):
        insert = dialect_insert(db, Logo).values(client_id=client_id, **values)
        db.execute(insert.on_conflict_do_update(index_elements=[Logo.client_id], set_=values))


def id_for(db: Session, client: Client) -> str | None:
    """Return the id under which the client's current logo is served, or None if it has no usable logo."""
    logo = db.get(Logo, client.id)
    if logo and logo.media_type and logo.source == client.details.get("logo_uri"):
        return logo.id
    return None


def find(db: Session, logo_id: str) -> Logo | None:
    return db.scalar(select(Logo).where(Logo.id == logo_id, Logo.media_type.is_not(None)).options(undefer(Logo.image)))
