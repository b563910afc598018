"""Making and revoking personal access tokens."""

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.oauth.params import Params
from authsrv.server.access.refusals import NeedsSecondFactor
from authsrv.server.selfservice import personal_tokens
from authsrv.server.web import failures, requests
from authsrv.server.web.pages import render
from authsrv.server.web.pages.factors import StepUpError, require_fresh_sign_in, with_interruption
from authsrv.server.web.pages.sign_in import ask_to_sign_in
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter(prefix="/account/tokens")


def _form_path(resource_url: str) -> str:
    return f"/account/tokens?{Params({'resource': [resource_url]}).encode()}"


async def _form_page(visitor: Visitor, resource_url: str, form: Params, problem: str | None = None) -> Response:
    """Show the form for a new token, filled in with what the user has already typed."""
    session = await require_fresh_sign_in(visitor, _form_path(resource_url))
    offers = await visitor.instance.database.read(personal_tokens.offers, session)
    for resource, scopes in offers:
        if resource.url == resource_url:
            return visitor.page(
                "personal_token.html",
                400 if problem else 200,
                resource=resource,
                scopes=scopes,
                lifetimes=personal_tokens.lifetimes(session),
                latest_end=personal_tokens.latest_end(session),
                typed=form,
                problem=problem,
                token=None,
            )
    raise NotFoundError("you cannot make a token for that MCP server")


@router.get("")
async def show_form(visitor: AnyVisitor) -> Response:
    resource_url = requests.query(visitor.request).get("resource") or ""
    if visitor.user is None:
        return await ask_to_sign_in(visitor, _form_path(resource_url))
    return await _form_page(visitor, resource_url, Params({}))


@router.post("")
async def add(visitor: AnyVisitor) -> Response:
    instance = visitor.instance
    form = await visitor.form()
    visitor.require_signed_in()
    resource_url = form.get("resource") or ""
    label = form.get("label") or ""
    expires = form.get("expires") or ""
    session = await require_fresh_sign_in(visitor, _form_path(resource_url))
    try:
        grant, token = await instance.database.write(
            personal_tokens.add, instance, session, label, resource_url, form.all("scope"), expires
        )
    except NeedsSecondFactor:
        raise StepUpError(visitor.go_to_second_factor(with_interruption(_form_path(resource_url)))) from None
    except InputError as error:
        return await _form_page(visitor, resource_url, form, failures.sentence(error))
    latest_end = personal_tokens.latest_end(session)
    return visitor.page("personal_token.html", resource=grant.resource, grant=grant, token=token, latest_end=latest_end)


@router.post("/revoke")
async def revoke(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    await visitor.instance.database.write(personal_tokens.revoke, visitor.signed_in, form.require("id"))
    return render.go_to(visitor.request, "/account?done=removed")
