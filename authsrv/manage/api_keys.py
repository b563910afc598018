"""Keys for the admin API."""

from typing import Annotated, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import ApiKey
from authsrv.core.db.statements import insert_new
from authsrv.manage.base import listing
from authsrv.manage.base.effects import Outcome
from authsrv.manage.base.inputs import STRICT, ByName, ask
from authsrv.manage.base.kind import Kind
from authsrv.manage.base.listing import Moment, View
from authsrv.manage.base.operation import Operation
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, NotFoundError


@dataclass(frozen=True, config=STRICT)
class NewApiKey:
    name: Annotated[str, ask("Name", "It stands in the audit log for whatever the key does.")]
    role: Annotated[Literal["viewer", "admin"], ask("Role", "A viewer can only read.")] = "viewer"
    expires: Annotated[str, ask("Expires", "A duration such as 90d, or a date. Empty for never.")] = ""


class ApiKeyView(View):
    name: str
    role: Literal["viewer", "admin"]
    created_at: Moment
    expires_at: Moment | None


KIND = Kind(
    "api-keys",
    "Keys for the admin API.",
    listing.of_table(ApiKeyView, ApiKey.name, when_empty="No API keys. Make one with `authsrv api-key add`."),
)


def add(op: Operation, wanted: NewApiKey) -> str:
    """Returns the key, which is not stored."""
    name = text.clean(wanted.name, 80)
    key = secret.new("authsrv_key_")
    expires_at = text.parse_expiry(wanted.expires, clock.now()) if wanted.expires.strip() else None
    if not name:
        raise InputError("an API key needs a name")
    if expires_at is not None and expires_at <= clock.now():
        raise InputError("the key's expiry is in the past")
    if not insert_new(op.db, ApiKey, name=name, digest=secret.digest(key), role=wanted.role, expires_at=expires_at):
        raise InputError(f"there is already an API key {name!r}")
    op.audit("api_key.add", name, role=wanted.role)
    return key


@KIND.action("add", "Add an API key", previewed=False)
def _add(op: Operation, given: NewApiKey) -> Outcome:
    op.secrets["key"] = add(op, given)
    return Outcome(
        f"Adding {given.name}", record={"name": given.name, "role": given.role}, advice="The key is shown once."
    )


@KIND.action_on(ByName, "remove", "Remove the API key", "Removing {} stops whatever uses it, and")
def remove(op: Operation, name: str) -> None:
    if op.db.scalar(delete(ApiKey).where(ApiKey.name == name.strip()).returning(ApiKey.name)) is None:
        raise NotFoundError(f"there is no API key {name!r}")
    op.audit("api_key.remove", name.strip())


def find(db: Session, unverified_key: str) -> ApiKey | None:
    found = db.scalar(select(ApiKey).where(ApiKey.digest == secret.digest(unverified_key)))
    return found if found and (found.expires_at is None or found.expires_at > clock.now()) else None
