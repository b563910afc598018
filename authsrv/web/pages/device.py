"""Where a user types the code that a device shows."""

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.core.db.models import PushedRequest
from authsrv.core.records import attempts, events
from authsrv.oauth.authorize import device_authorization, pushed_requests
from authsrv.protocol import text
from authsrv.protocol.errors import Refusal
from authsrv.protocol.params import Params
from authsrv.web import failures, requests
from authsrv.web.pages import render
from authsrv.web.pages.consent import ask_consent
from authsrv.web.pages.sign_in import ask_to_sign_in
from authsrv.web.pages.visitor import AnyVisitor

router = APIRouter(prefix="/device")


@router.get("")
async def form(visitor: AnyVisitor) -> Response:
    """A link only fills the code in: the user still compares it, and presses the button."""
    code = text.clean(requests.query(visitor.request).get("user_code") or "", 20)
    if visitor.user is None:
        return await ask_to_sign_in(visitor, f"/device?{Params({'user_code': [code]}).encode()}", "your device")
    return visitor.page("device.html", code=code, problem=None)


@router.post("")
async def enter_code(visitor: AnyVisitor) -> Response:
    code, user, instance = (await visitor.form()).get("user_code") or "", visitor.signed_in, visitor.instance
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
    return render.go_to(
        visitor.request, f"/device/consent?request={visitor.seal(push.digest, f'device {visitor.browser}')}"
    )


@router.get("/consent")
async def consent(visitor: AnyVisitor) -> Response:
    sealed = requests.query(visitor.request).get("request")
    digest, here = (
        visitor.unseal(sealed, f"device {visitor.browser}", otherwise=""),
        f"/device/consent?request={sealed}",
    )
    push = await visitor.instance.database.read(lambda db: db.get(PushedRequest, digest))
    if push is None or push.decision:
        return render.go_to(visitor.request, "/device")
    if visitor.session is None:
        return await ask_to_sign_in(visitor, here, "your device")
    return await ask_consent(visitor, visitor.session, pushed_requests.params_of(push), here, push)
