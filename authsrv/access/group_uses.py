"""Where a group's name gives or limits access."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.clients import rulebook
from authsrv.core.db.models import Provider, Resource


def of(db: Session, name: str) -> list[str]:
    """The settings that name this group."""
    uses = []
    for resource in db.scalars(select(Resource).order_by(Resource.key)):
        if name in resource.groups:
            uses.append(f"the resource {resource.label}")
        needing = [scope for scope, groups in resource.scope_groups.items() if name in groups]
        uses += [f"the scope {scope} of {resource.label}" for scope in needing]
    book = rulebook.load(db)
    uses += [f"the rule {rule}" for rule in book.all() if name in rule.groups]
    if name in book.options.second_factor_groups:
        uses.append("the requirement of a second factor")
    for provider in db.scalars(select(Provider).order_by(Provider.name)):
        if any(name in groups for groups in provider.group_map.values()):
            uses.append(f"the identity provider {provider.label}, which makes it anew when a member signs in")
        elif name in provider.group_map or name in provider.admin_groups:
            uses.append(f"the identity provider {provider.label}")
    return uses
