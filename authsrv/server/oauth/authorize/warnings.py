"""What a user should know about a client before they allow it."""

from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import text, urls
from authsrv.protocol.oauth import lookalikes, redirects
from authsrv.protocol.oauth.policy import PolicyDecision
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Client, Resource

NEW_FOR = 7 * 86400
# The search for an imitation is linear, and runs for every consent page.
MAX_COMPARED = 200

TrustLabel = Literal["trusted", "approved", "unknown"]
"""From the most trust to the least."""


def trust_label(decision: PolicyDecision) -> TrustLabel:
    if decision.rule and decision.rule.approved:
        return "approved"
    return "trusted" if decision.verdict == "trust" else "unknown"


def for_consent_page(
    db: Session, client: Client, resource: Resource, redirect: redirects.Redirect | None, trusted: bool
) -> list[str]:
    """The warnings for the consent page, with the gravest first. `redirect` is None for a device."""
    host = urls.parse(client.id).host if client.kind == "document" else None
    found = []
    if not trusted and (imitated := _imitated(db, client, resource, host, redirect)):
        found.append(f"It resembles {imitated}, which your admin trusts, but nothing shows that it is that app.")
    if redirect is None:
        found.insert(
            0,
            "Allow this only if the code came from a device in front of you. "
            "If someone sent you the code or a link, choose Deny: they would get your access.",
        )
    elif redirect.kind == "loopback":
        found.append(
            "Any program on this device could ask under this name. Allow it only if you just started connecting."
        )
    elif redirect.kind == "app":
        found.append(f"Any program on this device could claim {redirect.place} links, and so receive your approval.")
    elif host and redirect.place != host:
        found.append(f"Your approval goes to {redirect.place}, which is not {host}.")
    age = clock.now() - client.created_at
    if not trusted and age < NEW_FOR:
        when = "just now" if age < 60 else f"{text.describe_duration(age)} ago"
        found.append(f"This server first saw the app {when}.")
    return found


def _imitated(
    db: Session, client: Client, resource: Resource, host: str | None, redirect: redirects.Redirect | None
) -> str | None:
    """The trusted host or client that this one seems to imitate, if any."""
    book = rulebook.load(db)
    client_host = host or (redirect.place if redirect and redirect.kind == "web" else None)

    def is_elsewhere(trusted_host: str) -> bool:
        return client_host is None or lookalikes.registrable_domain(client_host) != lookalikes.registrable_domain(
            trusted_host
        )

    for trusted_host in filter(is_elsewhere, book.trusted_hosts[:MAX_COMPARED]):
        by_host = client_host and lookalikes.host_imitates(client_host, trusted_host)
        if by_host or lookalikes.name_imitates(client.name, lookalikes.brand(trusted_host)):
            return trusted_host
    known = select(Client).where(Client.kind != "registered", Client.expires_at.is_(None), Client.id != client.id)
    for other in db.scalars(known.order_by(Client.created_at).limit(MAX_COMPARED)):
        related = other.kind == "document" and not is_elsewhere(urls.parse(other.id).host)
        trusted = not related and book.decide(rulebook.subject(other), resource).verdict == "trust"
        if trusted and lookalikes.name_imitates(client.name, other.name):
            return f"“{other.name}”"
    return None
