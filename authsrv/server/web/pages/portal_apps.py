"""The page where a user changes which of the portal's members an app may use. A call that lacks a scope links to it."""

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.oauth.params import Params
from authsrv.server.oauth.authorize.member_offers import Ticks
from authsrv.server.selfservice import portal_apps
from authsrv.server.web import requests
from authsrv.server.web.pages import render
from authsrv.server.web.pages.sign_in import ask_to_sign_in
from authsrv.server.web.pages.visitor import AnyVisitor

router = APIRouter(prefix="/account/servers")


def _which(params: Params) -> portal_apps.Which:
    return portal_apps.Which(params.get("client"), params.get("grant"))


@router.get("")
async def show(visitor: AnyVisitor) -> Response:
    """With `server`, that member starts ticked, and so does each `scope`. Nothing is given until the user saves."""
    query = requests.query(visitor.request)
    if visitor.user is None:
        return await ask_to_sign_in(visitor, f"/account/servers?{query.encode()}")
    app = await visitor.instance.database.read(portal_apps.describe, visitor.user, _which(query))
    wanted = query.get("server")
    ticks = app.first_ticks(wanted, " ".join(query.all("scope")).split())
    return visitor.page("portal_app.html", app=app, which=_which(query), ticks=ticks, wanted=wanted, problem=None)


@router.post("")
async def save(visitor: AnyVisitor) -> Response:
    database = visitor.instance.database
    form = await visitor.form(limit=requests.MAX_LONG_FORM)
    before = Ticks(form.all("held_server"), form.all("held_scope"))
    ticks = Ticks.of_form(form)
    user = visitor.signed_in
    sign_in = visitor.session.sign_in if visitor.session else None
    try:
        await database.write(portal_apps.change, user, sign_in, _which(form), before, ticks)
    except NotFoundError:
        raise
    except InputError as error:
        app = await database.read(portal_apps.describe, user, _which(form))
        values = {"app": app, "which": _which(form), "ticks": ticks, "wanted": None, "problem": str(error)}
        return visitor.page("portal_app.html", 400, None, **values)
    return render.go_to(visitor.request, "/account?done=servers")
