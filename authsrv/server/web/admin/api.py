"""The admin API. Only an API key opens it: no cookie, and no MCP token."""

import re
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import fields
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel, create_model
from sqlalchemy.orm import Session
from starlette.responses import JSONResponse, Response

from authsrv.protocol import jsontext, secret
from authsrv.protocol.errors import InputError, Refusal, malformed
from authsrv.server import resources
from authsrv.server.clients import lookup, rulebook
from authsrv.server.core.db.models import ApiKey
from authsrv.server.jobs import schedule
from authsrv.server.manage import overview, status
from authsrv.server.manage.apps import clients, verdicts
from authsrv.server.manage.base import inputs, omissions
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.kind import Action
from authsrv.server.manage.base.listing import Listing, Page
from authsrv.server.manage.base.operation import Operation, Work
from authsrv.server.manage.catalog import ACTIONS, LISTINGS
from authsrv.server.manage.records import attempts, feeds
from authsrv.server.manage.servers import snippets, tools
from authsrv.server.manage.system import api_keys, configuration
from authsrv.server.tools import enforcement
from authsrv.server.web import failures, requests, submissions
from authsrv.server.web.admin import exports

PREFIX = "/admin/api/v1"
_REPLACES = "It replaces every setting. One that is left out returns to its default, unless that loosens a protection."


def _field_names(action: Action) -> list[str]:
    return [field.name for field in fields(action.input)]


_INPUT_FIELDS = [name for action in ACTIONS.values() for name in _field_names(action)]


class Error(BaseModel):
    error: str
    error_description: str


def refuse(error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = inputs.explain([problem | {"loc": problem["loc"][1:]} for problem in error.errors()], _INPUT_FIELDS)
    refusal = failures.as_refusal(error)
    headers = {"cache-control": "no-store"}
    if refusal.status == 401:
        headers["www-authenticate"] = "Bearer"
    if refusal.retry_after:
        headers["retry-after"] = str(refusal.retry_after)
    body = {"error": "not_found" if refusal.status == 404 else refusal.error, "error_description": refusal.description}
    return Response(jsontext.dumps(body), refusal.status, headers, "application/json")


def _require_key(request: Request, key: ApiKey | None) -> ApiKey:
    if key is None:
        description = "Send a live API key as a bearer token. Make one in the console, or with `authsrv api-key add`."
        raise Refusal("invalid_token", description, reason="no API key", remedy="", status=401)
    if request.method != "GET" and key.role != "admin":
        raise Refusal("access_denied", "This key may only read.", reason="viewer's key", remedy="", status=403)
    return key


async def _admit(request: Request) -> None:
    """Check the API key and its role, and then the query and the body."""
    instance = requests.instance(request)
    found = await instance.database.read(api_keys.find, requests.bearer(request))
    if found is None:
        instance.limits.pages.take(requests.source(request).network)
    key = _require_key(request, found)
    request.scope["actor"] = f"api-key:{key.name}"
    request.scope["role"] = key.role
    _refuse_misspelt_dry_run(requests.query(request).values)
    # Read here, so that FastAPI never reads a stranger's body or one without end.
    body = await requests.body(request, requests.MAX_ADMIN_BODY) or b"{}"
    request._body = body
    if request.method != "GET":
        _require_storable(jsontext.loads(body))
    await schedule.store_attempts(instance)
    if request.method != "GET" and "idempotency-key" in request.headers:
        await _act_once(request, key, body)


def _refuse_misspelt_dry_run(parameters: Iterable[str]) -> None:
    """Other unknown parameters are ignored. Ignoring this one would make a change that was only meant to be tried."""
    for name in parameters:
        if name != "dry_run" and re.fullmatch("dry.?run", name, re.IGNORECASE):
            raise InputError(f"there is no parameter {name}, and nothing was done; write dry_run")


async def _act_once(request: Request, key: ApiKey, body: bytes) -> None:
    """If this API key has sent this Idempotency-Key before, raise ResentError with the answer that it got."""
    keys = requests.instance(request).keys
    idempotency_key = request.headers["idempotency-key"].strip()
    if not 0 < len(idempotency_key) <= 255:
        raise InputError("an Idempotency-Key has 1 to 255 characters")
    submission_id = keys.mac("idempotency key", key.digest, idempotency_key)
    sent = keys.mac("API request", request.scope["path"], requests.query(request).encode(), secret.encode(body))
    answer = await submissions.begin(request, submission_id, {"request": sent})
    if answer is None:
        return
    if answer.context["request"] != sent:
        raise malformed("This Idempotency-Key was used for a different request. Send a new one.", status=422)
    raise submissions.ResentError(answer.response())


def _require_storable(value: object) -> None:
    """Refuse text that JSON can hold and a database cannot."""
    if isinstance(value, dict):
        _require_storable([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for member in value:
            _require_storable(member)
    elif isinstance(value, str) and any(char == "\0" or "\ud800" <= char <= "\udfff" for char in value):
        raise InputError("a string holds a NUL or half of a surrogate pair")


class _KeyedRoute(APIRoute):
    """Every route of the API is one of these, so none can be left open."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def keyed(request: Request) -> Response:
            try:
                await _admit(request)
                response = await handler(request)
            except submissions.ResentError as resent:
                return resent.response
            except Exception as error:
                return refuse(error)
            response.headers["cache-control"] = "no-store"
            return response

        return keyed


_ERRORS: dict[int | str, Any] = {status: {"model": Error, "description": "Refused"} for status in ("4XX", "5XX")}
router = APIRouter(route_class=_KeyedRoute, responses=_ERRORS)


def _for_role(request: Request, page: Page[Any] | feeds.FeedPage[Any]) -> Any:
    if request.scope["role"] != "admin":
        for item in page.items:
            item.hide_from_viewer()
    return page


def _add_listing(name: str, listing: Listing) -> None:
    async def read(request: Request, search: Any) -> Any:
        return _for_role(request, await requests.instance(request).database.read(listing.read, search))

    read.__annotations__["search"] = Annotated[listing.search, Query()]
    page = Page[listing.view]  # type: ignore[name-defined]
    router.add_api_route(f"/{name}", read, response_model=page, summary=f"List {name}", operation_id=f"list-{name}")


def _add_export(name: str) -> None:
    async def export(request: Request, search: Any) -> Response:
        return await exports.as_csv(requests.instance(request), name, search, request.scope["role"])

    export.__annotations__["search"] = Annotated[LISTINGS[name].search, Query()]
    router.add_api_route(
        f"/{name}.csv",
        export,
        response_class=Response,
        responses={200: {"content": {"text/csv": {}}, "description": "Every page of the list."}},
        summary=f"Export {name} as CSV",
        operation_id=f"export-{name}",
    )


_IdempotencyKey = Annotated[
    str | None,
    Header(description="A request that is sent again with the same one acts once, and gets the same answer."),
]
"""This only describes the header. `_admit` acts on it."""


async def _perform(request: Request, action: Action, given: Any, dry_run: bool, work: Work) -> Outcome:
    def checked(op: Operation) -> Outcome:
        # Checked again, since the key may have been removed while the request's body was arriving.
        _require_key(request, api_keys.find(op.db, requests.bearer(request)))
        return work(op)

    if dry_run:
        submissions.changed_nothing(request)
    actor = request.scope["actor"]
    confirmed = request.scope.get("confirmed", False)
    return await action.perform(requests.instance(request), actor, given, checked, dry_run=dry_run, confirmed=confirmed)


async def _note_confirmation(
    request: Request,
    confirm: Annotated[bool, Query(description="Go ahead even if this stops a server or widens access.")] = False,
) -> None:
    request.scope["confirmed"] = confirm


def _dependencies(action: Action) -> list[Any]:
    return [Depends(_note_confirmation)] if action.may_need_confirming else []


def _add_action(path: str, action: Action) -> None:
    async def perform(
        request: Request, given: Any, dry_run: bool = False, idempotency_key: _IdempotencyKey = None
    ) -> Outcome:
        given_keys = jsontext.load_object(await request.body()).keys()

        def work(op: Operation) -> Outcome:
            if action.current:
                omissions.refuse_loosening(
                    op.db, action.current(op.db, getattr(given, action.key, "")), given, given_keys
                )
            return action.run(op, given)

        return await _perform(request, action, given, dry_run, work)

    perform.__annotations__["given"] = action.input
    replaces = _REPLACES if action.current else None
    name = path.replace("/", "-") if "/" in path else f"{path}-add"
    router.add_api_route(
        f"/{path}",
        perform,
        methods=["POST"],
        summary=action.title,
        description=replaces,
        operation_id=name,
        dependencies=_dependencies(action),
    )


def _add_setter(path: str, action: Action) -> None:
    """Add the form of a `change` action in which every field is optional but the one that names the thing."""

    async def set_fields(
        request: Request, given: Any, dry_run: bool = False, idempotency_key: _IdempotencyKey = None
    ) -> Outcome:
        def work(op: Operation) -> Outcome:
            return action.run(op, action.input_from(op.db, given.model_dump(exclude_unset=True)))

        return await _perform(request, action, given, dry_run, work)

    types = get_type_hints(action.input, include_extras=True)
    declared: Any = {name: (types[name], ... if name == action.key else None) for name in _field_names(action)}
    model = create_model(f"Some{action.input.__name__}", __config__=inputs.STRICT, **declared)
    set_fields.__annotations__["given"] = model
    router.add_api_route(
        f"/{path}",
        set_fields,
        methods=["POST"],
        summary=f"{action.title}, in single fields",
        description="A setting that is left out keeps its value.",
        operation_id=path.replace("/", "-"),
        dependencies=_dependencies(action),
    )


for _name, _listing in LISTINGS.items():
    _add_listing(_name, _listing)
for _name in exports.NAMES:
    _add_export(_name)
for _path, _action in ACTIONS.items():
    _add_action(_path, _action)
    if _action.current:
        _add_setter(_path.replace("/change", "/set"), _action)


async def _read(request: Request, work: Callable[[Session], Any]) -> Any:
    return await requests.instance(request).database.read(work)


@router.get("/overview", operation_id="overview")
async def show_overview(request: Request) -> overview.Overview:
    instance = requests.instance(request)
    return await instance.database.read(overview.overview, instance.settings)


@router.get("/status", operation_id="status")
async def show_status(request: Request) -> status.InstallationStatus:
    instance = requests.instance(request)
    return await instance.database.read(status.status, instance.settings)


@router.get("/attempts/{id}", operation_id="attempt")
async def show_attempt(request: Request, id: str) -> attempts.AttemptDetail:
    """By its id, or by the reference on an error page."""
    return await requests.instance(request).database.read(attempts.detail, id)


@router.get("/clients/show", operation_id="client", response_model=clients.ClientDetail)
async def show_client(request: Request, client_id: str) -> Any:
    return await _read(request, lambda db: clients.ClientDetail.model_validate(lookup.require_typed(db, client_id)))


@router.get("/resources/snippets", operation_id="snippets", response_model=list[snippets.Snippet])
async def show_snippets(request: Request, url: str) -> Any:
    resource = await _read(request, lambda db: resources.require_typed(db, url))
    return snippets.to_guard(requests.instance(request).settings.issuer, resource) + snippets.to_connect(resource)


@router.get("/policy", operation_id="policy", response_model=rulebook.PolicyOptions)
async def show_policy(request: Request) -> Any:
    return await _read(request, lambda db: rulebook.load(db).options)


@router.get("/policy/test", operation_id="policy-test", response_model=verdicts.DecisionView)
async def explain_client(request: Request, client_id: str, resource: str = "") -> Any:
    issuer = requests.instance(request).settings.issuer
    return await _read(request, lambda db: verdicts.explain(db, issuer, client_id, resource).view())


@router.get("/tools/show", operation_id="tool")
async def show_tool(request: Request, url: str, name: str) -> tools.ToolDetail:
    return await requests.instance(request).database.read(tools.detail, url, name)


@router.get("/tools/test", operation_id="tool-test")
async def explain_call(request: Request, call: Annotated[tools.TestedCall, Query()]) -> tools.ToolExplanation:
    return await requests.instance(request).database.read(tools.explain, call)


@router.get("/tools/enforcement", operation_id="tool-enforcement", response_model=enforcement.EnforcementStatus)
async def show_enforcement(request: Request, url: str) -> Any:
    """Whether a guard has confirmed the resource's current tool rules."""
    return await _read(request, lambda db: enforcement.status(resources.require_typed(db, url)))


@router.get("/calls/feed", operation_id="calls-feed", response_model=feeds.FeedPage[feeds.FedCall])
async def feed_calls(request: Request, following: Annotated[feeds.Following, Query()]) -> Any:
    """Oldest first, from a cursor that misses nothing."""
    return _for_role(request, await feeds.read(requests.instance(request), feeds.CALLS, following))


@router.get("/audit/feed", operation_id="audit-feed", response_model=feeds.FeedPage[feeds.FedAuditEntry])
async def feed_audit(request: Request, following: Annotated[feeds.Following, Query()]) -> Any:
    """Oldest first, from a cursor that misses nothing."""
    return await feeds.read(requests.instance(request), feeds.AUDIT, following)


class Export(BaseModel):
    toml: str


@router.get("/configuration", operation_id="export")
async def export(request: Request) -> Export:
    return Export(toml=await _read(request, configuration.export))


@router.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Response:
    servers = [{"url": requests.instance(request).settings.issuer + PREFIX}]
    document = get_openapi(title="authsrv admin API", version="1", routes=router.routes, servers=servers)
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return JSONResponse(document | {"security": [{"key": []}]})
