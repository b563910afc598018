"""MCP servers, each named by its URL, and their scopes."""

from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from authsrv.protocol import secret, short_names, text, urls
from authsrv.protocol.errors import InputError, NotFoundError, Refusal
from authsrv.protocol.oauth import scopes
from authsrv.server.core.db import text_search
from authsrv.server.core.db.models import Client, Resource
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.records import attempts

SECRET_PREFIX = "authsrv_rs_"
OPENID = "openid"
"""The id and key of a built-in row. Its grants only tell a client who the user is, and open no MCP server."""
ALL = short_names.ALL
"""The id, key and URL of another built-in row. Its tool rules hold on every resource."""
PORTAL = "portal"
"""The id of a third. `portal.py` says what it is for."""
REGISTERED = Resource.id.not_in((OPENID, ALL, PORTAL))
"""The condition that leaves those rows out of a query."""
OFFERED = REGISTERED & ~Resource.is_gone
"""The registered resources that users can still connect to."""


def openid(db: Session) -> Resource:
    return _built_in_row(db, OPENID, url="OpenID sign-in", secret_digest="")


def row_for_all(db: Session) -> Resource:
    return _built_in_row(db, ALL, url=ALL, name="all MCP servers", secret_digest=ALL)


def _built_in_row(db: Session, row_id: str, **columns: str) -> Resource:
    """It is made when it is first needed."""
    if db.get(Resource, row_id) is None:
        insert_new(db, Resource, id=row_id, key=row_id, scopes={}, default_scopes=[], **columns)
    return db.get_one(Resource, row_id)


def is_sign_in_only(db: Session, sent: Sequence[str], asked: Sequence[str]) -> bool:
    """Whether a request asks for `openid`, and names no resource and no scope of any resource."""
    if sent or scopes.OPENID not in asked:
        return False
    return all(set(asked).isdisjoint(known) for known in db.scalars(select(Resource.scopes)))


def find(db: Session, url: str) -> Resource | None:
    return db.scalar(select(Resource).where(REGISTERED, Resource.key == urls.resource_key(url)))


def is_portal(db: Session, url: str) -> bool:
    return db.scalar(select(Resource.key).where(Resource.id == PORTAL)) == urls.resource_key(url)


def refuse_portal(db: Session, url: str) -> None:
    if is_portal(db, url):
        raise InputError(f"{url} is the portal. It has no settings or rules of its own, and no server can take its URL")


def served_at(db: Session, path: str) -> Resource | None:
    """The one that the built-in proxy serves at this path beneath the issuer, or else one that it has served there."""
    return db.scalar(select(Resource).where(Resource.served_path == path).order_by(Resource.is_gone).limit(1))


def by_short_name(db: Session, short_name: str) -> Resource | None:
    return db.scalar(select(Resource).where(Resource.short_name == short_name))


def require_typed(db: Session, typed: str) -> Resource:
    """Find a resource by the URL or the short name that an operator typed."""
    if short_name := short_names.as_typed(typed):
        if resource := by_short_name(db, short_name):
            return resource
        known = db.scalars(select(Resource.short_name).where(REGISTERED).limit(500))
        hint = text.did_you_mean(short_name, filter(None, known)) or " See `authsrv resource list`."
        raise NotFoundError(f"there is no resource {text.clean(short_name, 60)}.{hint}")
    urls.parse_server(typed.strip(), "a resource")
    resource = find(db, typed.strip())
    if resource is None:
        refuse_portal(db, typed.strip())
        hint = text.did_you_mean(typed.strip(), _some_urls(db)) or " See `authsrv resource list`."
        raise NotFoundError(f"there is no resource {typed.strip()}.{hint}")
    return resource


def by_secret(db: Session, unverified_secret: str) -> Resource | None:
    return db.scalar(select(Resource).where(Resource.secret_digest == secret.digest(unverified_secret)))


def requested_key(sent: Sequence[str]) -> str | None:
    """RFC 8707 §2 lets `resource` repeat, but a token here is for one resource."""
    try:
        keys = {urls.resource_key(url) for url in sent}
        if len(keys) > 1:
            raise InputError("it names several servers, and a token is for one")
    except InputError as error:
        raise Refusal(
            "invalid_target",
            f"The resource parameter cannot be used: {error}.",
            reason="malformed resource",
            remedy="Check the MCP server's URL in the client's settings.",
            sent=attempts.redact_url(" ".join(sent)),
        ) from None
    return keys.pop() if keys else None


def sent_or_implied(db: Session, sent: Sequence[str], client_id: str) -> Sequence[str]:
    """The `resource` parameters of a request. With none, a client that may use only one resource means that one."""
    if sent:
        return sent
    allowed = db.scalar(select(Client.only_resources).where(Client.id == client_id)) or []
    return allowed if len(allowed) == 1 else []


def lookup(db: Session, key: str | None) -> Resource | None:
    """The resource with this key. With no key, the only resource or the default one."""
    if key is not None:
        return db.scalar(select(Resource).where(Resource.key == key))
    offered = select(Resource).where(OFFERED)
    first = db.scalars(offered.order_by(Resource.is_default.desc()).limit(2)).all()
    return first[0] if len(first) == 1 or (first and first[0].is_default) else None


def require(db: Session, sent: Sequence[str]) -> Resource:
    key = requested_key(sent)
    if resource := lookup(db, key):
        return resource
    if key is None:
        raise Refusal(
            "invalid_target",
            "The app did not say which MCP server it wants (the resource parameter), and there is no default.",
            reason="no resource",
            remedy="Update the client, or make one resource the default.",
        )
    raise unknown(db, key)


def unknown(db: Session, key: str) -> Refusal:
    return Refusal(
        "invalid_target",
        f"The MCP server {key} is not registered here.",
        reason="unknown resource",
        remedy="Register it with `authsrv resource add`, or correct the URL in the guard's `resource=`.",
        sent=key,
        expected=" ".join(_some_urls(db)[:10]) or "no resource is registered",
    )


def known_or_default_scopes(asked: Sequence[str], known: Collection[str], defaults: Sequence[str]) -> list[str]:
    """Drop the scopes that a resource does not know. If none is left, use its defaults, or else all of its scopes."""
    return [name for name in known if name in asked] or list(defaults) or list(known)


def _some_urls(db: Session) -> list[str]:
    return list(db.scalars(select(Resource.url).where(REGISTERED).order_by(Resource.key).limit(500)))


def named(typed: str) -> ColumnElement[bool]:
    """The condition that a resource has this name or short name, in any case."""
    return text_search.is_named(Resource.name, typed) | (Resource.short_name == typed.lower())


def labels(db: Session, keys: Sequence[str]) -> list[str]:
    known = by_url(db, keys)
    return [known[key].label if key in known else key for key in keys]


def by_url(db: Session, urls_or_keys: Iterable[str]) -> dict[str, Resource]:
    """Those of the resources that exist, each under both its URL and its key."""
    wanted = set(urls_or_keys)
    if not wanted:
        return {}
    found = db.scalars(select(Resource).where(REGISTERED, Resource.url.in_(wanted) | Resource.key.in_(wanted)))
    return {spelling: resource for resource in found for spelling in (resource.url, resource.key)}
