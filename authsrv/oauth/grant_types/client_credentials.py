"""The client credentials grant (RFC 6749 §4.4): a machine acts as itself, within what an admin gave it."""

from contextlib import suppress

from sqlalchemy.orm import Session

from authsrv import resources
from authsrv.access import entitlement
from authsrv.clients import credentials, metadata, rulebook
from authsrv.core.db.models import Client
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types import shared_grant
from authsrv.oauth.grant_types.redemption import Redemption, narrow
from authsrv.oauth.token import grant_rows
from authsrv.protocol import grant_types
from authsrv.protocol.errors import Refusal
from authsrv.protocol.grant_types import Kind


def read_ahead(db: Session, call: Call) -> None:
    """The grant brings its client along, and so saves reading that. `find` says what is wrong with a bad request."""
    with suppress(Refusal):
        if resource_key := resources.requested_key(call.params.all("resource")):
            client_id = call.credentials.unverified_client_id
            grant_rows.read_standing(db, shared_grant.key_for(Kind.MACHINE, client_id, resource_key))


def is_given_by_rule(db: Session, client_id: str) -> bool:
    return any(grant_types.MACHINE in rule.grants for rule in rulebook.load(db).rules.get(client_id, ()))


def find(db: Session, call: Call, client: Client) -> Redemption:
    if not (grant_types.MACHINE in client.grant_types if client.kind == "static" else is_given_by_rule(db, client.id)):
        raise entitlement.not_given(
            grant_types.MACHINE, "Give it to a static client with --grant, or to a document by an exact rule."
        )
    if call.credentials.method == metadata.NONE:
        remedy = "The client's document must have a key, and the client must use it."
        raise credentials.unauthenticated(
            "This grant needs a secret or a key.", reason="wrong authentication method", remedy=remedy
        )
    grant = shared_grant.for_machine(db, call, client, Kind.MACHINE)
    # A machine has no user to limit it, so it gets nothing that an admin has not named.
    if client.kind == "static":
        held = grant.client.only_scopes or []
    else:
        decision = rulebook.load(db).decide(rulebook.subject(client), grant.resource)
        held = [name for rule in decision.binding for name in rule.scopes]
    wanted = narrow(grant.resource, list(dict.fromkeys(held)), call.params.get("scope"))
    return shared_grant.claim(db, grant, wanted, denied_as="unauthorized_client")
