"""The authorization endpoint, up to the consent page."""

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.protocol.oauth.params import Params
from authsrv.server.oauth.authorize import authorization, pushed_requests
from authsrv.server.oauth.authorize.request import AuthorizationRequest
from authsrv.server.web import requests
from authsrv.server.web.pages import next_page, own_login, render
from authsrv.server.web.pages.visitor import AnyVisitor

router = APIRouter()


@router.get("/authorize")
async def authorize(visitor: AnyVisitor) -> Response:
    instance = visitor.instance
    sent = Params(requests.query(visitor.request).values | {own_login.TICKET: []})
    params = sent
    push = None
    # RFC 9126 §4: the URL may only refer to parameters that the client pushed earlier.
    if any(uri.startswith(pushed_requests.URI_PREFIX) for uri in sent.all("request_uri")):
        authorization.join_attempt(sent)
        push, params = await instance.database.write(pushed_requests.open_pushed, sent)
        params = Params(params.values | {next_page.ASKED_AT: sent.all(next_page.ASKED_AT)})
    request = AuthorizationRequest.parse(params, f"/authorize?{sent.encode()}", push)
    return await next_page.for_request(visitor, request)


@router.post("/authorize")
async def authorize_by_post(visitor: AnyVisitor) -> Response:
    """Redirect to the same request as a GET, because a cross-site POST carries none of our SameSite cookies."""
    params = await requests.form(visitor.request)
    return render.go_to(visitor.request, f"/authorize?{params.encode()}")
