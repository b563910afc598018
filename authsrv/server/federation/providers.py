"""Finding identity providers, and signing in at one by OpenID Connect or through GitHub."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import text, urls
from authsrv.protocol.errors import NotFoundError, Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server.core.db.models import Provider
from authsrv.server.core.instance import Instance
from authsrv.server.core.redirect_state import RequestSecrets
from authsrv.server.federation import github, oidc
from authsrv.server.federation.profile import Profile, Prompt

_IS_NO_APP = Provider.login_url == ""


def list_all(db: Session) -> Sequence[Provider]:
    """Those that our own users sign in with. Apps that have their own login are left out."""
    return db.scalars(select(Provider).where(_IS_NO_APP).order_by(Provider.name)).all()


def find(db: Session, typed: str) -> Provider | None:
    return db.scalar(select(Provider).where(Provider.name == typed.strip().lower()))


def with_issuer(db: Session, issuer: str) -> Provider | None:
    """A final slash makes no difference, since the discovery document is the same."""
    spellings = urls.with_and_without_slash(issuer)
    matching = select(Provider).where(Provider.issuer.in_(spellings), _IS_NO_APP)
    return db.scalar(matching.order_by(Provider.issuer != issuer))


def require(db: Session, typed: str) -> Provider:
    """Return the provider with this name, unless it is an app that has its own login. Or else raise NotFoundError."""
    provider = require_any(db, typed)
    if provider.login_url:
        raise NotFoundError(f"{provider.name} is an app with its own login, and this is for other identity providers")
    return provider


def require_app(db: Session, typed: str) -> Provider:
    provider = require_any(db, typed)
    if not provider.login_url:
        raise NotFoundError(f"{provider.name} is no app with its own login; add one with `authsrv provider add --app`")
    return provider


def require_any(db: Session, typed: str) -> Provider:
    provider = find(db, typed)
    if provider is None:
        raise NotFoundError(f"there is no identity provider {text.clean(typed, 60)!r}")
    return provider


async def authorization_url(
    instance: Instance, provider: Provider, ticket: RequestSecrets, *, prompt: Prompt, login_hint: str
) -> str:
    """Return the URL where the user signs in."""
    build_url = github.authorization_url if provider.preset == "github" else oidc.authorization_url
    return await build_url(instance, provider, ticket, prompt=prompt, login_hint=login_hint)


async def identify(instance: Instance, provider: Provider, ticket: RequestSecrets, callback: Params) -> Profile:
    """Return the profile of whoever signed in, given the parameters that the provider sent to our redirect URI."""
    if error := callback.get("error"):
        raise Refusal(
            "access_denied",
            f"{provider.label} did not sign you in. Try again, or ask your admin.",
            reason="identity provider refused",
            remedy="Unless the user cancelled, check that the app is assigned to them there, and the scopes.",
            detail=f"{error}: {callback.get('error_description') or ''}",
            status=403,
        )
    if provider.preset == "github":
        return await github.identify(instance, provider, ticket, callback)
    return await oidc.identify(instance, provider, ticket, callback)
