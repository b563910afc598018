"""Where a user connects a service, and the way back from it."""

from typing import Any

from fastapi import APIRouter
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.accounts import sign_in_methods
from authsrv.clients import lookup
from authsrv.connections import links, oauth, vault
from authsrv.connections.vault import Credential
from authsrv.core import redirect_state
from authsrv.core.db.models import Service
from authsrv.core.records import attempts
from authsrv.protocol.errors import InputError
from authsrv.selfservice import connections
from authsrv.web import failures, requests
from authsrv.web.pages import render
from authsrv.web.pages.sign_in import ask_to_sign_in
from authsrv.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()


def _question(db: Session, visitor: Visitor, link_id: str) -> dict[str, Any]:
    link = links.require(db, link_id, visitor.signed_in)
    held = next((one for one in vault.of(db, link.user) if one.service_id == link.service_id), None)
    has_it = vault.covers(held, link.scopes)
    return {
        "link": link,
        "app": link.client and lookup.label(link.client),
        "has_it": has_it,
        "scopes": held.scopes if held and has_it else links.scopes_to_ask(link, held),
        "shared_with": [url for url in connections.users_of(db, held) if url != link.resource.url] if held else [],
    }


@router.get("/connect/{link_id}")
async def ask(visitor: AnyVisitor, link_id: str) -> Response:
    if visitor.user is None:
        return await ask_to_sign_in(visitor, f"/connect/{''.join(filter(str.isalnum, link_id[:40]))}")
    question = await visitor.instance.database.read(_question, visitor, link_id)
    return visitor.page("connect_service.html", problem=None, **question)


@router.post("/connect/{link_id}")
async def answer(visitor: AnyVisitor, link_id: str) -> Response:
    form, instance = await visitor.form(), visitor.instance
    question = await instance.database.read(_question, visitor, link_id)
    service: Service = question["link"].service
    if form.get("decision") == "deny":
        link = await instance.database.write(links.spend, link_id, visitor.signed_in)
        return visitor.page("service_connected.html", link=link, connected=False)
    if question["has_it"]:
        return await _complete(visitor, link_id, None)
    if service.api_key:
        try:
            return await _complete(visitor, link_id, _api_key(form.get("api_key") or ""))
        except InputError as error:
            return visitor.page("connect_service.html", 400, problem=failures.sentence(error), **question)
    leaving = (visitor.signed_in, visitor.browser, visitor.device.source.network, question["scopes"])
    ticket = await instance.database.write(links.set_out, instance.keys, link_id, *leaving)
    return render.redirect(await oauth.authorization_url(instance, service, ticket, question["scopes"]))


def _api_key(pasted: str) -> Credential:
    key = pasted.replace("\u200b", "").replace("\ufeff", "").strip()
    if not key or len(key) > 8192 or not key.isascii() or not key.isprintable():
        raise InputError("an API key is one line of plain ASCII, of at most 8,192 characters. Copy it again")
    return Credential(key)


@router.get("/services/{name}/callback")
async def come_back(visitor: AnyVisitor, name: str) -> Response:
    instance, returned = visitor.instance, requests.query(visitor.request)
    state = returned.get("state") or ""
    attempts.about(stage="connection")

    def arrive(db: Session) -> tuple[dict[str, str], Service]:
        errand = redirect_state.end(
            db, state, visitor.browser, db.scalar(select(Service.id).where(Service.name == name)) or ""
        )
        return errand, links.require(db, errand["link"], visitor.signed_in).service

    errand, service = await instance.database.write(arrive)
    credential = await oauth.redeem(instance, service, redirect_state.Ticket.of(instance.keys, state), returned)
    return await _complete(visitor, errand["link"], credential, *errand["scope"].split())


async def _complete(visitor: Visitor, link_id: str, credential: Credential | None, *scopes: str) -> Response:
    def complete(db: Session) -> Any:
        if visitor.session is None:
            raise sign_in_methods.signed_out()
        return links.complete(
            db, visitor.instance.keys, link_id, sign_in_methods.recheck(db, visitor.session), credential, scopes
        )

    return visitor.page("service_connected.html", link=await visitor.instance.database.write(complete), connected=True)


@router.post("/account/connections")
async def begin(visitor: AnyVisitor) -> Response:
    form, write = await visitor.form(), visitor.instance.database.write
    link_id = await write(connections.begin, visitor.signed_in, form.require("service"), form.require("resource"))
    return render.go_to(visitor.request, f"/connect/{link_id}")


@router.post("/account/connections/remove")
async def remove(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    revoked = await connections.remove(visitor.instance, visitor.signed_in, form.require("id"))
    return render.go_to(visitor.request, f"/account?done={'disconnected' if revoked else 'forgotten'}")
