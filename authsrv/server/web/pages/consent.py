"""Taking the user's answer at consent, and their return from a service that they had to connect."""

import json
from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.errors import Refusal, malformed
from authsrv.server.connections.vault import Credential
from authsrv.server.core.db.models import Service
from authsrv.server.core.records import attempts
from authsrv.server.oauth.authorize import connecting, consent, dispatch
from authsrv.server.oauth.authorize.member_offers import Ticks
from authsrv.server.web import requests
from authsrv.server.web.pages import next_page
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()


@router.post("/consent")
async def submit_consent(visitor: AnyVisitor) -> Response:
    attempts.about(stage="consent")
    # `consent.decide` keeps the first answer itself, and knows not to hand out a code that has been redeemed.
    form = await visitor.form(limit=requests.MAX_LONG_FORM, once=False)
    decision = form.get("decision")
    if decision not in ("allow", "deny"):
        raise malformed("Choose Allow or Deny.")
    ticks = Ticks.of_form(form)
    answer = consent.ConsentAnswer(
        allow=decision == "allow",
        ticked=form.all("scope"),
        read_only=bool(form.get("read_only")),
        organization_id=form.get("organization"),
        servers=ticks.servers,
        server_scopes=ticks.scopes,
    )
    return await next_page.after_consent(visitor, form.require("request"), answer, form.get("then"))


async def come_back(
    visitor: Visitor, service: Service, stored: dict[str, str], redeem: Callable[[], Awaitable[Credential]]
) -> Response:
    """Go on from a service's callback, whose `state` has been consumed and held `stored`."""
    instance = visitor.instance
    request_id = stored[next_page.PENDING_REQUEST]
    answer = consent.ConsentAnswer(**json.loads(stored["answer"]))
    browser = next_page.browser_of(visitor)
    await instance.database.write(dispatch.require_pending, request_id, browser)
    try:
        credential = await redeem()
    except Refusal as refusal:
        return next_page.not_connected_page(visitor, request_id, answer, service, refusal)

    def store(db: Session) -> None:
        pending = dispatch.require_pending(db, request_id, browser)
        if pending.decision is None:  # Otherwise the user has answered in another tab meanwhile.
            organization = consent.check_allow(db, pending, answer)
            connecting.store(db, instance.keys, pending, organization, service, credential, stored["scope"].split())

    await instance.database.write(store)
    return await next_page.after_consent(visitor, request_id, answer, sealed_here=None)
