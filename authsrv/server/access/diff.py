"""The facts before and after a change, and which of the differences can take something away.

A widening needs no grant to be judged again. The tables below name the differences that are known to be widenings.
They only save work: a difference in any field that they leave out is judged.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Text, cast

from authsrv.server.access import facts
from authsrv.server.access.facts import ClientFacts, ProviderFacts, ResourceFacts, UserFacts
from authsrv.server.clients.rulebook import PolicyOptions, PolicyRules
from authsrv.server.core.db.models import Grant, User

Conditions = Sequence[ColumnElement[bool]]


class GrantRow(NamedTuple):
    """The columns of a grant that reconciliation reads."""

    id: str
    user_id: str | None
    ends_at: float | None
    tokens_expire_at: float
    joined_group_at: float | None
    # Grants that agree in all that follows, and whose users are alike, are judged alike.
    client_id: str
    resource_id: str
    kind: str
    scopes_json: str
    asked_scopes_json: str
    redirect_uri: str
    methods: str
    provider_id: str | None
    actors: str
    jkt: str | None


CASE_COLUMNS = slice(GrantRow._fields.index("client_id"), None)
GRANT_COLUMNS = [
    cast(getattr(Grant, name.removesuffix("_json")), Text) if name.endswith("_json") else getattr(Grant, name)
    for name in GrantRow._fields
]


def _by_model() -> dict[Any, dict[str, Any]]:
    return {model: {} for model in facts.READERS}


@dataclass
class Diff:
    """All that a change did that bears on grants. It is plain data, so it outlives a rolled-back transaction."""

    before: dict[Any, dict[str, Any]] = field(default_factory=_by_model)
    """For each model, the facts of the rows that were written, by id."""
    after: dict[Any, dict[str, Any]] = field(default_factory=_by_model)
    rules_before: PolicyRules | None = None
    rules_after: PolicyRules | None = None
    updated_grants: dict[str, GrantRow] = field(default_factory=dict)
    revoked: list[tuple[str, Conditions]] = field(default_factory=list)
    renewed: list[Conditions] = field(default_factory=list)

    def changed(self, model: Any) -> list[str]:
        """The ids of the rows whose facts differ."""
        before = self.before[model]
        return [row_id for row_id, after in self.after[model].items() if after != before[row_id]]

    def narrowed(self, model: Any) -> list[str]:
        """The ids of the rows whose change may take something away."""
        before = self.before[model]
        return [row_id for row_id in self.changed(model) if not only_widens(before[row_id], self.after[model][row_id])]

    def may_affect_grants(self) -> bool:
        if self.rules_before or self.updated_grants or self.revoked or self.renewed:
            return True
        # Every sign-in at an identity provider widens its user's facts, and those must not wait for the grant lock.
        return any(self.narrowed(model) if model is User else self.changed(model) for model in self.before)


def only_widens(before: Any, after: Any) -> bool:
    """True if every grant that was entitled to something under `before` is sure to keep it under `after`."""
    widenings = _WIDENINGS[type(before)]
    for name in (fact.name for fact in fields(before) if fact.compare):
        old = getattr(before, name)
        new = getattr(after, name)
        if old != new and not (name in widenings and widenings[name](old, new)):
            return False
    return True


def _turned_on(old: bool, new: bool) -> bool:
    return new


def _turned_off(old: bool, new: bool) -> bool:
    return not new


def _grew(old: Collection[str], new: Collection[str]) -> bool:
    return set(old) <= set(new)


def _shrank(old: Collection[str], new: Collection[str]) -> bool:
    return set(new) <= set(old)


def _grew_from_some(old: Collection[str] | None, new: Collection[str] | None) -> bool:
    """For lists where being empty has a meaning of its own, such as "no limit"."""
    return bool(old) and set(old or ()) <= set(new or ())


def _lists_more(old: Collection[str] | None, new: Collection[str] | None) -> bool:
    """For lists where None means "no limit"."""
    return new is None or (old is not None and _grew(old, new))


def _admits_more_groups(old: Collection[str], new: Collection[str]) -> bool:
    return not new or _grew_from_some(old, new)


def _scopes_need_fewer_groups(old: Mapping[str, Sequence[str]], new: Mapping[str, Sequence[str]]) -> bool:
    return all(_admits_more_groups(old.get(scope, ()), groups) for scope, groups in new.items())


def _exchanges_grew(old: Mapping[str, Sequence[str]], new: Mapping[str, Sequence[str]]) -> bool:
    return all(target in new and _grew(scopes, new[target]) for target, scopes in old.items())


def _ends_later(old: float | None, new: float | None) -> bool:
    return new is None or (old is not None and new >= old)


def _judged_elsewhere(old: object, new: object) -> bool:
    """For default verdicts, which `policy_diff` compares client by client."""
    return True


def _bears_on_no_grant(old: object, new: object) -> bool:
    return True


_WIDENINGS: dict[type, dict[str, Callable[[Any, Any], bool]]] = {
    UserFacts: {"disabled": _turned_off, "confirmed_until": _ends_later, "only_resources": _lists_more},
    ClientFacts: {
        "grant_types": _grew,
        "disabled": _turned_off,
        "require_dpop": _turned_off,
        "only_resources": _grew_from_some,
        "only_scopes": _grew_from_some,
    },
    ResourceFacts: {
        "scopes": _grew_from_some,
        "groups": _admits_more_groups,
        "admins_only": _turned_off,
        "scope_groups": _scopes_need_fewer_groups,
        "default_verdict": _judged_elsewhere,
        "second_factor": _turned_off,
        "require_dpop": _turned_off,
        "personal_tokens": _turned_on,
        "portal": _turned_on,
        "exchanges": _exchanges_grew,
        "tool_groups": _shrank,
    },
    ProviderFacts: {"vouch_clients": _grew, "vouch_resources": _grew},
    PolicyOptions: {
        "default": _judged_elsewhere,
        "same_origin_redirects": _turned_off,
        "refuse_loopback_only": _turned_off,
        "second_factor_admins": _turned_off,
        "second_factor_groups": _shrank,
        "registration": _bears_on_no_grant,
        "review_changes": _bears_on_no_grant,
        "pushed_requests": _bears_on_no_grant,
    },
}
