"""Tool rules for a directory's group that may be an earlier group pushed again. It gets only what restricts."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.server.core.db.models import ScimGroup


def heirs(db: Session) -> dict[str, list[str]]:
    """Each group that inherits restrictions, with the earlier groups that they come from."""
    query = select(ScimGroup.group_name, ScimGroup.inherits_from).where(ScimGroup.may_replace.is_not(None))
    return dict(db.execute(query).all())


def with_inherited(db: Session, rules: Sequence[ToolRule], default: str) -> tuple[ToolRule, ...]:
    """A derived rule has the id of the stored one. So guards need know nothing of this, and the log names that rule."""
    for heir, earlier_groups in sorted(heirs(db).items()):
        rules = [derived for rule in rules for derived in _extend(rule, heir, set(earlier_groups), default)]
    return tuple(rules)


def _extend(rule: ToolRule, heir: str, earlier_groups: set[str], default: str) -> Iterator[ToolRule]:
    is_for_them = not earlier_groups.isdisjoint(rule.groups)
    excepts_them = not earlier_groups.isdisjoint(rule.except_groups)
    if rule.verdict == "ask" and default == "deny" and (is_for_them or excepts_them):
        # Here a rule that asks also lets callers in, so neither being under it nor being outside it is safe.
        yield rule
        yield ToolRule(rule.id, rule.pattern, "deny", groups=(heir,), clients=rule.clients, users=rule.users)
    elif rule.verdict == "allow":
        yield replace(rule, except_groups=(*rule.except_groups, heir)) if excepts_them else rule
        if is_for_them and (rule.has_limit or rule.record):
            yield replace(rule, verdict=None, groups=(heir,))
    else:
        yield replace(rule, groups=(*rule.groups, heir)) if is_for_them else rule
