"""Requests that a client sends us ahead of its user: pushed ones (RFC 9126) and a device's (RFC 8628 §3.1)."""

import re
import secrets
import unicodedata

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.access import entitlement
from authsrv.accounts import throttle
from authsrv.clients import documents, lookup, metadata, rulebook
from authsrv.core.db.models import Client, PushedRequest
from authsrv.core.db.statements import insert_new, make_room
from authsrv.core.instance import Instance
from authsrv.oauth import dpop_proofs, fetching
from authsrv.oauth.adapter import Reply, Request, Server
from authsrv.oauth.authorize import authorization
from authsrv.oauth.call import Call
from authsrv.protocol import dpop, secret
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.params import Params
from authsrv.protocol.policy import Subject

URI_PREFIX = "urn:ietf:params:oauth:request_uri:"
LIFETIME, DEVICE_LIFETIME = 90, 600
MAX_SIZE, MAX_PER_NETWORK, MAX_PUSHES = 8192, 2000, 10_000
_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"  # RFC 8628 §6.1: no vowels, so no words.
_NOT_KEPT = ("client_secret", "client_assertion", "client_assertion_type")


async def serve(call: Call, *, device: bool) -> Reply:
    client = await call.instance.database.read(lookup.find, call.credentials.unverified_client_id)
    if client and client.kind == "static":  # An admin chose where its keys are.
        await fetching.freshen_keys(call.instance, client.id, call.credentials.assertion)
    return await call.instance.database.write(_start_device if device else _push, call)


def _authenticate(db: Session, call: Call) -> Client | None:
    """A stranger never chooses what we fetch. Where that stands in the way, the token endpoint is the only check."""
    client_id = call.credentials.unverified_client_id
    client = lookup.find(db, client_id)
    if lookup.is_document_id(client_id):
        lookup.check_document_id(db, call.instance.settings.issuer, client_id)
        if client is None or documents.is_stale(client):
            return None
    keyed = client is not None and client.kind != "static" and metadata.PRIVATE_KEY in client.auth_methods
    if client and keyed and fetching.keys_are_due(client, call.credentials.assertion):
        return client
    with Server().serving(db, call) as server:
        return server.authenticate_client(Request(call), metadata.AUTH_METHODS).row


def _kept(call: Call, **more: str) -> Params:
    values = {name: sent for name, sent in call.params.values.items() if name not in _NOT_KEPT}
    params = Params(
        values
        | {name: [value] for name, value in more.items()}
        | {"client_id": [call.credentials.unverified_client_id]}
    )
    if "request_uri" in values or len(params.encode()) > MAX_SIZE:
        raise malformed(f"The request may not hold a request_uri, or more than {MAX_SIZE // 1024} KiB.")
    return params


def _store(db: Session, call: Call, key: str, params: Params, lifetime: int, **more: str) -> bool:
    make_room(db, PushedRequest, call.source.network, MAX_PER_NETWORK, MAX_PUSHES)
    row = {"client_id": params.require("client_id"), "params": params.encode(), "network": call.source.network}
    return insert_new(db, PushedRequest, digest=secret.digest(key), expires_at=clock.now() + lifetime, **row, **more)


def _push(db: Session, call: Call) -> Reply:
    if not rulebook.load(db).options.pushed_requests:
        remedy = "Turn them on: `authsrv policy set pushed-requests on`."
        raise Refusal("invalid_request", "Pushed requests are off here.", reason="pushed requests off", remedy=remedy)
    client, proof = _authenticate(db, call), call.proof
    if proof:  # RFC 9449 §10.1
        if call.params.get("dpop_jkt") not in (None, proof.jkt):
            raise dpop.refused("its key is not the one that dpop_jkt names")
        dpop_proofs.spend(db, proof)
    params, uri = _kept(call, **({"dpop_jkt": proof.jkt} if proof else {})), secret.new(URI_PREFIX)
    authorization.note_request(_with_uri(params, uri))
    authorization.check_pushed(db, call.instance.settings.issuer, client, params)
    _store(db, call, uri, params, LIFETIME)
    return {"request_uri": uri, "expires_in": LIFETIME}


def _with_uri(params: Params, uri: str) -> Params:
    return Params(params.values | {"request_uri": [uri]})


def open_pushed(db: Session, sent: Params) -> tuple[PushedRequest, Params]:
    """It must be opened soon, and then lasts while the user signs in. It ends with their answer."""
    uri = sent.require("request_uri")
    push = db.get(PushedRequest, secret.digest(uri))
    if (
        push is None
        or push.user_code_mac
        or push.client_id != sent.get("client_id")
        or push.decision
        or push.expires_at <= clock.now()
    ):
        raise Refusal(
            "invalid_request_uri",
            "This request has expired or has been answered. Connect again from the app.",
            reason="unknown pushed request",
            remedy=f"The client must open the browser within {LIFETIME} seconds of its push, and only once.",
        )
    if not push.opened:
        push.opened, push.expires_at = True, clock.now() + authorization.PENDING_LIFETIME
    return push, _with_uri(params_of(push), uri)


def params_of(push: PushedRequest) -> Params:
    return Params.parse(push.params.encode())


def _start_device(db: Session, call: Call) -> Reply:
    client, params = _authenticate(db, call), _kept(call, state=secret.new_id())
    authorization.note_request(params)
    subject = rulebook.subject(client) if client else Subject("document", params.require("client_id"))
    entitlement.check_device(rulebook.load(db).decide(subject, authorization.resource_or_none(db, params)), client)
    device_code, page = secret.new(), f"{call.instance.settings.issuer}/device"
    while True:
        letters = "".join(secrets.choice(_LETTERS) for _ in range(8))
        if _store(
            db, call, device_code, params, DEVICE_LIFETIME, user_code_mac=call.instance.keys.mac("user code", letters)
        ):
            break
    code = f"{letters[:4]}-{letters[4:]}"
    shown = {"user_code": code, "verification_uri": page, "verification_uri_complete": f"{page}?user_code={code}"}
    return {"device_code": device_code, "expires_in": DEVICE_LIFETIME, "interval": 5} | shown


def find_device(db: Session, instance: Instance, user_id: str, network: str, typed: str) -> PushedRequest:
    """A right code earns no forgiveness, since anyone can make one."""
    keys = instance.keys
    counters = (
        throttle.Counter(keys.mac("throttle device address", network), 100, longest_wait=60, forgiven_per_hour=30),
        throttle.Counter(keys.mac("throttle device user", user_id), 10, longest_wait=900, forgiven_per_hour=5),
    )
    throttle.count(db, "code", *counters)
    letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", typed[:100])).upper()
    push = db.scalar(select(PushedRequest).where(PushedRequest.user_code_mac == keys.mac("user code", letters)))
    if push is None or push.decision or push.expires_at <= clock.now():
        description, remedy = (
            "That code is wrong, has expired or has been used.",
            "The user must start again on the device.",
        )
        raise Refusal("access_denied", description, reason="wrong device code", remedy=remedy, commit=True)
    throttle.refund(db, *counters)
    return push
