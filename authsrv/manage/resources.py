"""Managing resources."""

from collections.abc import Mapping, Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from authsrv import resources
from authsrv.core import events
from authsrv.core.db import insert_new
from authsrv.core.models import Grant, Resource
from authsrv.oauth import revocation
from authsrv.protocol import scopes, secret, text, urls
from authsrv.protocol.errors import InputError

MAX_URL_LENGTH = 512
# All of them may go into one token, which must stay under 8 KiB.
MAX_SCOPE_CHARACTERS = 1500


def add(
    db: Session,
    actor: str,
    url: str,
    described: Mapping[str, str],
    default_scopes: Sequence[str] = (),
    *,
    is_default: bool = False,
) -> tuple[Resource, str]:
    """Returns the resource and its secret, which is not stored."""
    url = url.strip()
    urls.parse_server(url, "a resource")
    if len(url) > MAX_URL_LENGTH:
        raise InputError(f"a resource's URL may have at most {MAX_URL_LENGTH} characters")
    known, defaults = _check_scopes(described, default_scopes)
    if is_default:
        db.execute(update(Resource).values(is_default=False))
    resource_secret = secret.new(resources.SECRET_PREFIX)
    values = {"scopes": known, "default_scopes": defaults, "secret_digest": secret.digest(resource_secret)}
    if not insert_new(db, Resource, url=url, key=urls.resource_key(url), is_default=is_default, **values):
        raise InputError(f"that resource is already registered, as {resources.named(db, url).url}")
    events.audit(db, actor, "resource.add", url, scopes=list(known))
    return resources.named(db, url), resource_secret


def _check_scopes(described: Mapping[str, str], defaults: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    known = {scopes.check_name(name.strip()): text.clean(words) for name, words in described.items()}
    if len(" ".join(known)) > MAX_SCOPE_CHARACTERS:
        raise InputError(f"a resource's scope names may come to at most {MAX_SCOPE_CHARACTERS:,} characters")
    defaults = scopes.split(" ".join(defaults))
    for name in defaults:
        if name not in known:
            raise InputError(
                f"the default scope {name!r} is not one of the resource's.{text.did_you_mean(name, known)}"
            )
    return known, defaults


def every(db: Session) -> Sequence[Resource]:
    return db.scalars(select(Resource).order_by(Resource.key)).all()


def remove(db: Session, actor: str, url: str) -> list[Grant]:
    resource = resources.named(db, url)
    ended = revocation.revoke_grants(db, actor, "the MCP server was removed", Grant.resource_id == resource.id)
    events.audit(db, actor, "resource.remove", resource.url)
    db.flush()
    db.delete(resource)
    return ended
