"""Sorting a resource's tools by what a caller's calls to them would get."""

from typing import NamedTuple

from cachetools import LRUCache

from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, Rulebook

_CACHED_NAMES = 50_000


class SortedTools(NamedTuple):
    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()
    """On the arguments, on the app, or for a held tool on the definition that the caller has."""


class ToolSorter:
    def __init__(self, rulebook: Rulebook) -> None:
        self._judge = Judge(rulebook)
        deciding = [rule for rule in rulebook.rules if rule.verdict]
        self._named_groups = frozenset(name for rule in deciding for name in (*rule.groups, *rule.except_groups))
        self._named_users = {user_id for rule in deciding for user_id in rule.users}
        self._named_clients = {client_id for rule in deciding for client_id in rule.clients}
        self._cache: LRUCache[Asker, SortedTools] = LRUCache(_CACHED_NAMES, lambda _: len(rulebook.tools) + 10)

    def sort(self, subject: str, groups: tuple[str, ...], client_id: str = "") -> SortedTools:
        """With no client, it is for any that a user may have."""
        asker = Asker(self._named_groups.intersection(groups), client_id)
        if subject in self._named_users:
            asker = asker._replace(subject=subject)
        if asker not in self._cache:
            self._cache[asker] = self._sort(asker)
        return self._cache[asker]

    def _sort(self, asker: Asker) -> SortedTools:
        names: dict[str, list[str]] = {verdict: [] for verdict in SortedTools._fields}
        askers = [asker]
        if not asker.client_id:
            askers += [asker._replace(client_id=client_id) for client_id in self._named_clients]
        if any(rule.has_conditions for rule in self._judge.rulebook.rules):
            askers += [one._replace(organization="any") for one in askers]  # A condition may name it.
        for name in sorted(self._judge.rulebook.tools):
            verdicts = {verdict for one in askers for verdict in self._verdicts(Target("tool", name), one)}
            names[verdicts.pop() if len(verdicts) == 1 else "depends"].append(name)
        return SortedTools(*map(tuple, names.values()))

    def _verdicts(self, target: Target, asker: Asker) -> set[str]:
        tool = self._judge.rulebook.tools[target.name]
        may_have_accepted = tool.held and bool(tool.accepted_digest or tool.accepted_for)
        has_conditions = any(rule.has_conditions for rule in self._judge.matching_rules(target, asker) if rule.verdict)
        verdicts = set()
        for has_accepted in {False, may_have_accepted}:
            verdict = self._judge.decide_at_best(target, asker, has_accepted).verdict
            verdicts.add("depends" if has_conditions and verdict != "deny" else verdict)
        return verdicts
