"""Userinfo, and the logout messages of identity providers."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.core.records import attempts
from authsrv.server.federation import identities, oidc, providers
from authsrv.server.oauth import dpop_proofs, openid
from authsrv.server.web import requests
from authsrv.server.web.endpoints.base import endpoint, reply


def routes(base: str) -> list[Route]:
    return [
        endpoint(f"{base}/userinfo", GET=userinfo, POST=userinfo),
        endpoint(f"{base}/providers/{{name}}/logout", POST=log_out),
    ]


async def userinfo(request: Request) -> Response:
    attempts.about(stage="userinfo")
    instance = requests.instance(request)
    token = requests.bearer(request)
    instance.limits.tokens.take(requests.source(request).network)
    if not token and request.method == "POST" and requests.media_type(request):
        token = (await requests.form(request)).get("access_token") or ""
    scheme, _, bound = (requests.authorization(request) or "").partition(" ")
    if scheme.lower() == "dpop":
        proof = dpop_proofs.read(
            instance, request.headers.getlist("dpop") or [""], request.method, "/userinfo", bound.strip()
        )
        return reply(await instance.database.write(openid.userinfo, instance, bound.strip(), proof))
    return reply(await instance.database.read(openid.userinfo, instance, token, None))


async def log_out(request: Request) -> Response:
    attempts.about(stage="logout")
    instance = requests.instance(request)
    token = (await requests.form(request)).require("logout_token")
    instance.limits.tokens.take(requests.source(request).network)
    provider = await instance.database.read(providers.require, request.path_params["name"])
    try:
        await instance.database.write(identities.log_out, provider, await oidc.verify_logout(instance, provider, token))
    except InputError as error:
        raise Refusal(
            "invalid_request",
            f"The logout_token was refused: {error}.",
            reason="bad logout token",
            remedy="Check the logout URI registered at the provider.",
        ) from None
    return reply({})
