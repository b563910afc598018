"""Clients. An admin adds and changes static ones; the others describe themselves."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.clients import changes, documents, lookup, metadata
from authsrv.server.core.db import text_search
from authsrv.server.core.db.models import Client, Grant, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import differences
from authsrv.server.core.records.differences import Difference
from authsrv.server.manage.apps.client_settings import StaticClient, as_columns, as_input
from authsrv.server.manage.base import inputs, leaks, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import RARE, STRICT, Flag, ask, long_text, target
from authsrv.server.manage.base.kind import Kind, Section
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View, read_from
from authsrv.server.manage.base.operation import Operation


@dataclass(frozen=True, config=STRICT)
class ClientChange(StaticClient):
    revoke: Annotated[leaks.Revoke, RARE] = False


@dataclass(frozen=True, config=STRICT)
class ByClient:
    client_id: Annotated[str, target("Client")]


@dataclass(frozen=True, config=STRICT)
class Retirement(ByClient):
    revoke: leaks.Revoke = False


@dataclass(frozen=True, config=STRICT)
class Pin(ByClient):
    document: Annotated[
        str,
        long_text("Document", "Its JSON. Leave it empty to freeze the copy last fetched."),
        Flag("--file", "The document; by default, the copy last fetched.", from_file=True),
    ] = ""
    revoke: leaks.Revoke = False


@dataclass(frozen=True, config=STRICT)
class Rotation(ByClient):
    keep_old: Annotated[str, ask("Keep the old one working for", "Such as 7d. Empty stops it at once.")] = ""
    revoke: leaks.Revoke = False


class ClientView(View):
    client_id: str = read_from("id")
    name: str
    kind: Literal["document", "registered", "static"]
    disabled: bool
    pinned: bool
    auth_methods: list[str]
    redirect_uris: list[str]
    created_at: Moment


class ClientDetail(ClientView):
    grant_types: list[str]
    logout_uris: list[str]
    jwks_uri: str | None
    keys: list[dict[str, str]]
    details: dict[str, Any]
    only_resources: list[str] | None
    only_scopes: list[str] | None
    unsafe_without_pkce: bool
    require_dpop: bool
    built_in: bool
    old_secret_until: Moment | None
    changed: bool
    expires_at: Moment | None
    etag: str | None
    fetched_at: Moment
    fresh_until: Moment


class ClientSearch(Search):
    kind: Literal["", "document", "registered", "static"] = ""


def search_clients(db: Session, search: ClientSearch) -> Page[ClientView]:
    query = select(Client).where(*listing.containing(search, Client.id, Client.name))
    if search.kind:
        query = query.where(Client.kind == search.kind)
    return listing.page(db, ClientView, query, search, Client.created_at, Client.id, newest=True)


KIND = Kind(
    "clients",
    "MCP apps. Most need no entry: they publish a document or register themselves.",
    Listing(ClientView, search_clients, "No clients yet. They appear here when they first connect.", ClientSearch),
    key="client_id",
    has_page=True,
)


def add(op: Operation, wanted: StaticClient) -> tuple[Client, str | None]:
    """Returns the client and its secret, which is not stored."""
    client_id = wanted.client_id.strip() or secret.new_id()
    is_taken = op.db.get(Client, client_id) is not None or op.db.get(User, client_id) is not None
    if is_taken or not re.fullmatch("[0-9a-f]{24}", client_id):
        raise InputError("a client id must be 24 hexadecimal digits that nothing else has; leave it out to get one")
    client = Client(id=client_id, kind="static", **as_columns(op.db, wanted))
    client_secret = None
    if client.auth_methods[0] in metadata.SECRET_METHODS:
        client_secret = secret.new("authsrv_cs_")
        client.secret_digest = secret.digest(client_secret)
    op.db.add(client)
    op.db.flush()
    added = _difference(client, None, as_input(client))
    op.changed("client.add", client.id, added, name=client.name, redirect_uris=client.redirect_uris)
    return client, client_secret


def _label(client: Client) -> str:
    return client.id if client.kind == "document" else f"{lookup.label(client)} ({client.id})"


def _difference(client: Client, before: object, after: object) -> Difference:
    return differences.between("client", _label(client), before, after)


def _set_disabled(op: Operation, action: str, client: Client, disabled: bool) -> None:
    op.changed(action, client.id, _difference(client, {"disabled": client.disabled}, {"disabled": disabled}))
    client.disabled = disabled


@KIND.action("add", "Add a static client", previewed=False)
def _add(op: Operation, given: StaticClient) -> Outcome:
    client, client_secret = add(op, given)
    namesakes = select(Client.id).where(Client.kind == "static", text_search.is_named(Client.name, client.name))
    if namesake := op.db.scalar(namesakes.where(Client.id != client.id).limit(1)):
        op.note_repeat(f"There is a client named {client.name} already, with the id {namesake}.")
    outcome = Outcome(f"Adding {client.name}", id=client.id, record=ClientView.record(client) | {"client_secret": None})
    if client_secret:
        op.secrets["client_secret"] = client_secret
        outcome.advice = "The secret is shown once."
    return outcome


def change(op: Operation, wanted: StaticClient, *, revoke: bool = False) -> None:
    client = lookup.require_typed(op.db, wanted.client_id)
    if client.kind != "static" or client.built_in:
        raise InputError("only a client that an admin added can be changed; the others describe themselves")
    columns = as_columns(op.db, wanted)
    if columns["auth_methods"] != client.auth_methods:
        raise InputError("how a client authenticates cannot change; add a new client")
    before = as_input(client)
    with changes.watching(op.db, client, op.actor, may_hold=False):
        changed = op.set_fields(client, columns)
        if "jwks_uri" in changed:
            client.keys = columns.get("keys", [])
            client.keys_fetched_at = 0
            client.keys_fresh_until = 0
    op.changed("client.edit", client.id, _difference(client, before, as_input(client)), **changed)
    if "keys" in changed or "jwks_uri" in changed or revoke:
        leaks.after_replacing(op, "key", Grant.client_id == client.id, revoke=revoke)


def _current(db: Session, client_id: str) -> ClientChange:
    return ClientChange(**vars(as_input(lookup.require_typed(db, client_id))))


@KIND.action("change", "Change the client", current=_current, arguments=("client_id",))
def _change(op: Operation, given: ClientChange) -> Outcome:
    change(op, given, revoke=given.revoke)
    return Outcome(f"Changing {given.name}", id=given.client_id)


@KIND.action("rotate-secret", "Replace the client's secret")
def _rotate_secret(op: Operation, given: Rotation) -> Outcome:
    """Give a client a new secret."""
    client = lookup.require_typed(op.db, given.client_id)
    if client.secret_digest is None:
        raise InputError("that client has no secret")
    keep_for = text.parse_duration(given.keep_old.strip() or "0")
    if keep_for and given.revoke:
        raise InputError("a secret that has leaked must stop at once; do not keep the old one")
    client.old_secret_digest = client.secret_digest if keep_for else None
    client.old_secret_until = clock.now() + keep_for if keep_for else None
    op.secrets["client_secret"] = secret.new("authsrv_cs_")
    client.secret_digest = secret.digest(op.secrets["client_secret"])
    old_one_lasts = {"old_secret_works_for": text.describe_duration(keep_for)} if keep_for else {}
    replaced = differences.between("client", _label(client), {}, old_one_lasts, {"client_secret": "replaced"})
    op.changed("client.secret", client.id, replaced, old_one_lasts=keep_for)
    leaks.after_replacing(op, "secret", Grant.client_id == client.id, revoke=given.revoke)
    when = f"after {given.keep_old}" if keep_for else "at once"
    return Outcome(
        f"Replacing the secret stops the old one {when}, and", id=client.id, advice="The secret is shown once."
    )


@KIND.action("retire-secret", "Stop the old secret")
def _retire_secret(op: Operation, given: Retirement) -> Outcome:
    """Stop a client's old secret now."""
    client = lookup.require_typed(op.db, given.client_id)
    client.old_secret_digest = None
    client.old_secret_until = None
    op.changed(
        "client.retire_secret", client.id, differences.of_secret("client", _label(client), "old_secret", "removed")
    )
    leaks.after_replacing(op, "secret", Grant.client_id == client.id, revoke=given.revoke)
    return Outcome(f"Stopping the old secret of {_label(client)}", advice="Only the newest secret works now.")


@KIND.action_on(ByClient, "disable", "Disable the client", "Disabling {}")
def disable(op: Operation, client_id: str) -> str:
    """Refuse a client until it is enabled again, and end its grants."""
    client = lookup.require_typed(op.db, client_id)
    _set_disabled(op, "client.disable", client, True)
    client.expires_at = None  # If its row expired, a document client would come back enabled.
    return _label(client)


@KIND.action_on(ByClient, "enable", "Enable the client", "Enabling {}", previewed=False)
def enable(op: Operation, client_id: str) -> str:
    """Admit a disabled client again. Its old grants stay ended."""
    client = lookup.require_typed(op.db, client_id)
    _set_disabled(op, "client.enable", client, False)
    return _label(client)


@KIND.action_on(ByClient, "remove", "Remove the client", "Removing {}")
def remove(op: Operation, client_id: str) -> str:
    """Remove a client, and end its grants. A document or registered client can come back, unless a rule denies it."""
    client = lookup.require_typed(op.db, client_id)
    removal = _difference(client, as_input(client) if client.kind == "static" else _described(client), None)
    op.delete(client, "the app was removed", client.id, removal, name=client.name)
    return _label(client)


def _described(client: Client) -> dict[str, object]:
    """What a client's own metadata has set."""
    settings = ("name", "redirect_uris", "auth_methods", "grant_types", "jwks_uri", "pinned")
    return {name: getattr(client, name) for name in settings} | {"jwks": inputs.format_jwks(client.keys)}


@KIND.action("pin", "Pin the document", previewed=False)
def pin(op: Operation, given: Pin) -> Outcome:
    """Use a fixed copy of a client's document, and never fetch it. That earns the client no trust."""
    url = given.client_id.strip()
    lookup.check_document_id(op.db, op.instance.settings.issuer, url)
    client = op.db.get(Client, url)
    before = _described(client) if client else None
    replaces_keys = False
    if not given.document.strip():
        client = lookup.require_typed(op.db, url)
    elif client is None:
        client = Client(id=url, kind="document")
        _parse_document(given.document, url).apply(client)
        op.db.add(client)
    else:
        keys_before = (client.jwks_uri, client.keys)
        with changes.watching(op.db, client, op.actor, may_hold=False):
            _parse_document(given.document, url).apply(client)
        replaces_keys = any(keys_before) and keys_before != (client.jwks_uri, client.keys)
    if replaces_keys or given.revoke:
        leaks.after_replacing(op, "key", Grant.client_id == url, revoke=given.revoke)
    op.set_fields(client, {"pinned": True, "expires_at": None, "etag": None, "fresh_until": 0})
    op.db.flush()
    op.changed("client.pin", url, _difference(client, before, _described(client)), redirect_uris=client.redirect_uris)
    return Outcome(f"Pinning {url}", id=url, record=ClientView.record(client))


@KIND.action_on(ByClient, "unpin", "Unpin the document", "Fetching {} again from now on")
def unpin(op: Operation, url: str) -> None:
    """Fetch a pinned client's document again, from its next use on."""
    client = lookup.require_typed(op.db, url)
    if not client.pinned:
        raise InputError("that client is not pinned")
    client.pinned = False
    client.fetched_at = clock.now()  # The pinned copy counts as the last good one, should the first fetch fail.
    op.changed("client.unpin", client.id, _difference(client, {"pinned": True}, {"pinned": False}))


async def _fetch_document(instance: Instance, given: ByClient) -> None:
    from authsrv.server.oauth import fetching  # It is slow to import, and no other command needs it.

    try:
        await fetching.freshen_document(instance, given.client_id.strip())
    except Refusal as refusal:
        raise InputError(f"{refusal.description} {refusal.detail} {refusal.remedy}") from None


@KIND.action("refetch", "Fetch the document now", previewed=False, afterwards=_fetch_document)
def _mark_stale(op: Operation, given: ByClient) -> Outcome:
    client = lookup.require_typed(op.db, given.client_id)
    if client.kind != "document" or client.pinned:
        raise InputError("only a document that is not pinned can be fetched")
    op.set_fields(client, {"fresh_until": 0, "keys_fresh_until": 0, "etag": None})
    op.audit("client.refetch", client.id)
    return Outcome("Fetching the document", id=given.client_id)


def _key_in_file(db: Session, wanted: StaticClient, unmatched: Mapping[str, Client]) -> str:
    """An entry with no id stands for the stored client of that name, if there is one."""
    same_name = [client.id for client in unmatched.values() if client.name == text.clean(wanted.name, 80)]
    return wanted.client_id.strip() or next(iter(same_name), wanted.name)


def _put(op: Operation, wanted: StaticClient, client: Client | None) -> Client:
    if client:
        change(op, replace(wanted, client_id=client.id))
        return client
    client, client_secret = add(op, wanted)
    if client_secret:
        op.secrets[client.id] = client_secret
    return client


def _stored(db: Session) -> dict[str, Client]:
    added_by_admins = select(Client).where(Client.kind == "static", ~Client.built_in).order_by(Client.id)
    return {client.id: client for client in db.scalars(added_by_admins)}


KIND.section = Section(
    table="client",
    input=StaticClient,
    stored=_stored,
    key=_key_in_file,
    as_input=as_input,
    label=_label,
    put=_put,
    remove=lambda op, client: remove(op, client.id),
)


def _parse_document(document: str, url: str) -> metadata.Metadata:
    if len(document.encode()) > documents.MAX_BYTES:
        raise InputError(f"the document is larger than {documents.MAX_BYTES // 1024} KiB")
    try:
        return metadata.parse_document(document.encode(), url)
    except InputError as error:
        raise InputError(f"the document cannot be used: {error}") from None
