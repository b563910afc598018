"""The start of the device flow (RFC 8628 §3.1 to §3.3). `grant_types.device_code` answers the device's polls."""

import re
import secrets
import unicodedata

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import grant_types
from authsrv.server.access import facts, grant_kinds
from authsrv.server.access.facts import ClientFacts
from authsrv.server.accounts import throttle
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, PushedRequest, Resource
from authsrv.server.core.instance import Instance
from authsrv.server.oauth.authorize import authorization, pushed_requests
from authsrv.server.oauth.client_request import ClientRequest, Reply
from authsrv.server.resources import portal

LIFETIME = 600
POLL_INTERVAL = 5
_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"  # §6.1: no vowels, so that no code spells a word.


async def serve(request: ClientRequest) -> Reply:
    await pushed_requests.freshen_static_keys(request)
    return await request.instance.database.write(_start, request)


def _start(db: Session, request: ClientRequest) -> Reply:
    instance = request.instance
    client = pushed_requests.authenticate_if_possible(db, request)
    # A device sends no state, and the timeline tells attempts apart by it.
    params = pushed_requests.params_to_store(request, {"state": secret.new_id()})
    authorization.note_request(params)

    # Entitlement is judged when the user comes. Asking this much now tells the device at once.
    if client:
        client_facts = facts.read_all(db, Client, Client.id == client.id)[client.id]
    else:  # Its document has not been fetched, so assume for now that it declares this flow.
        client_facts = ClientFacts(params.require("client_id"), "document", grant_types=(grant_types.DEVICE,))
    resource = authorization.resource_or_none(db, params)

    def check_device_flow(judged: Resource | None) -> None:
        grant_kinds.require_device_flow(client_facts, rulebook.load(db).decide(client_facts.subject, judged))

    portal.check_at_any_member(db, resource, check_device_flow)

    device_code = secret.new()
    stored = False
    while not stored:
        letters = "".join(secrets.choice(_LETTERS) for _ in range(8))
        stored = pushed_requests.store(
            db, request, device_code, params, LIFETIME, instance.keys.mac("user code", letters)
        )
    user_code = f"{letters[:4]}-{letters[4:]}"
    page = f"{instance.settings.issuer}/device"
    page_with_code = f"{page}?user_code={user_code}"
    if resource and resource.sign_in:  # Its users cannot use our sign-in page.
        page += f"?app={resource.sign_in}"
        page_with_code += f"&app={resource.sign_in}"
    return {
        "device_code": device_code,
        "expires_in": LIFETIME,
        "interval": POLL_INTERVAL,
        "user_code": user_code,
        "verification_uri": page,
        "verification_uri_complete": page_with_code,
    }


def find_by_user_code(db: Session, instance: Instance, user_id: str, network: str, typed: str) -> PushedRequest:
    """Guesses are throttled. A right code does not clear earlier wrong ones, since anyone can make a right code."""
    keys = instance.keys
    counters = (
        throttle.Counter(keys.mac("throttle device address", network), 100, longest_wait=60, forgiven_per_hour=30),
        throttle.Counter(keys.mac("throttle device user", user_id), 10, longest_wait=900, forgiven_per_hour=5),
    )
    throttle.count(db, "code", *counters)
    letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", typed[:100])).upper()
    found = db.scalar(select(PushedRequest).where(PushedRequest.user_code_mac == keys.mac("user code", letters)))
    if found is None or not pushed_requests.is_open(found):
        raise Refusal(
            "access_denied",
            "That code is wrong, has expired or has been used.",
            reason="wrong device code",
            remedy="The user must start again on the device.",
            commit=True,
        )
    throttle.refund(db, *counters)
    return found
