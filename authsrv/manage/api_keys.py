"""Keys for the admin API."""

from typing import Annotated, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import ApiKey
from authsrv.core.db.statements import insert_new
from authsrv.core.records import events
from authsrv.manage.inputs import STRICT, ask
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, NotFoundError


@dataclass(frozen=True, config=STRICT)
class NewApiKey:
    name: Annotated[str, ask("Name", "It stands in the audit log for whatever the key does.")]
    role: Annotated[Literal["viewer", "admin"], ask("Role", "A viewer can only read.")] = "viewer"
    expires: Annotated[str, ask("Expires", "A duration such as 90d, or a date. Empty for never.")] = ""


def add(db: Session, actor: str, wanted: NewApiKey) -> str:
    """Returns the key, which is not stored."""
    name, key = text.clean(wanted.name, 80), secret.new("authsrv_key_")
    expires_at = text.parse_expiry(wanted.expires, clock.now()) if wanted.expires.strip() else None
    if not name:
        raise InputError("an API key needs a name")
    if expires_at is not None and expires_at <= clock.now():
        raise InputError("the key's expiry is in the past")
    if not insert_new(db, ApiKey, name=name, digest=secret.digest(key), role=wanted.role, expires_at=expires_at):
        raise InputError(f"there is already an API key {name!r}")
    events.audit(db, actor, "api_key.add", name, role=wanted.role)
    return key


def remove(db: Session, actor: str, name: str) -> None:
    if db.scalar(delete(ApiKey).where(ApiKey.name == name.strip()).returning(ApiKey.name)) is None:
        raise NotFoundError(f"there is no API key {name!r}")
    events.audit(db, actor, "api_key.remove", name.strip())


def find(db: Session, unverified_key: str) -> ApiKey | None:
    found = db.scalar(select(ApiKey).where(ApiKey.digest == secret.digest(unverified_key)))
    return found if found and (found.expires_at is None or found.expires_at > clock.now()) else None
