"""Pushed authorization requests (RFC 9126): the client sends us its request itself, ahead of the user's browser.

A device's request (RFC 8628) also comes that way, so `device_authorization.py` shares the functions
that authenticate and store one.
"""

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal, malformed
from authsrv.protocol.oauth import dpop
from authsrv.protocol.oauth.params import Params
from authsrv.server.clients import documents, lookup, metadata, rulebook
from authsrv.server.core.db.models import Client, PushedRequest
from authsrv.server.core.db.statements import enforce_quotas, insert_new
from authsrv.server.oauth import client_auth, dpop_proofs, fetching
from authsrv.server.oauth.authorize import authorization
from authsrv.server.oauth.client_request import ClientRequest, Reply

URI_PREFIX = "urn:ietf:params:oauth:request_uri:"
LIFETIME = 90
MAX_BYTES = 8192
MAX_PER_NETWORK = 2000
MAX_STORED = 10_000
_NOT_STORED = ("client_secret", "client_assertion", "client_assertion_type")


async def serve(request: ClientRequest) -> Reply:
    await freshen_static_keys(request)
    return await request.instance.database.write(_push, request)


def _push(db: Session, request: ClientRequest) -> Reply:
    if not rulebook.load(db).options.pushed_requests:
        remedy = "Turn them on: `authsrv policy set pushed-requests on`."
        raise Refusal("invalid_request", "Pushed requests are off here.", reason="pushed requests off", remedy=remedy)
    client = authenticate_if_possible(db, request)
    added = {}
    if request.proof:  # RFC 9449 §10.1: the proof binds the code to its key.
        if request.params.get("dpop_jkt") not in (None, request.proof.jkt):
            raise dpop.refused("its key is not the one that dpop_jkt names")
        dpop_proofs.spend(db, request.proof)
        added["dpop_jkt"] = request.proof.jkt
    params = params_to_store(request, added)
    request_uri = secret.new(URI_PREFIX)
    authorization.note_request(_with_request_uri(params, request_uri))
    authorization.check_pushed(db, request.instance.settings.issuer, client, params)
    store(db, request, request_uri, params, LIFETIME)
    return {"request_uri": request_uri, "expires_in": LIFETIME}


def open_pushed(db: Session, sent: Params) -> tuple[PushedRequest, Params]:
    """Find the request that a browser refers to. Opening it extends its life until the user has had time to answer."""
    request_uri = sent.require("request_uri")
    pushed = db.get(PushedRequest, secret.digest(request_uri))
    if pushed is None or pushed.user_code_mac or pushed.client_id != sent.get("client_id") or not is_open(pushed):
        raise Refusal(
            "invalid_request_uri",
            "This request has expired or has been answered. Connect again from the app.",
            reason="unknown pushed request",
            remedy=f"The client must open the browser within {LIFETIME} seconds of its push, and only once.",
        )
    if not pushed.opened:
        pushed.opened = True
        pushed.expires_at = clock.now() + authorization.PENDING_LIFETIME
    return pushed, _with_request_uri(params_of(pushed), request_uri)


def _with_request_uri(params: Params, request_uri: str) -> Params:
    return Params(params.values | {"request_uri": [request_uri]})


def is_open(pushed: PushedRequest) -> bool:
    return pushed.decision is None and pushed.expires_at > clock.now()


def params_of(pushed: PushedRequest) -> Params:
    return Params.parse(pushed.params.encode())


async def freshen_static_keys(request: ClientRequest) -> None:
    """Only a static client's keys are fetched here, since an admin chose where they are."""
    offered = request.credentials
    client = await request.instance.database.read(client_auth.find, offered.unverified_client_id)
    if client and client.kind == "static":
        await fetching.freshen_keys(request.instance, client.id, offered.assertion)


def authenticate_if_possible(db: Session, request: ClientRequest) -> Client | None:
    """Authenticate the client, unless that needs a fetch. Returns None if we have no fresh copy of its document.

    A client whose keys would have to be fetched is returned unauthenticated.
    No user has signed in yet, and a stranger must never choose what we fetch. The token endpoint will authenticate it.
    """
    client_id = request.credentials.unverified_client_id
    client = client_auth.find(db, client_id)
    if lookup.is_document_id(client_id):
        lookup.check_document_id(db, request.instance.settings.issuer, client_id)
        if client is None or documents.is_stale(client):
            return None
    needs_keys_fetched = (
        client is not None
        and client.kind != "static"
        and metadata.PRIVATE_KEY in client.auth_methods
        and fetching.keys_are_stale(client, request.credentials.assertion)
    )
    if not needs_keys_fetched:
        client_auth.authenticate(db, request, client)
    return lookup.require(db, client_id)


def params_to_store(request: ClientRequest, added: dict[str, str]) -> Params:
    """The request's parameters, without the client's credentials."""
    values = {name: sent for name, sent in request.params.values.items() if name not in _NOT_STORED}
    values |= {name: [value] for name, value in added.items()}
    values["client_id"] = [request.credentials.unverified_client_id]
    params = Params(values)
    if "request_uri" in values or len(params.encode()) > MAX_BYTES:
        raise malformed(f"The request may not hold a request_uri, or more than {MAX_BYTES // 1024} KiB.")
    return params


def store(
    db: Session, request: ClientRequest, handle: str, params: Params, lifetime: int, user_code_mac: str | None = None
) -> bool:
    """Store it under its request_uri or device code. False if the user code is taken."""
    enforce_quotas(db, PushedRequest, request.source.network, MAX_PER_NETWORK, MAX_STORED)
    return insert_new(
        db,
        PushedRequest,
        digest=secret.digest(handle),
        client_id=params.require("client_id"),
        params=params.encode(),
        network=request.source.network,
        user_code_mac=user_code_mac,
        expires_at=clock.now() + lifetime,
    )
