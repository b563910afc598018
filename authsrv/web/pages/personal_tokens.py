"""Making and revoking personal access tokens."""

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.access.refusals import NeedsSecondFactor
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.params import Params
from authsrv.selfservice import personal_tokens
from authsrv.web import failures, requests
from authsrv.web.pages import render
from authsrv.web.pages.factors import may_change_credentials
from authsrv.web.pages.sign_in import ask_to_sign_in
from authsrv.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter(prefix="/account/tokens")


def _here(url: str) -> str:
    return f"/account/tokens?{Params({'resource': [url]}).encode()}"


async def _form(visitor: Visitor, url: str, typed: Params, problem: str | None = None) -> Response:
    offers = await visitor.instance.database.read(
        personal_tokens.offers, await may_change_credentials(visitor, _here(url))
    )
    for resource, scopes in offers:
        if resource.url == url:
            return visitor.page(
                "personal_token.html",
                400 if problem else 200,
                resource=resource,
                scopes=scopes,
                typed=typed,
                problem=problem,
                token=None,
            )
    raise NotFoundError("you cannot make a token for that MCP server")


@router.get("")
async def form(visitor: AnyVisitor) -> Response:
    url = requests.query(visitor.request).get("resource") or ""
    return await _form(visitor, url, Params({})) if visitor.user else await ask_to_sign_in(visitor, _here(url))


@router.post("")
async def add(visitor: AnyVisitor) -> Response:
    typed, instance, _ = await visitor.form(), visitor.instance, visitor.signed_in
    url, label, expires = (typed.get(name) or "" for name in ("resource", "label", "expires"))
    session = await may_change_credentials(visitor, _here(url))
    try:
        grant, token = await instance.database.write(
            personal_tokens.add, instance, session, label, url, typed.all("scope"), expires
        )
    except NeedsSecondFactor:
        return visitor.go_to("/second-factor", _here(url))
    except InputError as error:
        return await _form(visitor, url, typed, failures.sentence(error))
    return visitor.page("personal_token.html", resource=grant.resource, grant=grant, token=token)


@router.post("/revoke")
async def revoke(visitor: AnyVisitor) -> Response:
    typed = await visitor.form()
    await visitor.instance.database.write(personal_tokens.revoke, visitor.signed_in, typed.require("id"))
    return render.go_to(visitor.request, "/account?done=removed")
