"""The pages where a user types the code that a device shows, and approves it (RFC 8628 §3.3)."""

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server.core.db.models import PushedRequest
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth.authorize import device_authorization, pushed_requests
from authsrv.server.oauth.authorize.request import AuthorizationRequest
from authsrv.server.web import failures, requests
from authsrv.server.web.pages import next_page, own_login, render
from authsrv.server.web.pages.sign_in import ask_to_sign_in
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter(prefix="/device")


def _seal_purpose(visitor: Visitor) -> str:
    """Return the MAC purpose that binds the link to the consent page to the browser in which the code was typed."""
    return f"device {visitor.browser}"


@router.get("")
async def code_form(visitor: AnyVisitor) -> Response:
    """Ask for the code. A link only fills it in, so the user must still compare it and press the button."""
    query = requests.query(visitor.request)
    code = text.clean(query.get("user_code") or "", 20)
    here = f"/device?{Params({'user_code': [code]}).encode()}"
    if visitor.user is None and query.get("app"):
        return await own_login.ask_to_sign_in_at(visitor, query.require("app"), here)
    if visitor.user is None:
        return await ask_to_sign_in(visitor, here, "your device")
    return visitor.page("device.html", code=code, problem=None)


@router.post("")
async def enter_code(visitor: AnyVisitor) -> Response:
    instance = visitor.instance
    form = await visitor.form()
    code = form.get("user_code") or ""
    user = visitor.signed_in
    attempts.about(stage="device code", user=user.name)
    try:
        push = await instance.database.write(
            device_authorization.find_by_user_code, instance, user.id, visitor.device.source.network, code
        )
    except Refusal as refusal:
        headers = failures.headers(refusal, events.report(refusal))
        return visitor.page(
            "device.html", refusal.status, headers, code=text.clean(code, 20), problem=refusal.description
        )
    sealed = visitor.seal(push.digest, _seal_purpose(visitor))
    return render.go_to(visitor.request, f"/device/consent?request={sealed}")


@router.get("/consent")
async def consent(visitor: AnyVisitor) -> Response:
    sealed = requests.query(visitor.request).get("request")
    digest = visitor.unseal(sealed, _seal_purpose(visitor), otherwise="")
    here = f"/device/consent?request={sealed}"
    push = await visitor.instance.database.read(lambda db: db.get(PushedRequest, digest))
    if push is None or push.decision:
        return render.go_to(visitor.request, "/device")
    return await next_page.for_request(visitor, AuthorizationRequest.parse(pushed_requests.params_of(push), here, push))
