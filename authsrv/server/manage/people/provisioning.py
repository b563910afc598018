"""An identity provider's SCIM token, and what the console shows of its provisioning."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError
from authsrv.server.core.db.models import Provider, ScimGroup, ScimToken, ScimUser
from authsrv.server.core.records import differences
from authsrv.server.federation import profile, providers
from authsrv.server.federation.scim import former_users, tokens
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import ByName
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.operation import Operation


@dataclass(frozen=True)
class ProvisioningStatus:
    token: ScimToken | None
    claim: str
    users: int
    groups: int


def status(db: Session, provider: Provider) -> ProvisioningStatus:
    def count(model: type[ScimUser | ScimGroup]) -> int:
        return db.scalar(select(func.count()).select_from(model).where(model.provider_id == provider.id)) or 0

    return ProvisioningStatus(
        db.get(ScimToken, provider.id), profile.scim_claim(provider), count(ScimUser), count(ScimGroup)
    )


def _make_token(op: Operation, given: ByName) -> Outcome:
    """Make the token with which a provider provisions users by SCIM. An earlier one stops working."""
    provider = providers.require(op.db, given.name)
    had_one = op.db.get(ScimToken, provider.id) is not None
    if had_one:
        op.notes.append(f"The earlier token stops working, so give {provider.label} the new one at once.")
    op.secrets["token"] = tokens.replace(op.db, provider)
    difference = differences.of_secret("provider", provider.name, "scim_token", "replaced" if had_one else "set")
    op.changed("provider.scim_token", provider.name, difference)
    url = tokens.base_url(op.instance.settings.issuer)
    next_step = (
        f"Give {provider.label} the URL {url} and this token. "
        f"Have it send each user's {profile.scim_claim(provider)} claim as their externalId."
    )
    record = {"name": provider.name, "url": url}
    return Outcome(f"Making a SCIM token for {provider.name}", id=provider.name, record=record, next_step=next_step)


def _remove_token(op: Operation, given: ByName) -> Outcome:
    """Stop a provider's SCIM token. Its users and groups stay."""
    provider = providers.require(op.db, given.name)
    token = op.db.get(ScimToken, provider.id)
    if token is None:
        raise InputError(f"{provider.label} has no SCIM token")
    op.db.delete(token)
    former_users.let_all_back_in(op.db, provider)
    op.changed(
        "provider.scim_token", provider.name, differences.of_secret("provider", provider.name, "scim_token", "removed")
    )
    op.notes.append(
        "Its users and groups stay as they are. Each user must again sign in there within the maximum age. "
        "Those whom it has deleted may join anew, if it still signs them in."
    )
    return Outcome(f"Removing the SCIM token of {provider.name}", id=provider.name)


def declare(kind: Kind) -> None:
    kind.action("scim-token", "Make a SCIM token")(_make_token)
    kind.action("remove-scim-token", "Remove the SCIM token")(_remove_token)
