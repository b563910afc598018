"""Users' accounts at identity providers: joining, linking, and keeping a user in step with what the provider says."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import ColumnElement, Text, cast, delete, func, or_, select, update
from sqlalchemy.orm import InstrumentedAttribute, Session, selectinload

from authsrv import clock
from authsrv.access.change import Change, changing
from authsrv.accounts import editing, invitations, sessions, sign_in_methods, users
from authsrv.core import single_use
from authsrv.core.db.locks import hold_off_new_grants
from authsrv.core.db.models import (
    BrowserSession,
    Grant,
    Identity,
    PendingRequest,
    Provider,
    ProviderSession,
    SignIn,
    User,
)
from authsrv.core.records import attempts, events
from authsrv.federation import profile
from authsrv.federation.profile import Profile
from authsrv.protocol import jwt, secret, text
from authsrv.protocol.errors import InputError, Refusal


def find(db: Session, provider: Provider, subject: str) -> Identity | None:
    """By issuer and subject alone. An email address never leads to an account."""
    return db.scalar(select(Identity).where(Identity.provider_id == provider.id, Identity.subject == subject))


def amr_of(provider: Provider, person: Profile) -> str:
    return "fed mfa" if provider.trust_mfa and person.strong else "fed"


def sign_in_of(provider: Provider, person: Profile) -> SignIn:
    ends_at = clock.now() + provider.max_age
    return SignIn(person.signed_in_at, amr_of(provider, person), provider.id, ends_at)


def admit(db: Session, provider: Provider, person: Profile, issued_at: float | None = None) -> Identity:
    """Return the person's identity, making a user for them if the provider's rules let them join."""
    may_join = profile.evaluate_access(provider, person.domains, person.groups).may_join
    identity = find(db, provider, person.subject)
    if identity is None and may_join:
        identity = _join(db, provider, person)
    if identity:
        attempts.about(user=identity.user.name)
        _record(db, identity, person, issued_at)
    if identity is None or (identity.joined and not may_join):
        raise Refusal(
            "access_denied",
            f"Your {provider.label} account, {text.clean(person.label)}, has no access here. If you have an account "
            f"here, sign in to it another way and link {provider.label} on your account page. Or else ask your admin.",
            reason="may not join",
            remedy="Invite the user, or widen who may join by this provider. Its Test button shows what it sends.",
            sent=f"{person.label}; verified domains: {', '.join(person.domains) or 'none'}; "
            f"groups: {', '.join(person.groups) or 'none'}",
            expected=", ".join(provider.join_domains + provider.join_groups) or "an invitation",
            status=403,
            commit=True,  # Keep whatever `_record` has revoked.
        )
    return identity


def link(db: Session, provider: Provider, person: Profile, user: User) -> Identity:
    """For a user who has just signed in to both accounts."""
    if find(db, provider, person.subject):
        raise InputError(f"that {provider.label} account is already linked to an account here")
    if db.scalar(select(Identity.id).where(Identity.user_id == user.id, Identity.provider_id == provider.id)):
        raise InputError(f"you have already linked another {provider.label} account; unlink it first")
    identity = _add_identity(db, provider, user, person, joined=False)
    _record(db, identity, person)
    return identity


def unlink(change: Change, identity: Identity) -> None:
    identity.joined = False
    identity.anchors = False
    _withdraw(change, identity, "the identity provider was unlinked")
    change.audit("identity.unlink", identity.user.name, provider=identity.provider.name)
    change.db.delete(identity)
    change.db.flush()


def log_out(db: Session, provider: Provider, claims: jwt.Claims) -> None:
    """Act on a back-channel logout. It does not say whether the user signed out or was removed, so assume the worse."""
    if not single_use.use(db, "logout", provider.id, claims["jti"], until=claims["exp"] + jwt.LEEWAY):
        raise InputError("its jti has been used before")
    if "sub" in claims:
        identity = find(db, provider, claims["sub"])
    else:
        session = db.get(ProviderSession, _session_digest(provider, claims["sid"]))
        identity = db.get(Identity, session.identity_id) if session else None
    if identity:
        with changing(db, _actor(provider)) as change:
            change.audit("identity.logout", identity.user.name)
            _withdraw(change, identity, "the identity provider signed the user out")


def predates_logout(identity: Identity, issued_at: float) -> bool:
    return issued_at <= identity.withdrawn_at + jwt.LEEWAY  # The provider's clock may be ahead of ours.


def is_news(identity: Identity, issued_at: float) -> bool:
    """Whether an assertion from that time is newer than all that we have had from the provider."""
    return issued_at > identity.heard_at and not predates_logout(identity, issued_at)


def record_assertion(db: Session, provider: Provider, person: Profile, issued_at: float) -> None:
    """Count an ID-JAG as a sign-in at the provider, if it is news and has the claims that its rules need."""
    if identity := find(db, provider, person.subject):
        _lock(db, identity.user)
        db.refresh(identity)
        uses_groups = provider.join_groups or provider.group_map or provider.admin_groups
        lacks_groups = uses_groups and jwt.lookup(person.claims, provider.groups_claim) is None
        if lacks_groups or not is_news(identity, issued_at):
            return
        person = replace(person, strong=False)  # It does not show that the user can pass a second factor in a browser.
        if "email_verified" not in person.claims:
            person = replace(person, domains=identity.domains, email=identity.user.email, username=identity.label)
    try:
        admit(db, db.get_one(Provider, provider.id), person, issued_at)
    except Refusal as refusal:
        refusal.status = 400  # It goes to the token endpoint.
        raise


def of_provider(db: Session, provider: Provider) -> Sequence[Identity]:
    """The provider's identities, with their users loaded and locked."""
    theirs = select(Identity).where(Identity.provider_id == provider.id)
    db.execute(select(User.id).where(_linked_to(provider, User.id)).order_by(User.id).with_for_update(key_share=True))
    return db.scalars(theirs.options(selectinload(Identity.user))).all()


def apply_changed_rules(change: Change, before: Provider, provider: Provider) -> None:
    """Bring the provider's users in line with its new rules, touching only those for whom something differs."""
    db = change.db
    db.flush()
    if provider.max_age != before.max_age:
        _move_confirmation_deadlines(change, provider)
    claims = select(Identity.id, Identity.domains, Identity.upstream_groups)
    for identity_id, domains, groups in db.execute(claims.where(Identity.provider_id == provider.id)).all():
        if profile.evaluate_access(before, domains, groups) == profile.evaluate_access(provider, domains, groups):
            continue
        identity = db.get_one(Identity, identity_id)
        _lock(db, identity.user)
        db.refresh(identity)
        if identity.confirmed_at:
            _apply_rules(change, identity)


def _move_confirmation_deadlines(change: Change, provider: Provider) -> None:
    """`sessions.confirmation_deadline` as one statement, for all of the provider's users."""
    its_users = _linked_to(provider, User.id)
    change.watch(User, its_users)
    binds = or_(Identity.anchors, Identity.gave_admin, cast(Identity.gave_groups, Text) != "[]")
    deadline = select(func.min(Identity.confirmed_at + Provider.max_age)).join_from(Identity, Provider)
    deadline = deadline.where(Identity.user_id == User.id, binds)
    change.db.execute(update(User).where(its_users).values(confirmed_until=deadline.scalar_subquery()))


def _linked_to(provider: Provider, user_id: InstrumentedAttribute[str]) -> ColumnElement[bool]:
    return user_id.in_(select(Identity.user_id).where(Identity.provider_id == provider.id).correlate(None))


def _actor(provider: Provider) -> str:
    return f"provider:{provider.name}"


def _join(db: Session, provider: Provider, person: Profile) -> Identity:
    # Lock and look again, since the person may be joining in another tab.
    db.execute(select(Provider.id).where(Provider.id == provider.id).with_for_update(key_share=True))
    if identity := find(db, provider, person.subject):
        return identity
    user = editing.add(db, _actor(provider), _free_name(db, provider, person), None, email=_usable_email(person))
    return _add_identity(db, provider, user, person, joined=True)


def _usable_email(person: Profile) -> str | None:
    try:
        return users.check_email(person.email)
    except InputError:
        return None


def _free_name(db: Session, provider: Provider, person: Profile) -> str:
    """Choose a user name that nobody has. It looks like an email address only if the provider has verified that."""
    claimed = text.clean(person.username, 60)
    is_usable = claimed and "@" not in users.name_key(claimed)
    name = claimed if is_usable else text.clean(person.email or "", 60)
    for choice in (name, f"{name or claimed or 'user'} ({provider.name})"):
        if choice and users.find(db, choice) is None:
            return choice
    return f"{name or 'user'} ({secret.new_id()[:8]})"


def _add_identity(db: Session, provider: Provider, user: User, person: Profile, *, joined: bool) -> Identity:
    """The empty fields are for `_record` to fill in."""
    is_first_sign_in_method = sign_in_methods.of(db, user).count == 0
    identity = Identity(
        provider=provider,
        subject=person.subject,
        user=user,
        joined=joined,
        anchors=is_first_sign_in_method,
        label="",
        domains=[],
        upstream_groups=[],
        confirmed_at=0,
    )
    db.add(identity)
    db.flush()
    invitations.withdraw(db, user)
    account = text.clean(person.label)
    events.audit(db, events.actor(user), "identity.link", user.name, provider=provider.name, account=account)
    return identity


def _lock(db: Session, user: User) -> None:
    """Changes to one user take turns. This lock comes before any lock on grants."""
    db.flush()
    db.refresh(user, with_for_update={"key_share": True})


def _record(db: Session, identity: Identity, person: Profile, issued_at: float | None = None) -> None:
    """Store what the provider has just said of the person, and apply its rules to that."""
    provider = identity.provider
    _lock(db, identity.user)
    with changing(db, _actor(provider)) as change:
        # Only the groups that our rules name are kept.
        named = {*provider.join_groups, *provider.group_map, *provider.admin_groups}
        identity.upstream_groups = sorted(named.intersection(person.groups))
        identity.label = text.clean(person.label)
        identity.domains = person.domains
        # This is never cleared. Otherwise a sign-in without the second factor would allow adding a new one.
        identity.strong = identity.strong or person.strong
        identity.heard_at = max(identity.heard_at, issued_at or clock.now())
        identity.confirmed_at = min(identity.heard_at, clock.now())
        if identity.joined:
            identity.user.email = _usable_email(person)
        if person.session_id:
            digest = _session_digest(provider, person.session_id)
            db.merge(ProviderSession(digest=digest, identity_id=identity.id, expires_at=clock.now() + provider.max_age))
        _apply_rules(change, identity)


def _session_digest(provider: Provider, session_id: str) -> str:
    return secret.digest(f"{provider.id} {session_id}")


def _apply_rules(change: Change, identity: Identity) -> None:
    """Give the user what the provider's latest claims earn under its present rules, and take back the rest."""
    earned = profile.evaluate_access(identity.provider, identity.domains, identity.upstream_groups)
    if identity.joined and not earned.may_join:
        _withdraw(change, identity, "the user may no longer join by their identity provider")
    else:
        _set_groups_and_role(change, identity, earned.groups, earned.admin)


def _set_groups_and_role(change: Change, identity: Identity, groups: Sequence[str], admin: bool) -> None:
    """A provider takes back only what providers gave. A group or role that an admin gave here stays."""
    user = identity.user
    all_of_user = change.db.scalars(select(Identity).where(Identity.user_id == user.id)).all()
    given_before = {name for linked in all_of_user for name in linked.gave_groups}
    given_here = set(user.groups) - given_before
    identity.gave_groups = [name for name in groups if name not in given_here]
    wanted = given_here | {name for linked in all_of_user for name in linked.gave_groups}
    if wanted != set(user.groups):
        editing.set_groups(change.db, change.actor, user, sorted(wanted))

    was_given_admin = any(linked.gave_admin for linked in all_of_user)
    identity.gave_admin = admin and (was_given_admin or user.role != "admin")
    role = user.role
    if admin:
        role = "admin"
    elif was_given_admin and not any(linked.gave_admin for linked in all_of_user):
        role = "user"
    if role != user.role:
        editing.set_role(change.db, change.actor, user, role)

    deadlines = [sessions.confirmation_deadline(linked) for linked in all_of_user]
    user.confirmed_until = min((deadline for deadline in deadlines if deadline), default=None)


def _withdraw(change: Change, identity: Identity, why: str) -> None:
    """End every session, grant, group and role that came from this identity, until the user signs in with it again."""
    db = change.db
    _lock(db, identity.user)
    hold_off_new_grants(db)
    identity.confirmed_at = 0
    identity.withdrawn_at = clock.now()
    for model in (BrowserSession, PendingRequest):
        db.execute(delete(model).where(model.user_id == identity.user_id, model.provider_id == identity.provider_id))
    change.revoke(why, Grant.user_id == identity.user_id, Grant.provider_id == identity.provider_id)
    _set_groups_and_role(change, identity, groups=[], admin=False)
