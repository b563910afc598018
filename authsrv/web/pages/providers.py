"""The trip to an identity provider and back: to sign in, to link an account, or for an admin to test it."""

import json

from fastapi import APIRouter
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv import clock
from authsrv.accounts import sessions, sign_in_methods
from authsrv.accounts.sign_in_methods import signed_out
from authsrv.core import redirect_state
from authsrv.core.db.models import Provider
from authsrv.core.records import attempts
from authsrv.federation import identities, profile, providers
from authsrv.federation.profile import Profile
from authsrv.protocol import jwt
from authsrv.protocol.errors import Refusal
from authsrv.web import requests
from authsrv.web.pages import render
from authsrv.web.pages.factors import may_change_credentials
from authsrv.web.pages.sign_in import resume_attempt
from authsrv.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()


async def set_out(visitor: Visitor, name: str, errand: dict[str, str], hint: str = "") -> Response:
    instance, network = visitor.instance, visitor.device.source.network
    provider = await instance.database.read(providers.named, name)
    errand = errand | {"left_at": str(clock.now())}
    ticket = await instance.database.write(
        redirect_state.begin, instance.keys, visitor.browser, network, provider.id, errand
    )
    again = "again" in errand
    return render.redirect(await providers.authorization_url(instance, provider, ticket, again=again, hint=hint[:254]))


@router.post("/sign-in/provider")
async def sign_in(visitor: AnyVisitor) -> Response:
    form = await visitor.form(signed_in=False)
    errand = {"to": "sign in", "then": visitor.unseal(form.get("then"))} | (
        {"again": "yes"} if form.get("again") else {}
    )
    connecting = resume_attempt(errand["then"], "identity provider")
    response = await set_out(visitor, form.require("provider"), errand, form.get("hint") or "")
    if connecting:
        attempts.passed("identity provider", f"sent to {form.require('provider')}")
    return response


@router.post("/account/link")
async def link(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    then = visitor.unseal(form.get("then"), otherwise="/account?done=linked")
    session = await may_change_credentials(visitor, then)
    attempts.about(stage="identity provider", user=session.user.name)
    return await set_out(visitor, form.require("provider"), {"to": "link", "then": then, "session": session.id})


@router.get("/providers/{name}/callback")
async def come_back(visitor: AnyVisitor, name: str) -> Response:
    instance, returned = visitor.instance, requests.query(visitor.request)
    attempts.about(stage="identity provider")
    provider = await instance.database.read(providers.named, name)
    state = returned.get("state") or ""
    errand = await instance.database.write(redirect_state.end, state, visitor.browser, provider.id)
    connecting, session = resume_attempt(errand["then"], "identity provider"), visitor.any_session
    if errand["to"] != "sign in" and (session is None or session.id != errand["session"]):
        raise signed_out()
    person = await providers.identify(instance, provider, redirect_state.Ticket.of(instance.keys, state), returned)
    if errand["to"] == "test":
        return await _show_test(visitor, provider, person)
    if "again" in errand and person.signed_in_at < float(errand["left_at"]) - 2 * jwt.LEEWAY:
        raise profile.site(provider).wrong("it was asked for a fresh sign-in, and reported an old one")

    def enter(db: Session) -> str:
        current = providers.named(db, provider.name)
        how = identities.how(current, person)
        if errand["to"] == "link" and session:
            user = identities.link(db, current, person, sign_in_methods.recheck(db, session)).user
            how = how if how.is_strong or not session.methods else session.sign_in
        else:
            user = identities.admit(db, current, person).user
        try:
            return sessions.start(db, user, visitor.device, how)
        except Refusal as refusal:
            refusal.commit = (
                True  # The provider's word stands, or two that each want confirming would block each other.
            )
            raise

    cookie = await instance.database.write(enter)
    if connecting:
        attempts.passed("sign-in", f"by {provider.label}, from {visitor.device.source.address}")
    return visitor.enter(cookie, errand["then"])


async def _show_test(visitor: Visitor, provider: Provider, person: Profile) -> Response:
    def known_as(db: Session) -> str | None:
        identity = identities.find(db, provider, person.subject)
        return identity.user.name if identity else None

    return visitor.page(
        "admin/provider-test.html",
        section="providers",
        done="",
        may_change=visitor.signed_in.role == "admin",
        provider=provider,
        person=person,
        standing=profile.judge(provider, person.domains, person.groups),
        known_as=await visitor.instance.database.read(known_as),
        claims=json.dumps(person.claims, indent=2, sort_keys=True),
    )
