"""Finding the users or groups that a SCIM filter asks for.

The library parses and evaluates filters. We only narrow the rows down by an index first.
"""

from collections.abc import Callable, Iterator
from typing import Any

from scim2_models import ScimFilter, TooManyException
from scim2_models.path import CompareOperator, Comparison, FilterNode, LogicalExpr, LogicalOperator, ValuePath
from sqlalchemy import ColumnElement, false, func, select
from sqlalchemy.orm import Session

from authsrv.server.accounts import users
from authsrv.server.core.db.models import Provider, ScimGroup, ScimMember, ScimUser
from authsrv.server.federation.scim.rows import Row

MAX_EVALUATED = 1000


def page(
    db: Session,
    provider: Provider,
    model: type[Row],
    wanted: ScimFilter[Any] | None,
    matches: Callable[[Row], bool],
    *,
    skip: int,
    count: int,
) -> tuple[int, list[Row]]:
    """Return the number of rows that match, and one page of them in the order of their creation."""
    its_own = model.provider_id == provider.id
    if wanted is None:
        total = db.scalar(select(func.count()).select_from(model).where(its_own)) or 0
        in_order = select(model).where(its_own).order_by(model.created_at, model.id)
        return total, list(db.scalars(in_order.offset(min(skip, total)).limit(count)))

    conditions = [_condition(model, attribute, value) for attribute, value in _required_values(wanted.ast)]
    narrowed = select(model).where(its_own, *(condition for condition in conditions if condition is not None))
    candidates = db.scalars(narrowed.limit(MAX_EVALUATED + 1)).all()
    if len(candidates) > MAX_EVALUATED:
        raise TooManyException(
            detail=f"That filter would have to be tried on more than {MAX_EVALUATED} resources.",
            remedy="Have the provider match by `eq` on userName, externalId, emails or a group's displayName.",
        )
    found = sorted(filter(matches, candidates), key=lambda row: (row.created_at, row.id))
    return len(found), found[skip : skip + count]


def asks_for_manager(sent: str | None) -> bool:
    """Entra asks whether a user has a given manager, as it does by default. We keep none, so nobody matches."""
    return bool(sent) and any(attribute == "manager" for attribute, _ in _required_values(ScimFilter(sent).ast))


def _required_values(node: FilterNode, parent: str = "") -> Iterator[tuple[str, str]]:
    """Yield the attributes, in lower case, that must equal some string for the filter to match."""
    if isinstance(node, LogicalExpr) and node.op == LogicalOperator.and_:
        for term in node.terms:
            yield from _required_values(term, parent)
    elif isinstance(node, ValuePath):
        yield from _required_values(node.val_filter, node.attr_path.attr)
    elif isinstance(node, Comparison) and node.op == CompareOperator.eq and isinstance(node.value, str):
        parts = (parent, node.attr_path.attr, node.attr_path.sub_attr)
        yield ".".join(filter(None, parts)).lower().removesuffix(".value"), node.value


def _condition(model: type[Row], attribute: str, value: str) -> ColumnElement[bool] | None:
    """A condition that every row with this value meets. None if no column helps."""
    if attribute == ("username" if model is ScimUser else "displayname"):
        return model.name_key == users.name_key(value)
    if attribute in ("id", "externalid", "emails", "members") and not value.isprintable():
        return false()
    if attribute == "id":
        return model.id == value
    if attribute == "externalid":
        return model.external_id == value
    if attribute == "emails" and model is ScimUser:
        return ScimUser.email_keys.contains(value.lower(), autoescape=True)
    if attribute == "members" and model is ScimGroup:
        return ScimGroup.id.in_(select(ScimMember.group_id).where(ScimMember.user_id == value))
    return None
