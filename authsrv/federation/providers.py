"""Identity providers: sending a user there, and learning who came back."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.models import Provider
from authsrv.core.instance import Instance
from authsrv.core.redirect_state import Ticket
from authsrv.federation import github, oidc
from authsrv.federation.profile import Profile
from authsrv.protocol import text
from authsrv.protocol.errors import NotFoundError, Refusal
from authsrv.protocol.params import Params


def every(db: Session) -> Sequence[Provider]:
    return db.scalars(select(Provider).order_by(Provider.name)).all()


def find(db: Session, typed: str) -> Provider | None:
    return db.scalar(select(Provider).where(Provider.name == typed.strip().lower()))


def named(db: Session, typed: str) -> Provider:
    provider = find(db, typed)
    if provider is None:
        raise NotFoundError(f"there is no identity provider {text.clean(typed, 60)!r}")
    return provider


async def authorization_url(instance: Instance, provider: Provider, ticket: Ticket, *, again: bool, hint: str) -> str:
    kind = github if provider.preset == "github" else oidc
    url: str = await kind.authorization_url(instance, provider, ticket, again=again, hint=hint)
    return url


async def identify(instance: Instance, provider: Provider, ticket: Ticket, returned: Params) -> Profile:
    if error := returned.get("error"):
        raise Refusal(
            "access_denied",
            f"{provider.label} did not sign you in. Try again, or ask your admin.",
            reason="identity provider refused",
            remedy="Unless the user cancelled, check that the app is assigned to them there, and the scopes.",
            detail=f"{error}: {returned.get('error_description') or ''}",
            status=403,
        )
    kind = github if provider.preset == "github" else oidc
    profile: Profile = await kind.identify(instance, provider, ticket, returned)
    return profile
