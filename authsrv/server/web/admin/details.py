"""The console's pages about one thing: an attempt, a client, a user or an identity provider."""

import json
from typing import Any

from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.oauth import patterns
from authsrv.server import resources
from authsrv.server.access import reach
from authsrv.server.accounts import sign_in_methods, users
from authsrv.server.clients import lookup, reviews, rulebook
from authsrv.server.federation import providers
from authsrv.server.federation.presets import PRESETS
from authsrv.server.manage.apps import verdicts
from authsrv.server.manage.apps.clients import ClientDetail
from authsrv.server.manage.people import own_login, provisioning
from authsrv.server.manage.people.users import UserView, access_from_providers, groups_from_providers
from authsrv.server.manage.records import attempts, audit
from authsrv.server.web.admin.console import Staff, asked, names_of, page, show_page, staff_router

router = staff_router()
_MAX_LISTED = 8


@router.get("/attempts/show")
async def attempt(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = attempts.detail(db, asked(visitor, "id"))
        waiting = next(iter(reviews.pending(db, found.client_id)), None) if found.client_id else None
        client = lookup.find(db, found.client_id) if found.client_id else None
        resource = resources.by_url(db, [found.resource or ""]).get(found.resource or "")
        values = {
            "attempt": found,
            "waiting": waiting,
            "client": client,
            "resource": resource,
            "decision": rulebook.load(db).decide(rulebook.subject(client), resource) if client else None,
            "exactly": patterns.exactly,
        }
        return values | names_of(db, [found])

    return await show_page(visitor, "attempt", "attempts", gather)


@router.get("/clients/show")
async def client(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = ClientDetail.model_validate(lookup.require_typed(db, asked(visitor, "client_id")))
        shown = found.model_dump(
            include={"client_id", "name", "redirect_uris", "auth_methods", "grant_types", "jwks_uri", "keys"}
        )
        own_changes = audit.AuditSearch(target=found.client_id, action="client.change", limit=20)
        return {
            "client": found,
            "metadata": json.dumps({name: value for name, value in shown.items() if value} | found.details, indent=2),
            "verdicts": verdicts.explain(db, visitor.instance.settings.issuer, found.client_id, None).grouped(),
            "history": audit.search_entries(db, own_changes).items,
        } | names_of(db, [found])

    return await show_page(visitor, "client", "clients", gather)


@router.get("/providers/show")
async def provider(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = providers.require_any(db, asked(visitor, "name"))
        if found.login_url:
            return {
                "provider": found,
                "resources": own_login.resources_of(db, found),
                "users": own_login.count_users(db, found),
            }
        return {"provider": found, "preset": PRESETS[found.preset], "scim": provisioning.status(db, found)}

    values = await visitor.instance.database.read(gather)
    return page(visitor, "own-login" if values["provider"].login_url else "provider", "providers", **values)


@router.get("/users/show")
async def user(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = users.require(db, asked(visitor, "name"))
        group_rules = [rule for rule in rulebook.load(db).all() if rule.groups]
        return {
            "person": UserView.model_validate(found),
            "methods": sign_in_methods.of(db, found, passwords=visitor.instance.settings.passwords),
            "same_email": [
                other.name for other in users.with_email(db, found.email) if other is not found and not found.app
            ],
            "disabled_by_provider": found.disabled_by_provider,
            "confirmed_until": found.confirmed_until,
            "set_by": groups_from_providers(db, found),
            "admin_by": [label for label, access in access_from_providers(db, found).items() if access.admin],
            "reach": reach.of(db, found),
            "group_rules": group_rules[:_MAX_LISTED],
            "more_rules": len(group_rules[_MAX_LISTED:]),
        } | names_of(db, group_rules[:_MAX_LISTED])

    return await show_page(visitor, "user", "users", gather)
