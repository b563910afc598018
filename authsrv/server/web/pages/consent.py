"""The consent page, and what follows its answer: any service that must be connected, and then the client."""

import json
from dataclasses import asdict, dataclass, replace

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.oauth.params import Params
from authsrv.server.connections import oauth, upkeep
from authsrv.server.core import redirect_state
from authsrv.server.core.db.models import PendingRequest, Service
from authsrv.server.core.records import attempts, events
from authsrv.server.oauth.authorize import connecting, consent, consent_question
from authsrv.server.web import failures
from authsrv.server.web.pages import render
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()
PENDING_REQUEST = "request"
"""The member by which a stored OAuth `state` is known to belong to a consent."""


@dataclass(frozen=True)
class _Decided:
    url: str | None
    is_device: bool
    is_allowed: bool


def consent_page(
    visitor: Visitor,
    question: consent_question.Question,
    then: str | None,
    problem: str | None = None,
    answer: consent.Answer | None = None,
) -> Response:
    """With a `problem`, the page keeps what the user chose in `answer`."""
    return visitor.page(
        "consent.html",
        400 if problem else 200,
        question=question,
        user=question.user,
        then=then,
        problem=problem,
        kept=answer.ticked if answer else (),
        kept_organization=answer.organization_id if answer else None,
    )


@router.post("/consent")
async def submit_consent(visitor: AnyVisitor) -> Response:
    attempts.about(stage="consent")
    # `consent.decide` keeps the first answer itself, and knows not to hand out a code that has been redeemed.
    form = await visitor.form(once=False)
    decision = form.get("decision")
    if decision not in ("allow", "deny"):
        raise malformed("Choose Allow or Deny.")
    answer = consent.Answer(
        decision == "allow", form.all("scope"), bool(form.get("read_only")), form.get("organization")
    )
    try:
        return await _act_on(visitor, form.require("request"), answer)
    except consent.UnusableAnswerError as error:
        question = error.question
        if question.read_only is not None:
            question = replace(question, read_only=answer.read_only)
        return consent_page(visitor, question, form.get("then"), error.problem, answer)


def _require_pending(db: Session, visitor: Visitor, request_id: str) -> PendingRequest:
    user_id = visitor.user.id if visitor.user else ""
    return consent.require_pending(db, request_id, user_id, secret.digest(visitor.browser))


async def _act_on(visitor: Visitor, request_id: str, answer: consent.Answer) -> Response:
    def decide(db: Session) -> connecting.Detour | _Decided:
        pending = _require_pending(db, visitor, request_id)
        if detour := consent.detour_before(db, pending, answer):
            return detour
        url = consent.decide(db, visitor.instance, pending, answer)
        return _Decided(url, is_device=not pending.redirect_uri, is_allowed=pending.decision == "allow")

    step = await visitor.instance.database.write(decide)
    if isinstance(step, connecting.Detour):
        return await _go_to_service(visitor, request_id, answer, step)
    if step.url:
        return render.redirect(step.url)
    return visitor.page("connected.html", device=step.is_device, allowed=step.is_allowed)


async def _go_to_service(
    visitor: Visitor, request_id: str, answer: consent.Answer, detour: connecting.Detour
) -> Response:
    instance = visitor.instance
    attempts.about(stage="connection")
    try:
        service = await upkeep.prepare_to_connect(instance, detour.service)
    except Refusal as refusal:
        return _not_connected_page(visitor, request_id, answer, detour.service, refusal)
    payload = {PENDING_REQUEST: request_id, "answer": json.dumps(asdict(answer)), "scope": " ".join(detour.scopes)}
    network = visitor.device.source.network
    ticket = await instance.database.write(
        redirect_state.create, instance.keys, visitor.browser, network, service.id, payload
    )
    return render.redirect(await oauth.authorization_url(instance, service, ticket, detour.scopes))


async def come_back(visitor: Visitor, service: Service, stored: dict[str, str], callback: Params) -> Response:
    """Go on from a service's callback, whose `state` has been consumed and held `stored`."""
    instance = visitor.instance
    request_id = stored[PENDING_REQUEST]
    answer = consent.Answer(**json.loads(stored["answer"]))
    await instance.database.write(_require_pending, visitor, request_id)
    ticket = redirect_state.RequestSecrets.of(instance.keys, callback.require("state"))
    try:
        credential = await oauth.redeem(instance, service, ticket, callback)
    except Refusal as refusal:
        return _not_connected_page(visitor, request_id, answer, service, refusal)

    def store(db: Session) -> None:
        pending = _require_pending(db, visitor, request_id)
        if pending.decision is None:  # Otherwise the user has answered in another tab meanwhile.
            organization = consent.check_allow(db, pending, answer)
            connecting.store(db, instance.keys, pending, organization, service, credential, stored["scope"].split())

    await instance.database.write(store)
    return await _act_on(visitor, request_id, answer)


def _not_connected_page(
    visitor: Visitor, request_id: str, answer: consent.Answer, service: Service, refusal: Refusal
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
