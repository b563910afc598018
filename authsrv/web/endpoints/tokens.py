"""The endpoints where clients and resources authenticate."""

from dataclasses import replace
from functools import partial
from typing import Literal, cast

from pydantic import ValidationError
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.clients import credentials, metadata
from authsrv.clients.credentials import Credentials
from authsrv.core.instance import Instance
from authsrv.core.records import attempts
from authsrv.core.records.attempts import Trail
from authsrv.federation import identities, oidc
from authsrv.guard_api import activity, connections
from authsrv.oauth import dpop_proofs, resource_auth
from authsrv.oauth.adapter import Reply
from authsrv.oauth.authorize import pushed_requests
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import id_jag, personal_token, workload
from authsrv.oauth.grant_types.redemption import bad_assertion
from authsrv.oauth.token import backchannel, token_status
from authsrv.oauth.token.tokens import Permit
from authsrv.protocol import grant_types, jwt
from authsrv.protocol.errors import InputError, Refusal, malformed
from authsrv.protocol.params import Params
from authsrv.web import requests
from authsrv.web.endpoints.base import endpoint, reply


def routes(base: str) -> list[Route]:
    return [
        endpoint(f"{base}/token", POST=_token),
        endpoint(f"{base}/revoke", POST=partial(_serve, "revoke")),
        endpoint(f"{base}/introspect", POST=partial(_serve, "introspect")),
        *(endpoint(base + path, POST=partial(_push, path)) for path in ("/par", "/device_authorization")),
        endpoint(f"{base}/connections", POST=_release),
        endpoint(f"{base}/activity", POST=_receive_activity),
    ]


async def _token(request: Request) -> Response:
    attempts.about(stage="token")
    instance, source = requests.instance(request), requests.source(request)
    params, authorization = await requests.form(request), requests.authorization(request)
    # A guard passes on any personal token that strangers make up, which must not use up its other requests.
    instance.limits.tokens.take(source.network + " personal" * (params.all("grant_type") == [grant_types.PERSONAL]))
    proof = dpop_proofs.read(instance, request.headers.getlist("dpop"), "POST", "/token")
    offered, assertion = await _caller(instance, params, authorization)
    permit = await _permit(Call(instance, "token", params, authorization, offered, source, proof, assertion))
    return reply(permit.mint())


async def _caller(instance: Instance, params: Params, authorization: str | None) -> tuple[Credentials, object]:
    """Who the request says that it is from, and its verified assertion if it has one."""
    grant_type = params.get("grant_type")
    if grant_type == grant_types.EXCHANGE:
        return Credentials("", "resource secret"), None
    if grant_type == grant_types.PERSONAL:
        return Credentials(personal_token.CLIENT_ID, metadata.NONE), None
    if grant_type not in (grant_types.JWT_BEARER, grant_types.JWT_DPOP):
        return credentials.parse(params, authorization), None
    try:
        token = jwt.parse(params.require("assertion").strip(), oidc.MAX_TOKEN)
    except InputError as error:
        raise bad_assertion(error) from None
    if token.type != id_jag.TYPE:
        job = await workload.verify(instance, token, params)
        return Credentials(job.workload.client_id, metadata.NONE), job
    offered = credentials.parse(params, authorization)
    return offered, await id_jag.verify(instance, token, offered.unverified_client_id)


async def _permit(call: Call) -> Permit:
    try:
        return cast(Permit, await backchannel.serve(call))
    except id_jag.NewsError:
        vouched: id_jag.Vouched = call.assertion
    await call.instance.database.write(identities.hear, vouched.provider, vouched.person, vouched.claims["iat"])
    return await _permit(replace(call, assertion=replace(vouched, heard=True)))


async def _push(path: str, request: Request) -> Response:
    attempts.about(stage="request")
    instance, source = requests.instance(request), requests.source(request)
    instance.limits.pages.take(source.network)
    params, authorization = await requests.form(request), requests.authorization(request)
    proof = dpop_proofs.read(instance, request.headers.getlist("dpop"), "POST", path) if path == "/par" else None
    call = Call(instance, "push", params, authorization, credentials.parse(params, authorization), source, proof)
    return reply(await pushed_requests.serve(call, device=path != "/par"), 201 if path == "/par" else 200)


async def _serve(name: Literal["revoke", "introspect"], request: Request) -> Response:
    attempts.about(stage=name)
    instance, source = requests.instance(request), requests.source(request)
    params, authorization = await requests.form(request), requests.authorization(request)
    if name == "introspect" and (offered := resource_auth.parse(params, authorization)):

        def introspect(db: Session) -> Reply:
            resource = resource_auth.authenticate(db, offered)
            return token_status.introspect_for_resource(db, instance, resource, params.require("token"))

        try:
            return reply(await instance.database.read(introspect))
        except Refusal:
            # Only failures are counted: a guard may ask about every request that it serves.
            instance.limits.tokens.take(source.network)
            raise
    instance.limits.tokens.take(source.network)
    call = Call(instance, name, params, authorization, credentials.parse(params, authorization), source)
    return reply(await backchannel.serve(call))


async def _release(request: Request) -> Response:
    attempts.about(stage="connection")
    instance, params = requests.instance(request), await requests.form(request)
    try:
        return reply(
            await connections.serve(instance, resource_auth.parse(params, requests.authorization(request)), params)
        )
    except Refusal:
        instance.limits.tokens.take(requests.source(request).network)  # As at introspection, only failures count.
        raise


async def _receive_activity(request: Request) -> Response:
    instance, body = requests.instance(request), await requests.body(request, 4 * requests.MAX_BODY)
    instance.limits.tokens.take(requests.source(request).network)
    attempts.about(stage="guard")
    offered = resource_auth.parse(Params({}), requests.authorization(request))

    def receive(db: Session) -> list[Trail]:
        resource = resource_auth.authenticate(db, offered)
        try:
            return activity.receive(db, instance, resource, activity.Report.model_validate_json(body))
        except ValidationError:
            raise malformed("The body is not a guard's report.") from None

    for trail in await instance.database.write(receive):
        instance.timeline.add(trail)
    return reply({})
