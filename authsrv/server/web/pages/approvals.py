"""The page where a person allows or denies one call. Only a browser's session opens it, and no token does."""

import asyncio

from fastapi import APIRouter
from starlette.responses import Response

from authsrv.protocol.errors import InputError, malformed
from authsrv.server.accounts import passkeys
from authsrv.server.selfservice import approvals
from authsrv.server.web import failures, requests
from authsrv.server.web.pages import own_login, render
from authsrv.server.web.pages.factors import StepUpError
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter(prefix="/approvals")


async def _require_strong_enough(visitor: Visitor, approval_id: str) -> None:
    visitor.offer_to_switch_account(f"/approvals/{approval_id}")
    is_needed = await visitor.instance.database.read(approvals.needs_second_factor, approval_id, visitor.signed_in)
    if is_needed and not (visitor.session and visitor.session.sign_in.is_strong):
        raise StepUpError(visitor.go_to_second_factor(f"/approvals/{approval_id}"))


async def _page(visitor: Visitor, approval_id: str, problem: str | None = None) -> Response:
    instance = visitor.instance
    approval, details = await instance.database.read(approvals.read, instance, approval_id, visitor.signed_in)
    if details is None:
        late = visitor.request.query_params.get("late")
        return visitor.page("approval_state.html", approval=approval, late=late)
    passkey = None
    if approval.terms.passkey and details.has_passkey:
        passkey = passkeys.request_options(instance, approvals.challenge_binding(visitor.browser, approval_id))
    status = 400 if problem else 200
    values = {"approval": approval, "details": details, "passkey": passkey, "problem": problem}
    # In a thread, since long arguments take a while to render.
    return await asyncio.to_thread(visitor.page, "approval.html", status, None, **values)


@router.get("/{link_id}")
async def show(visitor: AnyVisitor, link_id: str) -> Response:
    approval_id = requests.id_in_link(link_id)
    if visitor.user is None:
        app = await visitor.instance.database.read(approvals.app_of_decider, approval_id)
        return await own_login.ask_to_sign_in_at(visitor, app, f"/approvals/{approval_id}")
    await _require_strong_enough(visitor, approval_id)
    return await _page(visitor, approval_id)


@router.post("/{link_id}")
async def decide(visitor: AnyVisitor, link_id: str) -> Response:
    instance = visitor.instance
    approval_id = requests.id_in_link(link_id)
    here = f"/approvals/{approval_id}"
    form = await visitor.form()
    decision = form.get("decision")
    if decision not in ("allow", "deny"):
        raise malformed("Choose Allow or Deny.")
    await _require_strong_enough(visitor, approval_id)
    render.offer_on_error(visitor.request, "Back to the call", here)
    try:
        counts = await instance.database.write(
            approvals.decide,
            instance,
            approval_id,
            visitor.signed_in.id,
            allow=decision == "allow",
            remember=bool(form.get("remember")),
            browser=visitor.browser,
            credential=form.get("credential") or "",
        )
    except InputError as error:
        return await _page(visitor, approval_id, failures.sentence(error))
    return render.go_to(visitor.request, here if counts else f"{here}?late={decision}")
