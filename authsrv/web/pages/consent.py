"""The authorization endpoint and its consent page."""

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv import clock
from authsrv.access.refusals import NeedsSecondFactor
from authsrv.core.db.models import BrowserSession, PushedRequest
from authsrv.core.records import attempts, events
from authsrv.oauth.authorize import authorization, consent, pushed_requests
from authsrv.protocol import jwt, secret
from authsrv.protocol.errors import malformed
from authsrv.protocol.params import Params
from authsrv.web import requests
from authsrv.web.pages import render
from authsrv.web.pages.sign_in import ask_to_sign_in
from authsrv.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()
_ASKED_AT = "authsrv_asked_at"


def _asking(visitor: Visitor, params: Params) -> str:
    """Binds the time of asking to one browser and one request, so that no old stamp can be put in a new URL."""
    return f"asked {visitor.browser} {Params(params.values | {_ASKED_AT: []}).encode()}"


def _is_recent_enough(visitor: Visitor, session: BrowserSession | None, params: Params) -> bool:
    """A sign-in made because of this request is enough, however long the user then takes."""
    max_age = authorization.max_age(params)
    if max_age is None or session is None:
        return max_age is None
    asked_at = float(visitor.unseal(params.get(_ASKED_AT), _asking(visitor, params), otherwise="inf"))
    allowance = 2 * jwt.LEEWAY if session.provider_id else 0  # For the provider's clock.
    return session.signed_in_at + max_age > clock.now() or session.signed_in_at + allowance >= asked_at


@router.get("/authorize")
async def ask(visitor: AnyVisitor) -> Response:
    sent, instance = requests.query(visitor.request), visitor.instance
    params, push = sent, None
    if any(uri.startswith(pushed_requests.URI_PREFIX) for uri in sent.all("request_uri")):
        authorization.join_attempt(sent)
        push, params = await instance.database.write(pushed_requests.open_pushed, sent)
        params = Params(params.values | {_ASKED_AT: sent.all(_ASKED_AT)})
    here, session, silent = f"/authorize?{sent.encode()}", visitor.session, "none" in params.all("prompt")
    if session is None or not _is_recent_enough(visitor, session, params):
        app = await instance.database.read(authorization.check_anonymous, instance.settings.issuer, params)
        authorization.note_request(params)
        if silent:
            await instance.database.read(authorization.refuse_silent, instance.settings.issuer, params)
        again = not _is_recent_enough(visitor, visitor.any_session, params)
        if again:
            stamp = visitor.seal(str(clock.now()), _asking(visitor, params))
            here = f"/authorize?{Params(sent.values | {_ASKED_AT: [stamp]}).encode()}"
        return await ask_to_sign_in(visitor, here, app, again=again, username=next(iter(params.all("login_hint")), ""))
    return await ask_consent(visitor, session, params, here, push)


async def ask_consent(
    visitor: Visitor, session: BrowserSession, params: Params, here: str, push: PushedRequest | None
) -> Response:
    attempts.about(user=session.user.name)
    authorization.note_request(params)
    device = bool(push and push.user_code_mac)
    asker = authorization.Asker(
        session.user_id, secret.digest(visitor.browser), session.sign_in, push.digest if push else None, device
    )
    try:
        step = await authorization.start(visitor.instance, asker, params)
    except NeedsSecondFactor as refusal:
        events.report(refusal)
        return visitor.go_to("/second-factor", here)
    if isinstance(step, authorization.Approved):
        return render.redirect(step.url)
    if isinstance(step, authorization.Waiting):
        events.report(step.refusal)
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

    def decide(db: Session) -> tuple[str | None, bool, bool]:
        pending = consent.require_pending(db, form.require("request"), user_id, secret.digest(visitor.browser))
        url = consent.decide(db, visitor.instance, pending, decision == "allow", form.all("scope"))
        return url, not pending.redirect_uri, pending.decision == "allow"

    try:
        url, device, allowed = await visitor.instance.database.write(decide)
    except consent.NothingTickedError as error:
        problem = "Tick at least one permission, or choose Deny."
        return visitor.page("consent.html", 400, question=error.question, then=form.get("then"), problem=problem)
    return render.redirect(url) if url else visitor.page("connected.html", device=device, allowed=allowed)
