"""From a client id to a client."""

from collections.abc import Iterable

from sqlalchemy import Select, delete, select, union_all
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError, NotFoundError, Refusal
from authsrv.server.core.db import text_search
from authsrv.server.core.db.models import Client, Provider, Resource, Workload

UNUSED_LIFETIME = 7 * 86400
# Documents are fewer because each may bring a logo.
MAX_UNUSED = {"registered": 10_000, "document": 1000}


def is_document_id(client_id: str) -> bool:
    """No id that we make has a colon, so anything like a URL is judged as one."""
    return ":" in client_id


def check_document_id(db: Session, issuer: str, client_id: str) -> urls.Url:
    try:
        url = urls.parse_document_id(client_id)
        # Else a token's client could pass for its issuer or its audience.
        key = urls.resource_key(client_id)
        known = (
            select(1).where(column.in_((key, client_id))) for column in (Resource.key, Provider.issuer, Workload.issuer)
        )
        if key == issuer or db.scalar(union_all(*known)):
            raise InputError("it is the URL of this server, of one of its MCP servers, or of an issuer that it trusts")
    except InputError as error:
        raise Refusal(
            "invalid_client",
            f"The client_id is not a usable document URL: {error}.",
            reason="malformed client id",
            remedy="The client's makers must publish its document at a plain https URL with a path.",
            sent=client_id,
        ) from None
    return url


def find(db: Session, client_id: str) -> Client | None:
    client = db.get(Client, client_id)
    return client if client and (client.expires_at is None or client.expires_at > clock.now()) else None


def require_typed(db: Session, typed: str) -> Client:
    """The client that an operator means."""
    client = db.get(Client, typed.strip())
    if client is None:
        raise NotFoundError(f"there is no client {typed.strip()!r}; `authsrv client list` shows their ids")
    return client


def require(db: Session, client_id: str) -> Client:
    client = find(db, client_id)
    if client is None:
        raise unknown_client(client_id, status=400)
    return client


def unknown_client(client_id: str, *, status: int) -> Refusal:
    return Refusal(
        "invalid_client",
        "This app is not registered here. Remove the MCP server from the app and add it again.",
        reason="unknown client",
        remedy="The client was removed, or its registration expired unused. It must register again.",
        sent=client_id,
        status=status,
    )


def make_room(db: Session, kind: str) -> float:
    """Before adding a stranger's client: past the quota, the oldest unused ones go. Returns the new one's expiry."""
    unused = select(Client.id).where(Client.kind == kind, Client.expires_at.is_not(None))
    surplus = unused.order_by(Client.expires_at.desc()).offset(MAX_UNUSED[kind] - 1)
    db.execute(delete(Client).where(Client.id.in_(surplus), Client.expires_at.is_not(None)))
    return clock.now() + UNUSED_LIFETIME


def label(client: Client) -> str:
    """What is known to be true of the client, if anything is, else what it calls itself."""
    return urls.parse(client.id).host if client.kind == "document" else client.name or "An unnamed app"


def with_name_like(typed: str) -> Select[str]:
    """The ids of the clients whose name, or document's URL, contains this."""
    in_url = (Client.kind == "document") & text_search.contains(Client.id, typed)
    return select(Client.id).where(text_search.contains(Client.name, typed) | in_url)


def why_unknown(db: Session, typed: str) -> str | None:
    """For where an operator must give a client's id, and may have given its name. None if a client has that id."""
    if db.get(Client, typed):
        return None
    named = db.scalar(select(Client.id).where(Client.kind == "static", Client.name == typed).limit(1))
    return f"No client has the id {typed} yet." + (f" The client of that name has the id {named}." if named else "")


def names(db: Session, client_ids: Iterable[str | None]) -> dict[str, str]:
    wanted = set(filter(None, client_ids))
    return dict(db.execute(select(Client.id, Client.name).where(Client.id.in_(wanted))).all()) if wanted else {}
