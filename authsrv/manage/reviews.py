"""Answering the review queue."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from authsrv import resources
from authsrv.clients import reviews, rulebook
from authsrv.core.records import events
from authsrv.manage import policy
from authsrv.manage.effects import Effect, changing_policy
from authsrv.protocol import patterns
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.policy import Rule


def _require(db: Session, client_id: str) -> reviews.Review:
    found = reviews.pending(db, client_id.strip()) if client_id.strip() else []
    if not found:
        raise NotFoundError(f"no review is pending for {client_id.strip()!r}; `authsrv review list` shows the queue")
    return found[0]


def _common(limits: Sequence[Sequence[str]], what: str) -> list[str]:
    given = [set(limit) for limit in limits if limit]
    if given and not set.intersection(*given):
        raise InputError(f"the rules that match this client have no {what} in common; add an exact rule yourself")
    return sorted(set.intersection(*given)) if given else []


def approve(
    db: Session, actor: str, client_id: str, *, trust: bool = False, resource_url: str | None = None, seen: str = ""
) -> Effect:
    """An exact rule for each resource asked for, as narrow as the rule that sent the client to review."""
    review = _require(db, client_id)
    if seen and seen != review.version:
        raise InputError("the client, or what it asks for, has changed since you looked; look at the queue again")
    asked = [one for one in review.resources if not resource_url or one is resources.named(db, resource_url)]
    if not asked:
        raise NotFoundError("nobody has asked to use that resource with this client")
    with changing_policy(db, actor) as effect:
        if review.client.changed:
            # Earlier approvals were for the client as it was, and must not come back to life with this one.
            for rule in rulebook.load(db).rules.get(patterns.exactly(review.client.id), ()):
                if rule.approved and {one.key for one in asked}.isdisjoint(rule.resources):
                    policy.discard(db, actor, rule)
        book, review.client.changed = rulebook.load(db), False
        for resource in asked:
            decision = book.decide(rulebook.subject(review.client), resource)
            if decision.verdict == "deny":
                raise InputError(f"the client is denied: {decision.why}")
            if decision.verdict == "review" or (trust and decision.verdict == "allow"):
                rule = _approval(db, patterns.exactly(review.client.id), resource.url, decision.binding, trust)
                policy.store(db, actor, rule, book.rules.get(rule.pattern, ()))
        reviews.close(db, review.client.id, asked)
        events.audit(db, actor, "review.approve", review.client.id, resources=[one.url for one in asked])
    return effect


def _approval(db: Session, pattern: str, resource_url: str, matched: Sequence[Rule], trust: bool) -> Rule:
    wanted = policy.NewRule(
        pattern,
        "trust" if trust else "allow",
        [resource_url],
        scopes=_common([rule.scopes for rule in matched], "scope"),
        groups=_common([rule.groups for rule in matched], "group"),
        approved=True,
    )
    return policy.check(db, wanted)


def reject(db: Session, actor: str, client_id: str, note: str = "") -> Effect:
    review = _require(db, client_id)
    reviews.close(db, review.client.id, review.resources)
    events.audit(db, actor, "review.reject", review.client.id)
    return policy.add(
        db, actor, policy.NewRule(patterns.exactly(review.client.id), "deny", note=note or "Rejected in review")
    )[1]
