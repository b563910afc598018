"""What SCIM's users and groups share in the database: finding one, and keeping names and external ids unique."""

from typing import TypeVar

from scim2_models import InvalidValueException, NotFoundException, UniquenessException
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.server.core.db.models import Provider, ScimGroup, ScimUser

Row = TypeVar("Row", ScimUser, ScimGroup)
_NOUNS = {ScimUser: "user", ScimGroup: "group"}
MAX_EXTERNAL_ID = 512


def require(db: Session, provider: Provider, model: type[Row], row_id: str) -> Row:
    """Another provider's row is as good as absent."""
    row = db.get(model, row_id)
    if row is None or row.provider_id != provider.id:
        raise NotFoundException(
            detail=f"This provider has no {_NOUNS[model]} with the id {text.clean(row_id, 60)}.",
            remedy="It may have been removed here. Have the provider provision it again.",
        )
    return row


def check_external_id(sent: str | None) -> str | None:
    if sent and (len(sent) > MAX_EXTERNAL_ID or not sent.isprintable()):
        raise InvalidValueException(detail=f"An externalId has at most {MAX_EXTERNAL_ID} printable characters.")
    return sent or None


def require_unique(db: Session, model: type[Row], provider: Provider, row_id: str, **keys: str | None) -> None:
    """`keys` are the values for the columns `name_key` and `external_id`."""
    others = select(model.id).where(model.provider_id == provider.id, model.id != row_id)
    for column, value in keys.items():
        if value is not None and db.scalar(others.where(getattr(model, column) == value)):
            what = "name" if column == "name_key" else "externalId"
            raise UniquenessException(
                detail=f"This provider already has a {_NOUNS[model]} with the {what} {value}.",
                remedy="Give one of the two another at the provider.",
            )
