"""The stored policy, as each request reads it."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property, lru_cache, partial
from typing import Annotated, Literal, Protocol

from cachetools import LRUCache, cached
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.oauth import patterns, policy
from authsrv.protocol.oauth.grant_types import DEVICE
from authsrv.protocol.oauth.policy import PolicyDecision, Rule, Subject, Verdict
from authsrv.server.core.db import prepared, state
from authsrv.server.core.db.models import Client, RuleRow, State
from authsrv.server.core.protections import PROTECTS, Protects

# Names in the state table.
_VERSION = "policy_version"
_OPTIONS = "policy_options"
_LOCK = "policy_changes"

VERSION_QUERY = select(State.value).where(State.name == _VERSION).scalar_subquery()
_READ_VERSION = select(VERSION_QUERY)


class _User(Protocol):
    @property
    def role(self) -> str: ...
    @property
    def groups(self) -> Sequence[str]: ...


class _Resource(Protocol):
    @property
    def key(self) -> str: ...
    @property
    def default_verdict(self) -> str | None: ...


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class PolicyOptions:
    default: Annotated[
        Verdict,
        Field(title="Default verdict", description="For clients that no rule matches."),
        Protects(when=lambda db, stored: stored.default != "trust"),
    ] = "allow"
    registration: Annotated[Literal["open", "token", "off"], Field(title="Dynamic registration"), PROTECTS] = "open"
    same_origin_redirects: Annotated[
        bool, Field(title="Require web redirects on the document's own origin"), PROTECTS
    ] = False
    refuse_loopback_only: Annotated[bool, Field(title="Refuse clients that have only loopback redirects"), PROTECTS] = (
        False
    )
    review_changes: Annotated[
        bool, Field(title="Review a trusted client again when its document changes"), PROTECTS
    ] = False
    second_factor_admins: Annotated[
        bool, Field(title="Require a passkey or second factor of admins and viewers"), PROTECTS
    ] = False
    second_factor_groups: Annotated[
        Sequence[str], Field(title="Also require that of users in these groups"), PROTECTS
    ] = ()
    pushed_requests: Annotated[bool, Field(title="Accept pushed authorization requests")] = True

    def requires_second_factor(self, user: _User) -> bool:
        by_group = bool(self.second_factor_groups) and not set(self.second_factor_groups).isdisjoint(user.groups)
        return by_group or (self.second_factor_admins and user.role != "user")


@dataclass(frozen=True)
class PolicyRules:
    """One version of the rules and options. It never changes; a change of policy makes a new one."""

    options: PolicyOptions
    rules: policy.Rules

    def decide(self, subject: Subject, resource: _Resource | None, now: float | None = None) -> PolicyDecision:
        now = clock.now() if now is None else now
        default = self.options.default
        if resource and resource.default_verdict:
            default = policy.parse_verdict(resource.default_verdict)
        # Resources that no rule names are all decided alike, and so share a place in the cache.
        key = resource.key if resource and resource.key in self._named_resources else None
        if self.earliest_expiry is not None and self.earliest_expiry <= now:
            return policy.decide(self.rules, default, subject, key, now)
        return self._decide_before_any_expiry(default, subject, key)

    @cached_property
    def _decide_before_any_expiry(self) -> Callable[[Verdict, Subject, str | None], PolicyDecision]:
        # No rule has expired yet, so any earlier time decides alike, and the time can stay out of the cache's key.
        return lru_cache(2048)(partial(policy.decide, self.rules, now=0))

    @cached_property
    def _named_resources(self) -> frozenset[str]:
        return frozenset(key for rule in self.all() for key in rule.resources)

    def all(self) -> list[Rule]:
        return [rule for pattern in sorted(self.rules) for rule in self.rules[pattern]]

    @cached_property
    def earliest_expiry(self) -> float | None:
        return min((rule.expires_at for rule in self.all() if rule.expires_at), default=None)

    @cached_property
    def grant_types_given(self) -> set[str]:
        """The grant types that the rules may give a client. Any trusted client may use the device grant."""
        trusts = self.options.default == "trust" or any(rule.verdict == "trust" for rule in self.all())
        return {name for rule in self.all() for name in rule.grants} | ({DEVICE} if trusts else set())

    @cached_property
    def trusted_hosts(self) -> list[str]:
        hosts = (patterns.host_of(rule.pattern) for rule in self.all() if rule.verdict == "trust")
        return list(dict.fromkeys(filter(None, hosts)))


def subject(client: Client) -> Subject:
    return Subject(client.kind, client.id, tuple(client.redirect_uris), bool(client.changed))


def load(db: Session) -> PolicyRules:
    """The present rules. It reads their version each time, so a change by any process counts from the next request."""
    [(version,)] = prepared.run(db, _READ_VERSION)
    return load_version(db, version)


# A version is random, so one that was rolled back, or is another database's, is never met again.
@cached(LRUCache(4), key=lambda db, version: version, lock=threading.Lock())
def load_version(db: Session, version: str | None) -> PolicyRules:
    if version is None:
        return PolicyRules(PolicyOptions(), {})
    rows = db.execute(select(*(getattr(RuleRow, field.name) for field in fields(Rule))))
    return PolicyRules(
        PolicyOptions(**json.loads(state.get(db, _OPTIONS) or "{}")), policy.index(Rule(*row) for row in rows)
    )


def was_ever_changed(db: Session) -> bool:
    return state.get(db, _OPTIONS) is not None or bool(load(db).rules)


def lock(db: Session) -> None:
    """Wait for any other change to policy to commit, and hold off the next until this transaction ends."""
    state.advance(db, _LOCK)  # Updating the row locks it.


def mark_changed(db: Session, options: PolicyOptions | None = None) -> None:
    """Start a new version, so that every process reads the rules again. Stores the options, if given."""
    if options:
        checked = TypeAdapter(PolicyOptions).validate_python(
            asdict(options)
        )  # An unknown verdict would let everyone in.
        state.put(db, _OPTIONS, json.dumps(asdict(checked)))
    db.flush()
    state.put(db, _VERSION, secret.new_id())
