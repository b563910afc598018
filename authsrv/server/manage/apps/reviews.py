"""The review queue: clients that wait for an admin."""

from collections.abc import Sequence
from typing import Annotated

from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.oauth import patterns
from authsrv.protocol.oauth.policy import Rule
from authsrv.server import resources
from authsrv.server.clients import lookup, reviews, rulebook
from authsrv.server.manage.apps import policy
from authsrv.server.manage.apps.clients import ByClient
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, Flag, ask, target
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View, read_from
from authsrv.server.manage.base.operation import Operation


@dataclass(frozen=True, config=STRICT)
class ClientApproval(ByClient):
    trust: Annotated[bool, ask("Trust it", "Consent then says so, and is remembered.")] = False
    version: Annotated[
        str, target("Version of the request"), Flag(help="From `review list`: refuse if the request has changed since.")
    ] = ""
    resource: Annotated[str, target("For this resource only")] = ""


@dataclass(frozen=True, config=STRICT)
class Rejection(ByClient):
    note: Annotated[str, target("A note for the rule that denies it")] = ""


class ReviewView(View):
    client_id: str = read_from("client", "id")
    name: str = read_from("client", "name")
    kind: str = read_from("client", "kind")
    redirect_uris: list[str] = read_from("client", "redirect_uris")
    changed: bool = read_from("client", "changed")
    resources: list[str] = read_from("resource_urls")
    users: list[str]
    times: int
    version: str
    last_asked_at: Moment


def _search(db: Session, search: Search) -> Page[ReviewView]:
    return listing.page_in_memory(ReviewView, reviews.pending(db), search)


KIND = Kind("reviews", "Clients that wait for an admin.", Listing(ReviewView, _search, "No client is waiting."))


@KIND.action("approve", "Approve the client")
def approve(op: Operation, given: ClientApproval) -> Outcome:
    """Let a client use the resources that were asked for."""
    book = op.change.watch_rules()
    review = _require(op.db, given.client_id)
    client = review.client
    if given.version and given.version != review.version:
        raise InputError("the client, or what it asks for, has changed since you looked; look at the queue again")
    asked = review.resources
    if given.resource:
        chosen = resources.require_typed(op.db, given.resource)
        asked = [resource for resource in asked if resource is chosen]
    if not asked:
        raise NotFoundError("nobody has asked to use that resource with this client")

    pattern = patterns.exactly(client.id)
    if client.changed:
        # Earlier approvals were for the client as it was, and must not come back to life with this one.
        asked_keys = {resource.key for resource in asked}
        for rule in book.rules.get(pattern, ()):
            if rule.approved and asked_keys.isdisjoint(rule.resources):
                policy.discard(op, rule)
        client.changed = False
    for resource in asked:
        decision = book.decide(rulebook.subject(client), resource)
        if decision.verdict == "deny":
            raise InputError(f"the client is denied: {decision.why}")
        if decision.verdict == "review" or (given.trust and decision.verdict == "allow"):
            policy.store(op, _approving_rule(pattern, resource.url, decision.binding, given.trust))
    reviews.close(op.db, client.id, asked)
    op.audit("review.approve", client.id, resources=[resource.url for resource in asked])
    return Outcome(f"Approving {lookup.label(client)}")


@KIND.action("reject", "Reject the client")
def reject(op: Operation, given: Rejection) -> Outcome:
    """Deny a client, for every resource."""
    review = _require(op.db, given.client_id)
    reviews.close(op.db, review.client.id, review.resources)
    op.audit("review.reject", review.client.id)
    policy.add(op, policy.NewRule(patterns.exactly(review.client.id), "deny", note=given.note or "Rejected in review"))
    return Outcome(f"Denying {lookup.label(review.client)} for every resource")


def _require(db: Session, client_id: str) -> reviews.Review:
    found = reviews.pending(db, client_id.strip()) if client_id.strip() else []
    if not found:
        raise NotFoundError(f"no review is pending for {client_id.strip()!r}; `authsrv review list` shows the queue")
    return found[0]


def _approving_rule(pattern: str, resource_url: str, matched: Sequence[Rule], trust: bool) -> Rule:
    """An exact rule for one resource, with the limits of the rules that sent the client to review."""
    wanted = policy.NewRule(
        pattern,
        "trust" if trust else "allow",
        [resource_url],
        scopes=_common([rule.scopes for rule in matched], "scope"),
        groups=_common([rule.groups for rule in matched], "group"),
        approved=True,
    )
    return policy.check(wanted)


def _common(limits: Sequence[Sequence[str]], what: str) -> list[str]:
    """What all the limits allow. An empty list is no limit."""
    given = [set(limit) for limit in limits if limit]
    if given and not set.intersection(*given):
        raise InputError(f"the rules that match this client have no {what} in common; add an exact rule yourself")
    return sorted(set.intersection(*given)) if given else []
