"""The identity providers that are apps with their own login. `providers` declares their form, and calls these."""

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from authsrv.protocol import secret, text, urls
from authsrv.protocol.errors import InputError
from authsrv.server.core.db.locks import hold_off_new_grants
from authsrv.server.core.db.models import AppLogin, BrowserSession, Grant, PendingRequest, Provider, Resource, User
from authsrv.server.core.records import differences
from authsrv.server.core.records.differences import SecretChange
from authsrv.server.federation import providers
from authsrv.server.federation.own_login import control
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import ByName
from authsrv.server.manage.base.operation import Operation

PRESET = "app"
_MAX_URL_LENGTH = 1000


def check_login_url(typed: str) -> str:
    try:
        url = urls.parse(typed.strip())
    except InputError as error:
        raise InputError(f"the app's login URL cannot be used: {error}") from None
    if url.scheme != "https" and not url.is_loopback:
        raise InputError("the app's login URL must be https, unless it is on this machine")
    if len(url.href) > _MAX_URL_LENGTH:
        raise InputError(f"the app's login URL may have at most {_MAX_URL_LENGTH:,} characters")
    return typed.strip()


def new_secret(op: Operation, provider: Provider) -> dict[str, SecretChange]:
    change: SecretChange = "replaced" if provider.app_secret_digest else "set"
    op.secrets["secret"] = secret.new(control.SECRET_PREFIX)
    provider.app_secret_digest = secret.digest(op.secrets["secret"])
    return {"secret": change}


def rotate_secret(op: Operation, given: ByName) -> Outcome:
    """Give an app that has its own login a new secret. The old one stops at once, and so do logins under way."""
    provider = providers.require_app(op.db, given.name)
    hold_off_new_grants(op.db)
    for made_with_the_old in (AppLogin, PendingRequest, BrowserSession):
        op.db.execute(delete(made_with_the_old).where(made_with_the_old.provider_id == provider.id))
    op.changed(
        "provider.secret",
        provider.name,
        differences.between("provider", provider.name, {}, {}, new_secret(op, provider)),
    )
    op.notes.append(
        f"If the old one has leaked, also revoke the grants of the resources that sign in at {provider.name}."
    )
    doing = "Replacing the secret stops the old one at once, and"
    return Outcome(doing, id=provider.name, record={"name": provider.name}, advice="The secret is shown once.")


def apply_max_age(op: Operation, provider: Provider) -> None:
    """Hold the app's present grants to its new maximum age, or to none."""
    hold_off_new_grants(op.db)
    op.db.execute(delete(PendingRequest).where(PendingRequest.provider_id == provider.id))
    ends_at = Grant.signed_in_at + provider.max_age if provider.max_age else None
    op.change.update_grants({"ends_at": ends_at}, Grant.provider_id == provider.id)


def resources_of(db: Session, provider: Provider) -> list[Resource]:
    return list(db.scalars(select(Resource).where(Resource.sign_in == provider.name).order_by(Resource.key)))


def count_users(db: Session, provider: Provider) -> int:
    return db.scalar(select(func.count()).where(User.app == provider.name)) or 0


def remove_users(op: Operation, provider: Provider) -> None:
    """They have no live grant by now, since no resource admits them."""
    if using := resources_of(op.db, provider):
        labels = text.clean(", ".join(resource.label for resource in using), 300)
        raise InputError(f"users sign in at {provider.name} for {labels}; first remove those, or change their sign-in")
    if count := count_users(op.db, provider):
        op.notes.append(f"That removes its {text.count(count, 'user')}, with their connections.")
        op.audit("user.remove", f"the users of {provider.name}", count=count)
        op.db.execute(delete(User).where(User.app == provider.name))


def check_sign_in(db: Session, resource: Resource) -> None:
    if not resource.sign_in:
        return
    providers.require_app(db, resource.sign_in)
    if resource.second_factor or resource.personal_tokens:
        raise InputError(
            f"{resource.url} signs its users in at {resource.sign_in}, so it can have neither a second factor of ours "
            "nor personal access tokens"
        )
