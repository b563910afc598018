"""Managing clients."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.access import revocation
from authsrv.access.reconcile import reconcile
from authsrv.clients import changes, documents, lookup, metadata
from authsrv.core.db.models import Client, Grant, User
from authsrv.core.records import events
from authsrv.manage.effects import Effect, after_replacing
from authsrv.manage.inputs import STRICT, ask, resource_keys, target
from authsrv.protocol import grant_types, jsontext, jwt, redirects, scopes, secret, text
from authsrv.protocol.errors import InputError

_WITH_REFRESH = {grant_types.CODE, grant_types.DEVICE}


@dataclass(frozen=True, config=STRICT)
class StaticClient:
    name: Annotated[str, ask("Name", "Users see it at consent.")]
    public: Annotated[bool, ask("It cannot keep a secret", "As with an app on a user's own device.")] = False
    redirect_uris: Annotated[Sequence[str], ask("Redirect URIs")] = ()
    grants: Annotated[
        Sequence[str], ask("Grant types", "authorization_code if empty; or client_credentials, device_code, id_jag.")
    ] = ()
    resources: Annotated[Sequence[str], ask("Only these resources")] = ()
    scopes: Annotated[Sequence[str], ask("At most these scopes")] = ()
    refresh: Annotated[bool, ask("Give it refresh tokens")] = True
    unsafe_without_pkce: Annotated[bool, ask("Unsafe: waive PKCE", "That leaves it open to code injection.")] = False
    jwks_uri: Annotated[str, ask("URL of its public keys", "To authenticate by private_key_jwt, not by a secret.")] = ""
    jwks: Annotated[str, ask("Or its public keys", "A JSON key set.")] = ""
    client_id: Annotated[str, target("Client id")] = ""
    logout_uris: Annotated[Sequence[str], ask("Logout URIs", "Where users may go after it signs them out.")] = ()
    require_dpop: Annotated[bool, ask("Require DPoP")] = False


def _columns(db: Session, wanted: StaticClient) -> dict[str, Any]:
    if not text.clean(wanted.name):
        raise InputError("a client needs a name")
    if wanted.unsafe_without_pkce and wanted.public:
        raise InputError("only a client with a secret can do without PKCE")
    redirect_uris, grants = _check_redirects(wanted.redirect_uris), _check_grants(wanted)
    if grant_types.CODE in grants and not redirect_uris:
        raise InputError("a client that users sign in to needs a redirect URI, such as http://127.0.0.1/callback")
    if grant_types.MACHINE in grants and wanted.public:
        raise InputError("client_credentials is only for a client with a secret or a key")
    jwks_uri, keys = _check_keys(wanted)
    return {
        "jwks_uri": jwks_uri,
        **({} if jwks_uri else {"keys": keys}),
        "name": text.clean(wanted.name, 80),
        "redirect_uris": redirect_uris,
        "logout_uris": _check_redirects(wanted.logout_uris),
        "auth_methods": [metadata.PRIVATE_KEY]
        if jwks_uri or keys
        else [metadata.NONE]
        if wanted.public
        else list(metadata.SECRET_METHODS),
        "grant_types": grants,
        "require_dpop": wanted.require_dpop,
        "only_resources": [_resource_key(db, url, wanted) for url in wanted.resources] or None,
        "only_scopes": [scopes.check_name(name) for name in scopes.typed(wanted.scopes)] or None,
        "unsafe_without_pkce": wanted.unsafe_without_pkce,
    }


def _resource_key(db: Session, url: str, wanted: StaticClient) -> str:
    """A client that already has an id may name a resource that has since been removed. Dropping it would widen it."""
    if wanted.client_id:
        return resource_keys([url])[0]
    return resources.named(db, url).key


def parse_jwks(typed: str) -> list[dict[str, str]]:
    """A key set, or one key."""
    if not typed.strip():
        return []
    try:
        parsed = jsontext.load_object(typed.encode())
        keys = jwt.public_keys(parsed if "keys" in parsed else {"keys": [parsed]})
    except InputError as error:
        raise InputError(f"the keys cannot be used: {error}") from None
    if not keys:
        raise InputError("the key set has no usable key")
    return keys


def _check_keys(wanted: StaticClient) -> tuple[str | None, list[dict[str, str]]]:
    jwks_uri, keys = wanted.jwks_uri.strip() or None, parse_jwks(wanted.jwks)
    if jwks_uri and (keys or metadata.parse_keys({"jwks_uri": jwks_uri})[0] is None):
        raise InputError("keys must be at an https URL, or else be given as a key set")
    if wanted.public and (jwks_uri or keys):
        raise InputError("a public client has no keys")
    return jwks_uri, keys


def add(db: Session, actor: str, wanted: StaticClient) -> tuple[Client, str | None]:
    """Returns the client and its secret, which is not stored."""
    client_id = wanted.client_id.strip() or secret.new_id()
    taken = db.get(Client, client_id) is not None or db.get(User, client_id) is not None
    if taken or not re.fullmatch("[0-9a-f]{24}", client_id):
        raise InputError("a client id must be 24 hexadecimal digits that nothing else has; leave it out to get one")
    columns = _columns(db, wanted)
    client_secret = secret.new("authsrv_cs_") if columns["auth_methods"][0] in metadata.SECRET_METHODS else None
    client = Client(
        id=client_id,
        kind="static",
        secret_digest=client_secret and secret.digest(client_secret),
        **columns,
    )
    db.add(client)
    db.flush()
    events.audit(db, actor, "client.add", client.id, name=client.name, redirect_uris=client.redirect_uris)
    return client, client_secret


def as_wanted(client: Client) -> StaticClient:
    return StaticClient(
        name=client.name,
        public=metadata.NONE in client.auth_methods,
        redirect_uris=client.redirect_uris,
        grants=[grant_types.SHORT.get(name, name) for name in client.grant_types if name != grant_types.REFRESH],
        resources=client.only_resources or (),
        scopes=client.only_scopes or (),
        refresh=grant_types.REFRESH in client.grant_types or _WITH_REFRESH.isdisjoint(client.grant_types),
        unsafe_without_pkce=client.unsafe_without_pkce,
        jwks_uri=client.jwks_uri or "",
        jwks=jsontext.dumps({"keys": client.keys}).decode() if client.keys and not client.jwks_uri else "",
        client_id=client.id,
        require_dpop=client.require_dpop,
        logout_uris=client.logout_uris,
    )


def change(db: Session, actor: str, wanted: StaticClient, *, revoke: bool = False) -> Effect:
    client = lookup.named(db, wanted.client_id)
    if client.kind != "static" or client.built_in:
        raise InputError("only a client that an admin added can be changed; the others describe themselves")
    changed = {name: value for name, value in _columns(db, wanted).items() if getattr(client, name) != value}
    if "auth_methods" in changed:
        raise InputError("how a client authenticates cannot change; add a new client")
    if not changed:
        return Effect()
    with changes.watching(db, client, actor, may_hold=False):
        for name, value in changed.items():
            setattr(client, name, value)
        if "jwks_uri" in changed:
            client.keys, client.keys_fetched_at, client.keys_fresh_until = [] if client.jwks_uri else client.keys, 0, 0
    events.audit(db, actor, "client.edit", client.id, **changed)
    cut = reconcile(db, actor, Grant.client_id == client.id)
    if changed.get("require_dpop"):
        revocation.renew_tokens_of(db, Grant.client_id == client.id)
    effect = Effect.of(cut.ended, cut.narrowed)
    if "keys" in changed or "jwks_uri" in changed:
        effect.add(after_replacing(db, actor, "key", Grant.client_id == client.id, revoke=revoke))
    return effect


def rotate_secret(
    db: Session, actor: str, client_id: str, keep_old: str = "", *, revoke: bool = False
) -> tuple[str, Effect]:
    """The present secret goes on working for `keep_old`, so that the client can be given the new one at leisure."""
    client, client_secret = lookup.named(db, client_id), secret.new("authsrv_cs_")
    if client.secret_digest is None:
        raise InputError("that client has no secret")
    seconds = text.parse_duration(keep_old.strip() or "0")
    client.old_secret_digest, client.old_secret_until = (
        (client.secret_digest, clock.now() + seconds) if seconds else (None, None)
    )
    client.secret_digest = secret.digest(client_secret)
    events.audit(db, actor, "client.secret", client.id, old_one_lasts=seconds)
    return client_secret, after_replacing(db, actor, "secret", Grant.client_id == client.id, revoke=revoke)


def retire_secret(db: Session, actor: str, client_id: str) -> None:
    client = lookup.named(db, client_id)
    client.old_secret_digest = client.old_secret_until = None
    events.audit(db, actor, "client.retire_secret", client.id)


def disable(db: Session, actor: str, client_id: str) -> Effect:
    client = lookup.named(db, client_id)
    client.disabled, client.expires_at = True, None  # If it expired, a document client would come back enabled.
    events.audit(db, actor, "client.disable", client.id)
    return Effect.of(revocation.revoke_grants(db, actor, "the app was disabled", Grant.client_id == client.id))


def enable(db: Session, actor: str, client_id: str) -> None:
    lookup.named(db, client_id).disabled = False
    events.audit(db, actor, "client.enable", client_id.strip())


def mark_stale(db: Session, actor: str, client_id: str) -> None:
    client = lookup.named(db, client_id)
    if client.kind != "document" or client.pinned:
        raise InputError("only a document that is not pinned can be fetched")
    client.fresh_until, client.keys_fresh_until, client.etag = 0, 0, None
    events.audit(db, actor, "client.refetch", client.id)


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
    grants = {grant_types.parse(name, *grant_types.SHORT) for name in wanted.grants} or {grant_types.CODE}
    has_user = not grants.isdisjoint(_WITH_REFRESH)
    if grant_types.REFRESH in grants and not (has_user and wanted.refresh):
        raise InputError("refresh_token goes only with authorization_code or device_code, and not with --no-refresh")
    return sorted(grants | {grant_types.REFRESH} if has_user and wanted.refresh else grants)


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
    if client.require_dpop:
        revocation.renew_tokens_of(db, Grant.client_id == url)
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


def remove(db: Session, actor: str, client_id: str) -> Effect:
    client = lookup.named(db, client_id)
    ended = revocation.revoke_grants(db, actor, "the app was removed", Grant.client_id == client.id)
    events.audit(db, actor, "client.remove", client.id, name=client.name)
    db.flush()
    db.delete(client)
    return Effect.of(ended)
