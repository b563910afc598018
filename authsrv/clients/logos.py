"""Logos, which we fetch and serve ourselves, so that a client can neither track users nor swap the image."""

import re

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from authsrv import clock
from authsrv.core.db.models import Client, Logo
from authsrv.core.db.statements import upsert
from authsrv.core.instance import Instance
from authsrv.core.outbound.fetch import FetchError
from authsrv.protocol import secret

MAX_BYTES = 256 * 1024
# Known by their first bytes, whatever the server calls them. SVG is absent because it can hold script.
_RASTER = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBPVP8", re.DOTALL),
}


def _source(client: Client | None) -> str | None:
    """A registered client's logo would prove nothing, and a pinned document causes no fetch."""
    return client.details.get("logo_uri") if client and client.kind == "document" and not client.pinned else None


def _due(db: Session, client_id: str) -> str | None:
    source, logo = _source(db.get(Client, client_id)), db.get(Logo, client_id)
    return None if logo and logo.source == source and logo.fresh_until > clock.now() else source


async def freshen(instance: Instance, client_id: str) -> None:
    """A logo that cannot be had is simply not shown."""

    async def download() -> None:
        source = await instance.database.read(_due, client_id)
        if source is None:
            return
        try:
            image = (await instance.fetcher.get(source, accept=", ".join(_RASTER), limit=MAX_BYTES)).body or b""
        except FetchError:
            image = b""
        await instance.database.write(_store, client_id, source, image)

    await instance.fetcher.once(f"logo {client_id}", download)


def _store(db: Session, client_id: str, source: str, image: bytes) -> None:
    media_type = next((name for name, start in _RASTER.items() if start.match(image)), None)
    values = {
        "id": secret.new_id(),
        "source": source,
        "media_type": media_type,
        "image": image if media_type else b"",
        "fresh_until": clock.now() + (86400 if media_type else 3600),
    }
    if db.get(Client, client_id):
        insert = upsert(db, Logo).values(client_id=client_id, **values)
        db.execute(insert.on_conflict_do_update(index_elements=[Logo.client_id], set_=values))


def id_for(db: Session, client: Client) -> str | None:
    logo = db.get(Logo, client.id)
    return logo.id if logo and logo.media_type and logo.source == client.details.get("logo_uri") else None


def find(db: Session, logo_id: str) -> Logo | None:
    return db.scalar(select(Logo).where(Logo.id == logo_id, Logo.media_type.is_not(None)).options(undefer(Logo.image)))
