"""Keys for the admin API."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import computed_field
from pydantic.dataclasses import dataclass
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server.accounts import users
from authsrv.server.core.db.models import ApiKey, User
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.protections import PROTECTS
from authsrv.server.core.records import differences
from authsrv.server.manage.base import inputs, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, ByName, ask
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Moment, View
from authsrv.server.manage.base.operation import Operation

_PREFIX = "authsrv_key_"


@dataclass(frozen=True, config=STRICT)
class NewApiKey:
    name: Annotated[str, ask("Name", "It stands in the audit log for whatever the key does.")]
    role: Annotated[Literal["viewer", "admin"], ask("Role", "A viewer can only read.")] = "viewer"
    expires: Annotated[str, ask("Expires", "A duration such as 90d, or a date. Empty for never."), PROTECTS] = ""


class ApiKeyView(View):
    name: str
    role: Literal["viewer", "admin"]
    created_at: Moment
    expires_at: Moment | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now()


KIND = Kind(
    "api-keys",
    "Keys for the admin API.",
    listing.of_table(ApiKeyView, ApiKey.name, when_empty="No API keys. Make one with `authsrv api-key add`."),
    key="name",
)


def _as_input(key: ApiKey) -> NewApiKey:
    role: Any = key.role
    return NewApiKey(key.name, role, listing.format_time(key.expires_at) if key.expires_at else "")


def _require(db: Session, name: str) -> ApiKey:
    key = db.get(ApiKey, name.strip())
    if key is None:
        raise NotFoundError(f"there is no API key {name!r}")
    return key


def _maker_id(op: Operation) -> str | None:
    """None for the command line."""
    kind, _, name = op.actor.partition(":")
    if kind == "user":
        return users.require(op.db, name).id
    acting_key = op.db.get(ApiKey, name) if kind == "api-key" else None
    return acting_key.maker_id if acting_key else None


def made_by(db: Session, user: User) -> Sequence[str]:
    """The names of the keys that this user has made or replaced, and of those that such keys have."""
    return db.scalars(select(ApiKey.name).where(ApiKey.maker_id == user.id).order_by(ApiKey.name)).all()


def add(op: Operation, wanted: NewApiKey) -> str:
    """Returns the key, which is not stored."""
    name = text.clean(wanted.name, 80)
    key = secret.new(_PREFIX)
    expires_at = inputs.parse_future_expiry(wanted.expires, "key")
    if not name:
        raise InputError("an API key needs a name")
    columns = {"digest": secret.digest(key), "role": wanted.role, "expires_at": expires_at, "maker_id": _maker_id(op)}
    if not insert_new(op.db, ApiKey, name=name, **columns):
        raise InputError(f"there is already an API key {name!r}")
    added = differences.between("API key", name, None, _as_input(_require(op.db, name)))
    op.changed("api_key.add", name, added, role=wanted.role)
    return key


@KIND.action("add", "Add an API key", previewed=False)
def _add(op: Operation, given: NewApiKey) -> Outcome:
    op.secrets["key"] = add(op, given)
    return Outcome(
        f"Adding {given.name}", record={"name": given.name, "role": given.role}, advice="The key is shown once."
    )


@KIND.action("change", "Change the API key", current=lambda db, name: _as_input(_require(db, name)))
def _change(op: Operation, given: NewApiKey) -> Outcome:
    key = _require(op.db, given.name)
    before = _as_input(key)
    key.role = given.role
    if given.expires != before.expires:
        key.expires_at = inputs.parse_future_expiry(given.expires, "key")
    op.changed("api_key.change", key.name, differences.between("API key", key.name, before, _as_input(key)))
    return Outcome(f"Changing {key.name}")


@KIND.action("rotate", "Replace the API key")
def _rotate(op: Operation, given: ByName) -> Outcome:
    """Make a new key with the same name, role and expiry. The old one stops at once."""
    key = _require(op.db, given.name)
    op.secrets["key"] = secret.new(_PREFIX)
    key.maker_id = _maker_id(op)
    key.digest = secret.digest(op.secrets["key"])
    op.changed("api_key.rotate", key.name, differences.of_secret("API key", key.name, "key"))
    if ApiKeyView.model_validate(key).expired:
        op.notes.append("The key has expired, so the new one works only once you change its expiry.")
    return Outcome("Replacing the key stops the old one at once, and", advice="The key is shown once.")


@KIND.action_on(ByName, "remove", "Remove the API key", "Removing {} stops whatever uses it, and")
def remove(op: Operation, name: str) -> None:
    key = _require(op.db, name)
    op.changed("api_key.remove", key.name, differences.between("API key", key.name, _as_input(key), None))
    op.db.delete(key)


def find(db: Session, unverified_key: str) -> ApiKey | None:
    found = db.scalar(select(ApiKey).where(ApiKey.digest == secret.digest(unverified_key)))
    return found if found and (found.expires_at is None or found.expires_at > clock.now()) else None
