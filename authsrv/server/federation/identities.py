"""Users' accounts at identity providers: linking, unlinking, and keeping what the provider says at each sign-in."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import select, update
from sqlalchemy.orm import Session, selectinload

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import jwt
from authsrv.server.access import grant_kinds
from authsrv.server.access.change import Change, changing
from authsrv.server.accounts import invitations, sign_in_methods, users
from authsrv.server.core import single_use
from authsrv.server.core.db.models import Grant, Identity, Provider, ProviderSession, ScimGroup, ScimUser, SignIn, User
from authsrv.server.core.records import events
from authsrv.server.federation import given_access
from authsrv.server.federation.profile import Profile
from authsrv.server.federation.scim import former_users


def find(db: Session, provider: Provider, subject: str) -> Identity | None:
    """By issuer and subject alone."""
    return db.scalar(select(Identity).where(Identity.provider_id == provider.id, Identity.subject == subject))


def find_provisioned(db: Session, provider: Provider, external_id: str | None) -> Identity | None:
    if external_id is None:
        return None
    provisioned = select(Identity).join(ScimUser).where(ScimUser.provider_id == provider.id)
    return db.scalar(provisioned.where(ScimUser.external_id == external_id))


def of_user_at(db: Session, user: User, provider: Provider) -> Identity | None:
    return db.scalar(select(Identity).where(Identity.user_id == user.id, Identity.provider_id == provider.id))


def of_provider(db: Session, provider: Provider) -> Sequence[Identity]:
    """The provider's identities, with their users loaded and locked."""
    db.execute(
        select(User.id).where(given_access.linked_to(provider)).order_by(User.id).with_for_update(key_share=True)
    )
    theirs = select(Identity).where(Identity.provider_id == provider.id)
    return db.scalars(theirs.options(selectinload(Identity.user))).all()


def owner(identities: Sequence[Identity]) -> Provider | None:
    """Given a user's identities, the provider that manages their whole account by SCIM, if there is one."""
    return next((identity.provider for identity in identities if identity.provisioned and identity.anchors), None)


def amr_of(provider: Provider, person: Profile) -> str:
    return "fed mfa" if provider.trust_mfa and person.strong else "fed"


def sign_in_of(provider: Provider, person: Profile) -> SignIn:
    ends_at = clock.now() + provider.max_age
    return SignIn(person.signed_in_at, amr_of(provider, person), provider.id, ends_at, person.passed_claims)


def sign_in_for_grant(db: Session, user: User, sign_in: SignIn) -> SignIn:
    """A provisioned user's grants outlast their sign-in. The user's own `confirmed_until` limits them instead."""
    if sign_in.provider_id is None:
        return sign_in
    identity = select(Identity.provisioned).where(
        Identity.user_id == user.id, Identity.provider_id == sign_in.provider_id
    )
    return replace(sign_in, ends_at=None) if db.scalar(identity) else sign_in


def let_grants_outlast_sign_ins(db: Session, identity: Identity) -> None:
    """Apply the rule of `sign_in_for_grant` to the grants that a user got before they were provisioned."""
    theirs = update(Grant).where(Grant.user_id == identity.user_id, Grant.provider_id == identity.provider_id)
    still_limited = theirs.where(Grant.kind != grant_kinds.PERSONAL_TOKEN.name, Grant.ends_at > clock.now())
    db.execute(still_limited.values(ends_at=None))


def add(db: Session, actor: str, provider: Provider, user: User, subject: str, label: str) -> Identity:
    """The empty fields are for `record` to fill in."""
    is_first_sign_in_method = sign_in_methods.of(db, user).count == 0
    identity = Identity(
        provider=provider,
        subject=subject,
        user=user,
        joined=False,
        anchors=is_first_sign_in_method,
        domains=[],
        upstream_groups=[],
        confirmed_at=0,
    )
    _set_label(identity, label)
    db.add(identity)
    db.flush()
    invitations.withdraw(db, user)
    events.audit(db, actor, "identity.link", user.name, provider=provider.name, account=identity.label)
    return identity


def _set_label(identity: Identity, label: str) -> None:
    identity.label = text.clean(label)
    identity.label_key = users.email_key(identity.label)


def require_linkable(db: Session, provider: Provider, person: Profile, user: User) -> None:
    if find(db, provider, person.subject) or find_provisioned(db, provider, person.external_id):
        raise InputError(f"that {provider.label} account already belongs to an account here; ask your admin")
    if of_user_at(db, user, provider):
        raise InputError(f"you have already linked another {provider.label} account; unlink it first")
    if manager := owner(sign_in_methods.of(db, user).identities):
        raise InputError(f"{manager.label} manages your account, so no other provider can be linked to it")


def link(db: Session, provider: Provider, person: Profile, user: User) -> Identity:
    """For a user who has just signed in to both accounts."""
    require_linkable(db, provider, person, user)
    identity = add(db, events.actor(user), provider, user, person.subject, person.label)
    record(db, identity, person)
    return identity


def unlink(change: Change, identity: Identity) -> None:
    db = change.db
    former_users.add(db, identity, keep_out=False)
    identity.joined = False
    identity.anchors = False
    identity.provisioned = False
    identity.scim_confirms = False
    given_access.withdraw(change, identity, "the identity provider was unlinked")
    change.audit("identity.unlink", identity.user.name, provider=identity.provider.name)
    db.delete(identity)
    db.flush()


def record(db: Session, identity: Identity, person: Profile, issued_at: float | None = None) -> None:
    """Store what the provider has just said of the person, and apply its rules to that."""
    provider = identity.provider
    user = identity.user
    given_access.lock(db, user)
    db.refresh(identity)
    _require_nothing_missed(identity, person)
    with changing(db, given_access.actor(provider)) as change:
        identity.upstream_groups = _groups_to_keep(db, identity, person)
        _set_label(identity, person.label)
        identity.domains = person.domains
        identity.external_id = person.external_id or identity.external_id
        # This is never cleared. Otherwise a sign-in without the second factor would allow adding a new one.
        identity.strong = identity.strong or person.strong
        identity.heard_at = max(identity.heard_at, issued_at or clock.now())
        identity.confirmed_at = min(identity.heard_at, clock.now())
        identity.scim_confirms = identity.provisioned
        user.claimable = False
        if identity.joined:
            users.set_email(user, person.email)
        if identity.joined or not (user.display_name or identity.provisioned):
            user.display_name = users.check_display_name(person.display_name) or user.display_name
        if person.session_id:
            digest = _session_digest(provider, person.session_id)
            db.merge(ProviderSession(digest=digest, identity_id=identity.id, expires_at=clock.now() + provider.max_age))
        given_access.apply_rules(change, identity)


def _require_nothing_missed(identity: Identity, person: Profile) -> None:
    """If userinfo failed, a claim that is absent may only have been missed. That must neither strip nor confirm."""
    if person.userinfo_failure is None:
        return
    would_lose_groups = identity.upstream_groups and not person.has_groups_claim
    would_lose_address = identity.joined and identity.domains and not person.domains
    if would_lose_groups or would_lose_address:
        raise person.userinfo_failure


def _groups_to_keep(db: Session, identity: Identity, person: Profile) -> list[str]:
    """Of the groups that a sign-in claims, those that our rules name. Where SCIM also tells of a group, it decides."""
    provider = identity.provider
    kept = {*provider.group_map, *provider.admin_groups}
    if not identity.provisioned:
        kept.update(provider.join_groups)
    kept.intersection_update(person.groups)
    if kept and identity.provisioned:
        for group in db.scalars(select(ScimGroup).where(ScimGroup.provider_id == provider.id)):
            kept -= given_access.names_in_rules(provider, group)
    return sorted(kept)


def _session_digest(provider: Provider, session_id: str) -> str:
    return secret.digest(f"{provider.id} {session_id}")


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
        with changing(db, given_access.actor(provider)) as change:
            change.audit("identity.logout", identity.user.name)
            given_access.withdraw(change, identity, "the identity provider signed the user out")


def predates_logout(identity: Identity, issued_at: float) -> bool:
    return issued_at <= identity.withdrawn_at + jwt.LEEWAY  # The provider's clock may be ahead of ours.


def is_news(identity: Identity, issued_at: float) -> bool:
    """Whether an assertion from that time is newer than all that we have had from the provider."""
    return issued_at > identity.heard_at and not predates_logout(identity, issued_at)
