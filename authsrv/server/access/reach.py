"""Which resources a user or a machine can reach, with which scopes, and why. `entitlement.judge` decides each."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import policy
from authsrv.protocol.oauth import scopes as scope_names
from authsrv.server import resources
from authsrv.server.access import entitlement, facts, grant_kinds, possible_clients, revocation
from authsrv.server.access.facts import Facts, GrantFacts, ResourceFacts, UserFacts
from authsrv.server.access.possible_clients import TRUSTED_APP, UNKNOWN_APP, Way
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Grant, Resource, SignIn, User
from authsrv.server.core.db.statements import among

_NO_APP_YET = "Apps need an admin's review, and none is approved for them yet."


@dataclass(frozen=True)
class Access:
    allowed: bool
    why: str
    scopes: Sequence[str] = ()
    """Those that some app may be given."""
    denies_other_apps: bool = False
    """Only an app that a rule or an admin allows can connect."""
    refuses_only_scopes: bool = False
    """A grant from before the resource had scopes still works."""


class Examiner:
    """Judges by the settings as they were when it was made, and takes a second factor as given. It holds no row."""

    def __init__(self, db: Session) -> None:
        self._book = rulebook.load(db)
        self._now = clock.now()
        self._sign_in = SignIn(self._now, "mfa")
        offered = facts.read_all(db, Resource, resources.OFFERED)
        self._resources: dict[str, ResourceFacts] = {resource.key: resource for resource in offered.values()}
        self._exchanging = [resource.key for resource in offered.values() if resource.exchanges]
        is_open_to_any_app = all(self._is_admitted(UNKNOWN_APP, resource) for resource in offered.values())
        ways = [] if is_open_to_any_app else possible_clients.for_users(db, self._book)
        self._ways = [(self._limits_on(way), way) for way in ways]
        self._ways_by_resource: dict[str, list[Way]] = {}

    def of_user(self, user: UserFacts, keys: Collection[str]) -> dict[str, Access]:
        """By each resource's key."""
        found = {key: self._direct(user, self._resources[key]) for key in {*keys, *self._exchanging}}
        self._add_exchanges(found, user, TRUSTED_APP)
        return found

    def of_machine(self, way: Way, keys: Collection[str]) -> dict[str, Access]:
        found = {}
        for key in {*keys, *self._exchanging}:
            try:
                found[key] = Access(True, "An admin gave it this server.", self._judge(None, way, self._resources[key]))
            except Refusal as refusal:
                found[key] = Access(False, _why_not(refusal))
        self._add_exchanges(found, None, way)
        return found

    def _judge(
        self, user: UserFacts | None, way: Way, resource: ResourceFacts, acting: ResourceFacts | None = None
    ) -> list[str]:
        kind = grant_kinds.EXCHANGE if acting else way.kind
        proposed = GrantFacts(kind.name, list(resource.scopes), sign_in=self._sign_in)
        case = Facts(proposed, user, way.client, resource, self._book, self._now, way.provider, acting)
        return entitlement.judge(case).scopes

    def _scopes_or_none(
        self, user: UserFacts | None, way: Way, resource: ResourceFacts, acting: ResourceFacts | None = None
    ) -> list[str] | None:
        try:
            return self._judge(user, way, resource, acting)
        except Refusal:
            return None

    def _direct(self, user: UserFacts, resource: ResourceFacts) -> Access:
        of_any_app = self._scopes_or_none(user, UNKNOWN_APP, resource)
        if of_any_app == list(resource.scopes):
            return Access(True, _why(resource, user), list(resource.scopes))
        try:
            at_most = self._judge(user, TRUSTED_APP, resource)
        except Refusal as refusal:
            return Access(False, _why_not(refusal), refuses_only_scopes=refusal.reason == "no scope allowed")
        why = _why(resource, user)
        if of_any_app == at_most:
            return Access(True, why, at_most)
        given: set[str] | None = None
        for way in self._ways_to(resource):
            if (scopes := self._scopes_or_none(user, way, resource)) is not None:
                given = {*(given or ()), *scopes}
                if len(given) == len(at_most):
                    break
        if given is None:
            is_reviewed = self._book.decide(UNKNOWN_APP.client.subject, resource, self._now).verdict == "review"
            why = _NO_APP_YET if is_reviewed else "Apps are denied by default, and none is allowed for them."
            return Access(False, why)
        return Access(True, why, [name for name in at_most if name in given], denies_other_apps=True)

    def _limits_on(self, way: Way) -> Hashable:
        """Of ways that have the same, and that policy admits, one stands for all."""
        client = way.client
        rules = [rule for pattern in policy.patterns_for(client.subject) for rule in self._book.rules.get(pattern, ())]
        rules = [rule for rule in rules if rule.expires_at is None or rule.expires_at > self._now]
        by_rules = tuple(
            (rule.verdict, *map(tuple, (rule.resources, rule.groups, rule.scopes, rule.grants))) for rule in rules
        )
        return (
            way.kind.name,
            way.provider,
            client.kind,
            client.disabled,
            tuple(client.grant_types),
            client.only_resources,
            client.only_scopes,
            by_rules,
        )

    def _ways_to(self, resource: ResourceFacts) -> list[Way]:
        if resource.key not in self._ways_by_resource:
            admitted: dict[Hashable, Way] = {}
            for limits, way in self._ways:
                if limits not in admitted and self._is_admitted(way, resource):
                    admitted[limits] = way
            self._ways_by_resource[resource.key] = list(admitted.values())
        return self._ways_by_resource[resource.key]

    def _is_admitted(self, way: Way, resource: ResourceFacts) -> bool:
        is_barred = way.client.only_resources is not None and resource.key not in way.client.only_resources
        return not is_barred and self._book.decide(way.client.subject, resource, self._now).verdict in (
            "trust",
            "allow",
        )

    def _add_exchanges(self, found: dict[str, Access], user: UserFacts | None, way: Way) -> None:
        """A resource that they reach may call others for them, and those may call further ones."""
        acting_keys = [key for key in self._exchanging if found[key].allowed]
        for acting_key in acting_keys:  # The list grows as more are reached.
            acting = self._resources[acting_key]
            for key in acting.exchanges.keys() & found.keys():
                scopes = self._scopes_or_none(user, way, self._resources[key], acting)
                if scopes is None:
                    continue
                if found[key].allowed:
                    found[key] = replace(found[key], scopes=list(dict.fromkeys([*found[key].scopes, *scopes])))
                else:
                    found[key] = Access(True, f"Only by way of {acting.url}, which may call it for them.", scopes)
                    acting_keys += [key] if key in self._exchanging else []

    def can_connect(self, user: UserFacts, key: str) -> Access:
        """With an app of their own, which may first need an admin's review."""
        resource = self._resources[key]
        access = self._direct(user, resource)
        if access.why == _NO_APP_YET:
            return Access(True, _why(resource, user), self._judge(user, TRUSTED_APP, resource))
        return access


def scopeless_grants(db: Session, user_ids: Collection[str]) -> dict[str, list[str]]:
    """By user, the keys of the resources for which they hold a live grant with none of its scopes."""
    held = select(Grant.user_id, Resource.key, Grant.scopes).join(Grant.resource)
    found: dict[str, list[str]] = {}
    for user_id, key, granted in db.execute(held.where(revocation.live(), among(db, Grant.user_id, user_ids))):
        if user_id and not scope_names.of_resource(granted):
            found.setdefault(user_id, []).append(key)
    return found


def with_earlier_grants(found: Mapping[str, Access], scopeless_keys: Collection[str]) -> Mapping[str, Access]:
    kept = [key for key in scopeless_keys if key in found and found[key].refuses_only_scopes]
    earlier = Access(True, "Only with an app that they connected before it had scopes.")
    return {**found, **dict.fromkeys(kept, earlier)} if kept else found


@dataclass(frozen=True)
class Reach:
    resource: Resource
    access: Access
    apps: list[Client]
    """Those that hold a live grant."""


def of(db: Session, user: User) -> list[Reach]:
    """Where the user could connect an app: each resource that is not gone, in the order of their names."""
    user_facts = facts.read_all(db, User, User.id == user.id)[user.id]
    examiner = Examiner(db)
    apps = _apps_by_resource(db, user)
    offered = db.scalars(select(Resource).where(resources.OFFERED))
    found = [Reach(one, examiner.can_connect(user_facts, one.key), apps.get(one.id, [])) for one in offered]
    return sorted(found, key=lambda reach: reach.resource.label.casefold())


def _apps_by_resource(db: Session, user: User) -> dict[str, list[Client]]:
    held = select(Grant.resource_id, Grant.client_id).where(revocation.live(), Grant.user_id == user.id).distinct()
    apps: dict[str, list[Client]] = {}
    for resource_id, client_id in db.execute(held).all():
        apps.setdefault(resource_id, []).append(db.get_one(Client, client_id))
    return apps


def _why(resource: ResourceFacts, user: UserFacts) -> str:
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
            return f"None of its scopes may be given: {refusal.detail or 'the client has none of them'}."
        case "sign-in too old":
            return "They must first sign in at their identity provider."
        case _:
            return refusal.description
