"""Managing clients."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.clients import changes, documents, lookup, metadata
from authsrv.core import events
from authsrv.core.models import Client, Grant
from authsrv.manage.effects import Effect
from authsrv.oauth import revocation
from authsrv.oauth.grants import GRANT_TYPES
from authsrv.oauth.reconcile import reconcile
from authsrv.protocol import redirects, scopes, secret, text
from authsrv.protocol.errors import InputError


@dataclass(frozen=True)
class StaticClient:
    name: str
    public: bool = False
    redirect_uris: Sequence[str] = ()
    grants: Sequence[str] = ()
    resources: Sequence[str] = ()
    scopes: Sequence[str] = ()
    refresh: bool = True
    unsafe_without_pkce: bool = False


def add(db: Session, actor: str, wanted: StaticClient) -> tuple[Client, str | None]:
    """Returns the client and its secret, which is not stored."""
    if not text.clean(wanted.name):
        raise InputError("a client needs a name")
    if wanted.unsafe_without_pkce and wanted.public:
        raise InputError("only a client with a secret can do without PKCE")
    client_secret = None if wanted.public else secret.new("authsrv_cs_")
    client = Client(
        id=secret.new_id(),
        kind="static",
        name=text.clean(wanted.name, 80),
        redirect_uris=_check_redirects(wanted.redirect_uris),
        auth_methods=[metadata.NONE] if wanted.public else list(metadata.SECRET_METHODS),
        grant_types=_check_grants(wanted),
        secret_digest=secret.digest(client_secret) if client_secret else None,
        only_resources=[resources.named(db, url).key for url in wanted.resources] or None,
        only_scopes=[scopes.check_name(name) for name in scopes.split(" ".join(wanted.scopes))] or None,
        unsafe_without_pkce=wanted.unsafe_without_pkce,
    )
    if metadata.CODE in client.grant_types and not client.redirect_uris:
        raise InputError("a client that users sign in to needs a redirect URI, such as http://127.0.0.1/callback")
    db.add(client)
    events.audit(db, actor, "client.add", client.id, name=client.name, redirect_uris=client.redirect_uris)
    return client, client_secret


def _check_redirects(typed: Sequence[str]) -> list[str]:
    if len(typed) > metadata.MAX_REDIRECTS:
        raise InputError(f"a client may have at most {metadata.MAX_REDIRECTS} redirects")
    checked = []
    for uri in typed:
        try:
            checked.append(redirects.parse_registered(uri.strip()).uri)
        except InputError as error:
            raise InputError(f"{uri!r} cannot be a redirect: {error}") from None
    return list(dict.fromkeys(checked))


def _check_grants(wanted: StaticClient) -> list[str]:
    grants = {name.strip().lower().replace("-", "_") for name in wanted.grants} or {metadata.CODE}
    for name in grants.difference(GRANT_TYPES):
        raise InputError(f"{name!r} is not a grant type; choose from {', '.join(GRANT_TYPES)}")
    if metadata.REFRESH in grants and (metadata.CODE not in grants or not wanted.refresh):
        raise InputError("refresh_token goes only with authorization_code, and not with --no-refresh")
    if metadata.CODE in grants and wanted.refresh:
        grants.add(metadata.REFRESH)
    return sorted(grants)


def pin(db: Session, actor: str, issuer: str, url: str, document: bytes | None) -> Client:
    """Use this copy, or else the one that we have, and never fetch the document. That earns the client no trust."""
    url = url.strip()
    lookup.check_document_id(db, issuer, url)
    client = db.get(Client, url)
    if document is None:
        client = lookup.named(db, url)
    elif client is None:
        client = Client(id=url, kind="document")
        _parse_file(document, url).apply(client)
        db.add(client)
    else:
        with changes.watching(db, client, actor, may_hold=False):
            _parse_file(document, url).apply(client)
    client.pinned, client.expires_at, client.etag, client.fresh_until = True, None, None, 0
    events.audit(db, actor, "client.pin", url, redirect_uris=client.redirect_uris)
    reconcile(db, actor, Grant.client_id == url)
    return client


def _parse_file(document: bytes, url: str) -> metadata.Metadata:
    if len(document) > documents.MAX_BYTES:
        raise InputError(f"the document is larger than {documents.MAX_BYTES // 1024} KiB")
    try:
        return metadata.parse_document(text.decode_file(document).encode(), url)
    except InputError as error:
        raise InputError(f"the document cannot be used: {error}") from None


def unpin(db: Session, actor: str, url: str) -> None:
    client = lookup.named(db, url)
    if not client.pinned:
        raise InputError("that client is not pinned")
    # The pinned copy counts as the last good one, should the first fetch fail.
    client.pinned, client.fetched_at = False, clock.now()
    events.audit(db, actor, "client.unpin", client.id)


def every(db: Session) -> Sequence[Client]:
    return db.scalars(select(Client).order_by(Client.created_at)).all()


def remove(db: Session, actor: str, client_id: str) -> Effect:
    client = lookup.named(db, client_id)
    ended = revocation.revoke_grants(db, actor, "the app was removed", Grant.client_id == client.id)
    events.audit(db, actor, "client.remove", client.id, name=client.name)
    db.flush()
    db.delete(client)
    return Effect.of(ended)
