"""The endpoints where clients and resources authenticate."""

from functools import partial

from pydantic import ValidationError
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.oauth.params import Params
from authsrv.server.core.records import attempts
from authsrv.server.core.records.attempts import Trail
from authsrv.server.guard_api import activity, connections
from authsrv.server.guard_api.revocation_feed import RevocationFeed
from authsrv.server.oauth import dpop_proofs, resource_auth
from authsrv.server.oauth.authorize import device_authorization, pushed_requests
from authsrv.server.oauth.client_request import ClientRequest, Reply
from authsrv.server.oauth.token import token_endpoint, token_status
from authsrv.server.web import requests
from authsrv.server.web.endpoints.base import endpoint, reply


def routes(base: str, feed: RevocationFeed) -> list[Route]:
    return [
        endpoint(f"{base}/token", POST=token),
        endpoint(f"{base}/revoke", POST=revoke),
        endpoint(f"{base}/introspect", POST=introspect),
        endpoint(f"{base}/par", POST=push),
        endpoint(f"{base}/device_authorization", POST=authorize_device),
        endpoint(f"{base}/connections", POST=partial(give_connection, feed)),
        endpoint(f"{base}/activity", POST=receive_activity),
    ]


async def _client_request(request: Request) -> ClientRequest:
    params = await requests.form(request)
    return ClientRequest(requests.instance(request), params, requests.authorization(request), requests.source(request))


def _count_as_token_request(request: Request) -> None:
    requests.instance(request).limits.tokens.take(requests.source(request).network)


def _count_as_page_request(request: Request) -> None:
    requests.instance(request).limits.pages.take(requests.source(request).network)


async def token(request: Request) -> Response:
    attempts.about(stage="token")
    return reply(await token_endpoint.serve(await _client_request(request), request.headers.getlist("dpop")))


async def revoke(request: Request) -> Response:
    attempts.about(stage="revoke")
    sent = await _client_request(request)
    _count_as_token_request(request)
    return reply(await sent.instance.database.write(token_status.respond, "revocation", sent))


async def introspect(request: Request) -> Response:
    attempts.about(stage="introspect")
    sent = await _client_request(request)
    resource_secret = resource_auth.parse(sent.params, sent.authorization)
    if resource_secret is None:
        _count_as_token_request(request)
        return reply(await sent.instance.database.write(token_status.respond, "introspection", sent))

    def introspect_for_resource(db: Session) -> Reply:
        resource = resource_auth.authenticate(db, resource_secret)
        return token_status.introspect_for_resource(db, sent.instance, resource, sent.params.require("token"))

    try:
        return reply(await sent.instance.database.read(introspect_for_resource))
    except Refusal:
        # Only failures are counted, since a guard may ask about every request that it serves.
        _count_as_token_request(request)
        raise


async def push(request: Request) -> Response:
    attempts.about(stage="request")
    _count_as_page_request(request)
    sent = await _client_request(request)
    sent.proof = dpop_proofs.read(sent.instance, request.headers.getlist("dpop"), "POST", "/par")
    return reply(await pushed_requests.serve(sent), 201)


async def authorize_device(request: Request) -> Response:
    attempts.about(stage="request")
    _count_as_page_request(request)
    return reply(await device_authorization.serve(await _client_request(request)))


async def give_connection(feed: RevocationFeed, request: Request) -> Response:
    attempts.about(stage="connection")
    params = await requests.form(request)
    try:
        resource_secret = resource_auth.parse(params, requests.authorization(request))
        return reply(await connections.serve(requests.instance(request), feed, resource_secret, params))
    except Refusal as refusal:
        # A guard asks for all its users from one address, so what one of them can cause must not count.
        if refusal.reason == "wrong resource secret":
            _count_as_token_request(request)
        raise


async def receive_activity(request: Request) -> Response:
    instance = requests.instance(request)
    body = await requests.body(request, 4 * requests.MAX_BODY)
    _count_as_token_request(request)
    attempts.about(stage="guard")
    resource_secret = resource_auth.parse(Params({}), requests.authorization(request))

    def receive(db: Session) -> list[Trail]:
        resource = resource_auth.authenticate(db, resource_secret)
        try:
            report = activity.ActivityReport.model_validate_json(body)
        except ValidationError:
            raise malformed("The body is not a guard's report.") from None
        return activity.receive(db, instance, resource, report, is_built_in=resource_auth.is_built_in(resource_secret))

    for trail in await instance.database.write(receive):
        instance.timeline.add(trail)
    return reply({})
