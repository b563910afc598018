"""The endpoints that an app with its own login calls from its server."""

from typing import TypeVar
from urllib.parse import urlencode

from pydantic import ValidationError
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.server.core.db.models import Provider
from authsrv.server.core.records import events
from authsrv.server.federation.own_login import control, logins
from authsrv.server.federation.own_login.messages import (
    Completion,
    OfferedOrganization,
    OwnLoginMessage,
    RevocationRequest,
)
from authsrv.server.manage.base import inputs
from authsrv.server.web import failures, requests
from authsrv.server.web.endpoints.base import admit, endpoint, reply

M = TypeVar("M", bound=OwnLoginMessage)


def routes(base: str) -> list[Route]:
    return [
        endpoint(f"{base}/providers/{{name}}/complete", POST=complete),
        endpoint(f"{base}/providers/{{name}}/revoke", POST=revoke),
        endpoint(f"{base}/providers/{{name}}/grants", GET=list_grants),
    ]


def _provider(db: Session, request: Request) -> Provider:
    return control.authenticate(db, request.path_params["name"], requests.bearer(request))


async def _admit(request: Request) -> None:
    await admit(request, _provider, stage="identity provider")


def _parse(kind: type[M], members: object) -> M:
    try:
        return kind.model_validate(members)
    except ValidationError as error:
        explained = inputs.explain(error, [*kind.model_fields, *OfferedOrganization.model_fields])
        raise InputError(str(explained).replace("Value error, ", "")) from None


async def _read(request: Request, kind: type[M]) -> M:
    await _admit(request)
    return _parse(kind, jsontext.load_object(await requests.body(request)))


async def complete(request: Request) -> Response:
    instance = requests.instance(request)
    completion = await _read(request, Completion)
    page = f"{instance.settings.issuer}/providers/{request.path_params['name'].strip().lower()}/continue"
    try:
        code = await instance.database.write(lambda db: logins.complete(db, _provider(db, request), completion))
    except logins.LoginRefusal as refusal:
        # The app can still send the browser on. With no code, the page explains, and offers to begin again.
        body = refusal.public() | {"redirect_to": f"{page}?{urlencode({'login': completion.login})}"}
        return reply(body, refusal.status, failures.headers(refusal, events.report(refusal)))
    return reply({"redirect_to": f"{page}?{urlencode({'login': completion.login, 'code': code})}"})


async def revoke(request: Request) -> Response:
    which = await _read(request, RevocationRequest)
    ended = await requests.instance(request).database.write(
        lambda db: control.revoke(db, _provider(db, request), which)
    )
    return reply({"grants_ended": ended})


async def list_grants(request: Request) -> Response:
    await _admit(request)
    subject = _parse(RevocationRequest, {"subject": requests.query(request).require("subject")}).subject or ""
    read = requests.instance(request).database.read
    return reply({"grants": await read(lambda db: control.connected_apps(db, _provider(db, request), subject))})
