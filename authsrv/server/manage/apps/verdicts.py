"""Explaining what the policy says of one client."""

import re
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth.policy import PolicyDecision, Subject, Verdict
from authsrv.server import resources
from authsrv.server.clients import lookup, rulebook
from authsrv.server.core.db.models import Client, Resource
from authsrv.server.manage.apps.policy import RuleView
from authsrv.server.manage.base.listing import View


class DecisionView(View):
    verdict: Verdict
    rule: RuleView | None
    why: str
    matched: list[RuleView]
    resource: str | None
    by_resource: dict[str, Verdict]


@dataclass(frozen=True)
class ClientExplanation:
    """A client's verdict for one resource, and for every resource if none was named."""

    decision: PolicyDecision
    resource: Resource | None
    by_resource: dict[str, PolicyDecision]

    def grouped(self) -> list[tuple[PolicyDecision, list[str]]]:
        """Each distinct decision, with the URLs of the resources that it holds for."""
        groups: dict[tuple[str, str], tuple[PolicyDecision, list[str]]] = {}
        for url, decision in self.by_resource.items():
            groups.setdefault((decision.verdict, decision.why), (decision, []))[1].append(url)
        return list(groups.values()) or [(self.decision, [])]

    def view(self) -> DecisionView:
        return DecisionView(
            verdict=self.decision.verdict,
            rule=self.decision.rule and RuleView.model_validate(self.decision.rule),
            why=self.decision.why,
            matched=[RuleView.model_validate(rule) for rule in self.decision.matched],
            resource=self.resource.url if self.resource else None,
            by_resource={url: decision.verdict for url, decision in self.by_resource.items()},
        )


def explain(db: Session, issuer: str, client_id: str, resource_url: str | None) -> ClientExplanation:
    """Decide on a client without fetching anything. With no resource named, the default or first one leads."""
    subject = _subject(db, issuer, client_id.strip())
    if resource_url:
        judged = [resources.require_typed(db, resource_url)]
    else:
        default_first = (Resource.is_default.desc(), Resource.is_gone, Resource.key)
        judged = list(db.scalars(select(Resource).where(resources.REGISTERED).order_by(*default_first)))
    book = rulebook.load(db)
    if not judged:
        return ClientExplanation(book.decide(subject, None), None, {})
    by_resource = {resource.url: book.decide(subject, resource) for resource in judged}
    return ClientExplanation(by_resource[judged[0].url], judged[0], by_resource)


def _subject(db: Session, issuer: str, client_id: str) -> Subject:
    if lookup.is_document_id(client_id) and db.get(Client, client_id) is None:
        client_id = re.sub("^https://", "https://", client_id, flags=re.IGNORECASE)
        try:
            lookup.check_document_id(db, issuer, client_id)
        except Refusal as refusal:
            raise InputError(refusal.description) from None
        return Subject("document", client_id)
    return rulebook.subject(lookup.require_typed(db, client_id))
