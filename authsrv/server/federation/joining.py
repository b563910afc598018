"""Finding the one account of a person whom an identity provider vouches for, or making it.

An address leads only to an invitation that nobody has used. Any other account that has it stops a second from being
made, and its owner must sign in to it to link the provider. So does one with the same name, unless the person says
that it is not theirs.
"""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import secret, text
from authsrv.protocol.errors import Refusal
from authsrv.server.accounts import editing, sign_in_methods, users
from authsrv.server.core.db.locks import lock_name
from authsrv.server.core.db.models import Identity, Provider, ScimUser, User
from authsrv.server.core.records import attempts
from authsrv.server.federation import given_access, identities, profile
from authsrv.server.federation.profile import Profile
from authsrv.server.federation.scim import former_users


class MayHaveAccount(Refusal):
    """The person may join, but an account here has their verified address, or their name."""


class NameTaken(MayHaveAccount):
    """Only the name is the same, so the person may also say that the account is someone else's."""


def admit(
    db: Session, provider: Provider, person: Profile, issued_at: float | None = None, *, is_namesake: bool = False
) -> Identity:
    """Return the person's identity, and record the sign-in. Refuse if they have no account and may not join.

    With `is_namesake`, the person has said that the account here which has their name is not theirs.
    """
    may_join = profile.evaluate_access(provider, person.domains, person.groups).may_join
    identity = identities.find(db, provider, person.subject) or _first_sign_in(
        db, provider, person, may_join, is_namesake
    )
    if identity:
        attempts.about(user=identity.user.name)
        identities.record(db, identity, person, issued_at)
    if identity is None or (identity.joined and not may_join):
        raise person.userinfo_failure or _may_not_join(provider, person, is_assertion=issued_at is not None)
    return identity


def record_assertion(db: Session, provider: Provider, person: Profile, issued_at: float) -> None:
    """Count an ID-JAG as a sign-in at the provider, if it is news and has the claims that its rules need."""
    if identity := identities.find(db, provider, person.subject):
        given_access.lock(db, identity.user)
        db.refresh(identity)
        uses_groups = provider.join_groups or provider.group_map or provider.admin_groups
        needs_groups = identity.upstream_groups if identity.provisioned else uses_groups
        if (needs_groups and not person.has_groups_claim) or not identities.is_news(identity, issued_at):
            return
        person = replace(person, strong=False)  # It does not show that the user can pass a second factor in a browser.
        if "email_verified" not in person.claims:
            person = replace(person, domains=identity.domains, email=identity.user.email, username=identity.label)
    try:
        admit(db, db.get_one(Provider, provider.id), person, issued_at)
    except Refusal as refusal:
        refusal.status = 400  # It goes to the token endpoint.
        raise


def hold_off_others_joining(db: Session, provider: Provider, email: str | None) -> None:
    """Take this before looking for a person's account in order to make one. They may be joining in another tab."""
    db.execute(select(Provider.id).where(Provider.id == provider.id).with_for_update(key_share=True))
    if email:
        lock_name(db, "address", users.email_key(email))


def claimable_invitation(db: Session, provider: Provider, with_address: Sequence[User]) -> User | None:
    """Given all the accounts that have an address, the one that this provider may take over. It is locked."""
    if len(with_address) != 1:
        return None
    user = with_address[0]
    given_access.lock(db, user)
    is_unused = user.claimable and sign_in_methods.of(db, user).count == 0
    in_join_domain = profile.domain_of(user.email or "") in provider.join_domains
    return user if is_unused and in_join_domain and user.role == "user" and not user.disabled else None


def _first_sign_in(
    db: Session, provider: Provider, person: Profile, may_join: bool, is_namesake: bool
) -> Identity | None:
    hold_off_others_joining(db, provider, person.email)
    if identity := identities.find(db, provider, person.subject):
        return identity
    if identity := identities.find_provisioned(db, provider, person.external_id):
        given_access.lock(db, identity.user)
        if identity.has_signed_in:
            raise _unmatched(provider, person, f"another subject has signed in as {identity.user.name}")
        identity.subject = person.subject
        return identity
    _refuse_if_provisioned_otherwise(db, provider, person)
    if not may_join:
        return None
    if former_users.is_kept_out(db, provider, person.subject, person.external_id):
        raise _deleted_by_provider(provider, person)

    actor = given_access.actor(provider)
    if with_address := users.with_email(db, person.email):
        # At Google an address may be verified while its domain is not.
        domain_is_verified = profile.domain_of(person.email or "") in person.domains
        invited = claimable_invitation(db, provider, with_address) if domain_is_verified else None
        if invited is None:
            raise _address_taken(provider, person, with_address)
        return identities.add(db, actor, provider, invited, person.subject, person.label)

    if person.userinfo_failure and person.userinfo_failure.status == 503 and not person.email:
        raise person.userinfo_failure  # A later try may bring the address of an account that is here already.
    if not is_namesake and (namesake := _possibly_their_account(db, provider, person)):
        raise _name_taken(provider, person, namesake)
    name = _free_name(db, provider, person)
    user = editing.add(db, actor, name, None, email=person.email, display_name=person.display_name)
    identity = identities.add(db, actor, provider, user, person.subject, person.label)
    identity.joined = True
    return identity


def _refuse_if_provisioned_otherwise(db: Session, provider: Provider, person: Profile) -> None:
    """Make no second account for someone who seems to be provisioned under an `externalId` that does not match."""
    names = [users.name_key(name) for name in (person.username, person.email) if name]
    same_name = select(ScimUser).where(ScimUser.provider_id == provider.id, ScimUser.name_key.in_(names))
    if provisioned := db.scalar(same_name.limit(1)):
        raise _unmatched(provider, person, "a provisioned user has that name", provisioned.external_id)


def _possibly_their_account(db: Session, provider: Provider, person: Profile) -> User | None:
    """An account with the person's name, to which they could link the provider."""
    by_name = [users.find(db, name) for name in (person.username, person.email) if name]
    by_mailbox = users.find(db, person.email.partition("@")[0]) if person.email else None
    if by_mailbox and not by_mailbox.email:
        by_name.append(by_mailbox)
    for user in filter(None, by_name):
        linked = sign_in_methods.of(db, user).identities
        can_link = not identities.owner(linked) and all(identity.provider_id != provider.id for identity in linked)
        if can_link and user.app is None:
            return user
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


def _may_not_join(provider: Provider, person: Profile, *, is_assertion: bool) -> Refusal:
    remedy = "Invite the user, or widen who may join by this provider. Its Test button shows what it sends."
    if is_assertion:
        remedy = profile.ADMITTING_ASSERTIONS
    return Refusal(
        "access_denied",
        f"Your {provider.label} account, {text.clean(person.label)}, has no access here. If you have an account "
        f"here, sign in to it another way and link {provider.label} on your account page. Or else ask your admin.",
        reason="may not join",
        remedy=remedy,
        detail="; ".join(person.ignored),
        sent=f"{person.label}; verified domains: {', '.join(person.domains) or 'none'}; "
        f"groups: {', '.join(person.groups) or 'none'}",
        expected=", ".join(provider.join_domains + provider.join_groups) or "an invitation",
        status=403,
        commit=True,  # Keep whatever `identities.record` has revoked.
    )


def _deleted_by_provider(provider: Provider, person: Profile) -> Refusal:
    return Refusal(
        "access_denied",
        f"Your {provider.label} account, {text.clean(person.label)}, no longer has access here. Ask your admin.",
        reason="may not join",
        remedy=f"{provider.label} deleted this user by SCIM. To let them back in, have it provision them again.",
        sent=person.label,
        status=403,
    )


def _address_taken(provider: Provider, person: Profile, with_address: Sequence[User]) -> Refusal:
    """The person has shown that the address is theirs. They learn only that it is in use."""
    return MayHaveAccount(
        "access_denied",
        f"An account here already has the address {person.email}. Sign in to it as you usually do, and you can link "
        f"{provider.label} to it. If you were invited and have never signed in, open your invitation's link.",
        reason="address has an account",
        remedy="The user must sign in to that account and link the provider. If they cannot: `authsrv user recover`.",
        detail=f"the account is {', '.join(user.name for user in with_address)}",
        sent=person.email or "",
        status=409,
    )


def _name_taken(provider: Provider, person: Profile, namesake: User) -> Refusal:
    return NameTaken(
        "access_denied",
        f"An account here is already named {namesake.name}. If it is yours, sign in to it as you usually do, and you "
        f"can link {provider.label} to it. If you were invited and have never signed in, open your invitation's link.",
        reason="name has an account",
        remedy=f"The user must sign in with {provider.label} in a browser, and say whether that account is theirs.",
        sent=person.label,
        status=409,
    )


def _unmatched(provider: Provider, person: Profile, detail: str, external_id: str | None = None) -> Refusal:
    claim = profile.scim_claim(provider)
    return Refusal(
        "access_denied",
        f"Your {provider.label} account, {text.clean(person.label)}, cannot be matched to an account here. "
        "Ask your admin.",
        reason="provisioned user does not match",
        remedy=f"Have the provider send each user's {claim} claim as their externalId. At Entra, map objectId to it.",
        detail=detail,
        sent=f"{claim}: {person.external_id or 'none'}",
        expected=external_id or "",
        status=403,
    )
