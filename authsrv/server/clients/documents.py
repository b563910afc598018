"""Downloading what a client publishes: its metadata document, and the keys that it points to."""

import re
from dataclasses import asdict, dataclass
from typing import Literal, Protocol

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.outbound.fetch import Fetcher, FetchError
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import caching, jwt
from authsrv.protocol.reasons import Reason
from authsrv.server.clients import changes, lookup, metadata
from authsrv.server.core.db.models import Client
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.records import events

MAX_BYTES = 64 * 1024
LAST_GOOD_COPY_LASTS = 7 * 86400
_JSON_TYPE = re.compile(r"application/([\w.+-]+\+)?json")
_ETAG = re.compile(r"[\x21-\x7e]{1,200}")
_REMEDIES = {
    "barred address": "If that network is yours and may be reached, add it to AUTHSRV_FETCH_ALLOW_NETWORKS.",
    "unreachable": "Check that this server can reach the URL, or pin a copy with `authsrv client pin`.",
}


class TransientRefusal(Refusal):
    """A download failed for a reason that may be temporary. Existing grants keep working with the last good copy."""


class WrongIdRefusal(Refusal):
    """The URL now serves another client's document."""


@dataclass(frozen=True)
class Download:
    metadata: metadata.Metadata | None
    """None if the server said that the stored copy is still current."""
    etag: str | None
    lifetime: float


class StoredCopy(Protocol):
    """A client's row, in any of the forms in which it is read."""

    @property
    def kind(self) -> str: ...
    @property
    def pinned(self) -> bool: ...
    @property
    def fresh_until(self) -> float: ...


def is_stale(client: StoredCopy) -> bool:
    return client.kind == "document" and not client.pinned and client.fresh_until <= clock.now()


async def download(fetcher: Fetcher, url: str, etag: str | None) -> Download:
    """Fetch and validate a client's metadata document. `etag` is that of the stored copy, if there is one."""
    try:
        fetched = await fetcher.get(url, accept="application/json", limit=MAX_BYTES, etag=etag)
        lifetime = caching.lifetime(fetched.headers, clock.now())
        if fetched.status == 304:
            return Download(None, etag, lifetime)
        # Some hosts serve their users' uploads as text or images. An upload must not pass for that host's own client.
        media_type = fetched.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not _JSON_TYPE.fullmatch(media_type):
            raise InputError("it is not served as application/json")
        parsed = metadata.parse_document(fetched.body, url)
        new_etag = fetched.headers.get("etag", "")
        return Download(parsed, new_etag if _ETAG.fullmatch(new_etag) else None, lifetime)
    except (FetchError, InputError) as error:
        raise _refusal("document", url, error) from None


async def download_keys(fetcher: Fetcher, url: str) -> tuple[list[dict[str, str]], float]:
    """Fetch a client's key set. Return its usable keys, and the number of seconds for which to cache them."""
    try:
        fetched = await fetcher.get(url, accept=jwt.KEY_SET_TYPES, limit=MAX_BYTES)
        keys = jwt.public_keys(jsontext.load_object(fetched.body))
    except (FetchError, InputError) as error:
        raise _refusal("key set", url, error) from None
    return keys, caching.lifetime(fetched.headers, clock.now())


def _refusal(what: Literal["document", "key set"], url: str, error: FetchError | InputError) -> Refusal:
    default_remedy = f"The client's makers must correct the {what}. Until then, you can pin a corrected document."
    unreachable: Reason = "unreachable document" if what == "document" else "unreachable key set"
    unusable: Reason = "unusable document" if what == "document" else "unusable key set"
    if isinstance(error, FetchError):
        refusal_class = TransientRefusal if error.transient else Refusal
        return refusal_class(
            "invalid_client",
            f"The app's {what} could not be loaded: {error.public}.",
            reason="barred address" if error.reason == "barred address" else unreachable,
            remedy=error.remedy or _REMEDIES.get(error.reason, default_remedy),
            detail=f"{url}: {error.detail}",
        )
    description = f"The app's {what} cannot be used: {error}."
    if isinstance(error, metadata.WrongIdError) and error.claimed:
        return WrongIdRefusal(
            "invalid_client",
            description,
            reason="document id differs",
            remedy=default_remedy,
            sent=error.claimed,
            expected=url,
        )
    return Refusal("invalid_client", description, reason=unusable, remedy=default_remedy, detail=url)


def store(db: Session, url: str, download: Download) -> None:
    """Create or update a document client from a download. A pinned client is left unchanged."""
    if download.metadata and db.get(Client, url) is None:
        expires_at = lookup.make_room(db, "document")
        # Another process may be storing the same document, in which case this inserts nothing.
        insert_new(db, Client, id=url, kind="document", expires_at=expires_at, **asdict(download.metadata))
    client = db.get(Client, url, with_for_update={"key_share": True})
    if client is None or client.pinned:
        return
    if download.metadata:
        with changes.watching(db, client, events.SERVER):
            download.metadata.apply(client)
    now = clock.now()
    client.etag = download.etag
    client.fetched_at = now
    client.fresh_until = now + download.lifetime
    if client.expires_at is not None:
        client.expires_at = max(client.expires_at, now + lookup.UNUSED_LIFETIME)
