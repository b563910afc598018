"""Users' accounts at identity providers: joining, linking, and what follows from the provider's word."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import revocation
from authsrv.access.reconcile import reconcile
from authsrv.accounts import sessions, sign_in_methods
from authsrv.accounts import users as known_users
from authsrv.core import single_use
from authsrv.core.db.locks import hold_off_new_grants
from authsrv.core.db.models import (
    BrowserSession,
    Grant,
    Identity,
    PendingRequest,
    Provider,
    SignIn,
    UpstreamSession,
    User,
)
from authsrv.core.records import attempts, events
from authsrv.federation import profile
from authsrv.federation.profile import Profile
from authsrv.manage import users
from authsrv.manage.effects import Effect
from authsrv.oauth.grant_types import id_jag
from authsrv.protocol import jwt, secret, text
from authsrv.protocol.errors import InputError, Refusal


def find(db: Session, provider: Provider, subject: str) -> Identity | None:
    """By issuer and subject alone. An email address never leads to an account."""
    return db.scalar(select(Identity).where(Identity.provider_id == provider.id, Identity.subject == subject))


def _actor(provider: Provider) -> str:
    return f"provider:{provider.name}"


def admit(db: Session, provider: Provider, person: Profile, spoken_at: float | None = None) -> Identity:
    """The person's identity, made if the provider's rules let them join."""
    identity, may_join = (
        find(db, provider, person.subject),
        profile.judge(provider, person.domains, person.groups).may_join,
    )
    if identity is None and may_join:
        db.execute(select(Provider.id).where(Provider.id == provider.id).with_for_update(key_share=True))
        identity = find(db, provider, person.subject)  # Another tab may have just joined.
    if identity is None and may_join:
        user = users.add(db, _actor(provider), _free_name(db, provider, person), None, email=_email(person))
        identity = _new(db, provider, user, person, joined=True)
    if identity:
        attempts.about(user=identity.user.name)
        _record(db, identity, person, spoken_at)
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
            commit=True,
        )
    return identity


def hear(db: Session, provider: Provider, person: Profile, issued_at: float) -> None:
    """An ID-JAG counts as a sign-in there, if it is news and says all that the provider's rules rest on."""
    if identity := find(db, provider, person.subject):
        _lock(db, identity.user)
        db.refresh(identity)
        uses_groups = provider.join_groups or provider.group_map or provider.admin_groups
        if not id_jag.is_news(identity, issued_at) or (
            uses_groups and jwt.lookup(person.claims, provider.groups_claim) is None
        ):
            return
        person = replace(person, strong=False)  # It says nothing of what a browser can show.
        if "email_verified" not in person.claims:
            person = replace(person, domains=identity.domains, email=identity.user.email, username=identity.label)
    try:
        admit(db, db.get_one(Provider, provider.id), person, issued_at)
    except Refusal as refusal:
        refusal.status = 400
        raise


def link(db: Session, provider: Provider, person: Profile, user: User) -> Identity:
    """For a user who has just signed in to both accounts."""
    if find(db, provider, person.subject):
        raise InputError(f"that {provider.label} account is already linked to an account here")
    if db.scalar(select(Identity.id).where(Identity.user_id == user.id, Identity.provider_id == provider.id)):
        raise InputError(f"you have already linked another {provider.label} account; unlink it first")
    identity = _new(db, provider, user, person, joined=False)
    _record(db, identity, person)
    return identity


def how(provider: Provider, person: Profile) -> SignIn:
    methods = "fed mfa" if provider.trust_mfa and person.strong else "fed"
    return SignIn(person.signed_in_at, methods, provider.id, clock.now() + provider.max_age)


def _email(person: Profile) -> str | None:
    try:
        return known_users.check_email(person.email)
    except InputError:
        return None


def _free_name(db: Session, provider: Provider, person: Profile) -> str:
    """A name that looks like an address is only ever a verified one."""
    claimed = text.clean(person.username, 60)
    name = text.clean((claimed if "@" not in known_users.name_key(claimed) else "") or person.email or "", 60)
    for choice in (name, f"{name or claimed or 'user'} ({provider.name})"):
        if choice and known_users.find(db, choice) is None:
            return choice
    return f"{name or 'user'} ({secret.new_id()[:8]})"


def _new(db: Session, provider: Provider, user: User, person: Profile, *, joined: bool) -> Identity:
    blank = {"label": "", "domains": [], "upstream_groups": [], "confirmed_at": 0}
    anchors = not sign_in_methods.of(db, user).count
    db.add(
        identity := Identity(
            provider=provider, subject=person.subject, user=user, joined=joined, anchors=anchors, **blank
        )
    )
    db.flush()
    events.audit(
        db, events.actor(user), "identity.link", user.name, provider=provider.name, account=text.clean(person.label)
    )
    return identity


def _lock(db: Session, user: User) -> None:
    """One user's changes take turns. This comes before any lock on grants, as it does at authorize."""
    db.flush()
    db.refresh(user, with_for_update={"key_share": True})


def of_provider(db: Session, provider: Provider) -> Sequence[Identity]:
    """With their users locked."""
    theirs = select(Identity).where(Identity.provider_id == provider.id)
    members = select(User.id).where(User.id.in_(theirs.with_only_columns(Identity.user_id))).order_by(User.id)
    db.execute(members.with_for_update(key_share=True))
    return db.scalars(theirs).all()


def _record(db: Session, identity: Identity, person: Profile, spoken_at: float | None = None) -> None:
    provider = identity.provider
    _lock(db, identity.user)
    named = {*provider.join_groups, *provider.group_map, *provider.admin_groups}
    identity.upstream_groups = sorted(named.intersection(person.groups))  # The rest are none of our business.
    identity.label, identity.domains = text.clean(person.label), person.domains
    identity.strong = identity.strong or person.strong  # Else a sign-in without it would clear the way to a new factor.
    identity.heard_at = max(identity.heard_at, spoken_at or clock.now())
    identity.confirmed_at = min(identity.heard_at, clock.now())
    if identity.joined:
        identity.user.email = _email(person)
    if person.session_id:
        digest, until = _session_digest(provider, person.session_id), clock.now() + provider.max_age
        db.merge(UpstreamSession(digest=digest, identity_id=identity.id, expires_at=until))
    apply(db, _actor(provider), identity)


def _session_digest(provider: Provider, session_id: str) -> str:
    return secret.digest(f"{provider.id} {session_id}")


def apply(db: Session, actor: str, identity: Identity) -> Effect:
    """Give the user what the provider's last word earns under its present rules, and take back the rest."""
    standing = profile.judge(identity.provider, identity.domains, identity.upstream_groups)
    if identity.joined and not standing.may_join:
        return _withdraw(db, actor, identity, "the user may no longer join by their identity provider")
    return _confer(db, actor, identity, standing.groups, standing.admin)


def _confer(db: Session, actor: str, identity: Identity, groups: Sequence[str], admin: bool) -> Effect:
    user, effect = identity.user, Effect()
    linked = db.scalars(select(Identity).where(Identity.user_id == user.id)).all()
    before = {name for one in linked for name in one.gave_groups}
    identity.gave_groups = [name for name in groups if name in before or name not in user.groups]
    wanted = set(user.groups) - before | {name for one in linked for name in one.gave_groups}
    if wanted != set(user.groups):
        effect = users.set_groups(db, actor, user.name, sorted(wanted))
    # As with groups, an admin who was made one here stays one, whatever the provider says.
    was_given = any(one.gave_admin for one in linked)
    identity.gave_admin = admin and (was_given or user.role != "admin")
    role = "admin" if admin else "user" if was_given and not any(one.gave_admin for one in linked) else user.role
    if role != user.role:
        effect.add(users.set_role(db, actor, user, role))
    user.confirmed_until = min((until for one in linked if (until := sessions.confirms_until(one))), default=None)
    return effect


def _withdraw(db: Session, actor: str, identity: Identity, why: str) -> Effect:
    """End all that rests on this identity, until the user signs in with it again."""
    _lock(db, identity.user)
    hold_off_new_grants(db)
    user_id, provider_id, identity.confirmed_at = identity.user_id, identity.provider_id, 0
    identity.withdrawn_at = clock.now()
    db.execute(
        delete(BrowserSession).where(BrowserSession.user_id == user_id, BrowserSession.provider_id == provider_id)
    )
    db.execute(
        delete(PendingRequest).where(PendingRequest.user_id == user_id, PendingRequest.provider_id == provider_id)
    )
    effect = Effect.of(
        revocation.revoke_grants(db, actor, why, Grant.user_id == user_id, Grant.provider_id == provider_id)
    )
    effect.add(_confer(db, actor, identity, [], False))
    effect.add(Effect.of(reconcile(db, actor, Grant.user_id == user_id).ended))
    return effect


def unlink(db: Session, actor: str, identity: Identity) -> Effect:
    identity.joined = identity.anchors = False
    effect = _withdraw(db, actor, identity, "the identity provider was unlinked")
    events.audit(db, actor, "identity.unlink", identity.user.name, provider=identity.provider.name)
    db.delete(identity)
    db.flush()
    return effect


def log_out(db: Session, provider: Provider, claims: jwt.Claims) -> None:
    """A provider's logout message does not say whether the user left or was removed, so it is taken as the worse."""
    if not single_use.use(db, "logout", provider.id, claims["jti"], until=claims["exp"] + jwt.LEEWAY):
        raise InputError("its jti has been used before")
    if "sub" in claims:
        identity = find(db, provider, claims["sub"])
    else:
        session = db.get(UpstreamSession, _session_digest(provider, claims["sid"]))
        identity = db.get(Identity, session.identity_id) if session else None
    if identity:
        events.audit(db, _actor(provider), "identity.logout", identity.user.name)
        _withdraw(db, _actor(provider), identity, "the identity provider signed the user out")
