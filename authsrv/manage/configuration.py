"""Configuration as code: all that an operator describes, as one TOML file."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime
from typing import Annotated, Any, TypeVar

import tomli_w
from pydantic import TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.clients import rulebook
from authsrv.core.db.models import Client, Group, Resource
from authsrv.core.keys import Keys
from authsrv.manage import clients, groups, inputs, policy, resources
from authsrv.manage.effects import Effect, Outcome, changing_policy
from authsrv.manage.named import KINDS
from authsrv.manage.policy import NewRule
from authsrv.manage.providers import NewProvider
from authsrv.manage.services import NewService
from authsrv.manage.workloads import NewWorkload
from authsrv.protocol import grant_types, text, tomlfile, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.policy import Rule
from authsrv.resources import REGISTERED

T = TypeVar("T")


@dataclass(frozen=True, config=inputs.STRICT)
class Configuration:
    """authsrv's configuration file, for `authsrv apply`."""

    policy: rulebook.Options | None = None
    group: Sequence[groups.NewGroup] = ()
    resource: Sequence[resources.NewResource] = ()
    client: Annotated[Sequence[clients.StaticClient], inputs.ask("Static clients")] = ()
    rule: Sequence[NewRule] = ()
    provider: Sequence[NewProvider] = ()
    service: Sequence[NewService] = ()
    workload: Sequence[NewWorkload] = ()


_ADAPTER = TypeAdapter(Configuration)
_TABLES = (
    Configuration,
    rulebook.Options,
    groups.NewGroup,
    resources.NewResource,
    clients.StaticClient,
    NewRule,
    *(kind.wanted for kind in KINDS.values()),
)


@functools.cache
def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | _ADAPTER.json_schema()


def _rule_as_wanted(rule: Rule) -> policy.NewRule:
    expires = f"{datetime.fromtimestamp(rule.expires_at, UTC):%Y-%m-%dT%H:%M:%SZ}" if rule.expires_at else ""
    return policy.NewRule(
        rule.pattern,
        rule.verdict,
        rule.resources,
        rule.scopes,
        rule.groups,
        rule.note,
        expires,
        rule.approved,
        [grant_types.SHORT[one] for one in rule.grants],
    )


def _table(value: Any) -> dict[str, Any]:
    """Without what is at its default."""
    found = {field.name: (getattr(value, field.name), field.default) for field in dataclasses.fields(value)}
    return {name: one for name, (one, default) in found.items() if one != default and (one or one is False)}


def _current(db: Session) -> dict[str, dict[Any, Any]]:
    static = db.scalars(select(Client).where(Client.kind == "static", ~Client.built_in).order_by(Client.id))
    found: dict[str, dict[Any, Any]] = {
        "group": {one.name: one for one in db.scalars(select(Group).order_by(Group.name))},
        "resource": {one.key: one for one in db.scalars(select(Resource).where(REGISTERED).order_by(Resource.key))},
        "client": {one.id: one for one in static},
        "rule": {policy.identity(one): one for one in sorted(rulebook.load(db).all(), key=policy.identity)},
    }
    return found | {name: kind.every(db) for name, kind in KINDS.items()}


_AS_WANTED: dict[str, Callable[[Any], Any]] = {
    "group": lambda group: groups.NewGroup(group.name, group.description),
    "resource": resources.as_wanted,
    "client": clients.as_wanted,
    "rule": _rule_as_wanted,
} | {name: kind.as_wanted for name, kind in KINDS.items()}


def export(db: Session) -> str:
    """The same configuration always gives the same text. Secrets and users are not in it."""
    parts = [tomli_w.dumps({"policy": dataclasses.asdict(rulebook.load(db).options)})]
    for kind, found in _current(db).items():
        for one in found.values():
            parts.append(f"[[{kind}]]\n" + tomli_w.dumps({kind: _table(_AS_WANTED[kind](one))}).partition("\n")[2])
    return "\n".join(parts)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(one) for name, one in value.items()}
    if isinstance(value, list):
        return [_plain(one) for one in value]
    if isinstance(value, str) and "\0" in value:
        raise InputError("a value holds a NUL character")
    return value.isoformat() if isinstance(value, date) else value


def parse(raw: bytes, name: str) -> Configuration:
    table = _plain(tomlfile.loads(raw, name))
    if not table:
        raise InputError(f"{name} is empty")  # As a failed export leaves it; pruning by it would remove everything.
    try:
        return _ADAPTER.validate_python(table)
    except ValidationError as error:
        known = [field.name for one in _TABLES for field in dataclasses.fields(one)]
        raise InputError(f"{name}: {inputs.explain(error, known)}") from None


class _Application:
    """One file being applied, and the account of what that changed."""

    def __init__(self, db: Session, actor: str, vault: Keys) -> None:
        self.db, self.actor, self.vault = db, actor, vault
        self.unlisted = _current(db)
        self.outcome = Outcome("Applying the file")
        self._seen: set[tuple[str, object]] = set()

    def each(self, kind: str, items: Iterable[T], apply_one: Callable[[T], None]) -> None:
        for number, item in enumerate(items, 1):
            try:
                apply_one(item)
            except InputError as error:
                raise InputError(f"{kind} {number}: {error}") from None

    def claim(self, kind: str, key: object) -> Any:
        if (kind, key) in self._seen:
            raise InputError(f"it repeats an earlier {kind}")
        self._seen.add((kind, key))
        return self.unlisted[kind].pop(key, None)

    def say(self, name: str, before: Any, after: Any) -> bool:
        old: dict[str, Any]
        new: dict[str, Any]
        old, new = (_ADAPTER_FOR[type(after)].dump_python(one, mode="json") if one else {} for one in (before, after))
        differences = [f"{key}: {old[key]!r} → {new[key]!r}" for key in old if old[key] != new[key]]
        if differences or not before:
            self.outcome.changes.append(f"~ {name}: {'; '.join(differences)}" if before else f"+ {name}")
        return bool(differences) or not before

    def group(self, wanted: groups.NewGroup) -> None:
        wanted = groups.check(wanted)
        found = self.claim("group", wanted.name)
        if self.say(f"group {wanted.name}", found and _AS_WANTED["group"](found), wanted):
            groups.put(self.db, self.actor, wanted)

    def resource(self, wanted: resources.NewResource) -> None:
        found = self.claim("resource", urls.resource_key(resources.check(wanted)["url"]))
        before = found and resources.as_wanted(found)
        if found:
            self.outcome.effect.add(resources.store(self.db, self.actor, found, wanted))
        else:
            found, self.outcome.secrets[wanted.url.strip()] = resources.add(self.db, self.actor, wanted)
        self.say(f"resource {found.url}", before, resources.as_wanted(found))

    def client(self, wanted: clients.StaticClient) -> None:
        same_name = [one.id for one in self.unlisted["client"].values() if one.name == text.clean(wanted.name, 80)]
        found = self.claim("client", wanted.client_id.strip() or next(iter(same_name), wanted.name))
        before = found and clients.as_wanted(found)
        if found:
            self.outcome.effect.add(
                clients.change(self.db, self.actor, dataclasses.replace(wanted, client_id=found.id))
            )
        else:
            found, secret = clients.add(self.db, self.actor, wanted)
            self.outcome.secrets.update({found.id: secret} if secret else {})
        self.say(f"client {found.name} ({found.id})", before, clients.as_wanted(found))

    def rule(self, wanted: policy.NewRule) -> None:
        if wanted.expires.strip() and text.parse_expiry(wanted.expires, clock.now()) <= clock.now():
            self.outcome.effect.notes.append(f"The rule for {text.clean(wanted.pattern)} has expired, and is left out.")
            if stored := self.claim(
                "rule", policy.identity(policy.check(self.db, dataclasses.replace(wanted, expires="")))
            ):
                policy.discard(self.db, self.actor, stored)
                self.outcome.changes.append(f"- rule {stored}")
            return
        rule = policy.check(self.db, wanted)
        found = self.claim("rule", policy.identity(rule))
        if self.say(f"rule {rule}", found and _rule_as_wanted(found), _rule_as_wanted(rule)):
            policy.store(self.db, self.actor, rule, [found] if found else [])

    def named(self, table: str, wanted: Any) -> None:
        kind, name = KINDS[table], wanted.name.strip().lower()
        found = self.claim(table, name)
        before = found and kind.as_wanted(found)
        self.outcome.effect.add(kind.put(self.db, self.actor, self.vault, wanted))
        self.say(f"{table} {name}", before, kind.current(self.db, name))

    def kept(self) -> list[str]:
        rules = self.unlisted["rule"].values()
        left = [f"rule {rule}" for rule in rules]
        left += [f"{kind} {key}" for kind, found in self.unlisted.items() if kind != "rule" for key in found]
        listed = f"{text.count(len(left), 'item')} ({text.clean(', '.join(left), 300)})"
        notes = [f"Not in the file, and kept: {listed}. Pruning would remove them."] if left else []
        patterns = {
            rule.pattern for rule in rulebook.load(self.db).all() if ("rule", policy.identity(rule)) in self._seen
        }
        return notes + [
            f"The rule {rule} stays beside the file's, and the stricter wins."
            for rule in rules
            if rule.pattern in patterns
        ]

    def prune(self) -> None:
        db, actor, effect = self.db, self.actor, self.outcome.effect
        for rule in self.unlisted["rule"].values():
            policy.discard(db, actor, rule)
            self.outcome.changes.append(f"- rule {rule}")
        removals: dict[str, Callable[[Session, str, str], Effect]]
        removals = {name: kind.remove for name, kind in KINDS.items()}
        removals |= {"client": clients.remove, "resource": resources.remove, "group": groups.remove}
        for kind, remove in removals.items():
            for key in self.unlisted[kind]:
                effect.add(remove(db, actor, key))
                self.outcome.changes.append(f"- {kind} {key}")


_ADAPTER_FOR: dict[type, TypeAdapter[Any]] = {one: TypeAdapter(one) for one in _TABLES[1:]}


def apply(db: Session, actor: str, vault: Keys, wanted: Configuration, *, prune: bool = False) -> Outcome:
    """In the caller's one transaction, so a fault anywhere leaves nothing changed."""
    if sum(resource.is_default for resource in wanted.resource) > 1:
        raise InputError("only one resource may have is_default")
    with changing_policy(db, actor) as effect:
        run = _Application(db, actor, vault)
        if wanted.policy and run.say("policy", rulebook.load(db).options, wanted.policy):
            policy.store_options(db, actor, **dataclasses.asdict(wanted.policy))
        run.each("group", wanted.group, run.group)
        run.each("resource", wanted.resource, run.resource)
        run.each("rule", wanted.rule, run.rule)
        # A client's change is checked against its grants at once, which must be under the file's rules.
        rulebook.mark_changed(db)
        run.each("client", wanted.client, run.client)
        for table in KINDS:
            run.each(table, getattr(wanted, table), functools.partial(run.named, table))
        if prune:
            run.prune()
        else:
            effect.notes += run.kept()
    run.outcome.effect.add(effect)
    return run.outcome
