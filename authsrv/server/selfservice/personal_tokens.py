"""A user's personal access tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import grant_types
from authsrv.server import resources
from authsrv.server.access import entitlement, facts, revocation
from authsrv.server.access.facts import ClientFacts, Facts, GrantFacts
from authsrv.server.access.grant_kinds import PERSONAL_TOKEN
from authsrv.server.accounts import sign_in_methods
from authsrv.server.clients import rulebook
from authsrv.server.core.db.locks import hold_off_revocations
from authsrv.server.core.db.models import BrowserSession, Client, Grant, Resource, SignIn, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.oauth.grant_types import personal_token
from authsrv.server.oauth.token import tokens
from authsrv.server.selfservice import own_grants

MAX_LIFETIME = 365 * 86400
MAX_PER_USER = 50
_USUAL_DAYS = (7, 30, 90, 365)


def of(db: Session, user: User) -> list[Grant]:
    return [grant for grant in own_grants.live(db, user) if grant.kind == PERSONAL_TOKEN.name]


def offers(db: Session, session: BrowserSession) -> list[tuple[Resource, list[str]]]:
    """The resources for which this user could make a token, each with the scopes that they may have."""
    client_id = grant_types.PERSONAL_CLIENT_ID
    # The built-in client is made with the first token.
    client = facts.read_all(db, Client, Client.id == client_id).get(client_id, ClientFacts(client_id, "static"))
    user = facts.read_all(db, User, User.id == session.user_id)[session.user_id]
    sign_in = replace(session.sign_in, methods="mfa")  # The page asks for a second factor if one is needed.
    resource_facts = facts.read_all(db, Resource, Resource.personal_tokens.is_(True))
    rules = rulebook.load(db)
    found = []
    for resource in db.scalars(
        select(Resource).where(Resource.personal_tokens, ~Resource.is_gone).order_by(Resource.key)
    ):
        proposed = GrantFacts(PERSONAL_TOKEN.name, list(resource.scopes), sign_in=sign_in)
        with suppress(Refusal):
            entitled = entitlement.judge(Facts(proposed, user, client, resource_facts[resource.id], rules, clock.now()))
            found.append((resource, entitled.scopes))
    return found


def latest_end(session: BrowserSession) -> float | None:
    """The time that no token from this session may outlast, if its sign-in at an identity provider sets one."""
    return _latest_end(session.user, session.sign_in)


def _latest_end(user: User, sign_in: SignIn) -> float | None:
    # A token may outlast a sign-in at a provider only if that provider has to keep confirming the user anyway.
    return sign_in.ends_at if user.confirmed_until is None else None


def lifetimes(session: BrowserSession) -> dict[str, str]:
    """The lifetimes that a token from this session can have: each as `add` takes it, and in words."""
    end = latest_end(session)
    seconds_left = end - clock.now() if end else MAX_LIFETIME
    possible = {f"{days}d": f"{days} days" for days in _USUAL_DAYS if days * 86400 <= seconds_left}
    if end:
        possible[f"{int(seconds_left)}s"] = f"{text.describe_duration(seconds_left)}, the longest possible"
    return possible


def add(
    db: Session, instance: Instance, session: BrowserSession, label: str, url: str, scopes: Sequence[str], expires: str
) -> tuple[Grant, str]:
    """Make a token. Returns its grant and the token itself, which is not stored."""
    user = sign_in_methods.recheck(db, session)
    hold_off_revocations(db)
    resource = resources.require_typed(db, url)
    now = clock.now()
    sign_in = session.sign_in
    ends_at = text.parse_expiry(expires, now)
    if not now < ends_at <= now + MAX_LIFETIME + 1:
        raise InputError("a token must expire within a year")
    if len(of(db, user)) >= MAX_PER_USER:
        raise InputError(f"you may have at most {MAX_PER_USER} tokens; revoke one first")
    if resource.scopes and not set(scopes) & set(resource.scopes):
        raise InputError("tick at least one permission")
    ends_at = min(ends_at, _latest_end(user, sign_in) or ends_at)
    personal_token.ensure_client(db)
    proposed = GrantFacts(PERSONAL_TOKEN.name, [name for name in resource.scopes if name in scopes], sign_in=sign_in)
    entitled = entitlement.judge(facts.read(db, proposed, user.id, grant_types.PERSONAL_CLIENT_ID, resource.id))
    grant = Grant(
        kind=PERSONAL_TOKEN.name,
        label=text.clean(label, 60) or "Token",
        attempt_id=secret.new_id()[:16],
        user=user,
        client_id=grant_types.PERSONAL_CLIENT_ID,
        resource=resource,
        redirect_uri="",
        scopes=entitled.scopes,
        asked_scopes=[],
        sign_in=replace(sign_in, ends_at=ends_at),
        expires_at=ends_at,
    )
    db.add(grant)
    db.flush()
    events.audit(db, events.actor(user), "personal_token.add", grant.id, resource=resource.url, scopes=grant.scopes)
    return grant, tokens.personal_token(instance, grant.id, grant.salt)


def revoke(db: Session, user: User, grant_id: str) -> None:
    revocation.revoke_grants(
        db, events.actor(user), "the user revoked it", Grant.user_id == user.id, Grant.id == grant_id
    )
