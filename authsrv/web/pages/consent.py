"""The authorization endpoint and its consent page."""

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.core import attempts, events
from authsrv.oauth import authorize, consent
from authsrv.protocol import secret
from authsrv.protocol.errors import malformed
from authsrv.web import requests
from authsrv.web.pages import render
from authsrv.web.pages.sign_in import ask_to_sign_in
from authsrv.web.pages.visitor import AnyVisitor

router = APIRouter()


@router.get("/authorize")
async def ask(visitor: AnyVisitor) -> Response:
    params, instance = requests.query(visitor.request), visitor.instance
    here = f"/authorize?{params.encode()}"
    if visitor.user is None:
        app = await instance.database.read(authorize.check_anonymous, instance.settings.issuer, params)
        authorize.note_request(params)
        return ask_to_sign_in(visitor, here, app)
    attempts.about(user=visitor.user.name)
    authorize.note_request(params)
    step = await authorize.start(instance, authorize.Asker(visitor.user.id, secret.digest(visitor.browser)), params)
    if isinstance(step, authorize.Approved):
        return render.redirect(step.url)
    if isinstance(step, authorize.Waiting):
        events.report(step.back.refusal)
        return visitor.page("review.html", 200, {"refresh": "5"}, waiting=step, here=here)
    return visitor.page("consent.html", question=step, then=visitor.seal(here), problem=None)


@router.post("/authorize")
async def ask_by_post(visitor: AnyVisitor) -> Response:
    """A post from the client's site carries no cookies, so it continues as a GET, which does."""
    return render.go_to(visitor.request, f"/authorize?{(await requests.form(visitor.request)).encode()}")


@router.post("/consent")
async def answer(visitor: AnyVisitor) -> Response:
    attempts.about(stage="consent")
    form = await visitor.form()
    decision, user_id = form.get("decision"), visitor.user.id if visitor.user else ""
    if decision not in ("allow", "deny"):
        raise malformed("Choose Allow or Deny.")

    def decide(db: Session) -> str | None:
        pending = consent.require_pending(db, form.require("request"), user_id, secret.digest(visitor.browser))
        return consent.decide(db, visitor.instance, pending, decision == "allow", form.all("scope"))

    try:
        url = await visitor.instance.database.write(decide)
    except consent.NothingTickedError as error:
        problem = "Tick at least one permission, or choose Deny."
        return visitor.page("consent.html", 400, question=error.question, then=form.get("then"), problem=problem)
    return render.redirect(url) if url else visitor.page("connected.html")
