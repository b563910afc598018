"""The stored policy, as each request reads it."""

import json
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Annotated, Literal

from cachetools import LRUCache, cached
from pydantic import ConfigDict, Field, with_config
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db import state
from authsrv.core.db.models import Client, Resource, RuleRow, User
from authsrv.protocol import patterns, policy, secret
from authsrv.protocol.grant_types import DEVICE
from authsrv.protocol.policy import Decision, Rule, Subject, Verdict

VERSION, _OPTIONS = "policy_version", "policy_options"


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Options:
    default: Annotated[Verdict, Field(title="Default verdict", description="For clients that no rule matches.")] = (
        "allow"
    )
    registration: Annotated[Literal["open", "token", "off"], Field(title="Dynamic registration")] = "open"
    same_origin_redirects: Annotated[bool, Field(title="Require web redirects on the document's own origin")] = False
    refuse_loopback_only: Annotated[bool, Field(title="Refuse clients that have only loopback redirects")] = False
    review_changes: Annotated[bool, Field(title="Review a trusted client again when its document changes")] = False
    second_factor_admins: Annotated[bool, Field(title="Require a passkey or second factor of admins and viewers")] = (
        False
    )
    second_factor_groups: Annotated[Sequence[str], Field(title="Require one of users in these groups")] = ()
    pushed_requests: Annotated[bool, Field(title="Accept pushed authorization requests")] = True

    def require_second_factor(self, user: User) -> bool:
        by_group = bool(self.second_factor_groups) and not set(self.second_factor_groups).isdisjoint(user.groups)
        return by_group or (self.second_factor_admins and user.role != "user")


@dataclass(frozen=True)
class Rulebook:
    options: Options
    rules: policy.Rules

    def decide(self, subject: Subject, resource: Resource | None) -> Decision:
        default = policy.parse_verdict(resource.default_verdict) if resource and resource.default_verdict else None
        key = resource.key if resource else None
        return policy.decide(self.rules, default or self.options.default, subject, key, clock.now())

    def all(self) -> list[Rule]:
        return [rule for pattern in sorted(self.rules) for rule in self.rules[pattern]]

    @cached_property
    def next_expiry(self) -> float | None:
        return min((rule.expires_at for rule in self.all() if rule.expires_at), default=None)

    @cached_property
    def given(self) -> set[str]:
        """The grant types that the rules may give a client."""
        trusts = self.options.default == "trust" or any(rule.verdict == "trust" for rule in self.all())
        return {name for rule in self.all() for name in rule.grants} | ({DEVICE} if trusts else set())

    @cached_property
    def trusted_hosts(self) -> list[str]:
        hosts = (patterns.host_of(rule.pattern) for rule in self.all() if rule.verdict == "trust")
        return list(dict.fromkeys(filter(None, hosts)))


def subject(client: Client) -> Subject:
    return Subject(client.kind, client.id, client.redirect_uris, bool(client.changed))


def load(db: Session) -> Rulebook:
    """One small read, so a change by any process counts from the next request on. A refresh has made it already."""
    return _load(db, db.info[VERSION] if VERSION in db.info else state.get(db, VERSION))


# A version is random, so one that was rolled back, or is another database's, is never met again.
@cached(LRUCache(4), key=lambda db, version: version, lock=threading.Lock())
def _load(db: Session, version: str | None) -> Rulebook:
    if version is None:
        return Rulebook(Options(), {})
    rows = db.execute(select(*(getattr(RuleRow, field.name) for field in fields(Rule))))
    return Rulebook(Options(**json.loads(state.get(db, _OPTIONS) or "{}")), policy.index(Rule(*row) for row in rows))


def was_ever_changed(db: Session) -> bool:
    return state.get(db, _OPTIONS) is not None or bool(load(db).rules)


def mark_changed(db: Session, options: Options | None = None) -> None:
    """Every change to a rule or an option ends with this."""
    if options:
        state.put(db, _OPTIONS, json.dumps(asdict(options)))
    db.flush()
    db.info.pop(VERSION, None)
    state.put(db, VERSION, secret.new_id())
