"""Which resources a user can reach, with which scopes, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import grant_types
from authsrv.server import resources
from authsrv.server.access import entitlement, facts, grant_kinds, revocation
from authsrv.server.access.facts import ClientFacts, Facts, GrantFacts, UserFacts
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Grant, Resource, SignIn, User

# Policy has nothing against this client, so whatever refuses it is about the user.
_ANY_APP = ClientFacts("", "static", grant_types=(grant_types.CODE,))


@dataclass(frozen=True)
class Reach:
    resource: Resource
    allowed: bool
    why: str
    scopes: list[str]
    """Those that the user may give an app."""
    apps: list[Client]
    """Those that hold a live grant."""
    denies_other_apps: bool = False
    """Only an app that a rule or an admin allows can connect."""


def of(db: Session, user: User) -> list[Reach]:
    """One entry for each resource that is not gone, in the order of their names. A second factor is taken as given."""
    user_facts = facts.read_all(db, User, User.id == user.id)[user.id]
    resource_facts = facts.read_all(db, Resource, resources.REGISTERED)
    book = rulebook.load(db)
    with_an_app = _resources_with_an_app(db, book, user_facts)
    apps = _apps_by_resource(db, user)
    found = []
    for resource in db.scalars(select(Resource).where(resources.REGISTERED, ~Resource.is_gone)):
        proposed = GrantFacts(grant_kinds.CONSENT.name, list(resource.scopes), sign_in=SignIn(clock.now(), "mfa"))
        try:
            given = entitlement.judge(
                Facts(proposed, user_facts, _ANY_APP, resource_facts[resource.id], book, clock.now())
            )
        except Refusal as refusal:
            found.append(Reach(resource, False, _why_not(refusal), [], []))
            continue
        denies_apps = (resource.default_verdict or book.options.default) == "deny"
        has_no_app = with_an_app is not None and resource.key not in with_an_app
        if denies_apps and has_no_app and not resource.personal_tokens:
            found.append(Reach(resource, False, "Apps are denied by default, and none is allowed for them.", [], []))
        else:
            why = _why(resource, user_facts)
            found.append(Reach(resource, True, why, given.scopes, apps.get(resource.id, []), denies_apps))
    return sorted(found, key=lambda reach: reach.resource.label.casefold())


def _resources_with_an_app(db: Session, book: rulebook.PolicyRules, user: UserFacts) -> set[str] | None:
    """The keys of the resources for which a rule or an admin gives this user some app. None stands for all."""
    limits: list[Sequence[str] | None] = []
    for rule in book.all():
        admits_user = not rule.groups or not set(rule.groups).isdisjoint(user.groups)
        has_expired = rule.expires_at is not None and rule.expires_at <= clock.now()
        if rule.verdict != "deny" and admits_user and not has_expired:
            limits.append(rule.resources)
    static = select(Client.only_resources, Client.grant_types).where(Client.kind == "static", ~Client.disabled)
    limits += [
        keys for keys, grants in db.execute(static) if grant_types.REFRESH in grants or grant_types.CODE in grants
    ]
    if not all(limits):
        return None
    return {key for keys in limits for key in keys or ()}


def _apps_by_resource(db: Session, user: User) -> dict[str, list[Client]]:
    held = select(Grant.resource_id, Grant.client_id).where(revocation.live(), Grant.user_id == user.id).distinct()
    apps: dict[str, list[Client]] = {}
    for resource_id, client_id in db.execute(held).all():
        apps.setdefault(resource_id, []).append(db.get_one(Client, client_id))
    return apps


def _why(resource: Resource, user: UserFacts) -> str:
    if resource.admins_only:
        return "They are an admin."
    shared = [group for group in resource.groups if group in user.groups]
    if shared:
        return f"They are in {' and '.join(shared)}."
    return f"It is open to every user of {resource.sign_in}." if resource.sign_in else "It is open to every user."


def _why_not(refusal: Refusal) -> str:
    match refusal.reason:
        case "user outside the group" | "user of another sign-in":
            return f"It is only for {refusal.expected}."
        case "admins only":
            return "It is only for admins."
        case "guest":
            return "Their groups limit them to other MCP servers."
        case "no scope allowed":
            return "Each of its scopes needs a group that they are not in."
        case "sign-in too old":
            return "They must first sign in at their identity provider."
        case _:
            return refusal.description
