"""Serving a client's call: one transaction, and a fetch before it when the client's document or keys are stale."""

from dataclasses import replace

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import entitlement
from authsrv.clients import documents, lookup, rulebook
from authsrv.core.db.models import Client
from authsrv.oauth import fetching
from authsrv.oauth.adapter import Reply
from authsrv.oauth.authorize import authorization
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import client_credentials, device_code, id_jag
from authsrv.oauth.grant_types.registry import GRANT_TYPES
from authsrv.oauth.token import token_endpoint, token_lookup, token_status, tokens
from authsrv.oauth.token.tokens import Permit
from authsrv.protocol import grant_types
from authsrv.protocol.errors import Refusal


async def serve(call: Call) -> Reply | Permit:
    database = call.instance.database
    # When refused, these two have written nothing that must be undone, so they can share a commit.
    write = (
        database.write_together if _grant_type(call) in (grant_types.REFRESH, grant_types.MACHINE) else database.write
    )
    reply = await write(_respond_if_fresh, call)
    if isinstance(reply, Client):
        await _freshen(call, reply)
        return await database.write(_respond, call)
    return reply


def _grant_type(call: Call) -> str | None:
    return call.params.get("grant_type") if call.endpoint == "token" else None


def _respond(db: Session, call: Call) -> Reply | Permit:
    return token_endpoint.respond(db, call) if call.endpoint == "token" else token_status.respond(db, call)


def _respond_if_fresh(db: Session, call: Call) -> Reply | Permit | Client:
    """The reply, or else the client whose copy must be fetched first."""
    if _grant_type(call) == grant_types.REFRESH:
        # This brings the client along, and so saves reading it.
        tokens.read_refresh_token(db, call.instance, call.params.get("refresh_token") or "", lock=True)
    elif _grant_type(call) == grant_types.MACHINE:
        client_credentials.read_ahead(db, call)
    elif _grant_type(call) == grant_types.DEVICE:
        device_code.require_approved(db, call)
    client_id = call.credentials.unverified_client_id
    client = lookup.find(db, client_id)
    if client is None:
        if lookup.is_document_id(client_id) and _is_named_by_an_admin(db, call):
            lookup.check_document_id(db, call.instance.settings.issuer, client_id)
            return _unless_denied(
                db, call, Client(id=client_id, kind="document", fetched_at=0, keys_fetched_at=0, keys=[])
            )
        return _respond(db, call)
    keys_are_due = fetching.keys_are_due(client, call.credentials.assertion)
    # A stranger never chooses what we fetch: the call must bring a live code or token of this client.
    if call.endpoint == "token":
        if call.params.get("grant_type") in GRANT_TYPES and (keys_are_due or documents.is_stale(client)):
            # Its refusal stands: without fresh keys, authenticating could only give a misleading 401.
            if _is_named_by_an_admin(db, call):
                return _unless_denied(db, call, client)
            token_endpoint.examine(db, call, client)
            return client
    elif keys_are_due or (call.credentials.assertion and documents.is_stale(client)):
        token = token_lookup.find(db, call.instance, call.params.require("token"))
        if token and token.active and token.grant.client_id == client.id:
            return client
    return _respond(db, call)


def _unless_denied(db: Session, call: Call, client: Client) -> Client:
    """Policy comes before any fetch."""
    try:
        entitlement.check_enabled(client)
        resource = authorization.resource_if_known(db, call.params)
        decision = rulebook.load(db).decide(rulebook.subject(client), resource)
        if resource or decision.rule:  # Else the default may be that of a resource that the ID-JAG names.
            entitlement.check_policy(decision, None, resource)
    except Refusal as refusal:
        machine = _grant_type(call) == grant_types.MACHINE
        raise replace(refusal, error="unauthorized_client" if machine else refusal.error, status=400) from None
    return client


def _is_named_by_an_admin(db: Session, call: Call) -> bool:
    if _grant_type(call) == grant_types.MACHINE:
        return client_credentials.is_given_by_rule(db, call.credentials.unverified_client_id)
    return isinstance(call.assertion, id_jag.Vouched)


async def _freshen(call: Call, client: Client) -> None:
    try:
        await fetching.freshen_document(call.instance, client.id)
    except Refusal as refusal:
        _go_on_or_refuse(refusal, client.fetched_at)
    try:
        await fetching.freshen_keys(call.instance, client.id, call.credentials.assertion)
    except Refusal as refusal:
        assertion = call.credentials.assertion
        has_its_key = assertion and assertion.kid in [None, *(key.get("kid") for key in client.keys)]
        _go_on_or_refuse(refusal, client.keys_fetched_at if has_its_key else 0)


def _go_on_or_refuse(refusal: Refusal, last_good_at: float) -> None:
    """An outage at the client's host must not sign its users out, as a 401 would."""
    if not isinstance(refusal, documents.TransientRefusal):
        raise replace(refusal, status=401)
    if last_good_at + documents.LAST_GOOD_COPY_LASTS <= clock.now():
        raise replace(refusal, error="temporarily_unavailable", status=503, retry_after=30)
