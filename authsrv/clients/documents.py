"""Downloading what a client publishes: its metadata document, and the keys that it points to."""

import re
from dataclasses import asdict, dataclass
from typing import Literal, Protocol

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import changes, lookup, metadata
from authsrv.core.db.models import Client
from authsrv.core.db.statements import insert_new
from authsrv.core.outbound.fetch import Fetcher, FetchError
from authsrv.core.records import events
from authsrv.protocol import caching, jsontext, jwt
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.reasons import Reason

MAX_BYTES = 64 * 1024
LAST_GOOD_COPY_LASTS = 7 * 86400
_JSON_TYPE = re.compile(r"application/([\w.+-]+\+)?json")
_ETAG = re.compile(r"[\x21-\x7e]{1,200}")
_REMEDIES = {
    "barred address": "If that network is yours and may be reached, add it to AUTHSRV_FETCH_ALLOW_NETWORKS.",
    "unreachable": "Check that this server can reach the URL, or pin a copy with `authsrv client pin`.",
}


class TransientRefusal(Refusal):
    """A failed download that may pass. Existing grants go on with the last good copy."""


class WrongIdRefusal(Refusal):
    """The URL now serves another client's document."""


@dataclass(frozen=True)
class Download:
    metadata: metadata.Metadata | None
    """Absent when the stored copy is still good."""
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
    try:
        fetched = await fetcher.get(url, accept="application/json", limit=MAX_BYTES, etag=etag)
        lifetime = caching.lifetime(fetched.headers, clock.now())
        if fetched.body is None:
            return Download(None, etag, lifetime)
        # A host that serves its users' uploads as text or images must not lend them its name.
        if not _JSON_TYPE.fullmatch(fetched.headers.get("content-type", "").partition(";")[0].strip().lower()):
            raise InputError("it is not served as application/json")
        etag = fetched.headers.get("etag", "")
        return Download(metadata.parse_document(fetched.body, url), etag if _ETAG.fullmatch(etag) else None, lifetime)
    except (FetchError, InputError) as error:
        raise _refusal("document", url, error) from None


async def download_keys(fetcher: Fetcher, url: str) -> tuple[list[dict[str, str]], float]:
    try:
        fetched = await fetcher.get(url, accept="application/json", limit=MAX_BYTES)
        keys = jwt.public_keys(jsontext.load_object(fetched.body or b""))
    except (FetchError, InputError) as error:
        raise _refusal("key set", url, error) from None
    return keys, caching.lifetime(fetched.headers, clock.now())


def _refusal(what: Literal["document", "key set"], url: str, error: FetchError | InputError) -> Refusal:
    ask_makers = f"The client's makers must mend the {what}. Until then, you can pin a corrected document."
    unreachable: Reason = "unreachable document" if what == "document" else "unreachable key set"
    unusable: Reason = "unusable document" if what == "document" else "unusable key set"
    if isinstance(error, FetchError):
        return (TransientRefusal if error.transient else Refusal)(
            "invalid_client",
            f"The app's {what} could not be loaded: {error.public}.",
            reason="barred address" if error.reason == "barred address" else unreachable,
            remedy=_REMEDIES.get(error.reason, ask_makers),
            detail=f"{url}: {error.detail}",
        )
    description = f"The app's {what} cannot be used: {error}."
    if isinstance(error, metadata.WrongIdError) and error.claimed:
        return WrongIdRefusal(
            "invalid_client",
            description,
            reason="document id differs",
            remedy=ask_makers,
            sent=error.claimed,
            expected=url,
        )
    return Refusal("invalid_client", description, reason=unusable, remedy=ask_makers, detail=url)


def store(db: Session, url: str, download: Download) -> None:
    if download.metadata and db.get(Client, url) is None:
        # Another process may be storing the same document.
        insert_new(
            db,
            Client,
            id=url,
            kind="document",
            expires_at=lookup.make_room(db, "document"),
            **asdict(download.metadata),
        )
    client = db.get(Client, url, with_for_update={"key_share": True})
    if client is None or client.pinned:
        return
    if download.metadata:
        with changes.watching(db, client, events.SERVER):
            download.metadata.apply(client)
    now = clock.now()
    client.etag, client.fetched_at, client.fresh_until = download.etag, now, now + download.lifetime
    if client.expires_at is not None:
        client.expires_at = max(client.expires_at, now + lookup.UNUSED_LIFETIME)
