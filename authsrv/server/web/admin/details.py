"""The console's pages about one thing: an attempt, a resource, a client, a user or an identity provider."""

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
from authsrv.server.manage import overview
from authsrv.server.manage.apps import verdicts
from authsrv.server.manage.apps.clients import ClientDetail
from authsrv.server.manage.base.listing import Search
from authsrv.server.manage.people import own_login, provisioning
from authsrv.server.manage.people.users import UserView, access_from_providers, groups_from_providers
from authsrv.server.manage.records import attempts, audit, grants
from authsrv.server.manage.servers import health, snippets
from authsrv.server.resources import built_in, portal, stored
from authsrv.server.tools import call_tallies, enforcement, rulebooks
from authsrv.server.web.admin.console import Staff, asked, names_of, page, show_page, staff_router

router = staff_router()
_MAX_LISTED = 8


@router.get("/attempts/show")
async def attempt(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = attempts.detail(db, asked(visitor, "id"))
        waiting = next(iter(reviews.pending(db, found.client_id)), None) if found.client_id else None
        client = lookup.find(db, found.client_id) if found.client_id else None
        values = {"attempt": found, "waiting": waiting, "client": client, "exactly": patterns.exactly}
        return values | names_of(db, [found])

    return await show_page(visitor, "attempt", "attempts", gather)


@router.get("/resources/show")
async def resource(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = resources.require_typed(db, asked(visitor, "url"))
        book = rulebook.load(db)
        rules = [rule for rule in book.all() if found.key in rule.resources]
        in_use = grants.search_grants(db, Search(q=found.url, limit=_MAX_LISTED))
        return {
            "resource": found,
            "is_member": portal.is_member(found) and portal.find(db) is not None,
            "default_verdict": found.default_verdict or book.options.default,
            "rules": rules[:_MAX_LISTED],
            "more_rules": len(rules[_MAX_LISTED:]),
            "in_use": in_use,
            "rulebook": rulebooks.load(db, found),
            "enforcement": enforcement.status(found),
            "call_days": call_tallies.days(db, overview.DAYS, found),
            "call_losses": call_tallies.losses(db, overview.DAYS, found),
            "snippets": snippets.to_guard(visitor.instance.settings.issuer, found),
            "upstream": built_in.upstreams_by_key.get(found.key),
            "state": health.states(db, [found])[found.key],
            "services": stored.services_of(db, found) if found.upstream else [],
            "steps": snippets.to_connect(found),
        } | names_of(db, [found, *rules[:_MAX_LISTED], *in_use.items])

    return await show_page(visitor, "resource", "resources", gather)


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
