"""Showing the page that an authorization's dispatcher has chosen."""

import json
import math
from dataclasses import asdict

from starlette.responses import Response

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server.connections import oauth, upkeep
from authsrv.server.core import redirect_state
from authsrv.server.core.db.models import Service
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth.authorize import dispatch, member_offers, next_pages
from authsrv.server.oauth.authorize.consent import ConsentAnswer
from authsrv.server.oauth.authorize.request import AuthorizationRequest
from authsrv.server.web import failures, requests
from authsrv.server.web.pages import own_login, render
from authsrv.server.web.pages.sign_in import ask_to_sign_in
from authsrv.server.web.pages.visitor import Visitor

PENDING_REQUEST = "request"
"""The member by which a stored OAuth `state` is known to belong to a consent."""
ASKED_AT = "authsrv_asked_at"
"""Our own query parameter. It holds the signed time at which this request made the user sign in again."""


def browser_of(visitor: Visitor, ticket: str = "", asked_at: float = math.inf) -> dispatch.BrowserState:
    return dispatch.BrowserState(visitor.browser, visitor.session, visitor.partial_session, ticket, asked_at)


async def for_request(visitor: Visitor, request: AuthorizationRequest) -> Response:
    ticket = next(iter(requests.query(visitor.request).all(own_login.TICKET)), "")
    asked_at = math.inf
    if request.max_age is not None:
        purpose = _asked_at_purpose(visitor, request)
        asked_at = float(visitor.unseal(request.params.get(ASKED_AT), purpose, otherwise="inf"))
    page = await dispatch.page_for_request(visitor.instance, request, browser_of(visitor, ticket, asked_at))

    here = request.resume_path
    if isinstance(page, next_pages.AskToSignIn) and page.must_be_fresh:
        here = _with_asked_at(visitor, request)
    elif ticket and not isinstance(page, next_pages.SendToOwnLogin):
        here = f"{here}&{Params({own_login.TICKET: [ticket]}).encode()}"
    login_hint = next(iter(request.params.all("login_hint")), "")
    return await _show(visitor, page, here, visitor.seal(here), login_hint)


async def after_consent(visitor: Visitor, request_id: str, answer: ConsentAnswer, sealed_here: str | None) -> Response:
    page = await dispatch.page_after_consent(visitor.instance, request_id, answer, browser_of(visitor))
    return await _show(visitor, page, "", sealed_here)


async def _show(
    visitor: Visitor, page: next_pages.NextPage, here: str, sealed_here: str | None, login_hint: str = ""
) -> Response:
    """`here` is the path that resumes the request. A form carries it sealed."""
    match page:
        case next_pages.AskToSignIn():
            return await ask_to_sign_in(
                visitor, here, page.app_name, reauthenticate=page.must_be_fresh, username=login_hint
            )
        case next_pages.SendToOwnLogin():
            return await own_login.send_to_app(visitor, page.app, here)
        case next_pages.AskForSecondFactor():
            events.report(page.refusal)
            return visitor.go_to_second_factor(here)
        case next_pages.AwaitReview():
            events.report(page.refusal)
            return visitor.page("review.html", 200, {"refresh": "5"}, waiting=page, here=here)
        case next_pages.AskForConsent():
            return _consent_page(visitor, page, sealed_here)
        case next_pages.SendToService():
            return await _go_to_service(visitor, page)
        case next_pages.SendToClient():
            return render.redirect(page.url)
        case next_pages.SayItIsDone():
            return visitor.page("connected.html", device=page.is_device, allowed=page.is_allowed)


def _asked_at_purpose(visitor: Visitor, request: AuthorizationRequest) -> str:
    """The MAC purpose that binds the time to one browser and one request, so that it is useless in any other."""
    other_params = Params(request.params.values | {ASKED_AT: []})
    return f"asked {visitor.browser} {other_params.encode()}"


def _with_asked_at(visitor: Visitor, request: AuthorizationRequest) -> str:
    path, _, query = request.resume_path.partition("?")
    asked_at = visitor.seal(str(clock.now()), _asked_at_purpose(visitor, request))
    return f"{path}?{Params(Params.parse(query.encode()).values | {ASKED_AT: [asked_at]}).encode()}"


def _consent_page(visitor: Visitor, page: next_pages.AskForConsent, sealed_here: str | None) -> Response:
    """After an answer that could not be used, the page keeps what the user chose."""
    first_ticks = member_offers.first_ticks(page.question.members or ())
    return visitor.page(
        "consent.html",
        400 if page.problem else 200,
        question=page.question,
        user=page.question.user,
        then=sealed_here,
        problem=page.problem,
        kept=page.last_answer.ticked if page.last_answer else (),
        member_ticks=page.last_answer.member_ticks if page.last_answer else first_ticks,
        kept_organization=page.last_answer.organization_id if page.last_answer else None,
    )


async def _go_to_service(visitor: Visitor, page: next_pages.SendToService) -> Response:
    instance = visitor.instance
    attempts.about(stage="connection")
    try:
        service = await upkeep.prepare_to_connect(instance, page.service)
    except Refusal as refusal:
        return not_connected_page(visitor, page.request_id, page.answer, page.service, refusal)
    answer = json.dumps(asdict(page.answer))
    payload = {PENDING_REQUEST: page.request_id, "answer": answer, "scope": " ".join(page.scopes)}
    network = visitor.device.source.network
    ticket = await instance.database.write(
        redirect_state.create, instance.keys, visitor.browser, network, service.id, payload
    )
    return render.redirect(await oauth.authorization_url(instance, service, ticket, page.scopes))


def not_connected_page(
    visitor: Visitor, request_id: str, answer: ConsentAnswer, service: Service, refusal: Refusal
) -> Response:
    reference = events.report(refusal)
    return visitor.page(
        "not_connected.html",
        refusal.status,
        failures.headers(refusal, reference),
        service=service,
        refusal=refusal,
        reference=reference,
        request_id=request_id,
        answer=answer,
    )
