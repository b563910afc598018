"""The page where a user connects a service, and what the service itself comes to: our callback and document."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from fastapi import APIRouter
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response

from authsrv.protocol.errors import InputError, NotFoundError, Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server.accounts import sign_in_methods
from authsrv.server.clients import lookup
from authsrv.server.connections import links, oauth, registration, upkeep, vault
from authsrv.server.connections.vault import Credential
from authsrv.server.core import redirect_state
from authsrv.server.core.db.models import ConnectionLink, Service
from authsrv.server.core.records import attempts
from authsrv.server.selfservice import connections
from authsrv.server.web import failures, requests
from authsrv.server.web.endpoints.base import reply
from authsrv.server.web.pages import consent, next_page, own_login, render
from authsrv.server.web.pages.visitor import AnyVisitor, Visitor

router = APIRouter()
_REFUSAL = "refusal"


def _page_values(db: Session, visitor: Visitor, link_id: str) -> dict[str, Any]:
    """Check the link, and return the values that connect_service.html shows."""
    link = links.require(db, link_id, visitor.signed_in)
    held = {(connection.service_id, connection.organization_id): connection for connection in vault.of(db, link.user)}
    existing = held.get((link.service_id, link.organization_id))
    already_connected = vault.covers(existing, link.scopes)
    approved_resources = connections.users_of(db, existing) if existing else []
    return {
        "link": link,
        "app": link.client and lookup.label(link.client),
        "has_it": already_connected,
        "scopes": existing.scopes
        if existing and already_connected
        else links.scopes_to_request(link.service, existing, link.scopes),
        "shared_with": [resource.label for resource in approved_resources if resource.id != link.resource_id],
    }


@router.get("/connect/{link_id}")
async def show_link(visitor: AnyVisitor, link_id: str) -> Response:
    link_id = requests.id_in_link(link_id)
    visitor.offer_to_switch_account(f"/connect/{link_id}")
    if visitor.user is None:
        app = await visitor.instance.database.read(links.app_of_owner, link_id)
        return await own_login.ask_to_sign_in_at(visitor, app, f"/connect/{link_id}")
    values = await visitor.instance.database.read(_page_values, visitor, link_id)
    return visitor.page("connect_service.html", problem=None, **values)


@router.post("/connect/{link_id}")
async def decide(visitor: AnyVisitor, link_id: str) -> Response:
    """Act on the user's answer: deny, reuse their connection, store an API key, or send them to the service."""
    instance = visitor.instance
    form = await visitor.form()
    visitor.offer_to_switch_account(f"/connect/{requests.id_in_link(link_id)}")
    values = await instance.database.read(_page_values, visitor, link_id)
    service: Service = values["link"].service
    if form.get("decision") == "deny":
        link = await instance.database.write(links.consume, link_id, visitor.signed_in)
        return visitor.page("service_connected.html", link=link, connected=False)
    if values["has_it"]:
        return await _complete(visitor, link_id, credential=None)
    if service.api_key:
        try:
            return await _complete(visitor, link_id, _parse_api_key(form.get("api_key") or ""))
        except InputError as error:
            return visitor.page("connect_service.html", 400, problem=failures.sentence(error), **values)
    render.offer_on_error(visitor.request, "Try connecting again", f"/connect/{values['link'].id}")
    service = await upkeep.prepare_to_connect(instance, service)
    ticket = await instance.database.write(
        links.begin_authorization,
        instance.keys,
        link_id,
        visitor.signed_in,
        visitor.browser,
        visitor.device.source.network,
        values["scopes"],
    )
    return render.redirect(await oauth.authorization_url(instance, service, ticket, values["scopes"]))


def _parse_api_key(pasted: str) -> Credential:
    # Copying from a web page or a file can add a zero-width space or a byte-order mark.
    key = pasted.replace("\u200b", "").replace("\ufeff", "").strip()
    if not key or len(key) > 8192 or not key.isascii() or not key.isprintable():
        raise InputError("an API key is one line of plain ASCII, of at most 8,192 characters. Copy it again")
    return Credential(key)


@router.get("/services/{name}/client.json")
async def client_document(request: Request, name: str) -> Response:
    """It needs no stored service, since an authorization server may fetch it while that is being added."""
    if not re.fullmatch("[a-z0-9_-]{1,30}", name):
        raise NotFoundError("there is no such service")
    document = registration.document(requests.instance(request).settings, name)
    return reply(document, headers={"cache-control": "public, max-age=3600"})


@router.get("/services/{name}/callback")
async def callback(visitor: AnyVisitor, name: str) -> Response:
    instance = visitor.instance
    params = requests.query(visitor.request)
    state = params.get("state") or ""
    attempts.about(stage="connection")

    def consume_state(db: Session) -> tuple[dict[str, str], Service]:
        service_id = db.scalar(select(Service.id).where(Service.name == name)) or ""
        stored = redirect_state.find_failure(db, state, visitor.browser, service_id)
        stored = stored or redirect_state.consume(db, state, visitor.browser, service_id)
        if next_page.PENDING_REQUEST not in stored:
            links.require(db, stored["link"], visitor.signed_in)
        return stored, db.get_one(Service, service_id)

    stored, service = await instance.database.write(consume_state)
    redeem = partial(_redeem, visitor, service, stored, params)
    if next_page.PENDING_REQUEST in stored:
        return await consent.come_back(visitor, service, stored, redeem)
    render.offer_on_error(visitor.request, "Try connecting again", f"/connect/{stored['link']}")
    credential = await redeem()
    return await _complete(visitor, stored["link"], credential, stored["scope"].split())


async def _redeem(visitor: Visitor, service: Service, stored: dict[str, str], callback: Params) -> Credential:
    """A refusal is kept, so that a reload of its page gets the same one, with its way to try again."""
    instance = visitor.instance
    if _REFUSAL in stored:
        raise Refusal(**json.loads(stored[_REFUSAL]))
    state = callback.require("state")
    try:
        return await oauth.redeem(instance, service, redirect_state.RequestSecrets.of(instance.keys, state), callback)
    except Refusal as refusal:
        failure = stored | {
            _REFUSAL: json.dumps({field.name: getattr(refusal, field.name) for field in fields(Refusal)})
        }
        network = visitor.device.source.network
        await instance.database.write(redirect_state.keep_failure, state, visitor.browser, network, service.id, failure)
        raise


async def _complete(
    visitor: Visitor, link_id: str, credential: Credential | None, scopes: Sequence[str] = ()
) -> Response:
    def complete(db: Session) -> tuple[ConnectionLink, list[str]]:
        if visitor.session is None:
            raise sign_in_methods.signed_out()
        user = sign_in_methods.recheck(db, visitor.session, for_app_users_too=True)
        link = links.complete(db, visitor.instance.keys, link_id, user, credential, scopes)
        connection = vault.find(db, user, link.service, link.organization_id)
        return link, [name for name in scopes if connection and name not in connection.scopes]

    link, not_granted = await visitor.instance.database.write(complete)
    return visitor.page("service_connected.html", link=link, connected=True, not_granted=not_granted)


@router.post("/account/connections")
async def begin(visitor: AnyVisitor) -> Response:
    """Start connecting a service from the account page, before any tool has asked for it."""
    form = await visitor.form()
    offer = (form.require("service"), form.require("resource"), form.get("organization") or "")
    link_id = await visitor.instance.database.write(connections.begin, visitor.signed_in, *offer)
    return render.go_to(visitor.request, f"/connect/{link_id}")


@router.post("/account/connections/remove")
async def remove(visitor: AnyVisitor) -> Response:
    form = await visitor.form()
    revoked = await connections.remove(visitor.instance, visitor.signed_in, form.require("id"))
    done = "disconnected" if revoked else "forgotten"
    return render.go_to(visitor.request, f"/account?done={done}")
