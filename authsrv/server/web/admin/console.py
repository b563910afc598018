"""The console's lists and tools, and who may see the console. Single things are in `details`, changes in `changes`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends
from pydantic import ValidationError
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.outbound.remote import Remote
from authsrv.protocol.errors import InputError, NotFoundError, Refusal
from authsrv.server import resources
from authsrv.server.clients import lookup, rulebook
from authsrv.server.core.db.models import User
from authsrv.server.core.records import attempts
from authsrv.server.jobs import schedule
from authsrv.server.manage import overview
from authsrv.server.manage.apps import verdicts
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.listing import Search
from authsrv.server.manage.catalog import LISTINGS
from authsrv.server.manage.records import calls
from authsrv.server.manage.records.attempts import detail as attempt_detail
from authsrv.server.manage.servers import snippets
from authsrv.server.manage.servers.resources import search_resources
from authsrv.server.manage.system import configuration
from authsrv.server.selfservice import approvals
from authsrv.server.web import failures, requests, submissions
from authsrv.server.web.admin import exports
from authsrv.server.web.pages import render
from authsrv.server.web.pages.providers import redirect_to_provider
from authsrv.server.web.pages.visitor import AnyVisitor, SignInFirstError, Visitor

BACK = "back in the console"
"""The purpose for which a page seals its own path, so that a form can return to it."""
_COUNTS = "authsrv.counts"
_MAX_FOUND = 8
_MAX_ON_OVERVIEW = 12
_MAX_SUGGESTED = 250


async def _staff(visitor: AnyVisitor) -> Visitor:
    """Admins may do everything, and viewers may only read."""
    request = visitor.request
    if visitor.user is None and request.method == "GET":
        path = request.scope["path"].removeprefix(visitor.instance.settings.issuer_url.path)
        raise SignInFirstError(visitor, f"{path}?{requests.query(request).encode()}".rstrip("?"))
    if visitor.user and visitor.user.role != "user":
        render.offer_on_error(request, "Back to the console", "/admin")
    if visitor.signed_in.role not in (("admin", "viewer") if request.method == "GET" else ("admin",)):
        attempts.about(user=visitor.signed_in.name)
        description = (
            "Your account may only read the console." if visitor.signed_in.role == "viewer" else "This is for admins."
        )
        raise Refusal("access_denied", description, reason="not an admin", remedy="Change the user's role.", status=403)
    await schedule.store_attempts(visitor.instance)
    request.scope[_COUNTS] = await visitor.instance.database.read(_counts, visitor.signed_in)
    return visitor


def _counts(db: Session, user: User) -> dict[str, int]:
    return overview.waiting(db) | {"approvals": approvals.count_to_decide(db, user)}


Staff = Annotated[Visitor, Depends(_staff)]


def staff_router() -> APIRouter:
    """Every route of the console is on one of these, so none can be left open."""
    return APIRouter(prefix="/admin", dependencies=[Depends(_staff)])


router = staff_router()


def page(visitor: Visitor, template: str, section: str, status: int = 200, **values: object) -> Response:
    query = visitor.request.query_params
    values = {"here": None, "server": None} | values
    return visitor.page(
        f"admin/{template}.html",
        status,
        section=section,
        done=visitor.unseal(query.get("done"), purpose="done", otherwise=""),
        note=visitor.unseal(query.get("note"), purpose="done", otherwise=""),
        may_change=visitor.signed_in.role == "admin",
        counts=visitor.request.scope[_COUNTS],
        to_decide=visitor.request.scope[_COUNTS]["approvals"],
        **values,
    )


def names_of(db: Session, things: Iterable[object]) -> dict[str, Any]:
    """Look up the clients and resources that these views mention, so that a template can show them by name."""
    mentioned: set[str] = set()
    for thing in things:
        for field in (
            "client_id",
            "clients",
            "pattern",
            "target",
            "resource",
            "resources",
            "only_resources",
            "only",
            "exchanges",
        ):
            value = getattr(thing, field, None) or ()
            mentioned.update([value] if isinstance(value, str) else value)
    return {"names": lookup.names(db, mentioned), "servers": resources.by_url(db, mentioned)}


async def show_page(
    visitor: Visitor, template: str, section: str, gather: Callable[[Session], dict[str, Any]]
) -> Response:
    return page(visitor, template, section, **await visitor.instance.database.read(gather))


def asked(visitor: Visitor, name: str) -> str:
    return requests.query(visitor.request).get(name) or ""


def search_of(visitor: Visitor, name: str) -> Search:
    kind = LISTINGS[name].search
    try:
        return kind(**{field: value for field in kind.model_fields if (value := asked(visitor, field))})
    except ValidationError as error:
        raise inputs.explain(error, []) from None


def _filters(search: Search) -> dict[str, Any]:
    return search.model_dump(exclude_defaults=True, exclude={"cursor"})


def list_values(db: Session, name: str, search: Search, **fixed: str) -> dict[str, Any]:
    """What a list's template needs. `fixed` is part of the search, and cannot be changed on the page."""
    filters = {field: value for field, value in _filters(search).items() if field not in fixed}
    values = {"items": [], "search": search, "filters": filters, "export": filters | fixed, "more": None}
    try:
        found = LISTINGS[name].read(db, search.model_copy(update=fixed))
    except InputError as error:  # Such as a time that cannot be read. The form stays, so that it can be mended.
        return values | {"status": 400, "search_problem": failures.sentence(error)} | names_of(db, [])
    more = urlencode(filters | {"cursor": found.next_cursor}) if found.next_cursor else None
    return values | {"items": found.items, "more": more} | names_of(db, found.items)


async def show_list(
    visitor: Visitor, name: str, more_values: Callable[[Session, list[Any]], dict[str, Any]] = lambda db, items: {}
) -> Response:
    """`more_values` is given the page's items, and returns whatever else its template needs."""
    search = search_of(visitor, name)

    def gather(db: Session) -> dict[str, Any]:
        found = list_values(db, name, search)
        return found | more_values(db, found["items"])

    return await show_page(visitor, name, name, gather)


def _add_list(name: str) -> None:
    async def show(visitor: Staff) -> Response:
        return await show_list(visitor, name)

    router.add_api_route(f"/{name}", show)


def _add_export(name: str) -> None:
    async def export(visitor: Staff) -> Response:
        return await exports.as_csv(visitor.instance, name, search_of(visitor, name), visitor.signed_in.role)

    router.add_api_route(f"/{name}.csv", export)


for _name in LISTINGS.keys() - {"rules", "users", "tools", "tool-rules", "calls", "reviews", "access"}:
    _add_list(_name)
for _name in exports.NAMES:
    _add_export(_name)


@router.get("")
@router.get("/")
async def home(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        summary = overview.overview(db, visitor.instance.settings)
        return {"overview": summary, "listed": overview.servers_worst_first(db, _MAX_ON_OVERVIEW)}

    return await show_page(visitor, "overview", "", gather)


@router.get("/users")
async def users(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        groups = LISTINGS["groups"].read(db, Search(limit=_MAX_SUGGESTED)).items
        return list_values(db, "users", search_of(visitor, "users")) | {"groups": groups}

    return await show_page(visitor, "users", "users", gather)


@router.get("/rules")
@router.get("/policy")
async def rules(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        tested = asked(visitor, "test")
        resource = asked(visitor, "resource")
        groups = []
        problem = None
        try:
            if tested:
                groups = verdicts.explain(db, visitor.instance.settings.issuer, tested, resource).grouped()
        except InputError as error:
            problem = failures.sentence(error)
        test = {"tested": tested, "resource": resource, "verdicts": groups, "problem": problem}
        known = {
            "options": rulebook.load(db).options,
            "resources": search_resources(db, Search(limit=500)).items,
        }
        return list_values(db, "rules", search_of(visitor, "rules")) | test | known

    return await show_page(visitor, "rules", "rules", gather)


@router.post("/resources/check")
async def check_resource(visitor: Staff) -> Response:
    from authsrv.check import report  # Few servers ever need it in memory.

    form = await visitor.form()
    instance = visitor.instance
    resource = await instance.database.read(resources.require_typed, form.require("url"))
    submissions.changed_nothing(visitor.request)
    private = bool(form.get("allow_private"))
    found = await report.run(Remote(instance.fetcher, private), resource.url)
    return page(
        visitor,
        "check",
        "resources",
        report=found,
        resource=resource,
        private_was_barred=found.fails_a_must and not private,
    )


@router.get("/connect")
async def connect(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        every = search_resources(db, Search(limit=500)).items
        url = asked(visitor, "url") or (every[0].url if every else None)
        return {
            "resources": every,
            "url": url,
            "snippets": snippets.to_connect(resources.require_typed(db, url)) if url else [],
        }

    return await show_page(visitor, "connect", "connect", gather)


@router.get("/search")
async def search_everything(visitor: Staff) -> Response:
    search = search_of(visitor, "resources").model_copy(update={"limit": _MAX_FOUND, "cursor": ""})

    def gather(db: Session) -> dict[str, Any]:
        found = {}
        if search.words:
            for name in ("users", "clients", "resources", "groups"):
                found[name] = LISTINGS[name].read(db, LISTINGS[name].search(**search.model_dump()))
        attempt = None
        with suppress(NotFoundError):
            attempt = attempt_detail(db, search.words)
        return {
            "asked": search.words,
            "found": found,
            "attempt": attempt,
            "call": calls.find_reference(db, search.words),
        }

    values = await visitor.instance.database.read(gather)
    if values["attempt"]:  # A reference means one thing only.
        return render.go_to(visitor.request, f"/admin/attempts/show?id={values['attempt'].id}")
    if values["call"]:
        return render.go_to(visitor.request, f"/admin/calls?q={values['call']}")
    return page(visitor, "search", "search", **values)


@router.post("/providers/test")
async def test_provider(visitor: Staff) -> Response:
    form = await visitor.form()
    session_id = visitor.session.id if visitor.session else ""
    attempts.about(stage="identity provider", user=visitor.signed_in.name)
    return await redirect_to_provider(visitor, form.require("name"), {"to": "test", "then": "", "session": session_id})


@router.get("/configuration")
async def export(visitor: Staff) -> Response:
    return await show_page(visitor, "configuration", "configuration", lambda db: {"toml": configuration.export(db)})
