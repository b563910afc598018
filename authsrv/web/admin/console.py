"""The console's pages. Changes are in `changes`; who may see either is decided here."""

import csv
import io
import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends
from pydantic import ValidationError
from sqlalchemy.orm import Session
from starlette.responses import Response, StreamingResponse

from authsrv import resources
from authsrv.accounts import sign_in_methods, users
from authsrv.clients import lookup, reviews, rulebook
from authsrv.core.records import attempts
from authsrv.jobs import schedule
from authsrv.manage import audit, configuration, overview, policy, snippets
from authsrv.manage.attempts import detail as attempt_detail
from authsrv.manage.base import inputs
from authsrv.manage.base.listing import Search
from authsrv.manage.catalog import LISTINGS
from authsrv.manage.clients import ClientDetail
from authsrv.manage.resources import search_resources
from authsrv.manage.users import UserView
from authsrv.protocol import patterns, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.web import failures, requests
from authsrv.web.pages import render
from authsrv.web.pages.providers import redirect_to_provider
from authsrv.web.pages.visitor import AnyVisitor, SignInFirstError, Visitor


async def _staff(visitor: AnyVisitor) -> Visitor:
    """Admins may do everything, and viewers may only read."""
    request = visitor.request
    if visitor.user is None and request.method == "GET":
        path = request.scope["path"].removeprefix(visitor.instance.settings.issuer_url.path)
        raise SignInFirstError(visitor, f"{path}?{requests.query(request).encode()}".rstrip("?"))
    if visitor.signed_in.role not in (("admin", "viewer") if request.method == "GET" else ("admin",)):
        description = (
            "Your account may only read the console." if visitor.signed_in.role == "viewer" else "This is for admins."
        )
        raise Refusal("access_denied", description, reason="not an admin", remedy="Change the user's role.", status=403)
    await schedule.store_attempts(visitor.instance)
    return visitor


Staff = Annotated[Visitor, Depends(_staff)]
router = APIRouter(prefix="/admin", dependencies=[Depends(_staff)])


def page(visitor: Visitor, template: str, section: str, status: int = 200, **values: object) -> Response:
    done = visitor.unseal(visitor.request.query_params.get("done"), purpose="done", otherwise="")
    may_change = visitor.signed_in.role == "admin"
    return visitor.page(f"admin/{template}.html", status, section=section, done=done, may_change=may_change, **values)


async def _show(visitor: Visitor, template: str, section: str, gather: Callable[[Session], dict[str, Any]]) -> Response:
    return page(visitor, template, section, **await visitor.instance.database.read(gather))


def _asked(visitor: Visitor, name: str) -> str:
    return requests.query(visitor.request).get(name) or ""


def _search(visitor: Visitor, name: str) -> Search:
    kind = LISTINGS[name].search
    try:
        return kind(**{field: value for field in kind.model_fields if (value := _asked(visitor, field))})
    except ValidationError as error:
        raise inputs.explain(error, []) from None


def _list(db: Session, name: str, search: Search) -> dict[str, Any]:
    found = LISTINGS[name].read(db, search)
    filters = search.model_dump(exclude_defaults=True, exclude={"cursor"})
    more = urlencode(filters | {"cursor": found.next_cursor}) if found.next_cursor else None
    names = lookup.names(db, [getattr(item, "client_id", None) for item in found.items])
    return {"items": found.items, "search": search, "filters": filters, "more": more, "names": names}


def _add_list(name: str) -> None:
    async def show(visitor: Staff) -> Response:
        return await _show(visitor, name, name, lambda db: _list(db, name, _search(visitor, name)))

    router.add_api_route(f"/{name}", show)


for _name in LISTINGS.keys() - {"rules"}:
    _add_list(_name)


@router.get("")
@router.get("/")
async def home(visitor: Staff) -> Response:
    return await _show(
        visitor, "overview", "", lambda db: {"overview": overview.overview(db, visitor.instance.settings)}
    )


@router.get("/rules")
@router.get("/policy")
async def rules(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        tested = _asked(visitor, "test")
        resource = _asked(visitor, "resource")
        decision = None
        problem = None
        try:
            if tested:
                decision, judged_for = policy.explain(db, visitor.instance.settings.issuer, tested, resource)
                resource = judged_for.url if judged_for else ""
        except InputError as error:
            problem = failures.sentence(error)
        test = {"tested": tested, "resource": resource, "decision": decision, "problem": problem}
        known = {
            "options": rulebook.load(db).options,
            "resources": search_resources(db, Search(limit=500)).items,
        }
        return _list(db, "rules", _search(visitor, "rules")) | test | known

    return await _show(visitor, "rules", "rules", gather)


@router.get("/attempts/show")
async def attempt(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = attempt_detail(db, _asked(visitor, "id"))
        waiting = next(iter(reviews.pending(db, found.client_id)), None) if found.client_id else None
        return {
            "attempt": found,
            "names": lookup.names(db, [found.client_id]),
            "waiting": waiting,
            "exactly": patterns.exactly,
        }

    return await _show(visitor, "attempt", "attempts", gather)


@router.get("/resources/show")
async def resource(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = resources.require_typed(db, _asked(visitor, "url"))
        return {"resource": found, "snippets": snippets.to_guard(visitor.instance.settings.issuer, found)}

    return await _show(visitor, "resource", "resources", gather)


@router.post("/resources/check")
async def check_resource(visitor: Staff) -> Response:
    from authsrv.check import remote, report  # Few servers ever need it in memory.

    form = await visitor.form()
    instance = visitor.instance
    url = (await instance.database.read(resources.require_typed, form.require("url"))).url
    private = bool(form.get("allow_private"))
    found = await report.run(remote.Remote(instance.fetcher, private), url)
    return page(visitor, "check", "resources", report=found, private_was_barred=found.fails_a_must and not private)


@router.get("/connect")
async def connect(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        every = search_resources(db, Search(limit=500)).items
        url = _asked(visitor, "url") or (every[0].url if every else None)
        return {
            "resources": every,
            "url": url,
            "snippets": snippets.to_connect(resources.require_typed(db, url)) if url else [],
        }

    return await _show(visitor, "connect", "connect", gather)


@router.get("/clients/show")
async def client(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = ClientDetail.model_validate(lookup.require_typed(db, _asked(visitor, "client_id")))
        shown = found.model_dump(
            include={"client_id", "name", "redirect_uris", "auth_methods", "grant_types", "jwks_uri", "keys"}
        )
        return {
            "client": found,
            "metadata": json.dumps({name: value for name, value in shown.items() if value} | found.details, indent=2),
            "decision": policy.explain(db, visitor.instance.settings.issuer, found.client_id, None)[0],
            "history": audit.search_entries(
                db, audit.AuditSearch(target=found.client_id, action="client.change", limit=20)
            ).items,
        }

    return await _show(visitor, "client", "clients", gather)


@router.get("/users/show")
async def user(visitor: Staff) -> Response:
    def gather(db: Session) -> dict[str, Any]:
        found = users.require(db, _asked(visitor, "name"))
        had = sign_in_methods.of(db, found, passwords=visitor.instance.settings.passwords)
        return {"person": UserView.model_validate(found), "ways": had, "confirmed_until": found.confirmed_until}

    return await _show(visitor, "user", "users", gather)


@router.post("/providers/test")
async def test_provider(visitor: Staff) -> Response:
    form = await visitor.form()
    session_id = visitor.session.id if visitor.session else ""
    attempts.about(stage="identity provider", user=visitor.signed_in.name)
    return await redirect_to_provider(visitor, form.require("name"), {"to": "test", "then": "", "session": session_id})


@router.get("/configuration")
async def export(visitor: Staff) -> Response:
    return await _show(visitor, "configuration", "configuration", lambda db: {"toml": configuration.export(db)})


@router.get("/audit.csv")
async def audit_csv(visitor: Staff) -> Response:
    search = _search(visitor, "audit").model_copy(update={"limit": 500, "cursor": ""})

    async def rows() -> AsyncIterator[str]:
        yield "\ufeffat,actor,action,target,details\r\n"  # The mark makes Excel read UTF-8.
        while True:
            found = await visitor.instance.database.read(LISTINGS["audit"].read, search)
            out = io.StringIO()
            for entry in found.items:
                cells = entry.model_dump(mode="json") | {"details": json.dumps(entry.details, ensure_ascii=False)}
                csv.writer(out, quoting=csv.QUOTE_ALL).writerow(map(text.escape_csv_cell, cells.values()))
            yield out.getvalue()
            if found.next_cursor is None:
                return
            search.cursor = found.next_cursor

    headers = render.HEADERS | {"content-disposition": 'attachment; filename="audit.csv"'}
    return StreamingResponse(rows(), headers=headers, media_type="text/csv")
