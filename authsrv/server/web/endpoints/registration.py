"""Dynamic registration and its management endpoint."""

from typing import Any

from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.protocol import secret
from authsrv.server.access.change import changing
from authsrv.server.clients import registration
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import attempts, events
from authsrv.server.web import requests
from authsrv.server.web.endpoints.base import endpoint, reply


def routes(base: str) -> list[Route]:
    return [
        endpoint(f"{base}/register", POST=register),
        endpoint(f"{base}/register/{{client_id}}", GET=read, PUT=update, DELETE=delete),
    ]


def _admit(request: Request) -> Instance:
    instance = requests.instance(request)
    attempts.about(stage="registration")
    instance.limits.registrations.take(requests.source(request).network)
    return instance


async def register(request: Request) -> Response:
    instance = _admit(request)
    asked = registration.parse(await requests.body(request))
    token = requests.bearer(request)
    return reply(await instance.database.write(registration.register, instance.settings.issuer, asked, token), 201)


async def read(request: Request) -> Response:
    instance = _admit(request)
    token = requests.bearer(request)
    client = await instance.database.read(registration.authenticate, request.path_params["client_id"], token)
    return reply(registration.describe(instance.settings.issuer, client, token))


async def update(request: Request) -> Response:
    instance = _admit(request)
    token = requests.bearer(request)
    body = await requests.body(request)

    def replace(db: Session) -> dict[str, Any]:
        client = registration.authenticate(db, request.path_params["client_id"], token)
        with changing(db, events.SERVER):
            return registration.update(db, instance.settings.issuer, client, token, registration.parse(body, client.id))

    instance.limits.updates.take(secret.digest(token))  # Each may add to the audit log.
    return reply(await instance.database.write(replace))


async def delete(request: Request) -> Response:
    instance = _admit(request)
    token = requests.bearer(request)

    def remove(db: Session) -> None:
        client = registration.authenticate(db, request.path_params["client_id"], token)
        if client.expires_at is None:
            with changing(db, f"client:{client.id}") as change:
                change.delete(client, "the app was removed", "client.remove", client.id, name=client.name)
        else:
            db.delete(client)  # It never had a grant. Strangers must not be able to fill the audit log.

    await instance.database.write(remove)
    return reply(b"", 204)
